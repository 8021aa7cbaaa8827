"""Read process trees from /proc, and signal them."""

import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_READ_BYTES = 64 * 1024
_MOST_FREEZING_ROUNDS = 100  # a process that may not be signalled could go on forking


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
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)  # a file object would double the cost
    except OSError:
        return b""
    try:
        pieces = []
        while piece := os.read(descriptor, _READ_BYTES):
            pieces.append(piece)
        return b"".join(pieces)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process has gone."""
    return read(pid, "stat").rpartition(b")")[2].split()


def private_bytes(pid: int) -> int:
    """Return a process's memory without the file cache. Pages that it shares with others count in full."""
    sizes = re.findall(rb"(?m)^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", read(pid, "status"))
    return sum(map(int, sizes)) * 1024


def threads(pid: int) -> list[int]:
    """Return the ids of a process's threads, or none if it has gone."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def children(pid: int, *, has_one_thread: bool = False) -> list[int]:
    """Return the ids of a process's children, whichever of its threads started them."""
    parents = [pid] if has_one_thread else threads(pid)
    return [int(child) for thread in parents for child in read(pid, f"task/{thread}/children").split()]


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


def freeze(find: Callable[[], list[int]]) -> None:
    """Stop the processes that `find` lists, parents first, and then any that they had started meanwhile.

    A process that has been sent STOP completes no further fork, so each round can only find the last children.
    """
    stopped: set[int] = set()
    for _ in range(_MOST_FREEZING_ROUNDS):
        if not (found := [pid for pid in find() if pid not in stopped]):
            return
        send(found, signal.SIGSTOP)
        stopped.update(found)


def start_ticks(pid: int) -> int | None:
    """Return when a process started, in clock ticks since boot, or None if it has ended.

    With the boot id, this tells a process from a later one with its id.
    """
    fields = stat(pid)
    return int(fields[19]) if fields and fields[0] != b"Z" else None


def boot_id() -> str:
    """Return the kernel's random id of the present boot."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
