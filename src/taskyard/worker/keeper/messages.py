"""The messages between the agent and a keeper: MessagePack, each after its length.

After an upgrade, a new agent may meet the keepers of an old supervisor. So a change here also needs a new `PROTOCOL`.
"""

import msgspec

from taskyard.model.code.record import Source
from taskyard.model.messages.guests import Exec
from taskyard.model.messages.wire import Ended, Input, Key, Peers, Resize, SetPaused, SetTimeLimit, Signal, WantInput
from taskyard.model.messages.wire_use import WarnTask
from taskyard.model.process_state import ProcessState
from taskyard.model.states import Cause
from taskyard.worker.disk.brief_output import Brief
from taskyard.worker.host.accounts import Account


class Launch(msgspec.Struct, tag=True):
    """Tells a keeper to run an attempt, or a runner."""

    key: Key
    job: int  # the job's id
    index: int  # the task's index, as users see it
    item: bytes  # the task's item, or else its index as text
    number: int  # which attempt of the task this is, from 1
    cpus: int  # in thousandths
    mem_bytes: int  # the limit; 0 for none
    gpus: tuple[str, ...]  # device ids
    device_variables: dict[bytes, bytes]  # environment variables that show the task its own GPUs
    time_limit_seconds: float | None
    grace_seconds: float  # between TERM and KILL
    min_free_disk_bytes: int  # that its output must leave free
    marker: str  # goes into the environment, by which `recovery` knows the attempt's processes
    peers: Peers | None  # the other nodes of a --nodes job
    account: Account | None  # the same for every launch of one keeper
    recipe: bytes  # the encoded command, directory and environment; empty if the same as last time
    process: ProcessState | None = None  # only in a keeper's first launch, since it keeps that state
    store_id: str = ""  # with the job's id, it identifies the job in a shared output file
    host: str = ""  # the worker's host, for placeholders
    server: bytes = b""  # for TASKYARD_SERVER
    cores: tuple[int, ...] = ()  # those that it may run on; empty for all
    is_runner: bool = False  # whether the process runs Python calls
    is_successor: bool = False  # it may come while the keeper is busy, and the keeper must journal its start
    halts_on_failure: bool = False  # if it fails, its successors are declined


class Stop(msgspec.Struct, tag=True):
    """Tells a keeper to stop an attempt, with KILL after `grace_seconds`. `cause` and `detail` go into its end."""

    key: Key
    cause: Cause
    detail: str
    grace_seconds: float


class SetCores(msgspec.Struct, tag=True):
    """Tells a keeper which cores an attempt may run on from now on."""

    key: Key
    cores: tuple[int, ...]  # empty for all


class GiveWay(msgspec.Struct, tag=True):
    """Tells a keeper that its attempt wants more CPUs than it has, and so is to yield to those that do not."""

    key: Key


class Measure(msgspec.Struct, tag=True):
    """Tells a keeper that an attempt's memory has changed, so that it measures that soon."""

    key: Key


class StartGuest(msgspec.Struct, tag=True):
    """Tells a keeper to run the command of `taskyard exec` inside an attempt."""

    key: Key
    address: bytes  # of the agent's socket, through which the command's streams go
    target: Exec


class Withdraw(msgspec.Struct, tag=True):
    """Tells a keeper to decline the successors that it holds."""


class Retire(msgspec.Struct, tag=True):
    """Tells an idle keeper to exit."""


class Preparing(msgspec.Struct, tag=True):
    """Tells the agent what the keeper is making ready before it can start the attempt."""

    words: str  # as `why` shows them; empty once that stage is over


class Launched(msgspec.Struct, tag=True):
    """Tells the agent the task's first process. It is not sent for a task that ends at once."""

    pid: int
    start_ticks: int | None  # that process's start time; None if it has already ended
    keeper_pid: int
    began: float  # when the attempt did, by the monotonic clock
    earlier_cpu_seconds: float  # of the keeper's earlier attempts, which the kernel counts together with this one's
    source: Source | None = None  # the version of its project that it started on


class Measured(msgspec.Struct, tag=True):
    """Tells the agent how much memory an attempt uses."""

    mem_bytes: int
    counted_bytes: int  # the same with each shared page counted once for each process, which is far cheaper to find


class Wrote(msgspec.Struct, tag=True):
    """Tells the agent how many bytes of stdout and of stderr are in the spool."""

    output_bytes: tuple[int, int]


class Declined(msgspec.Struct, tag=True):
    """Tells the agent that no successor of the running attempt will start, including any that is on its way."""


class Finished(msgspec.Struct, tag=True):
    """Tells the agent that an attempt's whole process tree has ended."""

    end: Ended | None  # None: a successor has not begun, since the disk refused its start
    brief: Brief | None = None  # all of its output, if that is not in the spool


_AboutUse = SetCores | GiveWay | Measure | WarnTask
_AboutAttempts = Stop | Signal | SetTimeLimit | SetPaused | Input | Resize | StartGuest
ToKeeper = Launch | _AboutAttempts | _AboutUse | Withdraw | Retire
FromKeeper = Preparing | Launched | Measured | Wrote | WantInput | Declined | Finished

_encode = msgspec.msgpack.Encoder().encode


def frame(message: ToKeeper | FromKeeper) -> bytes:
    """Encode a message, with its length in front."""
    body = _encode(message)
    return len(body).to_bytes(4) + body


def take_frames(buffer: bytearray) -> list[bytearray]:
    """Remove the complete messages from the front of `buffer`, and return them still encoded."""
    frames = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
        frames.append(buffer[4:end])
        del buffer[:end]
    return frames
