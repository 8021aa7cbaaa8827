"""Reservation and backfill: the first blocked task reserves workers, so that smaller tasks cannot starve it.

It takes the workers that should be free soonest. Others start there only if they cannot delay it: they end in time, use
what it does not need, or are preemptible. A task with no time limit may never end, though. While one that is older than
the reservation is in its way, the reservation is open: it keeps nobody out. Only older tasks count, so those that pass
can delay it just once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Literal

import msgspec

from taskyard.core.lifecycle import lifetime, time_limits
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import ancestry, bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.components import Claim, Outlook, Reserver
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.workers import Allocation, Place, Worker
from taskyard.model.messages.wire import Key
from taskyard.model.resources import ResourceRequest

_REVIEW_SECONDS = 5.0  # estimates age, so the choice of workers is made again this often
_REVIEW_SECONDS_FOR_EACH_WORKER = 0.01
_CONTESTS_FOR_EACH_REVIEW = 5
_FIRST_LOOK = 64  # a new claim looks at this many workers, and only one that lasts until its review at all


class Slot(msgspec.Struct, gc=False):
    """A guaranteed attempt that holds resources of a reserved worker, and when it is expected to end."""

    allocation: Allocation
    key: Key  # of the attempt
    end: float  # when it is expected to end
    basis: Literal["limit", "estimate", "guess"]  # what that expectation rests on
    passer: bool  # it was backfilled under this reservation
    is_doubtful: bool = False  # a passer that has only just begun would be guessed to end at once


@dataclass(slots=True)
class Reservation:
    """A claim, with the forecast of when its task can start."""

    claim: Claim  # the group, and its workers
    request: ResourceRequest  # what its next task needs on each of them
    start: float  # when that is expected to be free
    last: Slot | None  # the slot whose end frees it; None if it is free now
    deadline: float  # what ends by then cannot delay it
    then: LedgerOverlay  # the guaranteed use at `start`
    is_certain: bool  # it rests on time limits alone and has nowhere to move to, so time by itself changes nothing
    is_open: bool  # an older task with no time limit is in its way, so others may pass


def review_seconds(cluster: ClusterState) -> float:
    """Return how often the choice of reserved workers is made again. It is rarer in a large cluster."""
    return max(_REVIEW_SECONDS, _REVIEW_SECONDS_FOR_EACH_WORKER * len(cluster.ledger.workers))


def may_reserve(cluster: ClusterState, group: TaskGroup) -> bool:
    """Return whether the group is guaranteed work that waits for nothing but free resources."""
    if not group.queued or group.request.preemptible:
        return False
    if group.job.config.never_evicts and ancestry.spares_any(cluster, group.job):
        return False  # a forecast takes the resources of every preemptible task to be free
    request = group.job.kind.next_request(group.request)
    return request is not None and not queues.cap_in_the_way(cluster, request, group.job.user)


def current(cluster: ClusterState) -> Reservation | None:
    """Return the reservation for the cluster's claim, or None if that no longer holds. Nothing is changed.

    When a review is due, it moves to other workers if those would at least halve the wait.
    """
    claim = cluster.reservations.claim
    if claim is None or not may_reserve(cluster, claim.group) or cluster.order.head_of(claim.group) is not claim.group:
        return None
    kept = forecast(cluster, claim)
    if kept and len(claim.workers) == len(cluster.candidates(kept.request).suitable()):
        return kept
    # A move gives up what has been gathered, on the word of estimates. So each move makes the next wait longer.
    if kept and cluster.now < claim.chosen_at + review_seconds(cluster) * 4 ** min(claim.moves, 10):
        return kept
    best = make(cluster, claim.group, claim.passed_by, claim.outlook, thorough=kept is not None)
    if kept and (best is None or best.start - cluster.now >= (kept.start - cluster.now) / 2):
        best = forecast(cluster, Claim(claim.group, claim.workers, cluster.now, claim.passed_by))
    if best:
        best.claim.moves, best.claim.outlook = claim.moves + (best.claim.workers != claim.workers), claim.outlook
    return best


def renew(cluster: ClusterState) -> Reservation | None:
    """Return the `current` reservation for a cycle. A group whose claim no longer holds loses its seniority."""
    reserved = current(cluster)
    if reserved is None and cluster.reservations.claim:
        cluster.reservations.reservers.pop(cluster.reservations.claim.group, None)
    return reserved


def _age_limit(cluster: ClusterState, group: TaskGroup) -> int | None:
    """Return the last assignment that is older than the group's reservation, or None if it has yet to make one."""
    return cluster.reservations.reservers[group].last_assignment if group in cluster.reservations.reservers else None


def displaces(cluster: ClusterState, group: TaskGroup, reserved: Reservation) -> bool:
    """Return whether a blocked group is to be offered the reservation of another at once."""
    may_displace = reserved.is_open or _age_limit(cluster, group) is None
    return may_displace and cluster.order.outranks(group, reserved.claim.group)


def may_contest(cluster: ClusterState, group: TaskGroup, reserved: Reservation) -> bool:
    """Return whether a blocked group would get the reservation of another, if its own turned out not to be open."""
    if group is reserved.claim.group or group.request.preemptible or cluster.now < cluster.reservations.next_contest_at:
        return False
    has_reserved = _age_limit(cluster, group) is not None
    return reserved.is_open or (has_reserved and cluster.order.outranks(group, reserved.claim.group))


def contest(cluster: ClusterState, contenders: list[TaskGroup], reserved: Reservation) -> Reservation | None:
    """Offer the reservation to the contender that has waited longest for a try. That is costly, and so is rare.

    An open reservation may last for ever, and must not keep every other blocked task from getting one.
    """
    cluster.reservations.next_contest_at = cluster.now + review_seconds(cluster) / _CONTESTS_FOR_EACH_REVIEW
    reservers = cluster.reservations.reservers
    group = min(contenders, key=lambda each: reservers[each].tried_at if each in reservers else -inf)
    return reserved if group is reserved.claim.group else offer(cluster, group, reserved)


def offer(cluster: ClusterState, group: TaskGroup, reserved: Reservation | None) -> Reservation | None:
    """Let the group try to reserve. Return its reservation if that replaces the present one, or else the present one.

    One that keeps others out goes before an open one. Between two that are alike, the group that outranks the other
    wins.
    """
    if not group.queued:
        return reserved
    made = first_of(cluster, [group])
    reserver = cluster.reservations.reservers.setdefault(group, Reserver(None, cluster.now))
    reserver.tried_at = cluster.now
    if made is None:
        reserver.last_assignment = None
        return reserved
    if reserver.last_assignment is None:
        reserver.last_assignment = cluster.last_assignment
    if reserved is None:
        return made
    if made.is_open != reserved.is_open:
        return reserved if made.is_open else made
    if not cluster.order.outranks(group, reserved.claim.group):
        return reserved
    if not reserved.is_open:
        cluster.reservations.reservers.pop(reserved.claim.group, None)
    return made


def after_start(cluster: ClusterState, reserved: Reservation, group: TaskGroup) -> Reservation | None:
    """Update the reservation after a task has started on a reserved worker.

    If the task's time limit ends before the reserved start, nothing changes. A task with no limit that outranks the
    reservation counts as older than it.
    """
    limit, claim = group.task_config.time_limit_seconds, reserved.claim
    if not (limit or cluster.binds(claim, group)):
        cluster.reservations.reservers[claim.group] = Reserver(cluster.last_assignment, cluster.now)
    if reserved.is_open and may_reserve(cluster, claim.group):
        return reserved
    is_gone_in_time = reserved.is_certain and limit and cluster.now + limit <= reserved.deadline
    is_same = is_gone_in_time and cluster.settings.sharing != "strict" and may_reserve(cluster, reserved.claim.group)
    return reserved if is_same and not cluster.replicas.contexts else renew(cluster)


def first_of(cluster: ClusterState, blocked: Iterable[TaskGroup]) -> Reservation | None:
    """Return a new reservation for the first of these groups that can make one."""
    made = (make(cluster, group, set(), {}, thorough=False) for group in blocked if may_reserve(cluster, group))
    return next(filter(None, made), None)


def make(
    cluster: ClusterState, group: TaskGroup, passed_by: set[Key], outlook: Outlook, *, thorough: bool
) -> Reservation | None:
    """Reserve the workers on which the group could start soonest. Return None if no end of a task would let it start.

    Unless it is `thorough`, it looks only at the workers that changed most recently.
    """
    request = group.job.kind.next_request(group.request) or group.request
    suitable, count = cluster.candidates(request).suitable(), request.nodes or 1
    if len(suitable) == count == 1:
        return forecast(cluster, Claim(group, list(suitable.values()), cluster.now, passed_by))
    workers: Iterable[Worker] = suitable.values()
    if not thorough and len(suitable) > _FIRST_LOOK + count:
        changed = (suitable[name] for name in cluster.ledger.capacity_changes.latest_first() if name in suitable)
        workers = islice(changed, _FIRST_LOOK + count)
    lasting = (each for each in workers if lifetime.lasts(cluster, each, group))
    workers = (each for each in lasting if _only_lacks_capacity(cluster, each, request))
    choices = []
    mates: dict[object, list[Worker]] = {}  # the choices that draw on each capacity and GPU
    for worker in sorted(workers, key=attrgetter("name")):
        shared: list[object] = []  # what this worker's task would compete for with the rest of its gang
        if request.nodes:
            shared = [worker.capacity, *(gpu.uuid for gpu in worker.offer.gpus if request.gpu_count)]
        together = [*dict.fromkeys(mate for key in shared for mate in mates.get(key, ())), worker]
        if (start := _soonest(cluster, group, together, request, passed_by, outlook)) is not None:
            choices.append((start, worker.name, worker))
            mates |= dict.fromkeys(shared, together)
    if len(choices) < count:
        return None
    return forecast(cluster, Claim(group, [worker for *_, worker in sorted(choices)[:count]], cluster.now, passed_by))


def _soonest(
    cluster: ClusterState,
    group: TaskGroup,
    workers: list[Worker],
    request: ResourceRequest,
    passed_by: set[Key],
    outlook: Outlook,
) -> float | None:
    """Return when each of these workers could take one task with the request, or None if they never could.

    Time limits do not age, so a review works out again only the workers that have changed.
    """
    worker, is_alone = workers[-1], len(workers) == 1
    free, known = worker.free or filters.free_of(worker, cluster.settings), outlook.get(worker)
    if is_alone and known and not worker.bookings and known[0] is free and known[1] == request:
        return max(known[2], cluster.now)
    if (freed := _play_forward(cluster, group, workers, request, passed_by)) is None:
        return None
    if is_alone and all(slot.basis == "limit" and not slot.allocation.backlog for slot in freed[2]):
        outlook[worker] = free, request, freed[0]
    return freed[0]


def _only_lacks_capacity(cluster: ClusterState, worker: Worker, request: ResourceRequest) -> bool:
    """Return whether running tasks are all that is in the way. Otherwise the worker is not worth reserving."""
    settings = cluster.settings
    if filters.split_in_use(worker, request, settings) or filters.disk_pressure(worker, request, settings):
        return False
    is_full = filters.busy(worker, request, settings) or filters.task_limit(worker, request, settings)
    return bool(is_full) or filters.passes(filters.CAPACITY, worker, request, settings)


def forecast(cluster: ClusterState, claim: Claim) -> Reservation | None:
    """Work out when the claim's task can start on its workers. Return None if it no longer can."""
    request = claim.group.job.kind.next_request(claim.group.request) or claim.group.request
    suitable = cluster.candidates(request).suitable()
    for each in claim.workers:
        is_usable = suitable.get(each.name) is each and _only_lacks_capacity(cluster, each, request)
        if not (is_usable and lifetime.lasts(cluster, each, claim.group)):
            return None
    if (freed := _play_forward(cluster, claim.group, claim.workers, request, claim.passed_by)) is None:
        return None
    start, last, slots, then = freed
    # A passer that may overrun opens no window for others, or each overrun would open the next, for ever.
    window_end = max([slot.end for slot in slots if not slot.passer or slot.basis == "limit"], default=cluster.now)
    is_certain = len(claim.workers) == len(suitable) and {slot.basis for slot in slots} <= {"limit"}
    is_certain = is_certain and not any(each.bookings for each in claim.workers)  # one may come too near
    is_open = last is not None and cluster.settings.backfill and _is_open(cluster, claim, request, slots)
    return Reservation(claim, request, start, last, min(start, window_end), then, is_certain, is_open)


def _is_open(cluster: ClusterState, claim: Claim, request: ResourceRequest, slots: list[Slot]) -> bool:
    """Return whether the request would still not fit if every task ended but the older ones with no time limit.

    An idle replica is retired when its resources are needed, so a replica stays only as long as the call that it runs.
    """
    if (age_limit := _age_limit(cluster, claim.group)) is None:
        age_limit = cluster.last_assignment
    older = (slot for slot in slots if slot.key[0] <= age_limit)
    endless = [slot for slot in older if slot.basis != "limit" and not slot.allocation.job.kind.is_long_running]
    if not endless:
        return False
    staying = {slot.key for slot in endless} | {slot.allocation.replica for slot in endless}
    rest, _ = _guaranteed_use(cluster, claim.group)
    for slot in slots:
        if slot.key not in staying:
            rest.charge(slot.allocation.request, slot.allocation, -1)
    return not rest.all_fit(claim.workers, request)


def _guaranteed_use(cluster: ClusterState, group: TaskGroup, delay: float = 0) -> tuple[LedgerOverlay, set[Key]]:
    """Return an overlay of what is not preemptible, and the attempts that the group is not to wait for.

    The overlay leaves out the GPUs that bookings keep from a task which starts after `delay` seconds.
    A call that is larger than the task that submitted it reserves only the rest, and borrows its ancestors' CPUs.
    """
    overlay = LedgerOverlay(cluster.ledger, cluster.settings, guaranteed=True)
    if cluster.ledger.calendar.bookings:
        overlay.booked_gpus = partial(bookings.closed_gpus, cluster, group, delay=delay)
    if not group.job.kind.lineage:
        return overlay, set()
    lenders = [each for each in ancestry.ancestors(cluster, group.job) if not each.allocation.group.request.preemptible]
    if not lenders or group.request.cpus <= lenders[0].allocation.group.request.cpus:
        return overlay, set()
    for allocation in (each.allocation for each in lenders):
        place = Place(allocation.worker, allocation.capacity, ())
        overlay.charge(ResourceRequest(cpus=allocation.request.cpus), place, -1)
    return overlay, {each.key for each in lenders}


def _play_forward(
    cluster: ClusterState,
    group: TaskGroup,
    workers: list[Worker],
    request: ResourceRequest,
    passed_by: set[Key],
    delay: float = 0,
) -> tuple[float, Slot | None, list[Slot], LedgerOverlay] | None:
    """Play the ends of tasks forward until each of these workers could take one task with the request.

    Return None if that never happens. Otherwise return the time, the slot that ends last before it, all the workers'
    slots, and what is in use by then. The workers' bookings are taken as they will be after `delay` seconds.
    """
    if not filters.within_splits(workers, request, cluster.settings):
        return None
    if cluster.ledger.calendar.bookings and any(bookings.closes(cluster, each, group) for each in workers):
        return None
    then, lenders = _guaranteed_use(cluster, group, delay)
    allocations = {each: None for worker in workers for each in cluster.ledger.allocations_in_the_way(worker)}
    slots = [slot for each in allocations for slot in _slots(cluster, each, passed_by) if slot.key not in lenders]
    slots.sort(key=attrgetter("is_doubtful", "end"))
    lacking = [worker for worker in workers if not then.place(worker, request)]
    fits = not lacking and then.all_fit(workers, request)
    last: Slot | None = None
    for slot in slots:
        if fits and (last is None or slot.is_doubtful or slot.end > last.end):
            break
        then.charge(slot.allocation.request, slot.allocation, -1)
        last = slot if last is None or slot.end > last.end else last
        while lacking and then.free_cpus(lacking[-1]) >= request.cpus and then.place(lacking[-1], request):
            lacking.pop()
        fits = fits or (not lacking and (len(workers) == 1 or then.all_fit(workers, request)))
    if not fits:
        return None
    start = last.end if last else cluster.now
    if cluster.ledger.calendar.bookings:
        wait = max(start - cluster.now, delay)
        if any(bookings.closes(cluster, each, group, wait) for each in workers):
            return None
        if any(
            bookings.closed_gpus(cluster, group, each, wait) - bookings.closed_gpus(cluster, group, each, delay)
            for each in workers
        ):
            return _play_forward(cluster, group, workers, request, passed_by, wait)
    return start, last, slots, then


def _slots(cluster: ClusterState, allocation: Allocation, passed_by: set[Key]) -> Iterator[Slot]:
    """Yield the allocation's guaranteed slots, each with its expected end.

    Without a limit or an estimate, or past the estimate, a task is expected to take as long again as it has run.
    """
    group, running = allocation.group, allocation.running
    kind = group.job.kind
    if allocation.written_off or group.request.preemptible or (kind.is_long_running and kind.is_kept_running()):
        return
    estimate, now = group.job.estimate_seconds, cluster.now
    all_run = len(running) == allocation.attempts == allocation.slots
    keys = running if all_run else islice(allocation.attempt_keys(), allocation.slots)
    for key in keys:
        began, passer = running.get(key, allocation.active_at), key in passed_by
        if limit := time_limits.of_attempt(allocation, key):
            yield Slot(allocation, key, began + limit if began + limit > now else now, "limit", passer)
        elif estimate is not None and began + estimate >= now:
            yield Slot(allocation, key, began + estimate, "estimate", passer)
        else:
            yield Slot(allocation, key, 2 * now - began, "guess", passer, is_doubtful=passer)


def ends_in_time(cluster: ClusterState, reservation: Reservation, group: TaskGroup) -> bool:
    """Return whether a task of the group that started now would be expected to end before the reserved start."""
    return (seconds := group.expected_seconds) is not None and cluster.now + seconds <= reservation.deadline


def spare_cpus(reservation: Reservation) -> int:
    """Return the most CPUs that the reservation leaves over on any of its workers."""
    return max(map(reservation.then.free_cpus, reservation.claim.workers)) - reservation.request.cpus


def spare_bytes(reservation: Reservation, place: Place) -> float:
    """Return the most memory that a task in this place could keep past the reserved start."""
    needed = reservation.request.mem_bytes
    sharers = (each for each in reservation.claim.touches(place) if needed and each.capacity is place.capacity)
    return min((reservation.then.free_mem_bytes(each) - needed for each in sharers), default=inf)


def allows(
    cluster: ClusterState, reservation: Reservation, group: TaskGroup, request: ResourceRequest, places: list[Place]
) -> bool:
    """Return whether these tasks may be backfilled: whether they can start without delaying the reserved start."""
    if reservation.is_open:
        return True
    if not any(map(reservation.claim.touches, places)):
        return True
    if not cluster.settings.backfill:
        return False
    return ends_in_time(cluster, reservation, group) or leaves_enough(reservation, request, places)


def leaves_enough(reservation: Reservation, request: ResourceRequest, places: list[Place]) -> bool:
    """Return whether the reserved task would still fit at its start if these tasks were running then."""
    touched = {worker: None for place in places for worker in reservation.claim.touches(place)}
    for place in places:
        reservation.then.charge(request, place, +1)
    still_fits = reservation.then.all_fit(touched, reservation.request)
    for place in places:
        reservation.then.charge(request, place, -1)
    return still_fits
