"""Make a whole backup while the server runs.

The database is copied first, at one moment, and that copy says which files belong to the backup. Output files only
grow, and the others never change, so the only danger is that one is deleted before its turn. Such a file is therefore
set aside until the backup has ended.
"""

import os
import shutil
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from taskyard import __version__
from taskyard.model.api import BackupMade
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.units import format_size
from taskyard.store import code, output, space, values
from taskyard.store.backends.ownership import FILE_FOLDERS
from taskyard.store.backends.sqlite import DATABASE_NAME
from taskyard.store.backups import manifest
from taskyard.store.backups.manifest import MANIFEST_NAME, OPTIONS_NAME, Entry, Manifest
from taskyard.store.database import Store, sync_path
from taskyard.system.home import ServerOptions, replace_file

_WHOLE = 2**62  # as the number of bytes to copy
_KEPT_FOLDER = "kept-for-backup"
_one_at_a_time = threading.Lock()


class _DeletedFiles:
    """Takes in the files that the store deletes during a backup, until the backup has ended."""

    def __init__(self, store: Store) -> None:
        self._store, self.folder = store, store.scratch / _KEPT_FOLDER
        self.wanted: dict[str, int] | None = None  # until the backup knows what it needs, every file is kept
        self._lock = threading.Lock()  # the writer's thread must not add a file while the folder is being removed
        self._is_open = True

    def keep(self, path: Path) -> None:
        """Move a file here that is about to be deleted, if the backup may need it."""
        name = str(path.relative_to(self._store.folder))
        with self._lock:
            if self._is_open and (self.wanted is None or name in self.wanted):
                # Deleting must work on a full disk. `scratch` is never made again, since that fences a former leader.
                with suppress(OSError):
                    for folder in reversed(Path(_KEPT_FOLDER, name).parents[:-1]):
                        (self._store.scratch / folder).mkdir(exist_ok=True)
                    path.rename(self.folder / name)

    def close(self) -> None:
        """Delete all that was kept."""
        with self._lock:
            self._is_open = False
        remove_leftovers(self._store)


def remove_leftovers(store: Store) -> None:
    """Delete the files that were kept for a backup, also for one that a crash has cut short."""
    shutil.rmtree(store.scratch / _KEPT_FOLDER, ignore_errors=True)


def write(store: Store, options: ServerOptions, folder: Path) -> BackupMade:
    """Write a backup into a new or empty folder. If that fails, the folder is left as it was found."""
    if not _one_at_a_time.acquire(blocking=False):
        raise TaskyardError("another backup is being made. Try again when it has ended.")
    try:
        with _claimed(store, folder), closing(_DeletedFiles(store)) as deleted:
            store.before_deleting = deleted.keep
            return _fill(store, options, folder, deleted)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", error)
        raise TaskyardError(f"cannot write the backup {folder}: {cause}. Fix that, or choose another place.") from None
    finally:
        store.before_deleting = None
        _one_at_a_time.release()


@contextmanager
def _claimed(store: Store, folder: Path) -> Iterator[None]:
    """Make the folder, for its owner alone, and remove what the block has written if the block fails."""
    if Path(os.path.realpath(folder)).is_relative_to(store.folder.resolve()):
        raise BadInput(f"{folder} is inside the store that it would copy. Name a folder elsewhere.")
    try:
        if was_there := folder.is_dir():
            if os.listdir(folder):
                raise BadInput(f"{folder} is not empty, and a backup overwrites nothing. Name a new folder.")
            folder.chmod(0o700)
        else:
            folder.mkdir(mode=0o700)
    except OSError as error:
        raise BadInput(f"cannot create {folder}: {error.strerror}. Name a new folder in a folder of yours.") from None
    try:
        yield
    except BaseException:
        for name in FILE_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        with suppress(OSError):
            for name in (DATABASE_NAME, OPTIONS_NAME, MANIFEST_NAME, f"{MANIFEST_NAME}.new"):
                (folder / name).unlink(missing_ok=True)
            if not was_there:
                folder.rmdir()
        raise


def _fill(store: Store, options: ServerOptions, folder: Path, deleted: _DeletedFiles) -> BackupMade:
    """Write the database, the files, the options, and at last the manifest."""
    made_at = time.time()
    store.backup(str(folder / DATABASE_NAME))
    with closing(sqlite3.connect(folder / DATABASE_NAME)) as copy:
        wanted = _files_named_in(store, copy)
        (jobs,) = copy.execute("SELECT count(*) FROM jobs WHERE pruned = 0").fetchone()
    places = store.folder, deleted.folder  # in this order, since a file may move from the first to the second
    wanted |= {str(path.relative_to(place)): _WHOLE for place in places for path in place.glob("input/*/[0-9]*")}
    deleted.wanted = wanted
    _check_space(store, wanted, folder)

    files: dict[str, Entry] = {}
    missing = 0
    for name, most_bytes in wanted.items():
        if entry := _copy([place / name for place in places], folder / name, most_bytes):
            files[name] = entry
        missing += entry is None or entry.size < most_bytes < _WHOLE
    # Where the store is, and what starts the server, are for each machine to say.
    portable = msgspec.structs.replace(options, store=None, files=None, systemd=False)
    with manifest.create_file(folder / OPTIONS_NAME) as file:
        file.write(msgspec.json.encode(portable))
    for name in (DATABASE_NAME, OPTIONS_NAME):
        with open(folder / name, "rb") as file:
            files[name] = manifest.measure(file)
    manifest.sync_all(folder)
    listing = Manifest(
        format=manifest.FORMAT, version=__version__, host=socket.gethostname(), made_at=made_at, files=files
    )
    replace_file(str(folder / MANIFEST_NAME), msgspec.json.encode(listing))
    sync_path(folder)
    return BackupMade(jobs=jobs, size=sum(each.size for each in files.values()), missing_files=missing)


def _files_named_in(store: Store, copy: sqlite3.Connection) -> dict[str, int]:
    """Return the files that a copy of the database refers to, each with the number of bytes to copy."""
    start = len(str(store.folder / "_")) - 1
    lengths = copy.execute(
        "SELECT job, epoch, max(file_offset + length) FROM chunks JOIN jobs ON jobs.id = job"
        " WHERE pruned = 0 AND file_offset < ? GROUP BY job, epoch",
        (_WHOLE,),
    )
    wanted = {str(output.path_of(store, job, epoch))[start:]: length for job, epoch, length in lengths}
    held = "SELECT DISTINCT blob_holders.name FROM blob_holders JOIN jobs ON id = abs(job) WHERE pruned = 0"
    for (name,) in copy.execute(held):
        wanted[str(values.blob_path(store, name))[start:]] = _WHOLE
    for user, name in copy.execute("SELECT DISTINCT user, name FROM piece_holders"):
        wanted[str(code.folder_of(store, user) / name)[start:]] = _WHOLE
    return wanted


def _check_space(store: Store, wanted: dict[str, int], folder: Path) -> None:
    """Refuse a backup that would fill its disk, which is often the server's own."""
    needed = 0
    for name, most_bytes in wanted.items():
        with suppress(FileNotFoundError):
            needed += min(os.path.getsize(f"{store.folder}/{name}"), most_bytes)
    if space.is_below_reserve((free := space.free_bytes(folder)) - needed, 0):
        raise TaskyardError(
            f"the backup needs {format_size(needed)} more, and would fill the disk of {folder}, which has"
            f" {format_size(free)} free.\nChoose another place, or first delete old jobs with `taskyard prune`."
        )


def _copy(sources: list[Path], target: Path, most_bytes: int) -> Entry | None:
    """Copy the first of these files that exists, and return its entry. Return None if none exists."""
    for path in sources:
        try:
            source = open(path, "rb")  # noqa: SIM115 - only the opening may fail in this way
        except FileNotFoundError:
            continue
        with source, manifest.create_file(target) as copy:
            return manifest.measure(source, copy, most_bytes)
    return None
