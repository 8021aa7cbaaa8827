"""Upload blobs to the server and download them, in pieces, on connections that are kept for the next blob.

Clients and workers call this from threads.
"""

import atexit
import errno
import http.client
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from taskyard.model.blob_names import Checksum
from taskyard.model.errors import NotFound, StandingBy, Unavailable, error_for
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.protocol import API
from taskyard.model.text import decode_json
from taskyard.transport.dialling import dial, pass_over

_PIECE_BYTES = 1024 * 1024
_IDLE_SECONDS = 4.0  # the server closes a connection after five
_NO_CAUSE = "the server refused a large value. `taskyard server status` may say why."


class Body(NamedTuple):
    """The content of a blob that is to be uploaded."""

    size: int
    pieces: Callable[[], Iterable[bytes]]  # from the beginning, each time that it is called

    @classmethod
    def of_pieces(cls, pieces: Sequence[bytes]) -> "Body":
        """Return the body that consists of these pieces."""
        return cls(sum(map(len, pieces)), lambda: pieces)

    @classmethod
    def of_file(cls, descriptor: int) -> "Body":
        """Return the body that an open file holds now."""
        size = os.fstat(descriptor).st_size

        def pieces() -> Iterator[bytes]:
            for offset in range(0, size, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, size - offset)
                yield os.pread(descriptor, wanted, offset).ljust(wanted, b"\0")  # if it shrinks, its checksum fails

        return cls(size, pieces)


class _IdleConnections:
    """The connections of this process that no request is using."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Endpoint, http.client.HTTPConnection]] = []  # with when they were last used

    def take(self, server: Endpoint) -> http.client.HTTPConnection | None:
        """Remove and return the latest connection to this server, after closing all that have idled for too long."""
        with self._lock:
            while self._idle and self._idle[0][0] < time.monotonic() - _IDLE_SECONDS:
                self._idle.pop(0)[2].close()
            for at in reversed(range(len(self._idle))):
                if self._idle[at][1] == server:
                    return self._idle.pop(at)[2]
        return None

    def put(self, server: Endpoint, connection: http.client.HTTPConnection) -> None:
        """Keep a connection for the next request."""
        with self._lock:
            self._idle.append((time.monotonic(), server, connection))

    def close(self) -> None:
        """Close all of them, at exit or in a forked child, where another thread may have held the lock."""
        self._lock = threading.Lock()
        while self._idle:
            self._idle.pop()[2].close()


_connections = _IdleConnections()
atexit.register(_connections.close)
os.register_at_fork(after_in_child=_connections.close)


def _ask(
    server: Endpoint, method: str, name: str, body: Body | None
) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
    """Send a request, and read the head of its answer. If a kept connection proves to be broken, use another."""
    headers = server.headers() | ({"Content-Length": str(body.size)} if body else {})
    while True:
        kept = _connections.take(server)
        connection = kept or http.client.HTTPConnection("taskyard")
        try:
            if not kept:
                connection.sock = dial(server)
            connection.request(method, f"{API}/blobs/{name}", body.pieces() if body else None, headers)
            return connection, connection.getresponse()
        except BaseException as error:
            connection.close()
            if not (kept and isinstance(error, OSError | http.client.HTTPException)):
                raise


@contextmanager
def _request(server: Endpoint, method: str, name: str, body: Body | None = None) -> Iterator[http.client.HTTPResponse]:
    """Make an HTTP request about a blob, and yield the successful response. Raises Unavailable if a retry may help."""
    try:
        connection, answer = _ask(server, method, name, body)
        is_reusable = False
        try:
            if answer.status != 200:
                text = answer.read()
                is_reusable = answer.status == NotFound.http_status
                if answer.status == StandingBy.http_status:
                    pass_over(server)
                raise error_for(answer.status, decode_json(text, dict[str, str])["error"] if text else _NO_CAUSE)
            yield answer
            if answer.length:
                raise ConnectionError("it was cut short")
            is_reusable = True
        finally:
            answer.close()
            if is_reusable and not answer.will_close:
                _connections.put(server, connection)
            else:
                connection.close()
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # the disk here, not the link
            raise
        raise Unavailable(f"cannot move a value to or from the server: {error}.") from None


def put(server: Endpoint, name: str, body: Body, *, may_be_there: bool = False) -> None:
    """Send a blob to the server. With `may_be_there`, first ask whether that is needed."""
    if may_be_there:
        with suppress(NotFound), _request(server, "HEAD", name):
            return
    with _request(server, "PUT", name, body) as answer:
        answer.read()


def upload(server: Endpoint, name: str, content: bytes) -> None:
    """Send a blob to the server, unless it has it."""
    put(server, name, Body.of_pieces([content]), may_be_there=True)


def download(server: Endpoint, name: str, into: BinaryIO, span: tuple[int, int] | None = None) -> None:
    """Write a blob, or a span of a segment, into a file. Raises NotFound if it is gone or does not match its name."""
    checksum = Checksum(name)
    with _request(server, "GET", f"{name}?start={span[0]}&stop={span[1]}" if span else name) as answer:
        buffer = memoryview(bytearray(min(answer.length or 1, _PIECE_BYTES)))
        while size := answer.readinto(buffer):
            checksum.update(buffer[:size])
            into.write(buffer[:size])
    if not checksum.matches():
        raise NotFound(
            f"the value in the server's file blobs/{name} is damaged: it does not match its checksum.\n"
            "Run the call again, and check the disks of the server and the worker."
        )


def download_segment(server: Endpoint, name: str) -> bytearray:
    """Return the content of a segment. Raises NotFound if it is gone."""
    with _request(server, "GET", name) as answer:
        content = bytearray(answer.length or 0)
        answer.readinto(content)
    return content
