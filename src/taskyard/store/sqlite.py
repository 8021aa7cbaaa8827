"""The default store: one SQLite file, which only its server opens."""

import os
import shutil
import sqlite3
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from taskyard.model.errors import BadInput, TaskyardError
from taskyard.store.database import (
    Connection,
    Store,
    StoreFailure,
    Values,
    check_format,
    fact,
    migrations,
    set_fact,
    sync_path,
)

T = TypeVar("T")

DATABASE_NAME = "taskyard.db"
_APPLICATION_ID = 0x54597264
_SPARE_BYTES = 8 * 1024 * 1024
_SPARE_STEP_BYTES = 128 * 1024


class _Connection(sqlite3.Connection):
    scan = sqlite3.Connection.execute  # its cursors are lazy as they are

    def insert(self, statement: str, values: Values, /) -> int:
        return cast(int, self.execute(statement, values).lastrowid)

    def delete(self, columns: str, rows: str, values: Values, /) -> list[Any]:
        if found := self.execute(f"SELECT {columns} FROM {rows}", values).fetchall():
            self.execute(f"DELETE FROM {rows}", values)
        return found


class SqliteStore(Store):
    def __init__(self, folder: str | Path, scripts: Sequence[str] | None = None) -> None:
        super().__init__()
        self.folder = self.scratch = Path(folder)
        self.path = self.folder / DATABASE_NAME
        self._threads = threading.local()
        self._connections: list[_Connection] = []
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._writer = self._connect()
            self._migrate(migrations() if scripts is None else scripts)
            self.id = fact(self._writer, "store_id", str) or self._name_store()
        except BaseException as error:
            self.close()
            if isinstance(error, StoreFailure):
                raise TaskyardError(f"cannot open the store {self.path}: {error}. {_remedy(error)}") from None
            raise
        self.renew_spare()

    def _connect(self) -> _Connection:
        # unix-excl keeps the write-ahead log's index in this process, so that the folder may be on NFS.
        address = f"{self.path.absolute().as_uri()}?vfs=unix-excl"
        connection = sqlite3.connect(
            address, uri=True, isolation_level=None, check_same_thread=False, factory=_Connection
        )
        self._connections.append(connection)
        return connection

    def _migrate(self, scripts: Sequence[str]) -> None:
        db = self._writer
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise TaskyardError(f"{self.path} is another program's database. Set TASKYARD_HOME to another folder.")
        check_format(str(self.path), version, scripts)
        if version == 0:  # a commit writes a page of each table that it touches, so small pages make it quick
            db.executescript("PRAGMA page_size = 2048; PRAGMA auto_vacuum = INCREMENTAL;")
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
            "PRAGMA journal_size_limit = 16777216;"
        )
        for number, script in enumerate(scripts[version:], version + 1):
            marks = f"PRAGMA user_version = {number}; PRAGMA application_id = {_APPLICATION_ID};"
            db.executescript(f"BEGIN;\n{script}\n{marks} COMMIT;")

    def _name_store(self) -> str:
        name = uuid.uuid4().hex
        set_fact(self._writer, "store_id", name)
        for folder in (self.folder, self.folder.parent, self.folder.parent.parent):
            with suppress(PermissionError):
                sync_path(folder)
        return name

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        db = self._writer
        try:
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")
        finally:
            db.rollback()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        db = self._reader()
        db.execute("BEGIN")
        try:
            yield db
        finally:
            db.rollback()

    def _reader(self) -> _Connection:
        if not hasattr(self._threads, "connection"):
            self._threads.connection = self._connect()
            self._threads.connection.execute("PRAGMA cache_size = -512")
        connection: _Connection = self._threads.connection
        return connection

    def renew_spare(self) -> None:
        """Hold some disk back, so that pruning can commit when the disk is full. Never be the one to fill it."""
        if shutil.disk_usage(self.folder).free > 2 * _SPARE_BYTES:
            self._grow_spare()

    def _grow_spare(self) -> None:
        with suppress(OSError), open(self.folder / "spare", "ab") as file:
            for offset in range(file.tell(), _SPARE_BYTES, _SPARE_STEP_BYTES):  # in steps, to get what there is
                os.posix_fallocate(file.fileno(), offset, _SPARE_STEP_BYTES)

    def with_spare(self, write: Callable[[], T]) -> T:
        """Lend the spare room to a write that fails without it, and take it back before other writes can use it."""
        with suppress(*StoreFailure):
            return write()
        (self.folder / "spare").unlink(missing_ok=True)
        try:
            return write()
        finally:
            self._grow_spare()

    def shrink(self) -> bool:
        (free_pages,) = self._writer.execute("PRAGMA freelist_count").fetchone()
        self._writer.executescript("PRAGMA incremental_vacuum(1000); PRAGMA wal_checkpoint(PASSIVE);")
        return bool(free_pages)

    def forget_deleted(self) -> None:
        """The write-ahead log holds earlier versions of pages, and so what was deleted from them."""
        self._writer.executescript("PRAGMA wal_checkpoint(TRUNCATE);")

    def backup(self, path: str) -> None:
        """Only this process can: any other is locked out of the database."""
        create_for_backup(path)
        try:
            self._reader().execute("VACUUM INTO ?", (path,))
            with closing(sqlite3.connect(path, isolation_level=None, factory=_Connection)) as copy:
                # Workers must not take a restored copy, which is behind them, for the store that they worked for.
                set_fact(copy, "copied from", fact(copy, "store_id", str))
                set_fact(copy, "store_id", uuid.uuid4().hex)
        except sqlite3.Error as error:
            os.unlink(path)
            raise TaskyardError(f"cannot write {path}: {error}. Choose another place.") from None

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()


def create_for_backup(path: str) -> None:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}. Name a new file in a folder of yours.") from None


def _remedy(error: BaseException) -> str:
    if "locked" in str(error):
        return "Stop the other program that has it open."
    if type(error) is sqlite3.DatabaseError:
        return "Restore a backup, or move the folder away to start afresh."
    return "Check that its disk has room and that you may write there."
