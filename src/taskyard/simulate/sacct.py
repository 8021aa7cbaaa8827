"""Read what Slurm's `sacct --parsable2` prints, with any choice of columns that says when, how long and how large."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from taskyard.model.errors import BadInput
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.limits import MAX_AMOUNT, MAX_DURATION_SECONDS
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.text import quoted
from taskyard.model.units import WHOLE, parse_size
from taskyard.simulate.lines import Line, Row, at_line, columns_in, number_in, rows
from taskyard.simulate.workload import UNKNOWN_USER, Arrival, Workload

KNOWN_COLUMNS = {"jobid", "jobidraw", "submit", "elapsed", "elapsedraw", "alloctres"}
_FORMAT = "JobID,User,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,AllocTRES"
_CPU_COLUMNS = ("alloccpus", "ncpus", "reqcpus")
_NO_VALUE = frozenset({"", "unknown", "none", "unlimited", "partition_limit", "invalid"})
_UNFINISHED = ("RUNNING", "SUSPENDED", "COMPLETING")


def read(name: str, head: list[Line], rest: Iterable[Line]) -> Workload:
    """Read the jobs in sacct's output, and count the rows that have to be skipped."""
    _check_columns(name, set(columns_in(head[0][1])[0]))
    workload = Workload(name)
    for number, row in rows(name, head, rest):
        with at_line(name, number):
            found = _arrival({column: cell for column, cell in row.items() if cell.lower() not in _NO_VALUE}, row)
        if isinstance(found, str):
            workload.skipped[found] += 1
        else:
            workload.arrivals.append(found)
    return workload


def _check_columns(name: str, columns: set[str]) -> None:
    """Raise BadInput unless the columns give each job's submit time, run time and size."""
    has = {
        "Submit": columns & {"submit", "eligible"},
        "Elapsed": columns & {"elapsed", "elapsedraw"} or {"start", "end"} <= columns,
        "AllocTRES or NCPUS": columns & {*_CPU_COLUMNS, "alloctres", "reqtres"},
    }
    if missing := [column for column, found in has.items() if not found]:
        raise BadInput(f"{name} has no column {missing[0]}.\nMake it with `sacct -aX --parsable2 --format {_FORMAT}`.")


def _arrival(row: Row, columns: Row) -> Arrival | str:
    """Convert a row into a job, or return why it is skipped.

    `row` has only the cells with a value, and `columns` has all.
    """
    if "." in row.get("jobid", row.get("jobidraw", "")):
        return "a step of a job"
    submitted, eligible, began, ended = (_moment(row, column) for column in ("submit", "eligible", "start", "end"))
    if "start" in columns and began is None:
        return "never ran"
    if ("end" in columns and ended is None) or row.get("state", "").startswith(_UNFINISHED):
        return "not ended"
    seconds = _duration(row, "elapsed", 1)
    if seconds is None and began is not None and ended is not None:
        seconds = ended - began
    if seconds is None or seconds <= 0:
        return "no run time"
    if (at := submitted if eligible is None else eligible) is None:
        return "no submit time"
    request, hosts = _size(row)
    if not request.cpus:
        return "no size"
    task_config = TaskConfig(request, time_limit_seconds=_duration(row, "timelimit", 60) or None)
    user = row.get("user") or row.get("uid") or row.get("account") or UNKNOWN_USER
    waits = () if began is None else (max(began - at, 0),)
    return Arrival(at, user, task_config, (seconds,), waits, row.get("partition", DEFAULT_QUEUE), hosts)


def _moment(row: Row, column: str) -> float | None:
    """Parse a cell's date and time as seconds. Only differences matter, so local time is taken as UTC."""
    if (text := row.get(column)) is None:
        return None
    if text.isdecimal():
        return number_in(text, column, most=1e12)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(
            f"{column} is {quoted(text)}, and not like 2024-05-31T14:00:00. Unset SLURM_TIME_FORMAT for sacct."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _duration(row: Row, column: str, raw_seconds: int) -> float | None:
    """Parse a column such as Elapsed as seconds, or its raw form, whose unit is `raw_seconds`."""
    if f"{column}raw" in row:
        return raw_seconds * number_in(row[f"{column}raw"], f"{column}raw", most=MAX_DURATION_SECONDS)
    if column not in row:
        return None
    match = re.fullmatch(r"(?:(?:([0-9]{1,4})-)?([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{2}(?:\.[0-9]+)?)", row[column])
    if match is None:
        raise BadInput(f"{column} is {quoted(row[column])}, and not like 1-02:30:00. Fix or remove that line.")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _size(row: Row) -> tuple[ResourceRequest, int]:
    """Return what a job had over all its nodes together, and how many nodes those were."""
    pairs = (each.partition("=") for each in row.get("alloctres", row.get("reqtres", "")).split(","))
    tres = {key.strip(): value for key, _, value in pairs}
    cpus = _count(tres.get("cpu") or next((row[each] for each in _CPU_COLUMNS if row.get(each, "0") != "0"), "0"))
    hosts = max(_count(tres.get("node") or row.get("nnodes") or row.get("allocnodes") or "1"), 1)
    by_model = sum(_count(value) for key, value in tres.items() if key.startswith("gres/gpu:"))
    gpus = _count(tres["gres/gpu"]) if "gres/gpu" in tres else by_model
    mem = tres.get("mem") or row.get("reqmem", "0").rstrip("?")
    times = {"c": cpus, "n": hosts}.get(mem[-1:], 1)  # older releases say whether it is for each CPU or node
    mem = mem.rstrip("cn") or "0"
    return ResourceRequest(cpus * WHOLE, times * parse_size(mem + "M" * mem[-1].isdecimal()), gpus * WHOLE), hosts


def _count(text: str) -> int:
    """Parse a count of CPUs, GPUs or nodes. sacct shortens 2048 to 2K."""
    factor = {"K": 1024, "M": 1024**2}.get(text[-1:], 1)
    return round(
        factor * number_in(text[:-1] if factor > 1 else text, "a count of CPUs, GPUs or nodes", most=MAX_AMOUNT)
    )
