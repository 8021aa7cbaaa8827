"""The messages between server and worker, in MessagePack.

An attempt is named by its assignment and its task's position. Assignment ids rise and are never reused, so a late or
repeated message can never be taken for news about another attempt.
"""

from typing import Annotated, Literal

import msgspec

from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.resources import Finite, Load, Natural, Offer
from taskyard.model.signals import Whom
from taskyard.model.spans import Span
from taskyard.model.states import Cause

Key = tuple[int, int]  # assignment, position

STDOUT, STDERR = 1, 2
END_OF_LIFE = "its worker reached the end of its life"  # the detail of such a death
MAX_REPORT_BYTES = 32 * 1024 * 1024
MAX_ORDER_BYTES = 2 * MAX_BODY_BYTES  # an assignment carries its items


class Started(msgspec.Struct, array_like=True):
    key: Key
    at: Finite  # Unix seconds, by the worker's clock
    age_seconds: Finite = 0.0


class Ended(msgspec.Struct, array_like=True):
    key: Key
    cause: Cause
    started_at: Finite | None
    ended_at: Finite | None
    exit_code: Natural | None = None  # 128 + n after signal n
    signal: Annotated[int, msgspec.Meta(ge=1, le=255)] | None = None
    detail: str = ""
    seconds: Finite = 0.0  # by a clock that does not jump; of all its calls together
    cpu_seconds: Finite | None = None
    peak_mem_bytes: Natural | None = None
    output_bytes: tuple[Natural, Natural] = (0, 0)  # stdout, stderr
    count: Annotated[int, msgspec.Meta(ge=1)] = 1  # more only for neighbouring calls that succeeded
    values: list[bytes] = []  # of calls, one each
    blobs: list[str] = []  # that those name; the server has them before it hears this
    input_bytes: Natural = 0  # how much of its piped input it read


class Output(msgspec.Struct, array_like=True):
    key: Key
    stream: Annotated[int, msgspec.Meta(ge=STDOUT, le=STDERR)]
    offset: Natural
    data: bytes


class Hello(msgspec.Struct, tag=True, kw_only=True):
    """Opens every link. An attempt that it does not list never started, provided that the journal is whole."""

    offer: Offer
    load: Load | None
    journal_id: str
    journal_whole: bool  # false after damage, or while its records are from an earlier boot
    boot_id: str
    store_id: str | None  # of the server that it last worked for
    running: list[Started]
    ended: list[Key]  # their results follow in reports
    lifetime_seconds: Finite | None = None
    life_left_seconds: Finite = 0.0  # until it stops its tasks
    shared: bool = False  # it offers to run everyone's tasks under its own account
    root: bool = False
    last_assignment: Annotated[int, msgspec.Meta(ge=0, le=2**50)] = 0  # the highest id that it has seen
    leaving: bool = False


class Report(msgspec.Struct, tag=True, omit_defaults=True):
    """An attempt's end comes after all of its output."""

    number: int
    started: list[Started] = []
    output: list[Output] = []
    ended: list[Ended] = []
    returned: list[tuple[int, list[Span]]] = []  # by assignment: given up without having started
    load: Load | None = None
    round_trip_seconds: Finite = 0.0  # lately, from an attempt's end until the Ack of its result
    leaving: bool = False  # takes nothing new
    gone: bool = False  # holds nothing, and is about to exit


class WantInput(msgspec.Struct, tag=True):
    """Asks for the input from `offset` on. Unless it is typed, the task has read all that comes before."""

    key: Key
    offset: Natural
    typed: bool = False  # for a terminal


class RunnersRetired(msgspec.Struct, tag=True):
    group: str


class Welcome(msgspec.Struct, tag=True):
    store_id: str
    epoch: int = 0  # a leader's is higher than that of all before it
    addresses: list[str] = []  # of all the servers, if there is a standby
    notice: str = ""  # for whoever started the worker


class Configure(msgspec.Struct, tag=True):
    heartbeat_seconds: float
    grace_seconds: float
    min_free_disk_bytes: int


class Peers(msgspec.Struct, frozen=True):
    """What the tasks of a --nodes job need to find each other."""

    hosts: tuple[str, ...]  # by rank
    port: int


class Owner(msgspec.Struct, frozen=True, array_like=True):
    """Whose tasks they are, for a worker that switches accounts."""

    user: str
    is_admin: bool = False  # an admin submitted them
    owns_worker: bool = False  # and so may use its own account, for want of another


class Assign(msgspec.Struct, tag=True, kw_only=True, rename={"allocation": "lane"}):
    """Attempts for a lane: the equal slots that one job has on this worker."""

    id: int
    job: int
    number: int  # which try this is for each of its tasks
    spans: list[Span]
    allocation: int
    slots: int  # how many of the lane's attempts may run at once
    cpus: int
    mem_bytes: int
    gpus: tuple[str, ...]
    time_limit_seconds: float | None
    peers: Peers | None = None
    kind: Literal["command", "call", "replica"] = "command"
    replica: Key | None = None  # that its calls go to
    borrowed: bool = False  # a task on this worker waits for these calls, so it takes them even while it is leaving
    estimate_seconds: float | None = None
    owner: Owner | None = None  # None: they run under the worker's own account
    # The core knows nothing of commands. The server adds these from the store, one index and item for each position.
    recipe: bytes = b""
    credential: str = ""  # with which its tasks act for their owner: a token, or a whole join string
    indexes: list[int] = []
    items: list[bytes] = []
    blobs: list[str] = []


class Recall(msgspec.Struct, tag=True):
    """Give up those of these attempts that have not started. With `stop`, also end those that have."""

    assignment: int
    spans: list[Span]
    stop: bool = False
    cause: Cause = Cause.CANCELLED
    detail: str = ""


class Signal(msgspec.Struct, tag=True):
    key: Key
    number: int
    to: Whom = "all"


class SetTimeLimit(msgspec.Struct, tag=True):
    """Give a running attempt a new time limit, counted from its start. A repeat changes nothing."""

    key: Key
    seconds: float | None  # None removes the limit


class RetireRunners(msgspec.Struct, tag=True):
    """An executor has shut down, so its idle runners are to exit. The worker answers with `RunnersRetired`."""

    group: str


class Input(msgspec.Struct, tag=True):
    key: Key
    offset: int
    data: bytes  # empty at the end
    cut: bool = False  # the sender went away before the end


class Resize(msgspec.Struct, tag=True):
    key: Key
    rows: int
    columns: int


class Ack(msgspec.Struct, tag=True):
    """Every report of this link up to `number` is on the server's disk."""

    number: int


class Dismissal(msgspec.Struct):
    """Sent as JSON text before the server hangs up. Its form is the same in every release."""

    error: str
    protocol_differs: bool = False


FromWorker = Hello | Report | WantInput | RunnersRetired
Order = Welcome | Configure | Assign | Recall | Signal | SetTimeLimit | RetireRunners | Input | Resize | Ack
