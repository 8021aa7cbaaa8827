"""The requests of the HTTP API, as methods that take and return plain values."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from math import inf
from typing import TYPE_CHECKING, TypeVar, Unpack

from taskyard.client.code import origin
from taskyard.client.connection import Connection
from taskyard.client.job_filter import JobFilter, Values, selector, unfinished
from taskyard.client.submission.specs import Id, Ids, JobId, UpdateOptions, changes_of, to_struct
from taskyard.client.submission.surroundings import directory
from taskyard.model import api
from taskyard.model.access import CreatedToken, Identity, NewToken, RotateToken, TokenUse, TokenView
from taskyard.model.addressing.selectors import parse_selection, split
from taskyard.model.addressing.spans import Spans
from taskyard.model.call_graph import ResumeKeys, ResumeName, ResumeQuery
from taskyard.model.command.spec import JobSpec, about, listed_items
from taskyard.model.command.spec_checks import check
from taskyard.model.configuration.settings import Value, read_changes
from taskyard.model.errors import BadInput, TaskyardError, TooLarge
from taskyard.model.limits import MAX_SELECTOR_BYTES
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.reporting.use import RunningPage, RunningQuery, UseHistory
from taskyard.model.resources import check_name
from taskyard.model.signals import signal_number
from taskyard.model.units import parse_duration
from taskyard.transport.http_client import escaped

if TYPE_CHECKING:
    from datetime import timedelta

    from taskyard.client.code.capturing import Capture
    from taskyard.client.code.fetching import Fetched
    from taskyard.model.reporting.history import HistoryPage, Setup
    from taskyard.model.reporting.listing import JobTasks
    from taskyard.model.reporting.reports import Usage

T = TypeVar("T")
_POLL_SECONDS = 30.0
_PAGE = 5000


class BaseClient:
    """Sends the requests of the HTTP API. `Client` adds `Job` objects and contexts, which are built on these."""

    def __init__(
        self,
        server: str | None = None,
        *,
        home: "str | os.PathLike[str] | None" = None,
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

    def capture_code(self, spec: JobSpec) -> "Capture | None":
        """Record a job's code as it is now, for a later `create_job`."""
        return origin.capture(spec, self._connection.home)

    def resend_code(self, code: "Capture") -> None:
        """Send the server what it lacks of the code of a job that has been created."""
        code.resend(self._connection)

    def create_job(self, spec: JobSpec, code: "Capture | None" = None) -> api.Submitted:
        """Send a `JobSpec` with its code, and return the server's answer. A resent request creates no second job."""
        check(spec)
        once = f"Idempotency-Key: {time.time_ns():x}{os.urandom(12).hex()}\r\n"
        send = partial(self._send_spec, "/jobs", api.Submitted, headers=once)
        return origin.submit(spec, code or self.capture_code(spec), self._connection, send)

    def estimate_spec(self, spec: JobSpec) -> api.Estimate:
        """Return when the job that a `JobSpec` describes would start if it were submitted now. Nothing is submitted."""
        check(spec)
        return self._send_spec("/estimate", api.Estimate, spec)

    def _send_spec(self, path: str, kind: type[T], spec: JobSpec, headers: str = "") -> T:
        """Post a `JobSpec`, and return the answer."""
        body: JobSpec | bytes = spec
        if listed_items(spec):
            from taskyard.client.requests import many_items

            path, body = many_items.request_for(path, spec)
        return self._call("POST", path, kind, body, headers=headers)

    def _look_up(self, id: Id) -> JobId:
        """Ask the server which job or task an id such as `"last"` names."""
        found = self._call("GET", _path(id), api.JobView, api.ShowQuery(limit=0))
        return JobId(found.id, next((each.index for each in parse_selection(str(id))[0]), None))

    def jobs(
        self,
        ids: "Ids | None" = None,
        *,
        all: bool = False,
        name: Values = None,
        state: Values = None,
        user: Values = None,
        queue: Values = None,
        forecast: bool = False,
    ) -> list[api.ListedJob]:
        """List everyone's jobs. By default these are the unfinished jobs and the 20 that finished last.

        With `all`, list every job that has not been pruned. The filters are those of `JobFilter`. With `ids`, `name` or
        `state`, every job that matches is listed. `forecast` adds the forecasts, if they are ready within a moment.
        """
        if (name, state, user, queue) != (None,) * 4:
            ids = JobFilter(ids, name=name, state=state, user=user, queue=queue)
        query = to_struct({"all": all, "forecast": forecast, "limit": _PAGE}, api.ListQuery)
        if ids is not None:
            parse_selection(text := selector(ids))
            query.select = text
        found: list[api.ListedJob] = []
        while True:
            page = self._call("GET", "/jobs", list[api.ListedJob], query)
            found += page
            if len(page) < _PAGE:
                return found
            query.after = page[-1].id

    def selected(self, ids: Ids) -> list[api.ListedJob]:
        """List the jobs that these ids or this `JobFilter` select, as a method such as `cancel` would."""
        text = selector(ids)
        selectors, filters = parse_selection(text)
        return self.jobs(text if selectors or filters.user else JobFilter(text, user=self.identity().user))

    def tasks(
        self,
        jobs: Iterable[int] | None = None,
        *,
        index: int | None = None,
        serial: int | None = None,
        mine: bool = False,
        user: str | None = None,
        name: str | None = None,
        since: float | None = None,
        forecast: bool = False,
        details: bool = False,
    ) -> "list[JobTasks]":
        """List the unfinished tasks of all matching jobs. Waiting tasks come as ranges.

        With `since`, a Unix time, list all tasks of the matching jobs that had not ended by then. With `forecast`,
        each job has its `position`, `expected_start`, `start_range` and `expected_end`, where those are known. With
        `details`, it also has its dependencies and how it was submitted.
        """
        from taskyard.model.reporting.listing import ListingPage, ListingQuery

        ids = [] if jobs is None else list(map(str, sorted(jobs)))
        matching = {"index": index, "mine": mine, "user": user, "name": name, "since": since, "forecast": forecast}
        matching["serial"] = serial
        found: dict[int, JobTasks] = {}
        batches = [[]] if jobs is None else [ids[at : at + 1000] for at in range(0, len(ids), 1000)]
        for some in batches:
            query = to_struct({"jobs": ",".join(some), "details": details} | matching, ListingQuery)
            while True:
                for job in (page := self._call("GET", "/tasks", ListingPage, query)).jobs:
                    if found.setdefault(job.id, job) is not job:
                        found[job.id].groups += job.groups
                if page.next is None:
                    break
                query.job, query.position = page.next
        return list(found.values())

    def show(
        self, id: Id, *, state: str | None = None, failed: bool = False, env: bool = False, tasks: int | None = 1000
    ) -> api.JobView:
        """Return a job with its tasks and their attempts.

        `state` and `failed` filter the tasks. `tasks` is the most to return, or None for all. With `env`, the result
        also has the job's environment, which may hold secrets.
        """
        most = 2**62 if tasks is None else tasks
        query = to_struct({"state": state, "failed": failed, "env": env, "limit": min(most, _PAGE)}, api.ShowQuery)
        view = page = self._call("GET", _path(id), api.JobView, query)
        while page.next_position is not None and len(view.tasks) < most:
            query.start, query.limit = page.next_position, min(most - len(view.tasks), _PAGE)
            page = self._call("GET", _path(view.id), api.JobView, query)
            view.tasks += page.tasks
            view.next_position = page.next_position
            view.more_tasks = max(page.more_tasks + len(page.tasks) - len(view.tasks), 1) if page.next_position else 0
        return view

    def task_pages(self, id: Id, *, state: str | None = None, failed: bool = False) -> Iterator[api.JobView]:
        """Yield a job again and again, each time with its next tasks. Unlike `show`, this never holds them all."""
        query = to_struct({"state": state, "failed": failed, "limit": _PAGE}, api.ShowQuery)
        yield (page := self._call("GET", _path(id), api.JobView, query))
        while page.next_position is not None:
            query.start = page.next_position
            yield (page := self._call("GET", _path(page.id), api.JobView, query))

    def why(self, id: Id, *, forecast: bool = True) -> api.Why:
        """Return every reason why a job or task is waiting, and when it is expected to start and end."""
        return self._call("GET", _path(id, "/why"), api.Why, api.WhyQuery(forecast=forecast), waiting=True)

    def wait(
        self, ids: Ids, timeout: float | None = None, on_progress: Callable[[api.Progress], None] | None = None
    ) -> api.Progress:
        """Wait until the jobs or tasks finish, or until `timeout` seconds pass.

        Neither a failed task nor a timeout raises an error: check `finished` in the result, and its `counts` of tasks
        by state. `on_progress` is called with such a result a few times a second.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        path = self._fixed_path(ids, "/progress")
        while True:
            left = max(deadline - time.monotonic(), 0)
            query = api.ProgressQuery(wait=round(min(left, 0.25 if on_progress else _POLL_SECONDS), 3))
            progress = self._call("GET", path, api.Progress, query, waiting=True)
            if on_progress:
                on_progress(progress)
            if progress.finished or not left:
                return progress

    def _fixed_path(self, ids: Ids, action: str) -> str:
        """Return the path for an action that takes several requests, all of which must be about the same jobs."""
        return _path(self._resolve_ids(ids), action)

    def _resolve_ids(self, ids: Ids) -> str:
        """Replace `last`, `all` and filters by the jobs that they name now, so that later requests mean the same."""
        parts, text = [], selector(ids)
        for part in [text] if "=" in text else split(text):
            selectors, filters = parse_selection(part)
            is_one = any(each.index is not None for each in selectors) if filters else part.startswith("last")
            if is_one:
                parts.append(str(self._look_up(part)))
            elif filters or part == "all":
                jobs = self._call("GET", _path(part, "/progress"), api.Progress).jobs
                parts += [f"{start}-{stop - 1}" for start, stop in Spans((job, job + 1) for job in jobs)] or [part]
            else:
                parts.append(part)
        return ",".join(parts)

    def cancel(self, ids: Ids, *, waiting: bool = False) -> api.ControlReply:
        """Cancel jobs or tasks. With `waiting`, cancel only those that have not started."""
        return self._call("POST", _path(unfinished(ids), "/cancel"), api.ControlReply, api.Cancel(waiting=waiting))

    def hold(self, ids: Ids) -> api.ControlReply:
        """Keep waiting tasks from starting until they are released."""
        return self._call("POST", _path(unfinished(ids), "/hold"), api.ControlReply)

    def pause(self, ids: Ids) -> api.ControlReply:
        """Freeze running tasks until they are released. They keep their resources, and their time limits run on."""
        return self._call("POST", _path(unfinished(ids), "/pause"), api.ControlReply)

    def release(self, ids: Ids, *, only: api.Releasable | None = None) -> api.ControlReply:
        """Let held tasks start, and paused ones go on. `only="held"` or `only="paused"` does just one of those."""
        request = to_struct({"only": only}, api.Release)
        return self._call("POST", _path(unfinished(ids), "/release"), api.ControlReply, request)

    def signal(self, ids: Ids, signal: int | str, *, to: str = "all") -> api.ControlReply:
        """Send a signal to running tasks. `to` chooses their processes: `"all"`, `"first"` or `"marked"`."""
        request = to_struct({"signal": str(signal_number(str(signal))), "to": to}, api.SendSignal)
        return self._call("POST", _path(unfinished(ids), "/signal"), api.ControlReply, request, repeatable=False)

    def retry(
        self, ids: Ids, *, force: bool = False, same_code: bool = False, **changes: Unpack[UpdateOptions]
    ) -> api.ControlReply:
        """Run the tasks that did not succeed again, with any changes that `update` takes, as in `retry(12, mem="8G")`.

        With `force`, also retry tasks that an unreachable worker may still be running. A job that has stored code
        takes its project as it is now, or with `same_code` keeps what it has.
        """
        request = changes_of({**changes, "force": force}, api.Retry)
        notices = [] if same_code else origin.add_present_code(request, _path(ids, "/code"), self._connection)
        reply = self._call("POST", _path(ids, "/retry"), api.ControlReply, request, repeatable=False)
        reply.notices += notices
        return reply

    def submission(self, id: Id) -> api.Submission:
        """Return the `JobSpec` that submits one of your jobs again. Most programs use `resubmit` instead."""
        from taskyard.client.requests import many_items

        return many_items.submission(self._connection, _path(id, "/submission"))

    def diff(self, id: Id) -> bytes:
        """Return the changes that were not committed when a job was submitted, as a patch."""
        from taskyard.model.code.bodies import Diff

        return self._call("GET", _path(id, "/diff"), Diff).patch

    def fetch(self, id: Id, folder: "str | os.PathLike[str] | None" = None, *, force: bool = False) -> "Fetched":
        """Fetch the files that a job wrote on workers without your files, as `taskyard fetch` does.

        The result lists what was `written`, what was `renamed` because a newer file had its name, and any `problems`.
        """
        from taskyard.client.code import fetching

        return fetching.fetch(self._connection, self._look_up(id), folder, force=force)

    def fetch_into_project(self, job: int) -> "Fetched":
        """Fetch a job's files into the project that it came from, wherever the current directory is."""
        from taskyard.client.code import fetching

        return fetching.fetch_into_project(self._connection, job)

    def requeue(self, ids: Ids, *, hold: bool = False) -> api.ControlReply:
        """Put running or finished tasks back in the queue.

        Running tasks are stopped first. With `hold`, the tasks wait until they are released.
        """
        return self._call("POST", _path(ids, "/requeue"), api.ControlReply, api.Requeue(hold=hold), repeatable=False)

    def update(self, ids: Ids, **changes: Unpack[UpdateOptions]) -> api.ControlReply:
        """Change the resources, limits, priority or queue of tasks, as in `update(12, mem="8G")`.

        The keywords are the options of `taskyard update`. Raise `TaskyardError` if no task can take the change.
        """
        request = changes_of(changes, api.Update)
        result = self._call("POST", _path(unfinished(ids), "/update"), api.ControlReply, request)
        if result.problems and not result.changed_jobs:
            raise TaskyardError("nothing was updated: " + "\n".join(result.problems))
        return result

    def prune_jobs(
        self, ids: "Ids | None" = None, *, older_than: "str | timedelta | None" = None, dry_run: bool = False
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
        path = "/prune" if ids is None else _path(ids, "/prune")
        return self._call("POST", path, api.Pruned, request, repeatable=ids is None, timeout=None)

    def prune(self, older_than: "str | timedelta") -> int:
        """Delete the jobs that finished longer ago than `older_than`, and return how many there were."""
        return self.prune_jobs(older_than=older_than).jobs

    def history(self, since: "str | timedelta | None" = None) -> "Iterator[HistoryPage]":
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

    def setup(self) -> "Setup":
        """Return the cluster's workers and, for an admin, its settings, in the form that a simulation reads."""
        from taskyard.model.reporting.history import Setup

        return self._call("GET", "/history/setup", Setup)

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

    def use_history(self, id: JobId) -> UseHistory:
        """Return what a job's tasks have used together over time."""
        return self._call("GET", _path(id, "/usage"), UseHistory)

    def usage(self, since: "str | timedelta" = "7d") -> "Usage":
        """Return CPU and GPU hours by user and queue, over the last `since`."""
        from taskyard.model.reporting.reports import Usage, UsageQuery

        query = to_struct({"since": since}, UsageQuery)
        with about("--since"):
            parse_duration(query.since)
        return self._call("GET", "/usage", Usage, query)

    def contexts(self) -> list[api.ContextView]:
        """List the contexts of Python calls, and their replicas."""
        return self._call("GET", "/contexts", list[api.ContextView], waiting=True)

    def pin(self, context_id: int, replicas: int, *, detach: bool = False) -> api.ContextView:
        """Set how many replicas of the context with this id stay deployed, without waiting for them to load.

        Zero undeploys the context. Most programs use `deploy` and `undeploy` instead.
        """
        request = to_struct({"replicas": replicas, "detach": detach}, api.Deploy)
        return self._call("POST", f"/contexts/{int(context_id)}/deploy", api.ContextView, request)

    def results(self, id: int, query: api.ResultsQuery) -> api.ResultsPage:
        """Return one page of a job's pickled results. `Job.results` fetches and unpickles them all."""
        return self._call("GET", _path(id, "/results"), api.ResultsPage, query, waiting=True)

    def resumable_calls(self, query: ResumeQuery) -> list[ResumeKeys]:
        """Return one page of the keys by which `Executor(resume=NAME)` recognises the calls of earlier runs."""
        return self._call("GET", "/resumable-calls", list[ResumeKeys], query)

    def drop_resumable_calls(self, name: str) -> None:
        """Cancel the waiting calls that ended programs have left under this name, unless a program has joined them."""
        self._call("POST", "/resumable-calls/drop", type(None), to_struct({"name": name}, ResumeName), waiting=True)

    def reach(self) -> None:
        """Return once the server answers. Like a wait, this does not restart a server that was stopped."""
        self._call("GET", "/server", api.ServerStatus, waiting=True)

    def forget(self, name: str) -> None:
        """Declare an unreachable worker dead, so that its tasks can run again."""
        self._call("DELETE", _worker_path(name), type(None), repeatable=False)

    def config(self, changes: Mapping[str, Value] | None = None, /, **more: Value) -> dict[str, Value]:
        """Apply all of these changes or none, and return every setting.

        None restores a default. A setting of a queue or pool that does not exist creates that queue or pool.
        """
        if values := {**(changes or {}), **more}:
            read_changes(values)
            return self._call("PATCH", "/settings", dict[str, Value], api.SettingsChange(values=values))
        return self._call("GET", "/settings", dict[str, Value])

    def create_token(self, name: str, *, role: str = "user", user: str | None = None) -> CreatedToken:
        """Create a token. The result has its join string in `join`; the server does not keep that string."""
        request = to_struct({"name": check_name(name, "token"), "role": role, "user": user}, NewToken)
        return self._call("POST", "/tokens", CreatedToken, request, repeatable=False)

    def tokens(self) -> list[TokenView]:
        """List the tokens, without their secrets."""
        return self._call("GET", "/tokens", list[TokenView])

    def token_use(self, name: str) -> TokenUse:
        """Return the workers and unfinished jobs that depend on a token."""
        return self._call("GET", _token_path(name), TokenUse)

    def rotate_token(self, name: str, *, grace: "str | timedelta | None" = None) -> CreatedToken:
        """Give a token a new join string, without stopping its workers or tasks. The old one works for `grace`."""
        request = to_struct({"grace": grace}, RotateToken)
        return self._call("POST", _token_path(name, "/rotate"), CreatedToken, request, repeatable=False)

    def revoke_token(self, name: str) -> None:
        """Revoke a token, and close the connections that use it."""
        self._call("DELETE", _token_path(name), type(None), repeatable=False)

    def identity(self) -> Identity:
        """Return the user and role that the server knows this client as."""
        return self._call("GET", "/identity", Identity)

    def backup(self, path: "str | os.PathLike[str]") -> None:
        """Copy the database to a new file on the server's host."""
        request = api.Backup(path=directory(path))
        self._call("POST", "/server/backup", type(None), request, repeatable=False, timeout=None)

    def backup_everything(self, folder: "str | os.PathLike[str]") -> api.BackupMade:
        """Copy all that the server keeps to a new folder on its host, for `taskyard server restore`."""
        request = api.Backup(path=directory(folder), everything=True)
        return self._call("POST", "/server/backup", api.BackupMade, request, repeatable=False, timeout=None)

    def disk_use(self) -> api.DiskUse:
        """Return the disk space that the server's store takes, and what is free."""
        return self._call("GET", "/server/disk", api.DiskUse)

    def status(self) -> api.ServerStatus:
        """Return the server's process details and health."""
        return self._call("GET", "/server", api.ServerStatus)


def _path(ids: object, action: str = "") -> str:
    """Return the API path for an action on these ids, after checking them."""
    text = ",".join(split(selector(ids)))
    if len(text) > MAX_SELECTOR_BYTES:
        raise TooLarge(f"the ids are past the limit of {MAX_SELECTOR_BYTES:,} characters. Use ranges, such as 12-900.")
    _, filters = parse_selection(text)
    return f"/jobs/{escaped(text) if filters else text}{action}"


def _token_path(name: str, action: str = "") -> str:
    return f"/tokens/{escaped(check_name(name, 'token'))}{action}"


def _worker_path(name: str, action: str = "") -> str:
    return f"/workers/{escaped(check_name(name, 'worker'))}{action}"
