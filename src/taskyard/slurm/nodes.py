"""Present workers as Slurm's nodes, and queues as its partitions."""

import msgspec

from taskyard.client import Client
from taskyard.model.api import QueueView, WorkerView
from taskyard.model.configuration.settings import DEFAULT_QUEUE
from taskyard.model.states import WorkerState


class Partition(msgspec.Struct):
    """A queue, with the nodes whose labels suit it."""

    name: str
    queue: QueueView
    nodes: list[WorkerView]

    @property
    def is_default(self) -> bool:
        return self.name == DEFAULT_QUEUE


def partitions(client: Client) -> list[Partition]:
    """Return a partition for each queue.

    A host is one node. Where it has several workers, which may share its CPUs, the largest stands for it.
    """
    workers = sorted(client.workers(), key=lambda each: (takes_work(each), not each.blocked, each.cpus, each.cpus_used))
    found = []
    for queue in client.queues():
        by_host = {each.host: each for each in workers if queue.labels.items() <= each.labels.items()}
        found.append(Partition(queue.name, queue, [by_host[host] for host in sorted(by_host)]))
    return found


def takes_work(node: WorkerView) -> bool:
    """Return whether a worker is in service, be it only for its owner."""
    return node.state is WorkerState.READY and node.blocked in (None, "private")


def state(node: WorkerView) -> tuple[str, str]:
    """Return Slurm's long and short names for the node's state."""
    if not node.state.is_attached:
        return "down*", "down*"
    if not takes_work(node):
        return ("draining", "drng") if node.running else ("drained", "drain")
    if not node.cpus_used:
        return "idle", "idle"
    return ("mixed", "mix") if node.cpus_used < node.cpus else ("allocated", "alloc")


def gres(node: WorkerView) -> str:
    """Format the node's GPUs and named resources as Slurm's generic resources."""
    amounts = {"gpu": len(node.gpus), **node.resources}
    return ",".join(f"{name}:{amount:g}" for name, amount in amounts.items() if amount) or "(null)"


def features(node: WorkerView) -> str:
    """Format the node's labels as Slurm's features."""
    return ",".join(map("=".join, node.labels.items())) or "(null)"
