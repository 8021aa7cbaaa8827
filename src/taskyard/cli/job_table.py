"""The table of jobs that `ls` prints, and that a dry run prints to show which jobs it would change."""

from taskyard.cli.terminal import print_table
from taskyard.model.api import JobSummary
from taskyard.model.configuration.settings import DEFAULT_QUEUE
from taskyard.model.reporting.describing import done, elapsed, shown_state
from taskyard.model.reporting.waiting_words import remark


def print_jobs(jobs: list[JobSummary]) -> None:
    """Print a row for each job. The columns USER and QUEUE appear only if they tell the jobs apart."""
    several_users = len({job.user for job in jobs}) > 1
    any_queue = any(job.queue != DEFAULT_QUEUE for job in jobs)
    rows = [_row(job, several_users, any_queue) for job in jobs]
    print_table(["ID", "NAME", "USER", "QUEUE", "STATE", "DONE", "TIME", "NOTE"], rows, shrink=["NAME", "NOTE"])


def _row(job: JobSummary, shows_user: bool, shows_queue: bool) -> list[object]:
    """Return a job's row. Its DONE cell has the finished tasks out of all tasks."""
    user, queue = job.user * shows_user, job.queue * shows_queue
    finished = f"{done(job.counts)}/{sum(job.counts.values())}"
    return [job.id, job.name, user, queue, shown_state(job), finished, elapsed(job), remark(job)]
