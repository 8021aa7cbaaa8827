"""The API for jobs."""

import time
from collections.abc import Callable
from datetime import UTC
from functools import partial

from taskyard.core.scheduler import ControlResult, Event, Scheduler, events
from taskyard.model import api
from taskyard.model.addressing.selectors import Selector, parse_selection
from taskyard.model.addressing.spans import Span
from taskyard.model.command.spec import JobSpec, about, check_title
from taskyard.model.errors import NotFound
from taskyard.model.reporting.listing import ListingPage, ListingQuery
from taskyard.model.reporting.outcomes import first_few
from taskyard.model.reporting.waiting_forecasts import AT_BEGIN
from taskyard.model.signals import signal_number
from taskyard.model.states import UNSTARTED
from taskyard.model.timing.moments import parse_moment
from taskyard.server.api import code_intake, job_control, recurring, submitting
from taskyard.server.api.routing import LARGE_BODY_BYTES, Call, Operations
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.server.monitoring import use_views
from taskyard.server.monitoring.forecaster import PATIENCE_SECONDS
from taskyard.server.notifications import subscribing
from taskyard.store.database import Connection
from taskyard.store.views import listing, queries, remarks, selection
from taskyard.store.views.selection import Selection

_EventFor = Callable[[Selection], Event[ControlResult]]
operations = Operations()


async def _one_job(call: Call, id: str) -> tuple[int, Span | None]:
    """Return the one job that a selector names, and the span of its task if it names one."""
    return await call.loop.query(lambda db: selection.resolve_one(db, id, call.user))


@operations.add("POST", "/jobs", Rule.USER)
async def submit(call: Call, body: JobSpec) -> api.Submitted:
    """Submit a job.

    The answer comes once the job is on disk. Requests with the same `Idempotency-Key` header make one job.
    """
    if (request := call.request.headers.get("idempotency-key")) is not None:
        check_title(request, "Idempotency-Key")
    prepare = partial(submitting.prepare, body, call.user, request)
    prepared = await call.loop.in_thread(prepare) if call.body_bytes > LARGE_BODY_BYTES else prepare()

    def take_in() -> api.Submitted:
        prepared.config.by_admin = submitting.may_run_as_root(call.scheduler, call.caller)
        prepared.config.token = call.caller.token
        if body.notify or body.notify_on:
            with call.loop.store.reading() as db:
                subscribing.check_submission(db, body, prepared.config, call.scheduler.settings.notify_allowed)
        replicas = body.python and body.python.replicas
        if replicas and not call.server.blobs.may_name(call.caller, [replicas.load]):
            raise NotFound("the server does not have this context's code from you. Send it, and submit again.")
        return submitting.submit(call.loop, prepared, call.caller.job)

    submitted = await call.loop.apply(take_in)
    if body.python and not body.python.replicas:
        call.server.leases.expect(submitted.id)
    if body.stdin:
        call.server.relay(typed=body.pty is not None).expect(submitted.id)
    return submitted


@operations.add("POST", "/estimate", Rule.USER)
async def estimate(call: Call, body: JobSpec) -> api.Estimate:
    """When a job would start and end if it were submitted now. Nothing is submitted."""
    prepared = await call.loop.in_thread(partial(submitting.prepare, body, call.user, None))
    prepared.config.by_admin = submitting.may_run_as_root(call.scheduler, call.caller)

    def submission(scheduler: Scheduler) -> events.Submit:
        with call.loop.store.reading() as db:
            return submitting.submit_event(scheduler, db, prepared, call.caller.job)[0]

    return await call.server.monitor.forecaster.estimate(submission)


@operations.add("GET", "/jobs", Rule.USER)
async def list_jobs(call: Call, query: api.ListQuery) -> list[api.ListedJob]:
    """List jobs by rising id.

    By default: the unfinished ones and the 20 that finished last. For the next page, pass the last id as `after`.
    """
    listed = await call.loop.query(lambda db: queries.with_requests(db, queries.jobs(db, query, call.user)))
    for job in listed:
        job.hosts = call.scheduler.jobs.hosts(job.id)
    summaries: list[api.JobSummary] = list(listed)
    call.scheduler.reasons.add_to(summaries)
    use_views.add_to_summaries(call.server.use, summaries)
    if query.forecast:
        await call.server.monitor.forecaster.add_to(summaries)
    return listed


@operations.add("GET", "/tasks", Rule.USER)
async def list_tasks(call: Call, query: ListingQuery) -> ListingPage:
    """List the unfinished tasks of many jobs, each with its latest attempt.

    With `since`, the finished ones too. Tasks that wait come as ranges. For the next page, pass `next` as `job` and
    `position`.
    """
    if query.mine and query.user not in (None, call.user):
        return ListingPage([], None)
    query.user = call.user if query.mine else query.user
    page = await call.loop.query(lambda db: listing.page(db, query))
    call.scheduler.reasons.add_to(list(page.jobs))
    if query.forecast:
        await call.server.monitor.forecaster.add_to(page.jobs, PATIENCE_SECONDS)
    for job in page.jobs:
        visibility.hide_in_listing(call.caller, job)
        for group in job.groups:
            if group.attempt:  # of a worker that has left, only the name is known, which is USER@HOST by default
                name, workers = group.attempt.worker, call.scheduler.workers
                group.host = workers[name].offer.host if name in workers else name.rpartition("@")[2]
    return page


@operations.add("GET", "/jobs/{id}", Rule.USER)
async def show(call: Call, id: str, query: api.ShowQuery) -> api.JobView:
    """A job with its tasks and their attempts.

    For the next page of tasks, pass `next_position` as `start`.
    """

    def read(db: Connection) -> tuple[api.JobView, Span | None]:
        job, span = selection.resolve_one(db, id, call.user)
        return queries.job_view(db, job, span, query), span

    view, span = await call.loop.query(read)
    if query.env and not call.caller.owns(view.user):
        raise visibility.not_yours(view.id, view.user)
    call.scheduler.reasons.add_to([view])
    use_views.add_to_job(call.server.use, view)
    view.pending = call.scheduler.jobs.pending_requests({view.id: [span] if span else None})
    return visibility.hide_in_job(call.caller, view)


@operations.add("GET", "/jobs/{id}/why", Rule.USER)
async def why(call: Call, id: str, query: api.WhyQuery) -> api.Why:
    """Every reason that a job or task waits, and when it is expected to start and end."""
    job, span = await _one_job(call, id)
    summary = await call.loop.query(lambda db: queries.summary(db, job))
    forecast, forecaster = api.Forecast(), call.server.monitor.forecaster
    if query.forecast:
        forecast = await forecaster.of_job(summary, span, with_what_ifs=call.caller.owns(summary.user))
    found = call.scheduler.reasons.why(summary, span, time.time())
    found.reasons = visibility.advised(call.caller, summary.user, found.reasons)
    if found.expected_start and not forecast.expected_start:
        forecast.expected_start, forecast.expected_because = found.expected_start, AT_BEGIN
    forecast.copy_to(found)
    return found


@operations.add("GET", "/jobs/{ids}/progress", Rule.USER)
async def progress(call: Call, ids: str, query: api.ProgressQuery) -> api.Progress:
    """Count tasks by state.

    With `wait`, the answer comes when all have finished, or after that many seconds.
    """
    loop, deadline = call.loop, deadline_in(query.wait)
    chosen = await call.selection(ids)
    if parse_selection(ids)[0] == [Selector("all")]:  # a service does not end
        chosen = {job: None for job in chosen if not ((info := call.scheduler.jobs.info(job)) and info.is_service)}
    remaining = chosen
    while remaining:
        job = next(iter(remaining))
        with loop.notifier.watching(job, Topic.CHANGED if chosen[job] else Topic.FINISHED) as change:
            unfinished = await loop.query(partial(queries.first_unfinished, selection=remaining))
            if unfinished is None or (unfinished == job and not await loop.notifier.wait(change, deadline)):
                break
        if unfinished != job:
            remaining = {each: spans for each, spans in remaining.items() if each >= unfinished}
    return await loop.query(partial(remarks.progress, selection=chosen, has_waited=query.wait > 0))


async def _control(
    call: Call, ids: str, event_for: _EventFor, *, of_running: bool = False, reruns: bool = False
) -> api.ControlReply:
    """Carry out a request that changes the selected jobs, and answer once the workers have confirmed it.

    `event_for` makes the scheduler's event. `of_running` says that the request acts on running tasks, and `reruns` that
    it may run finished ones again.
    """
    chosen = await call.selection(ids)
    if reruns and len(chosen) == 1:
        await call.loop.query(lambda db: selection.check_not_pruned(db, *chosen))
    if of_running:
        await job_control.await_starts(call.loop, chosen)
    event = event_for(chosen)
    if isinstance(event, events.Signal | events.Update | events.Pause | events.Release):
        async with job_control.confirming_delivery(call.loop) as silent:
            result = await call.loop.handle(event)
        result.problems += [f"worker {name} has not confirmed the request, so it may come too late" for name in silent]
    elif isinstance(event, events.Retry) and event.request.code:
        result = await call.loop.apply(partial(code_intake.retry, call.loop, event, set(chosen)))
    else:
        result = await call.loop.handle(event)
    action_name = call.request.scope["path"].rpartition("/")[2]
    call.server.monitor.decisions.requested(call.user, action_name, ids, result.changed)
    return await job_control.answer(call.loop, chosen, result)


@operations.add("POST", "/jobs/{ids}/cancel", Rule.JOB_OWNER)
async def cancel(call: Call, ids: str, body: api.Cancel) -> api.ControlReply:
    """Cancel tasks, running or not; with `waiting`, only those that have not started."""
    if (states := parse_selection(ids)[1].state) and UNSTARTED.issuperset(states):
        body.waiting = True  # a job may start between being selected and being cancelled
    reply = await _control(call, ids, lambda chosen: events.Cancel(chosen, body))
    reply.notices += first_few(await call.loop.query(lambda db: recurring.cancel_notices(db, call.user, reply.jobs)))
    return reply


@operations.add("POST", "/jobs/{ids}/hold", Rule.JOB_OWNER)
async def hold(call: Call, ids: str) -> api.ControlReply:
    """Keep tasks that have not started from starting."""
    return await _control(call, ids, events.Hold)


@operations.add("POST", "/jobs/{ids}/release", Rule.JOB_OWNER)
async def release(call: Call, ids: str, body: api.Release) -> api.ControlReply:
    """Let held tasks start, and paused ones go on."""
    return await _control(call, ids, lambda chosen: events.Release(chosen, body.only))


@operations.add("POST", "/jobs/{ids}/pause", Rule.JOB_OWNER)
async def pause(call: Call, ids: str) -> api.ControlReply:
    """Freeze running tasks until they are released. They keep their resources, and their time limits keep running."""
    return await _control(call, ids, events.Pause, of_running=True)


@operations.add("POST", "/jobs/{ids}/signal", Rule.JOB_OWNER)
async def signal(call: Call, ids: str, body: api.SendSignal) -> api.ControlReply:
    """Send a signal to the running tasks: `to` all their processes, the first, or the marked ones."""
    number = signal_number(body.signal)
    return await _control(call, ids, lambda chosen: events.Signal(chosen, number, body.to), of_running=True)


@operations.add("POST", "/jobs/{ids}/update", Rule.JOB_OWNER)
async def update(call: Call, ids: str, body: api.Update) -> api.ControlReply:
    """Change what tasks ask for. Running tasks take only a new time limit or queue.

    If nothing changed, `changed_jobs` in the answer is 0.
    """
    begin_at = _begin_at(body)

    def update_of(chosen: Selection) -> events.Update:
        return events.Update(chosen, body, call.caller.is_admin, time.time(), begin_at)

    return await _control(call, ids, update_of)


def _begin_at(request: api.Update) -> float | None:
    """Return the Unix time that a request's `begin` means, which the core has no calendar to work out."""
    with about("--begin"):
        return None if request.begin is None else parse_moment(request.begin, time.time(), UTC)


@operations.add("POST", "/jobs/{ids}/requeue", Rule.JOB_OWNER)
async def requeue(call: Call, ids: str, body: api.Requeue) -> api.ControlReply:
    """Let tasks wait again, whether they run or have ended. Running ones are stopped first."""
    requeue_of = partial(events.Requeue, request=body, user=call.user, token=call.caller.token)
    return await _control(call, ids, requeue_of, of_running=True, reruns=True)


@operations.add("POST", "/jobs/{ids}/retry", Rule.JOB_OWNER)
async def retry(call: Call, ids: str, body: api.Retry) -> api.ControlReply:
    """Run again the tasks that did not succeed, and what was skipped because of them.

    It takes the changes that an update does.
    """
    begin_at = _begin_at(body)

    def retry_of(chosen: Selection) -> events.Retry:
        return events.Retry(chosen, body, call.user, call.caller.token, call.caller.is_admin, time.time(), begin_at)

    return await _control(call, ids, retry_of, reruns=True)
