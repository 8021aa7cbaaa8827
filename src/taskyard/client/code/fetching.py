"""Fetch the files that a job's tasks have sent back, without writing outside the target or over newer work."""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec

from taskyard.client.connection import Connection
from taskyard.client.submission.specs import JobId
from taskyard.model.code.bodies import FilesPage, FilesQuery, Pieces, ReturnedFile, WrittenFile
from taskyard.model.code.record import WORK_FOLDER_VARIABLE, is_inside
from taskyard.model.errors import BadInput
from taskyard.model.text import from_bytes, plural, printable
from taskyard.system.file_names import names_beside, temporary_beside
from taskyard.transport import pieces

_MOST_TOLD = 10
_REPLACED = b".taskyard-replaced"  # in the target folder, with a folder for each job


class Fetched(msgspec.Struct, kw_only=True):
    """What a fetch has done. The paths are relative to `folder`."""

    job: int
    folder: str  # into which the files were fetched
    written: list[str] = []
    unchanged: int = 0  # how many files were there already
    # Where each file was put whose own name was taken: by a newer local file, or by another worker's version.
    renamed: dict[str, str] = {}
    saved: dict[str, str] = {}  # where each older local file that was replaced is now, by its path
    problems: list[str] = []  # a sentence for each file that could not be written

    def summary(self) -> str:
        """Say in a few lines what was fetched, and what was not."""
        lines = [f"fetched {plural(len(self.written), 'file')} of job {self.job} into {self.folder}"]
        if self.unchanged:
            lines[0] += f"; {self.unchanged:,} {'was' if self.unchanged == 1 else 'were'} there already"
        if self.saved:
            kept_in = f"{from_bytes(_REPLACED)}/{self.job}"
            lines.append(f"replaced {plural(len(self.saved), 'older file')}; the old content is in {kept_in}")
        told = [f"{path} {_KEPT}, so this job's is in {beside}" for beside, path in self.renamed.items()]
        told += self.problems
        lines += map(printable, told[:_MOST_TOLD])
        if len(told) > _MOST_TOLD:
            lines.append(f"{len(told) - _MOST_TOLD:,} more such files are listed by `taskyard fetch {self.job} --json`")
        return "\n".join(lines)


_KEPT = "has a newer version, from here or from another worker"


def fetch(connection: Connection, id: JobId, into: "str | bytes | os.PathLike[str] | None", *, force: bool) -> Fetched:
    """Write a job's returned files into a folder. With `force`, replace local files even if they are newer.

    The folder is by default the project's top if the current directory is in the project, and otherwise that directory.
    """
    if id.index is not None:
        raise BadInput(f"the tasks of a job share their files, so they are fetched together. Name the job, {id.id}.")
    if into == "":
        raise BadInput("the folder's name is empty. Give a folder, or leave it out.")
    job, folder = id.id, into and os.path.expanduser(os.fsencode(into))
    page = connection.call("GET", f"/jobs/{job}/files", FilesPage, FilesQuery())
    if not isinstance(folder, bytes):
        top = _local_top(page.root)
        folder = top if (os.getcwdb() + b"/").startswith(os.path.realpath(top) + b"/") else os.getcwdb()
    target = _Target(connection, job, folder, page.taken_at, force=force)
    while page.files:
        for each in page.files:
            target.take(each)
        page = connection.call("GET", f"/jobs/{job}/files", FilesPage, FilesQuery(page.files[-1].number))
    return target.done


def fetch_into_project(connection: Connection, job: int) -> Fetched:
    """Write a job's returned files where its tasks would have written them, had they run on this machine."""
    root = connection.call("GET", f"/jobs/{job}/files", FilesPage, FilesQuery(before=0)).root
    return fetch(connection, JobId(job), _local_top(root), force=False)


def _local_top(root: bytes) -> bytes:
    """Return where this process has a project. For a task on a machine without it, that is in its work folder."""
    if folder := os.environb.get(WORK_FOLDER_VARIABLE.encode()):
        copy = folder + b"/tree" + root
        if os.path.isdir(copy) and not os.path.islink(copy + b"/.git") and not os.path.islink(copy):
            return copy
    return root


class _Target:
    """The folder that one fetch writes into."""

    def __init__(self, connection: Connection, job: int, folder: bytes, submitted_at: float, *, force: bool) -> None:
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise BadInput(f"{printable(from_bytes(folder))} is not a folder. Name one to fetch into.")
        self._ask = partial(connection.call, "POST", f"/jobs/{job}/pieces", Pieces)
        self._folder, self._submitted_at, self._force = os.path.realpath(folder), submitted_at, force
        self._seen: dict[bytes, set[str | None]] = {}  # the digests that this fetch has met, by path
        self.done = Fetched(job=job, folder=from_bytes(os.path.abspath(folder)))

    def take(self, returned: ReturnedFile) -> None:
        """Write one file, under its own name if that is free to take, and otherwise beside it."""
        file, seen = returned.file, self._seen.setdefault(returned.file.path, set())
        if file.digest in seen:
            return
        is_latest = not seen
        seen.add(file.digest)
        try:
            self._check(file.path)
            for path in self._names(file.path, own=is_latest):
                if self._put(path, returned, is_own_name=path == file.path):
                    if path != file.path:
                        self.done.renamed[from_bytes(path)] = from_bytes(file.path)
                    return
        except OSError as error:
            self.done.problems.append(f"{from_bytes(file.path)} was not written: {error.strerror}")

    def _check(self, path: bytes) -> None:
        """Raise OSError unless a path leads to a place in the folder, and not into a git repository's own files."""
        if not is_inside(path):
            raise OSError(0, "its path leads out of the folder")
        parent = os.path.realpath(os.path.dirname(os.path.join(self._folder, path)))
        if os.path.commonpath([parent, self._folder]) != self._folder:
            raise OSError(0, "a link on its path leads out of the folder. Fetch into another folder")
        if b".git" in (parent[len(self._folder) :] + b"/" + path).lower().split(b"/"):
            raise OSError(0, "files are never fetched into .git")

    def _names(self, path: bytes, *, own: bool) -> Iterator[bytes]:
        """Yield the names that a file may get, in order of preference. With `own`, its own name comes first."""
        if own:
            yield path
        yield from names_beside(path, self.done.job)

    def _put(self, path: bytes, returned: ReturnedFile, *, is_own_name: bool) -> bool:
        """Make a path hold the file, unless what is there must be kept. Return whether it now does."""
        full, file, must_save = os.path.join(self._folder, path), returned.file, False
        with suppress(FileNotFoundError):
            status = os.lstat(full)
            if not stat.S_ISREG(status.st_mode):
                return False
            is_old, digest = status.st_mtime < self._submitted_at, None
            if status.st_size == file.size or not is_old:
                with open(full, "rb") as local:
                    digest = hashlib.file_digest(local, "sha256").hexdigest()
            if digest == file.digest:
                self.done.unchanged += 1
                return True
            may_discard = self._force or digest in returned.earlier
            if not (is_own_name and (is_old or may_discard)):
                return False
            must_save = not may_discard
        with self._downloaded(full, file) as new:
            if must_save:
                self._save(path)
            os.replace(new, full)
        self.done.written.append(from_bytes(path))
        return True

    def _save(self, path: bytes) -> None:
        """Move an older file out of the way, into a folder that git ignores.

        The task may not have had this file, so one that it meant to append to comes back with only the new part.
        """
        self._check(first := b"%s/%d/%s" % (_REPLACED, self.done.job, path))
        names = self._names(first, own=True)
        kept = next(name for name in names if not os.path.lexists(os.path.join(self._folder, name)))
        os.makedirs(os.path.dirname(os.path.join(self._folder, kept)), exist_ok=True)
        with suppress(FileExistsError), open(os.path.join(self._folder, _REPLACED, b".gitignore"), "xb") as ignore:
            ignore.write(b"*\n")
        shutil.move(os.fsdecode(self._folder + b"/" + path), os.fsdecode(self._folder + b"/" + kept))
        self.done.saved[from_bytes(path)] = from_bytes(kept)

    @contextmanager
    def _downloaded(self, full: bytes, file: WrittenFile) -> Iterator[bytes]:
        """Download a file beside its place, and yield its temporary name."""
        os.makedirs(os.path.dirname(full), exist_ok=True)
        new = temporary_beside(full)
        try:
            with open(new, "xb", opener=partial(os.open, mode=0o777 if file.is_executable else 0o666)) as local:
                local.write(file.content)
                local.writelines(pieces.download(file.pieces, self._ask))
            os.utime(new, (modified_at := min(file.modified_at, time.time()), modified_at))
            yield new
        finally:
            with suppress(FileNotFoundError):
                os.unlink(new)
