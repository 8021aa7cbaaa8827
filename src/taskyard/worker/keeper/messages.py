"""The messages between the agent and a keeper: MessagePack, each after its length.

After an upgrade, a new agent may meet the keepers of an old supervisor. So a change here also needs a new `PROTOCOL`.
"""

import msgspec

from taskyard.model.process_state import ProcessState
from taskyard.model.states import Cause
from taskyard.model.wire import Ended, Input, Key, Peers, Resize, SetTimeLimit, Signal, WantInput
from taskyard.worker.host.accounts import Account


class Launch(msgspec.Struct, tag=True):
    key: Key
    job: int
    index: int
    item: bytes
    number: int
    cpus: int
    mem_bytes: int
    gpus: tuple[str, ...]
    device_variables: dict[bytes, bytes]  # which show the task its own GPUs
    time_limit_seconds: float | None
    grace_seconds: float
    min_free_disk_bytes: int
    marker: str  # goes into the environment, by which `recovery` knows the attempt's processes
    peers: Peers | None
    account: Account | None  # the same for every launch of one keeper
    recipe: bytes  # empty: the same as last time
    process: ProcessState | None = None  # only in a keeper's first launch, since it keeps that state
    store_id: str = ""
    host: str = ""
    server: bytes = b""  # for TASKYARD_SERVER
    is_runner: bool = False
    is_successor: bool = False  # it may come while the keeper is busy, and the keeper must journal its start


class Stop(msgspec.Struct, tag=True):
    key: Key
    cause: Cause
    detail: str
    grace_seconds: float


class Retire(msgspec.Struct, tag=True):
    pass


class Launched(msgspec.Struct, tag=True):
    """Not sent for a task that ends at once."""

    pid: int
    start_ticks: int | None


class Wrote(msgspec.Struct, tag=True):
    output_bytes: tuple[int, int]


class Declined(msgspec.Struct, tag=True):
    """The successor will not start. This never comes after the end of the attempt that it was to follow."""


class Finished(msgspec.Struct, tag=True):
    end: Ended | None  # None: a successor has not begun, since the disk refused its start


ToKeeper = Launch | Stop | Signal | SetTimeLimit | Input | Resize | Retire
FromKeeper = Launched | Wrote | WantInput | Declined | Finished

_encode = msgspec.msgpack.Encoder().encode


def frame(message: ToKeeper | FromKeeper) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4) + body


def take_frames(buffer: bytearray) -> list[bytearray]:
    """Remove the complete messages from the front of `buffer`."""
    frames = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
        frames.append(buffer[4:end])
        del buffer[:end]
    return frames
