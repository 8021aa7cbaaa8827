"""The store during one server's term as leader of a PostgreSQL database. `election` begins a term."""

import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from taskyard.model.errors import TaskyardError
from taskyard.store.backends import copying
from taskyard.store.backends.driver import PostgresConnection
from taskyard.store.backends.readers import Readers
from taskyard.store.backends.sqlite import SqliteStore, create_for_backup
from taskyard.store.database import Connection, DatabaseError, DatabaseLost, Store, StoreFailure, fact
from taskyard.store.failures import diagnose

log = logging.getLogger("taskyard")
PULSE_SECONDS = 1.0


class PostgresStore(Store):
    """The store in PostgreSQL, for as long as this server leads.

    It writes only on the connection that holds the leader's lock, so it cannot commit once it has lost that.
    """

    is_shared = True

    def __init__(self, readers: Readers, writer: PostgresConnection, id: str, epoch: int, folder: Path) -> None:
        super().__init__()
        self.id, self.epoch, self.folder, self.scratch = id, epoch, folder, term_folder(folder, epoch)
        self._readers, self._writer, self._writers_turn = readers, writer, threading.Lock()
        self._closed = threading.Event()
        writer.on_loss = self._end_term
        threading.Thread(target=self._send_heartbeats, name="pulse", daemon=True).start()

    def _end_term(self, error: DatabaseLost) -> None:
        """Record that this server no longer leads, and why. Only the first cause is kept."""
        with suppress(InvalidStateError):
            self.lost.set_result(str(error))

    def _send_heartbeats(self) -> None:
        """Use the lock's connection every second, until the term ends.

        That shows a standby that this process is not frozen, and shows this process that it still holds the lock.
        """
        while not self._closed.wait(PULSE_SECONDS) and not self.lost.done():
            try:
                with self._writers_turn:
                    self._writer.execute("SELECT 1")
            except DatabaseLost:  # which has ended the term
                return
            except DatabaseError as error:
                log.warning("the database refused the leader's pulse: %s", error)

    @contextmanager
    def writing(self, *, is_routine: bool = False) -> Iterator[Connection]:
        with self._writers_turn, self._transaction(self._writer, "BEGIN"):
            yield self._writer

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._readers.borrow() as db:
            db.on_loss = self._end_term
            with self._transaction(db, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"):
                if fact(db, "epoch", int) != self.epoch:  # a frozen leader wakes with its readers still connected
                    self._end_term(DatabaseLost("another server has taken over"))
                self.check_leading()
                yield db

    @contextmanager
    def _transaction(self, db: PostgresConnection, begin: str) -> Iterator[None]:
        """Run the block in a transaction that starts with `begin`. Commit it, or roll it back on an error."""
        self.check_leading()
        try:
            db.run_script(begin)
            yield
            db.commit()
        except BaseException:
            db.rollback()
            raise

    def _unlink(self, path: Path) -> None:
        """Delete a file, unless another server has taken over.

        The file is first moved into `scratch`, which the next leader removes. From then on, this one can delete
        nothing.
        """
        with suppress(FileNotFoundError):
            os.rename(path, self.scratch / "deleted")
            os.unlink(self.scratch / "deleted")

    def backup(self, path: str) -> None:
        """Copy every row into a temporary SQLite store, and write a backup of that to the path."""
        create_for_backup(path)  # to refuse a bad path before the long part
        os.unlink(path)
        try:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder, closing(SqliteStore(folder)) as copy:
                with self.reading() as source, copy.writing() as target:
                    copying.copy_rows(copying.tables_of(target), source, target)
                copy.backup(path)
        except StoreFailure as error:
            raise TaskyardError(f"cannot copy the database: {error}.\n{diagnose(error).remedy}") from None

    def database_bytes(self) -> int:
        with self.reading() as db:
            return int(db.execute("SELECT pg_database_size(current_database())").fetchone()[0])

    def close(self) -> None:
        self._closed.set()
        with self._writers_turn:
            self._writer.close()
        self._readers.close()


def term_folder(folder: Path, epoch: int) -> Path:
    """Return the scratch folder of the leader with this epoch."""
    return folder / "terms" / str(epoch)


def end_earlier_terms(folder: Path, epoch: int) -> None:
    """Remove the scratch folders of earlier leaders, so that they can no longer delete or replace files."""
    for term in (folder / "terms").glob("[0-9]*"):
        if int(term.name) < epoch:
            shutil.rmtree(term.rename(term_folder(folder, epoch) / f"term-{term.name}"), ignore_errors=True)
