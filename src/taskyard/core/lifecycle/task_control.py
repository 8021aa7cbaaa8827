"""What an owner does to tasks after submitting them. A count that is returned is of the tasks affected."""

from collections.abc import Callable, Container
from functools import partial

from msgspec.structs import replace

from taskyard.core.policy import queues
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.command.spec import Ask, task_config_of
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.records import TaskStatus
from taskyard.model.resources import TaskConfig
from taskyard.model.signals import Whom
from taskyard.model.spans import Span
from taskyard.model.states import UNFINISHED, UNSTARTED, UNSUCCESSFUL, YET_TO_RUN, Cause, State
from taskyard.model.wire import Recall, Signal

Revise = Callable[[TaskConfig], TaskConfig]


def cancel(cluster: ClusterState, job: Job, spans: list[Span], *, only_waiting: bool = False) -> int:
    def rule(old: TaskStatus) -> TaskStatus:
        in_doubt = old.state is State.LOST and old.assignment  # it may yet be found running, or be run again
        if old.state not in (UNSTARTED if only_waiting else UNFINISHED) and (only_waiting or not in_doubt):
            return old
        if old.out and only_waiting and job.nodes:
            return old
        if old.out:
            return replace(old, cancel_unstarted=True) if only_waiting else replace(old, cancel=True)
        return TaskStatus(
            State.CANCELLED,
            old.task_config_index,
            old.attempts,
            assignment=old.assignment,
            gate=old.gate,
            cancel=old.assignment > 0,
        )

    changed = cluster.change(job, spans, rule)
    if changed and job.config.replicas:  # or else a deployed replica would be loaded again at once
        job.config.replicas.pinned = 0
        cluster.touch_config(job)
    _recall(cluster, job, spans, stop=not only_waiting)
    return changed


def hold(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    changed = cluster.change(job, spans, partial(_set_held, job, True))
    _recall(cluster, job, spans)
    return changed


def release(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    return cluster.change(job, spans, partial(_set_held, job, False))


def _set_held(job: Job, held: bool, old: TaskStatus) -> TaskStatus:
    """A skipped task is released too, or it would be held again once it is restored."""
    if old.cancel or old.cancel_unstarted:
        return old
    applies = _can_change(job, old) or old.requeue or (old.state is State.SKIPPED and not held)
    return job.reconsidered(replace(old, held=held)) if applies else old


def _can_change(job: Job, status: TaskStatus) -> bool:
    """A --nodes job counts as started once it has been sent out."""
    return status.state in UNSTARTED and not (job.nodes and status.out)


def is_starting(job: Job) -> bool:
    """Whether a task has a slot on a connected worker, which has yet to say that it has started."""
    return any(
        allocation.worker.connected and len(allocation.running) < allocation.attempts <= allocation.slots
        for allocation in job.allocations.values()
    )


def _recall(cluster: ClusterState, job: Job, spans: list[Span], *, stop: bool = False) -> None:
    wanted: dict[int, list[Span]] = {}
    for start, end, status in job.tasks.runs_in(spans):
        if status.out and (stop or _can_change(job, status)):
            wanted.setdefault(status.assignment, []).append((start, end))
    for assignment, parts in wanted.items():
        cluster.send(cluster.ledger.assignments[assignment].allocation.worker, Recall(assignment, parts, stop))


def signal(cluster: ClusterState, job: Job, spans: list[Span], number: int, to: Whom = "all") -> int:
    sent = 0
    for start, stop, status in job.tasks.runs_in(spans):
        if status.state is State.RUNNING:
            worker = cluster.ledger.assignments[status.assignment].allocation.worker
            for position in range(start, stop) if worker.connected else ():
                cluster.send(worker, Signal((status.assignment, position), number, to))
                sent += 1
    return sent


def update(cluster: ClusterState, job: Job, spans: list[Span], revise: Revise) -> int:
    """Give new terms to the tasks that have not started."""
    spans, applies = extent(job, spans), takes_new_task_config(job)
    if not (job.config.accepting or any(applies(status) for *_, status in job.tasks.runs_in(spans))):
        return 0
    revised = _reviser(cluster, job, spans, revise)
    changed = cluster.change(job, spans, lambda old: revised(old) if applies(old) else old)
    if changed:
        _recall(cluster, job, spans)
    return changed


def takes_new_task_config(job: Job) -> Callable[[TaskStatus], bool]:
    """A test of whether a task of the job is going to start, or start over, under the terms that it is given now."""
    if job.nodes and any(each.out and not each.requeue for *_, each in job.tasks.runs(0, job.tasks.size)):
        return lambda status: False
    return lambda each: (each.state in YET_TO_RUN or each.requeue) and not (each.cancel or each.cancel_unstarted)


def revision(cluster: ClusterState, job: Job, ask: Ask, *, by_admin: bool) -> Revise:
    """What `ask` makes of the job's terms. Tried on them all here, so that a change is never refused halfway."""
    queue = job.config.queue if ask.queue is None else ask.queue
    if queue != job.config.queue:
        queues.admit(cluster, queue, job.config.user)
    if job.config.replicas or (job.context and (ask.gpus or ask.gpu_mem)):
        raise BadInput(f"job {job.id} is or uses a context, whose size is set where it is defined. Change it there.")
    if ask.cpus is not None and job.config.total_cpus:
        raise BadInput(f"the CPUs of job {job.id} are dealt from its --total-cpus. Submit it again to change them.")

    def revise(task_config: TaskConfig) -> TaskConfig:
        revised = task_config_of(ask, task_config)
        if ask.time is not None or ask.queue is not None:
            revised = queues.under_rules(cluster, queue, revised)
        return revised if ask.priority is None else replace(revised, by_admin=by_admin)

    for number in {
        job.config.shown_config_index,
        *(status.task_config_index for *_, status in job.tasks.runs(0, job.tasks.size)),
    }:
        revise(job.config.task_configs[number])
    return revise


def extent(job: Job, spans: list[Span]) -> list[Span]:
    """The tasks of a --nodes job keep equal terms, and run again together."""
    return [(0, job.tasks.size)] if job.nodes else spans


def set_max_running(cluster: ClusterState, job: Job, limit: int) -> int:
    job.config.max_running = limit
    cluster.touch_config(job)
    cluster.ask_for_pass()  # its backlogs may be let into idle room
    return sum(job.counts.get(state, 0) for state in UNSTARTED)


def check_retry(cluster: ClusterState, job: Job, spans: list[Span], *, force: bool) -> None:
    for start, _, status in job.tasks.runs_in(extent(job, spans)):
        if status.state not in UNSUCCESSFUL:
            continue
        if job.config.replicas or (job.config.calls and (job.config.calls.context or not job.config.calls.detach)):
            raise TaskyardError(
                f"job {job.id} is one of Python calls, whose arguments are not kept. Submit them again."
            )
        if job.config.sent_input:
            raise TaskyardError(f"job {job.id} was sent input, which is not kept. Run the command again.")
        if status.assignment and not force:
            worker = cluster.ledger.assignments[status.assignment].allocation.worker.name
            raise TaskyardError(
                f"task {job.id}.{job.indexes.index(start)} may still be running on the silent worker {worker}.\n"
                f"If that is dead, run `taskyard forget {worker}`. To risk two copies at once, add --force."
            )


def retry(cluster: ClusterState, job: Job, spans: list[Span], revise: Revise) -> None:
    """Let the tasks that did not succeed run again, with a fresh count of retries and reruns."""
    spans = extent(job, spans)
    revised = _reviser(cluster, job, spans, revise)

    def rule(old: TaskStatus) -> TaskStatus:
        if old.state not in UNSUCCESSFUL:
            return old
        held = old.held and old.state is State.SKIPPED
        return job.at_rest(
            revised(TaskStatus(State.WAITING, old.task_config_index, old.attempts, held=held, gate=old.gate))
        )

    cluster.change(job, spans, rule)


def check_requeue(cluster: ClusterState, job: Job, spans: list[Span]) -> None:
    if job.config.calls or job.config.replicas:
        raise TaskyardError(f"job {job.id} is one of Python calls, which cannot be requeued. Submit them again.")
    if job.config.sent_input:
        raise TaskyardError(f"job {job.id} was sent input, which is not kept. Run the command again.")
    check_retry(cluster, job, spans, force=False)


def requeue(cluster: ClusterState, job: Job, spans: list[Span], *, held: bool = False) -> int:
    """Let tasks wait again, whether they run or have ended. That uses up no retry and no rerun."""
    spans = extent(job, spans)

    def rule(old: TaskStatus) -> TaskStatus:
        if old.state is State.RUNNING:
            return old if old.cancel else replace(old, requeue=True, held=held)
        if old.state in YET_TO_RUN:
            return _set_held(job, True, old) if held else old
        return job.at_rest(TaskStatus(State.WAITING, old.task_config_index, old.attempts, held=held, gate=old.gate))

    changed = cluster.change(job, spans, rule)
    for start, stop, status in job.tasks.runs_in(spans):
        if status.requeue and status.out:
            worker = cluster.ledger.assignments[status.assignment].allocation.worker
            cluster.send(worker, Recall(status.assignment, [(start, stop)], True, Cause.REQUEUED))
    if held:
        _recall(cluster, job, spans)
    return changed


def count(job: Job, spans: list[Span], states: Container[State]) -> int:
    """How many of these tasks are in one of the states."""
    return sum(stop - start for start, stop, status in job.tasks.runs_in(spans) if status.state in states)


def _reviser(cluster: ClusterState, job: Job, spans: list[Span], revise: Revise) -> Callable[[TaskStatus], TaskStatus]:
    config = job.config
    numbers: dict[int, int] = {}

    def number_after(number: int) -> int:
        if number not in numbers:
            numbers[number] = job.number_of(revise(config.task_configs[number]))
            cluster.touch(job)
        return numbers[number]

    if (
        spans == [(0, job.tasks.size)]
        and (shown := number_after(config.shown_config_index)) != config.shown_config_index
    ):
        config.shown_config_index = shown
        cluster.touch_config(job)
    return lambda status: replace(status, task_config_index=number_after(status.task_config_index))
