"""Folders that are costly to build, shared by all of an account's keepers on one machine.

An entry is a folder with three files beside it. KEY.lock is locked by whoever builds or deletes it. KEY.ready exists
once it is complete, has a shared lock from each user, and has the time of its last use. KEY.log is the output of its
last build. The kernel drops a dead process's locks, so a crash leaves nothing to repair.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from taskyard.system.home import is_still_at, private
from taskyard.worker.host import tree

_WRITE_BACK_SECONDS = 120.0  # after which the kernel has long since written a new file to disk
_root = ""


def use_root(path: str) -> None:
    """Choose the folder that holds all of this process's caches."""
    global _root
    _root = path


class Receipt(msgspec.Struct, frozen=True):
    """What KEY.ready says of an entry."""

    size_bytes: int
    built_at: float  # Unix seconds; it tells this build from an earlier one with the same key
    boot_id: str  # of the boot in which it was built


class Cache:
    """One kind of entry. Past either bound, those that are not in use are deleted, least recently used first."""

    def __init__(self, kind: str, max_bytes: int, max_entries: int) -> None:
        self._kind, self._max_bytes, self._max_entries = kind, max_bytes, max_entries

    def path(self, key: str) -> str:
        """Return the folder of an entry."""
        return os.path.join(_root, self._kind, key)

    def create(self) -> None:
        """Make the cache's folder. Raise OSError if it would be in another user's, as it could be under /tmp."""
        os.makedirs(_root, mode=0o700, exist_ok=True)
        if {os.lstat(_root).st_uid, os.stat(_root).st_uid} - {os.geteuid(), 0} or os.stat(_root).st_mode & 0o002:
            raise PermissionError(0, "other users can write to it. Set TASKYARD_CACHE for the worker", _root)
        os.makedirs(self.path(""), mode=0o700, exist_ok=True)

    def hold(self, key: str) -> int | None:
        """Keep a complete entry from being deleted until the returned descriptor is closed. None: it must be built."""
        ready = self.path(key) + ".ready"
        with ExitStack() as on_failure, suppress(FileNotFoundError, BlockingIOError, msgspec.DecodeError):
            descriptor = os.open(ready, os.O_RDONLY)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if is_still_at(descriptor, ready) and os.path.isdir(self.path(key)) and _is_on_disk(descriptor):
                os.utime(ready)
                on_failure.pop_all()
                return descriptor
        return None

    @contextmanager
    def building(self, key: str) -> Iterator[str | None]:
        """Wait for any other builder, and yield an empty folder to fill, or None if the entry is now complete.

        The entry is complete when the block ends, and is deleted if it raises.
        """
        folder, lock = self.path(key), self._lock(key, fcntl.LOCK_EX)
        try:
            if (held := self.hold(key)) is not None:
                os.close(held)
                yield None
                return
            _delete(folder, ".ready")
            os.mkdir(folder, 0o700)
            try:
                yield folder
            except BaseException:
                _delete(folder)
                raise
            with open(folder + ".ready", "wb", opener=private) as file:
                file.write(msgspec.json.encode(Receipt(size_of(folder), time.time(), tree.boot_id())))
        finally:
            os.close(lock)

    def _lock(self, key: str, how: int) -> int:
        """Lock an entry against other builders and deleters, and return the descriptor."""
        path = self.path(key) + ".lock"
        while True:
            with ExitStack() as on_failure:
                descriptor = private(path, os.O_RDWR | os.O_CREAT)
                on_failure.callback(os.close, descriptor)
                fcntl.flock(descriptor, how)
                if is_still_at(descriptor, path):  # or else its last holder has deleted it
                    on_failure.pop_all()
                    return descriptor

    def evict(self, sparing: str) -> None:
        """Delete entries until the cache is within its bounds. Those in use stay, and so does `sparing`."""
        keys = [name.removesuffix(".lock") for name in os.listdir(self.path("")) if name.endswith(".lock")]
        found = sorted(((*self._use_and_size(key), key) for key in keys), reverse=True)
        total_bytes = 0
        for rank, (_, size_bytes, key) in enumerate(found):
            total_bytes += size_bytes
            if key != sparing and (rank >= self._max_entries or total_bytes > self._max_bytes) and self.discard(key):
                total_bytes -= size_bytes

    def _use_and_size(self, key: str) -> tuple[float, int]:
        """Return when an entry was last used, and its size. One whose build has failed counts as the oldest."""
        with suppress(FileNotFoundError, msgspec.DecodeError), open(self.path(key) + ".ready", "rb") as file:
            return os.fstat(file.fileno()).st_mtime, receipt(file.fileno()).size_bytes
        return 0.0, 0

    def discard(self, key: str, last_check: Callable[[], bool] | None = None) -> bool:
        """Delete an entry unless it is being built or used. Return whether it was deleted.

        `last_check` is called once no other process can use the entry. If it returns False, the entry stays.
        """
        with suppress(BlockingIOError), ExitStack() as stack:
            stack.callback(os.close, self._lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB))
            with suppress(FileNotFoundError):
                ready = stack.enter_context(open(self.path(key) + ".ready", "rb+"))
                fcntl.flock(ready, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if last_check and not last_check():
                return False
            _delete(self.path(key), ".ready", ".log", ".failed")
            os.unlink(self.path(key) + ".lock")
            return True
        return False


def receipt(held: int) -> Receipt:
    """Read the receipt of an entry, from the descriptor that `Cache.hold` returned."""
    return msgspec.json.decode(os.pread(held, 1024, 0), type=Receipt)


def _is_on_disk(ready: int) -> bool:
    """Return whether an entry cannot have been cut short by a power failure.

    Entries are not synced. One from an earlier boot is trusted only if it was still in use well after it was built.
    """
    said = receipt(ready)
    return said.boot_id == tree.boot_id() or os.fstat(ready).st_mtime > said.built_at + _WRITE_BACK_SECONDS


def size_of(folder: str) -> int:
    """Return the size of the files under a folder, without following links."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _delete(folder: str, *suffixes: str) -> None:
    """Delete the files with these suffixes beside a folder, and then the folder, even if parts of it are read-only."""
    import shutil

    for suffix in suffixes:
        with suppress(FileNotFoundError):
            os.unlink(folder + suffix)
    with suppress(FileNotFoundError):
        os.chmod(folder, 0o700)
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
