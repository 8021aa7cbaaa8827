"""The connections on which a leader reads from PostgreSQL, within whatever limit the database sets."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from taskyard.store.backends.driver import Database, PostgresConnection
from taskyard.store.database import DatabaseLost

log = logging.getLogger("taskyard")
_RETRY_SECONDS = 10.0  # after PostgreSQL has refused another connection
_NOT_FOR_READERS = 2  # the leader's lock, and a standby
_LIMIT = """
    SELECT min(most) FROM (
        SELECT rolconnlimit AS most FROM pg_roles WHERE rolname = session_user
        UNION ALL SELECT datconnlimit FROM pg_database WHERE datname = current_database()
        UNION ALL SELECT current_setting('max_connections')::int
    ) AS limits WHERE most >= 0
"""


class Readers:
    """A pool of connections for reading, which grows on demand.

    It always has one connection, so a reader that cannot get another waits for its turn and never fails for that.
    """

    def __init__(self, database: Database, writer: PostgresConnection) -> None:
        self._database = database
        self._most = writer.execute(_LIMIT).fetchone()[0] - _NOT_FOR_READERS  # the most connections to open
        self._idle = [database.connect()]
        self._count = 1  # idle, in use or being opened
        self._may_grow_at = 0.0  # by the monotonic clock
        self._is_closed = False
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self) -> Iterator[PostgresConnection]:
        """Lend a connection for the block, waiting for one if need be."""
        db = None
        while db is None:
            db = self._take_idle() or self._open()
        try:
            yield db
        finally:
            with self._changed:
                if self._is_closed:
                    db.close()
                else:
                    self._idle.append(db)
                    self._changed.notify()

    def _take_idle(self) -> PostgresConnection | None:
        """Wait for an idle connection. None means that the caller is to open another."""
        with self._changed:
            while not self._idle:
                if self._is_closed:
                    raise DatabaseLost("this server no longer leads")
                if self._count < self._most and time.monotonic() >= self._may_grow_at:
                    self._count += 1
                    return None
                self._changed.wait()
            return self._idle.pop()

    def _open(self) -> PostgresConnection | None:
        """Open another connection. If that fails, return None and stop growing for a while."""
        try:
            return self._database.connect()
        except DatabaseLost as error:  # if the database is gone, the other connections will show it
            log.warning("cannot open another connection to the database, so reads take turns: %s", error)
            with self._changed:
                self._count -= 1
                self._may_grow_at = time.monotonic() + _RETRY_SECONDS
            return None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            while self._idle:
                self._idle.pop().close()
            self._changed.notify_all()
