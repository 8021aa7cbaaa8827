"""Connections to PostgreSQL that behave like SQLite's. Only this module knows psycopg."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, count
from typing import Any, TypeVar

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import Int8BinaryDumper

from taskyard.model.errors import BadInput
from taskyard.model.text import printable
from taskyard.store.backends import dialect
from taskyard.store.database import Cursor, DatabaseError, DatabaseLost, Scan, Values, insert_statement
from taskyard.store.failures import diagnose

T = TypeVar("T")

# A database that has gone silent must be noticed about as soon as one that hangs up. The URL may say otherwise.
_DEFAULTS = {
    "application_name": "taskyard",
    "connect_timeout": "5",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "tcp_user_timeout": "5000",
    "target_session_attrs": "read-write",
}
# Every query is written for an index, and its plan may be made while the table is still empty.
_SESSION = """
SET search_path = taskyard; SET jit = off;
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
SET enable_material = off;
SET statement_timeout = 0; SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0;
SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('idle_session_timeout', 'transaction_timeout');
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
"""
_FIRST_FETCH_ROWS, _MOST_FETCH_ROWS = 4, 256


class _TextDumper(Dumper):
    """Sends text with its NULs escaped."""

    oid = psycopg.adapters.types["text"].oid

    def dump(self, obj: str) -> bytes:
        return dialect.escape_nuls(obj).encode()


class _TextLoader(Loader):
    """Reads text, and restores its NULs."""

    def load(self, data: Buffer) -> str:
        return dialect.restore_nuls(str(data, "utf-8"))


class _SumLoader(Loader):
    """Reads a NUMERIC, such as the result of sum(), as an int or a float, which is what SQLite gives."""

    def load(self, data: Buffer) -> int | float:
        return float(data) if b"." in bytes(data) else int(data)


_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(str, _TextDumper)
_ADAPTERS.register_dumper(int, Int8BinaryDumper)
_ADAPTERS.register_dumper(bool, Int8BinaryDumper)
_ADAPTERS.register_loader("text", _TextLoader)
_ADAPTERS.register_loader("numeric", _SumLoader)


class Database:
    """The address of a PostgreSQL database, parsed from its URL. It prints without its password."""

    def __init__(self, url: str) -> None:
        try:
            given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, UnicodeError):  # whose words would repeat the URL
            given = None
        # An @ or a / in a password that was not escaped leaves the rest of it in these.
        if given is None or any("@" in given.get(part, "") for part in ("host", "port", "dbname")):
            raise BadInput(
                "--store is not a valid URL. Write it like postgresql://USER@HOST:PORT/DATABASE.\n"
                "Put the password in ~/.pgpass, or write its special characters as in %40 for @."
            )
        self._parameters: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        place = ":".join(given[part] for part in ("host", "port") if part in given)
        self._shown = printable(f"{given.get('dbname', 'PostgreSQL')}{f' at {place}' if place else ''}")

    def __str__(self) -> str:
        return self._shown

    def explain(self, error: DatabaseError) -> str:
        """Return a message for users that names this database, the error and the remedy."""
        verb = "reach" if isinstance(error, DatabaseLost) else "use"
        return f"cannot {verb} the database {self}: {error}.\n{diagnose(error).remedy}"

    def connect(self) -> "PostgresConnection":
        """Open and configure a connection. Refuse one that goes through a connection pooler."""
        try:
            raw = psycopg.connect(
                autocommit=True, context=_ADAPTERS, cursor_factory=psycopg.RawCursor, **self._parameters
            )
        except psycopg.Error as error:
            raise DatabaseLost(_cause(error)) from None
        with ExitStack() as unless_it_works:
            connection = unless_it_works.enter_context(closing(PostgresConnection(raw)))
            # A pooler makes up the process id of the handshake. Ask before setting anything on a shared session.
            if connection.execute("SELECT pg_backend_pid()").fetchone()[0] != raw.info.backend_pid:
                raise BadInput(
                    f"{self} is behind a connection pooler such as PgBouncer, which would break the leader's lock.\n"
                    "Give --store the address of PostgreSQL itself."
                )
            connection.run_script(_SESSION)
            unless_it_works.pop_all()
        return connection


class PostgresConnection:
    """A `Connection` to PostgreSQL. It translates each query, and raises only Taskyard's own errors."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self._raw = raw
        self.on_loss: Callable[[DatabaseLost], None] = lambda error: None  # called when the connection breaks
        self._scans = count()  # numbers the cursors

    def execute(self, query: str, values: Values = (), /) -> Cursor:
        return self._attempt(self._raw.execute, *_bound(query, values))

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        rest = iter(rows)
        if (first := next(rest, None)) is None:
            return
        if (second := next(rest, None)) is None:  # a pipeline costs a round trip of its own
            self.execute(query, first)
        else:
            self._attempt(self._raw.cursor().executemany, dialect.statement(query)[0], chain([first, second], rest))

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], on_conflict: str = "", /) -> None:
        if rows:  # each has a statement of its own, since PostgreSQL lets none change a row twice
            self.executemany(insert_statement(into, len(rows[0]), 1, on_conflict), rows)

    def scan(self, query: str, values: Values = (), /) -> Scan:
        """Run a query through a server-side cursor, which fetches rows as needed and ends with the transaction."""
        text, values = _bound(query, values)
        name = f"scan_{next(self._scans)}"
        self._attempt(self._raw.execute, f"DECLARE {name} NO SCROLL CURSOR FOR {text}", values, prepare=False)

        def rows() -> Generator[Any, None, None]:
            wanted = _FIRST_FETCH_ROWS
            while True:
                fetched = self._attempt(self._raw.execute, f"FETCH {wanted} FROM {name}", prepare=False).fetchall()
                yield from fetched
                if len(fetched) < wanted:
                    return
                wanted = min(2 * wanted, _MOST_FETCH_ROWS)

        return rows()

    def insert(self, statement: str, values: Values, /) -> int:
        return int(self.execute(f"{statement} RETURNING id", values).fetchone()[0])

    def delete(self, columns: str, rows: str, values: Values, /) -> list[Any]:
        return self.execute(f"DELETE FROM {rows} RETURNING {columns}", values).fetchall()

    def run_script(self, script: str) -> None:
        """Run statements that are written for PostgreSQL, without translating them."""
        self._attempt(self._raw.execute, script, prepare=False)

    def commit(self) -> None:
        if self._raw.info.transaction_status == psycopg.pq.TransactionStatus.INERROR:  # COMMIT would say nothing
            raise DatabaseError("a statement of the transaction failed")
        self._attempt(self._raw.commit)

    def rollback(self) -> None:
        if not self._raw.closed:
            self._attempt(self._raw.rollback)

    def close(self) -> None:
        self._raw.close()

    def _attempt(self, action: Callable[..., T], *arguments: object, **options: object) -> T:
        """Call the driver, and turn its errors into DatabaseError, or DatabaseLost if the connection has closed."""
        try:
            return action(*arguments, **options)
        except psycopg.Error as error:
            if not self._raw.closed:
                raise DatabaseError(_cause(error), error.sqlstate or "") from None
            self.on_loss(lost := DatabaseLost(_cause(error)))
            raise lost from None


def _bound(query: str, values: Values) -> tuple[str, Sequence[Any]]:
    """Translate a query, and return it with its values in the order of its numbered parameters."""
    text, names = dialect.statement(query)
    return text, [values[name] for name in names] if isinstance(values, Mapping) else values


def _cause(error: psycopg.Error) -> str:
    """Return the gist of a driver's error, on one line."""
    return printable(" ".join(str(error).partition("\n")[0].rpartition(" failed: ")[2].split()).rstrip("."))
