"""Read and write the messages of HTTP/1.1 on a stream."""

from collections import deque
from dataclasses import dataclass

import httptools

from taskyard.transport.streams import Stream

_MOST_HEAD_BYTES = 512 * 1024
Headers = list[tuple[bytes, bytes]]


class BrokenMessage(Exception):
    """A stream has ended in the middle of a message, or what it carries is not HTTP."""


@dataclass(slots=True)
class Head:
    """What comes before the body of a request or a response."""

    headers: Headers  # with their names as they were written
    method: bytes = b""  # this and `target` are for a request
    target: bytes = b""
    status: int = 0  # this and `reason` are for a response
    reason: bytes = b""
    version: bytes = b"1.1"
    keeps_alive: bool = True  # another message may follow on the connection
    is_upgrade: bool = False  # the connection goes on in another protocol
    length: int | None = None  # of the body, if a header gives it
    is_chunked: bool = False

    def __post_init__(self) -> None:
        for name, value in self.headers:
            if (lower := name.lower()) == b"content-length":
                self.length = int(value)
            elif lower == b"transfer-encoding":
                self.is_chunked = value.rstrip().lower().endswith(b"chunked")

    def take(self, name: bytes) -> list[bytes]:
        """Remove the headers with this lower-case name, and return their values."""
        if values := [value for each, value in self.headers if each.lower() == name]:
            self.headers = [header for header in self.headers if header[0].lower() != name]
        return values

    def encoded(self) -> bytes:
        """Return the head as it is sent."""
        if self.method:
            start = b"%s %s HTTP/%s" % (self.method, self.target, self.version)
        else:
            start = b"HTTP/%s %d %s" % (self.version, self.status, self.reason)
        return b"\r\n".join([start, *map(b": ".join, self.headers), b"\r\n"])

    def framed(self, piece: bytes) -> bytes:
        """Return a piece of the body as it is sent. An empty piece is the end."""
        return b"%x\r\n%s\r\n" % (len(piece), piece) if self.is_chunked else piece


class MessageReader:
    """Parses the requests or the responses that arrive on a stream. The `on_` methods are the parser's callbacks."""

    def __init__(self, stream: Stream, *, of_requests: bool) -> None:
        self._stream = stream
        self._parser = httptools.HttpRequestParser(self) if of_requests else httptools.HttpResponseParser(self)
        self._parsed: deque[Head | bytes] = deque()  # for each message its head, the pieces of its body, and b""
        self._line, self._headers = b"", Headers()  # the target or reason, and the headers, that are being parsed
        self._ends_at_close = False  # the present body has no other end

    def on_message_begin(self) -> None:
        self._line, self._headers = b"", []

    def on_url(self, part: bytes) -> None:
        self._line += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, head = self._parser, Head(self._headers)
        if isinstance(parser, httptools.HttpRequestParser):
            head.method, head.target = parser.get_method(), self._line
        else:
            head.status, head.reason = parser.get_status_code(), self._line
            self._ends_at_close = head.length is None and not head.is_chunked
        head.version, head.keeps_alive = parser.get_http_version().encode(), parser.should_keep_alive()
        head.is_upgrade = parser.should_upgrade()
        self._parsed.append(head)
        self._headers = []  # for trailers, which are dropped

    def on_body(self, piece: bytes) -> None:
        if piece:
            self._parsed.append(piece)

    def on_message_complete(self) -> None:
        self._parsed.append(b"")

    @property
    def has_parsed(self) -> bool:
        """Whether the next `head` or `piece` would return without reading."""
        return bool(self._parsed)

    async def head(self) -> Head:
        """Return the next message's head, skipping interim responses."""
        while True:
            if isinstance(found := await self._next(), Head) and (found.status == 101 or found.status // 100 != 1):
                return found

    async def piece(self) -> bytes:
        """Return the next piece of the present message's body, or b"" at its end."""
        found = await self._next()
        assert isinstance(found, bytes)
        return found

    async def _next(self) -> Head | bytes:
        """Read until something has been parsed, and return it. Raise BrokenMessage."""
        unparsed_bytes = 0
        while not self._parsed:
            if unparsed_bytes > _MOST_HEAD_BYTES:
                raise BrokenMessage("its headers are too long")
            if not (data := await self._stream.read()):
                if self._ends_at_close:
                    self._ends_at_close = False
                    return b""
                raise BrokenMessage("the connection was closed")
            unparsed_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._stream.unread(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                if not self._parsed:
                    raise BrokenMessage(f"it is not valid HTTP ({error})") from None
                self._stream.unread(data)  # to fail again once what came before has been taken
        return self._parsed.popleft()
