"""An attempt's output on the worker's disk, from when the keeper catches it until the server has committed it.

A task writes to a pipe and not to the file itself, since `echo x > /dev/stderr` would open a file anew and empty it.
"""

import ctypes
import errno
import io
import os
from contextlib import suppress

from taskyard.model.units import format_size
from taskyard.model.wire import STDERR, STDOUT, Key
from taskyard.worker.options import say

_CHECK_EVERY_BYTES = 1024 * 1024
_HOLE_BYTES = 1024 * 1024
_PUNCH_HOLE_KEEP_SIZE = 3


def path_of(folder: str, key: Key, stream: int) -> str:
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
    """The keeper's side. A file is made only once there is something to put in it."""

    def __init__(self, folder: str, key: Key, min_free_bytes: int) -> None:
        self._folder, self._key, self._min_free_bytes = folder, key, min_free_bytes
        self._files: dict[int, int] = {}
        self._diverted: set[int] = set()
        self._total = self._checked_total = 0
        self._broken = False
        self.sizes = (0, 0)  # of the spool files

    def divert(self, stream: int, descriptor: int) -> None:
        """The stream goes to this file of the user's, and none of it to the spool."""
        self._files[stream] = descriptor
        self._diverted.add(stream)

    def write(self, stream: int, data: bytes) -> str | None:
        """Returns why the attempt must stop, if it must."""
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
        written = os.write(self._files[stream], data)
        self._total += written
        if stream not in self._diverted:
            out, err = self.sizes
            self.sizes = (out + written, err) if stream == STDOUT else (out, err + written)
        return written

    def _disk_problem(self, descriptor: int) -> str | None:
        """A task that logs a little is not blamed for a disk that others have filled."""
        if self._total - self._checked_total < _CHECK_EVERY_BYTES:
            return None
        self._checked_total = self._total
        return disk_problem(descriptor, self._total, self._min_free_bytes)

    def close(self) -> None:
        for descriptor in self._files.values():
            os.close(descriptor)


class SpoolReader:
    """The agent's side. It keeps no file open, so that any number of attempts fit its limit on open files."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._fallocate = ctypes.CDLL(None).fallocate
        self._fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

    def _open(self, key: Key, stream: int, mode: str) -> io.FileIO:
        """Without waiting, which the file's owner could make it do with a lease."""
        return io.FileIO(
            path_of(self.folder, key, stream), mode, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
        )

    def read(self, key: Key, stream: int, offset: int, length: int) -> bytes:
        with suppress(FileNotFoundError, BlockingIOError), self._open(key, stream, "rb") as file:
            return os.pread(file.fileno(), length, offset)
        return b""

    def extent(self, key: Key, stream: int) -> tuple[int, int]:
        """Where the part that `release` has not freed begins, and where it ends."""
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
        return self.extent(key, STDOUT)[1], self.extent(key, STDERR)[1]

    def release(self, key: Key, stream: int, start: int, stop: int) -> None:
        """The server has all before `stop`. Free that disk, where the file system can."""
        if stop // _HOLE_BYTES > start // _HOLE_BYTES:
            with suppress(OSError), self._open(key, stream, "r+b") as file:
                first, last = start - start % _HOLE_BYTES, stop - stop % _HOLE_BYTES
                self._fallocate(file.fileno(), _PUNCH_HOLE_KEEP_SIZE, first, last - first)

    def delete(self, key: Key) -> None:
        for stream in (STDOUT, STDERR):
            try:
                os.unlink(path_of(self.folder, key, stream))
            except FileNotFoundError:
                pass
            except OSError as error:  # the next agent tries again
                say(f"cannot delete {error.filename}: {error.strerror}")

    def delete_all_but(self, keys: set[Key]) -> None:
        kept = {path_of(self.folder, key, stream) for key in keys for stream in (STDOUT, STDERR)}
        for name in os.listdir(self.folder):
            if (path := f"{self.folder}/{name}") not in kept:
                os.unlink(path)
