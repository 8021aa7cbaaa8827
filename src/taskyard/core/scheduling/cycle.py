"""The scheduling cycle, which goes through the waiting task groups in order and starts what it can.

For each group it checks the quotas, and then has the job's kind place the tasks, under the rules of `decision`. A group
that stays blocked is offered the reservation. Once a reservation keeps others out, the remaining groups are tried in
the order of backfill. Last, calls that are still waiting try to borrow CPUs.
"""

from collections.abc import Iterator
from math import inf

from taskyard.core.policy import ageing, filters, queues
from taskyard.core.policy.walks import Test
from taskyard.core.scheduling import headroom, loans, preemption, reservation
from taskyard.core.scheduling.decision import Decision, placer_of
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Place, Worker
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import State

MOST_PLACEMENTS = 2000  # in one step, so that no request waits long for the loop
_FEW_WORKERS = 8


def place(cluster: ClusterState, lent: loans.Lent) -> None:
    """Start all the tasks that can start, by running cycles for as long as one may find more."""
    ledger, order, state = cluster.ledger, cluster.order, cluster.cycle
    if state.roster_seen != ledger.roster.version:
        order.unpark_all()
    if ledger.nominations:
        preemption.settle_nominations(cluster)
    claim = cluster.reservations.claim
    if claim and not (claim.group.queued and order.head_of(claim.group) is claim.group):
        cluster.reservations.reservers.pop(claim.group, None)
        cluster.reservations.claim = None
        state.is_due = True
    again = has_openings(cluster) or _backfill_may_have_changed(cluster) or _any_newcomer_has_a_chance(cluster)
    budget = MOST_PLACEMENTS
    while again and budget > 0:
        current = SchedulingCycle(cluster)
        budget = current.run(budget)
        again = current.must_repeat
    order.fresh.clear()
    state.roster_seen, state.openings_seen = ledger.roster.version, ledger.openings.version
    state.is_due = False
    if budget <= 0:
        cluster.ask_for_next_pass()
    if cluster.loans.borrowers or cluster.loans.lending:
        loans.lend(cluster, lent)


def has_openings(cluster: ClusterState) -> bool:
    """Return whether anything has happened since the last cycle that could let a blocked task start."""
    return cluster.cycle.is_due or cluster.cycle.openings_seen != cluster.ledger.openings.version


def _has_any_capacity(cluster: ClusterState) -> bool:
    """Return False if no task at all could start. A replica that is to be deployed needs no free CPU."""
    if cluster.ledger.open or cluster.ledger.preemptible_slots:
        return True
    contexts = cluster.replicas.contexts
    return bool(contexts) and any(State.WAITING in context.counts for context in contexts.values())


def _most_free_cpus(cluster: ClusterState) -> float:
    """Return a bound on the CPUs that a task could get now.

    It is worked out only for a nearly full cluster, where it rules out most tasks. Otherwise it is infinite.
    """
    ledger = cluster.ledger
    if len(ledger.open) > _FEW_WORKERS or ledger.preemptible_slots or cluster.replicas.contexts:
        return inf
    return ledger.most_free_cpus()


def _backfill_may_have_changed(cluster: ClusterState) -> bool:
    """Return whether a task that the reservation refused might pass now. Any news of a task can move the forecast."""
    has_refused = cluster.reservations.claim is not None and cluster.reservations.has_refused
    return has_refused and bool(cluster.changed_jobs or cluster.changed_allocations)


def _any_newcomer_has_a_chance(cluster: ClusterState) -> bool:
    """Return whether a group that is new at the head of its line could start, or could take the reservation.

    This is asked when nothing has opened up, so the heads that were blocked before still are.
    """
    claim = cluster.reservations.claim
    return _has_any_capacity(cluster) and any(
        cluster.replicas.contexts
        or cluster.candidates(group.request).has_any()
        or (claim and cluster.order.outranks(group, claim.group))
        for group in cluster.order.fresh
    )


class SchedulingCycle(Decision):
    """One walk through the waiting task groups. It decides as any `Decision` does, and also keeps the reservation.

    A reservation is worked out only once a later task has found a place, which is when it begins to matter.
    """

    def __init__(self, cluster: ClusterState) -> None:
        super().__init__(cluster)
        self._claim_checked = False  # whether the reservation of the last cycle has been renewed
        self._blocked: list[TaskGroup] = []  # blocked groups that have yet to be offered the reservation
        self._passed: set[TaskGroup] = set()  # and those that have been
        self._contenders: list[TaskGroup] = []  # of the latter, those that might make better use of it
        self._refused_any = False  # whether the reservation has kept a task out in this cycle
        self._spare_cpus = inf  # the most that a task could keep past the reserved start, once that has refused one
        self._most_cpus = inf  # a bound on the CPUs that a task could get now
        self._headroom = headroom.Headroom(self, self._note_refusal)
        self.must_repeat = False  # a group that was passed over might start in another cycle

    def run(self, budget: int) -> int:
        """Start up to about `budget` tasks, and return what is left of that."""
        cluster = self.cluster
        cluster.reservations.has_refused = False
        cluster.order.compared_at = cluster.now
        self._most_cpus = _most_free_cpus(cluster)
        if not _has_any_capacity(cluster) or not cluster.order.has_head_within(self._most_cpus):
            return budget
        # A request whose size is still open shrinks as workers fill up, so a later start can unblock it.
        unsized_waits = unsized_may_fit = False
        for group in self._heads():
            request = group.request
            if self._needs_too_many_cpus(group) and not cluster.order.family_of(group).is_crowded:
                self._blocked.append(group)
                unsized_waits |= request.is_unsized
                continue
            if not cluster.candidates(request).suitable():
                cluster.order.park(group)
            elif queues.cap_in_the_way(cluster, request, group.job.user):
                if cluster.replicas.contexts:
                    placer_of(group).on_capped(group, request)
            elif places := placer_of(group).place(self, group):
                budget -= len(places)
                self._after_start(group, places)
                unsized_may_fit = unsized_waits
                self._most_cpus, self._spare_cpus = _most_free_cpus(cluster), inf
                self._headroom.spaces.clear()
            else:
                self._blocked.append(group)
                if cluster.replicas.contexts:
                    placer_of(group).on_blocked(self, group)
                unsized_waits |= request.is_unsized
                if self._refused_any and (reserved := self._reserved) and self._has_all_free_capacity(reserved):
                    may_be_passed = cluster.settings.backfill or cluster.order.out_of_turn
                    if not may_be_passed and reserved.claim.group in self._passed:
                        break  # it is ahead of all the rest, so a long queue costs nothing
                    self._spare_cpus = reservation.spare_cpus(reserved) if reserved.is_certain else inf
            if budget <= 0 or self.must_repeat or not _has_any_capacity(cluster):
                break
        if self._contenders and self._reserved:
            self._set_reservation(reservation.contest(cluster, self._contenders, self._reserved))
        self.must_repeat |= unsized_may_fit
        return budget

    def _heads(self) -> Iterator[TaskGroup]:
        """Yield the heads in order, until one would be backfilled. Then yield the rest in the order of backfill."""
        cluster, passed = self.cluster, set[TaskGroup]()
        reorders = cluster.settings.backfill and cluster.settings.order != "fifo"
        for group in cluster.order.heads(self._sieve, passed):
            if reorders and self._would_be_backfilled(group):
                yield from cluster.order.backfill_heads(self._sieve, passed)
                return
            yield group

    def _would_be_backfilled(self, group: TaskGroup) -> bool:
        """Return whether there are resources for a guaranteed group, and a reservation that keeps others out."""
        cluster, request, claim = self.cluster, group.request, self.cluster.reservations.claim
        if request.cpus > self._most_cpus or request.preemptible:
            return False
        is_behind = self._blocked or self._passed or (claim and cluster.binds(claim, group))
        if not is_behind or not cluster.candidates(request).has_any():
            return False
        return (reserved := self.reservation()) is not None and not reserved.is_open

    def _sieve(self, head: TaskGroup) -> Test:
        """Return the test for the other lines of a crowded family, whose head has not started.

        A head that was parked says nothing about the next one, which may still need the reservation.
        """
        order = self.cluster.order
        if order.is_parked(head) and self.cluster.candidates(order.family_of(head).request).suitable():
            return headroom.anything
        return headroom.nothing if head.request.cpus > self._most_cpus else self._headroom.test_for(head)

    def _needs_too_many_cpus(self, group: TaskGroup) -> bool:
        """Return whether the group's CPUs alone keep it from starting, which is quick to tell."""
        cpus = group.request.cpus
        return cpus > self._most_cpus or (cpus > self._spare_cpus and self._would_delay(group))

    def _has_all_free_capacity(self, reserved: Reservation) -> bool:
        """Return whether a task could start nowhere but on the reserved workers."""
        ledger, workers = self.cluster.ledger, reserved.claim.workers
        if self.cluster.replicas.contexts or ledger.preemptible_slots or len(ledger.open) > len(workers):
            return False
        return ledger.open <= {each.name for each in workers}

    def _would_delay(self, group: TaskGroup) -> bool:
        """Return whether a group that needs more than the spare CPUs would delay the reserved start.

        Most of a long queue is ruled out in this way, with no search.
        """
        cluster, reserved = self.cluster, self.reservation()
        if reserved is None or self._spare_cpus == inf or group.request.is_unsized:
            return False
        return not reservation.ends_in_time(cluster, reserved, group) and cluster.binds(reserved.claim, group)

    def _may_be_reserved(self, worker: Worker) -> bool:
        """Return whether there is a reservation, or a blocked group that is about to be offered one."""
        return self.cluster.reservations.claim is not None or bool(self._blocked)

    def allows(self, group: TaskGroup, request: ResourceRequest, places: list[Place]) -> bool:
        """Decide as `Decision.allows` does. If the reservation refuses, arrange for that to be reviewed later."""
        veto = next(self.vetoes(group, request, places), None)
        if veto is filters.RESERVED:
            self._note_refusal()
        return veto is None

    def _note_refusal(self) -> None:
        """Record that the reservation has kept a task out, and have it reviewed if time alone could change that."""
        cluster = self.cluster
        self._refused_any = cluster.reservations.has_refused = True
        if self._reserved and not self._reserved.is_certain and "review" not in cluster.timers:
            cluster.wake_at("review", cluster.now + reservation.review_seconds(cluster))

    def reservation(self) -> Reservation | None:
        """Return the reservation, after offering it to each group that has been found blocked since the last call."""
        cluster = self.cluster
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
        """Replace the reservation. If the old one refused a task that the new one may not, the cycle must repeat."""
        claim = reserved.claim if reserved else None
        has_opened = reserved is not None and reserved.is_open
        is_later = bool(reserved and self._reserved and reserved.deadline > self._reserved.deadline)
        has_changed = claim is not self.cluster.reservations.claim or has_opened or is_later
        self.must_repeat |= self._refused_any and has_changed
        if reserved is not self._reserved:
            self._spare_cpus = inf
        state = self.cluster.reservations
        if claim is None or state.claim is None or claim.group is not state.claim.group:
            state.by_age = claim.group if claim and ageing.has_turn(self.cluster, claim.group) else None
        self._reserved, state.claim = reserved, claim

    def _after_start(self, group: TaskGroup, places: list[Place]) -> None:
        """End the reservation if its own group has started, or update it if another has started on its workers."""
        state = self.cluster.reservations
        state.reservers.pop(group, None)
        if state.claim and state.claim.group is group:
            self._set_reservation(None)
            self.must_repeat = True  # those that it kept from reserving get their turn
        elif self._reserved and not group.request.preemptible and any(map(self._reserved.claim.touches, places)):
            self._set_reservation(reservation.after_start(self.cluster, self._reserved, group))
