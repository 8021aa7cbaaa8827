"""Bounds on the memory and the time limit with which a task could start now.

They let the cycle skip most lines of a crowded family (see `policy.lines`). A bound may let through a task that is then
refused, which only costs time. It must never rule out one that `Decision` would allow.
"""

from collections.abc import Callable
from math import inf

from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import queues
from taskyard.core.policy.lines import Least
from taskyard.core.policy.placement import Candidates
from taskyard.core.policy.walks import Test
from taskyard.core.scheduling import bookings, reservation
from taskyard.core.scheduling.decision import Decision, place_on
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Place, Worker

_Corner = tuple[float, float]  # a task could start if it has at most this many bytes, and at most this time limit
_Spaces = list[tuple[int, Worker]]  # workers, each with the memory that a task could get there, the most first


def nothing(least: Least) -> bool:
    """Rule out every group. This is the test for a family that is blocked whatever its memory and time limits are."""
    return False


def anything(least: Least) -> bool:
    """Rule out no group."""
    return True


class Headroom:
    """Makes the tests for one scheduling cycle. Starts only use resources up, so a test stays valid after them."""

    def __init__(self, decision: Decision, on_refusal: Callable[[], None]) -> None:
        self._decision, self._cluster = decision, decision.cluster
        self._on_refusal = on_refusal  # called when only the reservation rules groups out
        self.spaces: dict[Candidates, _Spaces] = {}  # a cache, which is best cleared after a start

    def test_for(self, head: TaskGroup) -> Test:
        """Return the test for the other groups in the family of this head, which could not start."""
        cluster, request = self._cluster, self._cluster.order.family_of(head).request
        if request.context or request.replica:  # what these need depends on the replicas that there are
            return anything
        spaces = self._spaces(cluster.candidates(request))
        if len(spaces) < (request.nodes or 1) or queues.cap_in_the_way(cluster, request, head.job.user):
            return nothing
        most_bytes = spaces[(request.nodes or 1) - 1][0]
        free = self._corners(head, spaces, None)
        known: dict[int, tuple[Reservation, list[_Corner]]] = {}  # by the reservation's id, which it keeps alive

        def test(least: Least) -> bool:
            if least[0] > most_bytes or not _within(free, least):
                return False
            reserved = None if request.preemptible else self._decision.reservation()
            if reserved is None or reserved.is_open or not cluster.binds(reserved.claim, head, least):
                return True
            if id(reserved) not in known:
                known[id(reserved)] = reserved, self._corners(head, spaces, reserved)
            if _within(known[id(reserved)][1], least) or self._may_hold(reserved, head, least):
                return True
            self._on_refusal()
            return False

        return test

    def _may_hold(self, reserved: Reservation, head: TaskGroup, least: Least) -> bool:
        """Return whether the reservation's own group may be among those with at least these values."""
        holder, order = reserved.claim.group, self._cluster.order
        if not holder.queued or order.family_of(holder) is not order.family_of(head):
            return False
        limit = holder.task_config.time_limit_seconds or 0
        return least[0] <= holder.request.mem_bytes and least[1] <= limit and least[2] <= holder.rank

    def _spaces(self, candidates: Candidates) -> _Spaces:
        """Return the workers that could take the request if it needed no memory, now or after a preemption."""
        if candidates not in self.spaces:
            workers = self._cluster.ledger.workers
            names = [*candidates.admitted().entries, *candidates.evictable().entries]
            spaces = []
            for worker in [*map(workers.__getitem__, names), *candidates.idle_under_pressure()]:
                staying = worker.capacity.use if candidates.request.preemptible else worker.capacity.guaranteed
                spaces.append((max(worker.offer.mem_bytes - staying.mem_bytes, 0), worker))
            self.spaces[candidates] = sorted(spaces, key=lambda space: -space[0])
        return self.spaces[candidates]

    def _corners(self, head: TaskGroup, spaces: _Spaces, reserved: Reservation | None) -> list[_Corner]:
        """Return what a task of the head's family could have on these workers, without delaying this reservation."""
        cluster, has_limit = self._cluster, bool(head.task_config.time_limit_seconds)
        corners: list[_Corner] = []
        longest = -inf  # the longest time limit that a worker with more memory allows
        for free_bytes, worker in spaces:
            seconds = lifetime.seconds_left(cluster, worker)
            if not has_limit:  # then all its groups are expected to take as long
                is_open = lifetime.lasts(cluster, worker, head) and not bookings.closes(cluster, worker, head)
                seconds = inf if is_open else -inf
            elif worker.bookings and not bookings.can_be_moved(head):
                seconds = min(seconds, _seconds_unbooked(cluster, worker, head.job.user))
            if seconds <= longest:
                continue
            if reserved and reserved.claim.touches(Place(worker, worker.capacity, ())):
                corners += self._beside(reserved, head, worker, (free_bytes, seconds))
                continue
            corners.append((free_bytes, seconds))
            if (longest := seconds) == inf:
                break
        return corners

    def _beside(self, reserved: Reservation, head: TaskGroup, worker: Worker, free: _Corner) -> list[_Corner]:
        """Return the parts of what a reserved worker has free that backfill may use."""
        cluster, request = self._cluster, self._cluster.order.family_of(head).request
        if not cluster.settings.backfill:
            return []
        corners = []
        if head.task_config.time_limit_seconds:
            corners.append((free[0], min(free[1], reserved.deadline - cluster.now + 1e-3)))  # allowing for rounding
        elif reservation.ends_in_time(cluster, reserved, head):
            corners.append(free)
        place = Place(worker, worker.capacity, ())
        if not (cluster.ledger.preemptible_slots or worker.bookings):  # or it is not known which GPUs a task would get
            place = place_on(cluster, worker, request)
        if reservation.leaves_enough(reserved, request, [place]):
            corners.append((min(free[0], reservation.spare_bytes(reserved, place)), free[1]))
        return corners


def _seconds_unbooked(cluster: ClusterState, worker: Worker, user: str) -> float:
    """Return a bound on the time until the worker's whole machine is booked for someone else."""
    if cluster.ledger.calendar.wall_offset is None:
        return inf
    now = bookings.wall_now(cluster)
    whole = (booking for booking, gpus in worker.bookings if gpus is None)
    return min((each.starts_at - now + 1 for each in whole if each.user != user and each.ends_at > now), default=inf)


def _within(corners: list[_Corner], least: Least) -> bool:
    return any(least[0] <= most_bytes and least[1] <= seconds for most_bytes, seconds in corners)
