"""Jobs that stay open to more tasks, as an executor's do."""

from taskyard.core.lifecycle import task_control
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import task_status
from taskyard.model.indexes import Indexes, check_task_count


def grow(cluster: ClusterState, job: Job, count: int) -> None:
    start, config = job.tasks.size, job.config
    check_task_count(start + count)
    config.indexes = f"0-{start + count - 1}"
    job.indexes = Indexes([range(start + count)])
    status = task_status.Queued(config.shown_config_index)
    job.tasks.grow(count, status)
    job.count(start, start + count, status, +1)
    if job.doomed:
        cluster.change(job, [(start, start + count)], job.reconsidered)
    cluster.touch_config(job)


def close(cluster: ClusterState, job: Job) -> None:
    """Its client has finished with it, or has gone."""
    if not job.config.accepting:
        return
    job.config.accepting = False
    cluster.touch_config(job)
    if job.config.calls and not job.config.calls.detach:
        task_control.cancel(cluster, job, [(0, job.tasks.size)])
