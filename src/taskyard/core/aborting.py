"""Rebuild the core after a bug, and fail the jobs that trigger it.

The bug can be anywhere in the handling of such a job. So a stored job is failed by rewriting its records, and it never
enters the new core.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from taskyard.core import dependencies, membership, stepping
from taskyard.core.job import Job
from taskyard.core.ledger import Worker
from taskyard.core.yard import Yard
from taskyard.model.records import Attempt, JobChange, JobRecord, LaneRecord, Outcome, Snapshot, Standing
from taskyard.model.spans import positions
from taskyard.model.states import UNFINISHED, Cause, State
from taskyard.model.wire import Ended, Recall


def rebuild(
    snapshot: Snapshot, now: float, errors: Mapping[int, str], connected: Iterable[Worker], seed: int = 0
) -> Yard:
    """Restore the core from the last commit, with the jobs in `errors` failed for those reasons.

    The `connected` workers of the previous core stay connected. They have heard nothing that is not in the
    snapshot, since the server sends messages only after a commit.
    """
    errors = dict(errors)
    for plan in (record.plan for record in snapshot.jobs):
        if plan.calls and plan.calls.context in errors:  # its calls cannot run without their context
            errors.setdefault(plan.id, errors[plan.calls.context])
    healthy = replace(
        snapshot,
        jobs=[record for record in snapshot.jobs if record.plan.id not in errors],
        lanes=[lane for lane in snapshot.lanes if lane.job not in errors],
    )
    yard = stepping.restore(healthy, now, seed)
    for worker in connected:
        _keep_connection(yard, worker)
    for record in snapshot.jobs:
        if error := errors.get(record.plan.id):
            for lane in snapshot.lanes:
                if lane.job == record.plan.id:
                    _stop_attempts(yard, record, lane, error)
            _tell_dependents(yard, _save_as_failed(yard, record, error))
    return yard


def fail_unplaced(yard: Yard, job: Job, error: str) -> None:
    """Fail a job that was submitted or reopened in this step, and so has nothing on any worker."""
    yard.change(job, [(0, job.tasks.size)], _failed)
    job.plan.internal_error, job.plan.accepting = error, False
    yard.contexts.pop(job.id, None)
    yard.touch_plan(job)


def _keep_connection(yard: Yard, old: Worker) -> None:
    """Copy what the previous core knew of a worker from its link, and not from the store."""
    worker = yard.ledger.workers.get(old.name)
    if worker and worker.record.journal_id == old.record.journal_id:
        worker.connected, worker.leaving, worker.outdated = True, old.leaving, old.outdated
        worker.load, worker.ends_at, worker.strays = old.load, old.ends_at, set(old.strays)
        yard.ledger.reconsider(worker)
        membership.watch_silence(yard, worker)


def _stop_attempts(yard: Yard, record: JobRecord, lane: LaneRecord, error: str) -> None:
    """Tell the worker to stop the lane's attempts. It takes no other work until those that run have ended."""
    worker, changes = yard.ledger.workers[lane.worker], yard.effects.changes
    tasks, cpus = Job(record, saved=True).tasks, record.plan.terms[lane.terms].shape.cpus
    changes.lanes[lane.id] = None
    for assignment, number, spans in lane.assignments:
        yard.send(worker, Recall(assignment, spans, stop=True))
        for position in positions(spans):
            if tasks.at(position).state is State.RUNNING:
                key = assignment, position
                end = Ended(key, Cause.INTERNAL_ERROR, None, None, detail=error)
                changes.attempts.append(Attempt(lane.job, key, number, lane.worker, cpus, (), None, end))
                worker.strays.add(key)
    yard.ledger.reconsider(worker)


def _save_as_failed(yard: Yard, record: JobRecord, error: str) -> Job:
    """Add the job's failure to this step's changes, and return the job as it will be stored."""
    plan, changes = record.plan, yard.effects.changes
    before = Job(record, saved=True)
    if not before.finished:
        plan.internal_error, plan.accepting = error, False
    kept: dict[int, Standing] = {}
    for start, stop, old in before.tasks.runs(0, before.tasks.size):
        if (plan.calls or plan.replicas) and old.state in UNFINISHED:
            changes.outcomes.append(Outcome(plan.id, start, stop, State.FAILED, error))
        if not kept or next(reversed(kept.values())) != _failed(old):
            kept[start] = _failed(old)
    job = Job(JobRecord(plan, list(kept.items()), record.needs), saved=True)
    runs = [(start, kept.get(start)) for start, _ in record.runs]
    changes.jobs.append(JobChange(plan.id, dict(job.counts), open=False, plan=plan, runs=runs, finished=True))
    return job


def _failed(old: Standing) -> Standing:
    if old.state in UNFINISHED:
        return Standing(State.FAILED, old.terms, old.attempts, gate=old.gate)
    return replace(old, assignment=0)  # its assignment is gone from the ledger


def _tell_dependents(yard: Yard, parent: Job) -> None:
    for child in yard.jobs.values():
        for need in child.needs:
            if need.parent == parent.id:
                dependencies.judge(yard, child, need, parent, [(0, parent.tasks.size)])
                yard.touch(child)  # one that has finished was in memory only for the sake of its parent
