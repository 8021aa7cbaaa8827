"""The pass that places tasks: order, admission, locality, placement and, failing that, eviction or a reservation."""

from functools import partial
from math import inf

from taskyard.core.kinds import contexts, demand, replica_eviction, total_cpus
from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import assigning, preemption, reservation
from taskyard.core.scheduling.preemption import Clearing
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Place, Worker
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import State

MOST_PLACEMENTS = 2000  # in one step, so that no request waits long for the loop
_EVICTION_CHOICES = 8  # workers that are compared for the fewest victims
_FEW_WORKERS = 8


def place(cluster: ClusterState) -> None:
    ledger, order = cluster.ledger, cluster.order
    if cluster.cycle.roster_seen != ledger.roster.version:
        order.unpark_all()
    preemption.settle_nominations(cluster)
    if cluster.reservations.claim and not (
        cluster.reservations.claim.group.queued
        and order.head_of(cluster.reservations.claim.group) is cluster.reservations.claim.group
    ):
        cluster.reservations.reservers.pop(cluster.reservations.claim.group, None)
        cluster.reservations.claim, cluster.cycle.is_due = None, True
    opened = cluster.cycle.is_due or cluster.cycle.openings_seen != ledger.openings.version
    again = opened or _backfill_may_have_changed(cluster) or _any_newcomer_has_a_chance(cluster)
    budget = MOST_PLACEMENTS
    while again and budget > 0:
        current = SchedulingCycle(cluster)
        budget = current.run(budget)
        again = current.must_repeat
    order.fresh.clear()
    cluster.cycle.roster_seen, cluster.cycle.openings_seen, cluster.cycle.is_due = (
        ledger.roster.version,
        ledger.openings.version,
        False,
    )
    if budget <= 0:
        cluster.timers.set("pass", cluster.now, cluster.ask_for_pass)


def _has_any_capacity(cluster: ClusterState) -> bool:
    """A replica that is to be deployed needs no CPU."""
    is_open = bool(cluster.ledger.open or cluster.ledger.preemptible_slots)
    return is_open or any(State.WAITING in context.counts for context in cluster.replicas.contexts.values())


def _most_free_cpus(cluster: ClusterState) -> float:
    """No task that asks for more can start. Worked out only for a nearly full cluster, where it rules out most."""
    ledger = cluster.ledger
    if len(ledger.open) > _FEW_WORKERS or ledger.preemptible_slots or cluster.replicas.contexts:
        return inf
    workers = map(ledger.workers.__getitem__, ledger.open)
    return max((worker.offer.cpus - worker.capacity.use.cpus for worker in workers), default=0)


def _backfill_may_have_changed(cluster: ClusterState) -> bool:
    """The reservation lately refused someone, going by starts and estimates that any news of a task can move."""
    return (
        cluster.reservations.claim is not None
        and cluster.reservations.has_refused
        and bool(cluster.changed_jobs or cluster.changed_allocations)
    )


def _any_newcomer_has_a_chance(cluster: ClusterState) -> bool:
    """Nothing has opened up, so the heads that were blocked still are."""
    claim = cluster.reservations.claim
    return _has_any_capacity(cluster) and any(
        cluster.replicas.contexts
        or cluster.candidates(group.request).has_any()
        or (claim and cluster.order.outranks(group, claim.group))
        for group in cluster.order.fresh
    )


class SchedulingCycle:
    """A reservation is worked out only once a later task has found room, which is when it begins to matter."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._reserved: Reservation | None = None
        self._claim_checked = False
        self._blocked: list[TaskGroup] = []  # those that have yet to be offered the reservation
        self._passed: set[TaskGroup] = set()  # and those that have been
        self._contenders: list[TaskGroup] = []  # of the latter, those that might make better use of it
        self._cleared: set[Worker] = set()  # a blocked lot waits for their replicas to go
        self._refused_any = False
        self._spare_cpus = inf  # the most that a task could keep past the reserved start, once that has refused one
        self.must_repeat = False  # a reservation that had refused someone has gone

    def run(self, budget: int) -> int:
        cluster, round_waits, round_changed = self._cluster, False, False
        cluster.reservations.has_refused = False
        most_cpus = _most_free_cpus(cluster)
        if not _has_any_capacity(cluster) or not cluster.order.has_head_within(most_cpus):
            return budget
        for group in cluster.order.heads():
            if group.request.cpus > most_cpus or (group.request.cpus > self._spare_cpus and self._would_delay(group)):
                self._blocked.append(group)
                round_waits |= group.request.undealt
                continue
            if not cluster.candidates(group.request).suitable():
                cluster.order.park(group)
            elif queues.cap_in_the_way(cluster, group.request, group.job.config.user):
                if cluster.replicas.contexts:
                    replica_eviction.free_cap(cluster, group, group.request)
            elif places := self._start(group):
                budget -= len(places)
                self._after_start(group, places)
                round_changed, most_cpus, self._spare_cpus = round_waits, _most_free_cpus(cluster), inf
            else:
                self._blocked.append(group)
                if cluster.replicas.contexts:
                    self._retire_for(group)
                round_waits |= group.request.undealt
                if self._refused_any and (reserved := self._reserved) and self._has_all_free_capacity(reserved):
                    if (
                        not (cluster.settings.backfill or cluster.order.out_of_turn)
                        and reserved.claim.group in self._passed
                    ):
                        break  # it is ahead of all the rest, so a long queue costs nothing
                    self._spare_cpus = reservation.spare_cpus(reserved) if reserved.is_certain else inf
            if budget <= 0 or self.must_repeat or not _has_any_capacity(cluster):
                break
        if self._contenders and self._reserved:
            self._set_reservation(reservation.contest(cluster, self._contenders, self._reserved))
        self.must_repeat |= round_changed  # with fewer workers that have room, a round is smaller and may be covered
        return budget

    def _has_all_free_capacity(self, reserved: Reservation) -> bool:
        ledger, workers = self._cluster.ledger, reserved.claim.workers
        if self._cluster.replicas.contexts or ledger.preemptible_slots or len(ledger.open) > len(workers):
            return False
        return ledger.open <= {each.name for each in workers}

    def _would_delay(self, group: TaskGroup) -> bool:
        """Of a lot that needs more than the spare CPUs. Most of a long queue is ruled out so, with no search."""
        reserved = self._reservation()
        if reserved is None or self._spare_cpus == inf or group.request.undealt:
            return False
        return not reservation.ends_in_time(self._cluster, reserved, group) and self._cluster.binds(
            reserved.claim, group
        )

    def _retire_for(self, group: TaskGroup) -> None:
        cluster, context = self._cluster, group.job.context
        if (request := demand.next_request(cluster, group)) is None:
            replica_eviction.move_for(cluster, group)
        elif context and request.replica and contexts.cap_on_replica(cluster, context):
            replica_eviction.free_cap(cluster, group, contexts.replica_request(context))
        elif worker := replica_eviction.make_space(cluster, group, request):
            self._cleared.add(worker)
            if "cleared" not in cluster.timers:  # if the lot is cancelled, nothing opens for those that it kept out
                cluster.timers.set("cleared", cluster.now + reservation.review_seconds(cluster), cluster.ask_for_pass)

    def _start(self, group: TaskGroup) -> list[Place]:
        cluster, request = self._cluster, group.request
        candidates = cluster.candidates(request)
        if group.job.context:
            return self._start_call(group, group.job.context)
        if (request.undealt or request.nodes) and not candidates.has_any():
            return []
        if request.undealt:
            dealt = total_cpus.plan_round(cluster, group, self.allows)
            total_cpus.start_round(cluster, group, dealt)
            return [place for _, place in dealt] or self._evict_for_a_part(group)
        if not request.nodes and (worker := candidates.best(partial(self.accepts, group), cluster.random)):
            places = [place_on(cluster, worker, request)]
            assigning.start(cluster, group, places)
            return places
        if request.nodes:
            return self._take(group, self._gather(group, request))
        return self._take(group, self._cheapest_eviction(group, request)) if candidates.evictable().entries else []

    def _start_call(self, group: TaskGroup, context: Job) -> list[Place]:
        cluster = self._cluster
        places = contexts.start_call(
            cluster, group, context, lambda request, place: self.allows(group, request, [place]), self._cleared
        )
        request = None if places or not cluster.ledger.preemptible_slots else demand.next_request(cluster, group)
        if request and not (request.replica and contexts.cap_on_replica(cluster, context)):
            preemption.make_way(cluster, group, self._cheapest_eviction(group, request))
        return places

    def accepts(self, group: TaskGroup, worker: Worker) -> bool:
        if self._is_unhindered(group.request) and not group.request.gpu_mem_bytes and worker.ends_at is None:
            return True
        return self.allows(group, group.request, [place_on(self._cluster, worker, group.request)])

    def _cheapest_eviction(self, group: TaskGroup, request: ResourceRequest) -> list[Clearing]:
        candidates, planner = self._cluster.candidates(request), preemption.Planner(self._cluster, request, group.job)
        choices: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            if (clearing := planner.clear(worker)) and self.allows(group, request, [clearing.place]):
                choices.append(clearing)
                return True
            return False

        candidates.evictable().first(_EVICTION_CHOICES, accept)
        return sorted(choices, key=lambda each: (candidates.locality(each.place.worker), len(each.victims)))[:1]

    def _evict_for_a_part(self, group: TaskGroup) -> list[Place]:
        """A round of one."""
        cluster, request = self._cluster, total_cpus.next_request(group)
        if not cluster.ledger.preemptible_slots or queues.cap_in_the_way(cluster, request, group.job.config.user):
            return []
        clearings = self._cheapest_eviction(group, request)
        return self._take(total_cpus.size_next(cluster, group, request), clearings) if clearings else []

    def _gather(self, group: TaskGroup, request: ResourceRequest) -> list[Clearing]:
        """Places for all the tasks of a --nodes job, or for none."""
        cluster = self._cluster
        candidates, planner = cluster.candidates(request), preemption.Planner(cluster, request, group.job)
        found: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            clearing = planner.clear(worker)
            if not clearing or not self.allows(group, request, [*(each.place for each in found), clearing.place]):
                return False
            if not filters.within_splits([*(each.place.worker for each in found), worker], request, cluster.settings):
                return False
            planner.adopt(clearing)
            found.append(clearing)
            return True

        takers = len(candidates.admitted().entries) or len(candidates.idle_in_a_crowd())
        if takers + len(candidates.evictable().entries) >= request.nodes:
            candidates.first(request.nodes, accept)
            candidates.evictable().first(request.nodes - len(found), accept)
        return found if len(found) == request.nodes else []

    def _take(self, group: TaskGroup, clearings: list[Clearing]) -> list[Place]:
        cluster, places = self._cluster, [clearing.place for clearing in clearings]
        if places and LedgerOverlay(cluster.ledger, cluster.settings).take_all(places, group.request):
            assigning.start(cluster, group, places)
        elif places:
            preemption.evict(cluster, group, clearings)
        return places

    def allows(self, group: TaskGroup, request: ResourceRequest, places: list[Place]) -> bool:
        """Whether no end of life, cap or reservation keeps the lot from these places."""
        cluster = self._cluster
        for place in places:
            if not lifetime.lasts(cluster, place.worker, group):
                return False
        if request.gpu_mem_bytes:  # what it costs is known only with the devices
            gpus = sum(share for place in places for _, share in place.gpus)
            if queues.cap_passed(cluster, request, group.job.config.user, request.cpus * len(places), gpus):
                return False
        if self._is_unhindered(request):
            return True
        if request.preemptible:
            return not any(
                preemption.shares_with_any(cluster, place.worker, cluster.cycle.making_way) for place in places
            )
        reserved = self._reservation()
        if reserved is None or not cluster.binds(reserved.claim, group):
            return True
        if reservation.allows(cluster, reserved, group, request, places):
            return True
        self._refused_any = cluster.reservations.has_refused = True
        if not reserved.is_certain and "review" not in cluster.timers:
            cluster.timers.set("review", cluster.now + reservation.review_seconds(cluster), cluster.ask_for_pass)
        return False

    def _is_unhindered(self, request: ResourceRequest) -> bool:
        return (
            not self._cluster.cycle.making_way
            if request.preemptible
            else self._cluster.reservations.claim is None and not self._blocked
        )

    def _reservation(self) -> Reservation | None:
        cluster = self._cluster
        if not self._claim_checked:
            self._claim_checked = True
            self._set_reservation(reservation.renew(cluster))
        blocked, self._blocked = self._blocked, []
        for group in blocked:
            self._passed.add(group)
            if self._reserved is None or reservation.displaces(cluster, group, self._reserved):
                self._set_reservation(reservation.offer(cluster, group, self._reserved))
            elif reservation.may_contest(cluster, group, self._reserved):
                self._contenders.append(group)
        return self._reserved

    def _set_reservation(self, reserved: Reservation | None) -> None:
        claim = reserved.claim if reserved else None
        has_opened = reserved is not None and reserved.is_open
        self.must_repeat |= self._refused_any and (claim is not self._cluster.reservations.claim or has_opened)
        if reserved is not self._reserved:
            self._spare_cpus = inf
        self._reserved, self._cluster.reservations.claim = reserved, claim

    def _after_start(self, group: TaskGroup, places: list[Place]) -> None:
        cluster = self._cluster
        cluster.reservations.reservers.pop(group, None)
        if cluster.reservations.claim and cluster.reservations.claim.group is group:
            self._set_reservation(None)
            self.must_repeat = True  # those that it kept from reserving get their turn
        elif self._reserved and not group.request.preemptible and any(map(self._reserved.claim.touches, places)):
            self._set_reservation(reservation.after_start(cluster, self._reserved, group))


def place_on(cluster: ClusterState, worker: Worker, request: ResourceRequest) -> Place:
    """Where a task would go on a worker that admits it."""
    if not request.gpu_count:
        return Place(worker, worker.capacity, ())
    outside = filters.unavailable_gpus(worker, cluster.settings)
    return Place(worker, worker.capacity, filters.pick_gpus(worker, worker.capacity.use, request, outside) or ())
