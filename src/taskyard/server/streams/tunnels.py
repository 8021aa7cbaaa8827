"""Have workers open tunnels to their attempts. `model/messages/tunnels.py` describes the exchange."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.websockets import WebSocket

from taskyard.model.errors import NotFound, TaskyardError, Unavailable
from taskyard.model.messages import tunnels, wire
from taskyard.model.messages.tunnels import Verdict, WorkerEnd
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http.tls_listener import accepted
from taskyard.system.sockets import allow_many_connections
from taskyard.transport.tunnel import Tunnel

_ANSWER_SECONDS = 25.0  # longer than a worker tries to reach a target
_LINK_CHECK_SECONDS = 0.5


class Tunnels:
    """Asks workers for tunnels, and matches each connection that a worker makes with whoever asked for it."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        # By ticket, which is a secret that only the worker was told.
        self._awaited: dict[str, asyncio.Future[tuple[Tunnel, Verdict]]] = {}

    async def open(self, key: wire.Key, target: tunnels.Target) -> Tunnel:
        """Return a tunnel to this attempt, which the caller must close. Raise TaskyardError if that fails."""
        if (attempt := self._loop.scheduler.workers.attempt(key)) is None:
            raise NotFound("the task has just ended.")
        ticket, clock = secrets.token_hex(24), asyncio.get_running_loop()
        self._awaited[ticket] = clock.create_future()
        answer = self._awaited[ticket]
        deadline = clock.time() + _ANSWER_SECONDS
        try:
            if link := self._loop.links.get(attempt.worker):
                link.send(wire.OpenTunnel(ticket, key, target))
            while not answer.done():
                if not link or self._loop.links.get(attempt.worker) is not link or clock.time() > deadline:
                    raise Unavailable(f"worker {attempt.worker} does not answer. See `taskyard workers`.")
                await asyncio.wait([answer], timeout=_LINK_CHECK_SECONDS)
            tunnel, verdict = answer.result()
            verdict.check()
            return tunnel
        except BaseException:
            if answer.done():
                answer.result()[0].close()
            raise
        finally:
            self._awaited.pop(ticket, None)

    async def serve_worker(self, socket: WebSocket) -> None:
        """Take the connection that a worker has made for a tunnel, and return when the tunnel has closed."""
        async with accepted_tunnel(socket) as tunnel:
            end = await tunnel.receive(WorkerEnd)
            if (answer := self._awaited.pop(end.ticket, None)) is None:
                raise NotFound("nobody waits for this tunnel any more.")
            tunnel.send(Verdict())
            answer.set_result((tunnel, end.verdict))
            await asyncio.wait([tunnel.gone])


@asynccontextmanager
async def accepted_tunnel(socket: WebSocket) -> AsyncIterator[Tunnel]:
    """Accept a WebSocket as a tunnel, and close it after the block. A TaskyardError there becomes its verdict."""
    allow_many_connections()  # a server that does not listen has not done so yet, and its store needs some too
    tunnel = Tunnel(await accepted(socket, lambda message: None))
    try:
        with suppress(ConnectionError):
            yield tunnel
    except TaskyardError as refusal:
        tunnel.send(Verdict.refusing(refusal))
    finally:
        tunnel.close()
    await asyncio.wait([tunnel.gone])
