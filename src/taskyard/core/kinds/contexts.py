"""Replicas: runners that hold a context.

A context is a job, and each replica is a task of it that takes memory and GPUs but no CPU, and runs until retired.
So replicas are charged, saved and lost like any task. A call that needs the context gets a slot that names a replica.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from taskyard.core.kinds import calls, nesting
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import assigning
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Allocation, Place, Worker
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.model import task_status
from taskyard.model.records import Replicas
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.wire import Key, Recall

_UNUSED_SECONDS = 30.0  # a new context stays open for this long, for the job that is about to name it
_PAUSE_SECONDS = 60.0  # after a load has failed beside a replica that works, before another is tried


@dataclass(slots=True)
class Replica:
    allocation: Allocation
    key: Key
    is_pinned: bool
    is_idle: bool

    @property
    def is_loaded(self) -> bool:
        return self.key in self.allocation.running


def rules(context: Job) -> Replicas:
    assert context.config.replicas is not None
    return context.config.replicas


def replicas(cluster: ClusterState, context: Job) -> list[Replica]:
    """Those that are not lost or on their way out, oldest first. The oldest are the ones that `deploy` pins."""
    live = [
        (key, allocation)
        for allocation in cluster.ledger.allocations_of(context).values()
        for key in allocation.attempt_keys()
        if key not in allocation.stopping
        and not allocation.written_off
        and cluster.now < _given_up_at(cluster, allocation.worker)
    ]
    live.sort(key=lambda each: (each[1].worker.state is not WorkerState.READY, each[0]))
    in_use, pinned = cluster.ledger.replica_slots, rules(context).pinned
    return [Replica(allocation, key, rank < pinned, key not in in_use) for rank, (key, allocation) in enumerate(live)]


def _given_up_at(cluster: ClusterState, worker: Worker) -> float:
    """A context is loaded elsewhere once its holder is unreachable, which is long before that counts as lost."""
    return inf if worker.connected else worker.heard_at + cluster.settings.unreachable_after


def _most(cluster: ClusterState, context: Job) -> float:
    """max_replicas, unless that many run calls that wait for calls of their own: then one more than those."""
    waiting = (job for job in cluster.loans.borrowers.values() if not job.finished)
    allocations = (each.allocation for job in waiting for each in nesting.ancestors(cluster, job))
    taken = {allocation.replica for allocation in allocations if allocation.group.job.context is context}
    return max(rules(context).max_replicas or inf, len(taken) + 1)


def may_grow(cluster: ClusterState, group: TaskGroup, context: Job, live: list[Replica]) -> bool:
    is_paused = context.failed_load or (
        ("pause", context.id) in cluster.timers and any(each.is_loaded for each in live)
    )
    most = _most(cluster, context) if group.job.id in cluster.loans.borrowers else rules(context).max_replicas or inf
    return not is_paused and len(live) < most


def _usable(cluster: ClusterState, group: TaskGroup, context: Job) -> tuple[list[Replica], bool]:
    """The idle replicas that the lot's calls may go to, and whether another may be loaded."""
    live, suitable = replicas(cluster, context), cluster.candidates(group.request).suitable()
    own = live if group.job.id in cluster.loans.borrowers else live[: rules(context).max_replicas]
    idle = [each for each in own if each.is_idle and each.allocation.worker.name in suitable]
    return idle, may_grow(cluster, group, context, live)


def replica_request(context: Job) -> ResourceRequest:
    return context.group(context.config.shown_config_index).request


def with_replica(group: TaskGroup, context: Job) -> ResourceRequest:
    """What a call needs where the context has yet to be loaded."""
    held = replica_request(context)
    mem_bytes = group.request.mem_bytes + held.mem_bytes
    return replace(
        group.request, mem_bytes=mem_bytes, gpus=held.gpus, gpu_mem_bytes=held.gpu_mem_bytes, replica=held.replica
    )


def next_request(cluster: ClusterState, group: TaskGroup, context: Job) -> ResourceRequest | None:
    """What the lot's next call waits for. None: for a replica to come free, and for nothing else."""
    idle, can_grow = _usable(cluster, group, context)
    if idle:
        return replace(group.request, on=tuple(sorted({each.allocation.worker.name for each in idle})))
    # A call that could not start anyway is not waiting for a replica, and `why` has to name what is really wrong.
    is_misfit = not cluster.candidates(group.request).suitable() or queues.cap_never_met(cluster, group.request)
    return with_replica(group, context) if can_grow or is_misfit else None


def start_call(
    cluster: ClusterState,
    group: TaskGroup,
    context: Job,
    allows: Callable[[ResourceRequest, Place], bool],
    cleared: Container[Worker],
) -> list[Place]:
    """On a worker that holds an idle replica, by the usual policy. Else where there is room for a new one.

    Earlier work waits for the replicas on the `cleared` workers to go, so there only deployed ones take calls.
    """
    idle, can_grow = _usable(cluster, group, context)
    idle = [each for each in idle if each.is_pinned or each.allocation.worker not in cleared]
    holders = {each.allocation.worker: each for each in sorted(idle, key=lambda each: (each.is_loaded, -each.key[0]))}
    willing = (
        each
        for each in holders
        if _takes_a_call(cluster, group, each) and allows(group.request, Place(each, each.capacity, ()))
    )
    if worker := cluster.candidates(group.request).best_of(willing):
        place = Place(worker, worker.capacity, (), holders[worker].key)
    elif can_grow and (found := _capacity_for_replica(cluster, group, context, allows, cleared)):
        place = Place(found.worker, found.capacity, (), load(cluster, context, found))
    else:
        return []
    start_on(cluster, group, place)
    return [place]


def start_on(cluster: ClusterState, group: TaskGroup, place: Place) -> None:
    if place.replica:
        cluster.replicas.idle_since.pop(place.replica, None)
    assigning.start(cluster, group, [place])


def _takes_a_call(cluster: ClusterState, group: TaskGroup, holder: Worker) -> bool:
    """The context itself may be what fills the memory, so an idle holder takes a call whatever the pressure."""
    return cluster.candidates(group.request).admits(holder) or filters.takes_one_while_idle(
        holder, group.request, cluster.settings
    )


def cap_on_replica(cluster: ClusterState, context: Job) -> str | None:
    """A replica counts against the caps even where its calls are preemptible, and do not."""
    return queues.cap_in_the_way(cluster, replica_request(context), context.config.user)


def _capacity_for_replica(
    cluster: ClusterState,
    group: TaskGroup,
    context: Job,
    allows: Callable[[ResourceRequest, Place], bool],
    cleared: Container[Worker],
) -> Place | None:
    request, overlay = with_replica(group, context), LedgerOverlay(cluster.ledger, cluster.settings)
    if cap_on_replica(cluster, context):
        return None

    def accept(worker: Worker) -> bool:
        return (
            worker not in cleared and (place := overlay.place(worker, request)) is not None and allows(request, place)
        )

    worker = cluster.candidates(request).best(accept, cluster.random)
    return overlay.place(worker, request) if worker else None


def load(cluster: ClusterState, context: Job, place: Place) -> Key:
    group = context.group(context.config.shown_config_index)
    if not group.ready:
        calls.grow(cluster, context, 1)
    position = group.ready.first()[0]
    assigning.start(cluster, group, [place])
    return context.tasks.at(position).assignment, position


def retire(cluster: ClusterState, replica: Replica, detail: str) -> None:
    assignment, position = replica.key
    replica.allocation.stopping.add(replica.key)
    cluster.send(replica.allocation.worker, Recall(assignment, [(position, position + 1)], True, Cause.RETIRED, detail))


def deploy(cluster: ClusterState, context: Job, count: int, *, detach: bool) -> None:
    """A client that deploys what is already detached does not take it along when it ends."""
    own = rules(context)
    own.pinned, own.pin_lasts = count, count > 0 and (detach or (own.pin_lasts and own.pinned > 0))
    cluster.touch_config(context)
    cluster.ask_for_pass()


def settle(cluster: ClusterState) -> None:
    """Before the pass."""
    idle_since, cluster.replicas.idle_since = cluster.replicas.idle_since, {}
    for context in list(cluster.replicas.contexts.values()):
        _fail_waiting_calls(cluster, context)
        live = replicas(cluster, context)
        _keep_pinned(cluster, context, sum(each.allocation.worker.state is not WorkerState.DRAINING for each in live))
        for rank, replica in enumerate(live):
            if not replica.allocation.worker.connected:
                _wake_at(cluster, ("holder", replica.key), _given_up_at(cluster, replica.allocation.worker))
            elif replica.is_idle and rank >= (rules(context).max_replicas or inf) and rank >= _most(cluster, context):
                retire(cluster, replica, "it was one more than max_replicas")
            elif replica.is_idle:
                cluster.replicas.idle_since[replica.key] = idle_since.get(replica.key, cluster.now)
                _retire_if_due(cluster, context, replica, was_idle=replica.key in idle_since)
        is_wanted = context.slots or rules(context).pinned or any(_users(context))
        if not (is_wanted or ("new", context.id) in cluster.timers):
            calls.close(cluster, context)
            del cluster.replicas.contexts[context.id]


def _wake_at(cluster: ClusterState, timer: tuple[str, Key], at: float) -> None:
    if timer not in cluster.timers:
        cluster.timers.set(timer, at, cluster.ask_for_pass)


def _users(context: Job) -> Iterator[Job]:
    """A lost call has finished, but is run again if its worker turns out to be dead."""
    return (job for job in context.users.values() if job.slots or not job.finished)


def _fail_waiting_calls(cluster: ClusterState, context: Job) -> None:
    """Once. A call that comes later tries the load again. While another replica works, calls go to that instead."""
    if (failure := context.failed_load) is None:
        return
    if rules(context).pinned:
        deploy(cluster, context, 0, detach=False)
    allocations = (allocation for job in _users(context) for allocation in cluster.ledger.allocations_of(job).values())
    if any(
        allocation.replica == failure.key and allocation.slots and allocation.worker.connected
        for allocation in allocations
    ):
        return  # its worker is about to give that call back
    context.failed_load = None
    cluster.ask_for_pass()
    if any(each.is_loaded for each in replicas(cluster, context)):
        cluster.timers.set(("pause", context.id), cluster.now + _PAUSE_SECONDS, cluster.ask_for_pass)
        return
    for job in _users(context):
        first = len(cluster.effects.changes.outcomes)
        for group in job.groups.values():
            cluster.change(job, list(group.ready), lambda old: task_status.finished(old, State.FAILED))
        for outcome in cluster.effects.changes.outcomes[first:]:
            outcome.detail, outcome.values = f"its context did not load: {failure.detail}", failure.values
            outcome.blobs = failure.blobs


def _keep_pinned(cluster: ClusterState, context: Job, live: int) -> None:
    group = context.group(context.config.shown_config_index)
    missing = max(rules(context).pinned - live, 0) - group.ready.count - context.counts.get(State.HELD, 0)
    if missing > 0:
        calls.grow(cluster, context, missing)
    for _ in range(min(-missing, group.ready.count)):
        position = group.ready.first()[0]
        cluster.change(
            context,
            [(position, position + 1)],
            lambda old: task_status.finished(old, State.SUCCEEDED),
        )


def _retire_if_due(cluster: ClusterState, context: Job, replica: Replica, *, was_idle: bool) -> None:
    """However short `keep` is, waiting calls get one pass in which to take the replica."""
    due = cluster.replicas.idle_since[replica.key] + rules(context).keep_seconds
    if replica.allocation.worker.state is WorkerState.DRAINING:
        retire(cluster, replica, "its worker was drained")
    elif not replica.is_pinned and was_idle and cluster.now >= due:
        retire(cluster, replica, "it was idle for its keep time")
    elif not replica.is_pinned:
        _wake_at(cluster, ("keep", replica.key), due)


def keep_open(cluster: ClusterState, context: Job) -> None:
    cluster.timers.set(("new", context.id), cluster.now + _UNUSED_SECONDS, cluster.ask_for_pass)


def register(cluster: ClusterState, job: Job) -> None:
    """Of a job that has just entered memory. Its context's job has entered before it."""
    config = job.config
    if config.replicas and config.accepting:
        cluster.replicas.contexts[job.id] = job
        keep_open(cluster, job)
    if not config.calls:
        return
    if config.calls.context in cluster.jobs:
        job.context = cluster.jobs[config.calls.context]
        job.context.users[job.id] = job
    if config.calls.parent:
        cluster.loans.borrowers[job.id] = job
    if config.calls.group and config.max_running:
        job.siblings = cluster.calls.executor_jobs.setdefault(config.calls.group, {})
        job.siblings[job.id] = job


def unregister(cluster: ClusterState, job: Job) -> None:
    cluster.loans.borrowers.pop(job.id, None)
    if job.context:
        del job.context.users[job.id]
    if job.siblings and job.config.calls:
        del job.siblings[job.id]
        if not job.siblings:
            del cluster.calls.executor_jobs[job.config.calls.group]
