"""How each placement policy ranks the workers that admit a shape. Lower is better, and ties go by name."""

from collections.abc import Callable, Mapping

from taskyard.core.policy import filters
from taskyard.core.state.ledger import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

Score = tuple[float, ...]
Turns = Mapping[str, int]  # when each worker was last chosen, for one set of eligible workers
Policy = Callable[[Worker, ResourceRequest, Settings, Turns], Score]


def least_load(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    return worker.slots, round(worker.load.memory_percent) if worker.load else 0


def round_robin(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    return (turns.get(worker.name, 0),)


def most_free(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    return (-filters.free_cpus(worker, request, settings),)


def shortest_backlog(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    return worker.backlog, -worker.report_number


def pack(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Among workers where it strands alike, the tightest fit, which leaves whole ones for tasks that need them."""
    free = worker.free or filters.free_of(worker, settings)
    share = request.gpus if request.gpus < WHOLE else 0
    if request.gpu_mem_bytes and request.gpus < WHOLE:
        share = min(filter(None, (gpu.share_for(request) for gpu in worker.offer.gpus)), default=WHOLE)
    sliver = min([left - share for left in free.gpus if left >= share], default=0) if share else 0
    return sliver, sum(free.gpus), free.cpus


def spread(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """For replicas, whatever the settings say: the fewest of the same context."""
    return sum(
        allocation.slots
        for allocation in worker.allocations.values()
        if allocation.group.request.replica == request.replica
    ), len(worker.allocations)


POLICIES: dict[str, Policy] = {
    "least-load": least_load,
    "round-robin": round_robin,
    "most-free": most_free,
    "shortest-backlog": shortest_backlog,
    "pack": pack,
}


def spares_gpus(request: ResourceRequest, settings: Settings) -> bool:
    """Whether what would be stranded counts before the policy's own score.

    A task without GPUs strands them too, by taking their CPUs, so `least-load` gives way to `pack` in that.
    """
    policy = policy_for(request, settings)
    is_beside_pack = settings.gpu_placement == "pack" and not settings.queues[request.queue].placement
    return policy == "pack" or (policy == "least-load" and is_beside_pack)


def policy_for(request: ResourceRequest, settings: Settings) -> str:
    if request.replica:
        return "spread"
    if request.undealt:
        return "most-free"
    general = settings.gpu_placement if request.gpu_count else settings.placement
    return settings.queues[request.queue].placement or general
