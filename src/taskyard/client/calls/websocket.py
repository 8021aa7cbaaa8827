"""A WebSocket on a blocking socket, for one thread that reads and any that send.

The library's own client would pass every message through one more thread.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from taskyard.model.messages.endpoint import Endpoint
from taskyard.transport.dialling import dial

_READ_BYTES = 64 * 1024
_OPENING_SECONDS = 10.0


class WebSocket:
    """A client's WebSocket connection to the server."""

    def __init__(self, endpoint: Endpoint, path: str) -> None:
        """Connect. This and the other methods raise OSError or WebSocketException on failure."""
        self._protocol = ClientProtocol(parse_uri(f"ws://taskyard{path}"), max_size=None)
        self._sending = threading.Lock()
        self.socket = dial(endpoint)
        try:
            self._open(endpoint.headers())
        except BaseException:
            self.socket.close()
            raise

    def _open(self, headers: dict[str, str]) -> None:
        request = self._protocol.connect()
        request.headers.update(headers)
        self._protocol.send_request(request)
        self.socket.settimeout(_OPENING_SECONDS)
        while self._protocol.state is State.CONNECTING and not self._protocol.handshake_exc:
            self._exchange()
        if self._protocol.handshake_exc:
            raise ConnectionError("it refused the link")
        self.socket.settimeout(None)

    def _exchange(self) -> None:
        """Send any pending protocol frames, such as a pong, and then wait for more data from the server."""
        if answer := b"".join(self._protocol.data_to_send()):
            self._write(answer)
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionResetError("it hung up")
        self._protocol.receive_data(data)

    def _write(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(data)

    def send(self, message: bytes) -> None:
        self._write(Frame(Opcode.BINARY, message).serialize(mask=True))

    def messages(self) -> Iterator[bytes]:
        """Yield each binary message, until the server closes the connection."""
        parts = []
        while True:
            for event in self._protocol.events_received():
                if isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                    parts.append(event.data)
                    if event.fin:
                        yield b"".join(parts)
                        parts = []
            if self._protocol.state is not State.OPEN:
                return
            self._exchange()

    def hang_up(self) -> None:
        """Shut the socket down, which wakes any thread that is reading or sending."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
