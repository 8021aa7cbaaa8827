"""Pack files into a snapshot, reading only those that have changed since the last one."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import msgpack

from taskyard.model.code import packs
from taskyard.model.code.packs import Kind, PackedFile
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import format_size
from taskyard.system import stamps
from taskyard.system.home import Home, replace_unsynced

_MOST_MEMOS = 100
_LARGEST_NAMED = 5


class FilesChanged(TaskyardError):
    """A file was edited between taking a snapshot and sending it."""


class Listing:
    """The files that a snapshot would hold. Making it reads none of them."""

    def __init__(self, root: bytes, *, follow_links: bool = False) -> None:
        self.root = root  # the paths are relative to it; empty for the root of the file system
        self._look = os.stat if follow_links else os.lstat
        self.began_ns = time.time_ns()
        self.files: dict[bytes, os.stat_result] = {}  # by path
        self.size_bytes = 0  # of them all

    def add(self, paths: Iterable[bytes]) -> "Listing":
        """Add those of these paths that are files or links, and return this listing."""
        look, prefix, files = self._look, self.root + b"/", self.files
        for path in paths:
            if path not in files:
                try:
                    status = look(prefix + path)
                except OSError:  # deleted, though git still tracks it
                    continue
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    files[path] = status
                    self.size_bytes += status.st_size
        return self

    def largest(self) -> str:
        """Name the largest files, with their sizes."""
        found = sorted(self.files.items(), key=lambda file: -file[1].st_size)[:_LARGEST_NAMED]
        return ", ".join(f"{printable(from_bytes(path))} ({format_size(status.st_size)})" for path, status in found)

    def pack(self, group: list[bytes]) -> list[bytes]:
        """Read a group of files, and return their packs. One that has just been deleted is left out."""
        files = []
        for path in group:
            mode, full = self.files[path].st_mode, self.root + b"/" + path
            try:
                if stat.S_ISLNK(mode):
                    files.append(PackedFile(path, Kind.LINK, os.readlink(full)))
                    continue
                with open(full, "rb") as file:
                    files.append(PackedFile(path, Kind.EXECUTABLE if mode & 0o100 else Kind.PLAIN, file.read()))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise BadInput(
                    f"cannot put {printable(from_bytes(full))} into the snapshot: {error.strerror}."
                    " Have git ignore it, or use --no-snapshot."
                ) from None
        return packs.encode(files)


class Snapshot:
    """The pieces of one snapshot.

    A memo in the state folder has the names of the packs of the last snapshot of the same place, by the stamps of
    their files. Those packs are read only if the server turns out to lack them.
    """

    def __init__(self, listing: Listing, home: Home, place: bytes) -> None:
        self._listing, self._home = listing, home
        self._memo_path = home.file("snapshots", hashlib.sha256(place).hexdigest()[:32])
        self._old_memo = self._read_memo()
        self._memo: dict[bytes, list[str]] = {}
        self._read: dict[str, bytes] = {}  # the pieces that are in memory, by name
        self._groups: dict[str, list[bytes]] = {}  # the files of each pack, by its name
        files, in_order = listing.files, []
        for group in packs.grouped((path, files[path].st_size) for path in sorted(files)):
            marks = [stamps.stamp_of(files[path]) for path in group]
            key = hashlib.sha256(msgpack.encode((group, marks))).digest()[:16]
            names = self._old_memo.get(key) or self._pack(group)
            if stamps.is_settled(max(mark[2] for mark in marks), listing.began_ns):
                self._memo[key] = names
            self._groups |= dict.fromkeys(names, group)
            in_order += names
        whole = packs.snapshot_of(in_order)
        self.name = packs.name_of(whole)
        self._read[self.name] = whole

    def _pack(self, group: list[bytes]) -> list[str]:
        """Read a group of files into memory, and return the names of its packs."""
        named = [(packs.name_of(piece), piece) for piece in self._listing.pack(group)]
        self._read.update(named)
        return [name for name, _ in named]

    def names(self) -> list[str]:
        """Return the names of all its pieces."""
        return [*self._groups, self.name]

    def piece(self, name: str) -> bytes:
        """Return one of its pieces. Raise FilesChanged if that was not kept, and its files are no longer the same."""
        if name not in self._read and name not in self._pack(self._groups[name]):
            self._memo.clear()
            self.save_memo()
            raise FilesChanged("the project's files keep changing while they are sent. Submit the job again.")
        return self._read[name]

    def drop_content(self) -> None:
        """Free the memory of the packs, once the server has them."""
        self._read = {self.name: self._read[self.name]}

    def _read_memo(self) -> dict[bytes, list[str]]:
        with suppress(OSError, msgspec.DecodeError), open(self._memo_path, "rb") as file:
            return msgpack.decode(file.read(), type=dict[bytes, list[str]])
        return {}

    def save_memo(self) -> None:
        """Remember the packs for the next snapshot, if the state folder can be written. Only recent memos are kept."""
        if self._memo == self._old_memo:
            return
        folder = os.path.dirname(self._memo_path)
        with suppress(OSError, BadInput):
            if not self._old_memo:
                self._home.create()
                os.makedirs(folder, 0o700, exist_ok=True)
                for entry in sorted(os.scandir(folder), key=lambda each: -each.stat().st_mtime)[_MOST_MEMOS:]:
                    os.unlink(entry.path)
            replace_unsynced(self._memo_path, msgpack.encode(self._memo))
        self._old_memo = dict(self._memo)
