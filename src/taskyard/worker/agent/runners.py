"""The agent's record of one runner, and the socket over which it talks to runners."""

import asyncio
import marshal
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import msgpack

from taskyard.model.calls import MOST_CALLS_IN_A_BATCH
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.recipe import Recipe
from taskyard.model.messages.wire import Assign, Key
from taskyard.model.protocol import STALE
from taskyard.model.states import Cause
from taskyard.system.home import short_address
from taskyard.system.unix_sockets import peer_uid
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.disk.account_dirs import RUNNERS_SOCKET, AccountDir
from taskyard.worker.disk.batches import ResultsFile
from taskyard.worker.host.accounts import Account


def python_of(assign: Assign) -> PythonSpec:
    """Return which interpreter and settings an assignment of calls or replicas needs."""
    python = msgpack.decode(assign.recipe, type=Recipe).python
    assert python is not None
    return python


@dataclass(slots=True, eq=False)
class Batch:
    """The calls that a runner has been sent at once."""

    calls: list[LocalAttempt]  # consecutive calls of one assignment
    started_at: float  # in Unix seconds
    began: float  # the same moment, by the monotonic clock
    offset: int = 0  # at which its results begin in the runner's file
    timer: asyncio.TimerHandle | None = None  # for its deadline, or for the next check of its one long call


@dataclass(slots=True, eq=False)
class Runner:
    """What the agent knows of one runner, which is a Python process that is kept between calls."""

    key: Key  # a replica's is its attempt's. Any other's has the assignment 0, which the server never gives out.
    assign: Assign  # what it was started for
    account: Account | None  # that it runs as; None for the worker's own
    account_dir: AccountDir  # where it leaves its files
    transport: asyncio.WriteTransport | None = None  # None until it has connected
    is_ready: bool = False  # it has started up and, if it is a replica, loaded its context
    is_stopping: bool = False  # it is being retired or killed
    is_stale: bool = False  # a module that it imported has changed on disk
    pid: int | None = None  # None until its keeper has reported it
    job: int = 0  # of its last batch
    calls_run: int = 0  # so far, for the limit on calls per runner
    retirement: tuple[Cause, str] | None = None  # why it was told to exit by itself
    batch: Batch | None = None  # what it is running now
    idle_since: float = field(default_factory=time.monotonic)  # by the monotonic clock
    results: ResultsFile = field(init=False)  # the file to which it appends each result
    python: PythonSpec = field(init=False)  # its interpreter and settings

    def __post_init__(self) -> None:
        self.results = ResultsFile(self.account_dir, self.key)
        self.python = python_of(self.assign)

    @property
    def calls_left(self) -> int:
        """How many more calls it may be given, at most in one batch."""
        limit = self.python.calls_per_runner
        return MOST_CALLS_IN_A_BATCH if limit is None else min(limit - self.calls_run, MOST_CALLS_IN_A_BATCH)

    @property
    def is_replica(self) -> bool:
        """Whether it holds a context, and so is an attempt that the server knows of."""
        return self.key[0] != 0

    @property
    def is_free(self) -> bool:
        """Whether it can be sent a batch now."""
        link = self.transport  # one that says that it is free without reading its orders gets no more of them
        is_linked = link is not None and not link.is_closing() and not link.get_write_buffer_size()
        return self.is_ready and self.batch is None and not self.is_stopping and is_linked

    def accepts(self, link: asyncio.WriteTransport) -> bool:
        """Return whether a new connection may be this runner's, judging by the peer's user id.

        The check is needed because any account's processes can reach the socket, and claim any name.
        """
        return self.transport is None and peer_uid(link.get_extra_info("socket")) in (
            os.geteuid(),
            self.account_dir.uid,
        )

    def suits(self, call: LocalAttempt) -> bool:
        """Return whether this runner has the resources, account and environment that a call needs."""
        own, assign = self.assign, call.assign
        same_capacity = (own.cpus, own.mem_bytes, own.gpus) == (assign.cpus, assign.mem_bytes, assign.gpus)
        return same_capacity and not self.is_replica and self.account == call.account and own.recipe == assign.recipe

    def send(self, message: object) -> None:
        """Send the runner a message, unless its connection has closed."""
        body = marshal.dumps(message)  # type: ignore[arg-type]
        if self.transport and not self.transport.is_closing():
            self.transport.write(len(body).to_bytes(4) + body)


class _Link(asyncio.Protocol):
    """One runner's connection. The runner sends its name, and from then on one byte whenever it is free."""

    def __init__(
        self, on_hello: Callable[[Key, asyncio.WriteTransport], Runner | None], on_free: Callable[[Runner], None]
    ) -> None:
        self._on_hello, self._on_free = on_hello, on_free
        self._runner: Runner | None = None

    def connection_made(self, transport: asyncio.WriteTransport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._runner:
            self._runner.is_stale = data == STALE
            self._on_free(self._runner)
            return
        with suppress(ValueError):
            assignment, position = map(int, data.split(b"."))
            self._runner = self._on_hello((assignment, position), self._transport)
        if self._runner is None:
            self._transport.close()


async def listen(
    folder: str, on_hello: Callable[[Key, asyncio.WriteTransport], Runner | None], on_free: Callable[[Runner], None]
) -> asyncio.AbstractServer:
    """Listen for runners in the worker's folder.

    `on_hello` returns the runner that a connection claims to be, or None to refuse it. `on_free` is called whenever a
    runner says that it is free.
    """
    path, listener = os.path.join(folder, RUNNERS_SOCKET), socket.socket(socket.AF_UNIX)
    with suppress(FileNotFoundError):
        os.unlink(path)
    with short_address(path) as address:
        listener.bind(address)
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _Link(on_hello, on_free), sock=listener, backlog=1024)
