"""The bodies of the routes behind the web pages and `usage`. Times are Unix seconds, and memory is in bytes."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.api import Count, JobSummary, Request, TaskView, WorkerView
from taskyard.model.reporting.use import Use
from taskyard.model.states import State

HISTORY_HOURS = 24
FAILURES = frozenset({State.FAILED, State.TIMED_OUT, State.LOST})
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Rows = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class SearchQuery(Request):
    """The filters for a search of jobs, newest first."""

    text: Annotated[str, msgspec.Meta(max_length=1000)] = ""  # part of the name, in any case; or an id, as 12 or 12.3
    state: State | None = None
    user: str | None = None
    queue: str | None = None
    before: Count = 2**62  # only jobs with a lower id
    limit: Rows = 50


class JobPage(msgspec.Struct):
    """One page of the jobs that a search found."""

    jobs: list[JobSummary]
    before: int | None  # pass it for the next page
    task: TaskView | None = None  # the task of the first job that the text names, if it names one


class Positions(Request):
    """A range of a job's tasks by position, from `start` up to but not including `stop`."""

    start: Count = 0
    stop: Count = 2**62


class TasksQuery(Positions):
    """The filters for a page of one job's tasks."""

    state: State | None = None
    failed: bool = False  # only those that failed, timed out or were lost
    limit: Rows = 50


class TaskPage(msgspec.Struct):
    """One page of a job's tasks."""

    tasks: list[TaskView]
    next_position: int | None  # pass as `start` for the next page


class Cell(msgspec.Struct):
    """One square of a job's task map: a range of consecutive tasks, counted by state."""

    start: int  # the first position
    stop: int  # the position after the last
    first_index: int
    last_index: int
    counts: dict[State, int]
    sampled: bool  # the states are so mixed that only the first tasks were counted


class MachinesQuery(Request):
    """Which page of machines to list."""

    skip: Count = 0
    limit: Rows = 24
    only: Literal["free-gpus", "trouble"] | None = None  # those with a free GPU, or those that `troubled` counts


class MachinePage(msgspec.Struct):
    """One page of machines. A machine is a list of the workers that share the same capacity."""

    machines: list[list[WorkerView]]
    total: int  # the number of machines on all pages
    free_gpus: int  # of all workers that would take the caller's tasks
    troubled: int = 0  # how many of all machines have a worker that is out of service, or has a problem


class UsageQuery(Request):
    """The period of a usage report."""

    since: str = "7d"  # how far back it reaches


class UsageRow(msgspec.Struct, kw_only=True):
    """One user's usage of one queue.

    Hours count what was allocated. Each fraction is over the attempts that made such a request. `time_used` leaves out
    those that still run.
    """

    user: str
    queue: str
    attempts: int
    cpu_hours: float
    gpu_hours: float
    cpu_used: float | None  # CPU time, as a fraction of what was allocated
    mem_used: float | None  # peak memory, as a fraction of --mem
    time_used: float | None  # run time, as a fraction of --time
    gpu_used: float | None = None  # the mean load of the GPUs that were allocated, as a fraction
    usage: Use | None = None  # what the running tasks use together now
    idle_gpus: int = 0  # how many of the GPUs that they hold are flagged as idle


class Usage(msgspec.Struct):
    """A usage report."""

    since: float  # the start of the hour in which the period begins
    rows: list[UsageRow]


class Level(msgspec.Struct, frozen=True):
    """The cluster's load at one time: the resources allocated to tasks, and how many tasks run and wait."""

    cpus: float = 0
    mem: float = 0
    gpus: float = 0
    running: float = 0
    waiting: float = 0


class LevelsQuery(Request):
    """How many hours of the cluster's load to report."""

    hours: Annotated[int, msgspec.Meta(ge=1, le=HISTORY_HOURS)] = 6


class Levels(msgspec.Struct, kw_only=True):
    """The cluster's load over time, for charts."""

    now: Level
    cpus: float  # the total that the workers offer, as are `mem` and `gpus`
    mem: int
    gpus: float
    start: float  # when the first step begins
    step_seconds: int
    levels: list[Level]  # the peaks of each step; the last step is still going on
