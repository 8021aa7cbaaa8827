"""The requests that the server makes of the core, for tests that have no server."""

from taskyard.core import dependencies, queues, steering, submission
from taskyard.core.job import Job
from taskyard.model import spec as specs
from taskyard.model.records import Need
from taskyard.model.spec import Ask, JobSpec

_KINDS = {"after": "after", "after_any": "after-any", "after_each": "after-each"}


def submit(yard, store, user="ann", **options):
    """A dependency is a job's id, or an id and a position."""
    needs = []
    for option, kind in _KINDS.items():
        if parent := options.pop(option, None):
            job, position = parent if isinstance(parent, tuple) else (parent, -1)
            needs.append(Need(0, job, kind, position))
    spec = JobSpec(command=["true"], **options)
    specs.check(spec)
    plan = specs.plan_of(spec, user)
    closed = {n.parent: Job(store.job_record(n.parent), saved=True) for n in needs if n.parent not in yard.jobs}
    return submission.submit(yard, plan, hold=spec.hold, needs=needs, closed=closed).id


def spans_of(job, position):
    return [(0, job.tasks.size)] if position is None else [(position, position + 1)]


def steer(yard, action, job_id, position=None, **options):
    job = yard.jobs.get(job_id)
    changed = action(yard, job, spans_of(job, position), **options) if job else 0
    dependencies.settle(yard)
    return changed


def update(yard, job_id, position=None, by_admin=False, **ask):
    if job_id in yard.jobs:
        revise = steering.revision(yard, yard.jobs[job_id], Ask(**ask), by_admin=by_admin)
        if "queue" in ask:
            queues.move(yard, job_id, ask["queue"])
        steer(yard, steering.update, job_id, position, revise=revise)


def _reopen(yard, store, job_id):
    family = store.with_dependents(job_id)
    records = [store.job_record(job) for job in family if job not in yard.jobs]
    for job in submission.reopen(yard, records, [job for job in family if job in yard.jobs]):
        yard.touch(job)


def requeue(yard, store, job_id, position=None, held=False):
    _reopen(yard, store, job_id)
    steer(yard, steering.check_requeue, job_id, position)
    steer(yard, steering.requeue, job_id, position, held=held)


def retry(yard, store, job_id, position=None, force=False, **ask):
    _reopen(yard, store, job_id)
    revise = steering.revision(yard, yard.jobs[job_id], Ask(**ask), by_admin=False)
    steer(yard, steering.check_retry, job_id, position, force=force)
    steer(yard, steering.retry, job_id, position, revise=revise)
