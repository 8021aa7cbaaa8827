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
        self._frames = Protocol(side, max_size=most_bytes)  # encodes and decodes the WebSocket's frames
        self._parts: list[bytes] = []  # the frames so far of a message that has not arrived whole
        self._flushing: asyncio.TimerHandle | None = None  # set while a message waits for the next to join it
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
            self._frames.send_binary(_encode(message))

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
        if (data := b"".join(self._frames.data_to_send())) and not self.transport.is_closing():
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
        """Decode the frames that have arrived, answer control frames, and deliver each complete message."""
        self._frames.receive_data(data)
        for frame in self._frames.events_received():
            if not isinstance(frame, Frame) or frame.opcode not in DATA_OPCODES:
                self._ponged.set()
                self.flush()  # a pong, or the answer to a close
            elif not self.ended.done():
                self._parts.append(bytes(frame.data))
                if frame.fin:
                    message, self._parts = b"".join(self._parts), []
                    try:
                        self.take(message)
                    except Exception as error:
                        self.ended.set_exception(error)
        if self._frames.close_rcvd or self._frames.parser_exc:
            self.flush()
            self._lose_peer()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lose_peer()
        self._predecessor.connection_lost(error)
