"""Send a work folder's changes to the server, on a worker without the submitter's files."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from taskyard.model.code import packs
from taskyard.model.code.bodies import BATCH_BYTES, INLINE_BYTES, MOST_IN_A_BATCH, Pieces, WrittenFile, WrittenFiles
from taskyard.model.code.record import Project
from taskyard.model.text import to_bytes
from taskyard.worker.work_folder import layout, scanning
from taskyard.worker.work_folder.layout import Known, Ledger
from taskyard.worker.work_folder.owner_api import OwnerApi
from taskyard.worker.work_folder.scanning import Changes

_ONLY_FOR_HERE = re.compile(rb"(/\.git|\.egg-info)/")  # building an environment writes the latter


def is_collected(path: bytes, patterns: list[str]) -> bool:
    """Return whether --collect selects a path, which is relative to the job's directory. No pattern selects all."""
    if not patterns:
        return True
    tidy = [os.path.normpath(to_bytes(pattern)) for pattern in patterns]
    forms = {form for each in tidy for form in (each, each.replace(b"**/", b""))}
    return b"." in forms or any(fnmatchcase(path, form) or fnmatchcase(path, form + b"/*") for form in forms)


class SendBack:
    """One delivery, in requests of a bounded size. A file is noted in the ledger once the server has saved it."""

    def __init__(self, folder: str, ledger: Ledger, project: Project, api: OwnerApi, job: int) -> None:
        self._tree, self._ledger, self._project = layout.tree_of(folder), ledger, project
        self._api, self._job = api, job
        self._pieces: list[bytes] = []  # read, and not yet sent
        self._files: list[WrittenFile] = []  # read in full, and not yet sent
        self._sent: dict[bytes, Known | None] = {}  # what the ledger is to have of those files; None for nothing
        self._unsent_bytes = 0

    def deliver(self, changes: Changes, patterns: list[str], *, everything: bool) -> None:
        """Send the files that `patterns` select. Without `everything`, one that is still being written waits.

        Raise OSError or TaskyardError if that fails.
        """
        ledger, root = self._ledger, self._project.root
        cwd = os.path.join(root, self._project.subfolder)
        for path in changes.deleted:
            if ledger.files[path].digest:
                self._add(path, WrittenFile(path=path[len(root) + 1 :]), None)
            else:
                del ledger.files[path]
        for path, status in changes.written.items():
            is_wanted = stat.S_ISREG(status.st_mode) and not _ONLY_FOR_HERE.search(path, len(root))
            if not (is_wanted and is_collected(os.path.relpath(path, cwd), patterns)):
                ledger.files[path] = Known(changes.mark(path))
            elif everything or not scanning.is_being_written(self._tree + path):
                with suppress(FileNotFoundError):  # a running task has just deleted it
                    self._send(path, status, changes)
        self._flush()

    def _send(self, path: bytes, status: os.stat_result, changes: Changes) -> None:
        """Read one file, and queue it unless the server has that content already."""
        known = self._ledger.files.get(path)
        if known and known.digest and known.mark is None:
            with open(self._tree + path, "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == known.digest:
                    known.mark = changes.mark(path)
                    return
        written = WrittenFile(path=path[len(self._project.root) + 1 :], is_executable=bool(status.st_mode & 0o100))
        digest, written.modified_at, written.pieces = hashlib.sha256(), status.st_mtime, []
        for part in self._parts(path):
            digest.update(part)
            if not written.size and len(part) <= INLINE_BYTES:
                written.content = part
            else:
                written.pieces.append(packs.name_of(part))
                self._pieces.append(part)
            written.size += len(part)
            self._count(len(part))
        written.digest = digest.hexdigest()
        self._add(path, written, Known(changes.mark(path), digest=written.digest))

    def _parts(self, path: bytes) -> Iterator[bytes]:
        with open(self._tree + path, "rb") as file:
            while part := file.read(packs.PART_BYTES):
                yield part

    def _add(self, path: bytes, written: WrittenFile, known: Known | None) -> None:
        self._files.append(written)
        self._sent[path] = known
        self._count(0)

    def _count(self, size: int) -> None:
        """Note that more has been queued, and send it all if that makes a full request."""
        self._unsent_bytes += size
        if self._unsent_bytes >= BATCH_BYTES or max(len(self._pieces), len(self._files)) >= MOST_IN_A_BATCH:
            self._flush()

    def _flush(self) -> None:
        """Send the queued pieces, and then the files that are complete."""
        if self._pieces:
            self._api.call("PUT", "/pieces", type(None), Pieces(self._pieces))
        if self._files:
            self._api.call("POST", f"/jobs/{self._job}/files", type(None), WrittenFiles(self._ledger.id, self._files))
        for path, known in self._sent.items():
            if known:
                self._ledger.files[path] = known
            else:
                del self._ledger.files[path]
        self._pieces, self._files, self._sent, self._unsent_bytes = [], [], {}, 0
