"""A task lends its CPUs to the calls that it submits, so that it can wait for them on a full worker.

A borrowed slot is charged whatever its lenders do not cover: the excess of a call that is larger than they are, and
all of it once they have ended. That part is worked out again in every step, and so is never saved.
"""

from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core.kinds import contexts, nesting, replica_eviction
from taskyard.core.kinds.nesting import Ancestor, Task
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import preemption
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup, tally
from taskyard.core.state.ledger import Allocation, Place, Worker
from taskyard.model.resources import ResourceRequest


class Loan(NamedTuple):
    """The CPUs that some lenders can give to a call."""

    parts: list[tuple[Ancestor, int]]
    cpus: int  # from all of them
    guest_cpus: int  # from those that do not count against the caps of the call's queue


class Lent:
    """How many CPUs each task has lent on each worker."""

    def __init__(self) -> None:
        self._cpus: dict[tuple[Task, Worker], int] = {}

    def by(self, lender: Ancestor) -> int:
        return self._cpus.get((lender.task, lender.allocation.worker), 0)

    def offer(self, lenders: list[Ancestor], request: ResourceRequest, wanted_cpus: int) -> Loan:
        """As many of the wanted CPUs as the lenders have left, taken from the nearest first."""
        parts, cpus, guest_cpus = [], 0, 0
        for lender in lenders:
            theirs = lender.allocation.group.request
            if (part := min(theirs.cpus - self.by(lender), wanted_cpus - cpus)) > 0:
                parts.append((lender, part))
                cpus += part
                if not request.preemptible and (theirs.preemptible or theirs.queue != request.queue):
                    guest_cpus += part
        return Loan(parts, cpus, guest_cpus)

    def add(self, loan: Loan) -> None:
        for lender, cpus in loan.parts:
            tally(self._cpus, (lender.task, lender.allocation.worker), cpus)


def lenders_on(cluster: ClusterState, job: Job, worker: Worker) -> list[Ancestor]:
    """The job's ancestors that can lend on this worker, nearest first.

    A task whose lane has a backlog cannot, since the worker would give its slot to the next task as soon as it ended.
    """
    return [each for each in nesting.ancestors_on(cluster, job, worker) if not each.allocation.backlog]


def settle(cluster: ClusterState) -> Lent:
    """Charge each borrowed lane what its lenders no longer cover, before the pass can give their CPUs away."""
    lent, cluster.loans.guest_cpus = Lent(), {}
    allocations = (
        allocation
        for job in cluster.loans.borrowers.values()
        for allocation in cluster.ledger.allocations_of(job).values()
        if allocation.borrowed and allocation.slots
    )
    for allocation in sorted(allocations, key=lambda each: each.id):
        request = allocation.group.request
        loan = lent.offer(
            lenders_on(cluster, allocation.group.job, allocation.worker), request, request.cpus * allocation.slots
        )
        _book(cluster, lent, loan, allocation, (request.cpus * allocation.slots - loan.cpus) // allocation.slots)
    return lent


def _book(cluster: ClusterState, lent: Lent, loan: Loan, allocation: Allocation, unlent_cpus: int) -> None:
    lent.add(loan)
    tally(cluster.loans.guest_cpus, allocation.group.request.queue, loan.guest_cpus)
    if unlent_cpus != allocation.unlent_cpus:
        slots = allocation.slots
        cluster.ledger.charge(allocation, -slots)
        allocation.unlent_cpus = unlent_cpus
        cluster.ledger.charge(allocation, slots)
        cluster.changed_allocations[allocation.id] = allocation


def lend(cluster: ClusterState, lent: Lent) -> None:
    """After the pass, start on borrowed CPUs the calls that found none of their own."""
    was_lending, cluster.loans.lending = cluster.loans.lending, set()
    for job in cluster.loans.borrowers.values():
        queued = [group for group in job.groups.values() if group.queued]
        if not (queued or any(allocation.borrowed for allocation in cluster.ledger.allocations_of(job).values())):
            continue
        allocations = [each.allocation for each in nesting.ancestors(cluster, job)]
        cluster.loans.lending.update(allocations)
        for allocation in allocations:
            if allocation.backlog and allocation not in was_lending:
                cluster.changed_allocations[allocation.id] = allocation  # so that its backlog is recalled
        for group in queued:
            for worker in dict.fromkeys(allocation.worker for allocation in allocations):
                _lend_on(cluster, lent, group, worker)


def _lend_on(cluster: ClusterState, lent: Lent, group: TaskGroup, worker: Worker) -> None:
    """A call that its lenders cannot cover starts only while the nearest of them has lent nothing."""
    lenders = lenders_on(cluster, group.job, worker)
    if not lenders or any(each.key in each.allocation.stopping for each in lenders):
        return
    while group.queued:
        loan = lent.offer(lenders, group.request, group.request.cpus)
        if (loan.cpus < group.request.cpus and lent.by(lenders[0])) or not (
            allocation := _start(cluster, group, worker, loan)
        ):
            return
        _book(cluster, lent, loan, allocation, group.request.cpus - loan.cpus)
        if cluster.reservations.has_refused:  # the call may put off the reserved start, which makes time for others
            cluster.timers.set("pass", cluster.now, cluster.ask_for_pass)


def _start(cluster: ClusterState, group: TaskGroup, worker: Worker, loan: Loan) -> Allocation | None:
    """Start the lot's next call, if all that the loan does not cover is free.

    The lender already counts against the task limit. No reservation keeps the call out, since the lender may be in
    the way of that reservation until the call has ended. A worker that is leaving takes the call, but no replica.
    """
    context, needed, replica = group.job.context, group.request, None
    if context:
        live = contexts.replicas(cluster, context)
        replica = next((each.key for each in live if each.is_idle and each.allocation.worker is worker), None)
        if replica is None and (worker.leaving or not contexts.may_grow(cluster, group, context, live)):
            return None
        needed = group.request if replica else contexts.with_replica(group, context)
    if not (worker.connected and worker.slots < worker.offer.max_tasks) or queues.cap_never_met(cluster, needed):
        return None
    if not filters.passes(filters.PERMANENT, worker, needed, cluster.settings):
        return None
    if filters.disk_pressure(worker, needed, cluster.settings):  # the worker might hand the call straight back
        return None
    if group.request.preemptible and preemption.is_making_way(cluster, worker):
        return None
    request = replace(needed, cpus=needed.cpus - loan.cpus)
    if request.cpus and filters.split_in_use(worker, request, cluster.settings):
        return None
    if (cpus := request.cpus + loan.guest_cpus) and queues.cpu_cap_passed(cluster, request, cpus):
        return None
    if (place := _capacity_for(cluster, group, worker, request)) is None:
        return None
    if context:
        place = Place(worker, worker.capacity, (), replica or contexts.load(cluster, context, place))
    place = place._replace(borrowed=True)
    contexts.start_on(cluster, group, place)
    return worker.allocations[group, place]


def _capacity_for(cluster: ClusterState, group: TaskGroup, worker: Worker, request: ResourceRequest) -> Place | None:
    """Where the shape fits now. If it does not, ask the replicas and preemptible tasks in its way to leave."""
    use, outside = worker.capacity.use, filters.unavailable_gpus(worker, cluster.settings)
    if filters.fits(worker, use, request, outside):
        place = Place(worker, worker.capacity, filters.pick_gpus(worker, use, request, outside) or ())
        return place if _is_within_gpu_caps(cluster, group, place) else None
    replica_eviction.make_space(cluster, group, replace(request, on=(worker.name,)), borrows=True)
    if cluster.ledger.preemptible_slots and not request.preemptible:
        clearing = preemption.Planner(cluster, request, group.job, borrows=True).clear(worker)
        if clearing and _is_within_gpu_caps(cluster, group, clearing.place):
            preemption.make_way(cluster, group, [clearing])
    return None


def _is_within_gpu_caps(cluster: ClusterState, group: TaskGroup, place: Place) -> bool:
    capped = contexts.replica_request(group.job.context) if group.job.context else group.request
    if place.gpus and queues.gpu_cap_passed(
        cluster, capped, group.job.config.user, sum(share for _, share in place.gpus)
    ):
        replica_eviction.free_cap(cluster, group, capped)
        return False
    return True
