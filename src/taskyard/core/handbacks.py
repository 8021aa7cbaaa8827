"""Notice a task that workers keep handing back for no reason, which would otherwise be assigned for ever.

Only a bug can cause that. Workers also hand tasks back in the ordinary course of things, and none of those may count.
"""

from taskyard.core import admission
from taskyard.core.job import Job
from taskyard.core.ledger import Assignment, Worker
from taskyard.core.yard import Yard
from taskyard.model.spans import Span, positions
from taskyard.model.wire import Report

_MOST_HANDBACKS = 10


def count(yard: Yard, assignment: Assignment, spans: list[Span], news: Report) -> list[int]:
    """Count the tasks that this report hands back without cause. Returns those that have reached the limit."""
    if _is_ordinary(yard, assignment, news):
        return []
    # What a worker has no time for, such as the rest of a batch of calls, always follows an attempt that it did start.
    refused = [part for span in spans if span[0] == assignment.first for part in assignment.positions.within(*span)]
    job = assignment.lane.lot.job
    counts = job.handbacks = job.handbacks or {}
    for position in positions(refused):
        counts[_key(job, position)] = counts.get(_key(job, position), 0) + 1
    return [position for position in positions(refused) if counts[_key(job, position)] >= _MOST_HANDBACKS]


def forget(job: Job, position: int) -> None:
    """Begin the count anew, since an attempt of this task has ended."""
    if job.handbacks:
        job.handbacks.pop(_key(job, position), None)


def _key(job: Job, position: int) -> int:
    """A replica that is handed back is replaced by a new task, so all those of a context share one count."""
    return 0 if job.plan.replicas else position


def detail(worker: Worker) -> str:
    return (
        f"internal error: it was handed back unstarted {_MOST_HANDBACKS} times in a row, last by worker {worker.name}."
        " This is a bug in Taskyard, and that worker's log may say more"
    )


def _is_ordinary(yard: Yard, assignment: Assignment, news: Report) -> bool:
    """Whether the server asked for tasks back, or the worker or the replica of a call is in no state to run them."""
    lane = assignment.lane
    worker, load = lane.worker, news.load or lane.worker.load
    is_unwilling = news.leaving or worker.leaving or not worker.connected
    if assignment.was_recalled or (is_unwilling and not lane.borrowed):  # a loan is taken in any state
        return True
    if load and (admission.is_short_of_disk(load, yard.settings) or (lane.gpus and load.gpu_faults)):
        return True
    if lane.replica is None:
        return False
    holder = yard.ledger.assignments.get(lane.replica[0])
    return holder is None or holder.was_recalled or lane.replica[1] not in holder.positions
