"""What one of a database's servers knows of the others, and how its own clients and worker reach them."""

import hashlib
import logging
import math
import os
import secrets
import time
from functools import partial
from pathlib import Path

import uvicorn

from taskyard.model.messages.endpoint import Endpoint, join_address, split_address
from taskyard.server.auth import certificate
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http import http_server
from taskyard.server.http.tls_listener import Listener
from taskyard.store.backends import servers
from taskyard.store.database import Connection, Store
from taskyard.system.home import SERVERS_FILE, Home, replace_file

log = logging.getLogger("taskyard")
_ENROL_SECONDS = 3600.0
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Roster:
    """Lists this server in the database, and keeps the addresses of the others.

    Each server has a token, which lets its home's owner in at the others as the socket does at this one.
    """

    def __init__(self, home: Home, listener: Listener | None) -> None:
        self.others: list[str] = []  # their addresses
        self._file = Path(home.file(SERVERS_FILE))
        path = home.file("server.token")
        if not os.path.exists(path):
            replace_file(path, secrets.token_hex(24).encode())
        self._token = Path(path).read_text()
        self._digest = hashlib.sha256(self._token.encode()).hexdigest()
        self._own = listener.addresses if listener else []  # this server's addresses
        self._nearest = _from_this_host(listener) if listener else None  # the one for local clients
        self._enrolled_at = -math.inf

    @property
    def is_due(self) -> bool:
        """Whether it is time to renew this server's entry in the database."""
        return time.monotonic() > self._enrolled_at + _ENROL_SECONDS

    def enrol(self, db: Connection) -> None:
        """Write this server's addresses and its token's digest into the database."""
        servers.enrol(db, self._digest, self._own)
        self._enrolled_at = time.monotonic()

    def begin_term(self, store: Store) -> None:
        """Renew this server's entry and read the others', on becoming the leader."""
        self._enrol_as_leader(store)
        with store.reading() as db:
            self.refresh(db)

    def _enrol_as_leader(self, store: Store) -> None:
        with store.writing() as db:
            self.enrol(db)

    async def tend(self, loop: CommitLoop, http: uvicorn.Server) -> None:
        """Keep the roster up to date while leading.

        Clients and workers learn the servers' addresses from the leader's answers. So when there is a new address,
        they are made to connect or ask again.
        """
        if self.is_due:
            await loop.between_turns(partial(self._enrol_as_leader, loop.store))
        if await loop.query(self.refresh):
            log.info("the other servers are at %s", ", ".join(self.others))
            loop.notifier.interrupt()
            http_server.hang_up(http, on_requests=False)

    def refresh(self, db: Connection) -> bool:
        """Read the other servers' addresses, and write them to the file that local clients and the worker use.

        Return whether there is an address that clients and workers have yet to hear of.
        """
        listed = [each for digest, found in servers.addresses(db).items() if digest != self._digest for each in found]
        before = self.others
        self.others = [each for each in listed if each not in self._own]
        if self.others and self._nearest and (shown := certificate.stored(db)):
            addresses = self._nearest, *self.others
            join = Endpoint(
                addresses=addresses, fingerprint=shown.fingerprint, authorities=not shown.self_made, token=self._token
            ).text()
            if not self._file.exists() or self._file.read_text() != join:
                replace_file(str(self._file), join.encode())
        else:
            self._file.unlink(missing_ok=True)
        return not set(self.others) <= set(before)


def _from_this_host(listener: Listener) -> str:
    """Return the address at which a process on this host reaches the listener."""
    host, port = split_address(listener.bound)
    return join_address(_LOOPBACK.get(host, host), port)
