"""Notice when the files of a SQLite store have been deleted, replaced or cut short.

SQLite takes an empty or missing file for a new database, and a missing write-ahead log for one with nothing in it. It
also goes on committing to a file that has been deleted. Each of these would lose acknowledged jobs without a word.

Commits are numbered in the database. While the store is open, the file `last-commit` holds a recent number. It is
written only after that commit is on disk and is never synced, so a crash can leave it behind the database but never
ahead. If it is ahead, commits have been lost.
"""

import logging
import os
import sys
from pathlib import Path

from taskyard.store.database import Connection, StoreDamaged, fact, set_fact, sync_path
from taskyard.store.failures import RESTORE

log = logging.getLogger("taskyard")

LOG_LIMIT_BYTES = 16 * 1024 * 1024  # SQLite cuts a longer write-ahead log to this size
COMMIT_FACT = "commit"
_RECORD_NAME = "last-commit"
_SIGNS_OF_USE = (_RECORD_NAME, "spare", "output", "blobs", "code", "input")
_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 20
_CHECKED_BYTES = 16 * 1024 * 1024  # a larger database would take too long to check at each start
_RESCUE = "Run `taskyard server backup DIR` before you stop the server, and then restore that backup."


def log_path(database: Path) -> Path:
    """Return the path of the database's write-ahead log."""
    return database.with_name(f"{database.name}-wal")


def _uses_log(header: bytes) -> bool:
    """Return whether the header is that of a database in WAL mode, which a backup is not."""
    return header.startswith(_MAGIC) and header[18:20] == b"\2\2"


def _size(path: Path) -> int:
    """Return a file's size, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def check_unused(database: Path, problem: str) -> None:
    """Refuse to make a new store in a folder that has had one. Its job ids would be given out again."""
    if any(database.with_name(name).exists() for name in _SIGNS_OF_USE):
        raise StoreDamaged(f"{problem}, but its folder has been in use", RESTORE)


def check_files(database: Path) -> None:
    """Check an existing database before SQLite opens it, since that could destroy the write-ahead log."""
    with open(database, "rb") as file:
        header = file.read(_HEADER_BYTES)
    if not header:
        raise StoreDamaged("the database is damaged: the file is empty", RESTORE)
    if not header.startswith(_MAGIC):
        raise StoreDamaged("the database is damaged: the file is not a SQLite database", RESTORE)
    if not _size(log_path(database)):  # with a log, a crash may have left part of a page, which SQLite writes again
        page_bytes = int.from_bytes(header[16:18])
        if page_bytes and _size(database) % page_bytes:
            raise StoreDamaged("the database is damaged: the file is cut short", RESTORE)
    elif not _uses_log(header):
        raise StoreDamaged(
            "the database has been replaced, and the write-ahead log of the earlier one would damage it",
            f"Delete {log_path(database)}, or put the earlier database back.",
        )


def check_contents(database: Path, db: Connection) -> None:
    """Check that no commit is missing, and that the pages of a small database are sound."""
    record = database.with_name(_RECORD_NAME)
    store_id, _, number = record.read_bytes().partition(b" ") if record.exists() else (b"", b"", b"")
    commit = fact(db, COMMIT_FACT, int)  # None in a backup
    is_ours = store_id == (fact(db, "store_id", str) or "").encode()
    if is_ours and commit is not None and number.isdigit() and int(number) > commit:
        raise StoreDamaged(
            f"the database is damaged: its latest changes are gone, since the write-ahead log {log_path(database).name}"
            " is missing or cut short, or the database was replaced by an older copy",
            f"Put that file back, or restore a backup. To go on without those changes, delete {record}.",
        )
    if _size(database) + _size(log_path(database)) <= _CHECKED_BYTES:
        (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            raise StoreDamaged(f"the database is damaged ({finding.splitlines()[-1]})", RESTORE)


def forget_commits(database: Path) -> None:
    """Delete the record of the last commit, so that a database with a lower number is not taken for a damaged one."""
    if (record := database.with_name(_RECORD_NAME)).exists():
        record.unlink()
        sync_path(record.parent)


class _WatchedFile:
    """A file whose identity and size are remembered, to notice when another program tampers with it."""

    def __init__(self, path: Path, most_kept_bytes: int) -> None:
        self._path = str(path)
        self._seen = os.stat(path)  # its status at the last check
        self._most_kept_bytes = most_kept_bytes  # SQLite itself may cut the file down to this size

    def fate(self) -> str | None:
        """Return "deleted", "replaced" or "cut short" if that has happened since the last check, or else None."""
        try:
            now = os.stat(self._path)
        except FileNotFoundError:
            return "deleted"
        if not os.path.samestat(now, self._seen):
            return "replaced"
        if now.st_size < min(self._seen.st_size, self._most_kept_bytes):
            return "cut short"
        self._seen = now
        return None

    def is_in_place(self) -> bool:
        """Return whether the path still leads to the same file."""
        return os.path.exists(self._path) and os.path.samestat(os.stat(self._path), self._seen)

    def allow_shrinking(self, size: int) -> None:
        """Stop counting it as damage if the file shrinks to this size."""
        if size < self._seen.st_size or size < _size(Path(self._path)):
            self._most_kept_bytes = min(self._most_kept_bytes, size)

    def accept_size(self) -> None:
        """Take the file's present size as correct, unless the file has been replaced."""
        if self.is_in_place():
            self._seen = os.stat(self._path)


class Watch:
    """Detects damage to the files of an open store, and numbers its commits.

    Close it only after the connections, since closing its descriptor would drop their lock.
    """

    def __init__(self, database: Path, db: Connection, store_id: str) -> None:
        self._database = _WatchedFile(database, sys.maxsize)
        self._log = _WatchedFile(log_path(database), LOG_LIMIT_BYTES)
        self.damage: StoreDamaged | None = None  # once found, it stays until the store is opened again
        self._path, self._store_id = database, store_id
        self._commit = fact(db, COMMIT_FACT, int) or 0
        self._header = os.open(database, os.O_RDONLY)  # a descriptor for reading the database's header
        self._record: int | None = None  # the descriptor of `last-commit`, once that is open
        self.allow_for_vacuum(db)  # a crash may have come between a vacuum and its checkpoint

    def allow_for_vacuum(self, db: Connection) -> None:
        """Expect the file to shrink to the size of the database, which happens only at a later checkpoint."""
        (size,) = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
        self._database.allow_shrinking(size)

    def allow_for_emptied_log(self) -> None:
        """Accept the size of the write-ahead log, after the store itself has truncated it."""
        self._log.accept_size()

    def is_in_place(self) -> bool:
        """Return whether a new connection would open the same files as the earlier ones. Any thread may ask."""
        return self._database.is_in_place() and self._log.is_in_place()

    def look(self) -> None:
        """Check the files, and record any damage in `damage` without raising."""
        self.damage = self.damage or self._find_damage()

    def check(self) -> None:
        """Check the files, and raise StoreDamaged if they are damaged."""
        self.look()
        if self.damage:
            raise StoreDamaged(str(self.damage), self.damage.remedy)

    def _find_damage(self) -> StoreDamaged | None:
        """Return an error that describes the damage to the database or its log, or None if there is none."""
        fate = self._database.fate()
        if not (fate or _uses_log(os.pread(self._header, _HEADER_BYTES, 0))):
            fate = "overwritten"
        if fate:
            remedy = _RESCUE if fate in ("deleted", "replaced") else RESTORE
            return StoreDamaged(f"its database {self._path} was {fate} while it was open", remedy)
        if fate := self._log.fate():
            remedy = RESTORE if fate == "cut short" else "Run `taskyard server restart`, which saves what the log held."
            return StoreDamaged(f"its write-ahead log {log_path(self._path)} was {fate} while it was open", remedy)
        return None

    def number_commit(self, db: Connection) -> None:
        """Write the next commit number into the open transaction."""
        self._commit += 1
        set_fact(db, COMMIT_FACT, self._commit)

    def record_commit(self) -> None:
        """Write the latest commit number to `last-commit`. Call it only once that commit is on disk."""
        try:
            if self._record is None:
                self._record = os.open(self._path.with_name(_RECORD_NAME), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            os.pwrite(self._record, f"{self._store_id} {self._commit:020}".encode(), 0)
        except OSError as error:  # as on a full disk. The commit stands, and the next one tries again
            log.debug("cannot record the last commit: %s", error)

    def close(self) -> None:
        """Close the descriptors, and delete `last-commit` after a clean shutdown.

        There is then no log left to lose, and an older copy of the database may be restored.
        """
        os.close(self._header)
        if self._record is not None:
            os.close(self._record)
        if not (self.damage or log_path(self._path).exists()):
            forget_commits(self._path)
