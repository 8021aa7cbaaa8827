"""The two WebSockets of tunnels: the one that a client opens, and the one that a worker opens back."""

from contextlib import closing

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from taskyard.model import tunnels
from taskyard.model.access import Caller
from taskyard.model.addressing.spans import Span
from taskyard.model.errors import BadInput, Unavailable
from taskyard.model.tunnels import ToTask, Verdict
from taskyard.model.wire import Key
from taskyard.server.api.routing import Server
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule, let_in
from taskyard.server.streams.tunnels import accepted_tunnel
from taskyard.store.database import Connection
from taskyard.store.views import selection
from taskyard.transport.streams import splice


def tunnel_routes(server: Server) -> list[WebSocketRoute]:
    """Return the routes of tunnels."""

    async def for_client(socket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.USER, socket):
            async with accepted_tunnel(socket) as client:
                request = await client.receive(ToTask)
                key = await _running_attempt(server, caller, request.id)
                with closing(await server.tunnels.open(key, request.target)) as worker:
                    client.send(Verdict())
                    await splice(client, worker)

    async def for_worker(socket: WebSocket) -> None:
        if await let_in(server.access, Rule.ATTACHER, socket):
            await server.tunnels.serve_worker(socket)

    return [WebSocketRoute(tunnels.CLIENT_PATH, for_client), WebSocketRoute(tunnels.WORKER_END_PATH, for_worker)]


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
