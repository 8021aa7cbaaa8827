"""The list of jobs, and the page of one job or task."""

import io
from collections.abc import AsyncIterator
from functools import lru_cache, partial
from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec
from starlette.responses import Response, StreamingResponse

from taskyard.model import api
from taskyard.model.errors import NotFound
from taskyard.model.messages import output_frames
from taskyard.model.reporting import reports
from taskyard.model.reporting.use import UseHistory
from taskyard.model.states import State
from taskyard.web import output
from taskyard.web.addresses import job_or_task, parse_query
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_TASKS_ON_A_PAGE = 20
_FAILURES_LISTED = 8
_TAILS_KEPT = 16


class _Filters(msgspec.Struct):
    """The query of the list of jobs. `q` is the search text, and `before` is the job id at which the page starts."""

    q: str = ""
    state: State | None = None
    user: str | None = None
    queue: str | None = None
    before: api.Count = 2**62


async def listing(visit: Visit) -> Response:
    """Render the list of jobs."""
    wanted = parse_query(visit.request, _Filters)
    query = reports.SearchQuery(
        text=wanted.q.strip(), state=wanted.state, user=wanted.user, queue=wanted.queue, before=wanted.before
    )
    page = await visit.get("/search", reports.JobPage, query)
    return render(visit.request, "jobs.html", wanted=wanted, page=page, is_filtered=wanted != _Filters())


class _View(msgspec.Struct):
    """The query of a job's page."""

    start: api.Count = 0  # these two choose the part of the job that is mapped and listed
    stop: api.Count = 2**62
    at: api.Count = 0  # where the list begins
    state: State | None = None
    stream: Literal["both", "stdout", "stderr"] = "both"
    attempt: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None  # whose output to show; the latest by default


async def one(visit: Visit) -> Response:
    """Render the page of one job or task."""
    named, wanted = job_or_task(visit.request), parse_query(visit.request, _View)
    is_task = "." in named
    job = await visit.get(f"/jobs/{named}", api.JobView, api.ShowQuery(limit=int(is_task)))
    task = job.tasks[0] if is_task else None
    name = f"{job.id}.{task.index}" if task else str(job.id)
    path, counts = f"/jobs/{name}", {task.state: 1} if task else job.counts
    is_many, is_own = sum(counts.values()) > 1, visit.owns(job.user)
    why, cells, files, history = None, [], [], None
    printed = output.Shown([], is_cut=False)
    tasks, failures = reports.TaskPage(job.tasks, None), reports.TaskPage([], None)
    if State.WAITING in counts or State.HELD in counts or (State.RUNNING in counts and sum(counts.values()) > 1):
        why = await visit.get(f"{path}/why", api.Why)
    if not (job.pruned or task):
        start = max(wanted.start, wanted.at)
        listed = reports.TasksQuery(start=start, stop=wanted.stop, state=wanted.state, limit=_TASKS_ON_A_PAGE)
        tasks = await visit.get(f"{path}/tasks", reports.TaskPage, listed)
    if is_many and not job.pruned:
        part = reports.Positions(start=wanted.start, stop=wanted.stop)
        cells = await visit.get(f"{path}/map", list[reports.Cell], part)
        if not reports.FAILURES.isdisjoint(counts):
            failed = reports.TasksQuery(failed=True, limit=_FAILURES_LISTED)
            failures = await visit.get(f"{path}/tasks", reports.TaskPage, failed)
    alone = task or (tasks.tasks[0] if tasks.tasks and not is_many else None)
    attempt = _chosen_attempt(alone, wanted.attempt)
    if is_own and not job.pruned:
        tail = _tail(name, job.submitted_at, wanted.stream, attempt.number if attempt else None)
        printed = await tail.look(partial(visit.get, f"{path}/output", api.OutputPage))
        files = await output.files(visit, job, alone, attempt)
    if job.started_at and not job.pruned and (not task or sum(job.counts.values()) == 1):
        history = await visit.get(f"/jobs/{job.id}/usage", UseHistory)
    return render(
        visit.request,
        "job.html",
        wanted=wanted,
        name=name,
        job=job,
        task=task,
        counts=counts,
        is_many=is_many,
        is_own=is_own,
        why=why,
        cells=cells,
        tasks=tasks,
        failures=failures,
        alone=alone,
        attempt=attempt,
        printed=printed,
        files=files,
        history=history,
    )


def _chosen_attempt(task: api.TaskView | None, number: int | None) -> api.AttemptView | None:
    """Return the attempt with this number, or by default the latest, if the page is about one task that has any."""
    if task is None or number is None:
        return task.attempts[-1] if task and task.attempts else None
    if attempt := next((each for each in reversed(task.attempts) if each.number == number), None):
        return attempt
    raise NotFound(f"the task has no attempt {number}. Its page lists those that it has.")


@lru_cache(maxsize=_TAILS_KEPT)
def _tail(
    name: str, submitted_at: float, stream: Literal["both", "stdout", "stderr"], attempt: int | None
) -> output.Tail:
    """Return the follower of some output, which is kept so that a page's next update reads only what is new.

    Visitors can share it, since every look asks the API with the visitor's own rights. `submitted_at` tells apart the
    jobs that have had the same id in different stores.
    """
    return output.Tail(api.OutputQuery(stream=stream, attempt=attempt or "latest"))


async def whole_output(visit: Visit) -> Response:
    """Stream all the output of a job or task as a download."""
    job, wanted = job_or_task(visit.request), parse_query(visit.request, _View)
    query = api.OutputQuery(stream=wanted.stream, attempt=wanted.attempt or "latest", pages=1)
    _, dot, index = job.partition(".")

    async def next_page(id: str) -> api.OutputPage:
        frame = await visit.send("GET", f"/jobs/{id}/output/frames?{urlencode(msgspec.to_builtins(query))}", b"")
        return output_frames.read_page(io.BytesIO(frame).read)

    async def pieces(page: api.OutputPage) -> AsyncIterator[bytes]:
        yield b"".join(piece.data for piece in page.pieces)
        while page.more:
            query.cursor = page.cursor
            page = await next_page(str(page.progress.jobs[0]) + dot + index)  # `last` may be another job by now
            yield b"".join(piece.data for piece in page.pieces)

    first = await next_page(job)  # before the answer begins, so that it can be a refusal
    headers = {"Content-Disposition": f'attachment; filename="job-{job}.txt"'}
    return StreamingResponse(pieces(first), headers=headers, media_type="text/plain")
