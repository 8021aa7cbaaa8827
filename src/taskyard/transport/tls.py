"""The client's side of TLS. No token is sent until the server has shown the certificate that the join string pins."""

import errno
import hashlib
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar, cast

from taskyard.model.messages.endpoint import Endpoint, split_address

T = TypeVar("T")

QUIET_SECONDS = 2.0  # a server that is silent for this long may have been replaced by its standby
_QUICK_SECONDS, _PATIENT_SECONDS = 2.0, 10.0  # to connect and shake hands
# A link whose other end has vanished breaks within 10 s for a client or a worker, with or without data on the way.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_USER_TIMEOUT: 10_000}
# A server takes a minute. It sets no limit on unsent data, which would also cut off a reader that only pauses.
_SERVERS_KEEP_ALIVE = {
    socket.TCP_KEEPIDLE: 20,
    socket.TCP_KEEPINTVL: 10,
    socket.TCP_KEEPCNT: 4,
    socket.TCP_USER_TIMEOUT: 0,
}
_first: dict[tuple[str, ...], int] = {}  # by an endpoint's addresses, the one to begin with


class WrongCertificate(ConnectionError):
    """The server's certificate is not the pinned one, and no trusted authority vouches for it."""

    def __init__(self, message: str = "its certificate is not the one in the join string") -> None:
        super().__init__(message)


class Search:
    """One pass over an endpoint's addresses, in search of a server that answers."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._addresses = endpoint.addresses
        self.failures: dict[str, OSError] = {}  # the latest of each address

    def __iter__(self) -> Iterator[tuple[str, float]]:
        """Yield each address with its timeout: first short ones, and then long ones if every address timed out."""
        first = _first.get(self._addresses, 0)
        in_turn = self._addresses[first:] + self._addresses[:first]
        if len(in_turn) > 1:
            yield from ((address, _QUICK_SECONDS) for address in in_turn)
        if all(isinstance(failure, TimeoutError) for failure in self.failures.values()):
            yield from ((address, _PATIENT_SECONDS) for address in in_turn)

    def found(self, address: str) -> None:
        """Remember that this address answered, so that the next search begins with it."""
        _first[self._addresses] = self._addresses.index(address)

    def failure(self) -> OSError:
        """Return one error that gives the cause for each address.

        It is a TimeoutError if any address timed out, since that server may yet answer. It is a WrongCertificate only
        if all of them are, since an address may mean another machine on this network.
        """
        errors = list(self.failures.values())
        if len(errors) == 1:
            return errors[0]
        causes = "; ".join(f"{address}: {error.strerror or error}" for address, error in self.failures.items())
        if any(isinstance(error, TimeoutError) for error in errors):
            return TimeoutError(causes)
        if all(isinstance(error, WrongCertificate) for error in errors):
            return WrongCertificate(causes)
        return ConnectionError(causes)


def first_address(endpoint: Endpoint) -> str:
    """Return the address with which the next search begins."""
    return endpoint.addresses[_first.get(endpoint.addresses, 0)]


def pass_over(endpoint: Endpoint) -> None:
    """Make the next search begin one address further on."""
    _first[endpoint.addresses] = (_first.get(endpoint.addresses, 0) + 1) % len(endpoint.addresses)


class Link(ssl.SSLSocket):
    """A TLS socket on which one thread may read while another writes, which OpenSSL by itself does not allow.

    It never blocks inside OpenSSL. While it waits outside, it checks whether a standby has replaced its server.
    """

    turn: threading.Lock  # held during each call into OpenSSL
    is_replaced: Callable[[], bool]  # asked whenever the server has been silent for QUIET_SECONDS
    _limit_seconds: float | None = None  # the caller's timeout; the socket itself never blocks

    def settimeout(self, value: float | None) -> None:
        self._limit_seconds = value
        super().settimeout(0)

    def read(self, len: int = 1024, buffer: Any = None) -> Any:
        return self.when_ready(partial(super().read, len, buffer))

    def send(self, data: Any, flags: int = 0) -> int:
        try:
            return self.when_ready(partial(super().send, data, flags))
        except ssl.SSLEOFError:  # as a plain socket would say it
            raise BrokenPipeError(errno.EPIPE, "it hung up") from None

    def shutdown(self, how: int) -> None:
        socket.socket.shutdown(self, how)  # SSLSocket's would let another thread go on in plain text

    def when_ready(self, operation: Callable[[], T]) -> T:
        """Run a TLS operation, and retry it as the socket becomes ready, until it succeeds or times out."""
        deadline = time.monotonic() + (float("inf") if self._limit_seconds is None else self._limit_seconds)
        while (descriptor := self.fileno()) >= 0:
            poller = select.poll()
            try:
                with self.turn:
                    return operation()
            except ssl.SSLWantReadError:
                poller.register(descriptor, select.POLLIN)
            except ssl.SSLWantWriteError:
                poller.register(descriptor, select.POLLOUT)
            if not poller.poll(1000 * max(min(deadline - time.monotonic(), QUIET_SECONDS), 0)):
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out")
                if self.is_replaced():
                    raise ConnectionAbortedError("it has stopped answering")
        raise OSError(errno.EBADF, "the connection was closed")


@cache
def context(*, pinned: bool) -> ssl.SSLContext:
    """Return the client's TLS context. With `pinned`, the caller must check the certificate with `check_pin`."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.sslsocket_class = Link
    if pinned:
        made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
    else:
        made.load_default_certs()
    return made


def check_pin(endpoint: Endpoint, certificate: bytes | None) -> None:
    """Raise WrongCertificate unless the certificate has the fingerprint that is in the join string."""
    if hashlib.sha256(certificate or b"").hexdigest() != endpoint.fingerprint:
        raise WrongCertificate


def tune(link: socket.socket, *, serving: bool = False) -> None:
    """Set a TCP socket to send at once, and to notice a peer that has vanished."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **(_SERVERS_KEEP_ALIVE if serving else _KEEP_ALIVE)}.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)


def connect(endpoint: Endpoint) -> socket.socket:
    """Return a TLS connection to the first of the endpoint's addresses that answers with the right certificate."""
    search = Search(endpoint)
    for address, seconds in search:
        try:
            link = _connect_to(endpoint, address, seconds)
        except OSError as failure:
            search.failures[address] = failure
        else:
            search.found(address)
            link.is_replaced = partial(is_replaced, endpoint, address)
            link.settimeout(None)
            return link
    raise search.failure()


def _connect_to(endpoint: Endpoint, address: str, seconds: float, *, pinned: bool = True) -> Link:
    """Connect to one address. If the pin does not match, try the system's authorities where the endpoint allows."""
    host, port = split_address(address)
    with socket.create_connection((host, port), seconds) as plain:
        tune(plain)
        wrapped = context(pinned=pinned).wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    link = cast(Link, wrapped)
    link.turn, link.is_replaced = threading.Lock(), lambda: False
    try:
        link.when_ready(link.do_handshake)
        if pinned:
            check_pin(endpoint, link.getpeercert(binary_form=True))
    except BaseException as error:
        link.close()
        if isinstance(error, WrongCertificate) and endpoint.authorities:
            return _connect_to(endpoint, address, seconds, pinned=False)
        if isinstance(error, ssl.SSLCertVerificationError):
            raise WrongCertificate from None
        raise error from None
    return link


def is_replaced(endpoint: Endpoint, address: str) -> bool:
    """Return whether the server at `address` is frozen or cut off while another answers. A busy one is not."""
    others = [other for other in endpoint.addresses if other != address]
    if not others or _answers(endpoint, address):
        return False
    if found := next((other for other in others if _answers(endpoint, other)), None):
        Search(endpoint).found(found)
    return found is not None


def _answers(endpoint: Endpoint, address: str) -> bool:
    """Return whether the server at this address completes a TLS handshake promptly."""
    with suppress(OSError), _connect_to(endpoint, address, _QUICK_SECONDS):
        return True
    return False
