"""`taskyard web`: the pages on loopback, for the account that runs it and with that account's credentials."""

import os
import re
import secrets
import socket
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from taskyard.internals.uvicorn import bare_config
from taskyard.model.api import ServerStatus
from taskyard.model.errors import Forbidden, TaskyardError, Unauthorized
from taskyard.model.reporting.reports import METRICS_TYPE
from taskyard.model.text import decode_json, to_bytes
from taskyard.web.app import Site
from taskyard.web.calling import Send
from taskyard.web.peers import identified_peer
from taskyard.web.visiting import Login, Visit


class LoopbackGate:
    """The `Gate` of `taskyard web`. It admits only this account's browser, by a secret in a link."""

    takes_tokens = False

    def __init__(self, send: Send, user: str, is_admin: bool) -> None:
        self.send, self._user, self._is_admin = send, user, is_admin
        self.secret = secrets.token_urlsafe(32)
        self._single_secret = ""

    def single_secret(self) -> str:
        """Make a secret that works for one login. It is for a browser's arguments, which anyone can read."""
        self._single_secret = secrets.token_urlsafe(32)
        return self._single_secret

    def check(self, request: Request) -> None:
        """Refuse a request for another host name, or from another account."""
        # Any port, as a tunnel's may differ. Any other name is a site that has pointed its DNS at loopback.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", request.headers.get("host", "")):
            raise Forbidden("this page answers only as 127.0.0.1 or localhost. Use one of those names.")
        # A browser sends its cookie to every port of a host, so another account may well have been sent it.
        if identified_peer(request).account not in (0, os.geteuid()):
            raise Forbidden("this page is for the account that started it. Run `taskyard web` yourself.")

    async def log_in(self, request: Request, secret: str) -> Login:
        """Accept the single-use secret, which this spends, or the lasting one. Raise `Unauthorized` for any other."""
        if self._single_secret and secrets.compare_digest(to_bytes(secret), self._single_secret.encode()):
            self._single_secret = ""
        elif not secrets.compare_digest(to_bytes(secret), self.secret.encode()):
            raise Unauthorized("that link has been used, or is from an earlier `taskyard web`.")
        return Login(self._user, self._is_admin)

    def sender(self, request: Request, login: Login) -> Send:
        return self.send


def application(gate: LoopbackGate) -> Starlette:
    """Build the application: the pages, `/metrics` and `/healthz`."""

    async def health(request: Request) -> Response:
        with suppress(TaskyardError):
            if not decode_json(await gate.send("GET", "/server", b""), ServerStatus).problem:
                return PlainTextResponse("ok\n")
        return PlainTextResponse("failing\n", 503)

    async def metrics(visit: Visit) -> Response:
        return Response(await visit.send("GET", "/metrics", b""), media_type=METRICS_TYPE)

    site = Site(gate)
    return Starlette(
        routes=[
            *site.routes(),
            site.page("GET", "/metrics", metrics),
            Route("/healthz", site.guarded(health)),
            Route("/{rest:path}", site.missing(), methods=["GET", "POST"]),
        ]
    )


def serve(gate: LoopbackGate, listener: socket.socket) -> None:
    """Serve the pages on `listener` until the process is interrupted."""
    config = bare_config(
        application(gate),
        http="httptools",
        ws="none",
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([listener])
