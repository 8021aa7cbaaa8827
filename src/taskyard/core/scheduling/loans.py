"""The last stage of the scheduling cycle: calls that found no CPUs borrow those of the task that submitted them.

That lets a task wait for its calls on a full worker. A call on a loan goes through the same filters, caps and choice of
GPUs as any task, but asks only for the CPUs that its lenders do not cover. `_EXEMPTIONS` lists how else it differs.

A borrowed slot is charged whatever its lenders do not cover: the excess of a call that is larger than they are, and
all of it once they have ended. That part is worked out again in every step, and so is never saved.
"""

from typing import NamedTuple, Protocol, cast

from msgspec.structs import replace

from taskyard.core.policy import filters, queues
from taskyard.core.policy.filters import FilterReason, Rule
from taskyard.core.scheduling import ancestry, bookings, preemption
from taskyard.core.scheduling.ancestry import Ancestor
from taskyard.core.scheduling.decision import Placer, place_on
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup, tally
from taskyard.core.state.kind import Task
from taskyard.core.state.workers import Allocation, Place, Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest


def _unreachable(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker only if it is not connected."""
    return None if worker.connected else filters.UNREACHABLE


def _workers_own_limit(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker only at the task limit that it set itself."""
    return filters.TASK_LIMIT if worker.slots >= worker.offer.max_tasks else None


def _split_for_the_rest(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Apply strict sharing only to a call that needs CPUs beyond its loan."""
    return filters.split_in_use(worker, request, settings) if request.cpus else None


# The filters that do not apply to a loan, each with the milder one that takes its place, if any. The lender already
# runs on the worker, and cannot end before its calls. For the same reason a loan is subject neither to the worker's
# lifetime nor to the reservation: the lender may be in the way of that reservation until the call has ended.
# Nor does a booking of the whole machine keep it out, though one of GPUs keeps those from it.
_EXEMPTIONS: dict[Rule, Rule | None] = {
    filters.not_ready: _unreachable,  # a worker that is draining, upgrading or quarantined still takes the call
    filters.excluded: None,
    filters.barred: None,
    filters.memory_pressure: None,
    filters.task_limit: _workers_own_limit,  # the lender already counts against max_tasks_per_worker
    filters.split_in_use: _split_for_the_rest,  # borrowed CPUs are already counted in the lender's split
}
_SUITABILITY = tuple(filter(None, (_EXEMPTIONS.get(rule, rule) for rule in filters.SUITABILITY)))
_CAPACITY = tuple(filter(None, (_EXEMPTIONS.get(rule, rule) for rule in filters.CAPACITY)))
_LIFTED_BY_MAKING_SPACE = {filters.BUSY, filters.GPU_IN_USE, filters.GPU_LOST}


class Borrower(Placer, Protocol):
    """What a kind of job must also provide if it has a lineage, and so may borrow."""

    def request_on(self, group: TaskGroup, worker: Worker) -> ResourceRequest | None:
        """Return all that the group's next task needs on its lender's worker, or None if it cannot run there."""

    def gpu_request(self, group: TaskGroup) -> ResourceRequest:
        """Return the request under which that task's GPUs count against the caps."""

    def make_space_on(self, group: TaskGroup, worker: Worker, request: ResourceRequest) -> None:
        """Ask idle replicas on the worker to leave, if that lets the request fit."""

    def start_borrowed(self, group: TaskGroup, place: Place) -> Allocation:
        """Start the group's next task here on borrowed CPUs, and return the allocation that it is in."""


class Loan(NamedTuple):
    """The CPUs that some lenders can give to a call."""

    parts: list[tuple[Ancestor, int]]  # each lender, with what it gives
    cpus: int  # from all of them
    guest_cpus: int  # from those that do not count against the caps of the call's queue


class Lent:
    """How many CPUs each task has lent on each worker."""

    def __init__(self) -> None:
        self._cpus: dict[tuple[Task, Worker], int] = {}

    def by(self, lender: Ancestor) -> int:
        """Return how many CPUs this attempt has lent."""
        return self._cpus.get((lender.task, lender.allocation.worker), 0)

    def offer(self, lenders: list[Ancestor], request: ResourceRequest, wanted_cpus: int) -> Loan:
        """Return a loan of as many of the wanted CPUs as the lenders have left, taken from the nearest first."""
        parts: list[tuple[Ancestor, int]] = []
        cpus = guest_cpus = 0
        for lender in lenders:
            theirs = lender.allocation.group.request
            if (part := min(theirs.cpus - self.by(lender), wanted_cpus - cpus)) > 0:
                parts.append((lender, part))
                cpus += part
                if not request.preemptible and (theirs.preemptible or theirs.queue != request.queue):
                    guest_cpus += part
        return Loan(parts, cpus, guest_cpus)

    def add(self, loan: Loan) -> None:
        """Count the loan against its lenders."""
        for lender, cpus in loan.parts:
            tally(self._cpus, (lender.task, lender.allocation.worker), cpus)


def lenders_on(cluster: ClusterState, job: Job, worker: Worker) -> list[Ancestor]:
    """Return the job's ancestors that can lend on this worker, nearest first.

    A task with a backlog behind it cannot, since the worker would give its slot to the next task as soon as it ended.
    """
    return [each for each in ancestry.ancestors_on(cluster, job, worker) if not each.allocation.backlog]


def settle(cluster: ClusterState) -> Lent:
    """Charge each borrowed allocation what its lenders no longer cover, before a cycle can give their CPUs away."""
    lent = Lent()
    cluster.loans.guest_cpus = {}
    if not cluster.loans.borrowers:
        return lent
    of_borrowers = cluster.ledger.allocations_of_all(cluster.loans.borrowers.values())
    allocations = (each for each in of_borrowers if each.borrowed and each.slots)
    for allocation in sorted(allocations, key=lambda each: each.id):
        request = allocation.group.request
        wanted_cpus = request.cpus * allocation.slots
        loan = lent.offer(lenders_on(cluster, allocation.job, allocation.worker), request, wanted_cpus)
        _record(cluster, lent, loan, allocation, wanted_cpus - loan.cpus)
    return lent


def _record(cluster: ClusterState, lent: Lent, loan: Loan, allocation: Allocation, uncovered: int) -> None:
    """Count the loan, and divide the CPUs that no loan covers among the allocation's slots."""
    unlent_cpus = uncovered // allocation.slots
    lent.add(loan)
    tally(cluster.loans.guest_cpus, allocation.group.request.queue, loan.guest_cpus)
    if unlent_cpus != allocation.unlent_cpus:
        slots = allocation.slots
        cluster.ledger.charge(allocation, -slots)
        allocation.unlent_cpus = unlent_cpus
        cluster.ledger.charge(allocation, slots)
        cluster.changed_allocations[allocation.id] = allocation


def lend(cluster: ClusterState, lent: Lent) -> None:
    """Start on borrowed CPUs the calls that found none of their own."""
    state = cluster.loans
    was_lending, state.lending = state.lending, set()
    for job in state.borrowers.values():
        queued = [group for group in job.groups.values() if group.queued]
        # Calls in a backlog count too. Otherwise they and their lender's backlog could recall each other for ever.
        if not (queued or any(each.borrowed or each.backlog for each in cluster.ledger.allocations_of(job).values())):
            continue
        allocations = [each.allocation for each in ancestry.ancestors(cluster, job)]
        state.lending.update(allocations)
        for allocation in allocations:
            if allocation.backlog and allocation not in was_lending:
                cluster.changed_allocations[allocation.id] = allocation  # so that its backlog is recalled
        for group in queued:
            for worker in dict.fromkeys(allocation.worker for allocation in allocations):
                _lend_on(cluster, lent, group, worker)


def _lend_on(cluster: ClusterState, lent: Lent, group: TaskGroup, worker: Worker) -> None:
    """Start as many of the group's calls as its lenders on this worker have CPUs for.

    A call that its lenders cannot cover starts only while the nearest of them has lent nothing.
    """
    lenders = lenders_on(cluster, group.job, worker)
    if not lenders or any(each.key in each.allocation.stopping for each in lenders):
        return
    kind = cast("Borrower", group.job.kind)
    while group.queued:
        loan = lent.offer(lenders, group.request, group.request.cpus)
        if loan.cpus < group.request.cpus and lent.by(lenders[0]):
            return
        place = _find_place(cluster, kind, group, worker, loan)
        if place is None:
            return
        allocation = kind.start_borrowed(group, place)
        earlier_cpus = allocation.unlent_cpus * (allocation.slots - 1)  # its other slots stay charged
        _record(cluster, lent, loan, allocation, earlier_cpus + group.request.cpus - loan.cpus)
        if cluster.reservations.has_refused:  # the call may put off the reserved start, which makes time for others
            cluster.ask_for_next_pass()


def _find_place(cluster: ClusterState, kind: Borrower, group: TaskGroup, worker: Worker, loan: Loan) -> Place | None:
    """Return where the group's next call can start now with this loan. If the worker is full, begin to make space."""
    whole = kind.request_on(group, worker)
    if whole is None or not filters.passes(_SUITABILITY, worker, whole, cluster.settings):
        return None
    rest = replace(whole, cpus=whole.cpus - loan.cpus)
    capped_cpus = rest.cpus + loan.guest_cpus
    if queues.cap_never_met(cluster, whole) or (capped_cpus and queues.cpu_cap_passed(cluster, rest, capped_cpus)):
        return None
    if rest.preemptible and preemption.is_making_way(cluster, worker):
        return None
    refusals = filters.refusals(_CAPACITY, worker, rest, cluster.settings)
    if not refusals:
        place = place_on(cluster, worker, rest)
        if place.gpus and not bookings.closed_gpus(cluster, group, worker).isdisjoint(dict(place.gpus)):
            return None
        return place if _claim_gpu_quota(cluster, kind, group, place) else None
    if _LIFTED_BY_MAKING_SPACE.issuperset(refusals):
        kind.make_space_on(group, worker, rest)
        if cluster.ledger.preemptible_slots and not rest.preemptible:
            clearing = preemption.Planner(cluster, rest, group.job, borrows=True).clear(worker)
            if clearing and _claim_gpu_quota(cluster, kind, group, clearing.place):
                preemption.make_way(cluster, group, [clearing])
    return None


def _claim_gpu_quota(cluster: ClusterState, kind: Borrower, group: TaskGroup, place: Place) -> bool:
    """Return whether the place's GPUs are within the caps. If they are not, ask idle replicas to give up theirs."""
    request, gpus = kind.gpu_request(group), sum(share for _, share in place.gpus)
    if place.gpus and queues.gpu_cap_passed(cluster, request, group.job.user, gpus):
        kind.on_capped(group, request)
        return False
    return True
