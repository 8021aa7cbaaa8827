"""Process trees, read from /proc."""

import os
from collections.abc import Iterable
from contextlib import suppress

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def become_subreaper() -> None:
    """Orphans below this process become its children, so it has none left only when its whole tree has ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, "cannot become a subreaper")


def refuse_tracing() -> None:
    _prctl(_PR_SET_DUMPABLE, 0, "cannot refuse tracing")


def _prctl(option: int, value: int, failure: str) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), failure)


def read(pid: int, name: str) -> bytes:
    """Empty if the process has gone, or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def with_descendants(pids: Iterable[int]) -> list[int]:
    found = list(pids)
    for pid in found:
        found += children(pid)
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def start_ticks(pid: int) -> int | None:
    """With the boot id, this tells a process from a later one with its id. None if it has ended."""
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[19]) if fields and fields[0] != b"Z" else None


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
