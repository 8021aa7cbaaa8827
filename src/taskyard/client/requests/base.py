"""What all the requests of `Client` share: the connection, and the paths of jobs and other named things."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from taskyard.client.connection import Connection
from taskyard.client.job_filter import selector
from taskyard.client.submission.specs import Id, Ids, JobId
from taskyard.model import api
from taskyard.model.addressing.selectors import parse_selection, split
from taskyard.model.addressing.spans import Spans
from taskyard.model.errors import TooLarge
from taskyard.model.limits import MAX_SELECTOR_BYTES
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.resources import check_name
from taskyard.transport.http_client import escaped

if TYPE_CHECKING:
    from taskyard.model.access import Identity

POLL_SECONDS = 30.0  # how long the server may hold a request that waits for news


class BaseClient:
    """The connection to a server, and the ids of its jobs. Each part of `Client` is built on this."""

    def __init__(
        self,
        server: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        start: bool = True,
        revive: bool = True,
    ) -> None:
        self._connection = Connection(server, home, start=start, revive=revive)
        self._call = self._connection.call

    @property
    def endpoint(self) -> Endpoint:
        """The address of the server that requests go to now."""
        return self._connection.endpoint

    @property
    def named_endpoint(self) -> Endpoint:
        """The address that this client was given. Unlike `endpoint`, it stays the same after a failover."""
        return self._connection.locator.given

    def reach(self) -> None:
        """Return once the server answers. Like a wait, this does not restart a server that was stopped."""
        self._call("GET", "/server", api.ServerStatus, waiting=True)

    def status(self) -> api.ServerStatus:
        """Return the server's process details and health."""
        return self._call("GET", "/server", api.ServerStatus)

    def identity(self) -> Identity:
        """Return the user and role that the server knows this client as."""
        from taskyard.model.access import Identity

        return self._call("GET", "/identity", Identity)

    def _look_up(self, id: Id) -> JobId:
        """Ask the server which job or task an id such as `"last"` names."""
        found = self._call("GET", job_path(id), api.JobView, api.ShowQuery(limit=0))
        return JobId(found.id, next((each.index for each in parse_selection(str(id))[0]), None))

    def _fixed_path(self, ids: Ids, action: str) -> str:
        """Return the path for an action that takes several requests, all of which must be about the same jobs."""
        return job_path(self._resolve_ids(ids), action)

    def _resolve_ids(self, ids: Ids) -> str:
        """Replace `last`, `all` and filters by the jobs that they name now, so that later requests mean the same."""
        parts, text = [], selector(ids)
        for part in [text] if "=" in text else split(text):
            selectors, filters = parse_selection(part)
            is_one = any(each.index is not None for each in selectors) if filters else part.startswith("last")
            if is_one:
                parts.append(str(self._look_up(part)))
            elif filters or part == "all":
                jobs = self._call("GET", job_path(part, "/progress"), api.Progress).jobs
                parts += [f"{start}-{stop - 1}" for start, stop in Spans((job, job + 1) for job in jobs)] or [part]
            else:
                parts.append(part)
        return ",".join(parts)


def job_path(ids: object, action: str = "") -> str:
    """Return the API path for an action on these ids, after checking them."""
    text = ",".join(split(selector(ids)))
    if len(text) > MAX_SELECTOR_BYTES:
        raise TooLarge(f"the ids are past the limit of {MAX_SELECTOR_BYTES:,} characters. Use ranges, such as 12-900.")
    _, filters = parse_selection(text)
    return f"/jobs/{escaped(text) if filters else text}{action}"


def named_path(kind: str, name: str, action: str = "") -> str:
    """Return the API path for an action on a worker, a host or a token, after checking its name."""
    return f"/{kind}s/{escaped(check_name(name, kind))}{action}"
