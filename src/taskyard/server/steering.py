"""The server's part in a request that changes jobs: read finished jobs, and wait for the workers' confirmation."""

from collections.abc import Callable
from functools import partial

from taskyard.core import control, steering
from taskyard.core.job import Job
from taskyard.model import api
from taskyard.model.records import JobRecord
from taskyard.model.spans import Span
from taskyard.model.text import plural
from taskyard.server.loop import CommitLoop
from taskyard.server.news import Topic, deadline_in
from taskyard.store import loading, queries
from taskyard.store.selection import Selection, check_not_pruned

_RECALL_SECONDS = 30.0
_START_SECONDS = 2.0
_STOP_SECONDS = 2.0  # a task may use its whole grace period; nobody wants to wait for that


def loader(loop: CommitLoop) -> control.Loader:
    """Reads finished jobs from the store, for a handler of the commit loop."""

    def family(jobs: list[int]) -> list[int]:
        with loop.store.reading() as db:
            if len(jobs) == 1:
                check_not_pruned(db, jobs[0])
            saved = loading.with_dependents(db, [job for job in jobs if not queries.summary(db, job).pruned])
        return saved + [new.id for new in loop.batch.new_jobs]  # the store does not know yet what these depend on

    def record(job: int) -> JobRecord:
        with loop.store.reading() as db:
            return loading.job_record(db, job)

    return control.Loader(family, record)


async def await_starts(loop: CommitLoop, selection: Selection) -> None:
    """Before acting on running tasks. One may be running, and even be the one who asks, before the server has heard."""
    deadline = deadline_in(_START_SECONDS)
    for job_id in selection:
        await _await_news(loop, job_id, steering.is_starting, deadline)


async def answer(loop: CommitLoop, selection: Selection, result: control.Result) -> api.Steered:
    """Once the workers have said what became of the tasks that they were asked to give up."""
    changed, notices = result.changed, result.notices
    for stops_too, seconds in ((False, _RECALL_SECONDS), (True, _STOP_SECONDS)):
        deadline = deadline_in(seconds)
        for job_id, spans in selection.items():
            await _await_news(loop, job_id, partial(_unconfirmed, loop, spans, stops_too), deadline)
    doubtful = await loop.apply(
        lambda: sum(steering.in_doubt(*each) for each in control.open_jobs(loop.yard, selection))
    )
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
