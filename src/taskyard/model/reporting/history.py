"""The format of `taskyard export`: a `Setup` on the first line, and a `PastJob` on each of the others."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.api import Count, Request
from taskyard.model.command.spec import Ask
from taskyard.model.configuration.settings import Value
from taskyard.model.limits import MAX_AMOUNT, MAX_DURATION_SECONDS, MAX_SPREAD
from taskyard.model.reporting.use import Use
from taskyard.model.states import Rerun

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_DURATION_SECONDS)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_AMOUNT)]


class WorkerKind(
    msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, rename={"capacity": "room"}
):
    """One worker, or `count` identical ones. Sizes are written as on the command line."""

    name: str = ""
    count: Annotated[int, msgspec.Meta(ge=0)] = 1
    cpus: float
    mem: str | None = None  # None: as much as tasks ask for
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    gpu_mem: str | list[str] | None = None  # of all its GPUs, or of each
    tmp: str | None = None  # the size of its temporary disk; None: large enough for any task
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    host: str = ""
    rack: str = ""
    user: str = ""  # it runs only this user's tasks
    capacity: str = ""  # workers that give the same name here share their CPUs and memory
    gpu_ids: list[str] = []  # workers that give the same id here share that GPU


class Setup(msgspec.Struct, kw_only=True):
    """The cluster on which an exported workload ran."""

    taskyard_history: Literal[1]  # the version of the format
    workers: list[WorkerKind]
    settings: dict[str, Value] | None = None  # those that were chosen; only an admin gets them


class PastJob(Ask, kw_only=True):
    """A job that has run, with its request and its tasks' times.

    A job of many tasks is given in several pieces with the same id.
    """

    id: int
    user: str
    submitted_at: float  # Unix seconds
    nodes: Annotated[int, msgspec.Meta(ge=1, le=MAX_SPREAD)] | None = None
    total_cpus: _Positive | None = None
    preemptible: bool = False
    priority_by_admin: bool = False  # an admin set the priority, so it also counts against other users' tasks
    max_running: _Positive | None = None
    after: tuple[int, ...] = ()  # the ids of the jobs that it waited for
    after_each: int | None = None  # the id of the job whose tasks it followed one by one
    after_start: tuple[int, ...] = ()  # the ids of the jobs whose start it waited for
    begin_at: float | None = None  # the time that --begin or --every set for it, in Unix seconds
    retries: Count = 0
    max_fails: _Positive | None = None
    rerun: Rerun = Rerun.IF_DEAD
    usage: Use | None = None  # of one task: the means, and the highest peaks. Failed attempts are left out
    tasks: list[tuple[Seconds, Seconds]]  # the seconds that each task waited, and the seconds that it ran


class HistoryQuery(Request):
    """Which page of the history to export."""

    since: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0  # only jobs that were submitted from then on
    job: Count = 0  # begin at this job id
    position: Count = 0  # and at this task of that job


class HistoryPage(msgspec.Struct):
    """One page of the exported history."""

    jobs: list[PastJob]
    workers: list[str]  # the names of the workers on which they ran
    next: HistoryQuery | None  # the query for the next page; None on the last
