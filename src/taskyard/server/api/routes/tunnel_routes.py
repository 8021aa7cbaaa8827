"""The two WebSockets of tunnels: the one that a client opens, and the one that a worker opens back."""

from contextlib import closing

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from taskyard.model.access import Caller
from taskyard.model.addressing.spans import Span
from taskyard.model.command.service import split_name
from taskyard.model.errors import BadInput, Forbidden, Unavailable
from taskyard.model.messages import tunnels
from taskyard.model.messages.tunnels import ToTask, Verdict
from taskyard.model.messages.wire import Key
from taskyard.server.api.routing import Server
from taskyard.server.api.submitting import may_run_as_root
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule, let_in
from taskyard.server.services import forwarded
from taskyard.server.services.router import ServiceBackend
from taskyard.server.streams.tunnels import accepted_tunnel
from taskyard.store.database import Connection
from taskyard.store.views import selection
from taskyard.transport.streams import splice
from taskyard.transport.tunnel import Tunnel


def tunnel_routes(server: Server) -> list[WebSocketRoute]:
    """Return the routes of tunnels."""

    async def for_client(socket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.USER, socket):
            async with accepted_tunnel(socket) as client:
                request: tunnels.Request = await client.receive(tunnels.Request)  # type: ignore[arg-type]
                if isinstance(request, ToTask):
                    await _join_to_task(server, caller, client, request)
                else:
                    await _join_to_service(server, caller, client, request)

    async def for_worker(socket: WebSocket) -> None:
        if await let_in(server.access, Rule.ATTACHER, socket):
            await server.tunnels.serve_worker(socket)

    return [WebSocketRoute(tunnels.CLIENT_PATH, for_client), WebSocketRoute(tunnels.WORKER_END_PATH, for_worker)]


async def _join_to_task(server: Server, caller: Caller, client: Tunnel, request: ToTask) -> None:
    """Open the worker's leg of a tunnel, and pass data between the two until the tunnel closes."""
    key, target = await _running_attempt(server, caller, request.id), request.target
    _check_rights(server, caller, key)
    with closing(await server.tunnels.open(key, target)) as worker:
        client.send(Verdict())
        if isinstance(target, tunnels.Port):
            backend = forwarded.PortBackend(server.tunnels, key, target, worker)
            try:
                await forwarded.serve(client, backend)
            finally:
                backend.release()
        else:
            await splice(client, worker)


async def _join_to_service(server: Server, caller: Caller, client: Tunnel, request: tunnels.ToService) -> None:
    """Pass what a tunnel carries to a service's replicas, if the caller may use it, until the tunnel closes."""
    name = split_name(request.name, caller.user)
    server.loop.scheduler.services.route(name, caller)
    client.send(Verdict())
    await forwarded.serve(client, ServiceBackend(server.router, name, caller))


def _check_rights(server: Server, caller: Caller, key: Key) -> None:
    """Refuse a tunnel into an admin's job, which may run as root, unless the caller could have submitted such a job."""
    scheduler = server.loop.scheduler
    attempt = scheduler.workers.attempt(key)
    if attempt and scheduler.jobs[attempt.job].by_admin and not may_run_as_root(scheduler, caller):
        raise Forbidden(f"job {attempt.job} was submitted with an admin's rights. Use those to reach into it.")


async def _running_attempt(server: Server, caller: Caller, id: str) -> Key:
    """Return the one running attempt that `id` names, which must be the caller's own unless the caller is an admin."""

    def resolve(db: Connection) -> tuple[int, Span | None]:
        job, span = selection.resolve_one(db, id, caller.user)
        visibility.check_jobs(db, caller, [job])
        return job, span

    job, span = await server.loop.query(resolve)
    running = server.loop.scheduler.jobs.running(job, span)
    if not running:
        raise Unavailable(f"{'task' if span else 'job'} {id} is not running. See `taskyard show {job}`.")
    if len(running) > 1:
        raise BadInput(f"job {job} has {len(running):,} running tasks. Name one, like {job}.{min(running)}.")
    return running.popitem()[1]
