"""Notice a task that workers keep handing back for no reason, which would otherwise be assigned for ever.

Only a bug can cause that. Workers also hand tasks back in the ordinary course of things, and none of those may count.
"""

from taskyard.core.policy import filters
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Assignment, Worker
from taskyard.model.addressing.spans import Span, positions
from taskyard.model.messages.wire import Report

_MOST_HANDBACKS = 10


def count_refusals(cluster: ClusterState, assignment: Assignment, spans: list[Span], report: Report) -> list[int]:
    """Count the tasks that this report hands back without cause, and return those that have reached the limit."""
    if _is_ordinary(cluster, assignment, report):
        return []
    # What a worker has no time for, such as the rest of a batch of calls, always follows an attempt that it did start.
    refused = [part for span in spans if span[0] == assignment.first for part in assignment.positions.within(*span)]
    job = assignment.allocation.job
    counts = job.handbacks = job.handbacks or {}
    for position in positions(refused):
        counts[_key(job, position)] = counts.get(_key(job, position), 0) + 1
    return [position for position in positions(refused) if counts[_key(job, position)] >= _MOST_HANDBACKS]


def forget(job: Job, position: int) -> None:
    """Reset a task's count of hand-backs, since one of its attempts has ended."""
    if job.handbacks:
        job.handbacks.pop(_key(job, position), None)


def _key(job: Job, position: int) -> int:
    """Return the key under which a task's hand-backs are counted.

    A replica that is handed back is replaced by a new task, so all those of a context share one count.
    """
    return 0 if job.kind.is_long_running else position


def error_message(worker: Worker) -> str:
    """Return the reason that is shown for a task that was handed back too often."""
    return (
        f"internal error: it was handed back unstarted {_MOST_HANDBACKS} times in a row, last by worker {worker.name}."
        " This is a bug in Taskyard, and that worker's log may say more"
    )


def _is_ordinary(cluster: ClusterState, assignment: Assignment, report: Report) -> bool:
    """Whether a hand-back has a good cause: the server asked for it, or the worker or replica cannot run tasks."""
    allocation = assignment.allocation
    worker = allocation.worker
    load = report.load or worker.load
    is_unwilling = report.leaving or worker.leaving or not worker.connected
    if assignment.was_recalled or (is_unwilling and not allocation.borrowed):  # a loan is taken in any state
        return True
    if load and (filters.is_short_of_disk(load, cluster.settings) or (allocation.gpus and load.gpu_faults)):
        return True
    if allocation.replica is None:
        return False
    if (holder := cluster.ledger.assignment_of(allocation.replica)) is None:
        return True
    # The recall may have been for another replica in the same assignment.
    is_staying = allocation.replica in holder.allocation.running.keys() - holder.allocation.stopping
    return holder.was_recalled and not is_staying
