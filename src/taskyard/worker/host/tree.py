"""Read process trees from /proc, and signal them."""

import os
from collections.abc import Iterable
from contextlib import suppress

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def become_subreaper() -> None:
    """Make orphaned descendants this process's children, so that it has no children only when its tree has ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, "cannot become a subreaper")


def refuse_tracing() -> None:
    """Keep other processes of this account from tracing this one or reading its memory."""
    _prctl(_PR_SET_DUMPABLE, 0, "cannot refuse tracing")


def _prctl(option: int, value: int, failure: str) -> None:
    """Call prctl(2), and raise OSError with the text `failure` if it fails."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), failure)


def read(pid: int, name: str) -> bytes:
    """Return the content of /proc/PID/NAME, or nothing if the process has gone or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def children(pid: int) -> list[int]:
    """Return the ids of a process's children, whichever of its threads started them."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def with_descendants(pids: Iterable[int]) -> list[int]:
    """Return these process ids, followed by those of all their descendants."""
    found = list(pids)
    for pid in found:
        found += children(pid)
    return found


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to each process, skipping those that have gone or may not be signalled."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def start_ticks(pid: int) -> int | None:
    """Return when a process started, in clock ticks since boot, or None if it has ended.

    With the boot id, this tells a process from a later one with its id.
    """
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[19]) if fields and fields[0] != b"Z" else None


def boot_id() -> str:
    """Return the kernel's random id of the present boot."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
