"""The overview of the cluster, and the page of usage."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from taskyard.model import api
from taskyard.model.reporting import reports
from taskyard.model.states import State
from taskyard.web.addresses import parse_query
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_WAITING_JOBS = 5


class _OverviewQuery(msgspec.Struct):
    """The query of the overview: how many hours its charts cover, and how many machines its list skips."""

    hours: Annotated[int, msgspec.Meta(ge=1, le=reports.HISTORY_HOURS)] = 6
    skip: api.Count = 0  # machines


async def overview(visit: Visit) -> Response:
    """Render the front page, with the cluster's load, queues, pools, machines and waiting jobs."""
    wanted = parse_query(visit.request, _OverviewQuery)
    part = reports.MachinesQuery(skip=wanted.skip)
    waiting = reports.SearchQuery(state=State.WAITING, limit=_WAITING_JOBS)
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
        waiting=await visit.get("/search", reports.JobPage, waiting),
    )


class _Period(msgspec.Struct):
    """The query of the usage page: how far back it counts."""

    since: str = reports.UsageQuery().since


async def usage(visit: Visit) -> Response:
    """Render the page of CPU and GPU hours by user and queue."""
    since = parse_query(visit.request, _Period).since
    found = await visit.get("/usage", reports.Usage, reports.UsageQuery(since=since))
    return render(visit.request, "usage.html", since=since, usage=found)
