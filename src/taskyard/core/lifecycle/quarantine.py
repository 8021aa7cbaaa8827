"""A worker that cannot launch what others can would otherwise fail a whole job in seconds."""

from collections.abc import Set
from functools import partial

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.ledger import Worker

_FAILURES = 3
_FIRST_SECONDS = 60.0
_LONGEST_SECONDS = 1800.0


def launched(cluster: ClusterState, job: Job, worker: Worker) -> None:
    if job.launch_failures.get(worker.name) != 0:
        job.launch_failures[worker.name] = 0
        _judge(cluster, job)


def has_launched(job: Job, worker: Worker) -> bool:
    return job.launch_failures.get(worker.name) == 0


def failing_to_launch(job: Job) -> list[str]:
    """Name the workers that have failed to launch several tasks of the job, and have launched none."""
    return [name for name, failures in job.launch_failures.items() if failures >= _FAILURES]


def launch_failed(cluster: ClusterState, job: Job, worker: Worker) -> None:
    failures = job.launch_failures.get(worker.name)
    if failures != 0:
        job.launch_failures[worker.name] = (failures or 0) + 1
        _judge(cluster, job)


def _judge(cluster: ClusterState, job: Job) -> None:
    for name in cluster.ledger.departed(job.launch_failures):
        del job.launch_failures[name]
    failing = failing_to_launch(job)
    if not failing or 0 not in job.launch_failures.values():
        return
    for name in failing:
        del job.launch_failures[name]
        if (worker := cluster.ledger.workers.get(name)) is None or worker.quarantine:
            continue
        if not job.config.by_admin and worker.record.ownership.user not in ("", job.config.user):
            # The cause may be that user's own, such as a missing account, and must not cost the others their worker.
            user = job.config.user
            cluster.ledger.shun(worker, worker.shunned | {user})
            cluster.timers.set(
                ("shun", name, user), cluster.now + _FIRST_SECONDS, partial(_readmit, cluster, worker, {user})
            )
        else:
            worker.quarantine = f"it could not launch job {job.id}, which other workers can"
            seconds = min(_FIRST_SECONDS * 2 ** min(worker.quarantines, 10), _LONGEST_SECONDS)
            worker.quarantines += 1
            cluster.ledger.reconsider(worker)
            cluster.timers.set(("quarantine", name), cluster.now + seconds, partial(lift, cluster, worker))


def lift(cluster: ClusterState, worker: Worker) -> None:
    worker.quarantine = ""
    _readmit(cluster, worker, worker.shunned)


def cancel_timers(cluster: ClusterState, worker: Worker) -> None:
    """Drop the timers that would end the quarantine of a worker that has left."""
    cluster.timers.cancel(("quarantine", worker.name))
    for user in worker.shunned:
        cluster.timers.cancel(("shun", worker.name, user))


def _readmit(cluster: ClusterState, worker: Worker, users: Set[str]) -> None:
    if cluster.ledger.workers.get(worker.name) is worker:
        cluster.ledger.shun(worker, worker.shunned - users)
