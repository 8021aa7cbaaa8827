"""A service's stable address on the server, `/services/OWNER/NAME/`, for requests that carry a token.

It shares its origin with the pages, so nothing of a service may act there. Only the Authorization header lets a
request in, which a browser never sends by itself. No token or cookie reaches the service, it can set no cookie, its
content is sandboxed, and its redirects stay under its address.
"""

import asyncio
import posixpath
import re
from contextlib import suppress
from urllib.parse import quote, urljoin, urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from taskyard.model.api import Problem
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.reporting.services import ADDRESS_PREFIX
from taskyard.model.text import encode_json
from taskyard.server.auth.access import Access
from taskyard.server.auth.rules import Rule, check_role
from taskyard.server.services.messages import BrokenMessage, Head, Headers, MessageReader
from taskyard.server.services.relay import NoResponse, relay
from taskyard.server.services.router import Router, ServiceBackend
from taskyard.transport.streams import SocketStream, Stream, splice

PATH = ADDRESS_PREFIX + "/{owner}/{name}{rest:path}"
_KEPT_FROM_SERVICES = frozenset(
    b"authorization proxy-authorization cookie taskyard-worker-key x-forwarded-prefix expect".split()
)
_KEPT_FROM_CLIENTS = frozenset(
    b"set-cookie clear-site-data service-worker-allowed strict-transport-security alt-svc refresh nel report-to"
    b" reporting-endpoints taskyard-servers taskyard-protocol".split()
)
_OF_ONE_CONNECTION = frozenset((b"connection", b"keep-alive", b"upgrade"))
_SANDBOX = [(b"content-security-policy", b"sandbox"), (b"x-content-type-options", b"nosniff")]


def address_of(server_address: str, owner: str, name: str) -> str:
    """Return a service's stable address on the server at this HOST:PORT."""
    return f"https://{server_address}{ADDRESS_PREFIX}/{quote(owner, safe='@')}/{name}/"


def address_routes(access: Access, router: Router) -> list[BaseRoute]:
    """Return the routes of the stable addresses, for requests of any method and for WebSockets."""
    application = _Addresses(access, router)
    return [Route(PATH, application), WebSocketRoute(PATH, application)]


class _Addresses:
    """The ASGI application behind the stable addresses."""

    def __init__(self, access: Access, router: Router) -> None:
        self._access, self._router = access, router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["state"]["visit"]
        try:
            check_role(Rule.USER, caller := await self._access.identify(HTTPConnection(scope)))
            backend = ServiceBackend(
                self._router, (scope["path_params"]["owner"], scope["path_params"]["name"]), caller
            )
            visitor = _Visitor(scope, receive, send)
            if scope["type"] == "http":
                await relay(backend, visitor.request, visitor)
            else:
                await visitor.upgrade(backend)
        except TaskyardError as error:
            await Response(encode_json(Problem(str(error))), error.http_status, None, "application/json")(
                scope, receive, send
            )
            if scope["type"] != "http":
                visit.turn_away()
        except (BrokenMessage, asyncio.CancelledError):  # the latter as the server ends
            visit.hang_up()  # so that the client sees that its response is cut off
            while (await receive())["type"] not in ("http.disconnect", "websocket.disconnect"):
                pass


class _Visitor:
    """One request to a stable address. It is a `relay.Visitor`."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._has_more_body = True
        parts = scope["raw_path"].split(b"/", 4)
        if len(parts) < 4 or b"%2f" in b"".join(parts[:4]).lower():
            raise BadInput(f"a service's address is {ADDRESS_PREFIX}/OWNER/NAME/. Write its slashes plainly.")
        self._prefix = b"/".join(parts[:4])
        target = b"/" + b"".join(parts[4:]) + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        dropped = _KEPT_FROM_SERVICES | _OF_ONE_CONNECTION if scope["type"] == "http" else _KEPT_FROM_SERVICES
        headers = [header for header in scope["headers"] if header[0] not in dropped]
        headers.append((b"x-forwarded-prefix", self._prefix))
        self.request = Head(headers, scope.get("method", "GET").encode(), target)

    async def read_body(self) -> bytes:
        while self._has_more_body:
            if (message := await self._receive())["type"] != "http.request":
                raise BrokenMessage("the client hung up")
            self._has_more_body = message.get("more_body", False)
            if piece := message.get("body"):
                return bytes(piece)
        return b""

    async def watch(self, upstream: Stream) -> None:
        await self._receive()  # after the body, only the hang-up can come
        upstream.close()

    async def respond(self, head: Head, body: MessageReader | None) -> None:
        if not 200 <= head.status <= 599:
            raise NoResponse(f"the service answered with status {head.status}, which cannot be passed on.")
        headers = self._screened(head.headers, _OF_ONE_CONNECTION | {b"transfer-encoding"})
        if head.status in (204, 304):
            headers = [header for header in headers if header[0] != b"content-length"]
        await self._send({"type": "http.response.start", "status": head.status, "headers": headers})
        while body and (piece := await body.piece()):
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def upgrade(self, backend: ServiceBackend) -> None:
        """Pass a WebSocket's handshake on and, if the service accepts it, join the two connections."""
        lease = await backend.lease(for_request=False)
        try:
            lease.stream.write(self.request.encoded())
            try:
                response = await MessageReader(lease.stream, of_requests=False).head()
            except BrokenMessage as error:
                raise NoResponse(f"the service gave no response: {error}.") from None
            if response.status != 101:
                refusal = NoResponse(f"the service refused the WebSocket, with status {response.status}.")
                refusal.http_status = response.status if response.status in (401, 403, 404) else refusal.http_status
                raise refusal
            response.headers = self._screened(response.headers, frozenset())
            visit = self._scope["state"]["visit"]
            client = SocketStream.take_over(visit.transport)
            if not client.gone.done():
                visit.read_on()
                client.write(response.encoded())
                await splice(client, lease.stream)
        finally:
            lease.release()
        while (await self._receive())["type"] != "websocket.disconnect":  # or uvicorn would answer with an error
            pass

    def _screened(self, headers: Headers, dropped: frozenset[bytes]) -> Headers:
        """Return a response's headers without those that could act on the server's origin, and with the sandbox."""
        kept = list(_SANDBOX)
        for name, value in headers:
            if (name := name.lower()) == b"location":
                with suppress(ValueError):  # it is no address
                    kept.append((name, self._confined(value.decode("latin-1")).encode("latin-1")))
            elif name not in _KEPT_FROM_CLIENTS and name not in dropped:
                kept.append((name, value))
        return kept

    def _confined(self, location: str) -> str:
        """Put a redirect to this host under the service's address, since a client follows it with its token."""
        host = HTTPConnection(self._scope).headers.get("host", "")
        location = re.sub("[\t\r\n]", "", location)  # first, since every reader of addresses drops these
        plain = re.sub("%2e", ".", location.replace("\\", "/"), flags=re.IGNORECASE)
        url = urlsplit(urljoin(f"https://{host}{self.request.target.decode('latin-1')}", plain))
        if url.hostname and url.hostname != urlsplit(f"//{host}").hostname and re.fullmatch(r"[\w.:-]+", url.hostname):
            return url.geturl()
        prefix = self._prefix.decode("latin-1")
        path = posixpath.normpath("/" + url.path.lstrip("/")).rstrip("/") + "/" * url.path.endswith("/")
        path = path if path.startswith(prefix + "/") else prefix + (path or "/")
        return url._replace(scheme="", netloc="", path=path).geturl()
