"""How jobs enter the core's memory, and leave it."""

from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from taskyard.core.kinds import contexts
from taskyard.core.lifecycle import dependencies
from taskyard.core.policy import ageing, queues
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.errors import BadInput, Forbidden
from taskyard.model.indexes import parse_indexes
from taskyard.model.records import Dependency, DependencyState, JobConfig, JobRecord, TaskStatus
from taskyard.model.states import State

_FIRST_BACK_OFF_SECONDS = 1.0
_LONGEST_BACK_OFF_SECONDS = 300.0


def submit(
    cluster: ClusterState,
    config: JobConfig,
    *,
    hold: bool = False,
    depends_on: Iterable[Dependency] = (),
    closed: Mapping[int, Job] | None = None,
) -> Job:
    """Give the plan the next id. `closed` has the parents that are no longer in memory.

    A need whose parent is in neither has been pruned, and comes with its verdict.
    """
    queues.admit(cluster, config.queue, config.user)
    config.task_configs = [
        queues.under_rules(cluster, config.queue, task_config) for task_config in config.task_configs
    ]
    config.task_configs = [
        replace(task_config, request=replace(task_config.request, user=config.user))
        for task_config in config.task_configs
    ]
    if config.replicas:  # a queue's time limit is for each call, and not for the runner that they share
        config.task_configs = [replace(task_config, time_limit_seconds=None) for task_config in config.task_configs]
    if config.calls and config.calls.context is not None:
        if (context := cluster.contexts.get(config.calls.context)) is None:
            raise BadInput(f"job {config.calls.context} is no open context. Submit the context again.")
        if context.config.user != config.user:
            raise Forbidden(f"context {context.id} belongs to {context.config.user}. Submit one of your own.")
    closed = closed or {}
    depends_on = list(depends_on)
    parents = [cluster.jobs.get(dependency.parent) or closed.get(dependency.parent) for dependency in depends_on]
    gate = DependencyState.MET
    for dependency, parent in zip(depends_on, parents, strict=True):
        if dependency.kind == "after-each" and parent:
            _check_indexes(config, parent)
            gate = DependencyState.PENDING
    config.id = cluster.last_job = cluster.last_job + 1
    for dependency in depends_on:
        dependency.job = config.id
    first = TaskStatus(State.HELD if hold else State.WAITING, held=hold, gate=gate)
    job = cluster.jobs[config.id] = Job(
        JobRecord(config, [] if config.accepting else [(0, first)], depends_on), saved=False
    )
    ageing.begin_day(cluster, job)
    if config.task_configs[0].request.gpu_count:
        cluster.learn_request(job.group(0).request, job.tasks.size)
    contexts.register(cluster, job)
    cluster.effects.changes.depends_on += depends_on
    for dependency, parent in zip(depends_on, parents, strict=True):
        if parent:
            dependencies.judge(cluster, job, dependency, parent, [(0, parent.tasks.size)])
        if parent and parent.id in cluster.jobs:
            dependencies.watch(parent, dependency)
    cluster.touch(job)
    dependencies.settle(cluster)
    return job


def _check_indexes(config: JobConfig, parent: Job) -> None:
    if parent.config.calls or parent.config.replicas:
        raise BadInput(
            f"--after-each: job {parent.id} is one of Python calls, which have no fixed indexes. Use --after."
        )
    indexes = parse_indexes(config.indexes)
    if not indexes.same_as(parent.indexes):
        for index in indexes:
            if parent.indexes.position(index) is None:
                raise BadInput(f"--after-each: job {parent.id} has no task {index}. Give this job the same indexes.")


def reopen(cluster: ClusterState, records: Iterable[JobRecord], open_dependents: Iterable[int] = ()) -> list[Job]:
    """Take saved jobs back into memory.

    With a job must come those of its dependents that have not succeeded: as records, or by id if they are open.
    """
    jobs = [Job(record, saved=True) for record in records]
    cluster.jobs.update((job.id, job) for job in jobs)
    for job in [*jobs, *(cluster.jobs[each] for each in open_dependents)]:
        for dependency in job.depends_on:
            if parent := cluster.jobs.get(dependency.parent):
                dependencies.watch(parent, dependency)
    for job in jobs:
        ageing.begin_day(cluster, job)
        contexts.register(cluster, job)
        for start, stop, status in job.tasks.runs(0, job.tasks.size):
            if status.backing_off:
                back_off(cluster, job, start, stop, status.failures)
        cluster.requeue(job)
    queues.move_from_removed(cluster, [job.id for job in jobs])
    return jobs


def back_off(cluster: ClusterState, job: Job, start: int, stop: int, failures: int) -> None:
    """Set a timer for the end of the pause that these tasks, which stand alike, have just begun.

    The timer is for the pause after one attempt, so a later pause of some of the tasks neither replaces it nor is
    ended by it.
    """
    seconds = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_BACK_OFF_SECONDS)
    pause = job.id, start, stop, job.tasks.at(start).attempts
    cluster.timers.set(("back-off", *pause), cluster.now + seconds, partial(_end_back_off, cluster, *pause))


def _end_back_off(cluster: ClusterState, job_id: int, start: int, stop: int, attempts: int) -> None:
    def rule(old: TaskStatus) -> TaskStatus:
        return replace(old, backing_off=False) if old.attempts == attempts else old

    if job := cluster.jobs.get(job_id):
        cluster.change(job, [(start, stop)], rule)


def closable(cluster: ClusterState) -> dict[int, Job]:
    """The jobs that nothing but a request can change any more."""
    closing: dict[int, Job] = {}
    candidates = list(cluster.changed_jobs.values())
    while candidates:
        job = candidates.pop()
        if job.allocations or job.slots or not job.finished or job.id in closing:
            continue
        restorable = job.dependency_state is not DependencyState.MET
        if restorable and any(
            dependency.parent in cluster.jobs and dependency.parent not in closing for dependency in job.depends_on
        ):
            continue
        closing[job.id] = job
        candidates += (cluster.jobs[child] for child in dependencies.children(job))
    return closing


def close(cluster: ClusterState, job: Job) -> None:
    dependencies.unwatch(cluster, job)
    contexts.unregister(cluster, job)
    del cluster.jobs[job.id]
    cluster.waiting_since.pop(job.id, None)
    cluster.rerouted.pop(job.id, None)
