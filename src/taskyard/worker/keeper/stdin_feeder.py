"""Write the submitter's input to a task's stdin, and count how much of it the task has read."""

import math
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from taskyard.model.limits import MAX_INPUT_BYTES
from taskyard.model.messages.wire import Input, Key, WantInput
from taskyard.system import pipes
from taskyard.transport import input_shortcut

# The kernel does not say when a pipe becomes empty. It is checked at intervals that grow with the time spent waiting.
_CHECK_FRACTION, _SHORTEST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.125, 0.001, 0.25
_GLANCE_SECONDS = 0.00002  # between checks while a task reads quickly, since the poller counts whole milliseconds


class StdinFeeder:
    """Feeds one attempt through the writing end of its stdin pipe, or through its terminal.

    For a pipe, it asks for the next piece only once the task has read the last one. So the offset of each request
    tells the submitter how much input to consume. Requests go through the server, unless the submitter has taken the
    shortcut that is offered once the task has read much.
    """

    def __init__(
        self,
        descriptor: int,
        key: Key,
        poller: select.poll,
        send: Callable[[WantInput], None],
        *,
        typed: bool,
        offers_shortcut: bool = False,
    ) -> None:
        self.check_at = math.inf  # when to call `check`, by the monotonic clock
        self._descriptor: int | None = descriptor  # the feeder owns it; None once it is closed
        self._key, self._poller, self._send, self._typed = key, poller, send, typed
        self._offers_shortcut = offers_shortcut
        self._written_bytes = 0
        self._written_at = 0.0  # when the last piece was completely written
        self._is_asking = False  # a request is open
        self._piece: bytes | int = b""  # the one being written: its bytes, or the descriptor that holds them
        self._unwritten_bytes = 0  # of that piece
        self._shortcut = ""  # its name, once it has been offered
        self._listener: socket.socket | None = None  # of the shortcut, until the submitter connects
        self._link: socket.socket | None = None  # to the submitter, from then on
        os.set_blocking(descriptor, False)
        self._ask()

    def expects(self, message: Input) -> bool:
        """Whether this is the next piece, and not a repeat."""
        return self._is_asking and self._link is None and message.offset == self._written_bytes

    def take(self, data: bytes) -> None:
        """Begin to write a piece. An empty piece ends the input, and any that comes after that is ignored."""
        if data and self._descriptor is not None:
            self._begin(data, len(data))
        else:
            self.close()

    def handle(self, ready: int) -> None:
        """Act on a descriptor that the poller has reported. One that has been closed since is ignored."""
        if ready == self._descriptor:
            self._write(ready)
        elif self._listener and ready == self._listener.fileno():
            self._accept(self._listener)
        elif self._link and ready == self._link.fileno():
            self._receive(self._link)

    def check(self, now: float) -> None:
        """Ask for the next piece if the task has read this one, or else set the time to check again."""
        if self._unread_bytes():
            pause = (now - self._written_at) * _CHECK_FRACTION
            self.check_at = now + min(max(pause, _SHORTEST_CHECK_SECONDS), _LONGEST_CHECK_SECONDS)
        else:
            self.check_at = math.inf
            self._ask()

    @property
    def read_bytes(self) -> int:
        """How much the task has read so far."""
        return self._written_bytes - self._unread_bytes()

    def close(self) -> None:
        """End the task's input, and freeze the count of what it has read."""
        if self._descriptor is not None:
            self._written_bytes = self.read_bytes
            self._drop_piece()
            self._close_shortcut()
            os.close(self._descriptor)
            self._descriptor, self.check_at, self._is_asking = None, math.inf, False

    def _begin(self, piece: bytes | int, size: int) -> None:
        """Take the answer to the open request, and write it whenever the pipe has space."""
        assert self._descriptor is not None
        self._piece, self._unwritten_bytes, self._is_asking = piece, size, False
        self._poller.register(self._descriptor, select.POLLOUT)

    def _write(self, descriptor: int) -> None:
        """Write more of the piece. After the last of it, wait a moment for the task to read it."""
        try:
            if isinstance(self._piece, int):
                written = os.splice(self._piece, descriptor, self._unwritten_bytes, flags=os.SPLICE_F_NONBLOCK)
            else:
                written = os.write(descriptor, memoryview(self._piece)[-self._unwritten_bytes :])
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.close()
            return
        self._written_bytes += written
        self._unwritten_bytes -= written
        if not self._unwritten_bytes:
            self._drop_piece()
            self._written_at = now = time.monotonic()
            while self._shortcut and self._unread_bytes() and now < self._written_at + _SHORTEST_CHECK_SECONDS:
                time.sleep(_GLANCE_SECONDS)
                now = time.monotonic()
            self.check(now)

    def _drop_piece(self) -> None:
        """Stop writing the present piece, if there is one."""
        if self._piece != b"" and self._descriptor is not None:
            self._poller.unregister(self._descriptor)
        if isinstance(self._piece, int):
            os.close(self._piece)
        self._piece = b""

    def _unread_bytes(self) -> int:
        """Return how much is in the pipe that the task has not read."""
        return 0 if self._descriptor is None or self._typed else pipes.buffered_bytes(self._descriptor)

    def _ask(self) -> None:
        """Ask the submitter for the next piece."""
        self._is_asking = True
        if self._link:
            input_shortcut.ask(self._link, self._written_bytes)
            return
        if self._offers_shortcut and not self._shortcut and self._written_bytes >= pipes.BULK_BYTES:
            self._offer_shortcut()
        self._send(WantInput(self._key, self._written_bytes, self._typed, self._shortcut))

    def _offer_shortcut(self) -> None:
        """Prepare for much input: enlarge the pipe, and listen for the submitter."""
        assert self._descriptor is not None
        pipes.enlarge(self._descriptor, MAX_INPUT_BYTES)
        with suppress(OSError):  # the input then goes on through the server
            self._listener, self._shortcut = input_shortcut.listen()
            self._poller.register(self._listener, select.POLLIN)

    def _accept(self, listener: socket.socket) -> None:
        """Take the submitter's connection, and repeat an open request there."""
        try:
            link = input_shortcut.accept(listener)
        except OSError:  # the input then goes on through the server
            self._close_shortcut()
            return
        if link:
            self._close_shortcut()
            self._link = link
            self._poller.register(link, select.POLLIN)
            if self._is_asking:
                self._ask()

    def _receive(self, link: socket.socket) -> None:
        """Take the submitter's answer. If it has gone, ask the server, which decides when the input is cut off."""
        try:
            piece = input_shortcut.receive(link)
        except ConnectionError:
            self._close_shortcut()
            if self._is_asking:
                self._ask()
            return
        if piece:
            self._begin(*piece)
        else:
            self.close()

    def _close_shortcut(self) -> None:
        """Close the listener or the link, whichever is open."""
        if opened := self._listener or self._link:
            self._poller.unregister(opened)
            opened.close()
        self._listener = self._link = None
