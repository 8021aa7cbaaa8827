"""Tell from their metadata that files have not changed, so that they need not be read again."""

import os
from collections.abc import Callable, Iterable
from operator import attrgetter

Stamp = tuple[int, int, int, int]  # size, modification time, status change time and inode
_TICK_NANOSECONDS = 20_000_000  # Linux takes file times from a clock that lags by up to half of this
_COARSE_TICK_NANOSECONDS = 2_000_000_000  # for a file system that keeps whole seconds


stamp_of: Callable[[os.stat_result], Stamp] = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


def is_settled(changed_ns: int, now_ns: int) -> bool:
    """Return whether a file's time was old enough at `now_ns` that any later change must give it another."""
    return changed_ns < now_ns - (_TICK_NANOSECONDS if changed_ns % 10**9 else _COARSE_TICK_NANOSECONDS)


class Watch:
    """Remembers the stamps of some files and folders, from which something has just been worked out."""

    def __init__(self, paths: Iterable[bytes], began_ns: int) -> None:
        """Record the present stamps. If any path has changed since `began_ns`, `unchanged` is always False."""
        self._paths = list(paths)
        self._stamps = list(map(_stamp, self._paths))
        self._is_settled = all(is_settled(stamp[2], began_ns) for stamp in self._stamps if stamp)

    def unchanged(self) -> bool:
        """Return whether all of them are certainly as they were."""
        return self._is_settled and list(map(_stamp, self._paths)) == self._stamps


def _stamp(path: bytes) -> Stamp | None:
    """Return a file's stamp, or None if it cannot be reached."""
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None
