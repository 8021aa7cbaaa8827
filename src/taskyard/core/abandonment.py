"""End the replicas of a context whose clients have all gone, unless it is deployed."""

from taskyard.core import contexts
from taskyard.core.job import Job
from taskyard.core.yard import Yard


def has_calls_to_come(context: Job) -> bool:
    """Whether a job that may still start calls needs this context, as a detached one does after its client's end."""
    users = context.users.values()
    return any(job.plan.accepting or (job.plan.calls and job.plan.calls.detach and not job.finished) for job in users)


def retire_replicas(yard: Yard, context: Job) -> None:
    """Retire the replicas that are not pinned. One on a worker that is out of touch ends after its keep time."""
    for replica in contexts.replicas(yard, context):
        if not replica.is_pinned and replica.lane.worker.connected:
            contexts.retire(yard, replica, "its client had ended")
