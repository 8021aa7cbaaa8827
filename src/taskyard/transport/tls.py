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

from taskyard.model.endpoint import Endpoint, split_address

T = TypeVar("T")

QUIET_SECONDS = 2.0  # a server that is silent for this long may have been replaced by its standby
_QUICK_SECONDS, _PATIENT_SECONDS = 2.0, 10.0  # to connect and shake hands
# A link whose other end has vanished breaks within 10 s for a client or a worker, with or without data on the way.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_USER_TIMEOUT: 10_000}
# A server takes a minute. It sets no limit on unsent data, which would also cut off a reader that only pauses.
_SERVERS_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 20, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 4}
_first: dict[tuple[str, ...], int] = {}  # by an endpoint's addresses, the one to begin with


class WrongCertificate(ConnectionError):
    def __init__(self, message: str = "its certificate is not the one in the join string") -> None:
        super().__init__(message)


class Search:
    """The addresses in turn. Each gets little time, unless it turns out that all are slow."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._addresses = endpoint.addresses
        self.failures: dict[str, OSError] = {}  # the latest of each address

    def __iter__(self) -> Iterator[tuple[str, float]]:
        first = _first.get(self._addresses, 0)
        in_turn = self._addresses[first:] + self._addresses[:first]
        if len(in_turn) > 1:
            yield from ((address, _QUICK_SECONDS) for address in in_turn)
        if all(isinstance(failure, TimeoutError) for failure in self.failures.values()):
            yield from ((address, _PATIENT_SECONDS) for address in in_turn)

    def found(self, address: str) -> None:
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
    return endpoint.addresses[_first.get(endpoint.addresses, 0)]


def pass_over(endpoint: Endpoint) -> None:
    _first[endpoint.addresses] = (_first.get(endpoint.addresses, 0) + 1) % len(endpoint.addresses)


class Link(ssl.SSLSocket):
    """One thread may read while another writes, which OpenSSL by itself does not allow.

    It never blocks inside OpenSSL. While it waits outside, it watches for its server being replaced.
    """

    turn: threading.Lock
    is_replaced: Callable[[], bool]
    _limit_seconds: float | None = None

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
    """With `pinned`, the caller must check the certificate with `check_pin`."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.sslsocket_class = ssl.TLSVersion.TLSv1_3, Link
    if pinned:
        made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
    else:
        made.load_default_certs()
    return made


def check_pin(endpoint: Endpoint, certificate: bytes | None) -> None:
    if hashlib.sha256(certificate or b"").hexdigest() != endpoint.fingerprint:
        raise WrongCertificate


def tune(link: socket.socket, *, serving: bool = False) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **(_SERVERS_KEEP_ALIVE if serving else _KEEP_ALIVE)}.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)


def connect(endpoint: Endpoint) -> socket.socket:
    for address, seconds in (search := Search(endpoint)):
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
        raise WrongCertificate if isinstance(error, ssl.SSLCertVerificationError) else error from None
    return link


def is_replaced(endpoint: Endpoint, address: str) -> bool:
    """Whether the server at `address` is frozen or cut off while another is not. One that is only busy is kept."""
    others = [other for other in endpoint.addresses if other != address]
    if not others or _answers(endpoint, address):
        return False
    if found := next((other for other in others if _answers(endpoint, other)), None):
        Search(endpoint).found(found)
    return found is not None


def _answers(endpoint: Endpoint, address: str) -> bool:
    with suppress(OSError), _connect_to(endpoint, address, _QUICK_SECONDS):
        return True
    return False
