"""The requests that submit jobs, look at them, and fetch their files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from taskyard.client.code import origin
from taskyard.client.job_filter import JobFilter, Values, selector
from taskyard.client.requests.base import POLL_SECONDS, BaseClient, job_path
from taskyard.client.submission.specs import Id, Ids, JobId, to_struct
from taskyard.model import api
from taskyard.model.addressing.selectors import parse_selection
from taskyard.model.command.spec import JobSpec, listed_items
from taskyard.model.command.spec_checks import check
from taskyard.model.reporting.use import UseHistory

if TYPE_CHECKING:
    from taskyard.client.code.capturing import Capture
    from taskyard.client.code.fetching import Fetched
    from taskyard.model.reporting.listing import JobTasks

T = TypeVar("T")
_PAGE = 5000


class JobRequests(BaseClient):
    """The part of `Client` that submits, lists and waits for jobs."""

    def capture_code(self, spec: JobSpec) -> Capture | None:
        """Record a job's code as it is now, for a later `create_job`."""
        return origin.capture(spec, self._connection.home)

    def resend_code(self, code: Capture) -> None:
        """Send the server what it lacks of the code of a job that has been created."""
        code.resend(self._connection)

    def create_job(self, spec: JobSpec, code: Capture | None = None) -> api.Submitted:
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

    def submission(self, id: Id) -> api.Submission:
        """Return the `JobSpec` that submits one of your jobs again. Most programs use `resubmit` instead."""
        from taskyard.client.requests import many_items

        return many_items.submission(self._connection, job_path(id, "/submission"))

    def jobs(
        self,
        ids: Ids | None = None,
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
    ) -> list[JobTasks]:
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
        view = page = self._call("GET", job_path(id), api.JobView, query)
        while page.next_position is not None and len(view.tasks) < most:
            query.start, query.limit = page.next_position, min(most - len(view.tasks), _PAGE)
            page = self._call("GET", job_path(view.id), api.JobView, query)
            view.tasks += page.tasks
            view.next_position = page.next_position
            view.more_tasks = max(page.more_tasks + len(page.tasks) - len(view.tasks), 1) if page.next_position else 0
        return view

    def task_pages(self, id: Id, *, state: str | None = None, failed: bool = False) -> Iterator[api.JobView]:
        """Yield a job again and again, each time with its next tasks. Unlike `show`, this never holds them all."""
        query = to_struct({"state": state, "failed": failed, "limit": _PAGE}, api.ShowQuery)
        yield (page := self._call("GET", job_path(id), api.JobView, query))
        while page.next_position is not None:
            query.start = page.next_position
            yield (page := self._call("GET", job_path(page.id), api.JobView, query))

    def why(self, id: Id, *, forecast: bool = True) -> api.Why:
        """Return every reason why a job or task is waiting, and when it is expected to start and end."""
        return self._call("GET", job_path(id, "/why"), api.Why, api.WhyQuery(forecast=forecast), waiting=True)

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
            query = api.ProgressQuery(wait=round(min(left, 0.25 if on_progress else POLL_SECONDS), 3))
            progress = self._call("GET", path, api.Progress, query, waiting=True)
            if on_progress:
                on_progress(progress)
            if progress.finished or not left:
                return progress

    def use_history(self, id: JobId) -> UseHistory:
        """Return what a job's tasks have used together over time."""
        return self._call("GET", job_path(id, "/usage"), UseHistory)

    def diff(self, id: Id) -> bytes:
        """Return the changes that were not committed when a job was submitted, as a patch."""
        from taskyard.model.code.bodies import Diff

        return self._call("GET", job_path(id, "/diff"), Diff).patch

    def fetch(self, id: Id, folder: str | os.PathLike[str] | None = None, *, force: bool = False) -> Fetched:
        """Fetch the files that a job wrote on workers without your files, as `taskyard fetch` does.

        The result lists what was `written`, what was `renamed` because a newer file had its name, and any `problems`.
        """
        from taskyard.client.code import fetching

        return fetching.fetch(self._connection, self._look_up(id), folder, force=force)

    def fetch_into_project(self, job: int) -> Fetched:
        """Fetch a job's files into the project that it came from, wherever the current directory is."""
        from taskyard.client.code import fetching

        return fetching.fetch_into_project(self._connection, job)
