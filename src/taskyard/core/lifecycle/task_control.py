"""Apply a user's request, such as cancel, hold or retry, to some tasks of one job.

`spans` are ranges of positions in the job. A function that returns a number counts the tasks that it affected.
"""

from collections.abc import Callable, Container
from functools import cache, partial

from msgspec.structs import replace

from taskyard.core.lifecycle import begin_times
from taskyard.core.policy import queues
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import task_status
from taskyard.model.addressing.spans import Span
from taskyard.model.command.spec import Ask, task_config_of
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import Recall, Signal
from taskyard.model.reporting.worker_words import can_forget
from taskyard.model.resources import TaskConfig
from taskyard.model.signals import Whom
from taskyard.model.states import UNSTARTED, UNSUCCESSFUL, YET_TO_RUN, Cause, State
from taskyard.model.task_status import Assigned, Running, TaskStatus

Revise = Callable[[TaskConfig], TaskConfig]  # what a request makes of a task config


def cancel(cluster: ClusterState, job: Job, spans: list[Span], *, only_waiting: bool = False) -> int:
    """Cancel these tasks, or only those that have not started, and ask workers to give up the ones they have."""

    def rule(old: TaskStatus) -> TaskStatus:
        if not only_waiting:
            return task_status.cancelled(old)
        return task_status.cancelled_if_unstarted(old) if _is_unstarted(job, old) else old

    changed = cluster.change(job, spans, rule)
    if changed:
        job.kind.on_cancel()
    _recall(cluster, job, spans, stop=not only_waiting)
    return changed


def hold(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    """Keep these tasks from starting, and ask for those back that wait on a worker."""
    changed = cluster.change(job, spans, partial(_with_hold, job, True))
    _recall(cluster, job, spans)
    return changed


def release(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    """Lift the hold on these tasks."""
    return cluster.change(job, spans, partial(_with_hold, job, False))


def _with_hold(job: Job, held: bool, old: TaskStatus) -> TaskStatus:
    """Return a task's status after `hold` or `release`, which come too late once a --nodes job has been sent out."""
    return old if job.kind.starts_together and isinstance(old, Assigned) else task_status.with_hold(old, held)


def _is_unstarted(job: Job, status: TaskStatus) -> bool:
    """Whether a task waits or is held. One of a --nodes job counts as started once it has been sent out."""
    return status.state in UNSTARTED and not (job.kind.starts_together and status.is_with_worker)


def _recall(cluster: ClusterState, job: Job, spans: list[Span], *, stop: bool = False) -> None:
    """Ask workers to give back the unstarted ones of these tasks or, with `stop`, also to stop the running ones."""
    wanted: dict[int, list[Span]] = {}
    for start, end, status in job.tasks.runs_in(spans):
        if status.is_with_worker and (stop or _is_unstarted(job, status)):
            wanted.setdefault(status.assignment, []).append((start, end))
    for assignment, parts in wanted.items():
        cluster.send(cluster.ledger.assignments[assignment].allocation.worker, Recall(assignment, parts, stop))


def signal(cluster: ClusterState, job: Job, spans: list[Span], number: int, to: Whom = "all") -> int:
    """Send the signal with this number to those of the tasks that are running on a connected worker."""
    sent = 0
    for start, stop, status in job.tasks.runs_in(spans):
        if isinstance(status, Running):
            worker = cluster.ledger.assignments[status.assignment].allocation.worker
            if worker.connected:
                for position in range(start, stop):
                    cluster.send(worker, Signal((status.assignment, position), number, to))
                sent += stop - start
    return sent


def update(cluster: ClusterState, job: Job, spans: list[Span], revise: Revise) -> int:
    """Revise the config of the tasks that have not started, and ask for those back that wait on a worker."""
    spans = extent(job, spans)
    applies = takes_new_task_config(job)
    if not (job.config.accepting or any(applies(status) for *_, status in job.tasks.runs_in(spans))):
        return 0
    revised = _apply_revision(cluster, job, spans, revise)
    changed = cluster.change(job, spans, lambda old: revised(old) if applies(old) else old)
    if changed:
        _recall(cluster, job, spans)
    return changed


def takes_new_task_config(job: Job) -> Callable[[TaskStatus], bool]:
    """Return a test of whether a task of the job will start, or start over, with the config that it is given now."""
    statuses = (each for *_, each in job.tasks.runs_in([(0, job.tasks.size)]))
    if job.kind.starts_together and any(each.is_with_worker and not each.pending.requeues for each in statuses):
        return lambda status: False
    return lambda each: (each.state in YET_TO_RUN or each.pending.requeues) and not each.is_being_cancelled


def revision(cluster: ClusterState, job: Job, ask: Ask, *, by_admin: bool) -> Revise:
    """Return the function that applies `ask` to a task config of this job, or refuse the request.

    The function is tried here on every config in use, so that a change is never refused halfway.
    """
    queue = job.config.queue if ask.queue is None else ask.queue
    if queue != job.config.queue:
        queues.admit(cluster, queue, job.user)
    job.kind.check_update(ask)

    def revise(task_config: TaskConfig) -> TaskConfig:
        revised = task_config_of(ask, task_config)
        if ask.time is not None or ask.queue is not None:
            revised = queues.under_rules(cluster, queue, revised)
        return revised if ask.priority is None else replace(revised, by_admin=by_admin)

    in_use = (status.task_config_index for *_, status in job.tasks.runs(0, job.tasks.size))
    for index in {job.config.shown_config_index, *in_use}:
        revise(job.config.task_configs[index])
    return revise


def extent(job: Job, spans: list[Span]) -> list[Span]:
    """Return the tasks that a change to `spans` must cover.

    That is all of a --nodes job, whose tasks keep equal configs and run again together.
    """
    return [(0, job.tasks.size)] if job.kind.starts_together else spans


def set_max_running(cluster: ClusterState, job: Job, limit: int) -> int:
    """Change how many tasks of the job may run at once."""
    job.config.max_running = limit
    cluster.touch_config(job)
    cluster.ask_for_pass()  # its backlogs may be let into idle capacity
    return sum(job.counts.get(state, 0) for state in UNSTARTED)


def set_begin(cluster: ClusterState, job: Job, begin_at: float, wall_now: float) -> int:
    """Change the time before which no more tasks of the job start, and ask for those back that wait on a worker."""
    spans, applies = [(0, job.tasks.size)], takes_new_task_config(job)
    affected = sum(stop - start for start, stop, status in job.tasks.runs_in(spans) if applies(status))
    if not (affected and begin_times.move(cluster, job, begin_at, wall_now)):
        return 0
    if job.config.awaits_begin:
        _recall(cluster, job, spans)
    return affected


def check_retry(cluster: ClusterState, job: Job, spans: list[Span], *, force: bool) -> None:
    """Raise an error if any of these tasks that did not succeed cannot safely run again."""
    for start, _, status in job.tasks.runs_in(extent(job, spans)):
        if status.state not in UNSUCCESSFUL:
            continue
        job.kind.check_rerun("retry")
        _check_no_input(job)
        if status.assignment and not force:
            worker = cluster.ledger.assignments[status.assignment].allocation.worker
            raise TaskyardError(
                f"task {job.id}.{job.indexes.index(start)} may still be running on the silent worker {worker.name}.\n"
                f"If that is dead, {can_forget(worker.name, worker.manager)}."
                " To risk two copies at once, add --force."
            )


def retry(cluster: ClusterState, job: Job, spans: list[Span], revise: Revise) -> None:
    """Let the tasks that did not succeed run again, with a fresh count of retries and reruns."""
    spans = extent(job, spans)
    revised = _apply_revision(cluster, job, spans, revise)

    def rule(old: TaskStatus) -> TaskStatus:
        if old.state not in UNSUCCESSFUL:
            return old
        held = old.held and old.state is State.SKIPPED
        return revised(task_status.revived(old, job.doomed, held=held))

    cluster.change(job, spans, rule)


def check_requeue(cluster: ClusterState, job: Job, spans: list[Span]) -> None:
    """Raise an error if any of these tasks cannot safely be requeued."""
    job.kind.check_rerun("requeue")
    _check_no_input(job)
    check_retry(cluster, job, spans, force=False)


def _check_no_input(job: Job) -> None:
    """Refuse to run a job again if input was piped to it."""
    if job.config.sent_input:
        raise TaskyardError(f"job {job.id} was sent input, which is not kept. Run the command again.")


def requeue(cluster: ClusterState, job: Job, spans: list[Span], *, held: bool = False) -> int:
    """Let tasks wait again, whether they run or have ended. That uses up no retry and no rerun."""
    spans = extent(job, spans)

    def rule(old: TaskStatus) -> TaskStatus:
        if isinstance(old, Running):
            return task_status.requeue_requested(old, held)
        if old.state in YET_TO_RUN:
            return _with_hold(job, True, old) if held else old
        return task_status.revived(old, job.doomed, held=held)

    changed = cluster.change(job, spans, rule)
    for start, stop, status in job.tasks.runs_in(spans):
        if status.pending.requeues and status.is_with_worker:
            worker = cluster.ledger.assignments[status.assignment].allocation.worker
            cluster.send(worker, Recall(status.assignment, [(start, stop)], True, Cause.REQUEUED))
    if held:
        _recall(cluster, job, spans)
    return changed


def count(job: Job, spans: list[Span], states: Container[State]) -> int:
    """Count the tasks in these spans that are in one of the states."""
    return sum(stop - start for start, stop, status in job.tasks.runs_in(spans) if status.state in states)


def _apply_revision(
    cluster: ClusterState, job: Job, spans: list[Span], revise: Revise
) -> Callable[[TaskStatus], TaskStatus]:
    """Return a rule that moves a task to the revised form of its config.

    If the spans are the whole job, this also revises the config that is shown for the job.
    """
    config = job.config

    @cache
    def index_after(index: int) -> int:
        cluster.touch(job)
        return job.number_of(revise(config.task_configs[index]))

    if spans == [(0, job.tasks.size)]:
        shown = index_after(config.shown_config_index)
        if shown != config.shown_config_index:
            config.shown_config_index = shown
            cluster.touch_config(job)
    return lambda status: replace(status, task_config_index=index_after(status.task_config_index))
