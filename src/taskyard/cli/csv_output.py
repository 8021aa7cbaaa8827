"""Print jobs, tasks and usage as CSV, for `--csv`.

Memory is in bytes, durations are in seconds, and points in time are ISO 8601 with this machine's offset.
"""

import csv
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain

from taskyard.model.api import AttemptView, JobView, ListedJob, TaskView
from taskyard.model.reporting.describing import done, shown_state
from taskyard.model.reporting.reports import Usage
from taskyard.model.states import State
from taskyard.model.text import printable

# A spreadsheet runs a cell that begins with one of these signs, also after spaces and quotes, which this matches.
_BEFORE_FORMULA = re.compile(r"""(?<![\s"])[\s"]*+(?=[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")
_JOB_COLUMNS = (
    *("id", "name", "user", "queue", "state", "tasks", "done", "succeeded", "gpus_per_task", "hosts", "time_limit"),
    *("submitted_at", "started_at", "ended_at", "seconds", "reason"),
)
_TASK_COLUMNS = (
    *("state", "attempts", "worker", "cpus", "gpus", "started_at", "ended_at", "seconds", "cpu_seconds", "peak_memory"),
    *("gpu_percent", "peak_gpu_memory", "exit_code", "signal", "detail"),
)
_USAGE_COLUMNS = (
    "user",
    "queue",
    "attempts",
    "cpu_hours",
    "gpu_hours",
    "cpu_used",
    "mem_used",
    "time_used",
    "gpu_used",
)


def cell(value: object) -> str:
    """Return a cell's text. An apostrophe goes before anything but a number that a spreadsheet would calculate."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return str(value)
    text = _BEFORE_FORMULA.sub(_with_apostrophes, _STRAY_BYTES.sub(lambda found: printable(found[0]), value))
    return f"'{text}" if text.startswith(("\t", "\r")) else text


def _with_apostrophes(blank: re.Match[str]) -> str:
    """Put an apostrophe wherever a cell may begin. Some spreadsheets split at a semicolon, a tab or a line break."""
    begins_cell = blank.start() == 0 or blank.string[blank.start() - 1] == ";"
    return "'" * begins_cell + re.sub(r"[\t\r\n]", r"\g<0>'", blank[0])


def _print(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a header and rows. A terminal gets control characters escaped, and a file gets them as they are."""
    writer, is_terminal = csv.writer(sys.stdout), sys.stdout.isatty()
    for row in chain([heads], rows):
        writer.writerow(printable(cell(value)) if is_terminal else cell(value) for value in row)


def _times(started_at: float | None, ended_at: float | None) -> list[object]:
    """Return the cells for a start, an end, and the seconds from the start to the end or to now."""
    seconds = None if started_at is None else round(max((ended_at or time.time()) - started_at, 0), 3)
    return [_moment(started_at), _moment(ended_at), seconds]


def _moment(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at).astimezone().isoformat(timespec="seconds")


def print_jobs(jobs: list[ListedJob]) -> None:
    """Print a row for each job."""
    _print(_JOB_COLUMNS, map(_job_row, jobs))


def _job_row(job: ListedJob) -> list[object]:
    counts = sum(job.counts.values()), done(job.counts), job.counts.get(State.SUCCEEDED, 0)
    request = job.gpus_per_task, " ".join(job.hosts), job.time_limit
    times = _moment(job.submitted_at), *_times(job.started_at, job.ended_at)
    return [job.id, job.name, job.user, job.queue, shown_state(job), *counts, *request, *times, job.reason]


def print_tasks(pages: Iterator[JobView]) -> None:
    """Print a row for each task of a job, with its parameters or its item, and the use of its last attempt."""
    job = next(pages)
    spec = job.spec
    names = list(spec.grid or ()) or (spec.table.columns if spec.table else []) if spec else []
    heads = _parameter_heads(names) or ["item"]

    def row(task: TaskView) -> list[object]:
        given = [(task.parameters or {}).get(name) for name in names] or [task.item]
        use = _attempt_cells(task.attempts[-1], task) if task.attempts else [None] * (len(_TASK_COLUMNS) - 2)
        return [job.id, task.index, *given, task.state, len(task.attempts), *use]

    _print(["job", "index", *heads, *_TASK_COLUMNS], (row(task) for page in chain([job], pages) for task in page.tasks))


def _parameter_heads(names: list[str]) -> list[str]:
    """Return the headings of a job's parameters, with a prefix for those that another column has."""
    fixed = {"job", "index", *_TASK_COLUMNS}
    taken = fixed | set(names)

    def unused(name: str) -> str:
        return unused(f"parameter_{name}") if name in taken else name

    return [unused(name) if name in fixed else name for name in names]


def _attempt_cells(attempt: AttemptView, task: TaskView) -> list[object]:
    """Return the cells from `worker` to `detail`."""
    gpu_use = (attempt.usage.gpu_percent, attempt.usage.gpu_mem_bytes) if attempt.usage else (None, None)
    use = attempt.cpu_seconds, attempt.peak_memory, *gpu_use
    place = attempt.worker, attempt.cpus, " ".join(attempt.gpus)
    return [*place, *_times(attempt.started_at, attempt.ended_at), *use, task.exit_code, attempt.signal, attempt.detail]


def print_usage(usage: Usage) -> None:
    """Print a row for each user and queue. The columns that end in `_used` are fractions of the request."""
    _print(_USAGE_COLUMNS, ([getattr(row, name) for name in _USAGE_COLUMNS] for row in usage.rows))
