"""One HTTP request on the server's socket. `http.client` would add a quarter to the time of every command."""

from taskyard.home import connect
from taskyard.model.errors import TaskyardError, TooLarge, Unavailable, error_for
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.protocol import API, PROTOCOL, PROTOCOL_HEADER
from taskyard.model.text import decode_json, to_bytes
from taskyard.model.units import format_size

_UNRESERVED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._,")


class NoAnswer(Exception):
    def __init__(self, cause: str, *, sent: bool) -> None:
        super().__init__(cause)
        self.sent = sent  # the server may have carried the request out


def escaped(text: str) -> str:
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in to_bytes(text))


def request(
    socket_path: str, method: str, target: str, body: bytes = b"", headers: str = "", timeout: float | None = None
) -> bytes:
    """The body of a successful answer. A refusal is raised as the error that it stands for."""
    if len(body) > MAX_BODY_BYTES:
        raise TooLarge(f"the request is past the limit of {format_size(MAX_BODY_BYTES)}. Split it into several jobs.")
    try:
        link = connect(socket_path)
    except OSError as error:
        raise NoAnswer(error.strerror or "", sent=False) from None
    head = (
        f"{method} {API}{target} HTTP/1.1\r\nHost: taskyard\r\nConnection: close\r\n{PROTOCOL_HEADER}: {PROTOCOL}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    )
    with link, link.makefile("rb") as answer:
        link.settimeout(timeout)
        try:
            try:
                link.sendall(head.encode() + body)
            except BrokenPipeError:  # it may have refused before the end
                link.settimeout(1)
            status, length = answer.readline().split()[1:2], -1
            while line := answer.readline().strip():
                name, _, value = line.partition(b":")
                length = int(value) if name.lower() == b"content-length" else length
            content = answer.read(max(length, 0))
        except TimeoutError:
            raise Unavailable(f"the server at {socket_path} does not answer. Try `taskyard server restart`.") from None
        except OSError as error:
            raise NoAnswer(error.strerror or "", sent=True) from None
    if len(content) != length:
        raise NoAnswer("it hung up", sent=True)
    if status == [b"200"]:
        return content
    try:
        message = decode_json(content, dict[str, str])["error"]
    except (TaskyardError, KeyError):
        raise NoAnswer(f"it answered with status {b''.join(status).decode()}", sent=True) from None
    raise error_for(int(status[0]), message)
