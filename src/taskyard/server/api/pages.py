"""The routes outside the API: `/healthz`, `/metrics` and, on a server with --listen, the pages."""

from functools import partial
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Match, Route, Router
from starlette.types import Message, Scope

from taskyard.model.api import Problem
from taskyard.model.errors import BadInput, Forbidden, Unauthorized, error_for
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.protocol import API
from taskyard.model.text import decode_json
from taskyard.server.api.routing import Server
from taskyard.server.auth.rules import Rule, check_role
from taskyard.web.calling import Send
from taskyard.web.visiting import Login


def page_routes(server: Server, api_routes: list[Route], with_pages: bool) -> list[Route]:
    """Return the routes outside the API."""

    async def health(request: Request) -> Response:
        """Say whether the server can save anything. Anyone may ask, so it says no more than that."""
        return PlainTextResponse("failing\n", 503) if server.loop.problem else PlainTextResponse("ok\n")

    (metrics,) = (route for route in api_routes if route.path == f"{API}/metrics")
    found = [Route("/healthz", health), Route("/metrics", metrics.endpoint)]
    if with_pages:
        from taskyard.web.app import Site

        site = Site(TokenGate(server, Router(api_routes, redirect_slashes=False)))
        found += [*site.routes(), _ForBrowsers("/{rest:path}", site.missing())]
    return found


class _ForBrowsers(Route):
    """A route that matches only a browser's request for a page, and leaves all others to the API's own errors."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_for_a_page = scope["type"] == "http" and scope["method"] == "GET" and not scope["path"].startswith(API)
        if is_for_a_page and "text/html" in Headers(scope=scope).get("accept", ""):
            return super().matches(scope)
        return Match.NONE, {}


class TokenGate:
    """Lets the pages call the API's own routes, in this process, with their visitor's token."""

    takes_tokens = True

    def __init__(self, server: Server, api: Router) -> None:
        self._server, self._api = server, api

    def check(self, request: Request) -> None:
        """Accept any host name. A session is good only under the name by which it logged in."""

    async def log_in(self, request: Request, secret: str) -> Login:
        """Check a visitor's token or join string, and return who they are."""
        try:
            token = parse_endpoint(secret).token if secret.startswith("taskyard:") else secret
            check_role(Rule.USER, caller := await self._server.access.identify(request, token))
        except (BadInput, Forbidden) as refusal:
            raise Unauthorized(str(refusal)) from None
        return Login(caller.user, caller.is_admin, token)

    def sender(self, request: Request, login: Login) -> Send:
        """Return the function through which a page calls the API as this visitor."""
        return partial(self._send, request, login.token)

    async def _send(self, request: Request, token: str, method: str, target: str, body: bytes) -> bytes:
        """Call one of the API's routes without a connection, and return its body or raise its error."""
        path, _, query = target.partition("?")
        scope = {
            "type": "http",
            "method": method,
            "path": API + unquote(path),
            "query_string": query.encode(),
            "headers": [(b"authorization", f"Bearer {token}".encode())],
            "state": request.scope["state"],
        }
        answer: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def send(message: Message) -> None:
            answer.append(message)

        await self._api(scope, receive, send)
        status, content = answer[0]["status"], b"".join(message["body"] for message in answer[1:])
        if status != 200:
            raise error_for(status, decode_json(content, Problem).error)
        return content
