"""Preemption: stop preemptible tasks so that a guaranteed one can start.

The task's group is nominated for their resources, which keeps others from taking those while the victims stop.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from taskyard.core.policy import filters
from taskyard.core.scheduling import ancestry, assigning, bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.workers import Allocation, Nomination, Place, Worker
from taskyard.model.messages.wire import Key
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import Cause

Victim = tuple[Allocation, Key]


@dataclass(slots=True)
class Clearing:
    """A place for one task, and the attempts that must stop before it is free."""

    place: Place
    victims: list[Victim]


class Planner:
    """Chooses victims for one resource request, on an overlay that leaves out the tasks that are already stopping."""

    def __init__(
        self, cluster: ClusterState, request: ResourceRequest, job: Job | None = None, *, borrows: bool = False
    ) -> None:
        """With a `job`, the tasks that submitted it are spared. `borrows` is for a call that gets a loan."""
        self._cluster, self._request, self._job = cluster, request, job
        self._overlay = LedgerOverlay(cluster.ledger, cluster.settings, borrows=borrows)  # the ledger as it would be
        self._gone: set[Key] = set()  # the attempts that the overlay already leaves out

    def avoiding_bookings(self, group: TaskGroup) -> "Planner":
        """Have it clear only GPUs that no booking keeps from this group, and return it."""
        self._overlay.booked_gpus = partial(bookings.closed_gpus, self._cluster, group)
        return self

    def clear(self, worker: Worker) -> Clearing | None:
        """Return a place on the worker and the victims that it needs, or None if preemption cannot make one.

        It takes the most recently started tasks until the request fits, and then spares any that is not needed.
        """
        overlay, staying = self._overlay, []
        for allocation in self._cluster.ledger.allocations_in_the_way(worker):
            if not (self._may_have_victims(allocation) and allocation.worker.connected):
                continue
            for key in _slot_holders(allocation):
                if key in allocation.stopping and key not in self._gone:
                    self._gone.add(key)
                    overlay.charge(allocation.request, allocation, -1)
                elif key not in self._gone and self._may_evict(allocation, key):
                    staying.append((allocation.running.get(key, self._cluster.now), key, allocation))
        taken: list[Victim] = []
        for _, key, allocation in sorted(staying, key=lambda each: each[:2], reverse=True):
            if overlay.place(worker, self._request):
                break
            overlay.charge(allocation.request, allocation, -1)
            taken.append((allocation, key))
        victims = []
        for allocation, key in reversed(taken):
            fitted = overlay.place(worker, self._request)
            overlay.charge(allocation.request, allocation, +1)
            if fitted and not overlay.place(worker, self._request):
                overlay.charge(allocation.request, allocation, -1)
                victims.append((allocation, key))
        place = overlay.place(worker, self._request)
        for allocation, _ in victims:
            overlay.charge(allocation.request, allocation, +1)
        return Clearing(place, victims) if place else None

    def _may_have_victims(self, allocation: Allocation) -> bool:
        return allocation.group.request.preemptible

    def _may_evict(self, allocation: Allocation, key: Key) -> bool:
        """Return whether this attempt may be a victim.

        Preempting a lender frees its CPUs only if the calls that run on them can be preempted too.
        """
        job = self._job
        if job and not ancestry.may_evict(job, allocation, key):
            return False
        return allocation not in self._cluster.loans.lending or all(
            other.group.request.preemptible and (job is None or ancestry.may_evict(job, other, call))
            for other, call in _borrowers_of(allocation, key)
        )

    def adopt(self, clearing: Clearing) -> None:
        """Count a clearing as carried out, so that the next one for the same gang does not use its resources."""
        for allocation, key in clearing.victims:
            self._gone.add(key)
            self._overlay.charge(allocation.request, allocation, -1)
        self._overlay.charge(self._request, clearing.place, +1)


def _slot_holders(allocation: Allocation) -> Iterable[Key]:
    """Return one attempt for each of the allocation's slots.

    Short attempts are not reported as started, so with a backlog this is a guess. If it is wrong, the attempt ends or
    comes back without freeing a slot, and the next cycle chooses again. By then the backlog has been recalled.
    """
    if not allocation.backlog:
        return allocation.attempt_keys()
    oldest = islice(allocation.attempt_keys(), allocation.slots)
    return islice(dict.fromkeys([*sorted(allocation.stopping), *allocation.running, *oldest]), allocation.slots)


def start_or_evict(cluster: ClusterState, group: TaskGroup, clearings: list[Clearing]) -> list[Place]:
    """Start the group's next tasks in these places if all are free, or else preempt for them. Return the places."""
    places = [clearing.place for clearing in clearings]
    if places and LedgerOverlay(cluster.ledger, cluster.settings).take_all(places, group.request):
        assigning.start(cluster, group, places)
    elif places:
        _evict(cluster, group, clearings)
    return places


def _evict(cluster: ClusterState, group: TaskGroup, clearings: list[Clearing]) -> None:
    """Stop the victims, and nominate the group for their resources so that nothing else takes those meanwhile."""
    nominate(cluster, group, [clearing.place for clearing in clearings])
    _ask_to_leave(cluster, group, clearings)


def nominate(cluster: ClusterState, group: TaskGroup, places: list[Place]) -> None:
    """Keep these places for the group's next tasks, for as long as the attempts in their way are stopping."""
    nomination = Nomination(group, places)
    cluster.ledger.nominations[nomination] = None
    cluster.ledger.charge_nomination(nomination, +1)
    cluster.requeue(group.job)


def make_way(cluster: ClusterState, group: TaskGroup, clearings: list[Clearing]) -> None:
    """Preempt for a call that cannot be nominated, because it needs a replica or a loan.

    No preemptible task starts there until all the victims have gone, or the first would return before the last left.
    """
    _ask_to_leave(cluster, group, clearings)
    for clearing in clearings:
        if _is_clearing(cluster, clearing.place.worker):
            cluster.cycle.making_way[clearing.place.worker] = group


def is_making_way(cluster: ClusterState, worker: Worker) -> bool:
    """Return whether preemptible tasks are being stopped on anything that this worker offers."""
    nominated = (place.worker for nomination in cluster.ledger.nominations for place in nomination.places)
    return shares_with_any(cluster, worker, [*cluster.cycle.making_way, *nominated])


def shares_with_any(cluster: ClusterState, worker: Worker, others: Collection[Worker]) -> bool:
    """Return whether the worker offers the same CPUs or GPUs as any of the others."""
    return any(each in others for each in cluster.ledger.sharers_of(worker))


def end_making_way(cluster: ClusterState) -> None:
    """Let preemptible tasks start again where the victims have gone, now that the calls have had their turn."""
    for worker in [each for each in cluster.cycle.making_way if not _is_clearing(cluster, each)]:
        del cluster.cycle.making_way[worker]
        cluster.ask_for_next_pass()


def _ask_to_leave(cluster: ClusterState, group: TaskGroup, clearings: list[Clearing]) -> None:
    """Tell the workers to stop the victims, and the preemptible calls that run on the victims' CPUs."""
    victims = [victim for clearing in clearings for victim in clearing.victims]
    borrowers = [each for victim in victims for each in _borrowers_of(*victim) if each[0].group.request.preemptible]
    for allocation, key in dict.fromkeys([*victims, *borrowers]):
        if key not in allocation.stopping:
            cluster.stop_attempt(allocation, key, Cause.EVICTED, f"it was evicted for job {group.job.id}")


def _borrowers_of(lender: Allocation, key: Key) -> Iterator[Victim]:
    """Yield the calls that may be running on the CPUs of this attempt, and are not stopping yet."""
    for allocation in lender.worker.allocations.values():
        if allocation.borrowed and (lender.job.id, key[1]) in allocation.job.kind.lineage:
            yield from ((allocation, call) for call in allocation.attempt_keys() if call not in allocation.stopping)


def settle_nominations(cluster: ClusterState) -> None:
    """Start the nominated tasks whose victims have gone, and drop nominations that are of no more use."""
    ledger = cluster.ledger
    for nomination in [nomination for nomination in ledger.nominations if not _is_wanted(cluster, nomination)]:
        cluster.drop_nomination(nomination)
    real = LedgerOverlay(ledger, cluster.settings)
    for nomination in ledger.nominations:
        for place in nomination.places:
            real.charge(nomination.group.request, place, -1)
    for nomination in list(ledger.nominations):
        if real.take_all(nomination.places, nomination.group.request):
            cluster.drop_nomination(nomination)
            assigning.start(cluster, nomination.group, nomination.places)
        elif not any(_is_clearing(cluster, place.worker) for place in nomination.places):
            cluster.drop_nomination(nomination)


def _is_wanted(cluster: ClusterState, nomination: Nomination) -> bool:
    """Return whether the nominated group still wants to start, and its workers still suit it."""
    group, job = nomination.group, nomination.group.job
    if group.nominations > group.ready.count or job.awaits_others or job.over_max_running:
        return False
    return all(
        cluster.ledger.workers.get(place.worker.name) is place.worker
        and place.worker.capacity is place.capacity
        and filters.passes(filters.SUITABILITY, place.worker, group.request, cluster.settings)
        and not bookings.in_the_way(cluster, group, place)
        for place in nomination.places
    )


def _is_clearing(cluster: ClusterState, worker: Worker) -> bool:
    """Return whether an attempt that holds anything of this worker is stopping on a connected worker."""
    return any(each.stopping and each.worker.connected for each in cluster.ledger.allocations_in_the_way(worker))
