"""The parser of the HTTP messages that pass between clients and services."""

import asyncio
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.server.services.messages import BrokenMessage, MessageReader
from tests.fuzzing import examples

REQUESTS = (
    b"POST /a HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi"
    b"PUT /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nho\r\n0\r\nLate: 1\r\n\r\n"
)
RESPONSES = (
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
    b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nho"
)


class Pieces:
    """A stream that has received these bytes in pieces, and has then ended."""

    def __init__(self, data, piece_bytes):
        self._pieces = deque(data[at : at + piece_bytes] for at in range(0, len(data), piece_bytes))

    async def read(self):
        return self._pieces.popleft() if self._pieces else b""

    def unread(self, data):
        if data:
            self._pieces.appendleft(data)


def bodies_in(data, piece_bytes, *, of_requests):
    """Return the body of each whole message, and why the reading ended."""

    async def read():
        reader, bodies = MessageReader(Pieces(data, piece_bytes), of_requests=of_requests), []
        try:
            while True:
                head, body = await reader.head(), b""
                while piece := await reader.piece():
                    body += piece
                assert head.length in (None, len(body)) or head.status in (204, 304)
                bodies.append(body)
        except BrokenMessage as error:
            return bodies, str(error)

    return asyncio.run(read())


@pytest.mark.parametrize("data", [REQUESTS, RESPONSES], ids=["requests", "responses"])
@examples(200)
@given(at=st.integers(0, 120), cut=st.integers(0, 3), noise=st.binary(max_size=3), piece_bytes=st.integers(1, 130))
def test_a_damaged_stream_gives_whole_messages_and_then_breaks(data, at, cut, noise, piece_bytes):
    of_requests = data is REQUESTS
    assert bodies_in(data, piece_bytes, of_requests=of_requests)[0] == [b"hi", b"ho"]
    bodies, _ = bodies_in(data[:at] + noise + data[at + cut :], piece_bytes, of_requests=of_requests)
    assert len(bodies) <= 3


def test_endless_headers_are_refused():
    head = b"GET / HTTP/1.1\r\n" + b"Name: value\r\n" * 50_000
    assert bodies_in(head, 4096, of_requests=True) == ([], "its headers are too long")
