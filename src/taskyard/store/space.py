"""How much of the store's disk one job, or one large value, may use."""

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
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize  # some file systems report no size


def is_low(free: int, min_free_disk: int) -> bool:
    """Whether to count what each job writes. One job is then stopped well above `min_free_disk`."""
    return free < max(3 * min_free_disk, _LEAST_WATCHED_BYTES)


def is_full(free: int) -> bool:
    """Whether something else has filled the disk. Jobs never get this far, so none of them is to blame."""
    return free < _FULL_BYTES


def is_too_much(used: int, left: int) -> bool:
    """Whether a job that has written `used` bytes to a low disk has had its share, which is half of what there was."""
    return used > max(left - _DATABASE_BYTES, _SMALL_BYTES)


def would_fill(what: str, free: int) -> str:
    return f"{what} was about to fill the server's disk ({format_size(max(free, 0))} left)"


def may_hold_input(folder: Path, held: int) -> bool:
    """Whether to take more piped input for a task that has `held` bytes still to read."""
    return held < min(_MOST_INPUT_BYTES, (free_bytes(folder) - _LEAST_WATCHED_BYTES) // 16)
