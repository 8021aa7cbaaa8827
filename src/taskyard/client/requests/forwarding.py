"""Carry the TCP connections of a loopback port through tunnels, for `taskyard forward`."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress

from taskyard.client.connection import Connection
from taskyard.model.errors import Forbidden, TaskyardError, Unavailable
from taskyard.model.messages import tunnels
from taskyard.system.sockets import account_of_peer, allow_many_connections
from taskyard.transport.dialling import cause_of
from taskyard.transport.streams import SocketStream, splice
from taskyard.transport.tunnel import Tunnel, open_tunnel

_OUTAGE_SECONDS = 60.0  # how long a new connection waits for a server that is restarting
_RETRY_SECONDS = 0.2
_REPEAT_SECONDS = 10.0  # the same problem is reported at most this often


class Forwarder:
    """Opens a tunnel for each connection that this account makes to a listener."""

    def __init__(self, connection: Connection, request: tunnels.Request, report: Callable[[str], None]) -> None:
        """`report` is told why a connection was refused."""
        self._connection, self._request, self._report = connection, request, report
        self._reported = "", 0.0  # the last problem, and when it was reported

    async def run(self, listener: socket.socket) -> None:
        """Serve the listener until cancelled."""
        allow_many_connections()
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    link, peer = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:  # out of descriptors, for now
                    self._complain(cause_of(error))
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    connections.create_task(self._carry(link, account_of_peer(peer, listener.getsockname())))

    async def _carry(self, link: socket.socket, account: int | None) -> None:
        """Carry one connection, or close it if it is another account's or there is no tunnel to be had."""
        try:
            if account is None:  # it has closed already, or the kernel does not say whose it is
                raise Forbidden("its account is unknown.")
            if account not in (0, os.geteuid()):
                raise Forbidden(f"it is from another account, with the user id {account}.")
            tunnel = await self._open()
        except TaskyardError as error:
            link.close()
            self._complain(str(error))
            return
        with closing(tunnel), suppress(OSError):  # its client may have gone meanwhile
            _, local = await asyncio.get_running_loop().connect_accepted_socket(SocketStream, link)
            await splice(local, tunnel)

    async def _open(self) -> Tunnel:
        """Open a tunnel, waiting for the server if it is away."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            endpoint = self._connection.locator.refresh()
            try:
                return await open_tunnel(endpoint, self._request)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise Unavailable(f"no server answers at {endpoint} ({cause_of(error)}).") from None
            await asyncio.sleep(_RETRY_SECONDS)

    def _complain(self, problem: str) -> None:
        if problem != self._reported[0] or time.monotonic() > self._reported[1] + _REPEAT_SECONDS:
            self._reported = problem, time.monotonic()
            self._report(f"refused a connection: {problem}")
