"""The TCP listener, and what a connection may do before it has shown a token."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

import uvicorn
from starlette.websockets import WebSocket
from websockets.protocol import Side

from taskyard.internals.uvicorn import HookedProtocol
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.endpoint import join_address, split_address
from taskyard.model.messages.wire import MAX_REPORT_BYTES
from taskyard.system.home import ServerOptions
from taskyard.system.sockets import allow_many_connections
from taskyard.transport import tls
from taskyard.transport.channel import Channel

_BACKLOG = 4096
_HEAD_BYTES = 128 * 1024  # enough for the longest selector
_ACCEPTED_AT_ONCE = 256
_ENDED_STATES = (b"\7", b"\10")  # CLOSE and CLOSE_WAIT, as the first byte of TCP_INFO
_MOST_STRANGERS = 4096
GREETING_SECONDS = 30.0  # for a stranger to shake hands and make a request, and again after each answer


@dataclass(slots=True)
class Listener:
    """The server's TCP socket, and its addresses."""

    socket: socket.socket
    bound: str  # as --listen was given, with the port that 0 turned into
    addresses: list[str]  # at which others can reach it


@contextmanager
def bind(options: ServerOptions) -> Iterator[Listener | None]:
    """Listen on the address of --listen while the block runs. Yield None if there is no such option."""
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
    """List this machine's outward IP addresses, which need no lookup, and then its name, which outlasts them."""
    import psutil

    is_up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [each for name, addresses in psutil.net_if_addrs().items() if name in is_up for each in addresses]
    numbers = [ip_address(each.address) for each in found if each.family in (socket.AF_INET, family)]
    outward = [str(number) for number in numbers if not (number.is_loopback or number.is_link_local)]
    return [*(outward or ["127.0.0.1"]), socket.gethostname()]


class Strangers:
    """The TCP connections that have yet to show a token. Each has little time, and the oldest makes way for a new one.

    So a flood can use up neither descriptors nor memory, and silent connections keep nobody out.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._deadlines: dict[socket.socket, asyncio.TimerHandle] = {}  # oldest first

    def add(self, link: socket.socket) -> None:
        """Start a connection's time for showing a token, and cut the oldest if there are too many."""
        self.discard(link)
        if len(self._deadlines) >= self._most:
            self._cut(next(iter(self._deadlines)))
        self._deadlines[link] = asyncio.get_running_loop().call_later(GREETING_SECONDS, self._cut, link)

    def discard(self, link: socket.socket) -> None:
        """Stop a connection's clock, because it was let in or has closed."""
        if deadline := self._deadlines.pop(link, None):
            deadline.cancel()

    def _cut(self, link: socket.socket) -> None:
        """Shut a connection down. Its transport then closes it, as if the peer had gone."""
        self.discard(link)
        with suppress(OSError):  # it may have closed by itself
            link.shutdown(socket.SHUT_RDWR)


class Visit:
    """One connection to the server. Each of its requests finds this in `state["visit"]`."""

    def __init__(self, transport: asyncio.Transport, on_admission: Callable[[], None], *, is_local: bool) -> None:
        self.transport = transport
        self.hang_up, self.read_on = transport.abort, transport.resume_reading
        self.is_local = is_local  # it came through the owner's socket, so it needs no token
        self.is_known = self.is_local  # its latest request has been let in
        self._on_admission = on_admission

    def admit(self) -> None:
        """Record that the connection's latest request has shown a valid token."""
        self.is_known = True
        self._on_admission()

    def turn_away(self) -> None:
        """Cut the connection as soon as its refusal is on its way.

        A polite close of TLS would read all that the peer cares to send.
        """
        asyncio.get_running_loop().call_later(0.001, self.hang_up)


class GuardedProtocol(HookedProtocol):
    """An HTTP protocol that bounds what a connection may send before it has shown a token.

    uvicorn's own would gather a head of any length, and read a refused body to its end.
    """

    may_be_local = True  # a connection on a Unix socket is the owner's
    _head_bytes: int | None = 0  # None while a body is read
    on_admission: Callable[[], None] = staticmethod(lambda: None)  # for TCP, these keep `Strangers` up to date
    on_stranger: Callable[[], None] = staticmethod(lambda: None)

    def request_state(self, transport: asyncio.Transport) -> dict[str, Visit]:
        """Give each request of a new connection its `Visit`."""
        is_local = self.may_be_local and transport.get_extra_info("socket").family == socket.AF_UNIX
        self._visit = Visit(transport, self.on_admission, is_local=is_local)
        return {"visit": self._visit}

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse what has arrived, and cut a TCP connection whose request head is too long."""
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _HEAD_BYTES and not self._visit.is_local:
            self._visit.hang_up()

    def after_head(self) -> None:
        """Treat a new request on TCP as a stranger's until it has shown a token."""
        self._head_bytes = None
        self._visit.is_known = self._visit.is_local

    def before_upgrade(self) -> None:
        """Read nothing from a WebSocket until it has been let in."""
        self._visit.transport.pause_reading()

    def after_request(self) -> None:
        """Begin to count the bytes of the next request's head."""
        self._head_bytes = 0

    def after_response(self) -> None:
        """After answering a stranger, cut the connection if a body is still coming, or else restart its clock."""
        if not self._visit.is_known and self._head_bytes is None:
            self._visit.turn_away()
        elif not self._visit.is_known:
            self.on_stranger()


async def accepted(socket: WebSocket, take: Callable[[bytes], None]) -> Channel:
    """Accept a WebSocket, and return a channel that calls `take` with each message."""
    await socket.accept()
    if (transport := socket.state.visit.transport).is_closing():
        await socket.receive()  # until uvicorn knows too, or it would try to answer with an error
    return Channel(transport, Side.SERVER, MAX_REPORT_BYTES, take)


async def serve_tls(http: uvicorn.Server, listener: Listener, context: ssl.SSLContext) -> None:
    """Accept TLS connections for `http` until cancelled. Those that are open then remain with `http`.

    It accepts by itself, since the event loop's own server shows no connection before its handshake.
    """
    most_files = allow_many_connections()  # each worker takes one
    loop = asyncio.get_running_loop()
    strangers = Strangers(min(_MOST_STRANGERS, most_files // 4))

    async def shake_hands(link: socket.socket) -> None:
        protocol = GuardedProtocol.for_server(http)
        protocol.on_admission, protocol.on_stranger = partial(strangers.discard, link), partial(strangers.add, link)
        try:
            await loop.connect_accepted_socket(lambda: protocol, link, ssl=context)
        except Exception:  # whatever becomes of one peer must not stop the listener
            strangers.discard(link)

    with listener.socket.dup() as listening:
        listening.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                for link in await _accept_some(listening):
                    strangers.add(link)
                    handshakes.create_task(shake_hands(link))


async def _accept_some(listening: socket.socket) -> list[socket.socket]:
    """Wait for a connection, and accept it with some more that wait.

    A busy loop turns slowly, and after a restart all workers come together. Those that have given up meanwhile are
    dropped without a handshake, which would make the ones behind them give up too.
    """
    try:
        links = [(await asyncio.get_running_loop().sock_accept(listening))[0]]
    except OSError:  # out of descriptors, for now
        await asyncio.sleep(0.1)
        return []
    with suppress(OSError):
        while len(links) < _ACCEPTED_AT_ONCE:
            links.append(listening.accept()[0])
    waiting = []
    for link in links:
        if _has_given_up(link):
            link.close()
        else:
            waiting.append(link)
    return waiting


def _has_given_up(link: socket.socket) -> bool:
    """Return whether the peer has already closed a connection, as far as the kernel tells."""
    try:
        return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) in _ENDED_STATES
    except OSError:
        return False
