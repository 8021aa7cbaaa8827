"""Write a new segment over one that is no longer needed, since new pages cost several times as much as the copy.

The server moves such files into a folder for a few seconds: see `store/recycler.py`. Other processes may still be using
them there. A writer takes a file only if it has no other name, and if the kernel grants a write lease on it, which it
does only while no other process has the file open or mapped.
"""

import errno
import fcntl
import os
import signal
import stat
import time
from contextlib import suppress
from typing import NamedTuple

FOLDER = "recycled"  # its name in the store, and that of a link to it in a worker's folder
# The sticky bit marks a file that was written by a call or a client, and that no other account has been allowed to
# read. Only such files are recycled.
MODE = stat.S_ISVTX | 0o600
LEAST_BYTES = 256 * 1024
_TAKEN = "taken"
_MOST_TRIES = 64  # for one segment
_LISTING_SECONDS = 0.002  # the least time between two listings of the folder


class Taken(NamedTuple):
    """A file that is now the writer's own. It still holds its old content, which must be overwritten or cut off."""

    descriptor: int
    path: str


def name_for(size: int) -> str:
    """Make a new name for a recycled file of this size."""
    return f"{size}.{os.urandom(8).hex()}"


def size_of(name: str) -> int:
    """Return the size of the recycled file of this name, or 0 if a writer has taken it."""
    size = name.partition(".")[0]
    return int(size) if size.isdecimal() else 0


def is_recyclable(status: os.stat_result) -> bool:
    """Return whether a file is of this account, and has the mark that allows recycling."""
    return status.st_mode == stat.S_IFREG | MODE and status.st_uid == os.geteuid()


def is_unused(descriptor: int, names: int = 1) -> bool:
    """Return whether a file has just this many names, and is neither mapped nor open except by this descriptor."""
    try:
        # Whoever opens the file during the lease causes a signal. The default one would kill this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    try:
        status = os.fstat(descriptor)
        return status.st_nlink == names and is_recyclable(status)
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def open_segment(path: str | os.PathLike[str]) -> int:
    """Open a segment for reading. It will not be overwritten for as long as it is open or mapped.

    A file could be recycled between the lookup of its name and its opening, so the name is checked again afterwards.
    """
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    os.close(descriptor)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))


def delete_all(folder: str) -> bool:
    """Delete the files in a folder of recycled files, and return whether there were any."""
    names = []
    with suppress(OSError):
        names = os.listdir(folder)
    for name in names:
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")
    return bool(names)


class RecycledFiles:
    """A writer's view of the folder of recycled files. Any thread may use it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._untried: dict[int, list[str]] = {}  # names from the last listing, by the bit length of their sizes
        self._listed_at = 0.0

    def take(self, size: int, path: str = "") -> Taken | None:
        """Take a file whose size is within a factor of two of `size`, or return None if none is free.

        It is moved to `path`. By default it stays in the folder, where the server deletes it after a few seconds.
        """
        if size < LEAST_BYTES:
            return None
        for _ in range(_MOST_TRIES):
            if (name := self._next_name(size.bit_length())) is None:
                break
            target = path or f"{self.folder}/{_TAKEN}.{name}"
            if (descriptor := _claim(f"{self.folder}/{name}", target)) is not None:
                return Taken(descriptor, target)
        return None

    def _next_name(self, bit_length: int) -> str | None:
        """Return a name that has not been tried since the last listing, and list the folder again if none is left."""
        if not self._untried.get(bit_length) and time.monotonic() > self._listed_at + _LISTING_SECONDS:
            untried: dict[int, list[str]] = {}
            with suppress(OSError):
                for name in os.listdir(self.folder):
                    untried.setdefault(size_of(name).bit_length(), []).append(name)
            self._untried, self._listed_at = untried, time.monotonic()
        with suppress(KeyError, IndexError):
            return self._untried[bit_length].pop()
        return None


def _claim(path: str, target: str) -> int | None:
    """Open a recycled file and move it to `target`. Return None if it is in use, or another writer was quicker."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    with suppress(OSError):
        if is_unused(descriptor):
            os.rename(path, target)
            return descriptor
    os.close(descriptor)
    return None
