"""Carry out a user's request to change some jobs: cancel, hold, pause, release, signal, update, retry or requeue.

Each function here is the whole of one request, so the server and the fault simulation run the same code. A function
that refuses its request does so before it changes any task. `task_control.py` has the rules for the tasks of one job.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from taskyard.core.explain import explainer
from taskyard.core.lifecycle import dependencies, pausing, pending, submission, task_control
from taskyard.core.lifecycle.update import JobUpdate, UpdateContext
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import api
from taskyard.model.addressing.spans import Span
from taskyard.model.errors import BadInput
from taskyard.model.records import JobRecord
from taskyard.model.signals import Whom
from taskyard.model.states import STARTED, UNFINISHED, UNSUCCESSFUL, YET_TO_RUN, State
from taskyard.model.text import plural

Selection = Mapping[int, list[Span] | None]  # positions by job id; None is the whole job
Chosen = list[tuple[Job, list[Span]]]  # the selected jobs that are in memory, with their positions
Action = Callable[[ClusterState, Job, list[Span]], int]

_MAY_BE_RUNNING = (*STARTED, State.LOST, State.CANCELLED)
_NO_CONTEXT = UpdateContext()


@dataclass
class ControlResult:
    """What a cancel, hold, pause, release, signal, update, retry or requeue did."""

    changed: int = 0  # how many tasks, if the workers carry out all of `requested`
    changed_jobs: int = 0  # how many jobs
    requested: list[pending.Sent] = field(default_factory=list)  # the changed tasks that are with workers
    notices: list[str] = field(default_factory=list)  # what the user may not expect
    problems: list[str] = field(default_factory=list)  # what it could not do

    @property
    def cancels_attempts(self) -> bool:
        """Whether it has cancelled any attempt that a worker has."""
        return any(sent.status.cancel_requested for sent in self.requested)

    def count_unchanged(self) -> tuple[int, int]:
        """Count the tasks whose worker has not answered by now, and those for which the request came too late."""
        return pending.count_unchanged(self.requested)

    def count(self, tasks: int) -> None:
        """Add the number of tasks that changed in one job."""
        self.changed += tasks
        self.changed_jobs += bool(tasks)


@dataclass(frozen=True)
class Loader:
    """Reads the jobs that have finished and left the core's memory."""

    family: Callable[[list[int]], Sequence[int]]  # those of the jobs that are not pruned, and their dependents
    record: Callable[[int], JobRecord]  # the stored job with this id


def open_jobs(cluster: ClusterState, selection: Selection) -> Iterator[tuple[Job, list[Span]]]:
    """Yield the selected jobs that are in memory, each with its selected positions."""
    for job_id, spans in selection.items():
        if job := cluster.jobs.get(job_id):
            yield job, spans or [(0, job.tasks.size)]


def on_each(cluster: ClusterState, selection: Selection, action: Action) -> ControlResult:
    """Apply one of the actions of `task_control.py` to each selected job."""
    chosen = list(open_jobs(cluster, selection))
    result = ControlResult()
    with _noting_requests(cluster, chosen, result):
        for job, spans in chosen:
            result.count(action(cluster, job, spans))
    return result


def cancel(cluster: ClusterState, selection: Selection, request: api.Cancel) -> ControlResult:
    """Cancel the selected tasks, or only those of them that have not started."""
    for job, _ in open_jobs(cluster, selection):
        if not (selection[job.id] or request.waiting):
            job.kind.on_cancel_all()
    result = on_each(cluster, selection, partial(task_control.cancel, only_waiting=request.waiting))
    for job, _ in open_jobs(cluster, selection):
        if notice := job.kind.cancel_notice(has_cancelled=bool(selection[job.id] and result.changed)):
            result.notices.append(notice)
        elif job.config.accepting and not selection[job.id]:
            result.notices.append(f"job {job.id} stays open, since the program that submits its calls is still running")
    return result


def hold(cluster: ClusterState, selection: Selection) -> ControlResult:
    """Keep the selected tasks from starting. It is a problem if there are some, and none of them can be held."""
    result = on_each(cluster, selection, task_control.hold)
    runs = (run for job, spans in open_jobs(cluster, selection) for run in job.tasks.runs_in(spans))
    if selection and not any(status.held and not status.cancel_requested for *_, status in runs):
        advice = "`taskyard requeue --hold` holds one that runs or has ended."
        result.problems.append(f"only a waiting task can be held. {advice}")
    return result


def pause(cluster: ClusterState, selection: Selection) -> ControlResult:
    """Freeze the selected tasks that are running. It is a problem if none of them is paused afterwards."""
    result, chosen = on_each(cluster, selection, pausing.pause), list(open_jobs(cluster, selection))
    for job, spans in chosen:
        notices, problems = pausing.remarks(cluster, job, spans)
        result.notices += notices
        result.problems += problems
    result.notices, result.problems = (list(dict.fromkeys(each))[:5] for each in (result.notices, result.problems))
    if selection and not (result.problems or any(task_control.count(*each, {State.PAUSED}) for each in chosen)):
        result.notices = []
        result.problems.append("only a running task can be paused. `taskyard hold` keeps a waiting one from starting.")
    return result


def release(cluster: ClusterState, selection: Selection, only: api.Releasable | None = None) -> ControlResult:
    """Let the selected tasks start if they are held, and go on if they are paused, or do `only` one of those."""

    def action(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
        held = 0 if only == "paused" else task_control.release(cluster, job, spans)
        return held + (0 if only == "held" else pausing.unpause(cluster, job, spans))

    return on_each(cluster, selection, action)


def signal(cluster: ClusterState, selection: Selection, number: int, to: Whom = "all") -> ControlResult:
    """Signal the selected tasks that are running. A signal is not kept for a worker that is away."""
    result = on_each(cluster, selection, partial(task_control.signal, number=number, to=to))
    missed: Counter[str] = Counter()
    for job, spans in open_jobs(cluster, selection):
        for sent in pending.with_workers(cluster, job, spans):
            worker = sent.assignment.allocation.worker
            if not worker.connected and sent.status.state in _MAY_BE_RUNNING:
                missed[worker.name] += sent.stop - sent.start
    for name, tasks in missed.items():
        result.problems.append(f"no signal was sent to {plural(tasks, 'task')} on worker {name}, which does not answer")
    return result


def update(
    cluster: ClusterState, selection: Selection, request: api.Update, context: UpdateContext = _NO_CONTEXT
) -> ControlResult:
    """Change what the selected tasks ask for."""
    request.check()
    _check_whole_jobs(selection, request)
    chosen = list(open_jobs(cluster, selection))
    result = ControlResult()
    updates = [JobUpdate(cluster, job, spans, request, context) for job, spans in chosen]
    with _noting_requests(cluster, chosen, result):
        for each in updates:
            tasks, has_effect = each.apply(result.notices, result.problems)
            result.changed += tasks
            result.changed_jobs += has_effect
    if not selection:
        result.problems.append("you have no unfinished job.")
    elif not (result.changed_jobs or result.problems or any(_has_future(*each) for each in chosen)):
        advice = "To run it again with more memory or time, use `taskyard retry`."
        result.problems.append(f"all of that has finished or is being cancelled. {advice}")
    result.notices += _misfit_warnings(cluster, selection)
    return result


def _check_whole_jobs(selection: Selection, request: api.Update) -> None:
    """Refuse a change that can only be made to a whole job, if single tasks are selected."""
    if request.queue is not None and any(selection.values()):
        raise BadInput("a job's tasks are all in one queue. Name the whole job.")
    if request.begin is not None and any(selection.values()):
        raise BadInput("a job has one time for --begin. Name the whole job.")


def _has_future(job: Job, spans: list[Span]) -> bool:
    """Whether any of the tasks is going to start or to go on running."""
    states = (status.state for *_, status in job.tasks.runs_in(spans) if not status.cancel_requested)
    return job.config.accepting or not (UNFINISHED | YET_TO_RUN).isdisjoint(states)


def requeue(
    cluster: ClusterState, selection: Selection, request: api.Requeue, loader: Loader, user: str = "", token: str = ""
) -> ControlResult:
    """Let the selected tasks wait again, whether they run or have ended. `user` and `token` are the caller's."""
    result = ControlResult()
    with _reopened(cluster, selection, loader, user, token) as chosen:
        for job, spans in chosen:
            task_control.check_requeue(cluster, job, spans)
        skipped = [task_control.count(job, spans, {State.SKIPPED}) for job, spans in chosen]
        with _noting_requests(cluster, chosen, result):
            changed = [task_control.requeue(cluster, job, spans, held=request.hold) for job, spans in chosen]
    for (job, spans), tasks, before in zip(chosen, changed, skipped, strict=True):
        result.count(max(tasks + before - task_control.count(job, spans, {State.SKIPPED}), 0))
    _explain_left_out(cluster, selection, chosen, result)
    return result


def retry(
    cluster: ClusterState,
    selection: Selection,
    request: api.Retry,
    loader: Loader,
    context: UpdateContext,
    *,
    user: str = "",
    token: str = "",
) -> ControlResult:
    """Run again the selected tasks that did not succeed, with the request's changes.

    `user` and `token` are the caller's.
    """
    request.check()  # before any job is loaded
    _check_whole_jobs(selection, request)
    result = ControlResult()
    with _reopened(cluster, selection, loader, user, token) as chosen:
        failed = [(job, spans) for job, spans in chosen if task_control.count(job, spans, UNSUCCESSFUL)]
        for job, spans in failed:
            task_control.check_retry(cluster, job, spans, force=request.force)
        revisions = {job: task_control.revision(cluster, job, request, by_admin=context.by_admin) for job, _ in failed}
        of_whole_jobs = {job: change for job, _ in failed if (change := _change_of_whole_job(job, request))}

        def update_of(job: Job) -> JobUpdate:
            return JobUpdate(cluster, job, [(0, job.tasks.size)], of_whole_jobs[job], context)

        for job in of_whole_jobs:
            update_of(job)  # which may refuse the request while nothing has changed yet
        unfinished = [task_control.count(job, spans, UNFINISHED) for job, spans in chosen]
        for job, spans in failed:
            task_control.retry(cluster, job, spans, revisions[job])
        dependencies.settle(cluster)
        for job in of_whole_jobs:
            update_of(job).apply(result.notices, result.problems)
    for (job, spans), before in zip(chosen, unfinished, strict=True):
        result.count(max(task_control.count(job, spans, UNFINISHED) - before, 0))
    _explain_left_out(cluster, selection, chosen, result)
    result.notices += _misfit_warnings(cluster, selection)
    return result


def _change_of_whole_job(job: Job, request: api.Retry) -> api.Update | None:
    """Return the changes of a retry that are the whole job's, and not only those of the retried tasks.

    A move to another queue takes a new time limit along, so that all the job's tasks keep to that queue's max_time.
    """
    change = api.Update(max_running=request.max_running, begin=request.begin)
    if request.queue not in (None, job.config.queue):
        if request.time is not None and any(status.is_with_worker for *_, status in job.tasks.runs(0, job.tasks.size)):
            raise BadInput(
                f"job {job.id} still has tasks on workers, which --queue with --time would change too."
                " Use `taskyard update` for that, and then retry."
            )
        change.queue, change.time = request.queue, request.time
    return None if change == api.Update() else change


def _explain_left_out(cluster: ClusterState, selection: Selection, chosen: Chosen, result: ControlResult) -> None:
    """Say which tasks will not run again after all. That is a problem if no other task will either."""
    reasons = [f"job {job} was pruned, so it cannot run again" for job in selection if job not in cluster.jobs]
    for job, spans in chosen:
        if skipped := task_control.count(job, spans, {State.SKIPPED}):
            tasks = plural(skipped, "task")
            reasons.append(f"job {job.id} still has {tasks} skipped, for a failure before them. Retry what failed.")
        if any(sent.status.cancel_requested for sent in pending.with_workers(cluster, job, spans)):
            reasons.append(f"tasks of job {job.id} are still being cancelled. Try again once they have ended.")
    if result.changed:
        result.notices += reasons
    else:
        result.problems += reasons


@contextmanager
def _noting_requests(cluster: ClusterState, chosen: Chosen, result: ControlResult) -> Iterator[None]:
    """Note which of the tasks that are with workers get changed, and then let the change reach their dependents."""
    before = [sent for job, spans in chosen for sent in pending.with_workers(cluster, job, spans)]
    yield
    result.requested = pending.changed_since(before)
    dependencies.settle(cluster)


@contextmanager
def _reopened(cluster: ClusterState, selection: Selection, loader: Loader, user: str, token: str) -> Iterator[Chosen]:
    """Take the selected jobs and their dependents back into memory. Those that run again get a new credential."""
    family = loader.family(list(selection))
    records = [loader.record(job) for job in family if job not in cluster.jobs]
    for job in submission.reopen(cluster, records, [job for job in family if job in cluster.jobs]):
        cluster.touch(job)  # so that it is saved as open, or closed again if it turns out that nothing changes
        if job.config.internal_error or dependencies.any_pending(job):
            dependencies.catch_up(cluster, job, partial(_load, loader))
    finished = [cluster.jobs[job] for job in family if job in cluster.jobs and cluster.jobs[job].finished]
    yield [(job, task_control.extent(job, spans)) for job, spans in open_jobs(cluster, selection)]
    for job in finished:
        if not job.finished:
            job.config.revivals += 1
            job.config.internal_error = ""
            if user == job.user:
                job.config.token = token
            cluster.touch_config(job)


def _load(loader: Loader, job_id: int) -> Job | None:
    """Read a finished job without taking it into memory. None if it was pruned."""
    return Job(loader.record(job_id), saved=True) if job_id in loader.family([job_id]) else None


def _misfit_warnings(cluster: ClusterState, selection: Selection) -> list[str]:
    """Return warnings for up to three of the selected jobs whose tasks no worker could run."""
    warnings = (explainer.misfit(cluster, job) for job, _ in open_jobs(cluster, selection) if not job.finished)
    return list(filter(None, warnings))[:3]
