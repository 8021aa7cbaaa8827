"""The placement policies, which score the workers that pass the filters. Lower is better, and ties go by name."""

from collections.abc import Callable, Mapping

from taskyard.core.policy import filters
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

Score = tuple[float, ...]
Turns = Mapping[str, int]  # when each worker was last chosen, for one set of eligible workers
Policy = Callable[[Worker, ResourceRequest, Settings, Turns], Score]


def least_load(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the worker with the fewest tasks, and then the least memory in use."""
    return worker.slots, round(worker.load.memory_percent) if worker.load else 0


def round_robin(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the worker that was chosen longest ago."""
    return (turns.get(worker.name, 0),)


def most_free(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the worker with the most free CPUs."""
    return (-filters.free_cpus(worker, request, settings),)


def shortest_backlog(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the worker with the shortest backlog, and then the one that reported last."""
    return worker.backlog, -worker.report_number


def pack(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the tightest fit, which leaves whole GPUs and workers for the tasks that need them."""
    free = worker.free or filters.free_of(worker, settings)
    share = request.gpus if request.gpus < WHOLE else 0
    if request.gpu_mem_bytes and request.gpus < WHOLE:
        share = min(filter(None, (gpu.share_for(request) for gpu in worker.offer.gpus)), default=WHOLE)
    sliver = min([left - share for left in free.gpus if left >= share], default=0) if share else 0
    return sliver, sum(free.gpus), free.cpus


def spread(worker: Worker, request: ResourceRequest, settings: Settings, turns: Turns) -> Score:
    """Prefer the worker with the fewest replicas of the same context. Replicas use this whatever the settings say."""
    allocations = worker.allocations.values()
    same = sum(each.slots for each in allocations if each.group.request.replica == request.replica)
    return same, len(allocations)


POLICIES: dict[str, Policy] = {
    "least-load": least_load,
    "round-robin": round_robin,
    "most-free": most_free,
    "shortest-backlog": shortest_backlog,
    "pack": pack,
}


def spares_gpus(request: ResourceRequest, settings: Settings) -> bool:
    """Return whether GPU fragmentation counts before the policy's own score.

    A task without GPUs strands them too, by taking their CPUs, so `least-load` gives way to `pack` in that.
    """
    policy = policy_for(request, settings)
    is_beside_pack = settings.gpu_placement == "pack" and not settings.queues[request.queue].placement
    return policy == "pack" or (policy == "least-load" and is_beside_pack)


def policy_for(request: ResourceRequest, settings: Settings) -> str:
    """Return the name of the policy that places this request."""
    if request.replica:
        return "spread"
    if request.is_unsized:
        return "most-free"
    general = settings.gpu_placement if request.gpu_count else settings.placement
    return settings.queues[request.queue].placement or general
