"""Find what tasks have changed in a work folder's tree."""

import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field

from taskyard.system import stamps
from taskyard.worker.work_folder.layout import Ledger, Mark, mark_of


@dataclass(slots=True)
class Changes:
    """How a tree differs from its ledger."""

    written: dict[bytes, os.stat_result] = field(default_factory=dict)  # the new and changed files and links
    deleted: list[bytes] = field(default_factory=list)
    folders: set[bytes] = field(default_factory=set)  # all that the tree has now
    began_ns: int = field(default_factory=time.time_ns)  # when the scan began

    def mark(self, path: bytes) -> Mark | None:
        """Return the mark that the ledger is to have for a written file, once that is delivered."""
        status = self.written[path]
        return mark_of(status) if stamps.is_settled(status.st_mtime_ns, self.began_ns) else None


def scan(tree: bytes, top: bytes, ledger: Ledger) -> Changes:
    """Compare the tree with its ledger, from the folder `top` down.

    It passes over links to the real directory, Python's bytecode, and new virtual environments, which work only here.
    """
    changes, present, waiting = Changes(), set(), [top]
    while waiting:
        folder = waiting.pop()
        try:
            entries = list(os.scandir(tree + folder))
        except (FileNotFoundError, NotADirectoryError):
            continue
        if folder not in ledger.folders and any(entry.name == b"pyvenv.cfg" for entry in entries):
            continue
        changes.folders.add(folder)
        for entry in entries:
            path = folder + b"/" + entry.name
            known = ledger.files.get(path)
            try:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name != b"__pycache__":
                        waiting.append(path)
                elif entry.is_file(follow_symlinks=False) or (entry.is_symlink() and os.readlink(entry.path) != path):
                    status = entry.stat(follow_symlinks=False)
                    present.add(path)
                    if known is None or known.mark != (status.st_size, status.st_mtime_ns, status.st_ino):
                        changes.written[path] = status
            except FileNotFoundError:  # a running task has just deleted it
                continue
    changes.deleted = list(ledger.files.keys() - present)
    return changes


def is_being_written(path: bytes) -> bool:
    """Return whether some process has a file open for writing. The kernel refuses a lease on such a file.

    The caller must ignore SIGIO, which it gets if another process opens the file at this very moment.
    """
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
    return False
