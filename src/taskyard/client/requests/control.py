"""The requests that change jobs which have been submitted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from taskyard.client.code import origin
from taskyard.client.job_filter import unfinished
from taskyard.client.requests.base import BaseClient, job_path
from taskyard.client.submission.specs import Ids, UpdateOptions, changes_of, to_struct
from taskyard.model import api
from taskyard.model.command.spec import about
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.signals import signal_number
from taskyard.model.units import parse_duration

if TYPE_CHECKING:
    from datetime import timedelta


class ControlRequests(BaseClient):
    """The part of `Client` that cancels, holds, retries, updates and deletes jobs."""

    def cancel(self, ids: Ids, *, waiting: bool = False) -> api.ControlReply:
        """Cancel jobs or tasks. With `waiting`, cancel only those that have not started."""
        return self._call("POST", job_path(unfinished(ids), "/cancel"), api.ControlReply, api.Cancel(waiting=waiting))

    def hold(self, ids: Ids) -> api.ControlReply:
        """Keep waiting tasks from starting until they are released."""
        return self._call("POST", job_path(unfinished(ids), "/hold"), api.ControlReply)

    def pause(self, ids: Ids) -> api.ControlReply:
        """Freeze running tasks until they are released. They keep their resources, and their time limits run on."""
        return self._call("POST", job_path(unfinished(ids), "/pause"), api.ControlReply)

    def release(self, ids: Ids, *, only: api.Releasable | None = None) -> api.ControlReply:
        """Let held tasks start, and paused ones go on. `only="held"` or `only="paused"` does just one of those."""
        request = to_struct({"only": only}, api.Release)
        return self._call("POST", job_path(unfinished(ids), "/release"), api.ControlReply, request)

    def signal(self, ids: Ids, signal: int | str, *, to: str = "all") -> api.ControlReply:
        """Send a signal to running tasks. `to` chooses their processes: `"all"`, `"first"` or `"marked"`."""
        request = to_struct({"signal": str(signal_number(str(signal))), "to": to}, api.SendSignal)
        return self._call("POST", job_path(unfinished(ids), "/signal"), api.ControlReply, request, repeatable=False)

    def retry(
        self, ids: Ids, *, force: bool = False, same_code: bool = False, **changes: Unpack[UpdateOptions]
    ) -> api.ControlReply:
        """Run the tasks that did not succeed again, with any changes that `update` takes, as in `retry(12, mem="8G")`.

        With `force`, also retry tasks that an unreachable worker may still be running. A job that has stored code
        takes its project as it is now, or with `same_code` keeps what it has.
        """
        request = changes_of({**changes, "force": force}, api.Retry)
        notices = [] if same_code else origin.add_present_code(request, job_path(ids, "/code"), self._connection)
        reply = self._call("POST", job_path(ids, "/retry"), api.ControlReply, request, repeatable=False)
        reply.notices += notices
        return reply

    def requeue(self, ids: Ids, *, hold: bool = False) -> api.ControlReply:
        """Put running or finished tasks back in the queue.

        Running tasks are stopped first. With `hold`, the tasks wait until they are released.
        """
        return self._call("POST", job_path(ids, "/requeue"), api.ControlReply, api.Requeue(hold=hold), repeatable=False)

    def update(self, ids: Ids, **changes: Unpack[UpdateOptions]) -> api.ControlReply:
        """Change the resources, limits, priority or queue of tasks, as in `update(12, mem="8G")`.

        The keywords are the options of `taskyard update`. Raise `TaskyardError` if no task can take the change.
        """
        request = changes_of(changes, api.Update)
        result = self._call("POST", job_path(unfinished(ids), "/update"), api.ControlReply, request)
        if result.problems and not result.changed_jobs:
            raise TaskyardError("nothing was updated: " + "\n".join(result.problems))
        return result

    def prune_jobs(
        self, ids: Ids | None = None, *, older_than: str | timedelta | None = None, dry_run: bool = False
    ) -> api.Pruned:
        """Delete these jobs, if they have finished, and with `older_than` only if they did so longer ago than that.

        An admin may give `older_than` alone, for everyone's jobs. With `dry_run`, nothing is deleted. The result has
        the number of `jobs`, the `freed_bytes`, and `problems` that say why jobs that were named by id are kept.
        """
        request = to_struct({"older_than": older_than, "dry_run": dry_run}, api.PruneJobs)
        if request.older_than is not None:
            with about("--older-than"):
                parse_duration(request.older_than)
        elif ids is None:
            raise BadInput("nothing to prune was named. Give ids, a filter such as --name, or --older-than 30d.")
        path = "/prune" if ids is None else job_path(ids, "/prune")
        return self._call("POST", path, api.Pruned, request, repeatable=ids is None, timeout=None)

    def prune(self, older_than: str | timedelta) -> int:
        """Delete the jobs that finished longer ago than `older_than`, and return how many there were."""
        return self.prune_jobs(older_than=older_than).jobs
