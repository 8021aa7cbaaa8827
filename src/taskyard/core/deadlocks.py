"""Find tasks that wait for calls which cannot start until those same tasks end, and get them out of that.

A task is taken to wait for its calls unless they are detached. Where only CPUs are lacking, the waiting tasks of one
user lend them to each other's calls. Otherwise the calls of one job fail, with the cause.
"""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from taskyard.core import admission, contexts, demand, loans, nesting, pool_reasons, queues
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Lane, Room, Use, Worker
from taskyard.core.nesting import Ancestor, Task
from taskyard.core.yard import Yard
from taskyard.model.reasons import Code, Reason
from taskyard.model.records import Standing
from taskyard.model.resources import Shape
from taskyard.model.states import State

_CHECK_SECONDS = 1.0
_CHECK_SECONDS_FOR_EACH_JOB = 0.01
_PATIENCE_SECONDS = 5.0  # for a worker that is just attaching, or a task that cancels its calls


def watch(yard: Yard) -> None:
    """Have a check made soon, if any nested call is waiting."""
    if "deadlocks" not in yard.timers and any(map(_queued, yard.borrowers.values())):
        seconds = max(_CHECK_SECONDS, _CHECK_SECONDS_FOR_EACH_JOB * len(yard.borrowers))
        yard.timers.set("deadlocks", yard.now + seconds, yard.ask_for_deadlock_check)


def check(yard: Yard) -> None:
    """Get one job of calls out of its deadlock, if there is any. The others can usually go on once it has ended."""
    yard.deadlock_check_due = False
    held, blocked = _deadlocked(yard)
    yard.deadlocked_since = {lot: yard.deadlocked_since.get(lot, yard.now) for lot in blocked}
    if any(_borrow_from_others(yard, held, lot) for lot in blocked):
        return
    overdue = [lot for lot in blocked if yard.now >= yard.deadlocked_since[lot] + _PATIENCE_SECONDS]
    if overdue:
        _fail(yard, overdue[-1])


def reasons(yard: Yard) -> dict[Lot, Reason]:
    """Explain each lot of calls that cannot start before its task ends. Detached calls are left to wait for that."""
    remedy = "If the task waits for these calls, it never ends: cancel them, and leave them more of what they need."
    return {
        lot: Reason(Code.BUSY, f"it needs what {_holders(yard, lot.job)}", 0, remedy)
        for lot in _deadlocked(yard, with_detached=True)[1]
    }


def _holders(yard: Yard, job: Job) -> str:
    parent, position = nesting.lineage(job)[0]
    task = f"{parent}.{yard.jobs[parent].indexes.index(position)}"
    return f"is held by task {task}, which submitted it, or by other tasks whose calls are waiting too"


def _queued(job: Job) -> list[Lot]:
    return [lot for lot in job.lots.values() if lot.queued]


def _deadlocked(yard: Yard, *, with_detached: bool = False) -> tuple["_Held", list[Lot]]:
    """What the deadlocked tasks hold, and the lots of calls that this keeps from starting, oldest first.

    It begins with every task that waits for calls, and drops those whose calls could start once all others had ended.
    """
    waiting: dict[Job, Ancestor] = {}
    for job in yard.borrowers.values():
        parent = next(nesting.ancestors(yard, job), None)
        is_awaited = with_detached or (job.plan.calls and not job.plan.calls.detach)
        if is_awaited and parent and parent.task == nesting.lineage(job)[0] and parent.key not in parent.lane.stopping:
            waiting[job] = parent
    nothing = _Held(yard, [])
    queued = [lot for job in waiting for lot in _queued(job) if nothing.lets_start(lot) or _suits_a_pool(yard, lot)]
    stuck = {each.task: each for each in waiting.values()}
    while True:
        held = _Held(yard, list(stuck.values()))
        queued = [lot for lot in queued if not held.lets_start(lot)]
        unable = {lot.job.id for lot in queued} | {task[0] for task in stuck}
        still = {each.task: each for job, each in waiting.items() if job.id in unable and each.task in stuck}
        if len(still) == len(stuck):
            return held, queued
        stuck = still


def _suits_a_pool(yard: Yard, lot: Lot) -> bool:
    shape = demand.shape_on_a_new_worker(lot)
    return pool_reasons.of_pools(yard, lot).can_fit and not queues.cap_never_met(yard, shape)


class _Held:
    """The cluster as it would be if only these tasks, the replicas that they run in and the deployed ones were left."""

    def __init__(self, yard: Yard, tasks: list[Ancestor]) -> None:
        self.yard, self.tasks, self.lent = yard, tasks, loans.Lent()
        self._gpus: dict[str, int] = {}
        self._uses: dict[Room, Use] = {}
        self._slots = Counter(each.lane.worker for each in tasks)
        self._firm: Counter[tuple[object, ...]] = Counter()  # what counts against each cap and split
        self._served: set[Job] = set()  # the contexts that have a deployed replica to spare
        occupied = {each.lane.replica for each in tasks}
        for context in yard.contexts.values():
            for replica in contexts.replicas(yard, context):
                if replica.is_pinned or replica.key in occupied:
                    self._charge(replica.lane)
                if replica.is_pinned and replica.key not in occupied:
                    self._served.add(context)
        for lane in (each.lane for each in tasks):
            self._charge(lane)
            if lane.borrowed:
                shape = lane.lot.shape
                loan = self.lent.offer(loans.lenders_on(yard, lane.lot.job, lane.worker), shape, shape.cpus)
                self.lent.add(loan)
                self._firm["max_cpus", shape.queue] += loan.guest_cpus

    def _use(self, room: Room) -> Use:
        return self._uses.setdefault(room, Use(self._gpus))

    def _charge(self, lane: Lane) -> None:
        shape, gpus = lane.shape, sum(share for _, share in lane.gpus)
        self._use(lane.room).charge(shape, lane.gpus, +1)
        if not shape.preemptible:
            self._firm[lane.room, shape.queue] += shape.cpus
            self._firm["max_cpus", shape.queue] += shape.cpus
            self._firm["max_gpus", shape.queue] += gpus
            self._firm["max_gpus_per_user", shape.queue, lane.lot.job.plan.user] += gpus

    def lets_start(self, lot: Lot) -> bool:
        """Whether one of the lot's calls could start on some worker, present or to be added by a pool."""
        yard, shape = self.yard, self._shape_of(lot)
        if queues.cap_never_met(yard, shape):
            return False
        for worker in dict.fromkeys(each.lane.worker for each in nesting.ancestors(yard, lot.job)):
            if self.lets_borrow(lot, worker, nesting.ancestors_on(yard, lot.job, worker)):
                return True
        if not self._is_within_caps(lot, shape, shape.cpus):
            return False
        for worker in yard.ledger.workers.values():
            # A worker that is draining or upgrading takes nothing until its tasks have ended.
            is_draining = worker.record.draining or worker.leaving
            has_slot = self._slots[worker] < (1 if is_draining else admission.max_tasks(worker, yard.settings))
            if has_slot and not admission.excluded(worker, shape, yard.settings) and self._fits(worker, shape, 0):
                return True
        pools = pool_reasons.of_pools(yard, lot)
        return pools.can_fit and all(reason.code is not Code.POOL_FULL for reason in pools.reasons)

    def lets_borrow(self, lot: Lot, worker: Worker, lenders: list[Ancestor]) -> bool:
        shape = self._shape_of(lot)
        if worker.leaving and lot.job.context:
            return False
        loan = self.lent.offer(lenders, shape, shape.cpus)
        capped_cpus = shape.cpus - loan.cpus + loan.guest_cpus
        return self._is_within_caps(lot, shape, capped_cpus) and self._fits(worker, shape, loan.cpus)

    def _shape_of(self, lot: Lot) -> Shape:
        return lot.shape if lot.job.context in self._served else demand.shape_on_a_new_worker(lot)

    def _fits(self, worker: Worker, shape: Shape, lent_cpus: int) -> bool:
        settings, cpus = self.yard.settings, shape.cpus - lent_cpus
        if not admission.passes(admission.PERMANENT, worker, shape, settings):
            return False
        split = admission.split_cpus(worker, shape, settings)
        if cpus and split and self._firm[worker.room, shape.queue] + cpus > split:
            return False
        return admission.fits(worker, self._use(worker.room), replace(shape, cpus=cpus))

    def _is_within_caps(self, lot: Lot, shape: Shape, cpus: int) -> bool:
        of_gpus = contexts.replica_shape(lot.job.context) if lot.job.context else shape
        gpus = queues.least_gpus(self.yard, of_gpus) if shape.gpu_count else 0
        asked = (
            (shape, cpus, ("max_cpus", shape.queue)),
            (of_gpus, gpus, ("max_gpus", of_gpus.queue)),
            (of_gpus, gpus, ("max_gpus_per_user", of_gpus.queue, lot.job.plan.user)),
        )
        for whose, amount, key in asked:
            cap = getattr(self.yard.settings.queues[whose.queue], key[0])
            if amount and not whose.preemptible and cap is not None and self._firm[key] + amount > cap:
                return False
        return True


def _borrow_from_others(yard: Yard, held: _Held, lot: Lot) -> bool:
    """Make other deadlocked tasks of the same user lenders to the lot's job, if their CPUs let its calls start."""
    job = lot.job
    assert job.plan.calls is not None
    worker, lineage = next(nesting.ancestors(yard, job)).lane.worker, nesting.lineage(job)
    lenders = nesting.ancestors_on(yard, job, worker)
    added: list[Task] = []
    for other in filter(partial(_may_help, lot, worker), held.tasks):
        if other.task not in lineage:
            lenders.append(other)
            added.append(other.task)
            if held.lets_borrow(lot, worker, lenders):
                job.plan.calls.elders += tuple(added)
                yard.touch_plan(job)
                return True
    return False


def _may_help(lot: Lot, worker: Worker, other: Ancestor) -> bool:
    """A call must not be lost to the eviction of a stranger, and a loan is not passed on outside its own lineage."""
    theirs = other.lane.lot
    is_alike = theirs.job.plan.user == lot.job.plan.user and theirs.shape.preemptible == lot.shape.preemptible
    return is_alike and other.lane.worker is worker and not other.lane.borrowed


def _fail(yard: Yard, lot: Lot) -> None:
    job, outcomes = lot.job, yard.effects.changes.outcomes
    detail = (
        f"it can never start, because what it needs {_holders(yard, job)}. A task lends only its CPUs to its calls."
        " Leave them enough memory, GPUs and named resources, within the caps of the queue, or give the task as many"
        " CPUs as one of its calls needs."
    )
    first = len(outcomes)
    yard.change(job, list(lot.ready), lambda old: Standing(State.FAILED, old.terms, old.attempts))
    for outcome in outcomes[first:]:
        outcome.detail = detail
