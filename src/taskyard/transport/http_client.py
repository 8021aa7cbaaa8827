"""One HTTP request to the server. `http.client` would add a quarter to the time of every command."""

from collections.abc import Callable

from taskyard.model.errors import StandingBy, TaskyardError, TooLarge, Unavailable, error_for
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.protocol import API, BACKUP_PATH, PROTOCOL_HEADER, SERVERS_HEADER
from taskyard.model.text import decode_json, to_bytes
from taskyard.model.units import format_size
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


def request(
    server: Endpoint,
    method: str,
    target: str,
    body: bytes = b"",
    headers: str = "",
    timeout: float | None = None,
    on_addresses: Callable[[list[str]], None] | None = None,
) -> bytes:
    """Send one request, and return the body of a successful answer.

    An error status is raised as the matching `TaskyardError`. `on_addresses` gets the servers' addresses, if the answer
    lists them.
    """
    if len(body) > MAX_BODY_BYTES:
        raise TooLarge(f"the request is past the limit of {format_size(MAX_BODY_BYTES)}. Split it into several jobs.")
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
    with link, link.makefile("rb") as answer:
        link.settimeout(timeout)
        try:
            try:
                link.sendall(head.encode() + body)
            except ConnectionError:  # it may have refused before the end
                link.settimeout(1)
            status, length, addresses = answer.readline().split()[1:2], -1, b""
            while line := answer.readline().strip():
                name, _, value = line.partition(b":")
                if name.lower() == b"content-length":
                    length = int(value)
                elif name.lower() == _SERVERS_HEADER:
                    addresses = value.strip()
            content = answer.read(max(length, 0))
        except OSError as error:
            if isinstance(error, TimeoutError) and not error.errno:  # with one, the kernel has given up on the link
                raise Unavailable(f"the server at {server} does not answer. Try `taskyard server restart`.") from None
            raise NoAnswer(cause_of(error), sent=True) from None
    if len(content) != length:
        raise NoAnswer("it hung up", sent=True)
    if status == [b"200"]:
        if addresses and on_addresses:
            on_addresses(addresses.decode(errors="replace").split(","))
        return content
    if status == [b"%d" % StandingBy.http_status]:
        pass_over(server)
        raise NoAnswer("it stands by", sent=False, may_pass=True)
    try:
        message = decode_json(content, dict[str, str])["error"]
    except (TaskyardError, KeyError):
        raise NoAnswer(f"it answered with status {b''.join(status).decode()}", sent=True) from None
    raise error_for(int(status[0]), message)
