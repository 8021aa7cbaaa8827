"""Find what tasks have changed in a work folder's tree."""

import fcntl
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field

from taskyard.system import stamps
from taskyard.worker.work_folder.events import Events
from taskyard.worker.work_folder.layout import Ledger, Mark, mark_of


@dataclass(slots=True)
class Changes:
    """How a tree differs from its ledger."""

    written: dict[bytes, os.stat_result] = field(default_factory=dict)  # the new and changed files and links
    deleted: list[bytes] = field(default_factory=list)
    new_folders: set[bytes] = field(default_factory=set)
    gone_folders: set[bytes] = field(default_factory=set)
    began_ns: int = field(default_factory=time.time_ns)  # when the scan began

    def mark(self, path: bytes) -> Mark | None:
        """Return the mark that the ledger is to have for a written file, once that is delivered."""
        status = self.written[path]
        return mark_of(status) if stamps.is_settled(status.st_mtime_ns, self.began_ns) else None


class Scanner:
    """Compares a tree with its ledger, from the folder `top` down: at first all of it, and later what was touched.

    It passes over links to the real directory, Python's bytecode, and new virtual environments, which work only here.
    """

    def __init__(self, tree: bytes, top: bytes, ledger: Ledger) -> None:
        self._tree, self._top, self._ledger = tree, top, ledger
        self._events = Events(tree)
        self._last: Changes | None = None  # None if there has been no scan, or if it broke off

    def scan(self) -> Changes:
        """Return how the tree differs from the ledger. The caller notes in the ledger whatever it delivers."""
        last, self._last, ledger = self._last, None, self._ledger
        changes, touched = Changes(), self._events.touched()
        if last is None or touched is None:
            paths = {self._top}
        else:  # what the last scan found may not have been delivered
            paths = {path for path in (*touched, *last.written) if path.rpartition(b"/")[0] in ledger.folders}
            paths.update(last.deleted)
        files, folders = self._walk(list(paths), changes)
        if known_folders := tuple(path + b"/" for path in paths & ledger.folders):
            paths |= {path for path in (*ledger.files, *ledger.folders) if path.startswith(known_folders)}
        changes.deleted = [path for path in paths - files if path in ledger.files]
        changes.new_folders, changes.gone_folders = folders - ledger.folders, (paths & ledger.folders) - folders
        ledger.folders -= changes.gone_folders
        ledger.folders |= changes.new_folders
        self._last = changes
        return changes

    def _walk(self, waiting: list[bytes], changes: Changes) -> tuple[set[bytes], set[bytes]]:
        """Look at these paths and at all below them. Note what was written, and return the files and the folders."""
        files, folders = set(), set()
        while waiting:
            full = self._tree + (path := waiting.pop())
            try:
                mode = (status := os.lstat(full)).st_mode
                if stat.S_ISREG(mode) or (stat.S_ISLNK(mode) and os.readlink(full) != path):
                    files.add(path)
                    if (known := self._ledger.files.get(path)) is None or known.mark != mark_of(status):
                        changes.written[path] = status
                elif stat.S_ISDIR(mode) and path not in folders and not path.endswith(b"/__pycache__"):
                    self._events.watch(path)
                    names = os.listdir(full)
                    if path in self._ledger.folders or b"pyvenv.cfg" not in names:
                        folders.add(path)
                        waiting += [path + b"/" + name for name in names]
            except (FileNotFoundError, NotADirectoryError):  # it has been deleted
                continue
        return files, folders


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
