"""Fill a large cluster one worker at a time, for an array that could use all of it.

Spreading such an array gains nothing, since every slot is about to be taken. It would cost a message and a stored
assignment for each task, where one for each worker will do. Queues and users then take turns by the worker, which in a
large cluster is a small part of anyone's share.
"""

from taskyard.core.scheduling import assigning
from taskyard.core.scheduling.decision import Decision
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import CPUS
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Place

LEAST_WORKERS = 200


def applies(cluster: ClusterState, group: TaskGroup) -> bool:
    """Return whether the cluster is large, and nothing keeps this group of commands from filling it."""
    request, job = group.request, group.job
    return (
        len(cluster.ledger.workers) >= LEAST_WORKERS
        and (group.ready.count + job.slots) * request.cpus >= cluster.ledger.totals()[CPUS]
        and job.kind.runs_as == "command"
        and not request.gpu_count
        and job.config.max_running is None
        and cluster.settings.queues[request.queue].max_cpus is None
    )


def fill_worker(decision: Decision, group: TaskGroup, place: Place) -> int:
    """Start more of the group's tasks on the worker where one has just started, and return how many.

    It starts as many as fit, or none if a veto may apply on that worker.
    """
    cluster, worker = decision.cluster, place.worker
    if decision.may_veto(group.request, worker):
        return 0
    allocation, candidates, count = worker.allocations[group, place], cluster.candidates(group.request), 0
    while count < group.ready.count - group.nominations and candidates.admits(worker):
        cluster.ledger.charge(allocation, +1)
        count += 1
    if count:
        assigning.add_tasks(cluster, allocation, count)  # they are part of the first one's turn
        cluster.requeue(group.job)
    return count
