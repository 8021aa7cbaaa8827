"""A workload as `taskyard export` writes it: a `Setup` on the first line, and a `PastJob` on each of the others."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.api import Count, Request
from taskyard.model.command.spec import Ask
from taskyard.model.configuration.settings import Value
from taskyard.model.limits import MAX_AMOUNT, MAX_DURATION_SECONDS, MAX_SPREAD

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_DURATION_SECONDS)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_AMOUNT)]


class WorkerKind(
    msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, rename={"capacity": "room"}
):
    """One worker, or several that are alike. Sizes are written as on the command line."""

    name: str = ""
    count: Annotated[int, msgspec.Meta(ge=0)] = 1
    cpus: float
    mem: str | None = None  # none: as much as is asked for
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    gpu_mem: str | list[str] | None = None  # of all its GPUs, or of each
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    host: str = ""
    rack: str = ""
    user: str = ""  # it runs only this user's tasks
    capacity: str = ""  # workers that name the same one share their CPUs and memory
    gpu_ids: list[str] = []  # likewise


class Setup(msgspec.Struct, kw_only=True):
    taskyard_history: Literal[1]
    workers: list[WorkerKind]
    settings: dict[str, Value] | None = None  # those that were chosen; only an admin gets them


class PastJob(Ask, kw_only=True):
    """A job of many tasks is given in several pieces with the same id."""

    id: int
    user: str
    submitted_at: float
    nodes: Annotated[int, msgspec.Meta(ge=1, le=MAX_SPREAD)] | None = None
    total_cpus: _Positive | None = None
    preemptible: bool = False
    priority_by_admin: bool = False
    max_running: _Positive | None = None
    after: tuple[int, ...] = ()
    after_each: int | None = None
    tasks: list[tuple[Seconds, Seconds]]  # how long each waited, and how long it ran


class HistoryQuery(Request):
    since: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0  # only jobs that were submitted from then on
    job: Count = 0
    position: Count = 0


class HistoryPage(msgspec.Struct):
    jobs: list[PastJob]
    workers: list[str]  # on which they ran
    next: HistoryQuery | None
