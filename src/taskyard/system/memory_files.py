"""Make files that have no name, and live in memory."""

import os

_CLOSE_ON_EXEC = 1


def create() -> int:
    """Return the descriptor of a new, empty file. It calls libc, since conda's Python has no `os.memfd_create`."""
    import ctypes

    from taskyard.system.process_state import libc

    if (descriptor := int(libc.memfd_create(b"taskyard", _CLOSE_ON_EXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
