"""One table of routes serves the API and describes it."""

import asyncio
import inspect
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, get_type_hints

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from taskyard import __version__
from taskyard.core.scheduler import Scheduler
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.api import Problem
from taskyard.model.errors import InternalError, StandingBy, TaskyardError, TooLarge, Unavailable
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.protocol import API, PROTOCOL, PROTOCOL_HEADER, SERVERS_HEADER, STABLE_PATHS, mismatch
from taskyard.model.text import convert, decode_json, encode_json, quoted
from taskyard.model.units import format_size
from taskyard.server.auth import visibility
from taskyard.server.auth.access import Access
from taskyard.server.auth.blob_access import BlobAccess
from taskyard.server.auth.rules import Rule, check_role
from taskyard.server.commit.disk_guard import DiskGuard
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring.monitor import Monitor
from taskyard.server.services.router import Router
from taskyard.server.streams.followers import FollowerPace
from taskyard.server.streams.keystrokes import KeystrokeRelay
from taskyard.server.streams.leases import Leases
from taskyard.server.streams.live_use import LiveUse
from taskyard.server.streams.machines import Machines
from taskyard.server.streams.result_holds import ResultHolds
from taskyard.server.streams.stdin import StdinRelay
from taskyard.server.streams.tunnels import Tunnels
from taskyard.store.database import Connection
from taskyard.store.views import selection
from taskyard.store.views.selection import Selection
from taskyard.system.home import ServerOptions

log = logging.getLogger("taskyard")
F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

LARGE_BODY_BYTES = 256 * 1024  # beyond this, the work on a body is done off the event loop
_PATH_PARAMETERS = {
    "ids": "Selectors joined by commas: `12`, `12.3`, `12-20`, `last`, or `all` for one's own unfinished jobs, and the"
    " filters `name=PATTERN`, `user=NAME`, `state=STATE` and `queue=NAME`.",
    "id": "One job or task: `12`, `12.3` or `last`, or filters that select one.",
    "blob": "The name of a large value: 64 hexadecimal digits.",
    "name": "A worker's name.",
    "host": "A machine's host name, or the name of one of its workers.",
    "booking": "A booking's id.",
    "machine": "The name of a machine that was added over SSH.",
    "token": "A token's name.",
}


@dataclass(slots=True)
class Server:
    """The parts of a leading server that its routes use."""

    loop: CommitLoop
    stdin: StdinRelay  # for piped input
    keystrokes: KeystrokeRelay  # for input that is typed under --pty
    followers: FollowerPace  # of output
    tunnels: Tunnels  # to running tasks
    router: Router  # of requests to services
    leases: Leases  # which jobs of calls still have a client
    result_holds: ResultHolds  # which large results still have futures
    access: Access  # tokens
    machines: Machines  # those that are reached over SSH
    blobs: BlobAccess  # who may read which large value
    disk: DiskGuard
    use: LiveUse  # what running tasks use now
    monitor: Monitor  # metrics and the log of decisions
    options: ServerOptions  # that it was started with
    socket: str  # the path of the Unix socket
    is_ready: Callable[[], bool]  # whether the automatic worker is attached, if one is wanted

    def relay(self, typed: bool) -> StdinRelay | KeystrokeRelay:
        """Return the relay for input that is typed at a terminal, or that for piped input."""
        return self.keystrokes if typed else self.stdin


@dataclass(slots=True)
class Call:
    """One request to the API, as its route's handler gets it."""

    server: Server
    caller: Caller
    request: Request
    body_bytes: int = 0  # the size of its body
    jobs: Selection | None = None  # that the path names, where the rule had to look

    @property
    def user(self) -> str:
        return self.caller.user

    @property
    def loop(self) -> CommitLoop:
        return self.server.loop

    @property
    def scheduler(self) -> Scheduler:
        return self.server.loop.scheduler

    async def selection(self, ids: str) -> Selection:
        """Return the jobs and tasks that the path's selectors name."""
        if self.jobs is not None:  # a range or a filter may by now take in someone else's new job
            return self.jobs
        return await self.loop.query(lambda db: selection.resolve(db, ids, self.user))


@dataclass(slots=True)
class Upload:
    """A body of bytes, of any length."""

    pieces: AsyncIterator[bytes]


@dataclass(slots=True)
class Operation:
    """One route of the API."""

    method: str
    path: str
    rule: Rule | None  # who may use it
    handler: Callable[..., Awaitable[Any]]
    types: dict[str, Any]  # of the handler's `query` and `body`, where it takes them, and of what it returns


class Operations(list[Operation]):
    """A table of routes. A handler's docstring is its text in the API's reference."""

    def add(self, method: str, path: str, rule: Rule | None = None) -> Callable[[F], F]:
        """Return a decorator that adds a handler to the table. A route without a rule is for admins."""

        def register(handler: F) -> F:
            self.append(Operation(method, API + path, rule, handler, get_type_hints(handler)))
            return handler

        return register


def route(server: Server, operation: Operation) -> Route:
    """Return the Starlette route for an operation, which turns its results and errors into responses."""

    async def endpoint(request: Request) -> Response:
        try:
            answer = await _serve(server, operation, request)
            response = answer if isinstance(answer, Response) else json_response(answer)
            if server.access.other_addresses():
                response.headers[SERVERS_HEADER] = ",".join(server.access.addresses())
            return response
        except StandingBy:  # whether the request was carried out is unknown, as after a crash
            request.state.visit.hang_up()
            return Response(status_code=StandingBy.http_status)
        except TaskyardError as error:
            return json_response(Problem(str(error)), error.http_status)
        except (ClientDisconnect, asyncio.CancelledError):  # the latter as the server ends, once it has hung up
            return Response(status_code=400)
        except Exception as error:
            log.exception("%s %s failed", request.method, operation.path)
            return json_response(Problem(str(InternalError.of(error))), InternalError.http_status)

    return Route(operation.path, endpoint, methods=[operation.method])


async def _serve(server: Server, operation: Operation, request: Request) -> object:
    """Identify the caller, check the route's rule, decode the query and the body, and call the handler."""
    theirs = request.headers.get(PROTOCOL_HEADER, str(PROTOCOL))
    if theirs != str(PROTOCOL) and operation.path.removeprefix(API) not in STABLE_PATHS:
        raise Unavailable(mismatch(theirs, "client"))
    call = Call(server, await server.access.identify(request), request)
    await _check_rule(call, operation.rule or Rule.ADMIN)
    arguments: dict[str, object] = dict(request.path_params)
    if "upload" in operation.types:
        arguments["upload"] = Upload(request.stream())
    body = b"" if "upload" in operation.types else await _read_body(request)
    # A route that takes no query or no body refuses any field there: ignoring one would do what was not asked.
    query = convert(dict(request.query_params), operation.types.get("query", api.Request), strict=False)
    decode = partial(decode_json, body or b"{}", operation.types.get("body", api.Request))
    given = {"query": query, "body": await server.loop.in_thread(decode) if len(body) > LARGE_BODY_BYTES else decode()}
    arguments |= {part: value for part, value in given.items() if part in operation.types}
    call.body_bytes = len(body)
    return await operation.handler(call, **arguments)


async def _check_rule(call: Call, rule: Rule) -> None:
    """Raise Forbidden unless the caller has the role, and owns the jobs or the worker, that the rule asks for."""
    check_role(rule, call.caller)
    path = call.request.path_params
    if "=" in path.get("id", "") and call.request.scope["path"].startswith(f"{API}/jobs/"):
        # The handler must get the job that is checked here, even if the filters match another a moment later.
        path["id"] = await call.loop.query(lambda db: selection.pinned(db, path["id"], call.user))

    def own_jobs(db: Connection) -> Selection:
        jobs = selection.resolve(db, path.get("ids") or path["id"], call.user)
        visibility.check_jobs(db, call.caller, jobs)
        return jobs

    if rule is Rule.JOB_OWNER and not call.caller.is_admin:
        call.jobs = await call.loop.query(own_jobs)
    elif rule is Rule.WORKER_OWNER:
        visibility.check_worker(call.scheduler, call.caller, path["name"])


async def _read_body(request: Request) -> bytes:
    """Read the whole body of a request, or raise TooLarge."""
    too_large = TooLarge(f"the request is past the limit of {format_size(MAX_BODY_BYTES)}. Split it into several.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    parts, size = [], 0
    async for part in request.stream():
        size += len(part)
        if size > MAX_BODY_BYTES:
            raise too_large
        parts.append(part)
    return b"".join(parts)


def json_response(value: object, status: int = 200) -> Response:
    """Return a value as a JSON response that names this server's protocol."""
    return Response(encode_json(value), status, {PROTOCOL_HEADER: str(PROTOCOL)}, "application/json")


async def no_such_route(request: Request, error: Exception) -> Response:
    """Answer a request for an unknown path or method with an error in the API's form."""
    status = error.status_code if isinstance(error, HTTPException) else 404
    message = f"there is no {request.method} {quoted(request.url.path)}. The routes are in {API}/openapi.json."
    response = json_response(Problem(message), status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def openapi(operations: list[Operation]) -> dict[str, Any]:
    """Describe these routes as an OpenAPI document."""
    kinds = [Problem, *(o.types[part] for o in operations for part in ("query", "body", "return") if part in o.types)]
    kinds = [kind for kind in kinds if kind is not Response]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))

    def content(kind: object) -> dict[str, Any]:
        if kind in (Response, Upload):
            return {"content": {"application/octet-stream": {}}}
        return {"content": {"application/json": {"schema": schemas[kind]}}}

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        types = operation.types
        parameters: list[dict[str, Any]] = [
            {"name": name, "in": "path", "required": True, "description": _PATH_PARAMETERS[name], "schema": _TEXT}
            for name in re.findall(r"{(\w+)}", operation.path)
        ]
        if "query" in types:
            fields = components[types["query"].__name__]["properties"]
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
        summary, _, description = (inspect.getdoc(operation.handler) or "").partition("\n\n")
        paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "operationId": operation.handler.__name__,
            "summary": summary,
            "description": f"{description}\n\nFor: {operation.rule}.".lstrip(),
            "parameters": parameters,
            **({"requestBody": content(body)} if (body := types.get("body") or types.get("upload")) else {}),
            "responses": {
                "200": {"description": "Done.", **content(types["return"])},
                "default": {"description": "Refused, with the cause and the remedy.", **content(Problem)},
            },
        }
    info = {"title": "Taskyard", "version": __version__}
    parts = {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": parts, "security": [{"token": []}, {}]}


_TEXT = {"type": "string"}
