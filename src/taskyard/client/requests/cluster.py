"""The requests about the cluster as a whole: its workers, usage, settings, tokens and backups."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING

from taskyard.client.requests.base import BaseClient, named_path
from taskyard.client.submission.specs import to_struct
from taskyard.client.submission.surroundings import directory
from taskyard.model import api
from taskyard.model.command.spec import about
from taskyard.model.reporting.use import RunningPage, RunningQuery
from taskyard.model.resources import check_name
from taskyard.model.units import parse_duration

if TYPE_CHECKING:
    from datetime import timedelta

    from taskyard.model.access import CreatedToken, TokenUse, TokenView
    from taskyard.model.configuration.settings import Value
    from taskyard.model.reporting.history import HistoryPage, Setup
    from taskyard.model.reporting.reports import Usage


class ClusterRequests(BaseClient):
    """The part of `Client` that reports on the cluster and administers it."""

    def workers(self) -> list[api.WorkerView]:
        """List the workers, their resources, and who holds each GPU."""
        return self._call("GET", "/workers", list[api.WorkerView])

    def pools(self) -> list[api.PoolView]:
        """List the pools, their sizes, and the last error of each."""
        return self._call("GET", "/pools", list[api.PoolView])

    def queues(self) -> list[api.QueueView]:
        """List the queues, and what each of their users holds."""
        return self._call("GET", "/queues", list[api.QueueView])

    def running(self, query: RunningQuery | None = None) -> RunningPage:
        """List the running tasks, each with what it uses beside what it was allocated."""
        return self._call("GET", "/running", RunningPage, query or RunningQuery())

    def usage(self, since: str | timedelta = "7d") -> Usage:
        """Return CPU and GPU hours by user and queue, over the last `since`."""
        from taskyard.model.reporting.reports import Usage, UsageQuery

        query = to_struct({"since": since}, UsageQuery)
        with about("--since"):
            parse_duration(query.since)
        return self._call("GET", "/usage", Usage, query)

    def history(self, since: str | timedelta | None = None) -> Iterator[HistoryPage]:
        """Yield pages of the tasks that have run, as `taskyard export` prints them.

        With `since`, such as `"30d"`, include only the jobs that were submitted within that time.
        """
        from taskyard.model.reporting.history import HistoryPage, HistoryQuery

        with about("--since"):
            age = inf if since is None else parse_duration(to_struct({"older_than": since}, api.Prune).older_than)
        query: HistoryQuery | None = HistoryQuery(since=max(time.time() - age, 0))
        while query:
            yield (page := self._call("GET", "/history", HistoryPage, query))
            query = page.next

    def setup(self) -> Setup:
        """Return the cluster's workers and, for an admin, its settings, in the form that a simulation reads."""
        from taskyard.model.reporting.history import Setup

        return self._call("GET", "/history/setup", Setup)

    def forget(self, name: str) -> None:
        """Declare an unreachable worker dead, so that its tasks can run again."""
        self._call("DELETE", named_path("worker", name), type(None), repeatable=False)

    def config(self, changes: Mapping[str, Value] | None = None, /, **more: Value) -> dict[str, Value]:
        """Apply all of these changes or none, and return every setting.

        None restores a default. A setting of a queue or pool that does not exist creates that queue or pool.
        """
        from taskyard.model.configuration.settings import Value, read_changes

        if values := {**(changes or {}), **more}:
            read_changes(values)
            return self._call("PATCH", "/settings", dict[str, Value], api.SettingsChange(values=values))
        return self._call("GET", "/settings", dict[str, Value])

    def create_token(self, name: str, *, role: str = "user", user: str | None = None) -> CreatedToken:
        """Create a token. The result has its join string in `join`; the server does not keep that string."""
        from taskyard.model.access import CreatedToken, NewToken

        request = to_struct({"name": check_name(name, "token"), "role": role, "user": user}, NewToken)
        return self._call("POST", "/tokens", CreatedToken, request, repeatable=False)

    def tokens(self) -> list[TokenView]:
        """List the tokens, without their secrets."""
        from taskyard.model.access import TokenView

        return self._call("GET", "/tokens", list[TokenView])

    def token_use(self, name: str) -> TokenUse:
        """Return the workers and unfinished jobs that depend on a token."""
        from taskyard.model.access import TokenUse

        return self._call("GET", named_path("token", name), TokenUse)

    def rotate_token(self, name: str, *, grace: str | timedelta | None = None) -> CreatedToken:
        """Give a token a new join string, without stopping its workers or tasks. The old one works for `grace`."""
        from taskyard.model.access import CreatedToken, RotateToken

        request = to_struct({"grace": grace}, RotateToken)
        return self._call("POST", named_path("token", name, "/rotate"), CreatedToken, request, repeatable=False)

    def revoke_token(self, name: str) -> None:
        """Revoke a token, and close the connections that use it."""
        self._call("DELETE", named_path("token", name), type(None), repeatable=False)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the database to a new file on the server's host."""
        request = api.Backup(path=directory(path))
        self._call("POST", "/server/backup", type(None), request, repeatable=False, timeout=None)

    def backup_everything(self, folder: str | os.PathLike[str]) -> api.BackupMade:
        """Copy all that the server keeps to a new folder on its host, for `taskyard server restore`."""
        request = api.Backup(path=directory(folder), everything=True)
        return self._call("POST", "/server/backup", api.BackupMade, request, repeatable=False, timeout=None)

    def disk_use(self) -> api.DiskUse:
        """Return the disk space that the server's store takes, and what is free."""
        return self._call("GET", "/server/disk", api.DiskUse)
