"""What a store is, whichever database holds it. Queries are in SQLite's spelling, and must suit PostgreSQL too."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from taskyard.model.errors import TaskyardError

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]
NO_DRIVER = "a store in PostgreSQL needs its driver. Run `pip install 'taskyard[postgres]'`."


class DatabaseError(Exception):
    """PostgreSQL refused a statement. Its driver is an extra, so no other module names the driver's errors."""

    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate  # PostgreSQL's code for the error, if it gave one


class DatabaseLost(DatabaseError):
    """The connection is gone, and with the writer's the right to lead."""


class StoreDamaged(Exception):
    """The database's files are not as the server left them."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


StoreFailure = (sqlite3.Error, DatabaseError, StoreDamaged, OSError)


class Scan(Protocol):
    def __iter__(self) -> Iterator[Any]: ...
    def close(self) -> None: ...


class Cursor(Scan, Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, query: str, values: Values = (), /) -> Cursor: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...
    def scan(self, query: str, values: Values = (), /) -> Scan:
        """For a result that may be too large to hold: rows are fetched as they are asked for."""

    # These two stand in for RETURNING, which SQLite has only from 3.35 on.
    def insert(self, statement: str, values: Values, /) -> int:
        """Insert one row, and return the `id` that the database gave it."""

    def delete(self, columns: str, rows: str, values: Values, /) -> list[Any]:
        """Delete `rows`, written as "TABLE WHERE CONDITION", and return these columns of them."""


class Overflow(NamedTuple):
    """A job whose output ran into a quota, or into the limit on the size of a file."""

    job: int
    cause: str
    at: float  # by the monotonic clock


class Store(ABC):
    """One thread at a time writes. Any thread may read, on a connection of its own."""

    id: str
    folder: Path  # of output, large values and piped input
    scratch: Path  # where a file is written before it is moved into `folder`
    is_shared = False  # by several servers, over a network
    epoch = 0  # higher for each leader of a shared one
    overflow: Overflow | None = None  # the latest

    def __init__(self) -> None:
        self.lost: Future[str] = Future()  # done, with the cause, once this server no longer leads

    def check_leading(self) -> None:
        if self.is_shared and self.lost.done():
            raise DatabaseLost(self.lost.result())

    @abstractmethod
    def writing(self, *, is_routine: bool = False) -> AbstractContextManager[Connection]:
        """One transaction, which is on disk when the block ends.

        Of routine ones that follow each other closely, only some check the database's files for damage.
        """

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """One consistent view of what has been committed."""

    @abstractmethod
    def backup(self, path: str) -> None:
        """Copy the database to a new SQLite file."""

    @abstractmethod
    def close(self) -> None: ...

    def delete_file(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def check_files(self) -> None:
        """Raise StoreDamaged if someone has deleted, replaced or cut the database's files. Only the writer may ask."""
        return

    def renew_spare(self) -> None:
        """Hold some disk back, where the database lies on this server's."""
        return

    def with_spare(self, write: Callable[[], T]) -> T:
        return write()

    def shrink(self) -> bool:
        """Give some deleted pages back to the disk. False if there were none."""
        return False

    def forget_deleted(self) -> None:
        """Leave no trace of deleted rows, as far as the database lets one."""
        return


def migrations() -> list[str]:
    """Running the first n of these gives format n."""
    scripts = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
    return [script.read_text() for script in scripts]


def check_format(place: str, version: int, scripts: Sequence[str]) -> None:
    if version > len(scripts):
        raise TaskyardError(
            f"the store {place} has format {version}, and this release reads up to format {len(scripts)}.\n"
            "Upgrade Taskyard. Nothing was changed."
        )


def to_json(record: object) -> str:
    return msgspec.json.encode(record).decode()


def fact(db: Connection, name: str, kind: type[T]) -> T | None:
    row = db.execute("SELECT record FROM facts WHERE name = ?", (name,)).fetchone()
    return msgspec.json.decode(row[0], type=kind) if row else None


def set_fact(db: Connection, name: str, record: object) -> None:
    db.execute(
        "INSERT INTO facts VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET record = excluded.record",
        (name, to_json(record)),
    )


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make it and its parents so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_path(path.parent)
