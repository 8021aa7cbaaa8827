"""Work that a running task submits: what it inherits from that task, and which tasks may be waiting for it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.ledger import Allocation, Worker
from taskyard.model.command.spec import JobSpec
from taskyard.model.records import JobConfig
from taskyard.model.selectors import parse_selectors
from taskyard.model.wire import Key

Task = tuple[int, int]  # job and position


class Ancestor(NamedTuple):
    """An attempt of a task that submitted a job of calls, directly or through other calls."""

    task: Task
    allocation: Allocation
    key: Key


def inherit(cluster: ClusterState, spec: JobSpec, config: JobConfig, submitter: int | None) -> None:
    """Fill in what a new job takes over from the task that submits it.

    Calls and contexts go to that task's queue unless they name one, and the calls of a preemptible task are
    preemptible. No job of any kind may evict that task, which would only start again and submit the same job again.
    """
    task = _named_task(cluster, spec.python.parent, config.user) if spec.python and config.calls else None
    parent = cluster.jobs.get(task[0] if task else submitter or 0)
    if parent is None or parent.config.user != config.user:
        return
    is_preemptible = parent.config.task_configs[0].request.preemptible
    config.never_evicts = tuple(each for each in parent.config.never_evicts if each[0] in cluster.jobs)
    if is_preemptible:
        config.never_evicts += ((parent.id, cluster.last_assignment),)
    if spec.python and spec.queue is None:
        config.queue = parent.config.queue
    if config.calls:
        config.calls.parent, config.calls.elders = task, lineage(parent) if task else ()
        if is_preemptible:
            config.task_configs = [
                replace(task_config, request=replace(task_config.request, preemptible=True))
                for task_config in config.task_configs
            ]


def share(cluster: ClusterState, context: Job, config: JobConfig) -> None:
    """Keep an open context from evicting one more task that has asked for it."""
    if config.never_evicts:
        spared = dict(sorted(context.config.never_evicts + config.never_evicts))
        context.config.never_evicts = tuple(each for each in spared.items() if each[0] in cluster.jobs)
        cluster.touch_config(context)


def _named_task(cluster: ClusterState, name: str | None, user: str) -> Task | None:
    """The task with this id, provided that its job is in memory and belongs to the user."""
    for selector in parse_selectors(name) if name else ():
        job = cluster.jobs.get(selector.jobs) if isinstance(selector.jobs, int) else None
        if job and job.config.user == user and (position := job.indexes.position(selector.index or 0)) is not None:
            return job.id, position
    return None


def lineage(job: Job) -> tuple[Task, ...]:
    """The task that submitted a job of calls, the task that submitted that one, and so on."""
    calls = job.config.calls
    return (calls.parent, *calls.elders) if calls and calls.parent else ()


def ancestors(cluster: ClusterState, job: Job) -> Iterator[Ancestor]:
    """The current attempts of the tasks in the job's lineage, nearest first.

    A replica has no CPUs, so where one has submitted calls while it loads, the call that waits for it stands in.
    """
    for task in lineage(job):
        if (parent := cluster.jobs.get(task[0])) and (assignment := parent.tasks.at(task[1]).assignment):
            allocation, key = cluster.ledger.assignments[assignment].allocation, (assignment, task[1])
            if not parent.config.replicas:
                yield Ancestor(task, allocation, key)
                continue
            for calling in [
                each for each in allocation.worker.allocations.values() if each.replica == key and each.slots
            ]:
                call = next(calling.attempt_keys())
                yield Ancestor((calling.group.job.id, call[1]), calling, call)


def ancestors_on(cluster: ClusterState, job: Job, worker: Worker) -> list[Ancestor]:
    """The ancestors on this worker, with any earlier attempt that was written off and still has its slot there."""
    found = {each.task: each for each in ancestors(cluster, job) if each.allocation.worker is worker}
    for task in lineage(job):
        if task not in found and (parent := cluster.jobs.get(task[0])) and not parent.config.replicas:
            allocations = (allocation for allocation in worker.allocations.values() if allocation.group.job is parent)
            for assignment in (each for allocation in allocations for each in allocation.assignments.values()):
                if task[1] in assignment.positions:
                    found[task] = Ancestor(task, assignment.allocation, (assignment.id, task[1]))
    return list(found.values())


def may_evict(job: Job, allocation: Allocation, key: Key) -> bool:
    """False for an attempt that may have submitted the job, however indirectly.

    A command does not say which task submits it, so this spares all that their job had assigned at the time.
    """
    return not any(allocation.group.job.id == parent and key[0] <= last for parent, last in job.config.never_evicts)


def spares_any(cluster: ClusterState, job: Job) -> bool:
    """Whether a preemptible attempt that the job may not evict is still with a worker."""
    parents = ((cluster.jobs.get(parent), last) for parent, last in job.config.never_evicts)
    return any(
        assignment <= last
        for parent, last in parents
        if parent
        for allocation in cluster.ledger.allocations_of(parent).values()
        for assignment in allocation.assignments
    )
