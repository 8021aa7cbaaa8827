"""Rebuild the core after a bug, and fail the jobs that trigger it.

The bug can be anywhere in the handling of such a job. So a stored job is failed by rewriting its records, and it never
enters the new core.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from taskyard.core.kinds import call_inputs, catalog
from taskyard.core.lifecycle import dependencies, worker_loss
from taskyard.core.scheduling import stepping
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Worker
from taskyard.model import task_status
from taskyard.model.addressing.spans import positions
from taskyard.model.messages.wire import Ended, Recall
from taskyard.model.records import AllocationRecord, Attempt, JobChange, JobRecord, Outcome, Snapshot
from taskyard.model.states import STARTED, UNFINISHED, Cause, State
from taskyard.model.task_status import TaskStatus


def rebuild(
    snapshot: Snapshot, now: float, errors: Mapping[int, str], connected: Iterable[Worker], seed: int = 0
) -> ClusterState:
    """Restore the core from the last commit, with the jobs in `errors` failed for those reasons.

    The `connected` workers of the previous core stay connected. They have heard nothing that is not in the
    snapshot, since the server sends messages only after a commit.
    """
    errors = dict(errors)
    for config in (record.config for record in snapshot.jobs):
        server = catalog.kind_for(config).server_of(config)
        if server is not None and server in errors:  # calls cannot run without their context
            errors.setdefault(config.id, errors[server])
    jobs = [record for record in snapshot.jobs if record.config.id not in errors]
    allocations = [allocation for allocation in snapshot.allocations if allocation.job not in errors]
    cluster = stepping.restore(replace(snapshot, jobs=jobs, allocations=allocations), now, seed)
    for worker in connected:
        _keep_connection(cluster, worker)
    for record in snapshot.jobs:
        if error := errors.get(record.config.id):
            for allocation in snapshot.allocations:
                if allocation.job == record.config.id:
                    _stop_attempts(cluster, record, allocation, error)
            job = _save_as_failed(cluster, record, error)
            _tell_dependents(cluster, job)
            call_inputs.give_up_on_unsent(cluster, job)
    return cluster


def fail_unplaced(cluster: ClusterState, job: Job, error: str) -> None:
    """Fail a job that was submitted or reopened in this step, and so has nothing on any worker."""
    cluster.change(job, [(0, job.tasks.size)], task_status.aborted)
    job.config.internal_error, job.config.accepting = error, False
    job.kind.on_abort()
    cluster.touch_config(job)


def _keep_connection(cluster: ClusterState, old: Worker) -> None:
    """Copy what the previous core knew of a worker from its link, and not from the store."""
    worker = cluster.ledger.workers.get(old.name)
    if worker and worker.record.journal_id == old.record.journal_id:
        worker.connected, worker.leaving, worker.outdated = True, old.leaving, old.outdated
        worker.awaited = False
        worker.load, worker.ends_at, worker.strays = old.load, old.ends_at, set(old.strays)
        cluster.ledger.reconsider(worker)
        worker_loss.watch_silence(cluster, worker)


def _stop_attempts(cluster: ClusterState, record: JobRecord, allocation: AllocationRecord, error: str) -> None:
    """Tell the worker to stop the allocation's attempts. It takes no other work until those that run have ended."""
    worker, changes = cluster.ledger.workers[allocation.worker], cluster.effects.changes
    tasks = Job(record, saved=True).tasks
    cpus = record.config.task_configs[allocation.task_config_index].request.cpus
    changes.allocations[allocation.id] = None
    for assignment, number, spans in allocation.assignments:
        cluster.send(worker, Recall(assignment, spans, stop=True))
        for position in positions(spans):
            if tasks.at(position).state in STARTED:
                key = assignment, position
                end = Ended(key, Cause.INTERNAL_ERROR, None, None, detail=error)
                changes.attempts.append(Attempt(allocation.job, key, number, allocation.worker, cpus, (), None, end))
                worker.strays.add(key)
    cluster.ledger.reconsider(worker)


def _save_as_failed(cluster: ClusterState, record: JobRecord, error: str) -> Job:
    """Add the job's failure to this step's changes, and return the job as it will be stored."""
    config, changes = record.config, cluster.effects.changes
    before = Job(record, saved=True)
    if not before.finished:
        config.internal_error, config.accepting = error, False
    kept: dict[int, TaskStatus] = {}
    for start, stop, old in before.tasks.runs(0, before.tasks.size):
        if catalog.kind_for(config).reports_outcomes and old.state in UNFINISHED:
            changes.outcomes.append(Outcome(config.id, start, stop, State.FAILED, error))
        new = task_status.aborted(old)
        if not kept or next(reversed(kept.values())) != new:  # equal neighbours share one run
            kept[start] = new
    job = Job(JobRecord(config, list(kept.items()), record.depends_on), saved=True)
    runs = [(start, kept.get(start)) for start, _ in record.runs]
    change = JobChange(config.id, dict(job.counts), False, config, runs, finished=True, notifies=config.notifies)
    changes.jobs.append(change)
    return job


def _tell_dependents(cluster: ClusterState, parent: Job) -> None:
    """Evaluate again every dependency on a job that has just been failed in the store."""
    for child in cluster.jobs.values():
        for dependency in child.depends_on:
            if dependency.parent == parent.id:
                dependencies.evaluate(cluster, child, dependency, parent, [(0, parent.tasks.size)])
                cluster.touch(child)  # one that has finished was in memory only for the sake of its parent
