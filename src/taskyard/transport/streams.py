"""Streams on an event loop, which have one interface whether they are sockets or tunnels."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

_MOST_UNREAD_BYTES = 256 * 1024  # beyond this, the peer has to wait


class Stream(ABC):
    """A two-way stream of bytes with back-pressure, for one reader and one writer.

    No method raises when the connection breaks. Reading then ends, and what is written is dropped.
    """

    transport: asyncio.Transport
    _writable: asyncio.Event  # clear while the transport's buffer is full

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Wait for these two with `asyncio.wait`, which does not cancel them.
        self.ended: asyncio.Future[None] = self._loop.create_future()  # nothing more will arrive
        self.gone: asyncio.Future[None] = self._loop.create_future()  # the connection has closed
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._is_paused = False  # the transport is not reading
        self._reader: asyncio.Future[None] | None = None  # wakes the `read` that waits

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send data without blocking. Whoever sends much must also `drain`."""

    @abstractmethod
    def write_eof(self) -> None:
        """Tell the peer that nothing more will be written. Reading goes on."""

    @abstractmethod
    def close(self) -> None:
        """Close the stream, once what was written has been delivered."""

    async def read(self) -> bytes:
        """Return the next piece that has arrived, or b"" at the end."""
        if not self._unread:
            await self.readable()
            if not self._unread:
                return b""
        data = self._unread.popleft()
        self._unread_bytes -= len(data)
        if not self._unread:
            self._resume()
        return data

    async def readable(self) -> None:
        """Wait until `read` would not block."""
        if not self.is_readable:
            self._reader = self._loop.create_future()
            await self._reader

    @property
    def is_readable(self) -> bool:
        """Whether `read` would return at once, with data or with the end."""
        return bool(self._unread) or self.ended.done()

    def unread(self, data: bytes) -> None:
        """Put data back, so that the next `read` returns it."""
        if data:
            self._unread.appendleft(data)
            self._unread_bytes += len(data)

    async def drain(self) -> None:
        """Wait until the peer has taken enough of what was written."""
        if not self.gone.done():
            await self._writable.wait()

    def _feed(self, data: bytes) -> None:
        """Queue a piece that has arrived for the reader."""
        if self.ended.done():
            return
        self._unread.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _MOST_UNREAD_BYTES and not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()
        self._wake()

    def _resume(self) -> None:
        if self._is_paused and not self.transport.is_closing():
            self._is_paused = False
            self.transport.resume_reading()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _end(self) -> None:
        """Record that nothing more will arrive."""
        if not self.ended.done():
            self.ended.set_result(None)
            self._wake()

    def _lose(self) -> None:
        """Record that the connection has closed."""
        self._end()
        self._writable.set()
        if not self.gone.done():
            self.gone.set_result(None)


class SocketStream(Stream, asyncio.Protocol):
    """A stream on a socket. Give the class to the event loop as a protocol factory, or use `take_over`."""

    def __init__(self) -> None:
        super().__init__()
        self._writable = asyncio.Event()
        self._writable.set()
        self._predecessor: asyncio.BaseProtocol | None = None  # had the connection before, and must hear of its close

    @classmethod
    def take_over(cls, transport: asyncio.Transport) -> "SocketStream":
        """Make a stream of a connection that another protocol has served so far."""
        stream = cls()
        stream.transport = transport
        if transport.is_closing():
            stream._lose()
        else:
            stream._predecessor = transport.get_protocol()
            transport.set_protocol(stream)
        return stream

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_eof(self) -> None:
        """Shut the sending side down or, since TLS has no such thing, close a TLS connection."""
        if not self.transport.can_write_eof():
            self.close()
        elif not self.transport.is_closing():
            with suppress(OSError):  # the peer has gone, which the reader is about to find
                self.transport.write_eof()

    def close(self) -> None:
        self._end()
        if not self.transport.is_closing():
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._feed(data)

    def eof_received(self) -> bool:
        self._end()
        return self.transport.can_write_eof()  # whether it can stay open for writing

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lose()
        if self._predecessor:
            self._predecessor.connection_lost(error)


async def splice(one: Stream, other: Stream, allows: Callable[[bytes], bool] | None = None) -> None:
    """Copy each stream to the other until both have ended or one is gone, and then close both.

    `allows` is shown each piece from `one`. If it returns false, that piece is not copied, and `one` is closed.
    """
    copies = {asyncio.create_task(_copy(one, other, allows)): one, asyncio.create_task(_copy(other, one)): other}
    try:
        done, going_on = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        if going_on:  # a peer that has only stopped sending may still want its answer
            await asyncio.wait([*going_on, copies[done.pop()].gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy, stream in copies.items():
            copy.cancel()
            stream.close()


async def _copy(source: Stream, sink: Stream, allows: Callable[[bytes], bool] | None = None) -> None:
    while data := await source.read():
        if allows and not allows(data):
            source.close()
            break
        sink.write(data)
        await sink.drain()
    sink.write_eof()
