"""How jobs enter the core's memory, and leave it."""

from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from taskyard.core import ageing, contexts, dependencies, queues
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.errors import BadInput, Forbidden
from taskyard.model.indexes import parse_indexes
from taskyard.model.records import JobRecord, Need, Plan, Standing, Verdict
from taskyard.model.states import State

_FIRST_BACK_OFF_SECONDS = 1.0
_LONGEST_BACK_OFF_SECONDS = 300.0


def submit(
    yard: Yard, plan: Plan, *, hold: bool = False, needs: Iterable[Need] = (), closed: Mapping[int, Job] | None = None
) -> Job:
    """Give the plan the next id. `closed` has the parents that are no longer in memory.

    A need whose parent is in neither has been pruned, and comes with its verdict.
    """
    queues.admit(yard, plan.queue, plan.user)
    plan.terms = [queues.under_rules(yard, plan.queue, terms) for terms in plan.terms]
    plan.terms = [replace(terms, shape=replace(terms.shape, user=plan.user)) for terms in plan.terms]
    if plan.replicas:  # a queue's time limit is for each call, and not for the runner that they share
        plan.terms = [replace(terms, time_limit_seconds=None) for terms in plan.terms]
    if plan.calls and plan.calls.context is not None:
        if (context := yard.contexts.get(plan.calls.context)) is None:
            raise BadInput(f"job {plan.calls.context} is no open context. Submit the context again.")
        if context.plan.user != plan.user:
            raise Forbidden(f"context {context.id} belongs to {context.plan.user}. Submit one of your own.")
    closed = closed or {}
    needs = list(needs)
    parents = [yard.jobs.get(need.parent) or closed.get(need.parent) for need in needs]
    gate = Verdict.MET
    for need, parent in zip(needs, parents, strict=True):
        if need.kind == "after-each" and parent:
            _check_indexes(plan, parent)
            gate = Verdict.PENDING
    plan.id = yard.last_job = yard.last_job + 1
    for need in needs:
        need.job = plan.id
    first = Standing(State.HELD if hold else State.WAITING, held=hold, gate=gate)
    job = yard.jobs[plan.id] = Job(JobRecord(plan, [] if plan.accepting else [(0, first)], needs), saved=False)
    ageing.begin_day(yard, job)
    if plan.terms[0].shape.gpu_count:
        yard.learn_shape(job.lot(0).shape, job.tasks.size)
    contexts.register(yard, job)
    yard.effects.changes.needs += needs
    for need, parent in zip(needs, parents, strict=True):
        if parent:
            dependencies.judge(yard, job, need, parent, [(0, parent.tasks.size)])
        if parent and parent.id in yard.jobs:
            dependencies.watch(parent, need)
    yard.touch(job)
    dependencies.settle(yard)
    return job


def _check_indexes(plan: Plan, parent: Job) -> None:
    if parent.plan.calls or parent.plan.replicas:
        raise BadInput(
            f"--after-each: job {parent.id} is one of Python calls, which have no fixed indexes. Use --after."
        )
    indexes = parse_indexes(plan.indexes)
    if not indexes.same_as(parent.indexes):
        for index in indexes:
            if parent.indexes.position(index) is None:
                raise BadInput(f"--after-each: job {parent.id} has no task {index}. Give this job the same indexes.")


def reopen(yard: Yard, records: Iterable[JobRecord], open_dependents: Iterable[int] = ()) -> list[Job]:
    """Take saved jobs back into memory.

    With a job must come those of its dependents that have not succeeded: as records, or by id if they are open.
    """
    jobs = [Job(record, saved=True) for record in records]
    yard.jobs.update((job.id, job) for job in jobs)
    for job in [*jobs, *(yard.jobs[each] for each in open_dependents)]:
        for need in job.needs:
            if parent := yard.jobs.get(need.parent):
                dependencies.watch(parent, need)
    for job in jobs:
        ageing.begin_day(yard, job)
        contexts.register(yard, job)
        for start, stop, standing in job.tasks.runs(0, job.tasks.size):
            if standing.backing_off:
                back_off(yard, job, start, stop, standing.failures)
        yard.requeue(job)
    queues.move_from_removed(yard, [job.id for job in jobs])
    return jobs


def back_off(yard: Yard, job: Job, start: int, stop: int, failures: int) -> None:
    """Set a timer for the end of the pause that these tasks, which stand alike, have just begun.

    The timer is for the pause after one attempt, so a later pause of some of the tasks neither replaces it nor is
    ended by it.
    """
    seconds = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_BACK_OFF_SECONDS)
    pause = job.id, start, stop, job.tasks.at(start).attempts
    yard.timers.set(("back-off", *pause), yard.now + seconds, partial(_end_back_off, yard, *pause))


def _end_back_off(yard: Yard, job_id: int, start: int, stop: int, attempts: int) -> None:
    def rule(old: Standing) -> Standing:
        return replace(old, backing_off=False) if old.attempts == attempts else old

    if job := yard.jobs.get(job_id):
        yard.change(job, [(start, stop)], rule)


def closable(yard: Yard) -> dict[int, Job]:
    """The jobs that nothing but a request can change any more."""
    closing: dict[int, Job] = {}
    candidates = list(yard.changed_jobs.values())
    while candidates:
        job = candidates.pop()
        if job.lanes or job.slots or not job.finished or job.id in closing:
            continue
        restorable = job.verdict is not Verdict.MET
        if restorable and any(need.parent in yard.jobs and need.parent not in closing for need in job.needs):
            continue
        closing[job.id] = job
        candidates += (yard.jobs[child] for child in dependencies.children(job))
    return closing


def close(yard: Yard, job: Job) -> None:
    dependencies.unwatch(yard, job)
    contexts.unregister(yard, job)
    del yard.jobs[job.id]
    yard.waiting_since.pop(job.id, None)
    yard.rerouted.pop(job.id, None)
