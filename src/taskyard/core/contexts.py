"""Replicas: runners that hold a context.

A context is a job, and each replica is a task of it that takes memory and GPUs but no CPU, and runs until retired.
So replicas are charged, saved and lost like any task. A call that needs the context gets a slot that names a replica.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from taskyard.core import admission, assigning, calls, nesting, queues
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Lane, Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.records import Replicas, Standing
from taskyard.model.resources import Shape
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.wire import Key, Recall

_UNUSED_SECONDS = 30.0  # a new context stays open for this long, for the job that is about to name it
_PAUSE_SECONDS = 60.0  # after a load has failed beside a replica that works, before another is tried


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


def _most(yard: Yard, context: Job) -> float:
    """max_replicas, unless that many run calls that wait for calls of their own: then one more than those."""
    waiting = (job for job in yard.borrowers.values() if not job.finished)
    lanes = (each.lane for job in waiting for each in nesting.ancestors(yard, job))
    taken = {lane.replica for lane in lanes if lane.lot.job.context is context}
    return max(rules(context).max_replicas or inf, len(taken) + 1)


def may_grow(yard: Yard, lot: Lot, context: Job, live: list[Replica]) -> bool:
    is_paused = context.failed_load or (("pause", context.id) in yard.timers and any(each.is_loaded for each in live))
    most = _most(yard, context) if lot.job.id in yard.borrowers else rules(context).max_replicas or inf
    return not is_paused and len(live) < most


def _usable(yard: Yard, lot: Lot, context: Job) -> tuple[list[Replica], bool]:
    """The idle replicas that the lot's calls may go to, and whether another may be loaded."""
    live, suitable = replicas(yard, context), yard.candidates(lot.shape).suitable()
    own = live if lot.job.id in yard.borrowers else live[: rules(context).max_replicas]
    idle = [each for each in own if each.is_idle and each.lane.worker.name in suitable]
    return idle, may_grow(yard, lot, context, live)


def replica_shape(context: Job) -> Shape:
    return context.lot(context.plan.shown_terms).shape


def with_replica(lot: Lot, context: Job) -> Shape:
    """What a call needs where the context has yet to be loaded."""
    held = replica_shape(context)
    mem_bytes = lot.shape.mem_bytes + held.mem_bytes
    return replace(
        lot.shape, mem_bytes=mem_bytes, gpus=held.gpus, gpu_mem_bytes=held.gpu_mem_bytes, replica=held.replica
    )


def next_shape(yard: Yard, lot: Lot, context: Job) -> Shape | None:
    """What the lot's next call waits for. None: for a replica to come free, and for nothing else."""
    idle, can_grow = _usable(yard, lot, context)
    if idle:
        return replace(lot.shape, on=tuple(sorted({each.lane.worker.name for each in idle})))
    # A call that could not start anyway is not waiting for a replica, and `why` has to name what is really wrong.
    is_misfit = not yard.candidates(lot.shape).suitable() or queues.cap_never_met(yard, lot.shape)
    return with_replica(lot, context) if can_grow or is_misfit else None


def start_call(
    yard: Yard, lot: Lot, context: Job, allows: Callable[[Shape, Place], bool], cleared: Container[Worker]
) -> list[Place]:
    """On a worker that holds an idle replica, by the usual policy. Else where there is room for a new one.

    Earlier work waits for the replicas on the `cleared` workers to go, so there only deployed ones take calls.
    """
    idle, can_grow = _usable(yard, lot, context)
    idle = [each for each in idle if each.is_pinned or each.lane.worker not in cleared]
    holders = {each.lane.worker: each for each in sorted(idle, key=lambda each: (each.is_loaded, -each.key[0]))}
    willing = (
        each for each in holders if _takes_a_call(yard, lot, each) and allows(lot.shape, Place(each, each.room, ()))
    )
    if worker := yard.candidates(lot.shape).best_of(willing):
        place = Place(worker, worker.room, (), holders[worker].key)
    elif can_grow and (found := _room_for_replica(yard, lot, context, allows, cleared)):
        place = Place(found.worker, found.room, (), load(yard, context, found))
    else:
        return []
    start_on(yard, lot, place)
    return [place]


def start_on(yard: Yard, lot: Lot, place: Place) -> None:
    if place.replica:
        yard.idle_since.pop(place.replica, None)
    assigning.start(yard, lot, [place])


def _takes_a_call(yard: Yard, lot: Lot, holder: Worker) -> bool:
    """The context itself may be what fills the memory, so an idle holder takes a call whatever the pressure."""
    return yard.candidates(lot.shape).admits(holder) or admission.takes_one_while_idle(holder, lot.shape, yard.settings)


def cap_on_replica(yard: Yard, context: Job) -> str | None:
    """A replica counts against the caps even where its calls are preemptible, and do not."""
    return queues.cap_in_the_way(yard, replica_shape(context), context.plan.user)


def _room_for_replica(
    yard: Yard, lot: Lot, context: Job, allows: Callable[[Shape, Place], bool], cleared: Container[Worker]
) -> Place | None:
    shape, sketch = with_replica(lot, context), Sketch(yard.ledger, yard.settings)
    if cap_on_replica(yard, context):
        return None

    def accept(worker: Worker) -> bool:
        return worker not in cleared and (place := sketch.place(worker, shape)) is not None and allows(shape, place)

    worker = yard.candidates(shape).best(accept, yard.random)
    return sketch.place(worker, shape) if worker else None


def load(yard: Yard, context: Job, place: Place) -> Key:
    lot = context.lot(context.plan.shown_terms)
    if not lot.ready:
        calls.grow(yard, context, 1)
    position = lot.ready.first()[0]
    assigning.start(yard, lot, [place])
    return context.tasks.at(position).assignment, position


def retire(yard: Yard, replica: Replica, detail: str) -> None:
    assignment, position = replica.key
    replica.lane.stopping.add(replica.key)
    yard.send(replica.lane.worker, Recall(assignment, [(position, position + 1)], True, Cause.RETIRED, detail))


def deploy(yard: Yard, context: Job, count: int, *, detach: bool) -> None:
    """A client that deploys what is already detached does not take it along when it ends."""
    own = rules(context)
    own.pinned, own.pin_lasts = count, count > 0 and (detach or (own.pin_lasts and own.pinned > 0))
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
                _wake_at(yard, ("holder", replica.key), _given_up_at(yard, replica.lane.worker))
            elif replica.is_idle and rank >= (rules(context).max_replicas or inf) and rank >= _most(yard, context):
                retire(yard, replica, "it was one more than max_replicas")
            elif replica.is_idle:
                yard.idle_since[replica.key] = idle_since.get(replica.key, yard.now)
                _retire_if_due(yard, context, replica, was_idle=replica.key in idle_since)
        is_wanted = context.slots or rules(context).pinned or any(_users(context))
        if not (is_wanted or ("new", context.id) in yard.timers):
            calls.close(yard, context)
            del yard.contexts[context.id]


def _wake_at(yard: Yard, timer: tuple[str, Key], at: float) -> None:
    if timer not in yard.timers:
        yard.timers.set(timer, at, yard.ask_for_pass)


def _users(context: Job) -> Iterator[Job]:
    """A lost call has finished, but is run again if its worker turns out to be dead."""
    return (job for job in context.users.values() if job.slots or not job.finished)


def _fail_waiting_calls(yard: Yard, context: Job) -> None:
    """Once. A call that comes later tries the load again. While another replica works, calls go to that instead."""
    if (failure := context.failed_load) is None:
        return
    if rules(context).pinned:
        deploy(yard, context, 0, detach=False)
    lanes = (lane for job in _users(context) for lane in job.lanes.values())
    if any(lane.replica == failure.key and lane.slots and lane.worker.connected for lane in lanes):
        return  # its worker is about to give that call back
    context.failed_load = None
    yard.ask_for_pass()
    if any(each.is_loaded for each in replicas(yard, context)):
        yard.timers.set(("pause", context.id), yard.now + _PAUSE_SECONDS, yard.ask_for_pass)
        return
    for job in _users(context):
        first = len(yard.effects.changes.outcomes)
        for lot in job.lots.values():
            yard.change(job, list(lot.ready), lambda old: Standing(State.FAILED, old.terms, old.attempts))
        for outcome in yard.effects.changes.outcomes[first:]:
            outcome.detail, outcome.values = f"its context did not load: {failure.detail}", failure.values
            outcome.blobs = failure.blobs


def _keep_pinned(yard: Yard, context: Job, live: int) -> None:
    lot = context.lot(context.plan.shown_terms)
    missing = max(rules(context).pinned - live, 0) - lot.ready.count - context.counts.get(State.HELD, 0)
    if missing > 0:
        calls.grow(yard, context, missing)
    for _ in range(min(-missing, lot.ready.count)):
        position = lot.ready.first()[0]
        yard.change(context, [(position, position + 1)], lambda old: Standing(State.SUCCEEDED, old.terms, old.attempts))


def _retire_if_due(yard: Yard, context: Job, replica: Replica, *, was_idle: bool) -> None:
    """However short `keep` is, waiting calls get one pass in which to take the replica."""
    due = yard.idle_since[replica.key] + rules(context).keep_seconds
    if replica.lane.worker.state is WorkerState.DRAINING:
        retire(yard, replica, "its worker was drained")
    elif not replica.is_pinned and was_idle and yard.now >= due:
        retire(yard, replica, "it was idle for its keep time")
    elif not replica.is_pinned:
        _wake_at(yard, ("keep", replica.key), due)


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
