"""The bodies of the routes that the pages and `usage` are made from. Times are Unix seconds."""

from typing import Annotated

import msgspec

from taskyard.model.api import Count, JobSummary, Request, TaskView, WorkerView
from taskyard.model.states import State

HISTORY_HOURS = 24
FAILURES = frozenset({State.FAILED, State.TIMED_OUT, State.LOST})
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Rows = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class SearchQuery(Request):
    text: Annotated[str, msgspec.Meta(max_length=1000)] = ""  # part of the name, in any letter case; or the id
    state: State | None = None
    user: str | None = None
    queue: str | None = None
    before: Count = 2**62  # only jobs with a lower id
    limit: Rows = 50


class JobPage(msgspec.Struct):
    jobs: list[JobSummary]
    before: int | None  # pass it for the next page


class Positions(Request):
    """Some of a job's tasks, by their rank among its indexes."""

    start: Count = 0
    stop: Count = 2**62


class TasksQuery(Positions):
    state: State | None = None
    failed: bool = False  # only those that failed, timed out or were lost
    limit: Rows = 50


class TaskPage(msgspec.Struct):
    tasks: list[TaskView]
    next_position: int | None  # pass as `start` for the next page


class Cell(msgspec.Struct):
    """Neighbouring tasks."""

    start: int
    stop: int
    first_index: int
    last_index: int
    counts: dict[State, int]
    sampled: bool  # they are so mixed that only the first ones were counted


class MachinesQuery(Request):
    skip: Count = 0
    limit: Rows = 24


class MachinePage(msgspec.Struct):
    machines: list[list[WorkerView]]  # the workers that share each room
    total: int
    free_gpus: int  # of all workers that are ready


class UsageQuery(Request):
    since: str = "7d"


class UsageRow(msgspec.Struct, kw_only=True):
    """Hours are those that tasks held. Each fraction is of the attempts that have ended and had such a request."""

    user: str
    queue: str
    attempts: int
    cpu_hours: float
    gpu_hours: float
    cpu_used: float | None  # CPU time, over the CPUs held
    mem_used: float | None  # peak memory, over --mem
    time_used: float | None  # time run, over --time


class Usage(msgspec.Struct):
    since: float  # the start of the hour in which the period begins
    rows: list[UsageRow]


class Level(msgspec.Struct, frozen=True):
    """What tasks hold, and how many there are, at one time."""

    cpus: float = 0
    mem: float = 0
    gpus: float = 0
    running: float = 0
    waiting: float = 0


class LevelsQuery(Request):
    hours: Annotated[int, msgspec.Meta(ge=1, le=HISTORY_HOURS)] = 6


class Levels(msgspec.Struct, kw_only=True):
    now: Level
    cpus: float  # these three are all that the workers offer
    mem: int
    gpus: float
    start: float
    step_seconds: int
    levels: list[Level]  # the mean of each step
