"""The ports of services' replicas: give each replica one, and tell the server which of them answer."""

import asyncio
import os
import random
import re
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress

from taskyard.model.errors import Unavailable
from taskyard.model.messages import tunnels, wire
from taskyard.model.states import Cause
from taskyard.system.sockets import account_of_listener
from taskyard.transport.streams import SocketStream, splice
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.tunnel_ends import Accept, connect_as
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.keeper.messages import Stop

_PORTS = range(12_000, 20_000)  # below those of --nodes jobs, and those that Linux uses for outgoing connections
_PORTS_TRIED = 100
_LOOK_SECONDS = 0.02, 0.5  # the shortest and the longest pause between looks at a replica that is not ready
_HEALTH_SECONDS = 2.0  # between looks at one that is
_ANSWER_SECONDS = 10.0
_MISSES = 3  # failed health checks in a row, after which a replica is not ready
_HUNG_SECONDS = 300.0  # a replica that was ready, and then is not for this long, is stopped


class ServicePorts:
    """Watches the replicas of services on this worker."""

    def __init__(self, state: WorkerState, stop: Callable[[wire.Key, Stop], None]) -> None:
        self._state, self._stop = state, stop
        self._ports: dict[wire.Key, int] = {}  # of each replica
        self._ready: set[wire.Key] = set()
        self._watchers: dict[wire.Key, asyncio.Task[None]] = {}

    def adopt(self, attempt: LocalAttempt) -> None:
        """Choose a port for a replica that is about to be launched, and begin to watch it. The port is its item."""
        key, assign = attempt.key, attempt.assign
        self._ports[key] = self._free_port()
        assign.items = assign.items or [b""] * len(assign.indexes)
        assign.items[attempt.rank] = b"%d" % self._ports[key]
        self._watchers[key] = asyncio.create_task(self._watch(key))

    def _free_port(self) -> int:
        """Return a port that nothing uses. If none is found, the replica fails to listen, and is started again."""
        taken = set(self._ports.values())
        for port in (tried := random.sample(_PORTS, _PORTS_TRIED)):
            with suppress(OSError), socket.socket() as trial:
                trial.bind(("", port))
                if port not in taken:
                    return port
        return tried[0]

    def announce(self) -> None:
        """Tell the server which replicas are ready, if there are any replicas. The server does not store that."""
        if self._ports:
            unsent = self._state.unsent_messages
            unsent[:] = [each for each in unsent if not isinstance(each, wire.Ready)]
            self._state.reply(wire.Ready(sorted(self._ready)))

    def stop_all(self, detail: str) -> None:
        """Stop every replica, since a worker that is to leave cannot wait for one to end."""
        for key in self._ports.keys() & self._state.local_queue.running.keys():
            self._stop(key, Stop(key, Cause.RETIRED, detail, self._state.limits.grace_seconds))

    async def serve_port(self, attempt: LocalAttempt, target: tunnels.Port, accept: Accept) -> None:
        """Join a tunnel to a port on this machine's loopback interface: the one that it names, or the replica's own."""
        try:
            local = await (connect_as(attempt, target.number) if target.number else self._connect(attempt))
        except Unavailable:
            if not target.number:
                self._set_ready(attempt.key, False)
            raise
        with closing(local):
            await splice(local, await accept())

    async def _connect(self, attempt: LocalAttempt) -> SocketStream:
        """Connect to a replica's port, unless another account has taken it. Raise Unavailable on failure."""
        if (port := self._ports.get(attempt.key)) is None:
            raise Unavailable("the task is no replica of a service. Give --remote-port.")
        stream = await connect_as(attempt, port)
        peer = None if stream.transport.is_closing() else stream.transport.get_extra_info("peername")
        own = os.geteuid() if attempt.uid is None else attempt.uid
        if peer and account_of_listener(*peer[:2]) not in (None, 0, own):  # root publishes the ports of containers
            stream.close()
            raise Unavailable(f"another account listens at the replica's port {port}.")
        return stream

    def _set_ready(self, key: wire.Key, is_ready: bool) -> None:
        if is_ready != (key in self._ready):
            self._ready ^= {key}
            self.announce()

    async def _watch(self, key: wire.Key) -> None:
        """Keep a replica's readiness up to date until it ends, and stop it if it hangs.

        Without a health check, a ready replica is left alone until a connection to it fails.
        """
        began, ready_at, misses = time.monotonic(), None, 0
        while attempt := self._state.local_queue.running.get(key):
            if (key in self._ready and not attempt.assign.health) or await self._answers(attempt):
                ready_at, misses = time.monotonic(), 0
                self._set_ready(key, True)
            elif (misses := misses + 1) >= _MISSES:
                self._set_ready(key, False)
            if ready_at and time.monotonic() - ready_at > _HUNG_SECONDS:
                self._stop(key, Stop(key, Cause.DIED, "it stopped answering", self._state.limits.grace_seconds))
            shortest, longest = _LOOK_SECONDS
            pause = min(max((time.monotonic() - began) / 20, shortest), longest)
            await asyncio.sleep(_HEALTH_SECONDS if key in self._ready else pause)
        self._set_ready(key, False)
        del self._ports[key], self._watchers[key]

    async def _answers(self, attempt: LocalAttempt) -> bool:
        """Whether a replica's port is open and its health check, if it has one, gives a status from 200 to 399."""
        with suppress(Unavailable, TimeoutError), closing(await self._connect(attempt)) as stream:
            if not (path := attempt.assign.health):
                return True
            host = f"127.0.0.1:{self._ports[attempt.key]}"
            stream.write(f"GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
            start = b""
            async with asyncio.timeout(_ANSWER_SECONDS):
                while data := await stream.read():  # to the end, or many servers would log a broken pipe
                    start = (start + data)[:16]
            return re.match(rb"HTTP/1\.[01] [23]", start) is not None
        return False
