"""What the core hands to the store after each step, and gets back at start-up."""

from enum import StrEnum

import msgspec

from taskyard.model.members import Member
from taskyard.model.resources import Offer, Shape, Terms
from taskyard.model.settings import Value
from taskyard.model.spans import Span
from taskyard.model.states import Rerun, State
from taskyard.model.wire import Ended, Key


class Verdict(StrEnum):
    """How a dependency stands."""

    MET = "met"
    PENDING = "pending"
    BROKEN = "broken"


class Standing(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a task stands. Neighbouring tasks that stand alike share one record."""

    state: State
    terms: int = 0  # which of its job's terms it has
    attempts: int = 0  # how many have begun
    failures: int = 0  # counted against --retries
    deaths: int = 0  # counted against the reruns of --rerun
    assignment: int = 0  # of its latest attempt, while that attempt's end is unknown
    out: bool = False  # that attempt is with a worker that has not been written off
    held: bool = False  # also while it is skipped, or being recalled
    gate: Verdict = Verdict.MET  # its own task of --after-each
    backing_off: bool = False
    cancel_unstarted: bool = False  # being recalled by `cancel --waiting`
    cancel: bool = False  # being stopped
    requeue: bool = False  # being stopped, to wait again however this attempt ends
    with_peers: bool = False  # cancelled only because another task of its --nodes job did not succeed


class Need(msgspec.Struct):
    """One dependency of a job."""

    job: int
    parent: int
    kind: str  # after, after-any, after-fail, after-start or after-each
    position: int = -1  # of one task of the parent; -1 for all
    verdict: Verdict = Verdict.PENDING  # after-each keeps one for each task instead, as its gate


class Calls(msgspec.Struct, omit_defaults=True):
    detach: bool = False
    group: str = ""
    context: int | None = None
    parent: tuple[int, int] | None = None  # job and position
    elders: tuple[tuple[int, int], ...] = ()  # if the parent is a nested call: the tasks above it, nearest first


class Replicas(msgspec.Struct):
    key: str
    name: str
    max_replicas: int | None
    keep_seconds: float
    call: str = ""  # the name with its arguments, which are private
    pinned: int = 0
    pin_lasts: bool = False  # beyond the client that set it
    origin: str = ""  # unless it is deployed, only clients with the same `ReplicaSpec.origin` share it
    client: str = ""  # the session of the process that submitted it


class Plan(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that the core knows of a job, apart from where its tasks stand."""

    id: int
    user: str
    by_admin: bool = False  # so its tasks may run as root
    token: str = ""  # the digest of the one that submitted it, with which its tasks' credential is revoked
    revivals: int = 0  # how often it was made to run again after it had finished; each has a credential of its own
    queue: str = "default"
    indexes: str
    terms: list[Terms]  # only ever appended to
    shown_terms: int = 0  # the latest that were set for the whole job
    max_running: int | None = None
    max_fails: int | None = None
    retries: int = 0
    rerun: Rerun = Rerun.IF_DEAD
    sent_input: bool = False
    input_read_bytes: int | None = None  # how much of that the task has read; None where it is not counted
    total_cpus: int | None = None  # whole CPUs, to be dealt over its tasks
    calls: Calls | None = None
    replicas: Replicas | None = None
    # The preemptible jobs whose tasks submitted it, however indirectly, each with the last assignment at that time.
    never_evicts: tuple[tuple[int, int], ...] = ()
    accepting: bool = False  # more tasks may come, so it has not finished
    internal_error: str = ""  # set when a bug in Taskyard has failed the job, until it is run again

    @property
    def input_is_spent(self) -> bool:
        """Whether an attempt may have read input that a further attempt could not be given."""
        return self.sent_input and self.input_read_bytes != 0


class JobRecord(msgspec.Struct):
    plan: Plan
    runs: list[tuple[int, Standing]]  # each by its first position
    needs: list[Need] = []


class JobChange(msgspec.Struct):
    id: int
    counts: dict[State, int]
    open: bool  # still in the core's memory
    plan: Plan | None  # if it changed
    runs: list[tuple[int, Standing | None]]  # None: no run begins there any more
    finished: bool = False
    discard_values: bool = False


class Outcome(msgspec.Struct):
    """Calls that have reached a final state."""

    job: int
    start: int
    stop: int
    state: State
    detail: str = ""
    values: list[bytes] = []
    blobs: list[str] = []


class LaneRecord(msgspec.Struct, kw_only=True):
    id: int
    job: int
    terms: int
    worker: str
    room: str
    gpus: tuple[tuple[str, int], ...]  # UUID and share
    slots: int
    assignments: list[tuple[int, int, list[Span]]]  # id, attempt number, positions whose end is unknown
    written_off: bool
    replica: Key | None = None
    borrowed: bool = False


class Belonging(msgspec.Struct, frozen=True, kw_only=True):
    """Whose a worker is. The server decides that from its token, and never from what the worker says."""

    user: str = ""
    token: str = ""  # the digest of its secret
    pool: str = ""
    serves_all: bool = False  # or else only that user's tasks
    switches: bool = False  # it is root, and runs each task as its owner's account
    trusted: bool = False  # an admin answers for it, so its word counts for other users' workers too


ANYONES = Belonging(serves_all=True)


class Life(msgspec.Struct, frozen=True):
    whole_seconds: float  # as it was asked for
    usable_seconds: float  # what was left when the worker first attached


class WorkerRecord(msgspec.Struct, kw_only=True):
    offer: Offer
    journal_id: str
    boot_id: str
    belonging: Belonging = ANYONES
    draining: bool = False
    life: Life | None = None


class Charge(msgspec.Struct, gc=False):
    """What an attempt held, and on whose account."""

    user: str
    queue: str
    cpus: int
    mem_bytes: int
    gpus: int
    time_limit_seconds: float | None


class Attempt(msgspec.Struct, gc=False):
    job: int
    key: Key
    number: int
    worker: str
    cpus: int
    gpus: tuple[str, ...]
    started_at: float | None
    end: Ended | None = None
    charge: Charge | None = None  # comes with its end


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


class Lessons(msgspec.Struct, frozen=True):
    """What the policies have learnt."""

    run_times: dict[str, dict[int, float]] = {}  # of each user's latest jobs
    gpu_shapes: list[tuple[Shape, float]] = []  # and how many tasks lately had each


class Changes(msgspec.Struct):
    jobs: list[JobChange] = []
    needs: list[Need] = []
    attempts: list[Attempt] = []
    outcomes: list[Outcome] = []
    unstarted: list[tuple[int, Key]] = []  # by job: recorded as lost, and now known never to have begun
    lanes: dict[int, LaneRecord | None] = {}
    workers: dict[str, WorkerRecord | None] = {}
    members: dict[str, Member | None] = {}
    settings: dict[str, Value] | None = None
    counters: Counters | None = None
    recent_use: list[RecentUse] | None = None
    lessons: Lessons | None = None


class Snapshot(msgspec.Struct):
    """The open work."""

    jobs: list[JobRecord] = []
    lanes: list[LaneRecord] = []
    workers: list[WorkerRecord] = []
    members: list[Member] = []
    settings: dict[str, Value] = {}
    counters: Counters = Counters()
    recent_use: list[RecentUse] = []
    lessons: Lessons = msgspec.field(default_factory=Lessons)
    waited_seconds: dict[int, float] = {}  # of the jobs that have yet to start
