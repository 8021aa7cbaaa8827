"""An attempt's output on the worker's disk, from when the keeper catches it until the server has committed it.

A task writes to a pipe and not to the file itself, since `echo x > /dev/stderr` would open a file anew and empty it.
"""

import ctypes
import errno
import io
import os
from contextlib import suppress

from taskyard.model.messages.wire import STDERR, STDOUT, Key
from taskyard.model.units import format_size
from taskyard.worker.options import say

_CHECK_EVERY_BYTES = 1024 * 1024
_HOLE_BYTES = 1024 * 1024
_PUNCH_HOLE_KEEP_SIZE = 3


def path_of(folder: str, key: Key, stream: int) -> str:
    """Return the path of the spool file for one stream of an attempt."""
    return f"{folder}/{key[0]}.{key[1]}.{stream}"


def disk_problem(where: int | str, written_bytes: int, min_free_bytes: int) -> str | None:
    """Return why an attempt that has written this much must stop, if it must.

    It stops while more than `min_free_bytes` is free, so that the worker can go on with other tasks. On a disk that
    others have already filled beyond that, it stops once it has written more than is left.
    """
    disk = os.statvfs(where)
    free, margin = disk.f_bavail * disk.f_frsize, max(min_free_bytes, 4 * _CHECK_EVERY_BYTES)
    spare = free - min_free_bytes
    is_using_up_the_spare = -written_bytes < spare < min(written_bytes, margin)
    if disk.f_blocks and (is_using_up_the_spare or free < min(written_bytes, margin)):
        return f"its output of {format_size(written_bytes)} was about to fill the disk ({format_size(free)} left)"
    return None


class SpoolWriter:
    """Writes one attempt's output for its keeper. A file is created only once there is something to put in it."""

    def __init__(self, folder: str, key: Key, min_free_bytes: int) -> None:
        self._folder, self._key, self._min_free_bytes = folder, key, min_free_bytes
        self._files: dict[int, int] = {}  # descriptors, by stream
        self._diverted: set[int] = set()  # the streams that go to a file of the user's
        self._total = self._checked_total = 0  # bytes written: so far, and when free space was last checked
        self._broken = False  # a write has failed, so further output is dropped
        self.sizes = (0, 0)  # of the spool files

    def divert(self, stream: int, descriptor: int) -> None:
        """Send a stream to this file of the user's in place of the spool. The writer closes the descriptor."""
        self._files[stream] = descriptor
        self._diverted.add(stream)

    def write(self, stream: int, data: bytes) -> str | None:
        """Write a piece of output. Return why the attempt must stop, if the disk is full or nearly so."""
        if self._broken:
            return None
        try:
            if stream not in self._files:
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
                self._files[stream] = os.open(path_of(self._folder, self._key, stream), flags, 0o600)
            while data:
                data = data[self._write_some(stream, data) :]
            return self._disk_problem(self._files[stream])
        except OSError as error:
            self._broken = True
            return f"its output could not be written after {format_size(self._total)}: {error.strerror}"

    def _write_some(self, stream: int, data: bytes) -> int:
        """Write once, update the sizes, and return how many bytes were written."""
        written = os.write(self._files[stream], data)
        self._total += written
        if stream not in self._diverted:
            out, err = self.sizes
            self.sizes = (out + written, err) if stream == STDOUT else (out, err + written)
        return written

    def _disk_problem(self, descriptor: int) -> str | None:
        """Check the free space after each megabyte of output, and return why the attempt must stop, if it must.

        A task that logs a little is not blamed for a disk that others have filled.
        """
        if self._total - self._checked_total < _CHECK_EVERY_BYTES:
            return None
        self._checked_total = self._total
        return disk_problem(descriptor, self._total, self._min_free_bytes)

    def close(self) -> None:
        for descriptor in self._files.values():
            os.close(descriptor)


class SpoolReader:
    """Reads and frees spooled output for the agent.

    It keeps no file open, so any number of attempts fit the limit on open files.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._fallocate = ctypes.CDLL(None).fallocate
        self._fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

    def _open(self, key: Key, stream: int, mode: str) -> io.FileIO:
        """Open a spool file without blocking, which its owner could otherwise cause by holding a lease."""
        file = path_of(self.folder, key, stream)
        return io.FileIO(file, mode, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))

    def read(self, key: Key, stream: int, offset: int, length: int) -> bytes:
        """Return part of an attempt's output, or nothing if its file cannot be opened."""
        with suppress(FileNotFoundError, BlockingIOError), self._open(key, stream, "rb") as file:
            return os.pread(file.fileno(), length, offset)
        return b""

    def extent(self, key: Key, stream: int) -> tuple[int, int]:
        """Return the offsets at which the part of a stream that `release` has not freed begins and ends."""
        size = 0
        try:
            with self._open(key, stream, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                return file.seek(0, os.SEEK_DATA), size
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENXIO):  # it has written nothing, or all of it is freed
                say(f"cannot read {path_of(self.folder, key, stream)}: {error.strerror}")
        return size, size

    def sizes(self, key: Key) -> tuple[int, int]:
        """Return how many bytes an attempt has written to stdout and to stderr."""
        return self.extent(key, STDOUT)[1], self.extent(key, STDERR)[1]

    def release(self, key: Key, stream: int, start: int, stop: int) -> None:
        """Free the disk space of committed output from `start` to `stop`, if the file system supports holes."""
        if stop // _HOLE_BYTES > start // _HOLE_BYTES:
            with suppress(OSError), self._open(key, stream, "r+b") as file:
                first, last = start - start % _HOLE_BYTES, stop - stop % _HOLE_BYTES
                self._fallocate(file.fileno(), _PUNCH_HOLE_KEEP_SIZE, first, last - first)

    def delete(self, key: Key) -> None:
        """Delete an attempt's spool files."""
        for stream in (STDOUT, STDERR):
            try:
                os.unlink(path_of(self.folder, key, stream))
            except FileNotFoundError:
                pass
            except OSError as error:  # the next agent tries again
                say(f"cannot delete {error.filename}: {error.strerror}")

    def delete_all_but(self, keys: set[Key]) -> None:
        """Delete every file in the spool, except the output of these attempts."""
        kept = {path_of(self.folder, key, stream) for key in keys for stream in (STDOUT, STDERR)}
        for name in os.listdir(self.folder):
            if (path := f"{self.folder}/{name}") not in kept:
                os.unlink(path)
