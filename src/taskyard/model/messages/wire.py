"""The messages between server and worker, in MessagePack.

An attempt is named by its assignment and its task's position. Assignment ids rise and are never reused, so a late or
repeated message can never be taken for news about another attempt.
"""

from typing import Annotated, Literal

import msgspec

from taskyard.model.addressing.spans import Span
from taskyard.model.code.record import Source
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.messages.tunnels import Target
from taskyard.model.messages.wire_use import Neighbours, Percent, UseReport, WarnTask
from taskyard.model.resources import Finite, Load, Natural, Offer
from taskyard.model.signals import Whom
from taskyard.model.states import Cause, State, attempt_state

Key = tuple[int, int]  # assignment, position

STDOUT, STDERR = 1, 2
END_OF_LIFE = "its worker reached the end of its life"  # the `detail` of an attempt that was cut short by that
MAX_REPORT_BYTES = 32 * 1024 * 1024
MAX_ORDER_BYTES = 2 * MAX_BODY_BYTES  # of a message to a worker; an assignment carries its items


class Started(msgspec.Struct, array_like=True):
    """The start of an attempt."""

    key: Key
    at: Finite  # Unix seconds, by the worker's clock
    age_seconds: Finite = 0.0  # how long it had run when this was sent
    source: Source | None = None  # the version of its project that it started on


class Ended(msgspec.Struct, array_like=True):
    """The end of an attempt, with its result and what it used.

    Points in time are Unix seconds by the worker's clock.
    """

    key: Key
    cause: Cause
    started_at: Finite | None
    ended_at: Finite | None
    exit_code: Natural | None = None  # 128 + n after signal n
    signal: Annotated[int, msgspec.Meta(ge=1, le=255)] | None = None
    detail: str = ""  # more about its end, in words
    seconds: Finite = 0.0  # its run time, by a monotonic clock; for several calls, their total
    cpu_seconds: Finite | None = None
    peak_mem_bytes: Natural | None = None
    output_bytes: tuple[Natural, Natural] = (0, 0)  # how much it wrote to stdout and stderr
    # Attempts from `key` on; over 1 only for consecutive calls that succeeded.
    count: Annotated[int, msgspec.Meta(ge=1)] = 1
    values: list[bytes] = []  # the pickled result of each call
    blobs: list[str] = []  # the blobs that those results name; they are uploaded before this is sent
    input_bytes: Natural = 0  # how much of its piped input it read
    gpu_percent: Percent | None = None  # the mean load of its GPUs
    peak_gpu_mem_bytes: Natural | None = None
    source: Source | None = None  # the version of its project that it started on

    @property
    def has_failed(self) -> bool:
        """Whether the attempt failed or timed out, which is what --max-fails counts."""
        return attempt_state(self.cause, self.exit_code) in (State.FAILED, State.TIMED_OUT)


class Output(msgspec.Struct, array_like=True):
    """Some bytes that an attempt wrote to one stream."""

    key: Key
    stream: Annotated[int, msgspec.Meta(ge=STDOUT, le=STDERR)]
    offset: Natural  # how many bytes of that stream come before `data`
    data: bytes


class Hello(msgspec.Struct, tag=True, kw_only=True):
    """From a worker: the first message of every connection, with its resources and its attempts.

    An attempt that it does not list never started, provided that the journal is whole.
    """

    offer: Offer
    load: Load | None
    journal_id: str  # identifies the worker's journal, and so the worker across restarts
    journal_whole: bool  # false after damage, or while its records are from an earlier boot
    boot_id: str  # changes when the machine reboots
    store_id: str | None  # of the server that it last worked for
    running: list[Started]
    ended: list[Key]  # their results follow in reports
    lifetime_seconds: Finite | None = None  # its whole lifetime; None if that is unlimited
    life_left_seconds: Finite = 0.0  # how long until it stops its tasks, if it has a lifetime
    shared: bool = False  # it offers to run everyone's tasks under its own account
    root: bool = False  # it runs as root, and so can run each task under its owner's account
    last_assignment: Annotated[int, msgspec.Meta(ge=0, le=2**50)] = 0  # the highest assignment id that it has seen
    leaving: bool = False  # it is shutting down, and takes no new tasks
    paused: list[Key] = []  # the running attempts that it has frozen


class Report(msgspec.Struct, tag=True, omit_defaults=True):
    """From a worker: what has happened since its last report. An attempt's end comes after all of its output."""

    number: int  # rises with each report; `Ack` refers to it
    started: list[Started] = []
    output: list[Output] = []
    ended: list[Ended] = []
    returned: list[tuple[int, list[Span]]] = []  # by assignment: attempts that it gave up without starting
    load: Load | None = None
    round_trip_seconds: Finite = 0.0  # the recent time from an attempt's end until the Ack of its result
    leaving: bool = False  # it is shutting down, and takes no new tasks
    gone: bool = False  # it has no tasks left, and is about to exit
    killed: bool = False  # with `gone`: nobody asked it to leave, but its supervisor was killed


class ReportOutline(msgspec.Struct, tag="Report"):
    """As much of an encoded `Report` as tells how many attempts it concerns."""

    started: list[msgspec.Raw] = []
    ended: list[msgspec.Raw] = []


class WantInput(msgspec.Struct, tag=True):
    """From a worker: send an attempt's input from byte `offset` on.

    Unless the input is typed, the task has read all that comes before.
    """

    key: Key
    offset: Natural
    typed: bool = False  # the input is keystrokes for a terminal
    shortcut: Annotated[str, msgspec.Meta(max_length=32)] = ""  # where a sender on its machine can reach the keeper


class RunnersRetired(msgspec.Struct, tag=True):
    """From a worker: the runners that `RetireRunners` named have exited."""

    group: str


class Ready(msgspec.Struct, tag=True):
    """From a worker: all of its services' replicas that answer. It is sent on each change and with each heartbeat."""

    keys: list[Key]


class Welcome(msgspec.Struct, tag=True):
    """To a worker: the answer to its Hello."""

    store_id: str  # identifies the server's database
    epoch: int = 0  # higher for each new leader, so that a worker can ignore a replaced one
    addresses: list[str] = []  # of all the servers, if there is a standby
    notice: str = ""  # a message for whoever started the worker


class Configure(msgspec.Struct, tag=True):
    """To a worker: the settings that it needs."""

    heartbeat_seconds: float  # the longest pause between its reports
    grace_seconds: float  # between SIGTERM and SIGKILL
    min_free_disk_bytes: int


class Peers(msgspec.Struct, frozen=True):
    """What the tasks of a --nodes job need to find each other."""

    hosts: tuple[str, ...]  # by rank
    port: int  # MASTER_PORT, on the first host


class Owner(msgspec.Struct, frozen=True, array_like=True):
    """The user whose tasks an assignment holds, for a worker that runs each task under its owner's account."""

    user: str
    is_admin: bool = False  # an admin submitted them
    owns_worker: bool = False  # so the tasks may use the worker's own account if the user has none


class Assign(msgspec.Struct, tag=True, kw_only=True, rename={"allocation": "lane"}):
    """To a worker: run these attempts in an allocation, which is a number of equal slots that one job has there."""

    id: int  # of the assignment
    job: int
    number: int  # which attempt this is for each of its tasks
    spans: list[Span]  # the positions of the tasks
    allocation: int  # its id
    slots: int  # how many of the allocation's attempts may run at once; the others are its backlog
    cpus: int  # thousandths, for each attempt
    mem_bytes: int
    gpus: tuple[str, ...]  # the devices that its attempts may use
    time_limit_seconds: float | None
    peers: Peers | None = None  # for a --nodes job
    kind: Literal["command", "call", "replica"] = "command"
    replica: Key | None = None  # the attempt of the replica that its calls go to
    borrowed: bool = False  # a task on this worker waits for these calls, so it takes them even while it is leaving
    estimate_seconds: float | None = None  # how long one attempt is expected to run
    halts_on_failure: bool = False  # after a failure, none of its job starts here until that end is acknowledged
    owner: Owner | None = None  # None: they run under the worker's own account
    health: str | None = None  # for a service: the path that shows that a replica is ready, or "" for its open port
    # The core knows nothing of commands. The server adds these from the store, one index and item for each position.
    recipe: bytes = b""  # a `Recipe` in MessagePack
    credential: str = ""  # with which its tasks act for their owner: a token, or a whole join string
    indexes: list[int] = []
    items: list[bytes] = []
    blobs: list[str] = []  # the blobs that its calls need
    is_detached: bool = False  # its calls outlive their client, so their results must survive a power cut


class Recall(msgspec.Struct, tag=True):
    """To a worker: give up those of these attempts that have not started. With `stop`, also end those that have."""

    assignment: int
    spans: list[Span]
    stop: bool = False
    cause: Cause = Cause.CANCELLED  # to report for the attempts that are stopped, as is `detail`
    detail: str = ""


class Signal(msgspec.Struct, tag=True):
    """To a worker: send a signal to a running attempt."""

    key: Key
    number: int  # of the signal
    to: Whom = "all"


class SetTimeLimit(msgspec.Struct, tag=True):
    """To a worker: give a running attempt a new time limit, counted from its start. A repeat changes nothing."""

    key: Key
    seconds: float | None  # None removes the limit


class SetPaused(msgspec.Struct, tag=True):
    """To a worker: freeze all processes of a running attempt, or let them go on. A repeat changes nothing."""

    key: Key
    paused: bool


class RetireRunners(msgspec.Struct, tag=True):
    """To a worker: an executor has shut down, so its idle runners are to exit. It answers with `RunnersRetired`."""

    group: str  # identifies the executor


class Input(msgspec.Struct, tag=True):
    """To a worker: a piece of an attempt's standard input."""

    key: Key
    offset: int  # how many bytes come before `data`
    data: bytes  # empty at the end
    cut: bool = False  # the sender went away before the end


class Resize(msgspec.Struct, tag=True):
    """To a worker: an attempt's terminal has a new size."""

    key: Key
    rows: int
    columns: int


class OpenTunnel(msgspec.Struct, tag=True):
    """To a worker: connect to the server once more, and join that connection to a target beside this attempt."""

    ticket: str  # a secret, by which the server knows the connection
    key: Key
    target: Target


class Ack(msgspec.Struct, tag=True):
    """To a worker: every report on this connection up to `number` is on the server's disk."""

    number: int


class Dismissal(msgspec.Struct):
    """To a worker: why the server is about to close the connection. It is JSON text, the same in every release."""

    error: str
    protocol_differs: bool = False


BesideReports = Hello | UseReport | WantInput | RunnersRetired | Ready
FromWorker = Report | BesideReports
_AboutUse = Neighbours | WarnTask
_AboutAttempts = Assign | Recall | Signal | SetTimeLimit | SetPaused | Input | Resize
Order = Welcome | Configure | Ack | _AboutAttempts | _AboutUse | RetireRunners | OpenTunnel
