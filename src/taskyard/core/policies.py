"""How each placement policy ranks the workers that admit a shape. Lower is better, and ties go by name."""

from collections.abc import Callable, Mapping

from taskyard.core import admission
from taskyard.core.ledger import Worker
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings
from taskyard.model.units import WHOLE

Score = tuple[float, ...]
Turns = Mapping[str, int]  # when each worker was last chosen, for one set of eligible workers
Policy = Callable[[Worker, Shape, Settings, Turns], Score]


def least_load(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    return worker.slots, round(worker.load.memory_percent) if worker.load else 0


def round_robin(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    return (turns.get(worker.name, 0),)


def most_free(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    return (-admission.free_cpus(worker, shape, settings),)


def shortest_backlog(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    return worker.backlog, -worker.report_number


def pack(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    """Among workers where it strands alike, the tightest fit, which leaves whole ones for tasks that need them."""
    free = worker.free or admission.free_of(worker, settings)
    share = shape.gpus if shape.gpus < WHOLE else 0
    if shape.gpu_mem_bytes and shape.gpus < WHOLE:
        share = min(filter(None, (gpu.share_for(shape) for gpu in worker.offer.gpus)), default=WHOLE)
    sliver = min([left - share for left in free.gpus if left >= share], default=0) if share else 0
    return sliver, sum(free.gpus), free.cpus


def spread(worker: Worker, shape: Shape, settings: Settings, turns: Turns) -> Score:
    """For replicas, whatever the settings say: the fewest of the same context."""
    return sum(lane.slots for lane in worker.lanes.values() if lane.lot.shape.replica == shape.replica), len(
        worker.lanes
    )


POLICIES: dict[str, Policy] = {
    "least-load": least_load,
    "round-robin": round_robin,
    "most-free": most_free,
    "shortest-backlog": shortest_backlog,
    "pack": pack,
}


def spares_gpus(shape: Shape, settings: Settings) -> bool:
    """Whether what would be stranded counts before the policy's own score.

    A task without GPUs strands them too, by taking their CPUs, so `least-load` gives way to `pack` in that.
    """
    policy = policy_for(shape, settings)
    is_beside_pack = settings.gpu_placement == "pack" and not settings.queues[shape.queue].placement
    return policy == "pack" or (policy == "least-load" and is_beside_pack)


def policy_for(shape: Shape, settings: Settings) -> str:
    if shape.replica:
        return "spread"
    if shape.undealt:
        return "most-free"
    general = settings.gpu_placement if shape.gpu_count else settings.placement
    return settings.queues[shape.queue].placement or general
