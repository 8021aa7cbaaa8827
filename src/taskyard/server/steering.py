"""Carry out cancel, hold, release, signal, update, retry and requeue on a selection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from taskyard.core import dependencies, explain, queues, steering, submission
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.errors import BadInput
from taskyard.model.spans import Span
from taskyard.model.spec import Ask, terms_of
from taskyard.model.states import UNFINISHED
from taskyard.model.text import plural
from taskyard.server.loop import CommitLoop
from taskyard.server.news import Topic, deadline_in
from taskyard.store import loading, queries
from taskyard.store.selection import Selection, check_not_pruned

Outcome = tuple[int, list[str]]  # how many tasks were affected, and notices
Action = Callable[[Yard, Job, list[Span]], int]

_RECALL_SECONDS = 30.0
_START_SECONDS = 2.0
_STOP_SECONDS = 2.0  # a task may use its whole grace period; nobody wants to wait for that


def _open(yard: Yard, selection: Selection) -> Iterator[tuple[Job, list[Span]]]:
    for job_id, spans in selection.items():
        if job := yard.jobs.get(job_id):
            yield job, spans or [(0, job.tasks.size)]


def on_each(loop: CommitLoop, selection: Selection, action: Action) -> Outcome:
    changed = sum(action(loop.yard, job, spans) for job, spans in _open(loop.yard, selection))
    dependencies.settle(loop.yard)
    return changed, []


async def await_starts(loop: CommitLoop, selection: Selection) -> None:
    """Before acting on running tasks. One may be running, and even be the one who asks, before the server has heard."""
    deadline = deadline_in(_START_SECONDS)
    for job_id in selection:
        await _await_news(loop, job_id, steering.is_starting, deadline)


async def answer(loop: CommitLoop, selection: Selection, outcome: Outcome) -> api.Steered:
    """Once the workers have said what became of the tasks that they were asked to give up."""
    changed, notices = outcome
    for stops_too, seconds in ((False, _RECALL_SECONDS), (True, _STOP_SECONDS)):
        deadline = deadline_in(seconds)
        for job_id, spans in selection.items():
            await _await_news(loop, job_id, partial(_unconfirmed, loop, spans, stops_too), deadline)
    doubtful = await loop.apply(lambda: sum(steering.in_doubt(*each) for each in _open(loop.yard, selection)))
    if doubtful:
        notices.append(f"{plural(doubtful, 'task')} went to a worker that does not answer, and may have started")
    progress = await loop.query(lambda db: queries.progress(db, selection))
    return api.Steered(
        jobs=progress.jobs, counts=progress.counts, finished=progress.finished, changed=changed, notices=notices
    )


async def _await_news(loop: CommitLoop, job_id: int, is_due: Callable[[Job], bool], deadline: float) -> None:
    with loop.news.watching(job_id, Topic.CHANGED) as change:
        while (job := loop.yard.jobs.get(job_id)) and is_due(job):
            if not await loop.news.wait(change, deadline, interruptible=False):
                return


def _unconfirmed(loop: CommitLoop, spans: list[Span] | None, stops_too: bool, job: Job) -> bool:
    return steering.unconfirmed(loop.yard, job, spans or [(0, job.tasks.size)], stops_too=stops_too)


def update(loop: CommitLoop, selection: Selection, request: api.Update, *, by_admin: bool) -> Outcome:
    request.check()
    if request.queue is not None and any(selection.values()):
        raise BadInput("a job's tasks are all in one queue. Name the whole job.")
    yard, chosen = loop.yard, list(_open(loop.yard, selection))
    if request.max_running is not None and any(job.nodes for job, _ in chosen):
        raise BadInput("the tasks of a --nodes job all run at once. Drop --max-running.")
    revisions = {job: steering.revision(yard, job, request, by_admin=by_admin) for job, _ in chosen}
    changed = 0
    for job, spans in chosen:
        affected = steering.update(yard, job, spans, revisions[job])
        if request.max_running is not None:
            affected = steering.set_max_running(yard, job, request.max_running)
        if request.queue and request.queue != job.plan.queue:
            queues.move(yard, job.id, request.queue)
            affected = sum(job.counts.get(state, 0) for state in UNFINISHED)
        changed += affected
    dependencies.settle(yard)
    return changed, _misfits(yard, selection)


def _misfits(yard: Yard, selection: Selection) -> list[str]:
    warnings = (explain.misfit(yard, job) for job, _ in _open(yard, selection) if not job.finished)
    return list(filter(None, warnings))[:3]


@contextmanager
def _reopened(loop: CommitLoop, selection: Selection, caller: Caller) -> Iterator[list[tuple[Job, list[Span]]]]:
    """Finished jobs are taken back into memory, with what depends on them. Those that revive get a new credential."""
    yard = loop.yard
    with loop.store.reading() as db:
        if len(selection) == 1:
            check_not_pruned(db, next(iter(selection)))
        family = loading.with_dependents(db, [job for job in selection if not queries.summary(db, job).pruned])
        records = [loading.job_record(db, job) for job in family if job not in yard.jobs]
    family += (new.id for new in loop.batch.new_jobs)  # the store does not know yet what these depend on
    for job in submission.reopen(yard, records, [job for job in family if job in yard.jobs]):
        yard.touch(job)  # so that it is saved as open, or closed again if it turns out that nothing changes
    finished = [yard.jobs[job] for job in family if job in yard.jobs and yard.jobs[job].finished]
    yield [(job, steering.extent(job, spans)) for job, spans in _open(yard, selection)]
    for job in finished:
        if not job.finished:
            job.plan.revivals += 1
            job.plan.token = caller.token if caller.user == job.plan.user else job.plan.token
            yard.touch_plan(job)


def requeue(loop: CommitLoop, selection: Selection, request: api.Requeue, caller: Caller) -> Outcome:
    with _reopened(loop, selection, caller) as chosen:
        for job, spans in chosen:
            steering.check_requeue(loop.yard, job, spans)
        return on_each(loop, selection, partial(steering.requeue, held=request.hold))


def retry(loop: CommitLoop, selection: Selection, request: api.Retry, caller: Caller) -> Outcome:
    yard, ask = loop.yard, Ask(mem=request.mem, time=request.time)
    terms_of(ask)
    with _reopened(loop, selection, caller) as chosen:
        revisions = {job: steering.revision(yard, job, ask, by_admin=False) for job, _ in chosen}
        for job, spans in chosen:
            steering.check_retry(yard, job, spans, force=request.force)
        before = sum(steering.unsuccessful(job, spans) for job, spans in chosen)
        for job, spans in chosen:
            steering.retry(yard, job, spans, revisions[job])
        dependencies.settle(yard)
    stuck = {job.id: count for job, spans in chosen if (count := steering.unsuccessful(job, spans))}
    notices = [
        f"job {job} still has {plural(count, 'task')} skipped, for a failure before them. Retry what failed."
        for job, count in list(stuck.items())[:3]
    ]
    return before - sum(stuck.values()), notices + _misfits(yard, selection)
