"""Pass one HTTP request to a backend, and its response back."""

import asyncio
from contextlib import suppress
from typing import Protocol

from taskyard.model.errors import TaskyardError
from taskyard.server.services.messages import BrokenMessage, Head, MessageReader
from taskyard.transport.streams import Stream

_MOST_KEPT_BYTES = 1024 * 1024  # a body up to this size is kept, so that its request can be sent again
_IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE")


class NoResponse(TaskyardError):
    """A request was sent, and its connection broke before a response came."""

    http_status = 502


class Lease(Protocol):
    """The use of one connection to a backend."""

    stream: Stream
    may_resend: bool  # any request may be sent again if this connection breaks

    def release(self, *, is_reusable: bool = False, has_failed: bool = False) -> None:
        """End the use. A connection that is not reusable is closed."""


class Backend(Protocol):
    """Where requests go: the replicas of a service, or one port of a task."""

    async def lease(self, *, for_request: bool, is_resend: bool = False) -> Lease:
        """Return a connection for one request or else for a whole stream, or raise TaskyardError."""


class Visitor(Protocol):
    """The client's side of one request."""

    async def read_body(self) -> bytes:
        """Return the next piece of the request's body, or b"" at its end. Raise BrokenMessage if it is cut off."""

    async def watch(self, upstream: Stream) -> None:
        """Wait until the client has hung up, and pass that on."""

    async def respond(self, head: Head, body: MessageReader | None) -> None:
        """Send the client a response."""


async def relay(backend: Backend, request: Head, visitor: Visitor) -> bool:
    """Serve one request, and return whether both it and its response were read to their ends and allow another.

    A request whose connection breaks before the response is sent once more, if that is safe. Raise TaskyardError if
    there is no response, and BrokenMessage if either body is cut off.
    """
    pieces, is_whole = [request.encoded()], not request.is_chunked and (request.length or 0) <= _MOST_KEPT_BYTES
    while is_whole and (piece := await visitor.read_body()):
        pieces.append(piece)
    start = b"".join(pieces)
    exchange = _Exchange(await backend.lease(for_request=True), request, visitor, is_whole)
    try:
        return await exchange.run(start)
    except NoResponse:
        if not exchange.may_resend:
            raise
    return await _Exchange(await backend.lease(for_request=True, is_resend=True), request, visitor, is_whole).run(start)


class _Exchange:
    """One try of a request on one connection."""

    def __init__(self, lease: Lease, request: Head, visitor: Visitor, is_whole: bool) -> None:
        self._lease, self._request, self._visitor = lease, request, visitor
        self._is_sent = is_whole  # all of the request has been written
        self.may_resend = is_whole and (lease.may_resend or request.method in _IDEMPOTENT)

    async def run(self, start: bytes) -> bool:
        """Send the request from its `start`, pass the response on, and release the connection. See `relay`."""
        upstream, is_clean, has_failed = self._lease.stream, False, False
        upstream.write(start)
        following = asyncio.create_task(self._follow_visitor(upstream))
        reader = MessageReader(upstream, of_requests=False)
        try:
            try:
                response = await reader.head()
            except BrokenMessage as error:
                has_failed = not following.done()
                self.may_resend &= has_failed
                raise NoResponse(f"the service gave no response: {error}. See its output in `taskyard logs`.") from None
            has_body = self._request.method != b"HEAD" and response.status not in (101, 204, 304)
            await self._visitor.respond(response, reader if has_body else None)
            is_clean = self._is_sent and self._request.keeps_alive and response.keeps_alive and response.status != 101
            return is_clean
        finally:
            is_reusable = is_clean and has_body and not (following.done() or reader.has_parsed)
            following.cancel()
            self._lease.release(is_reusable=is_reusable, has_failed=has_failed)

    async def _follow_visitor(self, upstream: Stream) -> None:
        """Send what is left of the request while the response may already come, and then watch for a hang-up."""
        with suppress(BrokenMessage):
            while not self._is_sent:
                piece = await self._visitor.read_body()
                upstream.write(self._request.framed(piece))
                self._is_sent = not piece
                await upstream.drain()
            await self._visitor.watch(upstream)
            return
        upstream.close()
