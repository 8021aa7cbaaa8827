"""Stands between the server and a worker or client, and loses the message that a test names."""

import socket
import threading
from contextlib import suppress

import msgspec

from taskyard.model.messages import wire
from taskyard.system.home import connect, short_address
from tests.rig import until

_decode = msgspec.msgpack.Decoder(wire.FromWorker | wire.Order).decode
_BINARY_FRAME = 2


class Proxy:
    def __init__(self, path, server_socket):
        self.address = f"unix:{path}"
        self.seen = []  # every message of a worker's link that was passed on, and the head of every HTTP message
        self._server_socket = server_socket
        self._trap = self._caught = None
        self._down = False
        self._ends, self._threads = [], []
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        with short_address(str(path)) as address:
            self._listener.bind(address)
        self._listener.listen()
        self._start(self._accept)

    def stall_at(self, matches):
        """From the first message that matches, nothing passes in either direction, and nobody is told."""
        self._caught, self._trap = None, matches

    def caught(self):
        return until(lambda: self._caught, "the message that the proxy waits for")

    def stall(self):
        self._down = True

    def cut(self):
        """Hang up on both sides, and on whoever calls until `mend`."""
        with self._lock:
            self._down = True
            _hang_up(*self._ends)

    def mend(self):
        """What was sent during a stall is gone, so its connections end."""
        self.cut()
        self._down = False

    def close(self):
        _hang_up(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in [self._listener, *self._ends]:
            end.close()

    def _start(self, work, *arguments):
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    far = None
                    with suppress(OSError):
                        far = None if self._down else connect(self._server_socket)
                    if far is None:
                        near.close()
                        continue
                    self._ends += near, far
                    self._start(self._relay, near, far)
                    self._start(self._relay, far, near)

    def _relay(self, source, target):
        with suppress(OSError, EOFError), source.makefile("rb") as stream:
            for raw, message in _messages(stream):
                with self._lock:
                    if message is not None and self._trap and self._trap(message):
                        self._trap, self._down, self._caught = None, True, message
                    if self._down:
                        continue
                    self.seen.append(message)
                target.sendall(raw)
        if not self._down:
            _hang_up(source, target)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _messages(stream):
    """The bytes of each message, and what they mean."""

    def read(count):
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += read(1)
    yield head, head
    if b"websocket" not in head.lower():
        while data := stream.read1():
            yield data, None
        return
    while True:
        start = read(2)
        long_length = read({126: 2, 127: 8}.get(start[1] & 127, 0))
        mask = read(4 if start[1] & 128 else 0)
        payload = read(int.from_bytes(long_length) or start[1] & 127)
        plain = bytes(byte ^ mask[at % 4] for at, byte in enumerate(payload)) if mask else payload
        yield start + long_length + mask + payload, _decode(plain) if start[0] & 15 == _BINARY_FRAME else None
