"""Record what has become of a job's piped input, which decides whether its task may run again."""

from taskyard.core.job import Job
from taskyard.core.yard import Yard


def note_sent(yard: Yard, job: Job) -> None:
    """Record that the first input has arrived. The server holds it for any attempt, until one reads from it."""
    if not job.plan.sent_input:
        job.plan.sent_input, job.plan.input_read_bytes = True, 0
        yard.touch_plan(job)


def note_read(yard: Yard, job: Job, count: int) -> None:
    """Record how much the task has read. That input is not kept, so no further attempt may start."""
    if job.plan.input_read_bytes is not None and count > job.plan.input_read_bytes:
        job.plan.input_read_bytes = count
        yard.touch_plan(job)
