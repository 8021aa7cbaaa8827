"""Route requests to the pages, with login and error handling around each."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route

from taskyard.model.errors import NotFound, TaskyardError, Unauthorized
from taskyard.web import actions, guarding, jobs, overview
from taskyard.web.addresses import own_address
from taskyard.web.calling import Send
from taskyard.web.rendering import render
from taskyard.web.visiting import Login, Visit

log = logging.getLogger("taskyard")
Page = Callable[[Visit], Awaitable[Response]]
Handler = Callable[[Request], Awaitable[Response]]

PAGES: list[tuple[str, str, Page]] = [
    ("GET", "/", overview.overview),
    ("GET", "/usage", overview.usage),
    ("GET", "/waiting", overview.waiting),
    ("GET", "/jobs", jobs.listing),
    ("GET", "/jobs/{id}", jobs.one),
    ("GET", "/jobs/{id}/output", jobs.whole_output),
    ("GET", "/jobs/{id}/{action}", actions.ask_about_job),
    ("POST", "/jobs/{id}/{action}", actions.act_on_job),
    ("GET", "/workers/{name}/{action}", actions.ask_about_worker),
    ("POST", "/workers/{name}/{action}", actions.act_on_worker),
]
_STATIC = Path(__file__).with_name("static")


class Gate(Protocol):
    """Authenticates visitors and gives them access to the API. The server has one, and `taskyard web` another."""

    takes_tokens: bool  # on a form; otherwise a link logs in

    def check(self, request: Request) -> None:
        """Refuse what must not reach even the login page."""

    async def log_in(self, request: Request, secret: str) -> Login:
        """Return the login that a token or a link's secret stands for, or raise `Unauthorized`."""

    def sender(self, request: Request, login: Login) -> Send:
        """Return the function that sends API requests with this visitor's rights."""


class Site:
    """All the pages, behind one gate."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._sessions = gate, guarding.Sessions()
        self._files = {path.name: path for path in _STATIC.rglob("*") if path.is_file()}

    def routes(self) -> list[Route]:
        return [
            *(self.page(*each) for each in PAGES),
            Route(
                "/login", self.guarded(self._log_in), methods=["GET", "POST"] if self._gate.takes_tokens else ["GET"]
            ),
            Route("/logout", self.guarded(self._log_out), methods=["POST"]),
            Route("/static/{file}", self.guarded(self._static)),
        ]

    def missing(self) -> Handler:
        """Return the handler for an address that is no page's."""

        async def refuse(request: Request) -> Response:
            request.state.login = self._sessions.find(request)
            raise NotFound("there is no such page. The overview and the list of jobs lead to all of them.")

        return self.guarded(refuse)

    def page(self, method: str, path: str, page: Page) -> Route:
        """Return a route that serves `page` to visitors who are logged in."""

        async def endpoint(request: Request) -> Response:
            login = request.state.login = await self._login_of(request)
            return await page(Visit(self._gate.sender(request, login), request, login))

        return Route(path, self.guarded(endpoint), methods=[method])

    def guarded(self, endpoint: Handler) -> Handler:
        """Wrap a handler so that it checks the request's origin, shows errors as pages, and sets security headers."""

        async def answer(request: Request) -> Response:
            try:
                self._gate.check(request)
                guarding.check_origin(request)
                response = await endpoint(request)
            except Unauthorized as refusal:
                response = self._login_page(request, refusal)
            except TaskyardError as error:
                response = render(request, "problem.html", error.http_status, problem=str(error))
            except ClientDisconnect:
                response = Response(status_code=400)
            except Exception as error:
                log.exception("a page failed")
                problem = f"the page met an internal error ({type(error).__name__}). The log has the details."
                response = render(request, "problem.html", 500, problem=problem)
            response.headers.update(guarding.HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return answer

    async def _login_of(self, request: Request) -> Login:
        """Return the login of the request's bearer token or session cookie, or raise `Unauthorized`."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await self._gate.log_in(request, secret)
        if login := self._sessions.find(request):
            return login
        raise Unauthorized("")

    def _login_page(self, request: Request, refusal: Unauthorized, status: int = 401) -> Response:
        """Render the login page with the reason for the refusal, remembering which page was asked for."""
        request.state.login = None
        asked_for = f"{request.scope['path']}?{request.url.query}".rstrip("?")
        if request.method != "GET" or request.scope["path"] == "/login":
            asked_for = "/"
        destination = request.query_params.get("next", asked_for)
        context = {"takes_tokens": self._gate.takes_tokens, "next": destination, "problem": str(refusal)}
        return render(request, "login.html", status, **context)

    async def _log_in(self, request: Request) -> Response:
        """Check the secret, start a session, and redirect to the page that was asked for.

        Without a secret, show how to log in, unless the visitor already has.
        """
        response = RedirectResponse(own_address(request.query_params.get("next", "")), 303)
        if request.method != "POST" and (self._gate.takes_tokens or "secret" not in request.query_params):
            return response if self._sessions.find(request) else self._login_page(request, Unauthorized(""), 200)
        given = await guarding.form(request) if self._gate.takes_tokens else request.query_params
        login = await self._gate.log_in(request, given.get("secret", ""))
        self._sessions.open(request, response, login)
        return response

    async def _log_out(self, request: Request) -> Response:
        response = RedirectResponse("/", 303)
        self._sessions.close(request, response)
        return response

    async def _static(self, request: Request) -> Response:
        """Serve one of the files in `static`."""
        if (path := self._files.get(request.path_params["file"])) is None:
            raise NotFound("there is no such file. Load the page again.")
        return FileResponse(path, headers={"Cache-Control": "max-age=300"})
