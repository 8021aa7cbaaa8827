"""The TCP listener, and what a connection may do before it has shown a token."""

import asyncio
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from taskyard import tls
from taskyard.home import ServerOptions
from taskyard.model.endpoint import join_address, split_address
from taskyard.model.errors import TaskyardError

_BACKLOG = 4096
_HEAD_BYTES = 128 * 1024  # room for the longest selector
_GREETING_SECONDS = 30.0  # for the handshake, and again for the head of a stranger's request


@dataclass(slots=True)
class Listener:
    socket: socket.socket
    bound: str  # as --listen was given, with the port that 0 turned into
    addresses: list[str]  # at which others can reach it


@contextmanager
def bind(options: ServerOptions) -> Iterator[Listener | None]:
    if not options.listen:
        yield None
        return
    host, port = split_address(options.listen)
    try:
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        made = socket.create_server(place, family=family, backlog=_BACKLOG, dualstack_ipv6=place[0] == "::")
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise TaskyardError(
            f"cannot listen on {options.listen}: {cause}. Give another --listen, or --listen none."
        ) from None
    with made:
        tls.tune(made, serving=True)  # connections inherit this
        port = made.getsockname()[1]
        hosts = _own_hosts(family) if ip_address(place[0]).is_unspecified else [host]
        addresses = list(options.advertise) or [join_address(each, port) for each in hosts]
        yield Listener(made, join_address(host, port), addresses)


def _own_hosts(family: socket.AddressFamily) -> list[str]:
    """Numbers first, since they need no lookup; the name last, since it outlasts them."""
    import psutil

    is_up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [each for name, addresses in psutil.net_if_addrs().items() if name in is_up for each in addresses]
    numbers = [ip_address(each.address) for each in found if each.family in (socket.AF_INET, family)]
    outward = [str(number) for number in numbers if not (number.is_loopback or number.is_link_local)]
    return [*(outward or ["127.0.0.1"]), socket.gethostname()]


class Visit:
    """One connection. Each of its requests finds this in `state["visit"]`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.hang_up, self.read_on = transport.abort, transport.resume_reading
        self.is_local = transport.get_extra_info("socket").family == socket.AF_UNIX
        self.is_known = self.is_local  # its latest request has been let in

    def turn_away(self) -> None:
        """As soon as the refusal is on its way. A polite close of TLS would read all that the peer cares to send."""
        asyncio.get_running_loop().call_later(0.001, self.hang_up)


class GuardedProtocol(HttpToolsProtocol):
    """uvicorn's would gather a head of any length, and read a refused body to its end."""

    _head_bytes: int | None = 0  # None while a body is read
    _greeting: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._visit = Visit(transport)
        self.app_state = {"visit": self._visit}
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _await_head(self) -> None:
        if not self._visit.is_local:
            self._greeting = self.loop.call_later(_GREETING_SECONDS, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._greeting:
            self._greeting.cancel()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _HEAD_BYTES and not self._visit.is_local:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        self._head_bytes, self._visit.is_known = None, self._visit.is_local
        super().on_headers_complete()

    def handle_websocket_upgrade(self) -> None:
        self.transport.pause_reading()  # until it has been let in
        super().handle_websocket_upgrade()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self._visit.is_known and self._head_bytes is None:
            self._visit.turn_away()
        elif not self._visit.is_known and not self.pipeline:
            self._await_head()
        super().on_response_complete()


async def serve_tls(http: uvicorn.Server, listener: Listener, context: ssl.SSLContext) -> None:
    """Beside the socket that `http` already serves. Its shutdown ends both."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each worker takes one, and 1,024 is usual
    server = await asyncio.get_running_loop().create_server(
        lambda: GuardedProtocol(http.config, http.server_state, {}),
        sock=listener.socket.dup(),
        ssl=context,
        backlog=_BACKLOG,
        ssl_handshake_timeout=_GREETING_SECONDS,
    )
    http.servers.append(server)
