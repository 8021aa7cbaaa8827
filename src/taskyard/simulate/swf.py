"""Read the Standard Workload Format of the Parallel Workloads Archive."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_AMOUNT, MAX_DURATION_SECONDS
from taskyard.model.reporting.history import WorkerKind
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.text import plural
from taskyard.model.units import WHOLE
from taskyard.simulate.lines import Line, at_line, number_in
from taskyard.simulate.workload import UNKNOWN_USER, Arrival, Workload

_FIELDS = 18
_USED = {  # by place in the row, each with the most that it may be
    0: ("the job's number", 1e15),
    1: ("the time of submission", 1e12),
    2: ("the wait", 1e12),
    3: ("the run time", MAX_DURATION_SECONDS),
    4: ("the number of allocated processors", MAX_AMOUNT),
    7: ("the number of requested processors", MAX_AMOUNT),
    8: ("the requested time", 1e15),
    10: ("the status", 1e15),
    11: ("the user", 1e15),
}
_PARTS = (2, 3, 4)  # the statuses of rows for one stretch of a job that was swapped out


def looks_like(head: list[Line]) -> bool:
    """Whether a file that begins with these lines is in this format."""
    return any(re.match(r"\s*(;\s*\w+:|-?[0-9.]+\s+-?[0-9.]+\s+\S+\s)", line) for _, line in head)


def read(name: str, lines: Iterable[Line]) -> Workload:
    """Read a log as jobs for one worker that has all the machine's processors."""
    workload, header = Workload(name), dict[str, str]()
    whole: set[float] = set()  # the jobs that have a row as a whole
    parts: dict[int, float] = {}  # the jobs of the rows for one stretch, by their index among the arrivals
    unestimated = 0  # how many jobs have no time limit
    for number, line in lines:
        data, _, comment = line.partition(";")
        if not (fields := data.split()):
            key, _, value = comment.partition(":")
            header.setdefault(key.strip().lower(), value.strip())
            continue
        with at_line(name, number):
            if len(fields) < _FIELDS:
                raise BadInput(f"it has {plural(len(fields), 'field')}, not {_FIELDS}. Fix or remove that line.")
            job, at, wait, seconds, allocated, requested, limit, status, user = (
                number_in(fields[place], what, -1e15, most) for place, (what, most) in _USED.items()
            )
        width = math.ceil(requested if requested > 0 else allocated)
        if seconds <= 0 or width <= 0 or at < 0:
            workload.skipped["no run time" if seconds <= 0 else "no size" if width <= 0 else "no submit time"] += 1
            continue
        if status in _PARTS:
            parts[len(workload.arrivals)] = job
        else:
            whole.add(job)
        unestimated += limit <= 0
        task_config = _task_config(width, limit if limit > 0 else seconds)
        owner = f"user{user:.0f}" if user >= 0 else UNKNOWN_USER
        workload.arrivals.append(
            Arrival(at, owner, task_config, (seconds,), (wait,) if wait >= 0 else (), hosts=1, id=int(job))
        )
    if repeats := {at for at, job in parts.items() if job in whole}:
        workload.arrivals = [each for at, each in enumerate(workload.arrivals) if at not in repeats]
        workload.skipped["part of a job that also has a row as a whole"] += len(repeats)
    if unestimated:
        workload.notes.append(f"The run time stands in as the time limit of {plural(unestimated, 'job')} with none.")
    workload.workers = [WorkerKind(name="pool", cpus=_processors(workload, header))]
    workload.credit = "; ".join(filter(None, map(header.get, ("computer", "installation", "acknowledge"))))
    return workload


@lru_cache(maxsize=4096)
def _task_config(width: int, limit_seconds: float) -> TaskConfig:
    """Return the config of a job with this many processors. It is cached, so that equal jobs share one object."""
    return TaskConfig(_request(width), time_limit_seconds=limit_seconds)


@lru_cache(maxsize=4096)
def _request(width: int) -> ResourceRequest:
    """Return the request for this many processors, which is cached likewise."""
    return ResourceRequest(cpus=width * WHOLE)


def _processors(workload: Workload, header: dict[str, str]) -> int:
    """Return the size of the log's machine, from its header or else from its widest job."""

    def stated(key: str) -> int:
        match = re.match(r"[0-9]{1,9}\b", header.get(key, ""))  # the sizes of partitions may follow
        return int(match[0]) if match else 0

    if stated("maxprocs"):
        return stated("maxprocs")
    widest = max((each.task_config.request.cpus // WHOLE for each in workload.arrivals), default=1)
    source = "MaxNodes" if stated("maxnodes") >= widest else "the widest job"
    workload.notes.append(f"The log states no MaxProcs, so {source} gives its machine's size.")
    return max(stated("maxnodes"), widest)
