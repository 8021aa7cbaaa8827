"""End the replicas of a context whose clients have all gone, unless it is deployed."""

from taskyard.core.kinds import contexts, replicas
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job


def has_calls_to_come(context: Job) -> bool:
    """Return whether a job that may still start calls needs this context, as a detached one does without a client."""
    users = contexts.kind_of(context).users.values()
    detached = (job for job in users if job.config.calls and job.config.calls.detach)
    return any(job.config.accepting for job in users) or any(not job.finished for job in detached)


def retire_replicas(cluster: ClusterState, context: Job) -> None:
    """Retire the replicas that are not pinned. One on a worker that is out of touch ends after its keep time."""
    for replica in replicas.live(cluster, context):
        if not replica.is_pinned and replica.allocation.worker.connected:
            replicas.retire(cluster, replica, "its client had ended")
