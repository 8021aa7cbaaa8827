"""The interface of a store, whichever database holds it, and the helpers that both databases share.

Queries are written in SQLite's spelling, and must suit PostgreSQL too.
"""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.store.recycler import Recycler

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]
NO_DRIVER = "a store in PostgreSQL needs its driver. Run `pip install 'taskyard[postgres]'`."


class DatabaseError(Exception):
    """PostgreSQL refused a statement. Its driver is an extra, so no other module names the driver's errors."""

    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate  # PostgreSQL's code for the error, if it gave one


class DatabaseLost(DatabaseError):
    """The connection to PostgreSQL is gone. If it was the writer's, this server no longer leads."""


class StoreDamaged(Exception):
    """The database's files are not as the server left them."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


# Everything that the disk or the database can raise.
StoreFailure = (sqlite3.Error, DatabaseError, StoreDamaged, OSError)


class Scan(Protocol):
    """The rows of a query, to be iterated over once."""

    def __iter__(self) -> Iterator[Any]: ...
    def close(self) -> None: ...


class Cursor(Scan, Protocol):
    """The result of a statement."""

    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """The part of `sqlite3.Connection` that Taskyard uses, with a few additions that both databases provide."""

    def execute(self, query: str, values: Values = (), /) -> Cursor: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...
    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], on_conflict: str = "", /) -> None:
        """Insert rows in their order, as quickly as the database can. `into` is a table, with or without columns."""

    def scan(self, query: str, values: Values = (), /) -> Scan:
        """Run a query whose result may be too large to hold. Rows are fetched as they are asked for."""

    # These two stand in for RETURNING, which SQLite has only from 3.35 on.
    def insert(self, statement: str, values: Values, /) -> int:
        """Insert one row, and return the `id` that the database gave it."""

    def delete(self, columns: str, rows: str, values: Values, /) -> list[Any]:
        """Delete `rows`, written as "TABLE WHERE CONDITION", and return these columns of them."""


@cache
def insert_statement(into: str, columns: int, rows: int, on_conflict: str) -> str:
    """Return the statement with which `Connection.insert_rows` inserts this many rows."""
    values = ", ".join([f"({', '.join('?' * columns)})"] * rows)
    return f"INSERT INTO {into} VALUES {values}" + (f" ON CONFLICT {on_conflict}" if on_conflict else "")


class Overflow(NamedTuple):
    """A job whose output ran into a quota, or into the limit on the size of a file."""

    job: int
    cause: str  # the operating system's message
    at: float  # by the monotonic clock


class Store(ABC):
    """A database, and a folder of files beside it.

    One thread at a time writes. Any thread may read, on a connection of its own.
    """

    id: str  # random; workers use it to tell this store from any other
    folder: Path  # holds output, blobs and piped input
    scratch: Path  # where a file is written before it is moved into `folder`
    is_shared = False  # true if several servers share it, over a network
    epoch = 0  # higher for each new leader of a shared store
    overflow: Overflow | None = None  # the latest job whose output could not be written
    before_deleting: Callable[[Path], None] | None = None  # while a backup is made, it may move the file away first
    recycler: Recycler | None = None  # takes some of the blobs that a commit frees, while a server runs

    def __init__(self) -> None:
        self.lost: Future[str] = Future()  # done, with the cause, once this server no longer leads

    def check_leading(self) -> None:
        """Raise DatabaseLost if this server is known to have lost the lead."""
        if self.is_shared and self.lost.done():
            raise DatabaseLost(self.lost.result())

    @abstractmethod
    def writing(self, *, is_routine: bool = False) -> AbstractContextManager[Connection]:
        """Open a transaction, which is on disk when the block ends.

        Of routine transactions that follow each other closely, only some check the database's files for damage.
        """

    def writing_unsynced(self) -> AbstractContextManager[Connection]:
        """Open a routine transaction that survives the end of this process, but perhaps not a power cut."""
        return self.writing(is_routine=True)

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """Open a read-only transaction, which sees one consistent state of what has been committed."""

    @abstractmethod
    def backup(self, path: str) -> None:
        """Copy the database to a new SQLite file."""

    @abstractmethod
    def database_bytes(self) -> int:
        """Return the disk space that the database takes."""

    @abstractmethod
    def close(self) -> None: ...

    def delete_file(self, path: Path) -> None:
        """Delete one of the store's files, if it exists."""
        if keep := self.before_deleting:
            keep(path)
        self._unlink(path)

    def _unlink(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def check_files(self) -> None:
        """Raise StoreDamaged if someone has deleted, replaced or cut the database's files. Only the writer may ask."""
        return

    def renew_spare(self) -> None:
        """Reserve some disk space for pruning, if the database is on this server's disk."""
        return

    def with_spare(self, write: Callable[[], T]) -> T:
        """Run a write that may use the reserved disk space, and return its result."""
        return write()

    def shrink(self) -> bool:
        """Give some of the database's free pages back to the file system. Return whether there were any."""
        return False

    def forget_deleted(self) -> None:
        """Erase the remains of deleted rows, as far as the database allows."""
        return


def migrations() -> list[str]:
    """Return the migration scripts in order. Running the first n of them gives format n."""
    scripts = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
    return [script.read_text() for script in scripts]


def check_format(place: str, version: int, scripts: Sequence[str]) -> None:
    """Refuse a store that a newer release has written. `place` names it in the message."""
    if version > len(scripts):
        raise TaskyardError(
            f"the store {place} has format {version}, and this release reads up to format {len(scripts)}.\n"
            "Upgrade Taskyard. Nothing was changed."
        )


def to_json(record: object) -> str:
    return msgspec.json.encode(record).decode()


def fact(db: Connection, name: str, kind: type[T]) -> T | None:
    """Read a value from `facts`, the table of named JSON values. Return None if it is not set."""
    row = db.execute("SELECT record FROM facts WHERE name = ?", (name,)).fetchone()
    return msgspec.json.decode(row[0], type=kind) if row else None


def set_fact(db: Connection, name: str, record: object) -> None:
    """Write a value to `facts`, the table of named JSON values."""
    upsert = "INSERT INTO facts VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET record = excluded.record"
    db.execute(upsert, (name, to_json(record)))


def sync_path(path: Path) -> None:
    """Flush a file or a folder to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Create a folder and its parents in such a way that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_path(path.parent)
