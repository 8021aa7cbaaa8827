"""The pages that cancel, retry, hold, release, drain and resume. A GET asks for confirmation, and a POST acts."""

from urllib.parse import quote

from starlette.responses import RedirectResponse, Response

from taskyard.model import api
from taskyard.model.errors import NotFound
from taskyard.model.reporting.outcomes import describe_pending, headline
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.web import guarding
from taskyard.web.addresses import job_or_task
from taskyard.web.rendering import render
from taskyard.web.visiting import Visit

_ON_JOBS = ("cancel", "retry", "hold", "release")
_ON_WORKERS = ("drain", "resume")


def _action(visit: Visit, *known: str) -> str:
    """Return the action that the address names. Raise `NotFound` unless it is one of `known`."""
    action: str = visit.request.path_params["action"]
    if action not in known:
        raise NotFound(f"there is no action {quoted(action)}. The actions are: {', '.join(known)}.")
    return action


async def ask_about_job(visit: Visit) -> Response:
    """Render the page that asks for confirmation of an action on a job or task."""
    action, name = _action(visit, *_ON_JOBS), job_or_task(visit.request)
    job = await visit.get(f"/jobs/{name}", api.JobView, api.ShowQuery(limit=1))
    task = job.tasks[0] if "." in name else None
    name = f"{job.id}.{task.index}" if task else str(job.id)  # `last` may be another by the time of the answer
    counts = {task.state: 1} if task else job.counts
    return render(visit.request, "ask_job.html", action=action, name=name, job=job, task=task, counts=counts)


async def act_on_job(visit: Visit) -> Response:
    """Carry out an action on a job or task, and redirect to its page, which shows the result."""
    action, name = _action(visit, *_ON_JOBS), job_or_task(visit.request)
    given = await guarding.form(visit.request)
    body = {
        "cancel": api.Cancel(waiting="waiting" in given),
        "retry": api.Retry(mem=given.get("mem"), time=given.get("time")),
    }.get(action)
    result = await visit.post(f"/jobs/{name}/{action}", api.ControlReply, body)
    on_the_page = set(map(describe_pending, result.pending))
    notices = [notice for notice in result.notices if notice not in on_the_page]
    visit.login.notices = [f"{headline(action, result)}.", *notices, *result.problems]
    return RedirectResponse(f"/jobs/{name}", 303)


async def ask_about_worker(visit: Visit) -> Response:
    """Render the page that asks for confirmation to drain or resume a worker."""
    action, name = _action(visit, *_ON_WORKERS), visit.request.path_params["name"]
    for worker in await visit.get("/workers", list[api.WorkerView]):
        if worker.name == name:
            return render(visit.request, "ask_worker.html", action=action, worker=worker)
    raise NotFound(f"there is no worker named {quoted(name)}. The overview lists the workers.")


async def act_on_worker(visit: Visit) -> Response:
    """Drain or resume a worker, and redirect to the overview."""
    action, name = _action(visit, *_ON_WORKERS), check_name(visit.request.path_params["name"], "worker")
    worker = await visit.post(f"/workers/{quote(name)}/{action}", api.WorkerView)
    visit.login.notices = [f"Worker {name} is {worker.state}.", *filter(None, [worker.problem])]
    return RedirectResponse("/", 303)
