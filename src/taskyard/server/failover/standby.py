"""A server whose store is in PostgreSQL, while it does not lead.

It accepts no TCP connection, so that clients and workers go on to the next address. Its socket tells its status.
"""

import asyncio
import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.types import Receive, Scope, Send

from taskyard.model.api import Problem
from taskyard.model.errors import StandingBy, TaskyardError
from taskyard.model.protocol import API
from taskyard.server.api.routes.cluster_routes import own_status
from taskyard.server.api.routing import json_response
from taskyard.server.failover.roster import Roster
from taskyard.server.http.tls_listener import Listener
from taskyard.server.process import Process
from taskyard.store.backends.election import Candidate
from taskyard.store.database import DatabaseError, Store, StoreFailure
from taskyard.store.failures import diagnose
from taskyard.system.home import Home, ServerOptions

log = logging.getLogger("taskyard")
_POLL_SECONDS = 0.5
_UNREACHABLE = "clients and workers could not reach this server if it took over. Give every server --listen."


class Standby:
    """Tries to become the leader, and meanwhile answers requests on the socket as an ASGI application."""

    def __init__(self, home: Home, options: ServerOptions, listener: Listener | None) -> None:
        self.roster = Roster(home, listener)
        self._home, self._listens = home, listener is not None
        self._candidate = Candidate(options.store or "", Path(home.store), Path(options.files or home.store))
        self._failure: str | None = None  # why it cannot even stand by

    def first_try(self, *, patient: bool) -> Store | None:
        """Try to lead at start-up, and return the store if that works.

        A failure now is most likely a mistake in the options, so it ends the server unless it is `patient`.
        """
        store = self._try_to_lead()
        if self._failure and not patient:
            raise TaskyardError(self._failure)
        return store

    def _try_to_lead(self) -> Store | None:
        """Return the store if this server can take the lead. Otherwise keep its roster up to date, and return None."""
        candidate = self._candidate
        try:
            store = candidate.try_to_lead()
            if store is None and candidate.has_joined:
                if self.roster.is_due:
                    self.roster.enrol(candidate.db)
                self.roster.refresh(candidate.db)
        except StoreFailure as error:
            candidate.close()
            self._failure = self._explained(error)
            return None
        self._failure = None
        return store

    @contextmanager
    def stepping_down(self) -> Iterator[None]:
        """Wrap a term as leader, so that a failure of the database ends only the term and not the server."""
        try:
            yield
        except DatabaseError as error:
            log.error("no longer leading: %s", error)
            self._failure = self._explained(error)

    def _explained(self, error: BaseException) -> str:
        """Word a failure of the database or of the files' folder, with its remedy."""
        if isinstance(error, DatabaseError):
            return self._candidate.database.explain(error)
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Check that the folder of --files is mounted, and that you may write there."
        else:
            remedy = diagnose(error).remedy
        return f"cannot keep files: {error}.\n{remedy}"

    @property
    def problem(self) -> str | None:
        """Why this server could not take over, if there is a reason."""
        return self._failure or (self._candidate.handicap if self._listens else _UNREACHABLE)

    async def take_over(self, process: Process) -> Store | None:
        """Wait until this server leads, and return the store. Return None if it is told to end first."""
        said = ""
        while not (await asyncio.wait([process.ending], timeout=_POLL_SECONDS))[0]:
            process.tend()
            if store := await asyncio.to_thread(self._try_to_lead):
                return store
            line = f"standing by; {self.problem}" if self.problem else "standing by"
            if line != said:
                log.log(logging.WARNING if self.problem else logging.INFO, "%s", line)
                said = line
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request for the server's status, and refuse any other."""
        if scope["path"] == f"{API}/server":
            status = own_status(self._home.socket, self.problem, leader=False, ready=True)
            await json_response(status)(scope, receive, send)
            return
        refusal = self._failure or "this server stands by while another leads. Use that one, or give both --listen."
        await json_response(Problem(refusal), StandingBy.http_status)(scope, receive, send)

    def close(self) -> None:
        self._candidate.close()
