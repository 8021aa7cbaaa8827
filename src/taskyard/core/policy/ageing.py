"""A job is overdue once none of its tasks has started for a day. Under `order = shortest` it then goes first."""

from collections import OrderedDict
from collections.abc import Mapping

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job

OVERDUE_SECONDS = 86400.0


def begin_day(cluster: ClusterState, job: Job) -> None:
    """Start the job's wait anew, as it enters memory or a task of it starts. The caller must requeue it."""
    cluster.order.waiting_since[job.id] = cluster.now
    cluster.order.waiting_since.move_to_end(job.id)
    if job.overdue:
        _set_overdue(cluster, job, False)


def resume(cluster: ClusterState, waited_seconds: Mapping[int, float]) -> None:
    """After a restart, credit open jobs with the time that they had waited before it."""
    since = {job: cluster.now - max(waited_seconds.get(job, 0.0), 0.0) for job in cluster.order.waiting_since}
    cluster.order.waiting_since = OrderedDict(sorted(since.items(), key=lambda each: each[1]))


def watch(cluster: ClusterState) -> None:
    """Mark the jobs that have become overdue, and set a timer for the next. Only `shortest` needs that."""
    while cluster.settings.order == "shortest" and cluster.order.waiting_since and "overdue" not in cluster.timers:
        job_id, since = next(iter(cluster.order.waiting_since.items()))
        if cluster.now < since + OVERDUE_SECONDS:
            cluster.timers.set("overdue", since + OVERDUE_SECONDS, lambda: None)  # it only brings on a step
        else:
            del cluster.order.waiting_since[job_id]
            _set_overdue(cluster, cluster.jobs[job_id], True)
            cluster.requeue(cluster.jobs[job_id])


def _set_overdue(cluster: ClusterState, job: Job, overdue: bool) -> None:
    """Set whether the job is overdue, and take its groups out of the order, since they change lines."""
    for group in job.groups.values():
        cluster.order.set_queued(group, False)  # it moves to another line
    job.overdue = overdue
