"""The overview of the cluster, and the page of usage."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from taskyard.model import api
from taskyard.model.reporting import reports
from taskyard.model.states import State
from taskyard.web.addresses import wishes
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_WAITING_JOBS = 5


class _Wishes(msgspec.Struct):
    hours: Annotated[int, msgspec.Meta(ge=1, le=reports.HISTORY_HOURS)] = 6
    skip: api.Count = 0  # machines


async def overview(visit: Visit) -> Response:
    wanted = wishes(visit.request, _Wishes)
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
    since: str = reports.UsageQuery().since


async def usage(visit: Visit) -> Response:
    since = wishes(visit.request, _Period).since
    found = await visit.get("/usage", reports.Usage, reports.UsageQuery(since=since))
    return render(visit.request, "usage.html", since=since, usage=found)
