"""Look at the standard input without consuming it, so that what a task does not read is left for the next reader."""

import errno
import os
import select
import stat
import time
from abc import ABC, abstractmethod

from taskyard.model.limits import MAX_INPUT_BYTES
from taskyard.system import memory_files, pipes
from taskyard.transport.input_shortcut import Piece

_STDIN = 0
_PAGE_BYTES = 4096
_GATHER_SECONDS = 0.001
_ENDLESS_DEVICES = [os.makedev(1, minor) for minor in (5, 8, 9)]  # /dev/zero, /dev/random and /dev/urandom


class Source(ABC):
    """The standard input. No method waits for input to arrive."""

    @abstractmethod
    def peek(self, skip: int) -> tuple[bytes, bool]:
        """Return a piece that begins `skip` bytes ahead, and whether the input ends with it."""

    @abstractmethod
    def consume(self, count: int) -> None:
        """Remove bytes that `peek` or `lend` has returned."""

    def lend(self) -> Piece | None:
        """Return the first piece in a descriptor of its own, or None if there is no input now."""
        if not (data := self.peek(0)[0]):
            return None
        descriptor = memory_files.create()
        return Piece(descriptor, os.pwrite(descriptor, data, 0))


def standard_input() -> Source | None:
    """Return a `Source` for the standard input.

    Return None for a terminal, for /dev/null and similar devices, and for a descriptor that is closed.
    """
    try:
        status = os.fstat(_STDIN)
    except OSError:
        return None
    kind = stat.S_IFMT(status.st_mode)
    if kind in (stat.S_IFREG, stat.S_IFBLK) or (kind == stat.S_IFCHR and status.st_rdev in _ENDLESS_DEVICES):
        return _File()
    return {stat.S_IFIFO: _Pipe(), stat.S_IFSOCK: _Socket()}.get(kind)


class _File(Source):
    """Standard input that can seek, such as a regular file."""

    def peek(self, skip: int) -> tuple[bytes, bool]:
        start = os.lseek(_STDIN, 0, os.SEEK_CUR) + skip
        data = os.pread(_STDIN, MAX_INPUT_BYTES, start)
        return data, not os.pread(_STDIN, 1, start + len(data))

    def consume(self, count: int) -> None:
        os.lseek(_STDIN, count, os.SEEK_CUR)


class _Stream(Source):
    """Standard input that cannot seek.

    Only what is in the kernel's buffer can be seen, so more comes into view as the start is consumed.
    """

    @abstractmethod
    def _copy(self, count: int) -> bytes:
        """Return at most the first `count` bytes, and leave them in the buffer."""

    def peek(self, skip: int) -> tuple[bytes, bool]:
        earlier = skip
        while (buffered := pipes.buffered_bytes(_STDIN)) >= earlier + _PAGE_BYTES and buffered < MAX_INPUT_BYTES:
            earlier = buffered
            time.sleep(_GATHER_SECONDS)  # the writer is busy, and larger pieces are faster
        poller = select.poll()
        poller.register(_STDIN, select.POLLRDHUP)
        is_closed = bool(poller.poll(0))
        buffered = pipes.buffered_bytes(_STDIN)
        data = self._copy(min(buffered, skip + MAX_INPUT_BYTES))[skip:] if buffered > skip else b""
        return data, is_closed and skip + len(data) >= buffered

    def consume(self, count: int) -> None:
        # Another reader may have taken those bytes meanwhile.
        while (there := min(count, pipes.buffered_bytes(_STDIN))) > 0:
            count -= self._discard(there)

    def _discard(self, count: int) -> int:
        """Remove at most `count` bytes from the buffer, and return how many were removed."""
        return len(os.read(_STDIN, count))


class _Pipe(_Stream):
    """Standard input that is a pipe. The system call tee(2) copies from it without consuming."""

    def _copy(self, count: int) -> bytes:
        if not (piece := self._tee(count)):
            return b""
        try:
            return os.read(piece.descriptor, piece.size)
        finally:
            os.close(piece.descriptor)

    def lend(self) -> Piece | None:
        return self._tee(MAX_INPUT_BYTES // 2)  # the writer fills the other half meanwhile

    def _tee(self, count: int) -> Piece | None:
        """Copy at most the first `count` bytes into a new pipe, and return it. Return None if there are no bytes."""
        import ctypes

        from taskyard.system.process_state import libc

        reading, writing = os.pipe()
        pipes.enlarge(writing, pipes.capacity_bytes(_STDIN))
        copied, number = libc.tee(_STDIN, writing, ctypes.c_size_t(count), os.SPLICE_F_NONBLOCK), ctypes.get_errno()
        os.close(writing)
        if copied > 0:
            return Piece(reading, copied)
        os.close(reading)
        if copied < 0 and number != errno.EAGAIN:
            raise OSError(number, os.strerror(number))
        return None

    def _discard(self, count: int) -> int:
        with open(os.devnull, "wb", buffering=0) as nowhere:
            return os.splice(_STDIN, nowhere.fileno(), count)

    def consume(self, count: int) -> None:
        super().consume(count)
        if count >= pipes.BULK_BYTES:
            pipes.enlarge(_STDIN, MAX_INPUT_BYTES)


class _Socket(_Stream):
    """Standard input that is a socket."""

    def _copy(self, count: int) -> bytes:
        import socket

        with socket.socket(fileno=os.dup(_STDIN)) as connection:
            try:
                return connection.recv(count, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            except BlockingIOError:
                return b""
