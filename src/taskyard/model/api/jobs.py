"""The bodies that describe jobs, their tasks and their progress."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.addressing.serials import Serials
from taskyard.model.api.base import Count, PageSize, Request, WaitSeconds
from taskyard.model.code.record import CodeView
from taskyard.model.command.spec import JobSpec
from taskyard.model.notifications.messages import DeliveryView
from taskyard.model.reporting.use import Asked, Use
from taskyard.model.states import Cause, State


class TermsView(msgspec.Struct, kw_only=True):
    """The resources, constraints and priority that a task asks for. Sizes are in bytes, and times in seconds."""

    cpus: float
    mem: int | None
    gpus: float
    gpu_mem: int | None
    resources: dict[str, float]  # the amount of each named resource
    time: float | None  # the time limit
    priority: int
    labels: dict[str, str]  # that its worker must have
    on: list[str]  # it runs only on these workers; empty allows any
    avoid: list[str]  # it never runs on these workers
    prefer_host: list[str]
    prefer_rack: list[str]
    preemptible: bool
    tmp: int | None = None  # the least size of its worker's temporary disk


class AttemptView(msgspec.Struct, kw_only=True):
    """One try of a task on one worker."""

    number: int  # counted from 1
    worker: str
    state: State
    cpus: float
    gpus: list[str]  # the ids of its devices
    started_at: float | None
    ended_at: float | None
    cause: Cause | None  # why it ended; None while it runs
    exit_code: int | None
    signal: str | None  # the name of the signal that killed it
    detail: str  # more about its end, in words
    cpu_seconds: float | None
    peak_memory: int | None  # bytes
    usage: Use | None = None  # None until it has been measured
    idle_gpus: list[str] = []  # the ids of those of its devices that are flagged as idle


class TaskView(msgspec.Struct, kw_only=True):
    """One task with all of its attempts."""

    index: int
    item: str | None  # the line, table row or array index that it works on
    state: State
    exit_code: int | None  # of its last attempt, once the task has finished
    attempts: list[AttemptView]
    asks: TermsView | None  # set only if the task's request differs from its job's
    parameters: dict[str, str] | None = None  # its value in each column of --table or --grid
    detail: str = ""  # why a call ended without running, if a call whose future it takes did not succeed


class JobSummary(msgspec.Struct, kw_only=True):
    """A job as it appears in a list."""

    id: int
    name: str
    user: str
    queue: str
    state: State
    counts: dict[State, int]  # the number of tasks in each state that some task has
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    pruned: bool  # its tasks and output have been deleted, and only this summary is left
    reason: str | None = None  # the code of the first reason for which some of its tasks wait
    idle_gpus: int = 0  # how many of the GPUs that it holds are flagged as idle
    # These are as in `Forecast`, and are filled in only for a request that asks for forecasts.
    position: int | None = None
    expected_start: float | None = None
    start_range: tuple[float, float] | None = None
    expected_end: float | None = None


class ListedJob(JobSummary, kw_only=True):
    """A job in the list of jobs."""

    gpus_per_task: float = 0
    time_limit: float | None = None  # of each task
    hosts: list[str] = []  # on which its tasks are now


class DependencyView(msgspec.Struct):
    """A job that another job waits for."""

    job: int
    index: int | None  # of the one task that is waited for; None for the whole job
    kind: str  # after, after-any, after-fail, after-start or after-each
    state: State  # of the job that is waited for
    pruned: bool


class Pending(msgspec.Struct, kw_only=True):
    """A saved request that a worker has yet to carry out."""

    action: Literal["cancel", "hold", "requeue", "update"]
    job: int
    tasks: int  # how many
    worker: str
    stopping: bool  # the worker is stopping them now; otherwise it has not answered


class JobView(JobSummary, kw_only=True):
    """A job in detail, with one page of its tasks."""

    spec: JobSpec | None  # as submitted, without its items and environment; None once pruned, and for other users
    asks: TermsView | None  # what its tasks ask for now, after any update
    max_running: int | None
    dependencies: list[DependencyView]
    env: dict[str, str] | None  # its environment, only if the query asked for it
    tasks: list[TaskView]
    more_tasks: int  # how many tasks match the query and are not listed
    next_position: int | None  # pass it as `start` to get the next page
    pending: list[Pending] = []  # requests that workers have yet to carry out
    task_command: str | None = None  # if one task was asked for: its command, with the placeholders filled in
    internal_error: str | None = None  # set if a bug in Taskyard has failed the job
    begin_at: float | None = None  # the time that --begin or --every set for it
    serials: Serials | None = None  # set if it uses {serial}
    notifications: list[DeliveryView] = []  # its latest 100; empty for other users
    usage: Use | None = None  # what its running tasks use together now
    allocated: Asked | None = None  # what those tasks were allocated
    usage_notes: list[str] = []  # on its idle GPUs or, once it has ended, on requests that were far too large
    code: CodeView | None = None  # set if it came from a git work tree; None once pruned, and for other users


class ListQuery(Request):
    """The filters for a list of jobs."""

    all: bool = False  # false lists only the unfinished jobs and the 20 that finished last
    state: State | None = None
    user: str | None = None
    queue: str | None = None
    forecast: bool = False  # also give each job's forecast, if one is ready within a moment
    select: str | None = None  # selectors, as in a path. Filters match everyone's jobs, unless one names a user
    after: Count = 0  # only jobs with a higher id
    limit: PageSize = 1000


class ShowQuery(Request):
    """Which of a job's tasks to show, and whether to show its environment."""

    state: State | None = None
    failed: bool = False  # only tasks that finished without succeeding
    env: bool = False
    start: Count = 0  # the position of the first task to consider
    limit: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 1000


class ProgressQuery(Request):
    """How long to wait for jobs to finish before reporting their progress."""

    wait: WaitSeconds = 0


class Progress(msgspec.Struct, kw_only=True):
    """How far the selected jobs or tasks have got."""

    jobs: list[int]  # their ids
    counts: dict[State, int]  # the number of tasks in each state
    finished: bool
    # After a wait: the job and index of a few tasks that succeeded but whose attempt has a `detail`.
    remarked: list[tuple[int, int]] = []
    # After a wait for one job: the number of its failed attempts on each worker where none succeeded.
    failing_workers: dict[str, int] = {}
    mixed_code: list[int] = []  # after a wait: a few jobs whose attempts started on different versions of the source
    with_files: list[int] = []  # after a wait: the jobs whose tasks have sent files back

    def summary(self) -> str:
        """Return the counts in the form in which a query gives them as `seen`."""
        return ",".join(f"{state}={count}" for state, count in self.counts.items())
