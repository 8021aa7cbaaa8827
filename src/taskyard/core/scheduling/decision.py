"""Decide whether a task may start on a worker. The scheduling cycle and `why` both ask this, and nothing changes here.

A worker must first pass the filters of `policy.filters`, which look only at the resource request. The task then gets a
place on that worker, which must draw none of `Decision.vetoes`. The cycle takes the workers that pass the filters from
an index, best first, and stops at the first without a veto. `why` calls `Decision.judge`, which asks every worker.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Protocol

from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters, queues
from taskyard.core.policy.alike import AlikeWorkers
from taskyard.core.policy.filters import FilterReason
from taskyard.core.scheduling import bookings, preemption, reservation
from taskyard.core.scheduling.preemption import Clearing
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Place, Worker
from taskyard.model.reasons import Code
from taskyard.model.records import Booking
from taskyard.model.resources import ResourceRequest

ENDS_TOO_SOON = FilterReason(Code.END_OF_LIFE, "")
MAKING_WAY = FilterReason(Code.EVICTING, "")
_GPU_CAPS = {cap: FilterReason(Code.QUOTA, cap) for cap in ("max_gpus_per_user", "max_gpus", "max_cpus")}
_PREEMPTION_CHOICES = 8  # workers that are compared for the fewest victims


def place_on(cluster: ClusterState, worker: Worker, request: ResourceRequest) -> Place:
    """Return where a task would go on a worker that passes the filters, which means choosing its GPUs."""
    if not request.gpu_count:
        return Place(worker, worker.capacity, ())
    outside = filters.unavailable_gpus(worker, cluster.settings)
    return Place(worker, worker.capacity, filters.pick_gpus(worker, worker.capacity.use, request, outside) or ())


class Survey:
    """What the filters say of every worker, for one resource request. Workers are listed by name."""

    def __init__(self, cluster: ClusterState, request: ResourceRequest, alike: AlikeWorkers, most: int | None) -> None:
        """With `most`, only so many are listed of the workers that are alike."""
        self.admitting: list[Worker] = []  # they pass all filters
        self.evictable: list[Worker] = []  # they would pass without their preemptible tasks
        self.refused: dict[FilterReason, list[Worker]] = {}  # all that do not pass now, under each of their reasons
        named = {*request.on, *request.avoid, *request.barred, *cluster.settings.exclude_workers}
        for workers in alike.groups(named, most):
            reasons = filters.refusals(filters.SUITABILITY, workers[0], request, cluster.settings)[:1]
            reasons = reasons or self._lack_of_capacity(cluster, workers, request)
            for reason in reasons:
                self.refused.setdefault(reason, []).extend(workers)
            if not reasons:
                self.admitting += workers
        for workers in (self.admitting, self.evictable, *self.refused.values()):
            workers.sort(key=attrgetter("name"))

    def _lack_of_capacity(
        self, cluster: ClusterState, workers: list[Worker], request: ResourceRequest
    ) -> list[FilterReason]:
        """Return why suitable workers are full. Preemptible tasks are no reason where something else is in the way."""
        worker = workers[0]
        reasons = filters.refusals(filters.CAPACITY, worker, request, cluster.settings)
        if not reasons or request.preemptible or not cluster.ledger.preemptible_slots:
            return reasons
        if lasting := filters.refusals(filters.CAPACITY_AFTER_EVICTION, worker, request, cluster.settings):
            return [each for each in reasons if each in lasting or each in (filters.GPU_IN_USE, filters.GPU_LOST)]
        self.evictable += workers
        return reasons


@dataclass(slots=True)
class Verdict:
    """What the quotas and the vetoes say of the workers that the filters let through, for one task."""

    cap: str | None  # the cap of its queue that keeps it from starting anywhere
    free: list[Worker]  # the workers that would take it now, but for that cap
    ending: list[Worker]  # those that will end too soon
    reserved: list[Worker]  # those that are reserved for another job
    booked: list[Booking]  # for each worker that a booking keeps from it, that booking


class Decision:
    """The checks that depend on more than a task's resource request, under one reservation."""

    def __init__(self, cluster: ClusterState, reserved: Reservation | None = None) -> None:
        self.cluster = cluster
        self._reserved = reserved
        self.cleared: set[Worker] = set()  # where a blocked group waits for replicas to go, so that none is added

    def reservation(self) -> Reservation | None:
        """Return the reservation that tasks must not delay."""
        return self._reserved

    def vetoes(self, group: TaskGroup, request: ResourceRequest, places: list[Place]) -> Iterator[FilterReason]:
        """Yield each reason why tasks of the group may not start in these places, the cheapest check first."""
        cluster = self.cluster
        for place in places:
            if not lifetime.lasts(cluster, place.worker, group):
                yield ENDS_TOO_SOON
            if place.worker.bookings and bookings.in_the_way(cluster, group, place):
                yield filters.BOOKED
        if request.gpu_mem_bytes:  # what it costs is known only with the devices
            gpus = sum(share for place in places for _, share in place.gpus)
            if cap := queues.cap_passed(cluster, request, group.job.user, request.cpus * len(places), gpus):
                yield _GPU_CAPS[cap]
        if request.preemptible:
            clearing = cluster.cycle.making_way
            if clearing and any(preemption.shares_with_any(cluster, place.worker, clearing) for place in places):
                yield MAKING_WAY
            return
        reserved = self.reservation()
        is_bound = reserved is not None and cluster.binds(reserved.claim, group)
        if reserved and is_bound and not reservation.allows(cluster, reserved, group, request, places):
            yield filters.RESERVED

    def may_veto(self, request: ResourceRequest, worker: Worker) -> bool:
        """Return False if no veto can apply on this worker. That is usual, and saves working out a place."""
        if request.gpu_mem_bytes or worker.ends_at is not None or worker.bookings:
            return True
        return bool(self.cluster.cycle.making_way) if request.preemptible else self._may_be_reserved(worker)

    def may_single_out(self, worker: Worker) -> bool:
        """Return whether a veto may apply on this worker and not on the others that the filters treat alike."""
        is_limited = worker.ends_at is not None or bool(worker.bookings)
        return is_limited or bool(self.cluster.cycle.making_way) or self._may_be_reserved(worker)

    def _may_be_reserved(self, worker: Worker) -> bool:
        """Return False if a task on this worker could not affect the reservation."""
        return worker in self._near_the_reservation

    @cached_property
    def _near_the_reservation(self) -> set[Worker]:
        """The reserved workers, and those that offer the same CPUs or GPUs."""
        workers = self._reserved.claim.workers if self._reserved else []
        return {sharer for worker in workers for sharer in self.cluster.ledger.sharers_of(worker)}

    def allows(self, group: TaskGroup, request: ResourceRequest, places: list[Place]) -> bool:
        """Return whether tasks of the group may start in these places, which have passed the filters."""
        return next(self.vetoes(group, request, places), None) is None

    def accepts(self, group: TaskGroup, worker: Worker) -> bool:
        """Return whether a task of the group may start on this worker, which has passed the filters."""
        if not self.may_veto(group.request, worker):
            return True
        return self.allows(group, group.request, [place_on(self.cluster, worker, group.request)])

    def may_preempt_beside_bookings(self, request: ResourceRequest) -> bool:
        """Return whether a worker might pass the filters only thanks to booked GPUs, and have others to preempt for."""
        ledger = self.cluster.ledger
        return (
            bool(ledger.calendar.bookings and ledger.preemptible_slots and request.gpu_count)
            and not request.preemptible
        )

    def cheapest_preemption(self, group: TaskGroup, request: ResourceRequest) -> list[Clearing]:
        """Return the nearest place that preemption could clear with the fewest victims, as a list of one or none."""
        candidates, planner = self.cluster.candidates(request), preemption.Planner(self.cluster, request, group.job)
        planner.avoiding_bookings(group)
        choices: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            if (clearing := planner.clear(worker)) and self.allows(group, request, [clearing.place]):
                choices.append(clearing)
                return True
            return False

        candidates.evictable().first(_PREEMPTION_CHOICES, accept)
        if not choices and self.may_preempt_beside_bookings(request):
            candidates.admitted().first(1, lambda worker: bool(worker.bookings) and accept(worker))
        return sorted(choices, key=lambda each: (candidates.locality(each.place.worker), len(each.victims)))[:1]

    def judge(self, group: TaskGroup, request: ResourceRequest, survey: Survey) -> Verdict:
        """Check the queue's caps, and then collect the vetoes of all workers that the survey lets through."""
        cluster = self.cluster
        vetoed: dict[Worker, list[FilterReason]] = {}
        for worker in survey.admitting:
            if self.may_veto(request, worker):
                found = list(self.vetoes(group, request, [place_on(cluster, worker, request)]))
                vetoed[worker] = [ENDS_TOO_SOON] if ENDS_TOO_SOON in found else found
        for worker in survey.evictable:
            if self.may_veto(request, worker) and (clearing := preemption.Planner(cluster, request).clear(worker)):
                vetoed[worker] = list(self.vetoes(group, request, [clearing.place]))
            elif not lifetime.lasts(cluster, worker, group):
                vetoed[worker] = [ENDS_TOO_SOON]
        booked = self._bookings_in_the_way(group, request, survey, vetoed)
        vetoed |= {worker: [filters.BOOKED] for worker in booked}
        ending = [worker for worker, found in vetoed.items() if ENDS_TOO_SOON in found]
        reserved = [worker for worker, found in vetoed.items() if filters.RESERVED in found]
        free = [each for each in survey.admitting if each not in booked and ENDS_TOO_SOON not in vetoed.get(each, ())]
        cap = queues.cap_in_the_way(cluster, request, group.job.user) or _cap_on_all(free, vetoed)
        if cap:
            return Verdict(cap, free, ending, [], list(booked.values()))
        free = [each for each in free if filters.RESERVED not in vetoed.get(each, ())]
        return Verdict(None, free, ending, reserved, list(booked.values()))

    def _bookings_in_the_way(
        self, group: TaskGroup, request: ResourceRequest, survey: Survey, vetoed: dict[Worker, list[FilterReason]]
    ) -> dict[Worker, Booking]:
        """Return the booking that keeps the task off each worker. That includes busy ones whose machine is booked."""
        cluster, found = self.cluster, {}
        if not cluster.ledger.calendar.bookings:
            return {}
        for worker in dict.fromkeys([*vetoed, *survey.refused.get(filters.BUSY, ())]):
            if booking := bookings.in_the_way(cluster, group, Place(worker, worker.capacity, ())):
                found[worker] = booking
            elif filters.BOOKED in vetoed.get(worker, ()):
                on_any_gpu = Place(worker, worker.capacity, tuple((gpu.uuid, 0) for gpu in worker.offer.gpus))
                place = place_on(cluster, worker, request) if worker in survey.admitting else on_any_gpu
                if booking := bookings.in_the_way(cluster, group, place):
                    found[worker] = booking
        return found


def _cap_on_all(workers: list[Worker], vetoed: dict[Worker, list[FilterReason]]) -> str | None:
    """If a cap vetoes every one of the workers, return the cap that vetoes the one whose GPUs cost least."""
    caps = set()
    for worker in workers:
        if not (found := [each.cause for each in vetoed.get(worker, ()) if each.code is Code.QUOTA]):
            return None
        caps.update(found)
    return next((cap for cap in _GPU_CAPS if cap in caps), None)  # a costlier one may break an earlier cap too


class Placer(Protocol):
    """The part of a job's kind that places its tasks. Every kind has it, beside the rules of `state.kind.Kind`."""

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Start the group's next tasks, or begin to preempt for them, and return their places. Empty means blocked."""

    def on_blocked(self, decision: Decision, group: TaskGroup) -> None:
        """Ask idle replicas to leave, if they are what keeps the group from starting."""

    def on_capped(self, group: TaskGroup, request: ResourceRequest) -> None:
        """Ask idle replicas to leave, if their GPUs are what keeps this request past a cap of its queue."""


def placer_of(group: TaskGroup) -> Placer:
    """Return the kind of the group's job, as a `Placer`."""
    return group.job.kind  # type: ignore[return-value]  # `cast` would be a call for each placement
