"""Replicas: runners that hold a context.

A context is a job, and each replica is a task of it that takes memory and GPUs but no CPU, and runs until retired.
So replicas are charged, saved and lost like any task. A call that needs the context gets a slot that names a replica.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from taskyard.core import admission, assigning, calls, queues
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Lane, Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.records import Replicas, Standing
from taskyard.model.resources import Shape
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.wire import Key, Recall

_UNUSED_SECONDS = 30.0  # a new context stays open for this long, for the job that is about to name it


@dataclass(slots=True)
class Replica:
    lane: Lane
    key: Key
    is_pinned: bool
    is_idle: bool

    @property
    def is_loaded(self) -> bool:
        return self.key in self.lane.running


def rules(context: Job) -> Replicas:
    assert context.plan.replicas is not None
    return context.plan.replicas


def replicas(yard: Yard, context: Job) -> list[Replica]:
    """Those that are not lost or on their way out, oldest first. The oldest are the ones that `deploy` pins."""
    live = [
        (key, lane)
        for lane in context.lanes.values()
        for key in lane.attempt_keys()
        if key not in lane.stopping and not lane.written_off and yard.now < _given_up_at(yard, lane.worker)
    ]
    live.sort(key=lambda each: (each[1].worker.state is not WorkerState.READY, each[0]))
    in_use, pinned = yard.ledger.replica_slots, rules(context).pinned
    return [Replica(lane, key, rank < pinned, key not in in_use) for rank, (key, lane) in enumerate(live)]


def _given_up_at(yard: Yard, worker: Worker) -> float:
    """A context is loaded elsewhere once its holder is unreachable, which is long before that counts as lost."""
    return inf if worker.connected else worker.heard_at + yard.settings.unreachable_after


def _usable(yard: Yard, lot: Lot, context: Job) -> tuple[list[Replica], bool]:
    """The idle replicas that the lot's calls may go to, and whether another may be loaded."""
    live, most = replicas(yard, context), rules(context).max_replicas
    suitable = yard.candidates(lot.shape).suitable()
    return [each for each in live if each.is_idle and each.lane.worker.name in suitable], most is None or len(
        live
    ) < most


def with_replica(lot: Lot, context: Job) -> Shape:
    """What a call needs where the context has yet to be loaded."""
    held = context.plan.terms[0].shape
    mem_bytes = lot.shape.mem_bytes + held.mem_bytes
    return replace(
        lot.shape, mem_bytes=mem_bytes, gpus=held.gpus, gpu_mem_bytes=held.gpu_mem_bytes, replica=held.replica
    )


def next_shape(yard: Yard, lot: Lot, context: Job) -> Shape | None:
    """What the lot's next call waits for. None: for a replica to come free, and for nothing else."""
    idle, may_grow = _usable(yard, lot, context)
    if idle:
        return replace(lot.shape, on=tuple(sorted({each.lane.worker.name for each in idle})))
    return with_replica(lot, context) if may_grow else None


def start_call(yard: Yard, lot: Lot, context: Job, allows: Callable[[Shape, Place], bool]) -> list[Place]:
    """On a worker that holds an idle replica, by the usual policy. Else where there is room for a new one."""
    idle, may_grow = _usable(yard, lot, context)
    holders = {each.lane.worker: each for each in sorted(idle, key=lambda each: (each.is_loaded, -each.key[0]))}
    candidates = yard.candidates(lot.shape)
    willing = (each for each in holders if candidates.admits(each) and allows(lot.shape, Place(each, each.room, ())))
    if worker := candidates.best_of(willing):
        place = Place(worker, worker.room, (), holders[worker].key)
    elif may_grow and (found := _room_for_replica(yard, lot, context, allows)):
        place = Place(found.worker, found.room, (), _load(yard, context, found))
    else:
        return []
    assigning.start(yard, lot, [place])
    return [place]


def _room_for_replica(yard: Yard, lot: Lot, context: Job, allows: Callable[[Shape, Place], bool]) -> Place | None:
    shape, sketch = with_replica(lot, context), Sketch(yard.ledger, yard.settings)
    if queues.cap_in_the_way(yard, shape, lot.job.plan.user):
        return None

    def accept(worker: Worker) -> bool:
        return (place := sketch.place(worker, shape)) is not None and allows(shape, place)

    worker = yard.candidates(shape).best(accept, yard.random)
    return sketch.place(worker, shape) if worker else None


def _load(yard: Yard, context: Job, place: Place) -> Key:
    lot = context.lot(context.plan.shown_terms)
    if not lot.ready:
        calls.grow(yard, context, 1)
    position = lot.ready.first()[0]
    assigning.start(yard, lot, [place])
    return context.tasks.at(position).assignment, position


def make_room(yard: Yard, lot: Lot, shape: Shape) -> None:
    """Retire idle replicas, longest idle first, if that lets a blocked task fit."""
    suitable = yard.candidates(shape).suitable()
    others = [
        context for context in yard.contexts.values() if context is not lot.job.context and context is not lot.job
    ]
    spare = [each for context in others for each in replicas(yard, context) if each.is_idle and not each.is_pinned]
    leaving = [lane for context in others for lane in context.lanes.values() for _ in lane.stopping]
    sketch = Sketch(yard.ledger, yard.settings)
    for lane in leaving:
        sketch.charge(lane.shape, lane, -1)
    if any(lane.worker.name in suitable and sketch.place(lane.worker, shape) for lane in leaving):
        return
    for worker in dict.fromkeys(each.lane.worker for each in spare if each.lane.worker.name in suitable):
        if sketch.place(worker, shape) or not admission.passes(admission.PRESSURE, worker, shape, yard.settings):
            continue  # something other than room keeps it out
        taken = []
        here = (each for each in spare if each.lane.worker is worker)
        for replica in sorted(here, key=lambda each: yard.idle_since.get(each.key, yard.now)):
            sketch.charge(replica.lane.shape, replica.lane, -1)
            taken.append(replica)
            if sketch.place(worker, shape):
                for each in taken:
                    _retire(yard, each, f"job {lot.job.id} needed its room")
                return
        for each in taken:
            sketch.charge(each.lane.shape, each.lane, +1)


def _retire(yard: Yard, replica: Replica, detail: str) -> None:
    assignment, position = replica.key
    replica.lane.stopping.add(replica.key)
    yard.send(replica.lane.worker, Recall(assignment, [(position, position + 1)], True, Cause.RETIRED, detail))


def deploy(yard: Yard, context: Job, count: int, *, detach: bool) -> None:
    rules(context).pinned, rules(context).pin_lasts = count, detach
    yard.touch_plan(context)
    yard.ask_for_pass()


def settle(yard: Yard) -> None:
    """Before the pass."""
    idle_since, yard.idle_since = yard.idle_since, {}
    for context in list(yard.contexts.values()):
        _fail_waiting_calls(yard, context)
        live = replicas(yard, context)
        _keep_pinned(yard, context, sum(each.lane.worker.state is not WorkerState.DRAINING for each in live))
        for rank, replica in enumerate(live):
            if not replica.lane.worker.connected:
                yard.timers.set(("holder", replica.key), _given_up_at(yard, replica.lane.worker), yard.ask_for_pass)
            elif replica.is_idle and rank >= (rules(context).max_replicas or inf):
                _retire(yard, replica, "it was one more than max_replicas")
            elif replica.is_idle:
                since = yard.idle_since[replica.key] = idle_since.get(replica.key, yard.now)
                _retire_if_due(yard, replica, since + rules(context).keep_seconds)
        if not (
            context.lanes or rules(context).pinned or any(_users(yard, context)) or ("new", context.id) in yard.timers
        ):
            calls.close(yard, context)
            del yard.contexts[context.id]


def _users(yard: Yard, context: Job) -> Iterator[Job]:
    return (job for job in context.users.values() if not job.finished)


def _fail_waiting_calls(yard: Yard, context: Job) -> None:
    """Once. A call that comes later tries the load again."""
    if (failure := context.failed_load) is None:
        return
    context.failed_load = None
    deploy(yard, context, 0, detach=False)
    for job in _users(yard, context):
        first = len(yard.effects.changes.outcomes)
        for lot in job.lots.values():
            yard.change(job, lot.ready, lambda old: Standing(State.FAILED, old.terms, old.attempts))
        for outcome in yard.effects.changes.outcomes[first:]:
            outcome.detail, outcome.values = f"its context did not load: {failure.detail}", failure.values


def _keep_pinned(yard: Yard, context: Job, live: int) -> None:
    lot = context.lot(context.plan.shown_terms)
    missing = max(rules(context).pinned - live, 0) - lot.ready.count - context.counts.get(State.HELD, 0)
    if missing > 0:
        calls.grow(yard, context, missing)
    for _ in range(min(-missing, lot.ready.count)):
        position = lot.ready.first()[0]
        yard.change(context, [(position, position + 1)], lambda old: Standing(State.SUCCEEDED, old.terms, old.attempts))


def _retire_if_due(yard: Yard, replica: Replica, due: float) -> None:
    if replica.lane.worker.state is WorkerState.DRAINING:
        _retire(yard, replica, "its worker was drained")
    elif not replica.is_pinned and yard.now >= due:
        _retire(yard, replica, "it was idle for its keep time")
    elif not replica.is_pinned and ("keep", replica.key) not in yard.timers:
        yard.timers.set(("keep", replica.key), due, yard.ask_for_pass)


def keep_open(yard: Yard, context: Job) -> None:
    yard.timers.set(("new", context.id), yard.now + _UNUSED_SECONDS, yard.ask_for_pass)


def register(yard: Yard, job: Job) -> None:
    """Of a job that has just entered memory. Its context's job has entered before it."""
    plan = job.plan
    if plan.replicas and plan.accepting:
        yard.contexts[job.id] = job
        keep_open(yard, job)
    if not plan.calls:
        return
    if plan.calls.context in yard.jobs:
        job.context = yard.jobs[plan.calls.context]
        job.context.users[job.id] = job
    if plan.calls.parent:
        yard.borrowers[job.id] = job
    if plan.calls.group and plan.max_running:
        job.group = yard.groups.setdefault(plan.calls.group, {})
        job.group[job.id] = job


def unregister(yard: Yard, job: Job) -> None:
    yard.borrowers.pop(job.id, None)
    if job.context:
        del job.context.users[job.id]
    if job.group and job.plan.calls:
        del job.group[job.id]
        if not job.group:
            del yard.groups[job.plan.calls.group]
