"""What a job inherits from the running task that submits it."""

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.kind import Task
from taskyard.model.addressing.selectors import parse_selectors
from taskyard.model.command.spec import JobSpec
from taskyard.model.job_config import JobConfig


def inherit(cluster: ClusterState, spec: JobSpec, config: JobConfig, submitter: int | None) -> None:
    """Fill in what a new job takes over from the task that submits it.

    Calls and contexts go to that task's queue unless they name one, and the calls of a preemptible task are
    preemptible. No job of any kind may preempt that task, which would only start again and submit the same job again.
    """
    task = _named_task(cluster, spec.python.parent, config.user) if spec.python and config.calls else None
    parent = cluster.jobs.get(task[0] if task else submitter or 0)
    if parent is None or parent.user != config.user:
        return
    is_preemptible = parent.config.task_configs[0].request.preemptible
    config.never_evicts = tuple(each for each in parent.config.never_evicts if each[0] in cluster.jobs)
    if is_preemptible:
        config.never_evicts += ((parent.id, cluster.last_assignment),)
    if spec.python and spec.queue is None:
        config.queue = parent.config.queue
    if config.calls:
        config.calls.parent, config.calls.elders = task, parent.kind.lineage if task else ()
        if is_preemptible:
            configs = config.task_configs
            config.task_configs = [replace(each, request=replace(each.request, preemptible=True)) for each in configs]


def _named_task(cluster: ClusterState, name: str | None, user: str) -> Task | None:
    """Return the task with this id, provided that its job is in memory and belongs to the user."""
    if not name:
        return None
    for selector in parse_selectors(name):
        job = cluster.jobs.get(selector.jobs) if isinstance(selector.jobs, int) else None
        if job and job.user == user and (position := job.indexes.position(selector.index or 0)) is not None:
            return job.id, position
    return None
