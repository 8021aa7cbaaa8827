"""The server's end of a WebSocket.

ASGI shakes hands, and this then takes the connection over. ASGI would hand each message from task to task, in both
directions, and those hand-overs take as long as placing a task does.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec import msgpack
from starlette.websockets import WebSocket
from websockets.frames import BINARY, CONT, TEXT, Frame
from websockets.protocol import OPEN, SERVER, Protocol

from taskyard.model.wire import MAX_REPORT_BYTES

_PARTING_SECONDS = 10.0
_encode = msgpack.Encoder().encode


class Channel(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, take: Callable[[bytes], None]) -> None:
        self._transport, self._take = transport, take
        self._frames = Protocol(SERVER, max_size=MAX_REPORT_BYTES)
        self._parts: list[bytes] = []
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # raises what `take` raised
        self.peer_has_closed, self.writable = asyncio.Event(), asyncio.Event()
        self.writable.set()
        self._uvicorn = transport.get_protocol()
        if transport.is_closing():
            self._lose_peer()
        else:
            transport.set_protocol(self)

    def put(self, message: object) -> None:
        """It never waits, so a sender of much must heed `writable`. After the end it does nothing."""
        if self._frames.state is OPEN:
            self._frames.send_binary(_encode(message))
            self._flush()

    def close(self, last_words: bytes = b"") -> None:
        """The last words go as text."""
        if self._frames.state is OPEN:
            if last_words:
                self._frames.send_text(last_words)
            self._frames.send_close()
            self._flush()
        self._end()

    def _flush(self) -> None:
        if (data := b"".join(self._frames.data_to_send())) and not self._transport.is_closing():
            self._transport.write(data)

    def _end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def _lose_peer(self) -> None:
        self._end()
        self.peer_has_closed.set()

    def data_received(self, data: bytes) -> None:
        self._frames.receive_data(data)
        self._flush()  # a pong, or the answer to a close
        for frame in self._frames.events_received():
            if isinstance(frame, Frame) and frame.opcode in (BINARY, CONT, TEXT) and not self.ended.done():
                self._parts.append(bytes(frame.data))
                if frame.fin:
                    message, self._parts = b"".join(self._parts), []
                    try:
                        self._take(message)
                    except Exception as error:
                        self.ended.set_exception(error)
        if self._frames.close_rcvd or self._frames.parser_exc:
            self._lose_peer()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lose_peer()
        self._uvicorn.connection_lost(error)


@asynccontextmanager
async def accepted(socket: WebSocket, take: Callable[[bytes], None]) -> AsyncIterator[Channel]:
    """`take` gets each message as it arrives."""
    await socket.accept()
    channel = Channel(socket.state.visit.transport, take)
    try:
        yield channel
    finally:
        channel.close()
    with suppress(TimeoutError):  # a peer that is still sending would lose the last words to a reset
        await asyncio.wait_for(channel.peer_has_closed.wait(), _PARTING_SECONDS)
