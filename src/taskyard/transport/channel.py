"""One end of a WebSocket, on an event loop.

uvicorn or `websockets` does the handshake, and a `Channel` then takes over the connection. Those libraries pass each
message from one asyncio task to another, in both directions, which takes as long as placing a task does.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from msgspec import msgpack
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import OPEN, Protocol, Side

from taskyard.transport import frames

_JOINING_SECONDS = 0.002
_PARTING_SECONDS = {Side.SERVER: 10.0, Side.CLIENT: 0.5}
_encode = msgpack.Encoder().encode


class Channel(asyncio.Protocol):
    """An open WebSocket that sends objects as MessagePack, and passes each message that arrives to a callback."""

    def __init__(
        self, transport: asyncio.Transport, side: Side, most_bytes: int, take: Callable[[bytes], None]
    ) -> None:
        """Take over a connection on which the peer has sent nothing since the handshake.

        `take` is called with each message as it arrives, and may be replaced. `most_bytes` limits a message's size.
        """
        self.transport, self.take = transport, take
        self._is_client, self._most_bytes = side is Side.CLIENT, most_bytes
        self._frames = Protocol(side, max_size=most_bytes)  # for the frames that `frames.py` leaves out
        self._head = b""  # the first bytes of a frame, while they are too few to tell its length
        self._missing_bytes = 0  # of the frame of which `_frames` has the beginning
        self._parts: list[bytes] = []  # the frames so far of a message that has not arrived whole
        self._waiting: list[bytes] = []  # the frames that wait for the next message to join them
        self._flushing: asyncio.TimerHandle | None = None  # set while they wait for a moment only
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # raises what `take` raised
        self.peer_has_closed = asyncio.Event()  # set once the peer has closed its side, or vanished
        self._ponged = asyncio.Event()
        self.writable = asyncio.Event()  # clear while the transport's buffer is full
        self.writable.set()
        self._predecessor = transport.get_protocol()  # the library's protocol, which must hear of the close
        if transport.is_closing():
            self._lose_peer()
        else:
            transport.set_protocol(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the connection, after waiting a little for the peer to close its side.

        A peer that is still sending would otherwise lose our last messages to a reset.
        """
        self.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.peer_has_closed.wait(), 0 if kind else _PARTING_SECONDS[self._frames.side])
        finally:
            if self.peer_has_closed.is_set():
                self.transport.close()
            else:
                self.transport.abort()

    def put(self, message: object, *, may_wait: bool = False) -> None:
        """Send a message without blocking, or drop it if the channel has closed.

        Whoever sends much must wait for `writable`. With `may_wait`, the message waits a moment for the next one to
        join it, which wakes the peer once for both.
        """
        self.hold(message)
        if not may_wait:
            self.flush()
        elif self._flushing is None:
            self._flushing = asyncio.get_running_loop().call_later(_JOINING_SECONDS, self.flush)

    def hold(self, message: object) -> None:
        """Keep a message back until the next one is sent, or until `flush` is called."""
        if self._frames.state is OPEN:
            self._waiting.append(frames.encode(_encode(message), masked=self._is_client))

    async def ping(self) -> None:
        """Send a ping, and wait until it is answered."""
        self._ponged.clear()
        if self._frames.state is OPEN:
            self._frames.send_ping(b"")
            self.flush()
        await self._ponged.wait()

    def close(self, last_words: bytes = b"") -> None:
        """Begin to close the WebSocket, after sending `last_words` as a text message if there are any."""
        if self._frames.state is OPEN:
            if last_words:
                self._frames.send_text(last_words)
            self._frames.send_close()
            self.flush()
        self._end()

    def flush(self) -> None:
        """Write the frames that are ready to the transport."""
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        data, self._waiting = b"".join(self._waiting + self._frames.data_to_send()), []
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def _end(self) -> None:
        """Complete `ended`, after which no more messages are delivered."""
        if not self.ended.done():
            self.ended.set_result(None)

    def _lose_peer(self) -> None:
        """Record that the peer has closed or vanished."""
        self._end()
        self.peer_has_closed.set()

    def data_received(self, data: bytes) -> None:
        """Split what has arrived into frames, and deliver each complete message."""
        data, self._head, at = self._head + data, b"", 0
        while at < len(data):
            if self._missing_bytes:
                stop = at + self._missing_bytes
            elif span := frames.payload_span(data, at):
                start, stop = span
                is_usual = stop - start <= self._most_bytes and not self._parts
                if is_usual and (message := frames.decode(data, at, *span, masked=not self._is_client)) is not None:
                    self._deliver(message)
                    at = stop
                    continue
            else:
                self._head = data[at:]
                return
            self._missing_bytes = max(stop - len(data), 0)
            self._receive_other(data[at:stop])
            at = stop

    def _receive_other(self, data: bytes) -> None:
        """Have `websockets` decode a frame or a part of one. Answer a control frame, or deliver a complete message."""
        self._frames.receive_data(data)
        for frame in self._frames.events_received():
            if not isinstance(frame, Frame) or frame.opcode not in DATA_OPCODES:
                self._ponged.set()
                self.flush()  # a pong, or the answer to a close
            elif not self.ended.done():
                self._parts.append(bytes(frame.data))
                if frame.fin:
                    message, self._parts = b"".join(self._parts), []
                    self._deliver(message)
        if self._frames.close_rcvd or self._frames.parser_exc:
            self.flush()
            self._lose_peer()

    def _deliver(self, message: bytes) -> None:
        """Pass a message to the callback, unless the channel has ended."""
        if not self.ended.done():
            try:
                self.take(message)
            except Exception as error:
                self.ended.set_exception(error)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lose_peer()
        self._predecessor.connection_lost(error)
