"""One end of a WebSocket, on an event loop.

uvicorn or `websockets` shakes hands, and this then takes the connection over. They would hand each message from task to
task, in both directions, and those hand-overs take as long as placing a task does.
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
    def __init__(
        self, transport: asyncio.Transport, side: Side, most_bytes: int, take: Callable[[bytes], None]
    ) -> None:
        """The peer must have sent nothing since the handshake. `take` gets each message as it arrives."""
        self.transport, self.take = transport, take
        self._frames = Protocol(side, max_size=most_bytes)
        self._parts: list[bytes] = []
        self._flushing: asyncio.TimerHandle | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # raises what `take` raised
        self._peer_has_closed, self._ponged, self.writable = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.writable.set()
        self._predecessor = transport.get_protocol()
        if transport.is_closing():
            self._lose_peer()
        else:
            transport.set_protocol(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """It lingers, since a peer that is still sending would lose the last messages to a reset."""
        self.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._peer_has_closed.wait(), 0 if kind else _PARTING_SECONDS[self._frames.side])
        finally:
            self.transport.close() if self._peer_has_closed.is_set() else self.transport.abort()

    def put(self, message: object, *, may_wait: bool = False) -> None:
        """It never blocks, so a sender of much must heed `writable`. After the end it does nothing.

        A message that may wait gives the next one a moment to join it, which wakes the peer once for both.
        """
        if self._frames.state is OPEN:
            self._frames.send_binary(_encode(message))
            if not may_wait:
                self._flush()
            elif self._flushing is None:
                self._flushing = asyncio.get_running_loop().call_later(_JOINING_SECONDS, self._flush)

    async def ping(self) -> None:
        """Until it is answered."""
        self._ponged.clear()
        if self._frames.state is OPEN:
            self._frames.send_ping(b"")
            self._flush()
        await self._ponged.wait()

    def close(self, last_words: bytes = b"") -> None:
        """The last words go as text."""
        if self._frames.state is OPEN:
            if last_words:
                self._frames.send_text(last_words)
            self._frames.send_close()
            self._flush()
        self._end()

    def _flush(self) -> None:
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        if (data := b"".join(self._frames.data_to_send())) and not self.transport.is_closing():
            self.transport.write(data)

    def _end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def _lose_peer(self) -> None:
        self._end()
        self._peer_has_closed.set()

    def data_received(self, data: bytes) -> None:
        self._frames.receive_data(data)
        for frame in self._frames.events_received():
            if not isinstance(frame, Frame) or frame.opcode not in DATA_OPCODES:
                self._ponged.set()
                self._flush()  # a pong, or the answer to a close
            elif not self.ended.done():
                self._parts.append(bytes(frame.data))
                if frame.fin:
                    message, self._parts = b"".join(self._parts), []
                    try:
                        self.take(message)
                    except Exception as error:
                        self.ended.set_exception(error)
        if self._frames.close_rcvd or self._frames.parser_exc:
            self._flush()
            self._lose_peer()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lose_peer()
        self._predecessor.connection_lost(error)
