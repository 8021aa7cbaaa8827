"""The rules for how much of the store's disk one job, or one blob, may use."""

import os
import sys
from pathlib import Path

from taskyard.model.units import format_size

_LEAST_WATCHED_BYTES = 32 * 1024 * 1024
_DATABASE_BYTES = 4 * 1024 * 1024  # left for the database, so that a failure can still be recorded
_FULL_BYTES = 1024 * 1024
_SMALL_BYTES = 64 * 1024
_MOST_INPUT_BYTES = 32 * 1024 * 1024


def free_bytes(folder: Path) -> int:
    """Return the free space that an ordinary user has on the folder's file system."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize  # some file systems report no size


def is_low(free: int, min_free_disk: int) -> bool:
    """Return whether the disk is low enough to count what each job writes.

    Counting begins early, so that one job is stopped well above `min_free_disk`.
    """
    return free < max(3 * min_free_disk, _LEAST_WATCHED_BYTES)


def is_below_reserve(free: int, min_free_disk: int) -> bool:
    """Return whether the disk is too low for a snapshot or a returned file, which arrive in many requests."""
    return free < max(min_free_disk, _LEAST_WATCHED_BYTES)


def is_full(free: int) -> bool:
    """Return whether something else has filled the disk. Jobs never get this far, so none of them is to blame."""
    return free < _FULL_BYTES


def is_too_much(used: int, left: int) -> bool:
    """Return whether a job that has written `used` bytes to a low disk has had its share: half of what was free."""
    return used > max(left - _DATABASE_BYTES, _SMALL_BYTES)


def would_fill(what: str, free: int) -> str:
    """Return the message that says why `what` was refused or stopped."""
    return f"{what} was about to fill the server's disk ({format_size(max(free, 0))} left)"


def may_hold_input(folder: Path, held: int) -> bool:
    """Return whether to accept more piped input for a task that has `held` bytes still to read."""
    return held < min(_MOST_INPUT_BYTES, (free_bytes(folder) - _LEAST_WATCHED_BYTES) // 16)
