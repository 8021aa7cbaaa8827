"""Leader election among the servers that share a PostgreSQL database. The leader is whoever holds an advisory lock."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from taskyard.model.errors import TaskyardError
from taskyard.store.backends import copying, dialect, ownership
from taskyard.store.backends.driver import Database, PostgresConnection
from taskyard.store.backends.postgres import PostgresStore, end_earlier_terms, term_folder
from taskyard.store.backends.readers import Readers
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.database import check_format, fact, make_folder, migrations, set_fact

FROZEN_SECONDS = 5.0  # a leader that is silent for this long loses its connection, and so the lock
_LOCK = 0x54597264
_HOLDER = f"""
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = {_LOCK} AND datname = current_database()
"""


def has_store(db: PostgresConnection) -> bool:
    """Return whether a database holds a store."""
    return bool(db.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'taskyard'").fetchone())


def has_leader(db: PostgresConnection) -> bool:
    """Return whether some server holds the leader's lock of a database."""
    return bool(db.execute(f"SELECT 1 {_HOLDER}").fetchone())


class Candidate:
    """A server that does not lead yet. It stands by, and tries to take the leader's lock.

    `home` is its own store folder, and `files` is the folder for output and blobs.
    """

    def __init__(self, url: str, home: Path, files: Path, scripts: Sequence[str] | None = None) -> None:
        self.database = Database(url)
        self.handicap: str | None = None  # a warning about what would go wrong if it had to take over
        self._home, self._files = home, files
        self._scripts = migrations() if scripts is None else scripts
        self._db: PostgresConnection | None = None
        self.has_joined = False  # it has found the store, and checked its own folders against it

    @property
    def db(self) -> PostgresConnection:
        """The candidate's connection, which is opened on first use."""
        self._db = self._db or self.database.connect()
        return self._db

    def try_to_lead(self) -> PostgresStore | None:
        """Try once to take the lock. Return the store if that worked, or None while another server leads.

        After a DatabaseError or OSError it may be tried again.
        """
        try:
            if not self.db.execute(f"SELECT pg_try_advisory_lock({_LOCK})").fetchone()[0]:
                self._stand_by()
                return None
            store = self._begin_term()
        except BaseException:
            self.close()  # which frees the lock
            raise
        self._db = None
        return store

    def close(self) -> None:
        """Close the connection, which releases the lock if it holds that."""
        if self._db:
            self._db.close()
        self._db, self.has_joined = None, False

    def _format(self) -> int:
        """Return the database's format, or 0 if it is empty. Refuse one that is too new."""
        if not has_store(self.db):
            return 0
        (version,) = self.db.execute("SELECT version FROM format").fetchone()
        check_format(str(self.database), version, self._scripts)
        return int(version)

    def _check_folders(self) -> str:
        """Check that this server's folders belong to this store, and return the store's id."""
        store_id = fact(self.db, "store_id", str) or ""
        ids = store_id, fact(self.db, "copied from", str)
        ownership.check_folders(self._home, self._files, ids, str(self.database))
        return store_id

    def _stand_by(self) -> None:
        """Do a standby's checks: disconnect a frozen leader, and find out whether this server could take over."""
        # PostgreSQL never takes the lock from a frozen process, whose connection stays open. A leader that is busy
        # with a long statement is not waiting for its client.
        self.db.execute(
            f"SELECT pg_terminate_backend(pid) {_HOLDER} AND wait_event IN ('ClientRead', 'ClientWrite')"
            f" AND state_change < clock_timestamp() - interval '{FROZEN_SECONDS} seconds'"
        )
        stranger = self.db.execute(f"SELECT usename::text {_HOLDER} AND state IS NULL").fetchone()
        if stranger:
            raise TaskyardError(
                f"the leader of {self.database} connects as {stranger[0]}, so this server could not replace it"
                " if it froze.\nName the same role in --store."
            )
        if not self._format():
            return
        if not self.has_joined:
            ownership.check_no_jobs_in_sqlite(self._home, str(self.database))
            ownership.mark_folders(self._home, self._files, self._check_folders())
            self.has_joined = True
        self.handicap = None
        if not term_folder(self._files, fact(self.db, "epoch", int) or 0).exists():
            self.handicap = (
                f"the leader's output and large values are not in {self._files}, so this server could not serve them.\n"
                "Give all servers one shared folder with --files."
            )

    def _begin_term(self) -> PostgresStore:
        """With the lock held, create or migrate the schema, raise the epoch, and return the store."""
        db = self.db
        (encoding,) = db.execute("SHOW server_encoding").fetchone()
        if encoding != "UTF8":
            raise TaskyardError(f"{self.database} has the encoding {encoding}. Make one with `createdb -E UTF8`.")
        db.run_script("BEGIN")
        if version := self._format():
            ownership.check_no_jobs_in_sqlite(self._home, str(self.database))
        else:
            db.run_script("CREATE SCHEMA IF NOT EXISTS taskyard; CREATE TABLE format AS SELECT 0 AS version")
        for script in self._scripts[version:]:
            db.run_script(dialect.migration(script))
        db.execute("UPDATE format SET version = ?", (len(self._scripts),))
        if not version and ownership.has_sqlite(self._home):
            self._import_sqlite()
        elif not version:
            set_fact(db, "store_id", uuid.uuid4().hex)
        store_id, epoch = self._check_folders(), (fact(db, "epoch", int) or 0) + 1
        set_fact(db, "epoch", epoch)
        make_folder(term_folder(self._files, epoch))  # before the commit, so that any later leader finds it
        with ExitStack() as unless_it_works:
            readers = unless_it_works.enter_context(closing(Readers(self.database, db)))
            db.commit()
            ownership.mark_folders(self._home, self._files, store_id)
            end_earlier_terms(self._files, epoch)
            unless_it_works.pop_all()
        return PostgresStore(readers, db, store_id, epoch, self._files)

    def _import_sqlite(self) -> None:
        """Copy this home's SQLite store into the new database, and advance the id sequences past its rows."""
        with closing(SqliteStore(self._home, self._scripts)) as sqlite, sqlite.reading() as source:
            copying.copy_rows(copying.tables_of(source), source, self.db)
        for table, column in self.db.execute(
            "SELECT table_name::text, column_name::text FROM information_schema.columns"
            " WHERE table_schema = 'taskyard' AND is_identity = 'YES'"
        ).fetchall():
            self.db.execute(f"SELECT setval(pg_get_serial_sequence(?, ?), max({column})) FROM {table}", (table, column))
