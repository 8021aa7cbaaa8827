"""The bodies of the HTTP API, which are also what `--json` prints.

Points in time are Unix seconds, durations are seconds, and memory is in bytes. CPUs and GPUs are plain numbers here,
and not the thousandths that the core uses.
"""

from typing import Annotated, Literal

import msgspec

from taskyard.model.addressing.serials import Serials
from taskyard.model.calls import Results
from taskyard.model.code.record import CodeView, JobCode
from taskyard.model.command.recipe import Window
from taskyard.model.command.spec import Ask, JobSpec, check_count, task_config_of
from taskyard.model.configuration.settings import Value
from taskyard.model.errors import BadInput
from taskyard.model.notifications.messages import DeliveryView
from taskyard.model.reasons import Reason
from taskyard.model.records import Drain
from taskyard.model.reporting.use import Asked, Use
from taskyard.model.resources import CpuControl, MemoryControl
from taskyard.model.signals import Whom
from taskyard.model.states import Cause, State, WorkerState

IDLE_SECONDS = 120.0  # the longest that the server holds a request of a client for which nothing happens
WaitSeconds = Annotated[float, msgspec.Meta(ge=0, le=60, description="How long to wait for news before answering.")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Blocked = Literal["excluded", "low-disk", "low-memory", "quarantined", "private", "booked"]
ReducedOption = Literal["time", "cpus", "gpus", "mem"]
Releasable = Literal["held", "paused"]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class Problem(msgspec.Struct):
    """The body of every error response."""

    error: str


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of all request bodies and query strings, which reject unknown fields. It has no fields itself."""


class Submitted(msgspec.Struct):
    """The response to a submission."""

    id: int  # of the job
    notices: list[str] = []  # warnings to show to the submitter


class Submission(msgspec.Struct):
    """What it takes to submit a job again."""

    id: int  # of the job
    spec: JobSpec
    had_notifications: bool  # whose targets are secret, and so are not in `spec`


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


class OutputQuery(Request):
    """Which of a job's output to read, in what order, and from where."""

    order: Literal["task", "written", "ended"] = "task"  # by task, by when it was written, or by when attempts ended
    stream: Literal["both", "stdout", "stderr"] = "both"
    attempt: Literal["latest", "all"] | Count = "latest"
    finished_first: bool = False  # under order=task: do not move past a task that may still write
    # Under order=task, also do not begin a task that may still write. In any order, fill in `unfinished`.
    whole: bool = False
    tail: Count | None = None  # begin this many lines before the end; ignored with a cursor
    tail_bytes: Count = 2**62  # but no more than this many bytes before it
    each_task: bool = False  # under order=task: apply `tail` to each task, and not to all of them together
    failed: bool = False  # under order=task: only tasks that finished without succeeding, which `failures` then lists
    items: bool = False  # give each piece the first 1000 characters of its task's item
    # From the previous page; empty for the first.
    cursor: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}\.[0-9]{1,18}\.[0-9]{1,18})?$")] = ""
    wait: WaitSeconds = 0
    # The `summary` of the last page's progress. While that holds and there is no output, wait up to `IDLE_SECONDS`.
    seen: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    pages: Annotated[int, msgspec.Meta(ge=1, le=32)] = 32  # the most in one answer of the binary form


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """Some bytes that one attempt wrote to one stream."""

    index: int  # of the task
    attempt: int  # the attempt's number
    stream: Literal["stdout", "stderr"]
    data: bytes
    item: str | None = None  # of the task, if the query asked for it


class TaskOutcome(msgspec.Struct, gc=False):
    """How a task has ended."""

    index: int
    item: str | None
    state: State
    outcome: str  # how its last attempt ended, as in "exit status 1"; empty if the state says it all


class OutputPage(msgspec.Struct, kw_only=True):
    """One page of a job's output."""

    pieces: list[Piece]
    cursor: str  # pass it to get the next page
    more: bool  # another page is ready now
    progress: Progress
    skipped: bool = False  # the query's `tail` or `tail_bytes` left out earlier output
    unfinished: list[int] = []  # the indexes of these pieces whose tasks have not finished, and so may run again
    # With `wait`, on the very last page: the index and latest attempt of each task that ran more than once.
    reruns: list[tuple[int, int]] = []
    failures: list[TaskOutcome] = []  # with `failed`: the tasks that this page reaches first, also those without output


class InputChunk(Request):
    """A piece of standard input for a task."""

    offset: Count  # how many bytes come before `data`
    data: bytes = b""
    end: bool = False  # the input ends after `data`
    window: Window | None = None  # the terminal's size, for a job with `pty`
    sender: Annotated[str, msgspec.Meta(max_length=64)] = ""  # names the terminal, for a `detachable` job
    takes_over: bool = False  # this sender replaces any other
    read: Count | None = None  # wait for the task to have read more bytes than this
    wait: Annotated[float, msgspec.Meta(ge=0, le=IDLE_SECONDS)] = 5.0  # the most seconds to wait for that, or for space


class InputReceipt(msgspec.Struct):
    """The response to a piece of input."""

    offset: int  # how many bytes the server has; send the rest again
    wanted: bool  # false once the task has ended
    read: int = 0  # how many bytes the task is known to have read; exact once it has ended
    listening: bool = False  # the task's terminal waits for input at `offset`, which is where a new sender begins
    replaced: bool = False  # another sender has taken over
    shortcut: str = ""  # names a socket through which `taskyard run` can feed a task on its own machine


class Ahead(msgspec.Struct):
    """The waiting jobs of one user that are expected to start before a given job."""

    user: str
    count: int
    jobs: list[int]  # the ids of the first few


class Sooner(msgspec.Struct):
    """A smaller request, or a shorter time limit, with which a job is expected to start much sooner."""

    option: ReducedOption
    value: str  # as that option takes it
    expected_start: float


class Forecast(msgspec.Struct, kw_only=True):
    """When a job's next task is expected to start, and when its last one is expected to end."""

    position: int | None = None  # its place, from 1, in the order in which the waiting jobs are expected to start
    expected_start: float | None = None  # None if there is no basis for it
    start_range: tuple[float, float] | None = None  # meant to hold the real start for 80% of the jobs that wait
    expected_end: float | None = None
    expected_because: str = ""  # what the expected start rests on, or why there is none, in words
    ahead: list[Ahead] = []  # for the ten users who have the most jobs ahead of it
    sooner: list[Sooner] = []  # given only to the job's owner and to admins

    def copy_to(self, other: "Forecast") -> None:
        """Give an explanation or an estimate this forecast."""
        for name in Forecast.__struct_fields__:
            setattr(other, name, getattr(self, name))


class Estimate(Forecast, kw_only=True):
    """The forecast for a job that has not been submitted."""

    needs: str  # what a task asks for, in words
    notices: list[str] = []  # warnings, such as that no worker could ever take it


class WhyQuery(Request):
    """Whether the explanation is to have a forecast, which takes the server more work than the reasons do."""

    forecast: bool = True


class Why(Forecast, kw_only=True):
    """The explanation of why a job waits, with its forecast."""

    id: int
    state: State
    waiting: int  # the number of tasks that wait or are held
    waited: float  # seconds since the submission
    needs: str  # what a task asks for, in words
    reasons: list[Reason]
    can_fit: bool  # false if no known worker could ever take it


class Cancel(Request):
    """A request to cancel tasks."""

    waiting: bool = False  # only those that have not started


class Release(Request):
    """A request to release tasks."""

    only: Releasable | None = None  # by default, both kinds are released


class SendSignal(Request):
    """A request to send a signal to running tasks."""

    signal: str
    to: Whom = "all"  # which of each task's processes get it


class Requeue(Request):
    """A request to put tasks back in the queue, stopping those that run."""

    hold: bool = False  # leave them held


class Update(Ask, kw_only=True):
    """A request to change what tasks ask for. Running tasks take only a new time limit or queue."""

    max_running: int | None = None
    begin: str | None = None  # no more tasks start before this time: now, 2h, or a time that is in UTC by default

    def check(self) -> None:
        """Raise BadInput if the request is invalid whichever job it is applied to."""
        if self == Update():
            raise BadInput("nothing to change was given. Add an option such as --priority high.")
        task_config_of(self)
        check_count(self.max_running, "--max-running", 1)


class Retry(Update, kw_only=True):
    """A request to run finished tasks again, optionally with the changes that an update can make."""

    force: bool = False  # even if a silent worker may still be running them
    code: list[JobCode] = msgspec.field(default_factory=list)  # new code for some of the jobs; the others keep theirs

    def check(self) -> None:
        """Raise BadInput if one of the changes is invalid whichever job it is applied to."""
        task_config_of(self)
        check_count(self.max_running, "--max-running", 1)


class ControlReply(Progress, kw_only=True):
    """The result of a request that manages jobs, such as cancel, hold, release, requeue, retry or update."""

    changed: int  # how many tasks the request changed, not counting those whose worker has not answered
    changed_jobs: int = 0  # in how many jobs it changed anything, which includes the settings of a whole job
    pending: list[Pending] = []  # what workers have yet to carry out
    problems: list[str] = []  # what the request could not do; the command line then exits with 1
    notices: list[str]  # warnings to show to the caller


class Prune(Request):
    """A request to delete the tasks and output of finished jobs."""

    older_than: str  # a duration such as 7d, counted from each job's end
    dry_run: bool = False  # only say what would be deleted


class PruneJobs(Request):
    """A request to delete the tasks and output of the selected jobs."""

    older_than: str | None = None  # only of those that ended longer ago than this
    dry_run: bool = False  # only say what would be deleted


class Pruned(msgspec.Struct, omit_defaults=True):
    """The result of pruning."""

    jobs: int  # how many were pruned
    problems: list[str] = []  # why some of the jobs that were named are kept
    freed_bytes: int = 0  # the size of their output, commands, values, code and files, without what other jobs share
    would_prune: list[JobSummary] = []  # in a dry run: the first 1000 of the jobs


class GpuHolder(msgspec.Struct):
    """A job that has been allocated all or part of a GPU."""

    job: int
    user: str
    share: float  # the fraction of the device


class GpuView(msgspec.Struct, kw_only=True):
    """One GPU of a worker."""

    id: str  # as it appears in CUDA_VISIBLE_DEVICES
    uuid: str
    model: str
    mem: int | None
    mem_used: int | None  # as measured on the device
    holders: list[GpuHolder]  # the largest first
    outside_use: bool  # a program that Taskyard did not start is using it
    fault: str | None = None  # why it is withdrawn, while it is
    unavailable: str | None = None  # set if its worker takes none of the caller's tasks: why, in a few words
    percent: float | None = None  # how busy it is
    idle_seconds: float | None = None  # set if it is flagged as held but idle


class BookingView(msgspec.Struct, kw_only=True):
    """A period in which a machine, or some of its GPUs, are kept for one user or for maintenance."""

    id: int
    machine: str  # its host name
    gpus: list[str]  # their ids; empty if the whole machine is booked
    starts_at: float
    ends_at: float
    starts_in: float  # seconds from now; 0 once it has begun
    ends_in: float
    user: str | None  # whose tasks may run there; null for maintenance
    reason: str
    by: str  # the admin who made it


class WorkerView(msgspec.Struct, kw_only=True):
    """A worker with its capacity and its current allocations."""

    name: str
    user: str  # its owner
    serves_all: bool  # it runs everyone's tasks, and not only its owner's
    state: WorkerState
    host: str
    rack: str | None
    pool: str | None
    # Own: only its owner's tasks. accounts: everyone's, each under its user's account. shared: everyone's, under one
    # account.
    takes: Literal["own", "accounts", "shared"]
    pid: int
    cpus: float
    cpus_used: float  # allocated to tasks
    mem: int
    mem_used: int  # allocated to tasks
    tmp: int | None = None  # the size of its temporary disk
    version: str | None = None  # of Taskyard
    memory_percent: float | None  # of the machine's memory in use, as measured
    gpus: list[GpuView]
    resources: dict[str, float]
    resources_used: dict[str, float]
    labels: dict[str, str]
    running: int  # the number of running tasks, not counting replicas
    backlog: int  # the number of tasks that are queued on it
    replicas: int  # the number of context replicas that it holds
    problem: str | None  # what is wrong with it, in words
    blocked: Blocked | None = None  # why it takes none of the caller's tasks, although its state is ready
    directory: str | None = None  # where its tasks start by default, if it does not have their submitters' files
    leaving: bool = False  # it exits once its tasks have ended, and cannot be resumed
    usage: Use | None = None  # what its tasks use together now
    cpu_control: CpuControl | None = None  # how it keeps tasks to their CPUs
    memory_control: MemoryControl | None = None  # and to their --mem
    drain: Drain | None = None  # set while someone has drained it or its machine
    bookings: list[BookingView] = []  # those of its machine or its GPUs that have not ended, the earliest first
    manager: str | None = None  # the user who may resume or forget it, as admins may; null if only admins may
    may_manage: bool = True  # the caller is that user or an admin


class PoolView(msgspec.Struct, kw_only=True):
    """A pool with its settings and the number of its workers at each stage."""

    name: str
    provider: str | None
    owner: str | None
    shared: bool  # its workers run everyone's tasks
    cpus: float  # of each worker, as are `mem` and `gpus`
    mem: int | None
    gpus: int
    min: int
    max: int | None
    target: int  # how many workers it should have now
    starting: int
    busy: int
    idle: int
    stopping: int
    workers: list[str]  # the names of its starting, busy, idle and stopping workers
    waiting_for: str | None  # the engine's words on why a worker has not started yet
    last_error: str | None
    last_error_at: float | None
    next_try: float | None  # when it will next try to start a worker, while it backs off
    missing: list[str]  # the settings without which it starts nothing
    removed: bool  # it was deleted from the settings, and is listed until its last worker has gone


class UseView(msgspec.Struct, kw_only=True):
    """The resources allocated to a queue or to one of its users, and the number of its tasks.

    The resources leave out those of preemptible tasks.
    """

    name: str
    cpus: float
    mem: int
    gpus: float
    running: int  # tasks that are not preemptible
    preemptible: int  # running tasks that are
    waiting: int


class QueueView(UseView, kw_only=True):
    """A queue with its settings and its current use."""

    weight: float
    share: float  # its weight, as a fraction of the sum of all weights
    used: float  # its dominant share: the largest fraction that it holds of any one resource
    max_cpus: float | None
    max_gpus: float | None
    max_gpus_per_user: float | None
    labels: dict[str, str]  # that its workers must have
    default_mem: int | None
    default_time: float | None
    max_time: float | None
    users: list[UseView]  # those with unfinished work in it


class ReplicaView(msgspec.Struct, kw_only=True):
    """One loaded copy of a context."""

    worker: str
    state: Literal["loading", "idle", "busy"]
    gpus: list[str]
    deployed: bool  # it is kept loaded even while no call needs it


class ContextView(msgspec.Struct, kw_only=True):
    """A context, which is costly state that Python calls share, with its replicas."""

    id: int  # of its job, whose tasks are the replicas
    name: str
    user: str
    mem: int | None
    gpus: float
    max_replicas: int | None
    deployed: int  # how many replicas are kept loaded
    replicas: list[ReplicaView]


class Deploy(Request):
    """A request to keep a number of a context's replicas loaded."""

    replicas: Annotated[int, msgspec.Meta(ge=0, le=10_000)]
    detach: bool = False  # keep them after the client has gone


class ResultsQuery(Request):
    """Which results of a job of Python calls to fetch."""

    after: Count = 0  # only results with a higher id
    wait: WaitSeconds = 0


class ResultsPage(msgspec.Struct):
    """One page of the results of a job of Python calls."""

    results: list[Results]
    finished: bool


class SettingsChange(Request):
    """A request to change settings."""

    values: dict[str, Value]  # null restores a default


class Backup(Request):
    """A request to copy the database to a new SQLite file, or everything to a new folder."""

    path: str  # on the server's machine
    everything: bool = False


class BackupMade(msgspec.Struct, kw_only=True):
    """What a backup of everything holds."""

    jobs: int
    size: int  # in bytes
    missing_files: int  # how many files the store itself had lost, wholly or in part


class DiskUse(msgspec.Struct, kw_only=True):
    """The bytes that the server's store takes, and those that are free on the disk of its files."""

    database: int
    output: int  # with piped input that has not been read yet
    values: int  # the large arguments and results of Python calls
    code: int  # snapshots, and the files that came back from other machines
    free: int

    @property
    def total(self) -> int:
        return self.database + self.output + self.values + self.code


class ServerStatus(msgspec.Struct, kw_only=True):
    """Whether the server runs, and if so where and in what condition."""

    running: bool
    pid: int | None = None
    leader: bool = False  # false for a standby
    version: str | None = None
    socket: str | None = None
    ready: bool = False  # its automatic worker, if it keeps one, has attached
    problem: str | None = None
    disk: DiskUse | None = None  # `server status` fills it in for an admin
