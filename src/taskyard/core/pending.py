"""Find the requests that are saved but that a worker has yet to carry out, and those that came too late.

A task that is with a worker does not change when the server says so, but when the worker reports that it has.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from taskyard.core.job import Job
from taskyard.core.ledger import Assignment
from taskyard.core.yard import Yard
from taskyard.model.api import Pending
from taskyard.model.records import Standing
from taskyard.model.spans import Span, Spans
from taskyard.model.states import State

Action = Literal["cancel", "hold", "requeue", "update"]


@dataclass(frozen=True, slots=True)
class Sent:
    """Neighbouring tasks of one assignment, and how they stood at some moment."""

    assignment: Assignment
    start: int
    stop: int
    standing: Standing

    @property
    def job(self) -> Job:
        return self.assignment.lane.lot.job


def with_workers(yard: Yard, job: Job, spans: list[Span]) -> Iterator[Sent]:
    """The tasks whose latest attempt a worker has, or may have."""
    if spans == [(0, job.tasks.size)]:  # a large job has far fewer attempts out than it has tasks
        assignments = (each for lane in job.lanes.values() for each in lane.assignments.values())
        spans = list(Spans(sorted(span for each in assignments for span in each.positions)))
    for start, stop, standing in job.tasks.runs_in(spans):
        if standing.assignment:
            yield Sent(yard.ledger.assignments[standing.assignment], start, stop, standing)


def changed_since(before: Iterable[Sent]) -> list[Sent]:
    """Those of the tasks that have changed and are still with the same worker, as they stand now."""
    return [
        Sent(sent.assignment, start, stop, standing)
        for sent in before
        for start, stop, standing in sent.job.tasks.runs(sent.start, sent.stop)
        if standing != sent.standing and standing.assignment == sent.assignment.id
    ]


def _awaited(sent: Sent) -> tuple[Action, int] | None:
    """What the worker has been asked to do to the tasks, and to how many of them."""
    standing, lane, count = sent.standing, sent.assignment.lane, sent.stop - sent.start
    if standing.cancel or standing.cancel_unstarted:
        return "cancel", count
    if standing.requeue:
        return "requeue", count
    if standing.out and standing.state is State.WAITING and not sent.job.nodes:
        if standing.held:
            return "hold", count
        if standing.terms != lane.lot.number:
            return "update", count
    unsent = lane.worker.unsent_limits
    if unsent and (count := sum((sent.assignment.id, each) in unsent for each in range(sent.start, sent.stop))):
        return "update", count
    return None


def of_job(yard: Yard, job: Job, spans: list[Span]) -> list[Pending]:
    """What workers have yet to do to these tasks, by action and worker."""
    counts: Counter[tuple[Action, str, bool]] = Counter()
    for sent in with_workers(yard, job, spans):
        if awaited := _awaited(sent):
            counts[awaited[0], sent.assignment.lane.worker.name, _is_stopping(sent)] += awaited[1]
    return [
        Pending(action=action, job=job.id, tasks=tasks, worker=worker, stopping=stopping)
        for (action, worker, stopping), tasks in counts.items()
    ]


def _is_stopping(sent: Sent) -> bool:
    return sent.assignment.lane.worker.connected and sent.standing.state is State.RUNNING


def is_answer_due(yard: Yard, job: Job, spans: list[Span], *, stops_too: bool) -> bool:
    """Whether a connected worker has yet to give back a task or, with `stops_too`, to end a cancelled one."""
    return any(
        sent.assignment.lane.worker.connected
        and _awaited(sent)
        and (sent.standing.state is State.WAITING or (stops_too and sent.standing.cancel))
        for sent in with_workers(yard, job, spans)
    )


def count_unchanged(requested: Iterable[Sent]) -> tuple[int, int]:
    """Count the tasks whose worker has not answered a request, and those for which the request came too late."""
    unanswered = late = 0
    for sent in requested:
        if _awaited(sent) is None:
            continue
        for start, stop, standing in sent.job.tasks.runs(sent.start, sent.stop):
            now = Sent(sent.assignment, start, stop, standing)
            if standing.assignment == sent.assignment.id and _awaited(now):
                unanswered += 0 if _is_stopping(now) else stop - start
            elif sent.standing.cancel:
                late += stop - start if standing.state is State.SUCCEEDED else 0
            elif _needed_recall(sent):
                late += stop - start - sum(b - a for a, b in Spans(sent.assignment.given_back).within(start, stop))
    return unanswered, late


def _needed_recall(sent: Sent) -> bool:
    """Whether the request works only on a task that has not started. A new time limit also works on one that has."""
    standing, old = sent.standing, sent.assignment.lane.lot.terms
    if standing.state is not State.WAITING or standing.requeue:
        return False
    new = replace(sent.job.plan.terms[standing.terms], time_limit_seconds=old.time_limit_seconds)
    return standing.held or standing.cancel_unstarted or new != old
