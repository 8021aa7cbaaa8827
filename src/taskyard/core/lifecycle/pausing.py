"""Pause running tasks and let them go on, and keep each worker's frozen processes equal to the saved statuses.

A paused task keeps its resources, and its time limit keeps running. So reservations, bookings and a queue's `max_time`
hold as they would without the pause.
"""

from collections.abc import Collection

from taskyard.core.lifecycle import pending, task_control
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Worker
from taskyard.model import task_status
from taskyard.model.addressing.spans import Span
from taskyard.model.messages.wire import Key, SetPaused
from taskyard.model.states import State
from taskyard.model.text import plural


def pause(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    """Freeze those of these tasks that run, and return how many. The tasks of a --nodes job are paused together."""
    return 0 if job.kind.is_long_running else _set_paused(cluster, job, spans, paused=True)


def unpause(cluster: ClusterState, job: Job, spans: list[Span]) -> int:
    """Let those of these tasks that are paused go on, and return how many."""
    return _set_paused(cluster, job, spans, paused=False)


def _set_paused(cluster: ClusterState, job: Job, spans: list[Span], *, paused: bool) -> int:
    """Change the tasks' statuses, and tell their workers."""
    changed = 0
    for sent in list(pending.with_workers(cluster, job, task_control.extent(job, spans))):
        allocation, new = sent.assignment.allocation, task_status.with_pause(sent.status, paused)
        if new == sent.status or (paused and allocation.worker.outdated):
            continue
        cluster.put(job, sent.start, sent.stop, sent.status, new)
        changed += sent.stop - sent.start
        for position in range(sent.start, sent.stop):
            cluster.send(allocation.worker, SetPaused((sent.assignment.id, position), paused))
        cluster.changed_allocations[allocation.id] = allocation  # a backlog must not wait behind a paused task
    return changed


def reconcile(cluster: ClusterState, worker: Worker, frozen: Collection[Key]) -> None:
    """Tell a returning worker of each pause and release that it has missed. It has `frozen` these attempts."""
    wanted = {
        key
        for allocation in worker.allocations.values()
        if State.PAUSED in allocation.job.counts
        for key in allocation.running
        if (status := allocation.job.tasks.at(key[1])).paused and status.assignment == key[0]
    }
    for key in sorted(wanted.symmetric_difference(frozen)):
        cluster.send(worker, SetPaused(key, key in wanted))


def remarks(cluster: ClusterState, job: Job, spans: list[Span]) -> tuple[list[str], list[str]]:
    """Return the notices and the problems to tell a user who has just paused these tasks."""
    if job.kind.is_long_running:
        kind, command = ("a service", "service stop") if job.kind.is_service else ("a context", "cancel")
        return [], [f"job {job.id} is {kind}, which cannot be paused. To free its resources, use `taskyard {command}`."]
    notices, problems = [], []
    for sent in pending.with_workers(cluster, job, spans):
        worker = sent.assignment.allocation.worker
        if sent.status.paused and not worker.connected:
            notices.append(f"worker {worker.name} does not answer, so its tasks are frozen only once it does")
        elif sent.status.state is State.RUNNING and worker.outdated:
            problems.append(f"worker {worker.name} runs a release that cannot pause tasks")
        elif sent.status.paused and job.config.task_configs[sent.status.task_config_index].time_limit_seconds:
            notices.append("the time limit keeps running during a pause")
    if waiting := task_control.count(job, spans, {State.WAITING}):
        notices.append(
            f"{plural(waiting, 'task')} of job {job.id} may still start; `taskyard hold {job.id}` stops that"
        )
    return notices, problems
