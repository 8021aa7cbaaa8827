"""What a lot's next task waits for. For most lots that is just their shape."""

from taskyard.core.kinds import contexts, total_cpus
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.model.resources import ResourceRequest


def next_request(cluster: ClusterState, group: TaskGroup) -> ResourceRequest | None:
    """None for a call that waits for no room, but for a replica of its context to come free."""
    return (
        contexts.next_request(cluster, group, group.job.context)
        if group.job.context
        else total_cpus.next_request(group)
    )


def request_on_a_new_worker(group: TaskGroup) -> ResourceRequest:
    return contexts.with_replica(group, group.job.context) if group.job.context else total_cpus.next_request(group)
