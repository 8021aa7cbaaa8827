"""Work that a running task submits: what it inherits from that task, and which tasks may be waiting for it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core.job import Job
from taskyard.core.ledger import Lane, Worker
from taskyard.core.yard import Yard
from taskyard.model.records import Plan
from taskyard.model.selectors import parse_selectors
from taskyard.model.spec import JobSpec
from taskyard.model.wire import Key

Task = tuple[int, int]  # job and position


class Ancestor(NamedTuple):
    """An attempt of a task that submitted a job of calls, directly or through other calls."""

    task: Task
    lane: Lane
    key: Key


def inherit(yard: Yard, spec: JobSpec, plan: Plan, submitter: int | None) -> None:
    """Fill in what a new job takes over from the task that submits it.

    Calls and contexts go to that task's queue unless they name one, and the calls of a preemptible task are
    preemptible. No job of any kind may evict that task, which would only start again and submit the same job again.
    """
    task = _named_task(yard, spec.python.parent, plan.user) if spec.python and plan.calls else None
    parent = yard.jobs.get(task[0] if task else submitter or 0)
    if parent is None or parent.plan.user != plan.user:
        return
    is_preemptible = parent.plan.terms[0].shape.preemptible
    plan.never_evicts = tuple(each for each in parent.plan.never_evicts if each[0] in yard.jobs)
    if is_preemptible:
        plan.never_evicts += ((parent.id, yard.last_assignment),)
    if spec.python and spec.queue is None:
        plan.queue = parent.plan.queue
    if plan.calls:
        plan.calls.parent, plan.calls.elders = task, lineage(parent) if task else ()
        if is_preemptible:
            plan.terms = [replace(terms, shape=replace(terms.shape, preemptible=True)) for terms in plan.terms]


def share(yard: Yard, context: Job, plan: Plan) -> None:
    """Keep an open context from evicting one more task that has asked for it."""
    if plan.never_evicts:
        spared = dict(sorted(context.plan.never_evicts + plan.never_evicts))
        context.plan.never_evicts = tuple(each for each in spared.items() if each[0] in yard.jobs)
        yard.touch_plan(context)


def _named_task(yard: Yard, name: str | None, user: str) -> Task | None:
    """The task with this id, provided that its job is in memory and belongs to the user."""
    for selector in parse_selectors(name) if name else ():
        job = yard.jobs.get(selector.jobs) if isinstance(selector.jobs, int) else None
        if job and job.plan.user == user and (position := job.indexes.position(selector.index or 0)) is not None:
            return job.id, position
    return None


def lineage(job: Job) -> tuple[Task, ...]:
    """The task that submitted a job of calls, the task that submitted that one, and so on."""
    calls = job.plan.calls
    return (calls.parent, *calls.elders) if calls and calls.parent else ()


def ancestors(yard: Yard, job: Job) -> Iterator[Ancestor]:
    """The current attempts of the tasks in the job's lineage, nearest first.

    A replica has no CPUs, so where one has submitted calls while it loads, the call that waits for it stands in.
    """
    for task in lineage(job):
        if (parent := yard.jobs.get(task[0])) and (assignment := parent.tasks.at(task[1]).assignment):
            lane, key = yard.ledger.assignments[assignment].lane, (assignment, task[1])
            if not parent.plan.replicas:
                yield Ancestor(task, lane, key)
                continue
            for calling in [each for each in lane.worker.lanes.values() if each.replica == key and each.slots]:
                call = next(calling.attempt_keys())
                yield Ancestor((calling.lot.job.id, call[1]), calling, call)


def ancestors_on(yard: Yard, job: Job, worker: Worker) -> list[Ancestor]:
    """The ancestors on this worker, with any earlier attempt that was written off and still has its slot there."""
    found = {each.task: each for each in ancestors(yard, job) if each.lane.worker is worker}
    for task in lineage(job):
        if task not in found and (parent := yard.jobs.get(task[0])) and not parent.plan.replicas:
            lanes = (lane for lane in worker.lanes.values() if lane.lot.job is parent)
            for assignment in (each for lane in lanes for each in lane.assignments.values()):
                if task[1] in assignment.positions:
                    found[task] = Ancestor(task, assignment.lane, (assignment.id, task[1]))
    return list(found.values())


def may_evict(job: Job, lane: Lane, key: Key) -> bool:
    """False for an attempt that may have submitted the job, however indirectly.

    A command does not say which task submits it, so this spares all that their job had assigned at the time.
    """
    return not any(lane.lot.job.id == parent and key[0] <= last for parent, last in job.plan.never_evicts)


def spares_any(yard: Yard, job: Job) -> bool:
    """Whether a preemptible attempt that the job may not evict is still with a worker."""
    parents = ((yard.jobs.get(parent), last) for parent, last in job.plan.never_evicts)
    return any(
        assignment <= last
        for parent, last in parents
        if parent
        for lane in parent.lanes.values()
        for assignment in lane.assignments
    )
