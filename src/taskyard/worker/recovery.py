"""Account for the attempts that an earlier agent left unended.

A keeper, or else the supervisor, has ended their processes, unless both were killed as well. Only for that case is the
process table searched.
"""

import logging
import os
import signal
import time
from itertools import count

import msgspec

from taskyard.model.states import Cause
from taskyard.model.wire import STDERR, STDOUT, Ended, Key
from taskyard.worker import tree
from taskyard.worker.journal import Journal, Start
from taskyard.worker.keeper_wire import MARKER_VARIABLE
from taskyard.worker.spool import SpoolReader

log = logging.getLogger("taskyard")

_TRIES_BEFORE_COMPLAINT = 250


def marker(journal: Journal, key: Key) -> str:
    return f"{journal.header.id}.{key[0]}.{key[1]}"


def recover(journal: Journal, spool: SpoolReader) -> None:
    unended = [start for key, start in journal.starts.items() if key not in journal.ends]
    if journal.same_boot and unended:
        kill_processes(journal, unended)
    for start in unended:
        journal.note_end(died(start, spool, "its worker died" if journal.same_boot else "its host was restarted"))
    for key, end in journal.ends.items():
        if (sizes := _sizes(spool, key)) < end.output_bytes or sizes[1] < end.output_bytes[1]:
            detail = "the end of its output was lost with its worker's disk cache"
            journal.ends[key] = msgspec.structs.replace(end, output_bytes=sizes, detail=end.detail or detail)
    spool.delete_all_but(set(journal.starts))


def kill_processes(journal: Journal, starts: list[Start]) -> None:
    """Returns only when none is left, since their room is given away next."""
    for tries in count():
        if not (left := _processes_of(journal, starts)):
            return
        if tries == _TRIES_BEFORE_COMPLAINT:
            log.warning("waiting for process %d of a dead task, which KILL has not ended", left[0])
        tree.send(left, signal.SIGKILL)
        time.sleep(0.02)


def died(start: Start, spool: SpoolReader, detail: str) -> Ended:
    return Ended(start.key, Cause.DIED, start.at, time.time(), detail=detail, output_bytes=_sizes(spool, start.key))


def _sizes(spool: SpoolReader, key: Key) -> tuple[int, int]:
    return spool.extent(key, STDOUT)[1], spool.extent(key, STDERR)[1]


def _processes_of(journal: Journal, starts: list[Start]) -> list[int]:
    markers = {b"%s=%s" % (MARKER_VARIABLE, marker(journal, start.key).encode()) for start in starts}
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    roots = {pid for pid in pids if not markers.isdisjoint(tree.read(pid, "environ").split(b"\0"))}
    roots |= {s.pid for s in starts if s.pid and s.start_ticks and tree.start_ticks(s.pid) == s.start_ticks}
    ours = {os.getpid(), os.getppid()}  # the worker itself may have been started by one of those tasks
    return [pid for pid in tree.with_descendants(roots) if pid not in ours and tree.start_ticks(pid) is not None]
