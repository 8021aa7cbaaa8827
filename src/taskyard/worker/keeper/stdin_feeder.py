"""Write the submitter's input to a task's stdin, and count how much of it the task has read."""

import fcntl
import math
import os
import select
import sys
import termios
import time
from collections.abc import Callable

from taskyard.model.messages.wire import Input, Key, WantInput

_WRITE_BYTES = 64 * 1024
# The kernel does not say when a pipe becomes empty. It is checked at intervals that grow with the time spent waiting.
_CHECK_FRACTION, _SHORTEST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.125, 0.001, 0.25


class StdinFeeder:
    """Feeds one attempt through the writing end of its stdin pipe, or through its terminal.

    For a pipe, it asks for the next piece only once the task has read the last one. So the offset of each request
    tells the submitter how much input to consume.
    """

    def __init__(
        self, descriptor: int, key: Key, poller: select.poll, send: Callable[[WantInput], None], *, typed: bool
    ) -> None:
        self.descriptor: int | None = descriptor  # the feeder owns it; None once it is closed
        self.check_at = math.inf  # when to call `check`, by the monotonic clock
        self._key, self._poller, self._send, self._typed = key, poller, send, typed
        self._written_bytes = 0
        self._written_at = 0.0  # when the last piece was completely written
        self._unwritten = memoryview(b"")  # the rest of the present piece
        os.set_blocking(descriptor, False)
        self._ask()

    def expects(self, message: Input) -> bool:
        """Whether this is the next piece, and not a repeat."""
        return self.descriptor is not None and not self._unwritten and message.offset == self._written_bytes

    def take(self, data: bytes) -> None:
        """Begin to write a piece. An empty piece ends the input."""
        assert self.descriptor is not None
        if data:
            self._unwritten = memoryview(data)
            self._poller.register(self.descriptor, select.POLLOUT)
        else:
            self.close()

    def write(self) -> None:
        """Write more of the piece, after the poller has reported the descriptor."""
        assert self.descriptor is not None
        try:
            written = os.write(self.descriptor, self._unwritten[:_WRITE_BYTES])
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._poller.unregister(self.descriptor)
            self.close()
            return
        self._written_bytes += written
        self._unwritten = self._unwritten[written:]
        if not self._unwritten:
            self._poller.unregister(self.descriptor)
            self._written_at = time.monotonic()
            self.check(self._written_at)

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
        """End the task's input, and fix the count of what it has read."""
        if self.descriptor is not None:
            self._written_bytes = self.read_bytes
            os.close(self.descriptor)
            self.descriptor, self.check_at = None, math.inf

    def _unread_bytes(self) -> int:
        """Return how much is in the pipe that the task has not read."""
        if self.descriptor is None or self._typed:
            return 0
        return int.from_bytes(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _ask(self) -> None:
        """Ask the submitter for the next piece."""
        self._send(WantInput(self._key, self._written_bytes, typed=self._typed))
