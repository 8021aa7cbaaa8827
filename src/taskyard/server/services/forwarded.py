"""Serve one connection that `taskyard forward` carries.

HTTP is passed on request by request, so that a connection which is kept alive follows a service's replicas. Any other
protocol, and a connection that is upgraded, stays with one replica.
"""

import asyncio
import re
from contextlib import suppress
from http import HTTPStatus

from taskyard.model.api import Problem
from taskyard.model.errors import BadInput, Forbidden, TaskyardError
from taskyard.model.messages.tunnels import Port
from taskyard.model.messages.wire import Key
from taskyard.model.text import encode_json
from taskyard.server.services.messages import BrokenMessage, Head, MessageReader
from taskyard.server.services.relay import Backend, Lease, relay
from taskyard.server.streams.tunnels import Tunnels
from taskyard.transport.streams import Stream, splice

_SILENT_SECONDS = 0.25  # a client that says nothing for this long may be waiting for the service to speak first
_IS_HTTP = re.compile(rb"[A-Za-z-]{3,} /[!-~]*(?: HTTP/1\.|\Z)").match
_IS_WEBSOCKET = re.compile(rb"websocket", re.IGNORECASE).search
_IS_LOOPBACK = re.compile(rb"(127\.0\.0\.1|([\w-]+\.)*localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE).fullmatch
_IS_OUR_COOKIE = re.compile(rb"\s*(__Host-)?taskyard(-[0-9]+)?=").match


async def serve(client: Stream, backend: Backend) -> None:
    """Pass all that a client sends to the backend, and the answers back, until either side is done."""
    serving = asyncio.create_task(_serve(client, backend))
    try:
        await asyncio.wait([serving, client.gone], return_when=asyncio.FIRST_COMPLETED)
        if not serving.done():  # what it sent before it closed is still to be delivered
            await asyncio.wait([serving], timeout=_SILENT_SECONDS)
        if serving.done():
            serving.result()
    finally:
        serving.cancel()


async def _serve(client: Stream, backend: Backend) -> None:
    """Find out from the first bytes whether the client speaks HTTP, and serve it by request or as a plain stream."""
    with suppress(TimeoutError):
        await asyncio.wait_for(client.readable(), _SILENT_SECONDS)
    if client.ended.done() and not await _peek(client):
        return
    if not (client.is_readable and _IS_HTTP(await _peek(client))):
        with suppress(TaskyardError):  # in an unknown protocol, all that can be said is to hang up
            if await _serve_stream(client, await backend.lease(for_request=False)):
                return
        if not (client.is_readable and _IS_HTTP(await _peek(client))):
            return
    await _Connection(client, backend).serve()


async def _peek(stream: Stream) -> bytes:
    """Return the next piece of a stream without consuming it."""
    stream.unread(data := await stream.read())
    return data


async def _serve_stream(client: Stream, lease: Lease) -> bool:
    """Join the client to one connection and return True, unless the client speaks first and speaks HTTP."""
    either = [asyncio.create_task(each.readable()) for each in (client, lease.stream)]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if client.is_readable and _IS_HTTP(await _peek(client)):  # as a browser does, which connects in advance
            return False
        await splice(client, lease.stream, _RequestWatch().allows)
        return True
    finally:
        for each in either:
            each.cancel()
        lease.release()


class _RequestWatch:
    """Stops a client that begins an HTTP request on a connection whose bytes are passed on as they are.

    A browser would add the cookie of Taskyard's pages. A service can bring that about with an unusual method, by
    speaking first, or by answering a WebSocket's handshake with a demand for a password.
    """

    def __init__(self) -> None:
        self._start: bytes | None = b""  # of the first line, with each word cut short; None once it is no request

    def allows(self, data: bytes) -> bool:
        """Whether the client's next piece may pass."""
        if self._start is None:
            return True
        start, self._start = self._start + data, None
        if re.fullmatch(rb"[!-~]*(?: (?:/[!-~]*(?: [!-~]*)?)?)?", start):
            self._start = b" ".join(word[:8] for word in start.split(b" "))
        return re.match(rb"[!-~]+ /[!-~]* HTTP/1\.", start) is None


class _Connection:
    """A client's HTTP connection. For each of its requests, it is the `relay.Visitor`."""

    def __init__(self, client: Stream, backend: Backend) -> None:
        self._client, self._backend = client, backend
        self._requests = MessageReader(client, of_requests=True)
        self.read_body = self._requests.piece

    async def serve(self) -> None:
        """Serve requests until the connection ends. If one cannot be passed on, answer it with the cause."""
        try:
            while await self._serve_request():
                pass
        except BrokenMessage:  # the client sees that its response is cut off
            pass
        except TaskyardError as error:
            status, body = HTTPStatus(error.http_status), encode_json(Problem(str(error)))
            headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
            head = Head([*headers, (b"Connection", b"close")], status=status, reason=status.phrase.encode())
            self._client.write(head.encoded() + body)

    async def _serve_request(self) -> bool:
        """Serve one request, and return whether another may follow."""
        try:
            request = await self._requests.head()
        except BrokenMessage as error:
            if self._client.ended.done():
                return False
            raise BadInput(f"this request cannot be passed on: {error}.") from None
        _screen(request)
        if request.is_upgrade:
            lease = await self._backend.lease(for_request=False)
            try:
                lease.stream.write(request.encoded())
                is_websocket = any(name.lower() == b"upgrade" and _IS_WEBSOCKET(to) for name, to in request.headers)
                await splice(self._client, lease.stream, _RequestWatch().allows if is_websocket else None)
            finally:
                lease.release()
            return False
        if request.take(b"expect"):
            self._client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await relay(self._backend, request, self)

    async def watch(self, upstream: Stream) -> None:
        await asyncio.wait([self._client.ended])
        upstream.write_eof()  # the client may still want its response

    async def respond(self, head: Head, body: MessageReader | None) -> None:
        unsent = [head.encoded()]
        while body:
            if not body.has_parsed:
                self._client.write(b"".join(unsent))
                unsent = []
                await self._client.drain()
            unsent.append(head.framed(piece := await body.piece()))
            if not piece:
                break
        self._client.write(b"".join(unsent))


def _screen(request: Head) -> None:
    """Refuse a request for another host name, and remove the cookie of Taskyard's pages.

    Any other name is that of a site which has pointed its DNS at loopback. A browser sends a host's cookies to all of
    its ports.
    """
    for at, (name, value) in enumerate(request.headers):
        if (lower := name.lower()) == b"host" and not _IS_LOOPBACK(value):
            raise Forbidden("`taskyard forward` answers only as 127.0.0.1 or localhost. Use one of those names.")
        if lower == b"cookie":
            others = (each for each in value.split(b";") if not _IS_OUR_COOKIE(each))
            request.headers[at] = name, b";".join(others).strip()


class PortBackend:
    """One port beside one attempt, for one client's connection. It is a `relay.Backend`, and its own `relay.Lease`."""

    may_resend = False

    def __init__(self, tunnels: Tunnels, key: Key, port: Port, first: Stream) -> None:
        self._tunnels, self._key, self._port = tunnels, key, port
        self.stream = first
        self._is_unused = True  # until its first use, data on the stream is a greeting, and no sign of a fault
        self._is_open = True

    async def lease(self, *, for_request: bool, is_resend: bool = False) -> "PortBackend":
        if self.stream.is_readable and (for_request or not self._is_unused):
            self.release()
        if not self._is_open:
            self.stream = await self._tunnels.open(self._key, self._port)
        self._is_open, self._is_unused = True, False
        return self

    def release(self, *, is_reusable: bool = False, has_failed: bool = False) -> None:
        if not is_reusable:
            self._is_open = False
            self.stream.close()
