"""Deliver a work folder's changes to the real directory, on a worker that has the submitter's files."""

import filecmp
import os
import shutil
import stat
import zlib
from contextlib import suppress
from functools import cached_property

from taskyard.model.text import from_bytes, printable
from taskyard.system.file_names import names_beside, temporary_beside
from taskyard.worker.work_folder import layout, links, scanning
from taskyard.worker.work_folder.layout import Known, Ledger, mark_of
from taskyard.worker.work_folder.scanning import Changes


class WriteBack:
    """One delivery. It deletes only what the job itself has put there, and overwrites nobody else's newer work."""

    def __init__(self, folder: str, ledger: Ledger, job: int) -> None:
        self._folder, self._tree, self._ledger, self._job = folder, layout.tree_of(folder), ledger, job
        self._trees = self._tree + b"/", os.path.realpath(self._tree) + b"/"  # as a task may spell it
        self.remarks: list[str] = []  # for the attempts' details

    def deliver(self, changes: Changes, *, everything: bool) -> None:
        """Make the changes in the real directory. Raise OSError for the first that fails, once all have been tried.

        Without `everything`, a file that is still being written waits, unless a hard link can deliver it for free.
        """
        ledger, errors = self._ledger, []
        self._follow_renames(changes)
        for path in changes.deleted:
            self._delete(ledger.files.pop(path))
        for folder in sorted(ledger.made & changes.gone_folders, reverse=True):
            ledger.made.remove(folder)
            with suppress(OSError):
                os.rmdir(folder)
        for folder in sorted(changes.new_folders):
            with suppress(OSError):  # its files then fail, and say why
                os.mkdir(folder)
                ledger.made.add(folder)
                inherited = os.stat(folder).st_mode & stat.S_ISGID
                os.chmod(folder, stat.S_IMODE(os.stat(self._tree + folder).st_mode) | inherited)
        for path in changes.written:
            try:
                self._write(path, changes, everything=everything)
            except OSError as error:
                if os.path.lexists(self._tree + path):  # or else a running task has just deleted it
                    errors.append(OSError(error.errno, error.strerror, path))
        if errors:
            raise errors[0]

    @cached_property
    def _linked(self) -> set[bytes]:
        """The real paths that the work folder has had links for."""
        return links.ever_linked(self._folder)

    @cached_property
    def _moved_links(self) -> dict[bytes, list[bytes]]:
        """The links that tasks have put into ignored folders, by the real paths that they stand for."""
        return links.moved_out(self._folder, self._linked)

    def _keep_for_moved_links(self, path: bytes) -> None:
        """Put a real file that is about to be replaced wherever a task has moved its link."""
        for link in self._moved_links.pop(path, []):
            if not _link(path, new := temporary_beside(link)):
                shutil.copy2(path, new, follow_symlinks=False)
            os.replace(new, link)

    def _follow_renames(self, changes: Changes) -> None:
        """Rename each real file or folder whose link a task has renamed, before another file can replace it.

        In a rotation, such as b to c and a to b, each waits until its new name is free.
        """
        renamed = {}  # the old path, by the new
        for new, status in changes.written.items():
            old = _link_target(self._tree + new) if stat.S_ISLNK(status.st_mode) else b""
            if old and old in self._linked and _link_target(self._tree + old) != old and os.path.lexists(old):
                renamed[new] = old
        while renamed:
            taken = set(renamed.values())
            new = next((each for each in renamed if each not in taken), b"")
            if not new:  # the files are swapped, so one must step aside
                new = next(iter(renamed))
                os.rename(new, aside := temporary_beside(new))
                renamed = {each: aside if source == new else source for each, source in renamed.items()}
            old = renamed.pop(new)
            if not os.path.lexists(old):  # it was a second copy of the link
                continue
            os.makedirs(os.path.dirname(new), exist_ok=True)
            os.rename(old, target := self._target(new, self._ledger.files.pop(new, Known(None))))
            links.relink(self._folder, new, target)
            del changes.written[new]
            if target != new:
                self._ledger.files[new] = Known(mark_of(os.lstat(self._tree + new)))

    def _delete(self, known: Known) -> None:
        """Delete the real copy of a file that a task has written and then deleted."""
        if known.copy and known.checksum is None and self._is_as_delivered(known):
            with suppress(OSError):
                os.unlink(known.copy[0])

    def _is_as_delivered(self, known: Known) -> bool:
        """Return whether a file's real copy is still the one that this job has put there."""
        with suppress(OSError):
            return known.copy is not None and mark_of(os.lstat(known.copy[0])) == known.copy[1]
        return False

    def _write(self, path: bytes, changes: Changes, *, everything: bool) -> None:
        """Deliver one file, as a hard link if possible, and note that in the ledger."""
        source, status, known = self._tree + path, changes.written[path], self._ledger.files.get(path) or Known(None)
        if known.copy and _is_same(known.copy[0], status):  # a hard link, so the change is there already
            self._ledger.files[path] = Known(changes.mark(path), known.checksum, (known.copy[0], mark_of(status)))
            return
        if known.checksum is not None and not known.copy and _checksum(source) == known.checksum:
            known.mark = changes.mark(path)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        new = temporary_beside(path)
        try:
            if (pointed := _link_target(source)).startswith(self._trees):  # a link into the work folder
                os.symlink(pointed[len(next(filter(pointed.startswith, self._trees))) - 1 :], new)
            # A later edit of a snapshot's real file must not reach the job through a hard link.
            elif known.checksum is not None or not _link(source, new):
                if not everything and scanning.is_being_written(source):
                    return
                shutil.copy2(source, new, follow_symlinks=False)
            target = self._target(path, known)
            if target == path and not known.copy and path in self._linked and os.path.isfile(path):
                self._keep_for_moved_links(path)
            os.replace(new, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(new)
        self._ledger.files[path] = Known(changes.mark(path), known.checksum, (target, mark_of(os.lstat(target))))

    def _target(self, path: bytes, known: Known) -> bytes:
        """Return where a file goes: to its own path, or beside it if somebody else has written there meanwhile."""
        if known.copy and self._is_as_delivered(known):
            return known.copy[0]
        if not os.path.lexists(path) or (not known.copy and self._was_seen(path, known)):
            return path
        if _has_same_content(path, self._tree + path):
            return path
        beside = next(name for name in names_beside(path, self._job) if not os.path.lexists(name))
        shown = printable(from_bytes(beside))
        self.remarks.append(f"the real directory has another version of a file, so this job's is in {shown}")
        return beside

    def _was_seen(self, path: bytes, known: Known) -> bool:
        """Return whether the task could see the real file that it has replaced: as part of the snapshot, or linked."""
        if os.path.isdir(path) and not os.path.islink(path):
            return False
        if known.checksum is not None:
            return _checksum(path) == known.checksum
        return path in self._linked


def _link_target(path: bytes) -> bytes:
    """Return where a link points, or nothing if the path is no link."""
    with suppress(OSError):
        return os.readlink(path)
    return b""


def _link(source: bytes, target: bytes) -> bool:
    """Make a hard link, and return whether the file systems allow that."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    return True


def _is_same(path: bytes, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.lstat(path), status)
    return False


def _has_same_content(first: bytes, second: bytes) -> bool:
    filecmp.clear_cache()
    with suppress(OSError):
        return not os.path.islink(first) and filecmp.cmp(first, second, shallow=False)
    return False


def _checksum(path: bytes) -> int:
    """Return the CRC-32 of a file's content, or of a link's target."""
    if os.path.islink(path):
        return zlib.crc32(os.readlink(path))
    checksum = 0
    with open(path, "rb") as file:
        while part := file.read(1024 * 1024):
            checksum = zlib.crc32(part, checksum)
    return checksum
