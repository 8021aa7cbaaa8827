"""Find the running tasks that submitted a job, directly or not. They may be waiting for it, so it treats them apart."""

from collections.abc import Iterator
from typing import NamedTuple

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.kind import Task
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.messages.wire import Key


class Ancestor(NamedTuple):
    """An attempt of a task that submitted a job of calls, directly or through other calls."""

    task: Task
    allocation: Allocation  # in which the attempt has its slot
    key: Key  # of the attempt


def ancestors(cluster: ClusterState, job: Job) -> Iterator[Ancestor]:
    """Yield the current attempts of the tasks in the job's lineage, nearest first.

    A replica has no CPUs, so where one has submitted calls while it loads, the call that waits for it stands in.
    """
    for task in job.kind.lineage:
        parent = cluster.jobs.get(task[0])
        if parent is None or not (assignment := parent.tasks.at(task[1]).assignment):
            continue
        allocation, key = cluster.ledger.assignments[assignment].allocation, (assignment, task[1])
        if parent.kind.runs_as != "replica":
            yield Ancestor(task, allocation, key)
            continue
        served = [each for each in allocation.worker.allocations.values() if each.replica == key and each.slots]
        for calling in served:
            call = next(calling.attempt_keys())
            yield Ancestor((calling.job.id, call[1]), calling, call)


def ancestors_on(cluster: ClusterState, job: Job, worker: Worker) -> list[Ancestor]:
    """Return the job's ancestors on this worker, with any earlier attempt that was written off but keeps its slot."""
    found = {each.task: each for each in ancestors(cluster, job) if each.allocation.worker is worker}
    for task in job.kind.lineage:
        if task not in found and (parent := cluster.jobs.get(task[0])) and parent.kind.runs_as != "replica":
            allocations = (allocation for allocation in worker.allocations.values() if allocation.job is parent)
            for assignment in (each for allocation in allocations for each in allocation.assignments.values()):
                if task[1] in assignment.positions:
                    found[task] = Ancestor(task, assignment.allocation, (assignment.id, task[1]))
    return list(found.values())


def may_evict(job: Job, allocation: Allocation, key: Key) -> bool:
    """Return whether the job may preempt this attempt. It may not if the attempt may have submitted it.

    A command does not say which task submits it, so this spares all that their job had assigned at the time.
    """
    return not any(allocation.job.id == parent and key[0] <= last for parent, last in job.config.never_evicts)


def spares_any(cluster: ClusterState, job: Job) -> bool:
    """Return whether a preemptible attempt that the job may not preempt is still with a worker."""
    return any(
        assignment <= last
        for parent, last in job.config.never_evicts
        if parent in cluster.jobs
        for allocation in cluster.ledger.allocations_of(cluster.jobs[parent]).values()
        for assignment in allocation.assignments
    )
