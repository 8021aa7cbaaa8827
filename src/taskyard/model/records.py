"""The records that the core hands to the store after each step, and gets back at start-up.

Many are stored as JSON, so their encoded field names must not change.
"""

import msgspec

from taskyard.model.addressing.spans import Span
from taskyard.model.call_graph import GraphChanges, GraphRecord
from taskyard.model.code.record import Source
from taskyard.model.configuration.members import Member
from taskyard.model.configuration.settings import Value
from taskyard.model.job_config import EarlierQueues, JobConfig
from taskyard.model.messages.wire import Ended, Key
from taskyard.model.resources import Gpu, Offer, ResourceRequest
from taskyard.model.states import State, WorkerState
from taskyard.model.task_status import DependencyState, TaskStatus

PastRun = tuple[float, float | None]  # how long the tasks of a finished job took, and their time limit, in seconds


class Dependency(msgspec.Struct):
    """One dependency of a job."""

    job: int  # the id of the job that waits
    parent: int  # the id of the job that it waits for
    kind: str  # after, after-any, after-fail, after-start or after-each
    position: int = -1  # of one task of the parent; -1 for all
    dependency_state: DependencyState = DependencyState.PENDING  # under after-each, each task has its own `gate`


class JobRecord(msgspec.Struct):
    """A whole job as it is stored."""

    config: JobConfig
    runs: list[tuple[int, TaskStatus]]  # each run of equal statuses, by its first position
    depends_on: list[Dependency] = []


class JobChange(msgspec.Struct):
    """What one step has changed in a job."""

    id: int
    counts: dict[State, int]  # of all its tasks
    open: bool  # still in the core's memory
    config: JobConfig | None  # if it changed
    runs: list[tuple[int, TaskStatus | None]]  # the changed ones, by first position; None if no run begins there now
    finished: bool = False  # all its tasks have ended, and no more can come
    notifies: bool = False  # as in its config
    discard_values: bool = False  # the stored arguments and results of its calls are no longer needed


class Outcome(msgspec.Struct):
    """Neighbouring Python calls, or replicas, that have reached the same final state."""

    job: int
    start: int  # the first position
    stop: int  # one past the last
    state: State
    detail: str = ""  # why they failed, if Taskyard knows
    values: list[bytes] = []  # the pickled result or exception of each
    blobs: list[str] = []  # the names of the blobs that those refer to


class AllocationRecord(msgspec.Struct, kw_only=True, rename={"task_config_index": "terms", "capacity": "room"}):
    """The stored form of an allocation: the slots that one task group has on one worker, and their attempts."""

    id: int
    job: int
    task_config_index: int  # which of the job's task groups it is for
    worker: str
    capacity: str  # the name of the capacity that it is charged to
    gpus: tuple[tuple[str, int], ...]  # the UUID of each, and the thousandths of it that a slot holds
    slots: int  # how many of its attempts may run at once
    assignments: list[tuple[int, int, list[Span]]]  # id, attempt number, positions whose end is unknown
    written_off: bool  # its worker has been silent for `lost_after`
    replica: Key | None = None  # the replica that runs its calls
    borrowed: bool = False  # its CPUs are on loan from the task that submitted its calls


class WorkerOwnership(msgspec.Struct, frozen=True, kw_only=True):
    """Whose a worker is. The server decides that from its token, and never from what the worker says."""

    user: str = ""  # who started it
    token: str = ""  # identifies its token, as `Caller.token` does
    key: str = ""  # the digest of its own key, by which it is recognised after its token is rotated or revoked
    pool: str = ""  # the pool that started it, if any
    serves_all: bool = False  # it runs every user's tasks, and not only those of `user`
    switches: bool = False  # it is root, and runs each task as its owner's account
    trusted: bool = False  # an admin answers for it, so its word counts for other users' workers too

    @property
    def manager(self) -> str | None:
        """The user who may drain, resume and forget it, as admins may. It is None for a shared or a pool's worker."""
        return None if self.serves_all or self.pool else self.user


ANYONES = WorkerOwnership(serves_all=True)


class Drain(msgspec.Struct, frozen=True):
    """Who has drained a worker or a machine, and why."""

    by: str
    by_admin: bool  # an admin did it, so only an admin may undo it
    at: float
    reason: str = ""
    is_machine: bool = False  # it holds for every worker on the machine


class Booking(msgspec.Struct, frozen=True, kw_only=True):
    """A period in which a machine, or some of its GPUs, are kept for one user or for maintenance."""

    id: int
    machine: str  # its host name
    starts_at: float  # in Unix seconds, as is `ends_at`
    ends_at: float
    user: str | None = None  # whose tasks may run there; None keeps everyone's out
    gpus: tuple[tuple[str, str], ...] = ()  # the id and the UUID of each; empty for the whole machine
    reason: str = ""
    by: str = ""  # the admin who made it

    def covers(self, gpu: Gpu) -> bool:
        """Return whether it names this GPU. Without NVML each worker makes up its own UUIDs, so the id decides."""
        return any(gpu.uuid == uuid or (gpu.id == name and "/" in uuid + gpu.uuid) for name, uuid in self.gpus)

    def overlaps(self, other: "Booking") -> bool:
        """Return whether both would keep some of the same resources at the same time."""
        if self.machine != other.machine or self.ends_at <= other.starts_at or other.ends_at <= self.starts_at:
            return False
        return not (self.gpus and other.gpus) or any(self.covers(Gpu(name, uuid)) for name, uuid in other.gpus)


class CalendarRecord(msgspec.Struct, frozen=True):
    """All bookings that have not ended and all drains of machines, as they are stored."""

    bookings: list[Booking] = []
    drains: dict[str, Drain] = {}  # by host name
    last_booking: int = 0  # the last id given to a booking


class Lifetime(msgspec.Struct, frozen=True):
    """How long a worker with a time limit lives."""

    whole_seconds: float  # as it was asked for
    usable_seconds: float  # what was left when the worker first attached


class WorkerRecord(msgspec.Struct, kw_only=True, rename={"ownership": "belonging", "lifetime": "life"}):
    """What is stored of a worker."""

    offer: Offer  # its name, resources and labels
    journal_id: str  # tells it from another worker with the same name
    boot_id: str  # tells whether its host has restarted
    ownership: WorkerOwnership = ANYONES
    draining: bool = False  # it takes no new tasks
    drain: Drain | None = None  # who asked for that, unless the server did
    departure: WorkerState | None = None  # stopped or dead, from its last report until it returns
    lifetime: Lifetime | None = None  # None if it has no time limit


class Charge(msgspec.Struct, gc=False):
    """What an attempt held, and on whose account."""

    user: str
    queue: str
    cpus: int  # in thousandths
    mem_bytes: int
    gpus: int  # in thousandths
    time_limit_seconds: float | None
    earlier_queues: EarlierQueues = ()  # of its job

    def by_queue(self, start: float, stop: float) -> list[tuple[str, float, float]]:
        """Split a period of Unix time into the queues that the job was in, each with its own start and stop."""
        parts = []
        for queue, left_at in self.earlier_queues:
            if start < left_at:
                parts.append((queue, start, min(left_at, stop)))
                if (start := left_at) >= stop:
                    return parts
        return [*parts, (self.queue, start, stop)]


class Attempt(msgspec.Struct, gc=False):
    """One try of a task on one worker, as the history records it."""

    job: int
    key: Key  # its assignment and its task's position
    number: int  # 1 for a task's first attempt
    worker: str
    cpus: int  # in thousandths
    gpus: tuple[str, ...]  # their ids
    started_at: float | None  # by the wall clock; None if unknown
    end: Ended | None = None  # None while it runs
    charge: Charge | None = None  # comes with its end
    source: Source | None = None  # the version of its project that it started on


class Counters(msgspec.Struct, frozen=True):
    """The last ids that were given out."""

    job: int = 0
    assignment: int = 0
    member: int = 0


class RecentUse(msgspec.Struct, frozen=True, array_like=True):
    """One user's use of one queue, averaged with a half-life."""

    preemptible: bool
    queue: str
    user: str
    amounts: tuple[float, ...]  # CPUs, memory, GPUs


class LearnedStats(msgspec.Struct, frozen=True, rename={"gpu_requests": "gpu_shapes"}):
    """The statistics that the order, the `pack` policy and forecasts rest on."""

    run_times: dict[str, dict[int, float]] = {}  # seconds per task of each user's latest jobs, by job id
    gpu_requests: list[tuple[ResourceRequest, float]] = []  # each with how many tasks lately asked for it
    run_history: dict[str, tuple[PastRun, ...]] = {}  # each user's latest finished jobs, for forecasts


class Changes(msgspec.Struct):
    """All that one step of the core needs to have saved."""

    jobs: list[JobChange] = []
    depends_on: list[Dependency] = []  # those that are new, or whose state has changed
    attempts: list[Attempt] = []  # that have started or ended
    outcomes: list[Outcome] = []
    unstarted: list[tuple[int, Key]] = []  # by job: recorded as lost, and now known never to have begun
    allocations: dict[int, AllocationRecord | None] = {}  # by id; None deletes one, here and in the next two
    workers: dict[str, WorkerRecord | None] = {}
    members: dict[str, Member | None] = {}
    settings: dict[str, Value] | None = None  # None if unchanged, here and below
    graph: GraphChanges | None = None
    counters: Counters | None = None
    recent_use: list[RecentUse] | None = None
    learned_stats: LearnedStats | None = None
    calendar: CalendarRecord | None = None


class Snapshot(msgspec.Struct):
    """The stored state from which the core is built at start-up."""

    jobs: list[JobRecord] = []  # the open ones
    allocations: list[AllocationRecord] = []
    workers: list[WorkerRecord] = []
    members: list[Member] = []
    settings: dict[str, Value] = {}  # those that an admin has set
    counters: Counters = Counters()
    recent_use: list[RecentUse] = []
    learned_stats: LearnedStats = msgspec.field(default_factory=LearnedStats)
    waited_seconds: dict[int, float] = {}  # of the jobs that have yet to start
    graph: GraphRecord = msgspec.field(default_factory=GraphRecord)
    calendar: CalendarRecord = msgspec.field(default_factory=CalendarRecord)
