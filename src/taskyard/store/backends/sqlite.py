"""The default store: one SQLite file, which only its server opens."""

import logging
import os
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, cast

from taskyard.model.errors import BadInput, TaskyardError
from taskyard.store import database
from taskyard.store.backends import damage
from taskyard.store.database import Connection, Store, StoreFailure, Values, fact, insert_statement, set_fact
from taskyard.store.failures import RESTORE, diagnose

T = TypeVar("T")
log = logging.getLogger("taskyard")

DATABASE_NAME = "taskyard.db"
_APPLICATION_ID = 0x54597264
_BRAND = f"PRAGMA application_id = {_APPLICATION_ID};"
_SMALL_CACHE = "PRAGMA cache_size = -512;"
_CHECK_EVERY_SECONDS = 0.01  # how often the files are checked during a stream of routine commits
_SPARE_BYTES = 8 * 1024 * 1024
_SPARE_STEP_BYTES = 128 * 1024
_ROWS_IN_A_STATEMENT = (40, 6, 1)  # before 3.32, SQLite takes at most 999 values in one


class _Connection(sqlite3.Connection):
    """A SQLite connection with the extra methods of `Connection`."""

    scan = sqlite3.Connection.execute  # its cursors are lazy as they are

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], on_conflict: str = "", /) -> None:
        """Insert many rows with each statement.

        Python lets go of its global lock for each statement, and a busy event loop is slow to give it back.
        """
        done = 0
        for count in _ROWS_IN_A_STATEMENT:
            while len(rows) - done >= count:
                statement = insert_statement(into, len(rows[0]), count, on_conflict)
                self.execute(statement, list(chain.from_iterable(rows[done : done + count])))
                done += count

    def insert(self, statement: str, values: Values, /) -> int:
        return cast(int, self.execute(statement, values).lastrowid)

    def delete(self, columns: str, rows: str, values: Values, /) -> list[Any]:
        if found := self.execute(f"SELECT {columns} FROM {rows}", values).fetchall():
            self.execute(f"DELETE FROM {rows}", values)
        return found


class SqliteStore(Store):
    """The store in a SQLite file, which is created or migrated as it is opened."""

    def __init__(self, folder: str | Path, scripts: Sequence[str] | None = None) -> None:
        super().__init__()
        self.folder = self.scratch = Path(folder)
        self.path = self.folder / DATABASE_NAME
        self._threads = threading.local()  # holds each thread's connection for reading
        self._connections: list[_Connection] = []
        self._copiers_turn = threading.Lock()  # guards `_copier`, the connection that backups read from
        self._syncs = True  # whether the writer's connection is set to sync each commit
        self._next_check_at = 0.0  # when a routine commit next checks the files, by the monotonic clock
        try:
            self._open(database.migrations() if scripts is None else scripts)
        except BaseException as error:
            self._disconnect()
            if not isinstance(error, StoreFailure):
                raise
            found = diagnose(error)
            cause = error if found.is_bug else found.cause
            raise TaskyardError(f"cannot open the store {self.path}: {cause}.\n{found.remedy}") from None
        self.renew_spare()

    def _open(self, scripts: Sequence[str]) -> None:
        """Check or create the database, apply the migrations that it lacks, and begin to watch its files."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if self.path.exists():
            damage.check_files(self.path)
        else:
            damage.check_unused(self.path, "the database is missing")
            _create(self.path)
        db = self._writer = self._connect()
        version = self._format(scripts)
        _configure(db)
        for number, script in enumerate(scripts[version:], version + 1):
            db.executescript(f"BEGIN;\n{script}\nPRAGMA user_version = {number}; {_BRAND} COMMIT;")
        db.execute("PRAGMA temp_store = MEMORY")  # or a statement with many rows would need a temporary file
        self.id = fact(db, "store_id", str) or self._name_store()
        if fact(db, damage.COMMIT_FACT, int) is None:
            self._begin_numbering()
        # It is opened now, so that it can still copy a database whose file has been deleted.
        self._copier = self._connect()
        self._copier.executescript(f"{_SMALL_CACHE} PRAGMA user_version;")
        self._watch = damage.Watch(self.path, db, self.id)

    def _connect(self) -> _Connection:
        """Open a connection that is closed with the store."""
        self._connections.append(connection := _connect(self.path))
        return connection

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _format(self, scripts: Sequence[str]) -> int:
        """Check that the database is a whole store that this release can read, and return its format."""
        db = self._writer
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise TaskyardError(f"{self.path} is another program's database. Set TASKYARD_HOME to another folder.")
        database.check_format(str(self.path), version, scripts)
        if version:
            damage.check_contents(self.path, db)
        else:
            damage.check_unused(
                self.path, "the database is damaged: it has no tables, as when its log (-wal) is missing"
            )
        return int(version)

    def _name_store(self) -> str:
        """Give a new store its random id, and make its folder survive a power cut."""
        name = uuid.uuid4().hex
        set_fact(self._writer, "store_id", name)
        for folder in (self.folder, self.folder.parent, self.folder.parent.parent):
            with suppress(PermissionError):  # a parent that may be entered and not read
                database.sync_path(folder)
        return name

    def _begin_numbering(self) -> None:
        """Write the first commit number into the database file itself.

        Without its write-ahead log, the file would otherwise be taken for a backup.
        """
        damage.forget_commits(self.path)
        try:
            set_fact(self._writer, damage.COMMIT_FACT, 0)
            self._writer.executescript("PRAGMA wal_checkpoint(PASSIVE);")
        except sqlite3.OperationalError as error:  # a store on a full disk must open, so that it can be pruned
            log.warning("cannot write to the store: %s", error)

    def writing(self, *, is_routine: bool = False) -> AbstractContextManager[Connection]:
        return self._transaction(is_routine, must_sync=True)

    def writing_unsynced(self) -> AbstractContextManager[Connection]:
        return self._transaction(True, must_sync=False)

    @contextmanager
    def _transaction(self, is_routine: bool, *, must_sync: bool) -> Iterator[Connection]:
        """Run the block in a write transaction, and check the files and number the commit if that is due.

        A commit that is numbered is always synced, or its loss would look like damage.
        """
        db, watch, now = self._writer, self._watch, time.monotonic()
        if is_watched := not is_routine or now >= self._next_check_at or watch.damage is not None:
            watch.check()
        if (syncs := must_sync or is_watched) != self._syncs:
            db.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
            self._syncs = syncs
        try:
            db.execute("BEGIN IMMEDIATE")
            yield db
            if is_watched:
                watch.number_commit(db)
            db.execute("COMMIT")
        finally:
            db.rollback()
        if is_watched:
            watch.record_commit()
            self._next_check_at = now + _CHECK_EVERY_SECONDS

    def check_files(self) -> None:
        self._watch.check()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._reader() as db:
            db.execute("BEGIN")
            try:
                yield db
            finally:
                db.rollback()

    def _reader(self) -> AbstractContextManager[_Connection]:
        """Return this thread's connection for reading.

        If the files have been deleted or replaced, a new connection would not see the store, so it lends an old one.
        """
        if not hasattr(self._threads, "connection"):
            if not self._watch.is_in_place():
                return self._borrow_copier()
            self._threads.connection = self._connect()
            self._threads.connection.execute(_SMALL_CACHE)
        return nullcontext(self._threads.connection)

    @contextmanager
    def _borrow_copier(self) -> Iterator[_Connection]:
        """Lend the connection that was opened at the start, to one thread at a time."""
        with self._copiers_turn:
            yield self._copier

    def renew_spare(self) -> None:
        """Reserve disk space in a spare file, so that pruning can commit on a full disk. Skip it if space is low."""
        if shutil.disk_usage(self.folder).free > 2 * _SPARE_BYTES:
            self._grow_spare()

    def _grow_spare(self) -> None:
        """Extend the spare file to its full size, or as far as the disk allows."""
        with suppress(OSError), open(self.folder / "spare", "ab") as file:
            for offset in range(file.tell(), _SPARE_BYTES, _SPARE_STEP_BYTES):  # in steps, to get what there is
                os.posix_fallocate(file.fileno(), offset, _SPARE_STEP_BYTES)

    def with_spare(self, write: Callable[[], T]) -> T:
        """Run a write. If it fails, free the spare space, run it again, and reserve the space anew."""
        with suppress(*StoreFailure):
            return write()
        (self.folder / "spare").unlink(missing_ok=True)
        try:
            return write()
        finally:
            self._grow_spare()

    def shrink(self) -> bool:
        (free_pages,) = self._writer.execute("PRAGMA freelist_count").fetchone()
        try:
            self._writer.executescript("PRAGMA incremental_vacuum(1000); PRAGMA wal_checkpoint(PASSIVE);")
        finally:
            self._watch.allow_for_vacuum(self._writer)
        return bool(free_pages)

    def forget_deleted(self) -> None:
        """Empty the write-ahead log, which holds earlier versions of pages and so what was deleted from them."""
        self._writer.executescript("PRAGMA wal_checkpoint(TRUNCATE);")
        self._watch.allow_for_emptied_log()

    def backup(self, path: str) -> None:
        """Copy the database to a new file, with an id of its own.

        Only this process can, since it locks out all others.
        """
        create_for_backup(path)
        try:
            with self._borrow_copier() as source, closing(_connect(Path(path))) as copy:
                source.backup(copy)
                copy.executescript("PRAGMA journal_mode = DELETE; PRAGMA secure_delete = ON; BEGIN;")
                # Workers must not take a restored copy, which is behind them, for the store that they worked for.
                set_fact(copy, "copied from", fact(copy, "store_id", str))
                set_fact(copy, "store_id", uuid.uuid4().hex)
                copy.execute("DELETE FROM facts WHERE name = ?", (damage.COMMIT_FACT,))
                copy.execute("COMMIT")
        except sqlite3.Error as error:
            os.unlink(path)
            remedy = "Choose another place." if (found := diagnose(error)).remedy != RESTORE else found.remedy
            raise TaskyardError(f"cannot write {path}: {error}. {remedy}") from None

    def database_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, damage.log_path(self.path)) if path.exists())

    def close(self) -> None:
        if self._connections:
            with closing(self._watch):
                self._watch.look()
                self._disconnect()  # which moves the log into the database and deletes it, unless the disk is full


def _connect(path: Path) -> _Connection:
    """Open an existing SQLite file, with a lock that keeps other processes out."""
    # unix-excl keeps the write-ahead log's index in this process, so that the folder may be on NFS.
    address = f"{path.absolute().as_uri()}?vfs=unix-excl&mode=rw"
    return sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False, factory=_Connection)


def _create(path: Path) -> None:
    """Make a database with no tables, in such a way that no crash can leave an empty file under its name."""
    new = path.with_name(f"{path.name}.new")
    new.write_bytes(b"")
    with closing(_connect(new)) as db:
        # A commit writes a page of each table that it touches, so small pages make it quick.
        db.executescript(f"PRAGMA page_size = 2048; PRAGMA auto_vacuum = INCREMENTAL; {_BRAND}")
    new.replace(path)


def _configure(db: _Connection) -> None:
    """Set the writer's connection to use the write-ahead log, sync each commit, and overwrite deleted data."""
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
        f"PRAGMA journal_size_limit = {damage.LOG_LIMIT_BYTES};"
    )


def create_for_backup(path: str) -> None:
    """Create an empty file that only its owner can read. Raise BadInput if it exists or cannot be made."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}. Name a new file in a folder of yours.") from None
