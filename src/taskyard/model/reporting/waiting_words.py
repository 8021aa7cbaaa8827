"""Say briefly why jobs wait, for `ls`, `top` and the web pages alike."""

import time

from taskyard.model.api import JobSummary
from taskyard.model.reasons import Code
from taskyard.model.reporting.describing import count_in, describe_counts
from taskyard.model.states import STARTED, UNSTARTED, UNSUCCESSFUL, State
from taskyard.model.text import plural
from taskyard.model.units import format_duration

_SHORT_REASONS: dict[str, str] = {
    Code.NO_WORKERS: "no worker is attached for it",
    Code.NO_ELIGIBLE_WORKER: "no worker may take it",
    Code.TOO_BIG: "too big for any worker",
    Code.UNKNOWN_RESOURCE: "no worker has that resource",
    Code.BUSY: "the workers are busy",
    Code.GPU_IN_USE: "another program is using a GPU",
    Code.MEMORY_PRESSURE: "memory is short",
    Code.DISK_PRESSURE: "disk is short",
    Code.TASK_LIMIT: "the workers are at their task limit",
    Code.QUOTA: "at its queue's limit",
    Code.RESERVED: "resources are reserved for another job",
    Code.BOOKED: "the machine is booked",
    Code.EVICTING: "tasks are being evicted for it",
    Code.TOO_FEW_WORKERS: "too few workers",
    Code.END_OF_LIFE: "the workers end too soon",
    Code.POOL_STARTING: "a pool is starting a worker",
    Code.POOL_FULL: "its pool is at its largest",
    Code.POOL_ERROR: "its pool cannot start workers",
    Code.CONTEXT: "waits for its context",
    Code.PYTHON_VERSION: "needs another Python",
    Code.DEPENDENCY: "waits for another job",
    Code.GPU_LOST: "a GPU is withdrawn",
    Code.HELD: "until it is released",
    Code.MAX_RUNNING: "at its limit of running tasks",
    Code.BACK_OFF: "pausing before a retry",
    Code.BEGIN_TIME: "until its start time",
    Code.IDLE_SERVICE: "until the service gets a request",
    Code.PREPARING: "a worker is preparing it",
    Code.STARTING: "about to start",
}


def short_reason(code: str) -> str:
    """Put a reason's code into a few words."""
    return _SHORT_REASONS.get(code, code.replace("-", " "))


def roughly(seconds: float) -> str:
    """Format a duration with no more precision than a forecast has."""
    unit = 3600 if seconds >= 86400 else 60 if seconds >= 300 else 1
    return format_duration(round(seconds / unit) * unit)


def from_now(at: float, now: float) -> str:
    """Say how far off a time is, as in `in 1h30m`."""
    return f"in {roughly(at - now)}" if at - now >= 1 else "now"


def ordinal(number: int) -> str:
    """Format a place, as in `2nd`."""
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def brief_forecast(job: JobSummary) -> str:
    """Return a job's forecast in a few words: the end of one that runs, or else its place in line and its start."""
    now = time.time()
    if State.RUNNING in job.counts:
        return f"ends {from_now(job.expected_end, now)}" if job.expected_end else ""
    start = f", starts {from_now(job.expected_start, now)}" if job.expected_start else ""
    return f"{ordinal(job.position)} in line{start}" if job.position else ""


def remark(job: JobSummary, *, for_page: bool = False) -> str:
    """Return the note beside a job in a list: how many tasks run or have failed, why the others wait, and until when.

    A page has the space for the reason in words, in place of its code, and has a badge for idle GPUs.
    """
    forecast = brief_forecast(job)
    return f"{_present_state(job, for_page)} ({forecast})".lstrip() if forecast else _present_state(job, for_page)


def _present_state(job: JobSummary, for_page: bool) -> str:
    """Return a job's remark without its forecast."""
    reason = short_reason(job.reason) if job.reason and for_page else job.reason
    idle = plural(job.idle_gpus, "idle GPU") if job.idle_gpus and not for_page else ""
    if sum(job.counts.values()) == 1:
        return reason or idle
    notable = {state: n for state, n in job.counts.items() if state in STARTED or state in UNSUCCESSFUL}
    if reason and notable:
        reason = f"{count_in(job.counts, UNSTARTED):,} wait: {reason}"
    return ", ".join(filter(None, [idle, describe_counts(notable), reason]))
