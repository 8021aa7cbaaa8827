"""Ask the kernel how full a pipe is, and make it larger."""

import fcntl
import sys
import termios
from contextlib import suppress

BULK_BYTES = 32 * 1024  # whoever moves this much at once gains from a larger pipe


def buffered_bytes(descriptor: int) -> int:
    """Return how many bytes wait in the buffer of a pipe or a socket."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def capacity_bytes(pipe: int) -> int:
    """Return the size of a pipe's buffer."""
    return fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)


def enlarge(pipe: int, size: int) -> None:
    """Grow a pipe's buffer to at least `size` bytes, if that is allowed."""
    if capacity_bytes(pipe) < size:
        with suppress(PermissionError):  # the account is at its limit for pipes, so this one stays small
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)
