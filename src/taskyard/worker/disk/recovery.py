"""Work out what became of the attempts that an earlier agent left running.

Normally a keeper or the supervisor has killed their processes. The process table is searched in case both were killed
as well.
"""

import logging
import os
import signal
import time
from contextlib import closing
from itertools import count

import msgspec

from taskyard.model.messages.wire import Ended, Key
from taskyard.model.states import Cause
from taskyard.worker.disk import batches
from taskyard.worker.disk.account_dirs import AccountDir, AccountDirs
from taskyard.worker.disk.journal import MARKER_VARIABLE, Journal, Start
from taskyard.worker.disk.spool import SpoolReader
from taskyard.worker.host import tree

log = logging.getLogger("taskyard")

_TRIES_BEFORE_COMPLAINT = 250


def marker(journal: Journal, key: Key) -> str:
    """Return the value of the environment variable by which an attempt's processes can be found after a crash."""
    return f"{journal.header.id}.{key[0]}.{key[1]}"


def recover(journal: Journal, spool: SpoolReader, account_dirs: AccountDirs) -> None:
    """Kill what an earlier agent left running, record an end for each such attempt, and delete stale files."""
    unended = kill_unended(journal)
    uids = {key: start.uid for key, start in journal.starts.items()}
    for key, uid in uids.items():
        account_dirs[uid].collect_output(key)
    for key in [key for key in journal.starts if key[0] == 0]:  # runners, of which the server knows nothing
        journal.drop(key)
    for start in [start for start in unended if start.key in journal.starts]:
        dead = [start]
        if start.runner:
            dead = _calls_that_died(journal, account_dirs[uids.get(start.runner)], start, start.runner)
        for each in dead:
            journal.note_end(died(each, spool, "its worker died" if journal.same_boot else "its host was restarted"))
    for key, end in journal.ends.items():
        if (sizes := spool.sizes(key)) < end.output_bytes or sizes[1] < end.output_bytes[1]:
            detail = "the end of its output was lost with its worker's disk cache"
            journal.ends[key] = msgspec.structs.replace(end, output_bytes=sizes, detail=end.detail or detail)
    spool.delete_all_but(set(journal.starts))
    account_dirs.remove()


def _calls_that_died(journal: Journal, account_dir: AccountDir, batch: Start, runner: Key) -> list[Start]:
    """Record the ends of the calls in a batch that had finished, and return the starts of those that died.

    Within one boot, only the call after the last result can have begun. After a reboot, any of the rest may have.
    """
    assignment, position = batch.key
    stop = position + batch.count
    with closing(batches.ResultsFile(account_dir, runner)) as results:
        ends = results.read_ends(batch.key, batch.count, (batch.at, time.time()))
    for end in ends:
        journal.note_start(Start(end.key, batch.at, count=end.count))
        journal.note_end(end)
        position += end.count
    dead_stop = min(position + 1, stop) if journal.same_boot else stop
    dead = [Start((assignment, at), batch.at) for at in range(position, dead_stop)]
    for start in dead:
        journal.note_start(start)
    if dead:
        batches.keep_output(account_dir, runner, dead[0].key)
    return dead


def kill_unended(journal: Journal) -> list[Start]:
    """Kill the processes of the attempts that have no end in the journal, and return the starts of those attempts."""
    unended = [start for key, start in journal.starts.items() if key not in journal.ends]
    if journal.same_boot and unended:
        kill_processes(journal, unended)
    return unended


def kill_processes(journal: Journal, starts: list[Start]) -> None:
    """Kill every process of these attempts.

    It returns only when none is left, since their resources are reused next.
    """
    for tries in count():
        if not (left := _processes_of(journal, starts)):
            return
        if tries == _TRIES_BEFORE_COMPLAINT:
            log.warning("waiting for process %d of a dead task, which KILL has not ended", left[0])
        tree.send(left, signal.SIGKILL)
        time.sleep(0.02)


def died(start: Start, spool: SpoolReader, detail: str) -> Ended:
    """Return the end of an attempt that was lost with its keeper or its worker."""
    return Ended(start.key, Cause.DIED, start.at, time.time(), detail=detail, output_bytes=spool.sizes(start.key))


def _processes_of(journal: Journal, starts: list[Start]) -> list[int]:
    """Find these attempts' live processes by their marker or their recorded pid, with all their descendants."""
    markers = {b"%s=%s" % (MARKER_VARIABLE, marker(journal, start.key).encode()) for start in starts}
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    roots = {pid for pid in pids if not markers.isdisjoint(tree.read(pid, "environ").split(b"\0"))}
    roots |= {s.pid for s in starts if s.pid and s.start_ticks and tree.start_ticks(s.pid) == s.start_ticks}
    ours = {os.getpid(), os.getppid()}  # the worker itself may have been started by one of those tasks
    return [pid for pid in tree.with_descendants(roots) if pid not in ours and tree.start_ticks(pid) is not None]
