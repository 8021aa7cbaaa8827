"""The API for what the pages show: searches, maps of tasks, levels of use, usage and metrics."""

import heapq
import time

from starlette.responses import Response

from taskyard.model.command.spec import about
from taskyard.model.reporting import reports
from taskyard.model.reporting.waiting import WaitingPage, WaitingQuery
from taskyard.model.units import parse_duration
from taskyard.server.api import accounting
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule
from taskyard.server.monitoring import use_views
from taskyard.store.database import Connection
from taskyard.store.views import browsing, queries, searching, selection

operations = Operations()


@operations.add("GET", "/search", Rule.USER)
async def search(call: Call, query: reports.SearchQuery) -> reports.JobPage:
    """Find jobs by name, id, state, user and queue. The one that an id names is first, and then the newest."""
    monitor = call.server.monitor
    unfinished = monitor.job_counts.candidates(query.state, query.queue, searching.IDS_AT_ONCE)
    page = await call.loop.query(lambda db: searching.search(db, monitor.names, query, unfinished))
    call.scheduler.reasons.add_to(page.jobs)
    if page.task:
        visibility.hide_in_tasks(call.caller, page.jobs[0].user, [page.task])
    use_views.add_to_summaries(call.server.use, page.jobs)
    await monitor.forecaster.add_to(page.jobs)
    return page


@operations.add("GET", "/waiting", Rule.USER)
async def waiting_line(call: Call, query: WaitingQuery) -> WaitingPage:
    """The jobs that have waiting tasks, with their reasons and forecasts, the longest wait first."""
    waiting = call.server.monitor.job_counts.with_waiting_tasks(query.user)
    ids, total = heapq.nsmallest(query.skip + query.limit, waiting)[query.skip :], len(waiting)
    summaries = await call.loop.query(lambda db: [queries.summary(db, job) for job in ids])
    await call.server.monitor.forecaster.add_to(summaries)
    jobs = call.scheduler.reasons.waiting_jobs(summaries, time.time())
    for job in jobs:
        job.reasons = visibility.advised(call.caller, job.user, job.reasons)
    return WaitingPage(jobs, total)


@operations.add("GET", "/jobs/{id}/tasks", Rule.USER)
async def task_page(call: Call, id: str, query: reports.TasksQuery) -> reports.TaskPage:
    """A page of a job's tasks. It does not count the rest, and so is quick for a job of any size."""

    def read(db: Connection) -> tuple[int, reports.TaskPage]:
        job = selection.resolve_unpruned(db, id, call.user)
        page = browsing.task_page(db, job, query)
        visibility.hide_in_tasks(call.caller, queries.summary(db, job).user, page.tasks)
        return job, page

    job, page = await call.loop.query(read)
    use_views.add_to_tasks(call.server.use, job, page.tasks)
    return page


@operations.add("GET", "/jobs/{id}/map", Rule.USER)
async def task_map(call: Call, id: str, query: reports.Positions) -> list[reports.Cell]:
    """A job's tasks in up to 400 cells of neighbours, counted by state."""
    return await call.loop.query(lambda db: browsing.task_map(db, selection.resolve_unpruned(db, id, call.user), query))


@operations.add("GET", "/machines", Rule.USER)
async def machine_page(call: Call, query: reports.MachinesQuery) -> reports.MachinePage:
    """Workers grouped by machine, first those with GPUs and then by name, and how many GPUs are free."""
    page = call.scheduler.workers.machine_page(query, call.user)
    visibility.mark_workers(call.caller, (worker for workers in page.machines for worker in workers))
    use_views.add_to_workers(call.server.use, (worker for machine in page.machines for worker in machine))
    return page


@operations.add("GET", "/levels", Rule.USER)
async def read_levels(call: Call, query: reports.LevelsQuery) -> reports.Levels:
    """What tasks hold and how many wait: now, and the most in each step of the last hours."""
    return await call.server.monitor.sampler.over_last(query.hours)


@operations.add("GET", "/usage", Rule.USER)
async def read_usage(call: Call, query: reports.UsageQuery) -> reports.Usage:
    """CPU and GPU hours by user and queue, and how much of what was asked for was used."""
    with about("--since"):
        seconds = parse_duration(query.since)
    return await accounting.usage_in_last(call.loop, call.server.use, seconds)


@operations.add("GET", "/metrics", Rule.USER)
async def read_metrics(call: Call) -> Response:
    """Metrics in Prometheus's text format. They are also at `/metrics`."""
    from taskyard.server.monitoring import metrics

    return Response(metrics.exposition(call.loop, call.server.monitor), media_type=reports.METRICS_TYPE)
