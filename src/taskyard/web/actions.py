"""The pages that act on jobs and workers. A GET asks for confirmation, and a POST acts."""

from collections.abc import Mapping
from urllib.parse import quote

from starlette.responses import RedirectResponse, Response

from taskyard.model import api
from taskyard.model.command.spec import Ask, task_config_of
from taskyard.model.errors import BadInput, Forbidden, NotFound, TaskyardError, Unauthorized
from taskyard.model.reporting import worker_words
from taskyard.model.reporting.outcomes import describe_pending, headline
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.web import guarding, questions
from taskyard.web.addresses import job_or_task, own_address
from taskyard.web.rendering import is_by_script, render
from taskyard.web.visiting import Visit

_ON_JOBS = ("cancel", "retry", "hold", "pause", "release")
_ON_WORKERS = ("drain", "resume", "forget")
_WHOLE_FORM = ""  # the key of an error that belongs to no field
_NOT_FOR_THE_FORM = (Unauthorized, Forbidden, NotFound)


def _action(visit: Visit, *known: str) -> str:
    """Return the action that the address names. Raise `NotFound` unless it is one of `known`."""
    action: str = visit.request.path_params["action"]
    if action not in known:
        raise NotFound(f"there is no action {quoted(action)}. The actions are: {', '.join(known)}.")
    return action


def _ask(
    visit: Visit, template: str, given: Mapping[str, str], errors: Mapping[str, str], **context: object
) -> Response:
    """Render a question, with what has been typed into it and what is wrong with that."""
    status = 400 if errors and not is_by_script(visit.request) else 200  # htmx shows only what succeeds
    back = own_address(given["back"]) if "back" in given else ""
    return render(visit.request, template, status, given=given, errors=errors, back=back, **context)


def _go_back(visit: Visit, notices: list[str], address: str) -> Response:
    """Return to the page from which the question was asked, where the notices are shown."""
    visit.login.notices = notices
    if is_by_script(visit.request):
        return Response(headers={"HX-Refresh": "true"})  # a reload keeps the filters and the scroll position
    return RedirectResponse(address, 303)


async def ask_about_job(visit: Visit) -> Response:
    """Render the page that asks for confirmation of an action on a job or task."""
    return await _ask_about_job(visit, visit.request.query_params, {})


async def _ask_about_job(visit: Visit, given: Mapping[str, str], errors: Mapping[str, str]) -> Response:
    action, name = _action(visit, *_ON_JOBS), job_or_task(visit.request)
    about = await questions.subject(visit, name)
    question, may_spare = await questions.about_job(visit, action, about), questions.may_spare_running(about.counts)
    return _ask(
        visit, "ask_job.html", given, errors, action=action, question=question, may_spare=may_spare, **about._asdict()
    )


async def act_on_job(visit: Visit) -> Response:
    """Carry out an action on a job or task. If it is refused, ask again with the reason."""
    action, name = _action(visit, *_ON_JOBS), job_or_task(visit.request)
    given = await guarding.form(visit.request)
    body = {
        "cancel": api.Cancel(waiting="waiting" in given),
        "retry": api.Retry(mem=given.get("mem"), time=given.get("time")),
    }.get(action)
    if action == "retry" and (errors := _field_errors(given)):
        return await _ask_about_job(visit, given, errors)
    try:
        result = await visit.post(f"/jobs/{name}/{action}", api.ControlReply, body)
    except _NOT_FOR_THE_FORM:
        raise
    except TaskyardError as refusal:
        # Both fields have been parsed, so bad input can only be a time limit above the queue's maximum.
        field = "time" if isinstance(refusal, BadInput) and "time" in given else _WHOLE_FORM
        return await _ask_about_job(visit, given, {field: str(refusal)})
    on_the_page = set(map(describe_pending, result.pending))
    notices = [notice for notice in result.notices if notice not in on_the_page]
    back = own_address(given.get("back", f"/jobs/{name}"))
    return _go_back(visit, [f"{headline(action, result)}.", *notices, *result.problems], back)


def _field_errors(given: Mapping[str, str]) -> dict[str, str]:
    """Return what is wrong with each field of the form for a retry."""
    errors = {}
    for field, ask in {"mem": Ask(mem=given.get("mem")), "time": Ask(time=given.get("time"))}.items():
        try:
            task_config_of(ask)
        except BadInput as error:
            errors[field] = str(error).removeprefix(f"--{field}: ")
    return errors


async def ask_about_worker(visit: Visit) -> Response:
    """Render the page that asks for confirmation to drain, resume or forget a worker."""
    return await _ask_about_worker(visit, visit.request.query_params, {})


async def _ask_about_worker(visit: Visit, given: Mapping[str, str], errors: Mapping[str, str]) -> Response:
    action, name = _action(visit, *_ON_WORKERS), visit.request.path_params["name"]
    for worker in await visit.get("/workers", list[api.WorkerView]):
        if worker.name == name:
            question = questions.about_worker(action, worker)
            return _ask(visit, "ask_worker.html", given, errors, action=action, worker=worker, question=question)
    raise NotFound(f"there is no worker named {quoted(name)}. The overview lists the workers.")


async def act_on_worker(visit: Visit) -> Response:
    """Drain, resume or forget a worker. If that is refused, ask again with the reason."""
    action, name = _action(visit, *_ON_WORKERS), check_name(visit.request.path_params["name"], "worker")
    given = await guarding.form(visit.request)
    try:
        if action == "forget":
            await visit.send("DELETE", f"/workers/{quote(name)}", b"")
            notice = f"forgot {name}"
        else:
            worker = await _drain_or_resume(visit, action, name)
            describe = worker_words.describe_drain if action == "drain" else worker_words.describe_resume
            notice = f"worker {describe(worker)}"
    except _NOT_FOR_THE_FORM:
        raise
    except TaskyardError as refusal:
        return await _ask_about_worker(visit, given, {_WHOLE_FORM: str(refusal)})
    back = f"{own_address(given.get('back', '/'))}#worker-{quote(name)}"
    return _go_back(visit, [f"{notice.removesuffix('.')}."], back)


async def _drain_or_resume(visit: Visit, action: str, name: str) -> api.WorkerView:
    """Drain or resume a worker, and return it. Resuming one whose whole machine is drained resumes that machine."""
    if action == "resume":
        for worker in await visit.get("/workers", list[api.WorkerView]):
            if worker.name == name and worker.drain and worker.drain.is_machine:
                resumed = await visit.post(f"/hosts/{quote(worker.host)}/resume", list[api.WorkerView])
                return next((each for each in resumed if each.name == name), worker)
    return await visit.post(f"/workers/{quote(name)}/{action}", api.WorkerView)
