"""The overview of the cluster, and the page of usage."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from taskyard.model import api, reports
from taskyard.model.states import State, WorkerState
from taskyard.web.addresses import wishes
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_WORKERS_ON_A_PAGE = 24
_WAITING_JOBS = 5


class _Wishes(msgspec.Struct):
    hours: Annotated[int, msgspec.Meta(ge=1, le=reports.HISTORY_HOURS)] = 6
    skip: api.Count = 0  # workers


async def overview(visit: Visit) -> Response:
    wanted = wishes(visit.request, _Wishes)
    workers = await visit.get("/workers", list[api.WorkerView])
    workers.sort(key=lambda worker: (worker.state is WorkerState.READY and not worker.problem, not worker.gpus))
    takers = [worker for worker in workers if worker.state is WorkerState.READY]
    waiting = reports.SearchQuery(state=State.WAITING, limit=_WAITING_JOBS)
    return render(
        visit.request,
        "overview.html",
        wanted=wanted,
        server=await visit.get("/server", api.ServerStatus),
        history=await visit.get("/levels", reports.Levels, reports.LevelsQuery(hours=wanted.hours)),
        queues=await visit.get("/queues", list[api.QueueView]),
        pools=await visit.get("/pools", list[api.PoolView]),
        waiting=await visit.get("/search", reports.JobPage, waiting),
        workers=workers,
        page_size=_WORKERS_ON_A_PAGE,
        free_gpus=len({gpu.uuid for each in takers for gpu in each.gpus if not (gpu.holders or gpu.outside_use)}),
    )


class _Period(msgspec.Struct):
    since: str = reports.UsageQuery().since


async def usage(visit: Visit) -> Response:
    since = wishes(visit.request, _Period).since
    found = await visit.get("/usage", reports.Usage, reports.UsageQuery(since=since))
    return render(visit.request, "usage.html", since=since, usage=found)
