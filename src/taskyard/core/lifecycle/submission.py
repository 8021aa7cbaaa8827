"""Take jobs into the core's memory, when they are submitted or reloaded, and out of it when they are done."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from taskyard.core.kinds import catalog
from taskyard.core.lifecycle import begin_times, dependencies, retries
from taskyard.core.policy import ageing, queues
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.errors import BadInput
from taskyard.model.job_config import JobConfig
from taskyard.model.records import Dependency, JobRecord
from taskyard.model.task_status import DependencyState, TaskStatus, unsent


def submit(
    cluster: ClusterState,
    config: JobConfig,
    *,
    hold: bool = False,
    depends_on: Iterable[Dependency] = (),
    closed: Mapping[int, Job] | None = None,
) -> Job:
    """Check a job against its queue and dependencies, give it the next id, and add it to the cluster.

    `closed` has the parents that are no longer in memory. A parent that is in neither place has been pruned, and the
    dependency on it comes with its state already set.
    """
    queues.admit(cluster, config.queue, config.user)
    ruled = (queues.under_rules(cluster, config.queue, each) for each in config.task_configs)
    config.task_configs = [replace(each, request=replace(each.request, user=config.user)) for each in ruled]
    catalog.kind_for(config).prepare(cluster, config)
    closed = closed or {}
    depends_on = list(depends_on)
    parents = [cluster.jobs.get(dependency.parent) or closed.get(dependency.parent) for dependency in depends_on]
    gate = DependencyState.MET
    for dependency, parent in zip(depends_on, parents, strict=True):
        if parent and parent.config.service and parent.config.accepting and dependency.kind != "after-start":
            raise BadInput(f"--{dependency.kind}: job {parent.id} is a service, which does not end. Use --after-start.")
        if dependency.kind == "after-each" and parent:
            _check_indexes(config, parent)
            gate = DependencyState.PENDING
    config.id = cluster.last_job = cluster.last_job + 1
    for dependency in depends_on:
        dependency.job = config.id
    runs: list[tuple[int, TaskStatus]] = [] if config.accepting else [(0, unsent(False, held=hold, gate=gate))]
    job = cluster.jobs[config.id] = catalog.new_job(cluster, JobRecord(config, runs, depends_on), saved=False)
    ageing.begin_day(cluster, job)
    begin_times.watch(cluster, job)
    if config.task_configs[0].request.gpu_count:
        cluster.indexes.learn(job.group(0).request, job.tasks.size)  # `pack` expects more such requests
        cluster.stats.has_learnt = True
    job.kind.on_open()
    cluster.effects.changes.depends_on += depends_on
    for dependency, parent in zip(depends_on, parents, strict=True):
        if parent:
            dependencies.evaluate(cluster, job, dependency, parent, [(0, parent.tasks.size)])
        if parent and parent.id in cluster.jobs:
            dependencies.watch(parent, dependency)
    cluster.touch(job)
    dependencies.settle(cluster)
    return job


def _check_indexes(config: JobConfig, parent: Job) -> None:
    """Refuse --after-each unless the parent has a task for every index of the new job."""
    if catalog.kind_for(parent.config).reports_outcomes:
        problem = f"job {parent.id} is one of Python calls, which have no fixed indexes"
        raise BadInput(f"--after-each: {problem}. Use --after.")
    indexes = parse_indexes(config.indexes)
    if not indexes.same_as(parent.indexes):
        for index in indexes:
            if parent.indexes.position(index) is None:
                raise BadInput(f"--after-each: job {parent.id} has no task {index}. Give this job the same indexes.")


def reopen(cluster: ClusterState, records: Iterable[JobRecord], open_dependents: Iterable[int] = ()) -> list[Job]:
    """Take saved jobs back into memory.

    With a job must come those of its dependents that have not succeeded: as records, or by id if they are open.
    """
    jobs = [catalog.new_job(cluster, record, saved=True) for record in records]
    cluster.jobs.update((job.id, job) for job in jobs)
    for job in [*jobs, *(cluster.jobs[each] for each in open_dependents)]:
        for dependency in job.depends_on:
            if parent := cluster.jobs.get(dependency.parent):
                dependencies.watch(parent, dependency)
    for job in jobs:
        ageing.begin_day(cluster, job)
        begin_times.watch(cluster, job)
        job.kind.on_open()
        for start, stop, status in job.tasks.runs(0, job.tasks.size):
            if status.backing_off:
                retries.start_back_off(cluster, job, start, stop, status.failures)
        cluster.requeue(job)
    queues.move_from_removed(cluster, [job.id for job in jobs])
    return jobs


def closable(cluster: ClusterState) -> dict[int, Job]:
    """Find the jobs that can leave memory after this step, because only a user's request can change them now."""
    closing: dict[int, Job] = {}
    candidates = list(cluster.changed_jobs.values())
    while candidates:
        job = candidates.pop()
        if cluster.ledger.allocations_of(job) or job.slots or not job.finished or job.id in closing:
            continue
        restorable = job.dependency_state is not DependencyState.MET
        if restorable and any(each.parent in cluster.jobs and each.parent not in closing for each in job.depends_on):
            continue
        closing[job.id] = job
        candidates += (cluster.jobs[child] for child in dependencies.children(job))
    return closing


def close(cluster: ClusterState, job: Job) -> None:
    """Take a job out of memory. Its last change must have been saved."""
    dependencies.unwatch(cluster, job)
    begin_times.unwatch(cluster, job)
    job.kind.on_close()
    del cluster.jobs[job.id]
    cluster.order.waiting_since.pop(job.id, None)
    cluster.waiting_jobs.pop(job.id, None)
    cluster.rerouted.pop(job.id, None)
