"""Look at the standard input without consuming it, so that what a task does not read is left for the next reader."""

import errno
import fcntl
import os
import select
import stat
import sys
import termios
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from taskyard.model.limits import MAX_INPUT_BYTES

_STDIN = 0
_PAGE_BYTES = 4096
_BULK_BYTES = 32 * 1024  # a task that reads this much at once is given a larger pipe
_GATHER_SECONDS = 0.001
_ENDLESS_DEVICES = [os.makedev(1, minor) for minor in (5, 8, 9)]  # /dev/zero, /dev/random and /dev/urandom


class Source(ABC):
    """The standard input. No method waits for input to arrive."""

    @abstractmethod
    def peek(self, skip: int) -> tuple[bytes, bool]:
        """Return a piece that begins `skip` bytes ahead, and whether the input ends with it."""

    @abstractmethod
    def consume(self, count: int) -> None:
        """Remove bytes that `peek` has returned."""


def standard_input() -> Source | None:
    """Return None for a terminal, for /dev/null and similar devices, and for a descriptor that is closed."""
    try:
        status = os.fstat(_STDIN)
    except OSError:
        return None
    kind = stat.S_IFMT(status.st_mode)
    if kind in (stat.S_IFREG, stat.S_IFBLK) or (kind == stat.S_IFCHR and status.st_rdev in _ENDLESS_DEVICES):
        return _File()
    return {stat.S_IFIFO: _Pipe(), stat.S_IFSOCK: _Socket()}.get(kind)


class _File(Source):
    def peek(self, skip: int) -> tuple[bytes, bool]:
        start = os.lseek(_STDIN, 0, os.SEEK_CUR) + skip
        data = os.pread(_STDIN, MAX_INPUT_BYTES, start)
        return data, not os.pread(_STDIN, 1, start + len(data))

    def consume(self, count: int) -> None:
        os.lseek(_STDIN, count, os.SEEK_CUR)


class _Stream(Source):
    """Only what is in the kernel's buffer can be seen, so more comes into view as the start is consumed."""

    @abstractmethod
    def _copy(self, count: int) -> bytes:
        """Return at most the first `count` bytes, and leave them in the buffer."""

    def peek(self, skip: int) -> tuple[bytes, bool]:
        earlier = skip
        while (buffered := _buffered_bytes()) >= earlier + _PAGE_BYTES and buffered < MAX_INPUT_BYTES:
            earlier = buffered
            time.sleep(_GATHER_SECONDS)  # the writer is busy, and larger pieces are faster
        poller = select.poll()
        poller.register(_STDIN, select.POLLRDHUP)
        is_closed = bool(poller.poll(0))
        buffered = _buffered_bytes()
        data = self._copy(min(buffered, skip + MAX_INPUT_BYTES))[skip:] if buffered > skip else b""
        return data, is_closed and skip + len(data) >= buffered

    def consume(self, count: int) -> None:
        # Another reader may have taken those bytes meanwhile.
        while (there := min(count, _buffered_bytes())) > 0:
            count -= len(os.read(_STDIN, there))


class _Pipe(_Stream):
    def _copy(self, count: int) -> bytes:
        import ctypes

        tee = ctypes.CDLL(None, use_errno=True).tee
        tee.argtypes, tee.restype = [ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_uint], ctypes.c_ssize_t
        reading, writing = os.pipe()
        try:
            _enlarge(writing, fcntl.fcntl(_STDIN, fcntl.F_GETPIPE_SZ))
            copied = tee(_STDIN, writing, count, os.SPLICE_F_NONBLOCK)
            if copied < 0 and (number := ctypes.get_errno()) != errno.EAGAIN:
                raise OSError(number, os.strerror(number))
            return os.read(reading, copied) if copied > 0 else b""
        finally:
            os.close(reading)
            os.close(writing)

    def consume(self, count: int) -> None:
        super().consume(count)
        if count >= _BULK_BYTES:
            _enlarge(_STDIN, MAX_INPUT_BYTES)


class _Socket(_Stream):
    def _copy(self, count: int) -> bytes:
        import socket

        with socket.socket(fileno=os.dup(_STDIN)) as connection:
            try:
                return connection.recv(count, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            except BlockingIOError:
                return b""


def _buffered_bytes() -> int:
    return int.from_bytes(fcntl.ioctl(_STDIN, termios.FIONREAD, bytes(4)), sys.byteorder)


def _enlarge(pipe: int, size: int) -> None:
    if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) < size:
        with suppress(PermissionError):  # the account is at its limit for pipes, so the pieces stay small
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)
