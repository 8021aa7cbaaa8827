"""Carry many connections over the stdin and stdout of one `ssh`.

`ssh -R` would need the machine to allow forwarding, and after a cut cable sshd keeps forwarded connections open, so a
worker would wait on a dead one. Here each end closes all of its connections when the other falls silent.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count

import msgspec

SILENCE_SECONDS = 15.0  # each end sends a message about once a second
_HEADER = struct.Struct("!BQI")  # a frame's kind, its connection's number, and its length or credit
_PIECE_BYTES = 128 * 1024
_WINDOW_BYTES = 32 * _PIECE_BYTES  # on their way in one connection, so that a slow reader holds up no other
_MOST_CONNECTIONS = 2048


class Report(msgspec.Struct, kw_only=True):
    """From the machine, once a second: how its worker is doing."""

    folder: str  # where Taskyard is installed there
    token: str  # the digest of the token that the worker has; empty if it has none
    is_current: bool = False  # the worker runs this release, with the last orders' options
    is_upgrading: bool = False  # an earlier worker is finishing its tasks first
    problem: str = ""  # why the worker does not start
    notice: str = ""  # why it will not start by itself after a reboot
    is_removed: bool = False  # nothing of Taskyard is left there


class Orders(msgspec.Struct, kw_only=True):
    """From the server, in answer to each report: what the worker is to be."""

    arguments: list[str]  # of `taskyard worker`
    token: str = ""  # a new secret, if the one that it has is not valid
    remove: bool = False  # let the worker leave, and then delete everything
    stop_tasks: bool = False  # with `remove`: do not wait for its tasks


class _Kind(IntEnum):
    MESSAGE = 0  # a `Report` or `Orders`, in JSON
    OPEN = 1
    DATA = 2
    CREDIT = 3  # this many more bytes may be sent
    CLOSE = 4


@dataclass(slots=True)
class _Connection:
    """One of the connections in a tunnel."""

    arrived: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)  # to write here; an empty piece ends it
    arrived_bytes: int = 0  # in that queue
    credit_bytes: int = _WINDOW_BYTES  # how much more the other end will take
    has_credit: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnel:
    """One end of a tunnel. The machine's end opens connections, and the server's end accepts them."""

    def __init__(self, reader: asyncio.StreamReader, write: Callable[[bytes], None]) -> None:
        self._reader, self._write = reader, write
        self.messages: asyncio.Queue[bytes] = asyncio.Queue(1000)  # from the other end, in JSON
        self._connections: dict[int, _Connection] = {}  # by number
        self._numbers = count(1)
        self._tasks: set[asyncio.Task[None]] = set()  # one for each connection

    def send(self, message: Report | Orders) -> None:
        """Send a message to the other end."""
        self._send(_Kind.MESSAGE, 0, msgspec.json.encode(message))

    def _send(self, kind: _Kind, number: int, data: bytes = b"", credit_bytes: int = 0) -> None:
        with suppress(RuntimeError, OSError):  # the pipe has closed, which `run` is about to find
            self._write(_HEADER.pack(kind, number, credit_bytes or len(data)) + data)

    def open(self, link: socket.socket) -> None:
        """Connect a socket to the other end. The tunnel closes it."""
        self._send(_Kind.OPEN, number := next(self._numbers))
        self._add(number, link)

    async def run(self, accept: Callable[[], Awaitable[socket.socket]] | None = None) -> None:
        """Carry data until the tunnel ends, and then close all connections. `accept` makes each new one's socket.

        Raises TimeoutError if the other end falls silent, and ConnectionError if it breaks the protocol.
        """
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    kind, number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                    if size > _PIECE_BYTES:
                        raise ConnectionError("it sent something that is not Taskyard's")
                    data = b"" if kind == _Kind.CREDIT else await self._reader.readexactly(size)
                if kind == _Kind.MESSAGE:
                    await self.messages.put(data)
                elif kind == _Kind.OPEN:
                    await self._accept(number, accept)
                elif connection := self._connections.get(number):
                    self._take(connection, kind, data, size)
        except asyncio.IncompleteReadError:
            return
        finally:
            for task in self._tasks:
                task.cancel()

    async def _accept(self, number: int, accept: Callable[[], Awaitable[socket.socket]] | None) -> None:
        """Take a connection that the other end has opened, or close it if there are too many."""
        if accept and number not in self._connections and len(self._connections) < _MOST_CONNECTIONS:
            with suppress(OSError):
                self._add(number, await accept())
                return
        self._send(_Kind.CLOSE, number)

    def _take(self, connection: _Connection, kind: int, data: bytes, size: int) -> None:
        """Apply a frame to its connection."""
        if kind == _Kind.CREDIT:
            connection.credit_bytes = min(connection.credit_bytes + size, _WINDOW_BYTES)
            connection.has_credit.set()
            return
        connection.arrived_bytes += len(data) or _HEADER.size
        if connection.arrived_bytes > _WINDOW_BYTES + _PIECE_BYTES:
            raise ConnectionError("it sent more than was asked for")
        connection.arrived.put_nowait(data)

    def _add(self, number: int, link: socket.socket) -> None:
        """Begin to copy between a socket and the tunnel."""

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            del self._connections[number]
            self._send(_Kind.CLOSE, number)
            link.close()

        link.setblocking(False)
        self._connections[number] = _Connection()
        self._tasks.add(task := asyncio.create_task(self._copy(number, link)))
        task.add_done_callback(end)

    async def _copy(self, number: int, link: socket.socket) -> None:
        """Copy in both directions, until the socket or the other end closes the connection."""
        connection = self._connections[number]
        ways = [asyncio.create_task(way(number, connection, link)) for way in (self._forward, self._deliver)]
        try:
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
            await asyncio.wait(ways)

    async def _forward(self, number: int, connection: _Connection, link: socket.socket) -> None:
        """Send what a socket yields to the other end, as fast as that gives credit."""
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(link, _PIECE_BYTES):
                self._send(_Kind.DATA, number, data)
                connection.credit_bytes -= len(data)
                while connection.credit_bytes < _PIECE_BYTES:
                    connection.has_credit.clear()
                    await connection.has_credit.wait()

    async def _deliver(self, number: int, connection: _Connection, link: socket.socket) -> None:
        """Write what arrives to a socket, and give credit for it in whole pieces."""
        owed_bytes = 0
        while data := await connection.arrived.get():
            with suppress(OSError):  # its reader has gone, and `_forward` still has to send its last answer
                await asyncio.get_running_loop().sock_sendall(link, data)
            connection.arrived_bytes -= len(data)
            owed_bytes += len(data)
            if owed_bytes >= _PIECE_BYTES:
                self._send(_Kind.CREDIT, number, credit_bytes=_PIECE_BYTES)
                owed_bytes -= _PIECE_BYTES
