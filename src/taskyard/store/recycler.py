"""Keep the files of segments that nothing needs for a few seconds, so that new segments can be written over them.

`pickling/recycling.py` is the writers' side.
"""

import mmap
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from taskyard.model.blob_names import must_sync
from taskyard.pickling import mappings, recycling
from taskyard.store import space

KEEP_SECONDS = 4.0
MOST_BYTES = 512 * 1024 * 1024
_MEMORY_SHARE = 32  # the files also take at most the machine's memory divided by this
# Linux writes a file to the disk once it has been dirty for 30 seconds, so none is used again for that long.
_LIFETIME_SECONDS = 20.0


@dataclass(slots=True)
class _Listing:
    """The folder of recycled files, as one commit finds it."""

    names: list[str]  # of the files that have not been considered for deletion
    free_bytes: int  # how much more it may take


class Recycler:
    """The server's folder of recycled files. It keeps nothing on a file system where that would not be safe."""

    def __init__(self, store_folder: Path, min_free_disk: int) -> None:
        """Create the folder, or delete what an earlier server has left in it."""
        self._blobs, self._folder = f"{store_folder}/blobs", f"{store_folder}/{recycling.FOLDER}"
        self._min_free_disk = min_free_disk
        self._most_bytes = 0
        self._lock = threading.Lock()
        self._first_kept: dict[int, float] = {}  # by inode number, when a file first came here
        recycling.delete_all(self._folder)
        with suppress(OSError):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            if _leases_see_mappings(self._folder):
                self._most_bytes = min(MOST_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // _MEMORY_SHARE)

    def close(self) -> None:
        """Delete all recycled files, and keep no more."""
        with self._lock:
            self._most_bytes = 0
            recycling.delete_all(self._folder)

    def keep(self, names: Iterable[str]) -> list[str]:
        """Move those of these unneeded blobs that are worth recycling out of the folder of blobs. Return the others."""
        others = []
        with self._lock:
            kept: _Listing | None = None
            for name in names:
                with suppress(OSError):
                    if status := self._recyclable(name):
                        kept = kept or self._list()
                        if self._make_space(kept, status.st_size):
                            os.rename(f"{self._blobs}/{name}", f"{self._folder}/{recycling.name_for(status.st_size)}")
                            kept.free_bytes -= status.st_size
                            continue
                        self._first_kept.pop(status.st_ino, None)
                others.append(name)
        return others

    def _recyclable(self, name: str) -> os.stat_result | None:
        """Return the status of a blob if it may be recycled, or else None."""
        if not self._most_bytes or must_sync(name):
            return None
        status, now = os.lstat(f"{self._blobs}/{name}"), time.monotonic()
        if status.st_size < recycling.LEAST_BYTES or not recycling.is_recyclable(status):
            return None
        if now > self._first_kept.setdefault(status.st_ino, now) + _LIFETIME_SECONDS:
            self._first_kept.pop(status.st_ino, None)
            return None
        return status

    def _list(self) -> _Listing:
        """List the folder. On a disk that is getting low, it may take nothing."""
        if self._yield_to_low_disk():
            return _Listing([], 0)
        names = os.listdir(self._folder)
        return _Listing(names, self._most_bytes - sum(map(recycling.size_of, names)))

    def _make_space(self, kept: _Listing, size: int) -> bool:
        """Return whether a file of this size fits, if need be after deleting files that are too unlike it to serve.

        Otherwise the files of one step of a program would fill the folder, and the next step could recycle none.
        """
        while kept.free_bytes < size <= self._most_bytes and kept.names:
            other = recycling.size_of(name := kept.names.pop())
            if other and other.bit_length() != size.bit_length():
                self._delete(name)
                kept.free_bytes += other
        return size <= kept.free_bytes

    def _delete(self, name: str) -> None:
        """Delete a recycled file, and forget its age, since a new file will soon have its inode number."""
        with suppress(FileNotFoundError):
            self._first_kept.pop(os.lstat(path := f"{self._folder}/{name}").st_ino, None)
            os.unlink(path)

    def _yield_to_low_disk(self) -> bool:
        """Delete all recycled files if the disk is anywhere near low, and return whether it is."""
        is_near = space.is_low(space.free_bytes(Path(self._folder)) - 2 * MOST_BYTES, self._min_free_disk)
        if is_near:
            recycling.delete_all(self._folder)
        return is_near

    def needs_tending(self, min_free_disk: int) -> bool:
        """Note the present value of `min_free_disk`, and return whether the folder holds any files."""
        self._min_free_disk = min_free_disk
        with suppress(OSError):
            return bool(os.listdir(self._folder))
        return False

    def tend(self) -> None:
        """Delete the files that nobody has taken in time."""
        with self._lock:
            oldest = time.monotonic() - 2 * _LIFETIME_SECONDS
            self._first_kept = {inode: at for inode, at in list(self._first_kept.items()) if at > oldest}
        with suppress(OSError):
            self._yield_to_low_disk()
            for name in os.listdir(self._folder):
                with suppress(FileNotFoundError):
                    moved_at = os.lstat(f"{self._folder}/{name}").st_ctime
                    if abs(time.time() - moved_at) > KEEP_SECONDS:  # the clock may have been set back
                        self._delete(name)


def _leases_see_mappings(folder: str) -> bool:
    """Return whether a lease in this folder is refused for a mapped file, and granted for one that is not in use.

    That is not so on every file system. On overlayfs, for example, a mapping holds only the file underneath.
    """
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, recycling.MODE)
    try:
        os.ftruncate(descriptor, mmap.PAGESIZE)
        reader = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        try:
            view = mappings.private_view(reader, mmap.PAGESIZE)
        finally:
            os.close(reader)
        is_refused = not recycling.is_unused(descriptor, names=0)
        del view
        return is_refused and recycling.is_unused(descriptor, names=0)
    finally:
        os.close(descriptor)
