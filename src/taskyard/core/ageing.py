"""A job is overdue once none of its tasks has started for a day. Under `order = shortest` it then goes first."""

from collections import OrderedDict
from collections.abc import Mapping

from taskyard.core.job import Job
from taskyard.core.yard import Yard

OVERDUE_SECONDS = 86400.0


def begin_day(yard: Yard, job: Job) -> None:
    """As the job enters memory, and as a task of it starts. The caller requeues it."""
    yard.waiting_since[job.id] = yard.now
    yard.waiting_since.move_to_end(job.id)
    if job.overdue:
        _set_overdue(yard, job, False)


def resume(yard: Yard, waited_seconds: Mapping[int, float]) -> None:
    """After a restart, credit open jobs with the time that they had waited before it."""
    since = {job: yard.now - max(waited_seconds.get(job, 0.0), 0.0) for job in yard.waiting_since}
    yard.waiting_since = OrderedDict(sorted(since.items(), key=lambda each: each[1]))


def watch(yard: Yard) -> None:
    """Before the pass. No other order asks, so under those no job is marked."""
    while yard.settings.order == "shortest" and yard.waiting_since and "overdue" not in yard.timers:
        job_id, since = next(iter(yard.waiting_since.items()))
        if yard.now < since + OVERDUE_SECONDS:
            yard.timers.set("overdue", since + OVERDUE_SECONDS, lambda: None)  # it only brings on a step
        else:
            del yard.waiting_since[job_id]
            _set_overdue(yard, yard.jobs[job_id], True)
            yard.requeue(yard.jobs[job_id])


def _set_overdue(yard: Yard, job: Job, overdue: bool) -> None:
    for lot in job.lots.values():
        yard.order.set_queued(lot, False)  # it moves to another line
    job.overdue = overdue
