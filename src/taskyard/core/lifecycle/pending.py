"""Find the requests that are saved but that a worker has yet to carry out, and those that came too late.

A task that is with a worker does not change when the server says so, but when the worker reports that it has.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Assignment
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.api import Pending
from taskyard.model.states import State
from taskyard.model.task_status import Assigned, TaskStatus

Action = Literal["cancel", "hold", "requeue", "update"]


@dataclass(frozen=True, slots=True)
class Sent:
    """Neighbouring tasks of one assignment, and the status that they had at some moment."""

    assignment: Assignment
    start: int  # the first position
    stop: int  # one past the last
    status: TaskStatus

    @property
    def job(self) -> Job:
        return self.assignment.allocation.job


def with_workers(cluster: ClusterState, job: Job, spans: list[Span]) -> Iterator[Sent]:
    """Yield those of the tasks whose latest attempt a worker has, or may have."""
    if spans == [(0, job.tasks.size)]:  # a large job has far fewer attempts out than it has tasks
        allocations = cluster.ledger.allocations_of(job).values()
        assignments = (each for allocation in allocations for each in allocation.assignments.values())
        spans = list(Spans(sorted(span for each in assignments for span in each.positions)))
    for start, stop, status in job.tasks.runs_in(spans):
        if status.assignment:
            yield Sent(cluster.ledger.assignments[status.assignment], start, stop, status)


def changed_since(before: Iterable[Sent]) -> list[Sent]:
    """Return those of the tasks that have changed and are still with the same worker, with their new status."""
    return [
        Sent(sent.assignment, start, stop, status)
        for sent in before
        for start, stop, status in sent.job.tasks.runs(sent.start, sent.stop)
        if status != sent.status and status.assignment == sent.assignment.id
    ]


def _awaited_action(sent: Sent) -> tuple[Action, int] | None:
    """Return what the worker has been asked to do to the tasks and to how many of them, or None if nothing."""
    status, allocation = sent.status, sent.assignment.allocation
    count = sent.stop - sent.start
    if status.is_being_cancelled:
        return "cancel", count
    if status.pending.requeues:
        return "requeue", count
    if isinstance(status, Assigned) and not sent.job.kind.starts_together:
        if status.held:
            return "hold", count
        if status.task_config_index != allocation.group.number:
            return "update", count
    unsent = allocation.worker.unsent_limits
    if unsent and (count := sum((sent.assignment.id, each) in unsent for each in range(sent.start, sent.stop))):
        return "update", count
    return None


def of_job(cluster: ClusterState, job: Job, spans: list[Span]) -> list[Pending]:
    """List what workers have yet to do to these tasks, by action and worker."""
    counts: Counter[tuple[Action, str, bool]] = Counter()
    for sent in with_workers(cluster, job, spans):
        if awaited := _awaited_action(sent):
            action, tasks = awaited
            counts[action, sent.assignment.allocation.worker.name, _is_stopping(sent)] += tasks
    return [
        Pending(action=action, job=job.id, tasks=tasks, worker=worker, stopping=stopping)
        for (action, worker, stopping), tasks in counts.items()
    ]


def _is_stopping(sent: Sent) -> bool:
    """Whether the tasks run on a connected worker, which is therefore already acting on the request."""
    return sent.assignment.allocation.worker.connected and sent.status.state is State.RUNNING


def is_answer_due(cluster: ClusterState, job: Job, spans: list[Span], *, stops_too: bool) -> bool:
    """Whether a connected worker has yet to give back a task or, with `stops_too`, to end a cancelled one."""
    reachable = (sent for sent in with_workers(cluster, job, spans) if sent.assignment.allocation.worker.connected)
    asked = (sent.status for sent in reachable if _awaited_action(sent))
    return any(status.state is State.WAITING or (stops_too and status.cancel_requested) for status in asked)


def count_unchanged(requested: Iterable[Sent]) -> tuple[int, int]:
    """Count the tasks whose worker has not answered a request, and those for which the request came too late."""
    unanswered = late = 0
    for sent in requested:
        if _awaited_action(sent) is None:
            continue
        for start, stop, status in sent.job.tasks.runs(sent.start, sent.stop):
            now = Sent(sent.assignment, start, stop, status)
            if status.assignment == sent.assignment.id and _awaited_action(now):
                if not _is_stopping(now):
                    unanswered += stop - start
            elif sent.status.cancel_requested:
                if status.state is State.SUCCEEDED:
                    late += stop - start
            elif _needed_recall(sent):
                given_back = sum(b - a for a, b in Spans(sent.assignment.given_back).within(start, stop))
                late += stop - start - given_back
    return unanswered, late


def _needed_recall(sent: Sent) -> bool:
    """Whether the request works only on a task that has not started. A new time limit also works on one that has."""
    status = sent.status
    old = sent.assignment.allocation.group.task_config
    if status.state is not State.WAITING or status.pending.requeues:
        return False
    new = replace(sent.job.config.task_configs[status.task_config_index], time_limit_seconds=old.time_limit_seconds)
    return status.held or status.pending.cancels_unstarted or new != old
