"""The overview of the cluster, and the pages of waiting jobs and of usage."""

from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from taskyard.model import api
from taskyard.model.reporting import reports
from taskyard.model.reporting.services import ServiceView
from taskyard.model.reporting.use import RunningPage, RunningQuery
from taskyard.model.reporting.waiting import WaitingPage, WaitingQuery
from taskyard.web.addresses import parse_query
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_WAITING_JOBS = 5
_IDLE_TASKS = 5


class _OverviewQuery(msgspec.Struct):
    """The query of the overview: how many hours its charts cover, and which machines it lists."""

    hours: Annotated[int, msgspec.Meta(ge=1, le=reports.HISTORY_HOURS)] = 6
    skip: api.Count = 0  # machines
    only: Literal["free-gpus", "trouble"] | None = None


async def overview(visit: Visit) -> Response:
    """Render the front page, with the cluster's load, queues, pools, machines and waiting jobs."""
    wanted = parse_query(visit.request, _OverviewQuery)
    part = reports.MachinesQuery(skip=wanted.skip, only=wanted.only)
    running = await visit.get("/running", RunningPage, RunningQuery(limit=_IDLE_TASKS))
    return render(
        visit.request,
        "overview.html",
        wanted=wanted,
        server=await visit.get("/server", api.ServerStatus),
        history=await visit.get("/levels", reports.Levels, reports.LevelsQuery(hours=wanted.hours)),
        queues=await visit.get("/queues", list[api.QueueView]),
        pools=await visit.get("/pools", list[api.PoolView]),
        machines=await visit.get("/machines", reports.MachinePage, part),
        page_size=part.limit,
        waiting=await visit.get("/waiting", WaitingPage, WaitingQuery(limit=_WAITING_JOBS)),
        services=await visit.get("/services", list[ServiceView]),
        idle_tasks=[task for task in running.tasks if task.idle_gpus],
    )


class _Skip(msgspec.Struct):
    """The query of the page of waiting jobs: how many it skips."""

    skip: api.Count = 0


async def waiting(visit: Visit) -> Response:
    """Render the page of all jobs that have waiting tasks."""
    query = WaitingQuery(skip=parse_query(visit.request, _Skip).skip)
    return render(visit.request, "waiting.html", query=query, waiting=await visit.get("/waiting", WaitingPage, query))


class _Period(msgspec.Struct):
    """The query of the usage page: how far back it counts."""

    since: str = reports.UsageQuery().since


async def usage(visit: Visit) -> Response:
    """Render the page of CPU and GPU hours by user and queue."""
    since = parse_query(visit.request, _Period).since
    found = await visit.get("/usage", reports.Usage, reports.UsageQuery(since=since))
    return render(visit.request, "usage.html", since=since, usage=found)
