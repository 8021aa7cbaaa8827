"""What `top` shows: one look at the cluster, as four tables."""

import time
from typing import NamedTuple

import msgspec

from taskyard.model.api import GpuView, WorkerView
from taskyard.model.reporting import use_words, worker_words
from taskyard.model.reporting.reports import Levels, LevelsQuery, MachinePage, MachinesQuery
from taskyard.model.reporting.use import RunningPage, RunningQuery, RunningTask, Use
from taskyard.model.reporting.waiting import WaitingJob, WaitingPage, WaitingQuery
from taskyard.model.reporting.waiting_words import from_now, ordinal, short_reason
from taskyard.model.units import format_duration, format_size
from taskyard.web.calling import Api

_MOST_MACHINES = 200
_MOST_RUNNING = 500
_MOST_WAITING = 100


class Look(msgspec.Struct):
    """The cluster at one moment, which is also what `top --json` prints."""

    machines: MachinePage
    running: RunningPage
    waiting: WaitingPage


class Row(NamedTuple):
    """One line of a table."""

    key: str  # stays the same from one look to the next
    cells: list[str]
    target: str | None = None  # the job or task that it is about
    is_flagged: bool = False  # it has an idle GPU


class Table(NamedTuple):
    """One of the tables, before it is fitted to a terminal."""

    title: str
    heads: list[str]
    rows: list[Row]
    total: int  # how many rows there would be without a limit
    shrink: list[str]  # the columns that may be shortened
    spare: list[str]  # the columns to leave out first, in this order, if it is too wide

    @property
    def heading(self) -> str:
        """The title with the number of rows."""
        return f"{self.title} ({f'first {len(self.rows):,} of ' * (self.total > len(self.rows))}{self.total:,})"


async def look(api: Api, user: str | None) -> Look:
    """Ask the server for the machines, and for the running and waiting tasks of one user or of all."""
    return Look(
        await api.get("/machines", MachinePage, MachinesQuery(limit=_MOST_MACHINES)),
        await api.get("/running", RunningPage, RunningQuery(user=user, limit=_MOST_RUNNING)),
        await api.get("/waiting", WaitingPage, WaitingQuery(user=user, limit=_MOST_WAITING)),
    )


async def summary(api: Api, found: Look) -> str:
    """Sum the whole cluster up in one line."""
    levels = await api.get("/levels", Levels, LevelsQuery(hours=1))
    now = levels.now
    parts = [f"{now.running:,.0f} running", f"{now.waiting:,.0f} waiting", f"{now.cpus:g}/{levels.cpus:g} CPUs held"]
    if levels.gpus:
        parts += [f"{now.gpus:g}/{levels.gpus:g} GPUs held", f"{found.machines.free_gpus:,} free"]
    return ", ".join(parts)


def tables(found: Look) -> list[Table]:
    """Return the tables of machines, GPUs, running tasks and waiting jobs."""
    machines, running, waiting = found.machines, found.running, found.waiting
    gpus = [_gpu_row(workers, gpu) for workers in machines.machines for gpu in worker_words.machine_gpus(workers)]
    return [
        Table(
            "Machines",
            ["MACHINE", "STATE", "TASKS", "CPU USE", "CPUS HELD", "MEM USE", "MEM HELD", "NOTE"],
            [_machine_row(workers) for workers in machines.machines],
            machines.total,
            shrink=["MACHINE", "NOTE"],
            spare=["NOTE"],
        ),
        Table(
            "GPUs",
            ["MACHINE", "GPU", "MODEL", "LOAD", "MEMORY", "HELD BY"],
            gpus,
            len(gpus),
            shrink=["MACHINE", "GPU", "MODEL", "HELD BY"],
            spare=["MODEL"],
        ),
        Table(
            "Running, used/asked",
            ["TASK", "NAME", "USER", "QUEUE", "WORKER", "TIME", "CPUS", "MEMORY", "GPUS", "GPU LOAD", "GPU MEM"],
            [_task_row(task) for task in running.tasks],
            len(running.tasks) + running.more,
            shrink=["NAME", "USER", "WORKER", "GPUS"],
            spare=["QUEUE", "GPU MEM", "WORKER", "GPUS"],
        ),
        Table(
            "Waiting, longest first",
            ["JOB", "NAME", "USER", "QUEUE", "TASKS", "WAITED", "PLACE", "STARTS", "NEEDS", "WHY"],
            [_waiting_row(job) for job in waiting.jobs],
            waiting.total,
            shrink=["NAME", "USER", "NEEDS", "WHY"],
            spare=["QUEUE", "NEEDS"],
        ),
    ]


def _name(workers: list[WorkerView]) -> str:
    return workers[0].host if len(workers) > 1 else workers[0].name


def _size(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else format_size(size_bytes) if size_bytes else "0"


def _part_of(used_bytes: int | None, whole_bytes: int | None) -> str:
    return _size(used_bytes) + (f"/{_size(whole_bytes)}" if whole_bytes else "")


def _percent(percent: float | None) -> str:
    return "" if percent is None else f"{percent:.0f}%"


def _cpus(cpus: float | None) -> str:
    return "-" if cpus is None else f"{cpus:.1f}"


def _machine_row(workers: list[WorkerView]) -> Row:
    """Return a machine's row. Its state is that of the worker which is most able to take tasks."""
    first, usage = worker_words.best_first(workers)[0], worker_words.machine_use(workers)
    notes = [f"{each.name}: " * (len(workers) > 1) + note for each in workers for note in worker_words.notes(each)]
    notes += worker_words.booking_notes(workers)
    cpus = _cpus(usage.cpus), f"{first.cpus_used:g}/{first.cpus:g}"
    memory = _size(usage.mem_bytes), _part_of(first.mem_used, first.mem)
    state, tasks = worker_words.shown_state(first), sum(each.running for each in workers)
    return Row(workers[0].name, [_name(workers), state, str(tasks), *cpus, *memory, " ".join(notes)])


def _gpu_row(workers: list[WorkerView], gpu: GpuView) -> Row:
    """Return a GPU's row. The keys act on the job that holds most of the GPU."""
    idle = "" if gpu.idle_seconds is None else f"{use_words.describe_idle(gpu.idle_seconds)}: "
    load, memory = _percent(gpu.percent), _part_of(gpu.mem_used, gpu.mem) if gpu.mem else ""
    cells = [_name(workers), gpu.id, gpu.model, load, memory, idle + worker_words.describe_gpu(gpu)]
    return Row(gpu.uuid, cells, str(gpu.holders[0].job) if gpu.holders else None, bool(idle))


def _task_row(task: RunningTask) -> Row:
    """Return a running task's row. For a Python call, the keys act on the whole job, since calls come and go."""
    usage, asked, name = task.usage or Use(), task.asked, f"{task.job}.{task.index}"
    cells = [name, task.name, task.user, task.queue, task.worker, format_duration(round(task.seconds))]
    cells.append("paused" if task.paused else _cpus(usage.cpus) + (f"/{asked.cpus:g}" if asked.cpus else ""))
    cells += [_part_of(usage.mem_bytes, asked.mem_bytes), ",".join(task.gpus)]
    cells.append("idle" if task.idle_gpus else _percent(usage.gpu_percent))
    cells.append(_part_of(usage.gpu_mem_bytes, asked.gpu_mem_bytes) if task.gpus else "")
    return Row(name, cells, str(task.job) if task.kind == "call" else name, bool(task.idle_gpus))


def _waiting_row(job: WaitingJob) -> Row:
    cells = [str(job.id), job.name, job.user, job.queue, f"{job.waiting:,}", format_duration(round(job.waited))]
    cells.append(ordinal(job.position) if job.position else "")
    cells.append(from_now(job.expected_start, time.time()) if job.expected_start else "")
    return Row(str(job.id), [*cells, job.needs, short_reason(job.reason) if job.reason else ""], str(job.id))
