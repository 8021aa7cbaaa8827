"""One HTTP request to the server. `http.client` would add a quarter to the time of every command."""

from collections.abc import Callable
from contextlib import ExitStack
from io import BufferedReader

from taskyard.model.errors import StandingBy, TaskyardError, Unavailable, error_for
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.protocol import API, BACKUP_PATH, PROTOCOL_HEADER, SERVERS_HEADER
from taskyard.model.text import decode_json, to_bytes
from taskyard.transport.dialling import cause_of, dial, pass_over

_SERVERS_HEADER = SERVERS_HEADER.encode()
_UNRESERVED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._,")


class NoAnswer(Exception):
    """The request got no usable answer, because the server is down, hung up or is a standby."""

    def __init__(self, cause: str, *, sent: bool, may_pass: bool = False) -> None:
        super().__init__(cause)
        self.sent = sent  # the server may have carried the request out
        self.may_pass = may_pass  # a standby may be about to take over


def escaped(text: str) -> str:
    """Percent-encode text for a path or a query."""
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in to_bytes(text))


class Answer:
    """The body of a successful answer, to be read in parts. As a context manager, it closes the connection."""

    def __init__(self, server: Endpoint, file: BufferedReader) -> None:
        self._server, self._file = server, file
        self.unread_bytes = 0

    def __enter__(self) -> "Answer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def read(self, count: int) -> bytes:
        """Return exactly `count` more bytes, or raise `NoAnswer`."""
        try:
            data = self._file.read(count)
        except OSError as error:
            raise _failure(self._server, error) from None
        if len(data) != count:
            raise NoAnswer("it hung up", sent=True)
        self.unread_bytes -= count
        return data

    def rest(self) -> bytes:
        """Return all that has not been read, and close the connection."""
        with self:
            return self.read(self.unread_bytes)


def request(
    server: Endpoint,
    method: str,
    target: str,
    body: bytes = b"",
    headers: str = "",
    timeout: float | None = None,
    on_addresses: Callable[[list[str]], None] | None = None,
) -> bytes:
    """Send one request as `begin` does, and return the whole body of its answer."""
    return begin(server, method, target, body, headers, timeout, on_addresses).rest()


def begin(
    server: Endpoint,
    method: str,
    target: str,
    body: bytes = b"",
    headers: str = "",
    timeout: float | None = None,
    on_addresses: Callable[[list[str]], None] | None = None,
) -> Answer:
    """Send one request, and return a successful answer as soon as its head has come.

    An error status is raised as the matching `TaskyardError`. `on_addresses` gets the servers' addresses, if the answer
    lists them.
    """
    try:
        link = dial(server)
    except OSError as error:
        raise NoAnswer(
            cause_of(error), sent=False, may_pass=isinstance(error, TimeoutError) and len(server.addresses) > 1
        ) from None
    standard = server.headers()
    if target == BACKUP_PATH:  # a server of any release serves a request that names no protocol
        del standard[PROTOCOL_HEADER]
    headers += "".join(f"{name}: {value}\r\n" for name, value in standard.items())
    head = (
        f"{method} {API}{target} HTTP/1.1\r\nHost: taskyard\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    )
    with link, ExitStack() as on_failure:  # the connection stays open for as long as its file does
        file = link.makefile("rb")
        answer = on_failure.enter_context(Answer(server, file))
        link.settimeout(timeout)
        try:
            try:
                link.sendall(head.encode() + body)
            except ConnectionError:  # it may have refused before the end
                link.settimeout(1)
            status, fields = b"".join(file.readline().split()[1:2]), {}
            while line := file.readline().strip():
                name, _, value = line.partition(b":")
                fields[name.lower()] = value.strip()
        except OSError as error:
            raise _failure(server, error) from None
        if not (length := fields.get(b"content-length", b"")).isdigit():
            raise NoAnswer("it hung up", sent=True)
        answer.unread_bytes = int(length)
        if status != b"200":
            raise _refusal(server, status, answer.rest())
        if on_addresses and (addresses := fields.get(_SERVERS_HEADER)):
            on_addresses(addresses.decode(errors="replace").split(","))
        on_failure.pop_all()
    return answer


def _failure(server: Endpoint, error: OSError) -> Exception:
    """Return the exception for a connection that has failed in the middle of a request."""
    if isinstance(error, TimeoutError) and not error.errno:  # with one, the kernel has given up on the link
        return Unavailable(f"the server at {server} does not answer. Try `taskyard server restart`.")
    return NoAnswer(cause_of(error), sent=True)


def _refusal(server: Endpoint, status: bytes, content: bytes) -> Exception:
    """Return the exception for an answer with an error status."""
    if status == b"%d" % StandingBy.http_status:
        pass_over(server)
        return NoAnswer("it stands by", sent=False, may_pass=True)
    try:
        return error_for(int(status), decode_json(content, dict[str, str])["error"])
    except (TaskyardError, KeyError):
        return NoAnswer(f"it answered with status {status.decode()}", sent=True)
