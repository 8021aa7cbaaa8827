"""The files of `--output` and `--error`, which several tasks may write at once, also from different hosts."""

import errno
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_LONGEST_LINE_BYTES = 16 * 2**20
# For how long an unfinished line waits, in a file that nobody else is known to write. A progress bar waits less.
_HOLD_SECONDS, _PROGRESS_HOLD_SECONDS = 2.0, 0.2
_LOCK_PATIENCE_SECONDS = 10.0
_LOCKED_BYTE = 2**62  # far beyond the content, where it is in no other program's way
_EMPTIED_BY = "user.taskyard.emptied-by"
_JOBS_REMEMBERED = 8


class SharedFile:
    """Cuts one attempt's output into whole lines, and takes turns with the other writers of the file.

    Appending is atomic on a local file system, but on NFS only under a lock.
    """

    def __init__(self, descriptor: int, path: bytes, *, has_other_writers: bool) -> None:
        self._descriptor, self._path = descriptor, path
        self._has_other_writers = has_other_writers  # known from the start, or noticed since
        self._own_end = self._size()  # the size after its own last write, or else at its start
        self._unfinished = bytearray()  # the start of a line that is not written yet
        self._can_lock = True  # false once locking has failed
        self._is_text = True  # output with a NUL in it never gets a newline added
        self.release_at = math.inf  # when to call `release`, by the monotonic clock

    def whole_lines(self, data: bytes) -> bytes:
        """Take in more output, and return what is ready to be written."""
        self._is_text = self._is_text and b"\0" not in data
        end = data.rfind(b"\n") + 1
        if not end and len(self._unfinished) > _LONGEST_LINE_BYTES:
            end = len(data)
        ready = self._take_unfinished(data[:end]) if end else b""
        self._unfinished += data[end:]
        if self._unfinished and not self._has_other_writers:
            seconds = _PROGRESS_HOLD_SECONDS if data.find(b"\r", end) >= 0 else _HOLD_SECONDS
            self.release_at = min(self.release_at, time.monotonic() + seconds)
        return ready

    def release(self) -> bytes:
        """Return the unfinished line, such as a progress bar, unless another writer could tear it."""
        self.release_at = math.inf
        return b"" if self._is_shared() else self._take_unfinished()

    def rest(self) -> bytes:
        """Return the last line. It gets a newline if another writer's line might follow it."""
        return self._take_unfinished(b"\n" if self._unfinished and self._is_text and self._is_shared() else b"")

    def _is_shared(self) -> bool:
        """Return whether anyone else writes the file, judging also by whether it has grown since our last write."""
        self._has_other_writers |= self._size() > self._own_end
        return self._has_other_writers

    def _size(self) -> int:
        try:
            return os.fstat(self._descriptor).st_size
        except OSError:  # on NFS, after the file was deleted; the write that follows reports it
            return 0

    def _take_unfinished(self, ending: bytes = b"") -> bytes:
        """Remove the unfinished line from the buffer, and return it with `ending` added."""
        ready = b"".join([self._unfinished, ending])
        self._unfinished.clear()
        self.release_at = math.inf
        return ready

    def append(self, data: bytes, write: Callable[[bytes], T]) -> T:
        """Call `write` in this attempt's turn. If another job has just left a line open, that line is ended first."""
        with ExitStack() as readers, self._turn():  # closing any descriptor of the file would drop the lock
            if (size := self._size()) > self._own_end:
                self._has_other_writers = True
                with suppress(OSError):  # the task may have the right to write the file, and not to read it
                    reader = readers.enter_context(open(f"/proc/self/fd/{self._descriptor}", "rb", buffering=0))
                    if self._is_text and self._can_lock and os.pread(reader.fileno(), 1, size - 1) not in (b"\n", b""):
                        data = b"\n" + data
            result = write(data)
            self._own_end = self._size()
        return result

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the file's lock. Once that has proved impossible, go on without it."""
        self._can_lock = self._can_lock and self._lock()
        try:
            yield
        finally:
            if self._can_lock:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _LOCKED_BYTE)

    def _lock(self) -> bool:
        """Try to lock the file, and return whether that worked.

        It does not wait for ever, since the task itself may hold a lock on the whole file.
        """
        began = time.monotonic()
        while (waited := time.monotonic() - began) < _LOCK_PATIENCE_SECONDS:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _LOCKED_BYTE)
                return True
            except (BlockingIOError, PermissionError):
                time.sleep(min(0.0002 + waited / 4, 0.05))
            except OSError:  # this file system has no locks
                break
        return False

    def empty_once(self, job: bytes) -> None:
        """Empty the file, unless another task of this job has done so."""
        with self._turn():
            jobs = self._read_record().split()
            if job not in jobs:
                self._write_record(b" ".join([*jobs, job][-_JOBS_REMEMBERED:]))
                os.ftruncate(self._descriptor, 0)

    def _read_record(self) -> bytes:
        """Return the last jobs that emptied the file. They are kept in an extended attribute, or else beside it."""
        try:
            return os.getxattr(self._descriptor, _EMPTIED_BY)
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise
        try:
            with open(self._record_path(), "rb") as record:
                return record.read()
        except FileNotFoundError:
            return b""

    def _write_record(self, jobs: bytes) -> None:
        """Save the list of jobs that have emptied the file."""
        try:
            os.setxattr(self._descriptor, _EMPTIED_BY, jobs)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            with open(self._record_path(), "wb") as record:
                record.write(jobs)

    def _record_path(self) -> bytes:
        """Return the hidden file that holds that list where there are no extended attributes."""
        folder, name = os.path.split(self._path)
        return os.path.join(folder, b".%s.taskyard" % name[:240])
