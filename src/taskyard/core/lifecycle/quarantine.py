"""Quarantine a worker that cannot launch what other workers can, since it would fail a whole job in seconds."""

from collections.abc import Set
from functools import partial

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Worker
from taskyard.model.back_off import BackOff

_FAILURES = 3  # to launch one job, before a worker is suspected
_BACK_OFF = BackOff(first_seconds=60.0, longest_seconds=1800.0)


def launched(cluster: ClusterState, job: Job, worker: Worker) -> None:
    """Note that the worker has launched a task of the job, which shows that the job can be launched."""
    if worker.name not in job.launched_on:
        is_first = not job.launched_on
        job.launched_on.difference_update(cluster.ledger.departed(job.launched_on))
        job.launched_on.add(worker.name)
        job.launch_failures.pop(worker.name, None)
        if is_first and job.launch_failures:
            _quarantine(cluster, job, failing_to_launch(job))


def failing_to_launch(job: Job) -> list[str]:
    """Name the workers that have failed to launch several tasks of the job, and have launched none."""
    return [name for name, failures in job.launch_failures.items() if failures >= _FAILURES]


def launch_failed(cluster: ClusterState, job: Job, worker: Worker) -> None:
    """Count a failure to launch a task of the job, unless this worker has launched one before."""
    if worker.name in job.launched_on:
        return
    for name in cluster.ledger.departed(job.launch_failures):
        del job.launch_failures[name]
    failures = job.launch_failures[worker.name] = job.launch_failures.get(worker.name, 0) + 1
    if job.launched_on and failures >= _FAILURES:
        _quarantine(cluster, job, [worker.name])


def _quarantine(cluster: ClusterState, job: Job, names: list[str]) -> None:
    """Quarantine these workers, which keep failing to launch a job that another has launched."""
    for name in names:
        del job.launch_failures[name]
        worker = cluster.ledger.workers.get(name)
        if worker is None or worker.quarantine:
            continue
        if not job.config.by_admin and worker.record.ownership.user not in ("", job.user):
            # The cause may be that user's own, such as a missing account, and must not cost the others their worker.
            user = job.user
            cluster.ledger.shun(worker, worker.shunned | {user})
            ends_at = cluster.now + _BACK_OFF.first_seconds
            cluster.timers.set(("shun", name, user), ends_at, partial(_readmit, cluster, worker, {user}))
        else:
            worker.quarantine = f"it could not launch job {job.id}, which other workers can"
            seconds = _BACK_OFF.seconds(worker.quarantines)
            worker.quarantines += 1
            cluster.ledger.reconsider(worker)
            cluster.timers.set(("quarantine", name), cluster.now + seconds, partial(lift, cluster, worker))


def lift(cluster: ClusterState, worker: Worker) -> None:
    """End a worker's quarantine, for all users."""
    worker.quarantine = ""
    _readmit(cluster, worker, worker.shunned)


def cancel_timers(cluster: ClusterState, worker: Worker) -> None:
    """Drop the timers that would end the quarantine of a worker that has left."""
    cluster.timers.cancel(("quarantine", worker.name))
    for user in worker.shunned:
        cluster.timers.cancel(("shun", worker.name, user))


def _readmit(cluster: ClusterState, worker: Worker, users: Set[str]) -> None:
    """Let a worker take these users' tasks again, if it is still in the cluster."""
    if cluster.ledger.workers.get(worker.name) is worker:
        cluster.ledger.shun(worker, worker.shunned - users)
