"""Jobs that stay open to more tasks, as an executor's do."""

from taskyard.core import steering
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.indexes import Indexes, check_task_count
from taskyard.model.records import Standing
from taskyard.model.states import State


def grow(yard: Yard, job: Job, count: int) -> None:
    start, plan = job.tasks.size, job.plan
    check_task_count(start + count)
    plan.indexes = f"0-{start + count - 1}"
    job.indexes = Indexes([range(start + count)])
    standing = Standing(State.WAITING, plan.shown_terms)
    job.tasks.grow(count, standing)
    job.count(start, start + count, standing, +1)
    if job.doomed:
        yard.change(job, [(start, start + count)], job.reconsidered)
    yard.touch_plan(job)


def close(yard: Yard, job: Job) -> None:
    """Its client has finished with it, or has gone."""
    if not job.plan.accepting:
        return
    job.plan.accepting = False
    yard.touch_plan(job)
    if job.plan.calls and not job.plan.calls.detach:
        steering.cancel(yard, job, [(0, job.tasks.size)])
