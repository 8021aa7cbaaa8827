"""Ageing, which bounds the longest wait. A job is overdue once none of its tasks has started for a day.

Under `order = shortest` it then goes first. Under `fair`, overdue jobs take every second turn of their queue, oldest
first. The other turns go by share, so that one user's old backlog cannot shut out a newcomer.
"""

from collections import OrderedDict
from collections.abc import Mapping

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup

OVERDUE_SECONDS = 86400.0
_MOST_IN_A_STEP, _PAUSE_SECONDS = 8, 0.01  # of the jobs that become overdue, and before the next ones do


def begin_day(cluster: ClusterState, job: Job) -> None:
    """Start the job's wait anew, as it enters memory or a task of it starts. The caller must requeue it."""
    cluster.order.waiting_since[job.id] = cluster.now
    cluster.order.waiting_since.move_to_end(job.id)
    if job.overdue:
        _set_overdue(cluster, job, False)


def has_turn(cluster: ClusterState, group: TaskGroup) -> bool:
    """Return whether the group is overdue, and the next turn of its queue goes by age."""
    return group.job.overdue and (group.request.preemptible, group.request.queue) not in cluster.order.share_turns


def after_start(cluster: ClusterState, group: TaskGroup) -> None:
    """Start the wait of the group's job anew, and decide whether the next turn of its queue goes by share or by age.

    A group with the reservation had its turn when it got that, whatever has been backfilled since. The oldest job
    uses up the turn for age however it came to start.
    """
    order, state, queue = cluster.order, cluster.reservations, (group.request.preemptible, group.request.queue)
    is_holder = state.claim is not None and state.claim.group is group
    was_by_age = state.by_age is group if is_holder else has_turn(cluster, group)
    if was_by_age or (group.job.overdue and not order.has_older_head(group)):
        order.share_turns.add(queue)
    else:
        order.share_turns.discard(queue)
    begin_day(cluster, group.job)


def resume(cluster: ClusterState, waited_seconds: Mapping[int, float]) -> None:
    """After a restart, credit open jobs with the time that they had waited before it."""
    since = {job: cluster.now - max(waited_seconds.get(job, 0.0), 0.0) for job in cluster.order.waiting_since}
    cluster.order.waiting_since = OrderedDict(sorted(since.items(), key=lambda each: each[1]))


def watch(cluster: ClusterState) -> None:
    """Mark the jobs that have become overdue, and set a timer for the next. `fifo` does not need that.

    A step marks only the oldest few, since a whole queue may be due at once, as after a restart or in a forecast.
    """
    marked = 0
    while cluster.settings.order != "fifo" and cluster.order.waiting_since and "overdue" not in cluster.timers:
        job_id, since = next(iter(cluster.order.waiting_since.items()))
        if cluster.now < since + OVERDUE_SECONDS:
            cluster.timers.set("overdue", since + OVERDUE_SECONDS, lambda: None)  # it only brings on a step
        elif marked == _MOST_IN_A_STEP:
            cluster.timers.set("overdue", cluster.now + _PAUSE_SECONDS, lambda: None)
        else:
            marked += 1
            del cluster.order.waiting_since[job_id]
            _set_overdue(cluster, cluster.jobs[job_id], True)
            cluster.requeue(cluster.jobs[job_id])


def _set_overdue(cluster: ClusterState, job: Job, overdue: bool) -> None:
    """Set whether the job is overdue, and take its groups out of the order, since they change lines."""
    for group in job.groups.values():
        cluster.order.set_queued(group, False)  # it moves to another line
    job.overdue = overdue
