"""Read Taskyard's own history, as `taskyard export` writes it."""

import re
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from taskyard.model.command.spec import task_config_of
from taskyard.model.configuration import settings
from taskyard.model.errors import BadInput
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.reporting.history import PastJob, Setup
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.text import printable
from taskyard.simulate.lines import Line, at_line, number_in
from taskyard.simulate.workload import Arrival, Workload

T = TypeVar("T")


def looks_like(head: list[Line]) -> bool:
    """Whether a file that begins with these lines is an export."""
    return re.match(r'\s*\{\s*("|$)', head[0][1]) is not None


def read(name: str, lines: Iterator[Line]) -> Workload:
    """Read an export: a line with the workers and settings, and then one or more lines for each job."""
    number, line = next(lines)
    with at_line(name, number):
        setup = _decoded(line, Setup)
        workload = Workload(name, workers=setup.workers, settings=settings.changed({}, setup.settings or {}))
    if setup.settings is None:
        workload.notes.append("Only an admin's export holds the server's settings, so the defaults stand in.")
    jobs: dict[int, PastJob] = {}
    places: dict[int, int] = {}
    for number, line in lines:
        with at_line(name, number):
            job = _decoded(line, PastJob)
        if job.id in jobs:
            jobs[job.id].tasks += job.tasks
        else:
            jobs[job.id], places[job.id] = job, number
    arrived_at: dict[int, float] = {}  # by id
    for job in jobs.values():
        if not job.tasks:
            workload.skipped["never ran"] += 1
            continue
        with at_line(name, places[job.id]):
            workload.arrivals.append(arrival := _arrival(job, arrived_at))
        arrived_at[job.id] = arrival.at
    return workload


def _decoded(line: str, kind: type[T]) -> T:
    """Decode one line of JSON as this type, or raise BadInput."""
    try:
        return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{printable(str(error)[:200])}. Fix that line, or run `taskyard export` again.") from None


def _arrival(job: PastJob, arrived_at: dict[int, float]) -> Arrival:
    """Convert an exported job into a job of the workload. `arrived_at` has the times of the earlier jobs, by id.

    A job arrives at the time of its `--begin`, and not before the jobs that it depends on. It never arrives after its
    first start, since `update --begin` may have set that time later.
    """
    request = ResourceRequest(preemptible=job.preemptible, nodes=job.nodes or 0, is_unsized=job.total_cpus is not None)
    tasks = (job.tasks * job.nodes)[: job.nodes] if job.nodes else job.tasks  # some of its ranks may have no record
    if job.total_cpus is not None and (job.nodes or job.cpus or job.total_cpus < len(tasks)):
        raise BadInput("total_cpus takes neither cpus nor nodes, and must give each task one. Fix that line.")
    submitted_at = number_in(str(job.submitted_at), "submitted_at", most=1e12)
    parents = [arrived_at[parent] for parent in (*job.after, job.after_each) if parent in arrived_at]
    at = min(max(submitted_at, job.begin_at or 0, *parents), submitted_at + min(wait for wait, _ in tasks))
    return Arrival(
        at=at,
        user=job.user,
        task_config=task_config_of(job, TaskConfig(request, by_admin=job.priority_by_admin)),
        seconds=[seconds for _, seconds in tasks],
        waits=[max(wait - (at - submitted_at), 0) for wait, _ in tasks],
        queue=job.queue or DEFAULT_QUEUE,
        max_running=None if job.nodes else job.max_running,
        total_cpus=job.total_cpus,
        id=job.id,
        after=job.after,
        after_each=job.after_each,
    )
