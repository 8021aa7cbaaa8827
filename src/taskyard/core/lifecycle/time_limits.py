"""Keep the time limit of a running attempt equal to the one in its task's config.

An attempt starts with the limit of its allocation. `update --time` changes the config of the task, which is saved like
any other change. The worker is told at once, and again whenever it may have missed the message.
"""

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.messages.wire import Key, SetTimeLimit


def of_attempt(allocation: Allocation, key: Key) -> float | None:
    """Return the time limit of one of the allocation's attempts, in seconds from its start."""
    job = allocation.job
    if len(job.config.task_configs) > 1 and (status := job.tasks.at(key[1])).assignment == key[0]:
        return job.config.task_configs[status.task_config_index].time_limit_seconds
    return allocation.group.task_config.time_limit_seconds


def send(cluster: ClusterState, allocation: Allocation, key: Key) -> None:
    """Tell the worker the attempt's time limit, and mark the worker as changed, since limits decide backfill."""
    cluster.send(allocation.worker, SetTimeLimit(key, of_attempt(allocation, key)))
    if not allocation.worker.connected:
        allocation.worker.unsent_limits.add(key)
    cluster.ledger.touch(allocation.worker, opening=True)


def send_if_changed(cluster: ClusterState, allocation: Allocation, key: Key) -> None:
    """Correct the limit of an attempt that has just started, if its task was updated after it was assigned."""
    if of_attempt(allocation, key) != allocation.group.task_config.time_limit_seconds:
        send(cluster, allocation, key)


def send_all(cluster: ClusterState, worker: Worker) -> None:
    """Repeat the limits that may have changed while the worker was away.

    A limit may have been changed and then changed back, so this includes those that equal their allocation's.
    """
    worker.unsent_limits.clear()
    for allocation in worker.allocations.values():
        if len({task_config.time_limit_seconds for task_config in allocation.job.config.task_configs}) > 1:
            for key in allocation.running:
                send(cluster, allocation, key)
