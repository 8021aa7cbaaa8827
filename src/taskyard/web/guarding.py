"""Protect the pages from other sites, with origin checks, session cookies and security headers."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from taskyard.model.errors import BadInput, Forbidden, TooLarge, Unauthorized
from taskyard.web.peers import Peer, identified_peer
from taskyard.web.visiting import Login

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin would be null
    "X-Content-Type-Options": "nosniff",
}
_SESSION_SECONDS = 7 * 86400
_SESSIONS_OF_A_USER = 32
_FORM_BYTES = 8192
_FORM_SECONDS = 30


def check_origin(request: Request) -> None:
    """Refuse a request from another site, unless it merely follows a link.

    SameSite cookies are not enough, since they treat all ports of a host as one site.
    """
    headers = request.headers
    own = f"{request.scope['scheme']}://{headers.get('host')}"
    reads = request.method in ("GET", "HEAD")
    is_link = reads and headers.get("sec-fetch-mode") == "navigate" and headers.get("sec-fetch-dest") == "document"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if headers.get("origin", own if reads else None) != own or (is_foreign and not is_link):
        raise Forbidden("this request did not come from Taskyard's own page. Open that page, and try there.")


async def form(request: Request) -> dict[str, str]:
    """Read a posted form, and return the fields that are not empty."""
    body = b""
    try:
        async with asyncio.timeout(_FORM_SECONDS):  # anyone can send the login form
            async for part in request.stream():
                if len(body := body + part) > _FORM_BYTES:
                    raise TooLarge("the form is past the limit of 8K. Shorten what you typed.")
    except TimeoutError:
        raise BadInput("the form did not arrive in time. Send it again.") from None
    return {name: value.strip() for name, value in parse_qsl(body.decode(errors="replace")) if value.strip()}


@dataclass(slots=True)
class _Session:
    """One browser's login. It is valid only for the same Host header and peer, until the Unix time `ends_at`."""

    login: Login
    host: str
    peer: Peer
    ends_at: float


class Sessions:
    """The logins of browsers, kept in memory.

    A cookie is a random name for a session, so it is good for these pages alone, and never for the API. A browser
    also sends it to every other port of the host. So it works only from the address and account that logged in.
    """

    def __init__(self) -> None:
        self._by_secret: dict[str, _Session] = {}  # oldest first

    def open(self, request: Request, response: Response, login: Login) -> None:
        """Start a session, and set its cookie. A user with too many sessions loses the oldest."""
        session = _Session(
            login, request.headers.get("host", ""), identified_peer(request), time.time() + _SESSION_SECONDS
        )
        own = [secret for secret, other in self._by_secret.items() if other.login.user == login.user]
        if len(own) >= _SESSIONS_OF_A_USER:
            del self._by_secret[own[0]]
        secret = secrets.token_urlsafe(32)
        self._by_secret[secret] = session
        response.set_cookie(_cookie(request), secret, secure=request.url.is_secure, httponly=True, samesite="lax")

    def find(self, request: Request) -> Login | None:
        """Return the login that the request's cookie stands for, if it has not expired."""
        session = self._by_secret.get(request.cookies.get(_cookie(request), ""))
        if session is None or session.host != request.headers.get("host") or time.time() >= session.ends_at:
            return None
        if session.peer != identified_peer(request):
            raise Unauthorized("this login was made from another address or account. Log in again.")
        return session.login

    def close(self, request: Request, response: Response) -> None:
        """End the request's session, and delete its cookie."""
        if self.find(request):
            del self._by_secret[request.cookies[_cookie(request)]]
        response.delete_cookie(_cookie(request), secure=request.url.is_secure, httponly=True)


def _cookie(request: Request) -> str:
    """Return the cookie's name. It includes the port, or two servers on one host would log each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    name = f"taskyard-{port}" if port.isascii() and port.isdecimal() else "taskyard"
    return f"__Host-{name}" if request.url.is_secure else name
