"""Quarantine a worker that cannot launch what other workers can, since it would fail a whole job in seconds.

`Job.launch_failures` counts the failures on each worker. A count of 0 means that the worker has launched the job, and
stays 0.
"""

from collections.abc import Set
from functools import partial

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.ledger import Worker
from taskyard.model.back_off import BackOff

_FAILURES = 3  # to launch one job, before a worker is suspected
_BACK_OFF = BackOff(first_seconds=60.0, longest_seconds=1800.0)


def launched(cluster: ClusterState, job: Job, worker: Worker) -> None:
    """Note that the worker has launched a task of the job, which shows that the job can be launched."""
    if job.launch_failures.get(worker.name) != 0:
        job.launch_failures[worker.name] = 0
        if len(job.launch_failures) > 1:
            _quarantine_failing_workers(cluster, job)


def failing_to_launch(job: Job) -> list[str]:
    """Name the workers that have failed to launch several tasks of the job, and have launched none."""
    return [name for name, failures in job.launch_failures.items() if failures >= _FAILURES]


def launch_failed(cluster: ClusterState, job: Job, worker: Worker) -> None:
    """Count a failure to launch a task of the job, unless this worker has launched one before."""
    failures = job.launch_failures.get(worker.name)
    if failures != 0:
        job.launch_failures[worker.name] = (failures or 0) + 1
        _quarantine_failing_workers(cluster, job)


def _quarantine_failing_workers(cluster: ClusterState, job: Job) -> None:
    """Quarantine the workers that keep failing to launch the job, provided that another has launched it."""
    for name in cluster.ledger.departed(job.launch_failures):
        del job.launch_failures[name]
    failing = failing_to_launch(job)
    if not failing or 0 not in job.launch_failures.values():
        return
    for name in failing:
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
