"""One leg of a tunnel: a stream on a WebSocket between the server and a client or a worker.

`model/messages/tunnels.py` says how a tunnel is opened. Each message is a MessagePack string of bytes, and an empty
one ends its direction, which TLS by itself could not do.
"""

import asyncio
from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, msgpack

from taskyard.model.errors import BadInput
from taskyard.model.messages import tunnels
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.messages.tunnels import MAX_MESSAGE_BYTES, Verdict
from taskyard.transport import tls
from taskyard.transport.channel import Channel
from taskyard.transport.channel_dialling import open_channel
from taskyard.transport.streams import Stream

T = TypeVar("T")
_decode = msgpack.Decoder(bytes).decode


class Tunnel(Stream):
    """A stream on a WebSocket. Each `write` of up to `MAX_MESSAGE_BYTES` comes out of one `read` at the far end."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self.transport, self._writable = channel, channel.transport, channel.writable
        channel.take = self._take
        channel.ended.add_done_callback(lambda _: self.close())
        self._closing = asyncio.create_task(self._close_after_peer())

    def write(self, data: bytes) -> None:
        for at in range(0, len(data), MAX_MESSAGE_BYTES):
            self._channel.put(data[at : at + MAX_MESSAGE_BYTES])

    def write_eof(self) -> None:
        self._channel.put(b"")

    def close(self) -> None:
        self._channel.close()
        self._end()
        self._resume()  # the peer's answer comes after all that it has sent

    def send(self, message: object) -> None:
        """Write a record as one message."""
        self.write(msgpack.encode(message))

    async def receive(self, kind: type[T]) -> T:
        """Read one message as a record. Raise ConnectionError at the end, and BadInput for any other message."""
        if not (data := await self.read()):
            raise ConnectionResetError("it hung up")
        try:
            return msgpack.decode(data, type=kind)
        except DecodeError as error:
            raise BadInput(f"a tunnel's message is unreadable: {error}. Use the server's release.") from None

    def _take(self, message: bytes) -> None:
        try:
            data = _decode(message)
        except DecodeError:
            self.close()
            return
        if data:
            self._feed(data)
        else:
            self._end()

    async def _close_after_peer(self) -> None:
        """Close the connection once the peer has closed its side. Any sooner, it could lose what it has yet to read."""
        try:
            await self._channel.peer_has_closed.wait()
        finally:
            self.transport.close()
            self._lose()


async def dial(endpoint: Endpoint, path: str, greeting: object) -> Tunnel:
    """Connect to the server, send the first message, and return the tunnel if the server's verdict allows it."""
    channel, address = await open_channel(endpoint, path, lambda message: None)
    if address and (link := channel.transport.get_extra_info("socket")):
        with suppress(OSError):  # it may have closed already
            tls.tune(link, serving=True)  # a reader may pause for as long as it likes
    tunnel = Tunnel(channel)
    try:
        tunnel.send(greeting)
        (await tunnel.receive(Verdict)).check()
    except BaseException:
        tunnel.transport.abort()
        await asyncio.wait([tunnel.gone])
        raise
    return tunnel


async def open_tunnel(endpoint: Endpoint, request: tunnels.Request) -> Tunnel:
    """Open a tunnel as a client. Raise TaskyardError if it is refused, and OSError if no server answers."""
    return await dial(endpoint, tunnels.CLIENT_PATH, request)
