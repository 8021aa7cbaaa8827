"""Present workers as Slurm's nodes, and queues as its partitions."""

import re

import msgspec

from taskyard.client import Client, NotFound
from taskyard.model.api import BookingView, QueueView, WorkerView
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.resources import has_labels
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key, quoted
from taskyard.slurm.notation import MIB, NULL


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
    workers = sorted(
        client.workers(), key=lambda each: (_takes_work(each), not each.blocked, each.cpus, each.cpus_used)
    )
    found = []
    for queue in client.queues():
        by_host = {each.host: each for each in workers if has_labels(each.labels, queue.labels.items())}
        found.append(Partition(queue.name, queue, in_order(by_host)))
    return found


def partition_named(client: Client, name: str) -> Partition:
    """Return the partition of this name, or raise NotFound."""
    for each in partitions(client):
        if each.name == name:
            return each
    raise NotFound(f"Partition {quoted(name)} not found. `sinfo` lists them.")


def in_order(by_host: dict[str, WorkerView]) -> list[WorkerView]:
    """Return nodes in the natural order of their names."""
    return [by_host[host] for host in sorted(by_host, key=natural_key)]


def _takes_work(node: WorkerView) -> bool:
    """Return whether a worker takes new tasks now, even if only its owner's."""
    return node.state is WorkerState.READY and node.blocked in (None, "private")


def is_in_service(node: WorkerView) -> bool:
    """Return whether a worker takes work, or would if its machine were not booked."""
    return node.state is WorkerState.READY and node.blocked in (None, "private", "booked")


def booking(node: WorkerView) -> BookingView | None:
    """Return the booking that has the whole node now, if there is one."""
    return next((each for each in node.bookings if not (each.starts_in or each.gpus)), None)


def reservation_name(booking: BookingView) -> str:
    """Return the name of the reservation that a booking belongs to, which is its reason if that is one word."""
    return booking.reason if is_word(booking.reason) else f"booking_{booking.id}"


def is_word(text: str) -> bool:
    """Return whether the text can name a reservation."""
    return re.fullmatch(r"[\w.-]+", text) is not None


def state(node: WorkerView) -> tuple[str, str]:
    """Return Slurm's long and short names for the node's state."""
    if not node.state.is_attached:
        return "down*", "down*"
    if not is_in_service(node):
        return ("draining", "drng") if node.running else ("drained", "drain")
    long, short = _by_use(node)
    if (booked := booking(node)) and not booked.user:
        return (f"{long}$", f"{short}$") if node.cpus_used else ("maint", "maint")
    return ("reserved", "resv") if booked and not node.cpus_used else (long, short)


def _by_use(node: WorkerView) -> tuple[str, str]:
    """Return the long and short names for how many of the node's CPUs are allocated."""
    if not node.cpus_used:
        return "idle", "idle"
    return ("mixed", "mix") if node.cpus_used < node.cpus else ("allocated", "alloc")


def state_and_flags(node: WorkerView) -> list[str]:
    """Return the node's basic state, followed by its flags, such as `drain`."""
    if not node.state.is_attached:
        return ["down", "not_responding"]
    booked = booking(node)
    flags = {"drain": not is_in_service(node), "maintenance": booked and not booked.user, "reserved": booked}
    return [_by_use(node)[0], *(flag for flag, is_set in flags.items() if is_set)]


def reason(node: WorkerView) -> str:
    """Say what is wrong with the node, or why it is out of service. It is empty if all is well."""
    if node.drain and node.drain.reason:
        return node.drain.reason
    if is_in_service(node):
        return "" if node.blocked else node.problem or ""
    return node.problem or node.blocked or node.state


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
    return ",".join(f"{name}:{amount:g}" for name, amount in amounts.items() if amount) or NULL


def features(node: WorkerView) -> str:
    """Format the node's labels as Slurm's features."""
    return ",".join(map("=".join, node.labels.items())) or NULL
