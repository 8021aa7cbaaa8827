"""The worker's end of tunnels: reach what the server asks for, and connect back to the server."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from taskyard.model.errors import NotFound, TaskyardError, Unavailable
from taskyard.model.messages import tunnels, wire
from taskyard.model.messages.tunnels import Verdict, WorkerEnd
from taskyard.transport import tunnel
from taskyard.transport.streams import SocketStream
from taskyard.transport.tunnel import Tunnel
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.worker_state import WorkerState

log = logging.getLogger("taskyard")
_LOOPBACK = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}
_CONNECT_SECONDS = 10.0

Accept = Callable[[], Awaitable[Tunnel]]
# Serves one tunnel, given the attempt and the target. It raises TaskyardError to refuse, or else calls `Accept`.
Handler = Callable[[LocalAttempt, Any, Accept], Awaitable[None]]


class TunnelEnds:
    """Serves the tunnels that lead to this worker's attempts."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self.handlers: dict[type, Handler] = {}  # by the type of the target
        self._serving: set[asyncio.Task[None]] = set()  # the event loop keeps no task alive

    def open(self, order: wire.OpenTunnel) -> None:
        """Begin to serve a tunnel."""
        self._serving.add(task := asyncio.create_task(self._serve(order)))
        task.add_done_callback(self._serving.discard)

    async def _serve(self, order: wire.OpenTunnel) -> None:
        """Run the target's handler, and tell the server if it refuses. No failure of a tunnel harms the agent."""
        with ExitStack() as opened:

            async def answer(verdict: Verdict) -> Tunnel:
                server, greeting = self._state.transfers.server, WorkerEnd(order.ticket, verdict)
                return opened.enter_context(closing(await tunnel.dial(server, tunnels.WORKER_END_PATH, greeting)))

            try:
                if (attempt := self._state.local_queue.running.get(order.key)) is None:
                    raise NotFound("the task has just ended.")
                await self.handlers[type(order.target)](attempt, order.target, lambda: answer(Verdict()))
            except TaskyardError as refusal:
                with suppress(OSError, TaskyardError):  # nobody waits for it any more
                    await answer(Verdict.refusing(refusal))
            except OSError as error:
                log.warning("a tunnel failed: %s", error)
            except Exception:
                log.exception("a tunnel met an internal error")


async def connect_as(attempt: LocalAttempt, port: int) -> SocketStream:
    """Connect to a loopback port with a socket that belongs to the attempt's account. Raise Unavailable on failure.

    A listener that admits only certain accounts would otherwise take a root worker's tunnel for root's own connection.
    """
    loop, causes = asyncio.get_running_loop(), []
    for host, family in _LOOPBACK.items():
        try:
            with ExitStack() as on_failure:
                link = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
                link.setblocking(False)
                if attempt.account:
                    os.fchown(link.fileno(), attempt.account.uid, attempt.account.gid)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await loop.sock_connect(link, (host, port))
                on_failure.pop_all()
            return (await loop.create_connection(SocketStream, sock=link))[1]
        except OSError as error:
            causes.append(os.strerror(error.errno) if error.errno else "timed out")
    raise Unavailable(f"nothing answers at port {port} on the task's worker ({causes[0]}). Listen on 127.0.0.1 there.")
