"""Find, signal and describe the processes of the running attempt, which are all of its keeper's descendants."""

import os
import signal

from taskyard.model.signals import MARK_VARIABLE, Whom
from taskyard.model.text import from_bytes, printable
from taskyard.worker.host import tree

_MOST_NAMES = 5  # of the leftover processes, in an attempt's detail


def descendants() -> list[int]:
    """Return the ids of all of this keeper's descendants, parents first."""
    return tree.with_descendants(tree.children(os.getpid()))


def without_guests(guests: set[int]) -> list[int]:
    """Return the task's own processes, parents first. `guests` are those that serve `taskyard exec`."""
    others = set(tree.with_descendants(guests))
    return [pid for pid in descendants() if pid not in others]


def recipients(whom: Whom, first: int | None) -> list[int]:
    """Return the processes that a signal goes to: the first one, all, or those that set the variable for it.

    `first` is the id of the task's first process, or None if that has ended.
    """
    if whom == "first":
        return [] if first is None else [first]
    variable = f"\0{MARK_VARIABLE}=".encode()
    return [pid for pid in descendants() if whom == "all" or variable in b"\0" + tree.read(pid, "environ")]


def terminate(*, has_terminal: bool) -> None:
    """Ask every process to end, and let those that are stopped go on so that they can."""
    processes = descendants()
    tree.send(processes, signal.SIGTERM)
    if has_terminal:
        tree.send(processes, signal.SIGHUP)  # a shell ignores TERM
    tree.send(reversed(processes), signal.SIGCONT)


def describe_leftovers(pids: list[int], exit_code: int) -> str:
    """Say which processes the task left running.

    After a failure, the text begins with the exit status that it replaces.
    """
    names = {printable(from_bytes(tree.read(pid, "comm").rstrip(b"\n"))) for pid in pids} - {""}
    listed = f" ({', '.join(sorted(names)[:_MOST_NAMES])})" if names else ""
    count, verb = ("1 process", "was") if len(pids) == 1 else (f"{len(pids):,} processes", "were")
    text = f"it left {count} running{listed}, which {verb} killed"
    if exit_code < 0:
        return f"killed by signal {-exit_code}; {text}"
    return f"exit status {exit_code}; {text}" if exit_code else text
