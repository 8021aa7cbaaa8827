"""The table of jobs that `ls` prints, and that a dry run prints to show which jobs it would change."""

from collections.abc import Sequence

from taskyard.cli.terminal import print_table
from taskyard.model.api import JobSummary, ListedJob
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.reporting.describing import done, elapsed, shown_state
from taskyard.model.reporting.waiting_words import remark
from taskyard.model.units import format_duration

_HEADS = ("ID", "NAME", "USER", "QUEUE", "STATE", "DONE", "TIME", "LIMIT", "GPUS", "HOST", "NOTE")


def print_jobs(jobs: Sequence[JobSummary]) -> None:
    """Print a row for each job. USER and QUEUE appear only if needed, and LIMIT, GPUS and HOST only if they fit."""
    several_users = len({job.user for job in jobs}) > 1
    any_queue = any(job.queue != DEFAULT_QUEUE for job in jobs)
    rows = [_row(job, several_users, any_queue) for job in jobs]
    print_table(_HEADS, rows, shrink=["NAME", "HOST", "NOTE"], spare=["HOST", "LIMIT", "GPUS"])


def _row(job: JobSummary, shows_user: bool, shows_queue: bool) -> list[object]:
    """Return a job's row. Its DONE cell has the finished tasks out of all tasks."""
    user, queue = job.user * shows_user, job.queue * shows_queue
    finished = f"{done(job.counts)}/{sum(job.counts.values())}"
    details = _detail_cells(job) if isinstance(job, ListedJob) else ["", "", ""]
    return [job.id, job.name, user, queue, shown_state(job), finished, elapsed(job), *details, remark(job)]


def _detail_cells(job: ListedJob) -> list[str]:
    """Return the cells LIMIT, GPUS and HOST. Several hosts are written as the first and a count, as in `gpu1+2`."""
    limit = "" if job.time_limit is None else format_duration(job.time_limit)
    gpus = f"{job.gpus_per_task:g}" if job.gpus_per_task else ""
    return [limit, gpus, f"{job.hosts[0]}+{len(job.hosts) - 1}" if len(job.hosts) > 1 else "".join(job.hosts)]
