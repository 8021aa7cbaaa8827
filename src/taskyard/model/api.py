"""The bodies of the HTTP API, which are also what `--json` prints. Times are Unix seconds."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.calls import Results
from taskyard.model.command.recipe import Window
from taskyard.model.command.spec import Ask, JobSpec, check_count, task_config_of
from taskyard.model.configuration.settings import Value
from taskyard.model.errors import BadInput
from taskyard.model.reasons import Reason
from taskyard.model.signals import Whom
from taskyard.model.states import Cause, State, WorkerState

WaitSeconds = Annotated[float, msgspec.Meta(ge=0, le=60, description="How long to wait for news before answering.")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class Problem(msgspec.Struct):
    error: str


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """No fields."""


class Submitted(msgspec.Struct):
    id: int
    notices: list[str] = []


class TermsView(msgspec.Struct, kw_only=True):
    """What each task asks for. Sizes are in bytes, and the time limit in seconds."""

    cpus: float
    mem: int | None
    gpus: float
    gpu_mem: int | None
    resources: dict[str, float]
    time: float | None
    priority: int
    labels: dict[str, str]
    on: list[str]
    avoid: list[str]
    prefer_host: list[str]
    prefer_rack: list[str]
    preemptible: bool


class AttemptView(msgspec.Struct, kw_only=True):
    number: int
    worker: str
    state: State
    cpus: float
    gpus: list[str]
    started_at: float | None
    ended_at: float | None
    cause: Cause | None
    exit_code: int | None
    signal: str | None
    detail: str
    cpu_seconds: float | None
    peak_memory: int | None


class TaskView(msgspec.Struct, kw_only=True):
    index: int
    item: str | None
    state: State
    exit_code: int | None
    attempts: list[AttemptView]
    asks: TermsView | None  # where they differ from the job's


class JobSummary(msgspec.Struct, kw_only=True):
    id: int
    name: str
    user: str
    queue: str
    state: State
    counts: dict[State, int]  # only the states that some task has
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    pruned: bool
    reason: str | None = None  # the code of the first reason that some of it waits


class DependencyView(msgspec.Struct):
    job: int
    index: int | None
    kind: str
    state: State
    pruned: bool


class Pending(msgspec.Struct, kw_only=True):
    """A saved request that a worker has yet to carry out."""

    action: Literal["cancel", "hold", "requeue", "update"]
    job: int
    tasks: int  # how many
    worker: str
    stopping: bool  # the worker is stopping them now; otherwise it has not answered


class JobView(JobSummary, kw_only=True):
    spec: JobSpec | None  # as submitted, less its items and environment; none once pruned
    asks: TermsView | None  # as they are now
    max_running: int | None
    dependencies: list[DependencyView]
    env: dict[str, str] | None
    tasks: list[TaskView]
    more_tasks: int  # how many that match are not listed
    next_position: int | None  # pass as `start` for those
    pending: list[Pending] = []
    internal_error: str | None = None  # set if a bug in Taskyard has failed the job


class ListQuery(Request):
    all: bool = False  # by default: the unfinished jobs and the 20 that finished last
    state: State | None = None
    user: str | None = None
    queue: str | None = None
    after: Count = 0  # only jobs with a higher id
    limit: PageSize = 1000


class ShowQuery(Request):
    state: State | None = None
    failed: bool = False
    env: bool = False
    start: Count = 0
    limit: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 1000


class ProgressQuery(Request):
    wait: WaitSeconds = 0


class Progress(msgspec.Struct, kw_only=True):
    jobs: list[int]
    counts: dict[State, int]
    finished: bool
    remarked: list[tuple[int, int]] = []  # after a wait: job and index of a few that succeeded, but have a `detail`
    failing_workers: dict[str, int] = {}  # after a wait for one job: failed attempts, where none of its own succeeded


class OutputQuery(Request):
    order: Literal["task", "written", "ended"] = "task"
    stream: Literal["both", "stdout", "stderr"] = "both"
    attempt: Literal["latest", "all"] | Count = "latest"
    finished_first: bool = False  # under order=task: do not pass a task that may still write
    whole: bool = False  # under order=task, also do not begin such a task; in any order, fill in `unfinished`
    tail: Count | None = None  # begin this many lines before the end; ignored with a cursor
    tail_bytes: Count = 2**62  # but no more than this many bytes before it
    cursor: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}\.[0-9]{1,18}\.[0-9]{1,18})?$")] = ""
    wait: WaitSeconds = 0


class Piece(msgspec.Struct):
    index: int
    attempt: int
    stream: Literal["stdout", "stderr"]
    data: bytes


class OutputPage(msgspec.Struct, kw_only=True):
    pieces: list[Piece]
    cursor: str
    more: bool  # another page is ready now
    progress: Progress
    unfinished: list[int] = []  # the indexes of these pieces whose tasks have not finished, and so may run again
    reruns: list[tuple[int, int]] = []  # with `wait`, on the very last page: each index that ran again, and its attempt


class InputChunk(Request):
    offset: Count
    data: bytes = b""
    end: bool = False
    window: Window | None = None  # for a job with `pty`
    read: Count | None = None  # wait up to 5 seconds for the task to have read more bytes than this


class InputReceipt(msgspec.Struct):
    offset: int  # how much the server has; send the rest again
    wanted: bool  # false once the task has ended
    read: int = 0  # how many bytes the task is known to have read; exact once it has ended


class Why(msgspec.Struct, kw_only=True):
    id: int
    state: State
    waiting: int  # tasks that wait or are held
    waited: float  # seconds since the submission
    needs: str
    reasons: list[Reason]
    expected_start: float | None  # known for the task that holds the reservation
    expected_because: str
    can_fit: bool  # false if no worker that is known could ever take it


class Cancel(Request):
    waiting: bool = False


class SendSignal(Request):
    signal: str
    to: Whom = "all"


class Requeue(Request):
    hold: bool = False


class Retry(Request):
    mem: str | None = None
    time: str | None = None
    force: bool = False


class Update(Ask, kw_only=True):
    """What to change. Running tasks take only a new time limit or queue."""

    max_running: int | None = None

    def check(self) -> None:
        """Refuse whatever is wrong with it by itself."""
        if self == Update():
            raise BadInput("nothing to change was given. Add an option such as --priority high.")
        task_config_of(self)
        check_count(self.max_running, "--max-running", 1)


class Steered(Progress, kw_only=True):
    changed: int  # how many tasks the request changed, not counting those whose worker has not answered
    changed_jobs: int = 0  # in how many jobs it changed anything, which includes the settings of a whole job
    pending: list[Pending] = []
    problems: list[str] = []  # what the request could not do; the command line then exits with 1
    notices: list[str]


class Prune(Request):
    older_than: str


class Pruned(msgspec.Struct, omit_defaults=True):
    jobs: int
    problems: list[str] = []  # why some of the jobs that were named are kept


class GpuHolder(msgspec.Struct):
    job: int
    user: str
    share: float


class GpuView(msgspec.Struct, kw_only=True):
    id: str
    uuid: str
    model: str
    mem: int | None
    mem_used: int | None
    holders: list[GpuHolder]
    outside_use: bool
    fault: str | None = None  # why it is withdrawn, while it is


class WorkerView(msgspec.Struct, kw_only=True):
    name: str
    user: str
    serves_all: bool  # or else only that user's tasks
    state: WorkerState
    host: str
    rack: str | None
    pool: str | None
    takes: Literal["own", "accounts", "shared"]  # that user's tasks; everyone's, each as its owner; all as one account
    pid: int
    cpus: float
    cpus_used: float
    mem: int
    mem_used: int  # granted to tasks
    memory_percent: float | None  # measured
    gpus: list[GpuView]
    resources: dict[str, float]
    resources_used: dict[str, float]
    labels: dict[str, str]
    running: int
    backlog: int
    replicas: int  # beside those that run
    problem: str | None


class PoolView(msgspec.Struct, kw_only=True):
    name: str
    provider: str | None
    owner: str | None
    shared: bool
    cpus: float  # of each worker, like the next two
    mem: int | None
    gpus: int
    min: int
    max: int | None
    target: int
    starting: int
    busy: int
    idle: int
    stopping: int
    workers: list[str]  # the names of all those
    waiting_for: str | None  # the engine's words on why a worker has not started yet
    last_error: str | None
    last_error_at: float | None
    next_try: float | None  # while it backs off
    missing: list[str]  # the settings without which it starts nothing
    removed: bool  # it is listed until its last worker has gone


class UseView(msgspec.Struct, kw_only=True):
    """What a queue or one of its users holds, preemptible tasks aside, and how many tasks it has."""

    name: str
    cpus: float
    mem: int
    gpus: float
    running: int
    preemptible: int  # running, beside those
    waiting: int


class QueueView(UseView, kw_only=True):
    weight: float
    share: float  # its weight, as a fraction of all
    used: float  # the largest fraction of any one resource of the cluster that it holds
    max_cpus: float | None
    max_gpus: float | None
    max_gpus_per_user: float | None
    labels: dict[str, str]  # that its workers must have
    default_mem: int | None
    default_time: float | None
    max_time: float | None
    users: list[UseView]  # those with unfinished work in it


class ReplicaView(msgspec.Struct, kw_only=True):
    worker: str
    state: Literal["loading", "idle", "busy"]
    gpus: list[str]
    deployed: bool


class ContextView(msgspec.Struct, kw_only=True):
    id: int  # of its job, whose tasks are the replicas
    name: str
    user: str
    mem: int | None
    gpus: float
    max_replicas: int | None
    deployed: int
    replicas: list[ReplicaView]


class Deploy(Request):
    replicas: Annotated[int, msgspec.Meta(ge=0, le=10_000)]
    detach: bool = False


class ResultsQuery(Request):
    after: Count = 0
    wait: WaitSeconds = 0


class ResultsPage(msgspec.Struct):
    results: list[Results]
    finished: bool


class SettingsChange(Request):
    values: dict[str, Value]  # null restores a default


class Backup(Request):
    path: str


class ServerStatus(msgspec.Struct, kw_only=True):
    running: bool
    pid: int | None = None
    leader: bool = False
    version: str | None = None
    socket: str | None = None
    ready: bool = False  # its automatic worker, if it keeps one, has attached
    problem: str | None = None
