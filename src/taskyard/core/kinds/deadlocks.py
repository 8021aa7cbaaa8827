"""Find tasks that wait for calls which cannot start until those same tasks end, and get them out of that.

A task is taken to wait for its calls unless they are detached. Where only CPUs are lacking, the waiting tasks of one
user lend them to each other's calls. Otherwise the calls of one job fail, with the cause.
"""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from taskyard.core.explain import pool_reasons
from taskyard.core.kinds import calls, contexts, replicas
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import ancestry, loans
from taskyard.core.scheduling.ancestry import Ancestor
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.kind import Task
from taskyard.core.state.workers import Allocation, Capacity, Use, Worker
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest

_CHECK_SECONDS = 1.0
_CHECK_SECONDS_FOR_EACH_JOB = 0.01
_PATIENCE_SECONDS = 5.0  # for a worker that is just attaching, or a task that cancels its calls


def watch(cluster: ClusterState) -> None:
    """Set a timer for a check, if any nested call is waiting."""
    if "deadlocks" not in cluster.timers and any(map(_queued, cluster.loans.borrowers.values())):
        seconds = max(_CHECK_SECONDS, _CHECK_SECONDS_FOR_EACH_JOB * len(cluster.loans.borrowers))
        cluster.timers.set("deadlocks", cluster.now + seconds, partial(_ask_for_check, cluster))


def _ask_for_check(cluster: ClusterState) -> None:
    cluster.calls.deadlock_check_due = True


def check(cluster: ClusterState) -> None:
    """Get one job of calls out of its deadlock, if there is any. The others can usually go on once it has ended."""
    cluster.calls.deadlock_check_due = False
    _retire_a_useless_replica(cluster)
    held, blocked = _deadlocked(cluster)
    since = {group: cluster.calls.deadlocked_since.get(group, cluster.now) for group in blocked}
    cluster.calls.deadlocked_since = since
    if any(_borrow_from_others(cluster, held, group) for group in blocked):
        return
    if overdue := [group for group in blocked if cluster.now >= since[group] + _PATIENCE_SECONDS]:
        _fail(cluster, overdue[-1])


def reasons(cluster: ClusterState) -> dict[TaskGroup, Reason]:
    """Explain each group of calls that cannot start before its task ends. Detached calls are left to wait for that."""
    remedy = "If the task waits for these calls, it never ends: cancel them, and leave them more of what they need."
    _, blocked = _deadlocked(cluster, with_detached=True)
    return {group: Reason(Code.BUSY, f"it needs what {_holders(cluster, group.job)}", 0, remedy) for group in blocked}


def _holders(cluster: ClusterState, job: Job) -> str:
    """Return the end of a sentence that says which tasks hold what the job's calls need."""
    parent, position = job.kind.lineage[0]
    task = f"{parent}.{cluster.jobs[parent].indexes.index(position)}"
    return f"is held by task {task}, which submitted it, or by other tasks whose calls are waiting too"


def _kind_of(job: Job) -> calls.CallKind:
    assert isinstance(job.kind, calls.CallKind)
    return job.kind


def _queued(job: Job) -> list[TaskGroup]:
    """Return the job's groups that want a slot."""
    return [group for group in job.groups.values() if group.queued]


def _waiting_tasks(cluster: ClusterState, *, with_detached: bool = False) -> dict[Job, Ancestor]:
    """Return the running task that waits for each job of nested calls."""
    waiting: dict[Job, Ancestor] = {}
    for job in cluster.loans.borrowers.values():
        parent = next(ancestry.ancestors(cluster, job), None)
        is_awaited = with_detached or not _kind_of(job).rules.detach
        is_running = parent is not None and parent.key not in parent.allocation.stopping
        if is_awaited and parent and is_running and parent.task == job.kind.lineage[0]:
            waiting[job] = parent
    return waiting


def _retire_a_useless_replica(cluster: ClusterState) -> None:
    """Retire an idle replica if a nested call could start elsewhere, but for the most replicas that it may have.

    That is done only if the tasks that wait for calls leave the call too little beside every idle replica.
    """
    waiting = _waiting_tasks(cluster)
    if not (served := [(group, job.kind.served_by) for job in waiting if job.kind.served_by for group in _queued(job)]):
        return
    held = _Held(cluster, list({each.task: each for each in waiting.values()}.values()))
    for group, context_id in served:
        context = cluster.jobs[context_id]
        live = replicas.live(cluster, context)
        idle = [each for each in live if each.is_idle]
        movable = [each for each in idle if not each.is_pinned and each.allocation.worker.connected]
        if not movable or contexts.kind_of(context).may_grow(group.job, live):
            continue
        if held.lets_start(group) and not any(held.lets_start_on(group, each.allocation.worker) for each in idle):
            replicas.retire(cluster, movable[0], f"job {group.job.id} needed it on another worker")
            cluster.ask_for_next_pass()
            return


def _deadlocked(cluster: ClusterState, *, with_detached: bool = False) -> tuple["_Held", list[TaskGroup]]:
    """Return what the deadlocked tasks hold, and the groups of calls that this keeps from starting, oldest first.

    It begins with every task that waits for calls, and drops those whose calls could start once all others had ended.
    """
    waiting = _waiting_tasks(cluster, with_detached=with_detached)
    nothing = _Held(cluster, [])
    queued = [group for job in waiting for group in _queued(job)]
    queued = [group for group in queued if nothing.lets_start(group) or _suits_a_pool(cluster, group)]
    stuck = {each.task: each for each in waiting.values()}
    while True:
        held = _Held(cluster, list(stuck.values()))
        queued = [group for group in queued if not held.lets_start(group)]
        unable = {group.job.id for group in queued} | {task[0] for task in stuck}
        still = {each.task: each for job, each in waiting.items() if job.id in unable and each.task in stuck}
        if len(still) == len(stuck):
            return held, queued
        stuck = still


def _suits_a_pool(cluster: ClusterState, group: TaskGroup) -> bool:
    """Return whether a new worker of some pool could run one of the group's calls."""
    request = group.job.kind.request_on_new_worker(group.request)
    return pool_reasons.of_pools(cluster, group).can_fit and not queues.cap_never_met(cluster, request)


class _Held:
    """The cluster as it would be if only these tasks, the replicas that they run in and the deployed ones were left."""

    def __init__(self, cluster: ClusterState, tasks: list[Ancestor]) -> None:
        self.cluster, self.tasks = cluster, tasks
        self.lent = loans.Lent()  # what those tasks have lent to each other
        self._gpus: dict[str, int] = {}  # what is in use of each GPU
        self._uses: dict[Capacity, Use] = {}  # and of each capacity
        self._slots = Counter(each.allocation.worker for each in tasks)  # how many of the tasks each worker has
        self._guaranteed: Counter[tuple[object, ...]] = Counter()  # what counts against each cap and split
        self._served: set[int] = set()  # the contexts that have a deployed replica to spare
        occupied = {each.allocation.replica for each in tasks}
        for context in cluster.replicas.contexts.values():
            for replica in replicas.live(cluster, context):
                if replica.is_pinned or replica.key in occupied:
                    self._charge(replica.allocation)
                if replica.is_pinned and replica.key not in occupied:
                    self._served.add(context.id)
        for allocation in (each.allocation for each in tasks):
            self._charge(allocation)
            if allocation.borrowed:
                request = allocation.group.request
                lenders = loans.lenders_on(cluster, allocation.job, allocation.worker)
                loan = self.lent.offer(lenders, request, request.cpus)
                self.lent.add(loan)
                self._guaranteed["max_cpus", request.queue] += loan.guest_cpus

    def _use(self, capacity: Capacity) -> Use:
        return self._uses.setdefault(capacity, Use(self._gpus))

    def _charge(self, allocation: Allocation) -> None:
        """Charge one slot of the allocation to its capacity, and to the caps and splits that it counts against."""
        request, gpus = allocation.request, sum(share for _, share in allocation.gpus)
        self._use(allocation.capacity).charge(request, allocation.gpus, +1)
        if not request.preemptible:
            self._guaranteed[allocation.capacity, request.queue] += request.cpus
            self._guaranteed["max_cpus", request.queue] += request.cpus
            self._guaranteed["max_gpus", request.queue] += gpus
            self._guaranteed["max_gpus_per_user", request.queue, allocation.job.user] += gpus

    def lets_start(self, group: TaskGroup) -> bool:
        """Return whether one of the group's calls could start on some worker, present or to be added by a pool."""
        cluster, request = self.cluster, self._request_of(group)
        if queues.cap_never_met(cluster, request):
            return False
        for worker in dict.fromkeys(each.allocation.worker for each in ancestry.ancestors(cluster, group.job)):
            if self.lets_borrow(group, worker, ancestry.ancestors_on(cluster, group.job, worker)):
                return True
        if not self._is_within_caps(group, request, request.cpus):
            return False
        if any(self._takes(worker, request) for worker in cluster.ledger.workers.values()):
            return True
        pools = pool_reasons.of_pools(cluster, group)
        return pools.can_fit and all(reason.code is not Code.POOL_FULL for reason in pools.reasons)

    def lets_start_on(self, group: TaskGroup, worker: Worker) -> bool:
        """Return whether one of the group's calls could start on this worker, with borrowed CPUs or its own."""
        request, lenders = self._request_of(group), ancestry.ancestors_on(self.cluster, group.job, worker)
        if lenders and self.lets_borrow(group, worker, lenders):
            return True
        return self._is_within_caps(group, request, request.cpus) and self._takes(worker, request)

    def _takes(self, worker: Worker, request: ResourceRequest) -> bool:
        """Return whether the worker could take the request without a loan.

        One that is draining or upgrading takes nothing until its tasks have ended.
        """
        settings = self.cluster.settings
        has_slot = self._slots[worker] < (1 if worker.is_draining else filters.max_tasks(worker, settings))
        return has_slot and not filters.excluded(worker, request, settings) and self._fits(worker, request, 0)

    def lets_borrow(self, group: TaskGroup, worker: Worker, lenders: list[Ancestor]) -> bool:
        """Return whether one of the group's calls could start on this worker with CPUs from these lenders."""
        request = self._request_of(group)
        if worker.leaving and group.job.kind.served_by:
            return False
        loan = self.lent.offer(lenders, request, request.cpus)
        capped_cpus = request.cpus - loan.cpus + loan.guest_cpus
        return self._is_within_caps(group, request, capped_cpus) and self._fits(worker, request, loan.cpus)

    def _request_of(self, group: TaskGroup) -> ResourceRequest:
        """Return what one of the group's calls needs, with a new replica unless a deployed one is to spare."""
        kind = group.job.kind
        return group.request if kind.served_by in self._served else kind.request_on_new_worker(group.request)

    def _fits(self, worker: Worker, request: ResourceRequest, lent_cpus: int) -> bool:
        """Return whether the request could ever run on the worker beside the held tasks, given this many lent CPUs."""
        settings, cpus = self.cluster.settings, request.cpus - lent_cpus
        if not filters.passes(filters.PERMANENT, worker, request, settings):
            return False
        split = filters.split_cpus(worker, request, settings)
        if cpus and split and self._guaranteed[worker.capacity, request.queue] + cpus > split:
            return False
        return filters.fits(worker, self._use(worker.capacity), replace(request, cpus=cpus))

    def _is_within_caps(self, group: TaskGroup, request: ResourceRequest, cpus: int) -> bool:
        """Return whether the queue's caps leave these CPUs, and the request's GPUs, beside the held tasks."""
        of_gpus = _kind_of(group.job).gpu_request(group)
        gpus = queues.least_gpus(self.cluster, of_gpus) if request.gpu_count else 0
        held, queue, user = self._guaranteed, of_gpus.queue, group.job.user
        if cpus and queues.cap_below(self.cluster, request, max_cpus=held["max_cpus", request.queue] + cpus):
            return False
        in_queue, of_user = held["max_gpus", queue] + gpus, held["max_gpus_per_user", queue, user] + gpus
        return not (gpus and queues.cap_below(self.cluster, of_gpus, max_gpus=in_queue, max_gpus_per_user=of_user))


def _borrow_from_others(cluster: ClusterState, held: _Held, group: TaskGroup) -> bool:
    """Make other deadlocked tasks lenders to the group's job, if that lets its calls start. Return whether it did."""
    job = group.job
    worker, lineage = next(ancestry.ancestors(cluster, job)).allocation.worker, job.kind.lineage
    lenders = ancestry.ancestors_on(cluster, job, worker)
    added: list[Task] = []
    for other in held.tasks:
        if other.task not in lineage and _may_help(group, worker, other):
            lenders.append(other)
            added.append(other.task)
            if held.lets_borrow(group, worker, lenders):
                _kind_of(job).add_lenders(added)
                return True
    return False


def _may_help(group: TaskGroup, worker: Worker, other: Ancestor) -> bool:
    """Return whether another deadlocked task may lend its CPUs to the group's calls on this worker.

    A call must not be lost to the preemption of a stranger, and a loan is not passed on outside its own lineage.
    """
    theirs = other.allocation.group
    is_alike = theirs.job.user == group.job.user and theirs.request.preemptible == group.request.preemptible
    return is_alike and other.allocation.worker is worker and not other.allocation.borrowed


def _fail(cluster: ClusterState, group: TaskGroup) -> None:
    """Fail the group's waiting calls, with an error that explains the deadlock."""
    detail = (
        f"it can never start, because what it needs {_holders(cluster, group.job)}."
        " A task lends only its CPUs to its calls. Leave them enough memory, GPUs and named resources, within the caps"
        " of the queue, or give the task as many CPUs as one of its calls needs."
    )
    calls.fail_waiting(cluster, group, detail)
