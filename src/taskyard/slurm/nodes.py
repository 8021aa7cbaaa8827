"""Present workers as Slurm's nodes, and queues as its partitions."""

import msgspec

from taskyard.client import Client
from taskyard.model.api import QueueView, WorkerView
from taskyard.model.configuration.settings import DEFAULT_QUEUE
from taskyard.model.resources import has_labels
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key
from taskyard.slurm.notation import MIB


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
        by_host = {each.host: each for each in workers if has_labels(each.labels, queue.labels.items())}
        found.append(Partition(queue.name, queue, in_order(by_host)))
    return found


def in_order(by_host: dict[str, WorkerView]) -> list[WorkerView]:
    """Return nodes in the natural order of their names."""
    return [by_host[host] for host in sorted(by_host, key=natural_key)]


def takes_work(node: WorkerView) -> bool:
    """Return whether a worker is in service, be it only for its owner."""
    return node.state is WorkerState.READY and node.blocked in (None, "private")


def state(node: WorkerView) -> tuple[str, str]:
    """Return Slurm's long and short names for the node's state."""
    if not node.state.is_attached:
        return "down*", "down*"
    if not takes_work(node):
        return ("draining", "drng") if node.running else ("drained", "drain")
    return _by_use(node)


def _by_use(node: WorkerView) -> tuple[str, str]:
    """Return the long and short names for how many of the node's CPUs are allocated."""
    if not node.cpus_used:
        return "idle", "idle"
    return ("mixed", "mix") if node.cpus_used < node.cpus else ("allocated", "alloc")


def state_and_flags(node: WorkerView) -> list[str]:
    """Return the node's basic state, followed by its flags, such as `drain`."""
    if not node.state.is_attached:
        return ["down", "not_responding"]
    return [_by_use(node)[0], *(() if takes_work(node) else ("drain",))]


def reason(node: WorkerView) -> str:
    """Say what is wrong with the node, or why it is out of service. It is empty if all is well."""
    return node.problem or ("" if takes_work(node) else node.blocked or node.state)


def free_megabytes(node: WorkerView) -> int:
    """Return how much of the node's memory is not in use."""
    return int(node.mem * (1 - (node.memory_percent or 0) / 100)) // MIB


def load(node: WorkerView) -> float:
    """Return how many cores the node's tasks keep busy."""
    return (node.usage and node.usage.cpus) or 0


def gpus_used(node: WorkerView) -> int:
    """Return how many of the node's GPUs are allocated, wholly or in part."""
    return sum(bool(gpu.holders) for gpu in node.gpus)


def gres_used(node: WorkerView) -> str:
    """Format how much of the node's generic resources is allocated."""
    return ",".join(f"{name}:{amount:g}" for name, amount in {"gpu": gpus_used(node), **node.resources_used}.items())


def gres(node: WorkerView) -> str:
    """Format the node's GPUs and named resources as Slurm's generic resources."""
    amounts = {"gpu": len(node.gpus), **node.resources}
    return ",".join(f"{name}:{amount:g}" for name, amount in amounts.items() if amount) or "(null)"


def features(node: WorkerView) -> str:
    """Format the node's labels as Slurm's features."""
    return ",".join(map("=".join, node.labels.items())) or "(null)"
