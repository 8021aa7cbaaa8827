"""A worker that cannot launch what others can would otherwise fail a whole job in seconds."""

from collections.abc import Set
from functools import partial

from taskyard.core.job import Job
from taskyard.core.ledger import Worker
from taskyard.core.yard import Yard

_FAILURES = 3
_FIRST_SECONDS = 60.0
_LONGEST_SECONDS = 1800.0


def launched(yard: Yard, job: Job, worker: Worker) -> None:
    if job.launch_failures.get(worker.name) != 0:
        job.launch_failures[worker.name] = 0
        _judge(yard, job)


def has_launched(job: Job, worker: Worker) -> bool:
    return job.launch_failures.get(worker.name) == 0


def failing_to_launch(job: Job) -> list[str]:
    """Name the workers that have failed to launch several tasks of the job, and have launched none."""
    return [name for name, failures in job.launch_failures.items() if failures >= _FAILURES]


def launch_failed(yard: Yard, job: Job, worker: Worker) -> None:
    failures = job.launch_failures.get(worker.name)
    if failures != 0:
        job.launch_failures[worker.name] = (failures or 0) + 1
        _judge(yard, job)


def _judge(yard: Yard, job: Job) -> None:
    for name in yard.ledger.departed(job.launch_failures):
        del job.launch_failures[name]
    failing = failing_to_launch(job)
    if not failing or 0 not in job.launch_failures.values():
        return
    for name in failing:
        del job.launch_failures[name]
        if (worker := yard.ledger.workers.get(name)) is None or worker.quarantine:
            continue
        if not job.plan.by_admin and worker.record.belonging.user not in ("", job.plan.user):
            # The cause may be that user's own, such as a missing account, and must not cost the others their worker.
            user = job.plan.user
            yard.ledger.shun(worker, worker.shunned | {user})
            yard.timers.set(("shun", name, user), yard.now + _FIRST_SECONDS, partial(_readmit, yard, worker, {user}))
        else:
            worker.quarantine = f"it could not launch job {job.id}, which other workers can"
            seconds = min(_FIRST_SECONDS * 2 ** min(worker.quarantines, 10), _LONGEST_SECONDS)
            worker.quarantines += 1
            yard.ledger.reconsider(worker)
            yard.timers.set(("quarantine", name), yard.now + seconds, partial(lift, yard, worker))


def lift(yard: Yard, worker: Worker) -> None:
    worker.quarantine = ""
    _readmit(yard, worker, worker.shunned)


def cancel_timers(yard: Yard, worker: Worker) -> None:
    """Drop the timers that would end the quarantine of a worker that has left."""
    yard.timers.cancel(("quarantine", worker.name))
    for user in worker.shunned:
        yard.timers.cancel(("shun", worker.name, user))


def _readmit(yard: Yard, worker: Worker, users: Set[str]) -> None:
    if yard.ledger.workers.get(worker.name) is worker:
        yard.ledger.shun(worker, worker.shunned - users)
