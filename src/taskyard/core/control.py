"""Carry out a user's request to change some jobs: cancel, hold, release, signal, update, retry or requeue.

Each function here is the whole of one request, so the server and the fault simulation run the same code. A function
that refuses its request does so before it changes any task. `steering.py` has the rules for the tasks of one job.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from taskyard.core import dependencies, explain, queues, steering, submission
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model import api
from taskyard.model.errors import BadInput
from taskyard.model.records import JobRecord
from taskyard.model.spans import Span
from taskyard.model.spec import Ask, terms_of
from taskyard.model.states import UNFINISHED
from taskyard.model.text import plural

Selection = Mapping[int, list[Span] | None]  # positions by job id; None is the whole job
Action = Callable[[Yard, Job, list[Span]], int]


@dataclass
class Result:
    """What a request did."""

    changed: int  # how many tasks
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loader:
    """Reads the jobs that have finished and left the core's memory."""

    family: Callable[[list[int]], Sequence[int]]  # those of the jobs that are not pruned, and their dependents
    record: Callable[[int], JobRecord]


def open_jobs(yard: Yard, selection: Selection) -> Iterator[tuple[Job, list[Span]]]:
    """The selected jobs that are in memory, each with its selected positions."""
    for job_id, spans in selection.items():
        if job := yard.jobs.get(job_id):
            yield job, spans or [(0, job.tasks.size)]


def on_each(yard: Yard, selection: Selection, action: Action) -> Result:
    """Apply one of the actions of `steering.py` to each selected job."""
    changed = sum(action(yard, job, spans) for job, spans in open_jobs(yard, selection))
    dependencies.settle(yard)
    return Result(changed)


def update(yard: Yard, selection: Selection, request: api.Update, *, by_admin: bool = False) -> Result:
    """Change what the selected tasks ask for."""
    request.check()
    if request.queue is not None and any(selection.values()):
        raise BadInput("a job's tasks are all in one queue. Name the whole job.")
    chosen = list(open_jobs(yard, selection))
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
    return Result(changed, _misfits(yard, selection))


def requeue(
    yard: Yard, selection: Selection, request: api.Requeue, loader: Loader, *, user: str = "", token: str = ""
) -> Result:
    """Let the selected tasks wait again, whether they run or have ended. `user` and `token` are the caller's."""
    with _reopened(yard, selection, loader, user, token) as chosen:
        for job, spans in chosen:
            steering.check_requeue(yard, job, spans)
        return on_each(yard, selection, partial(steering.requeue, held=request.hold))


def retry(
    yard: Yard, selection: Selection, request: api.Retry, loader: Loader, *, user: str = "", token: str = ""
) -> Result:
    """Run again the selected tasks that did not succeed. `user` and `token` are the caller's."""
    ask = Ask(mem=request.mem, time=request.time)
    terms_of(ask)
    with _reopened(yard, selection, loader, user, token) as chosen:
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
    return Result(before - sum(stuck.values()), notices + _misfits(yard, selection))


@contextmanager
def _reopened(
    yard: Yard, selection: Selection, loader: Loader, user: str, token: str
) -> Iterator[list[tuple[Job, list[Span]]]]:
    """Take the selected jobs and their dependents back into memory. Those that run again get a new credential."""
    family = loader.family(list(selection))
    records = [loader.record(job) for job in family if job not in yard.jobs]
    for job in submission.reopen(yard, records, [job for job in family if job in yard.jobs]):
        yard.touch(job)  # so that it is saved as open, or closed again if it turns out that nothing changes
    finished = [yard.jobs[job] for job in family if job in yard.jobs and yard.jobs[job].finished]
    yield [(job, steering.extent(job, spans)) for job, spans in open_jobs(yard, selection)]
    for job in finished:
        if not job.finished:
            job.plan.revivals += 1
            job.plan.token = token if user == job.plan.user else job.plan.token
            yard.touch_plan(job)


def _misfits(yard: Yard, selection: Selection) -> list[str]:
    warnings = (explain.misfit(yard, job) for job, _ in open_jobs(yard, selection) if not job.finished)
    return list(filter(None, warnings))[:3]
