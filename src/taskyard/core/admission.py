"""Which workers may take a shape, and which have room. The same rules place tasks and answer `why`.

A rule's place in this file says what can change its answer: `SUITABILITY` only a change of the ledger's roster,
`PRESSURE` and `ROOM` also a grant, a release or a report.
"""

from collections.abc import Callable, Iterable

import msgspec

from taskyard.core.ledger import GpuShares, Use, Worker
from taskyard.model.reasons import Code
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings
from taskyard.model.units import WHOLE


class Refusal(msgspec.Struct, frozen=True):
    code: Code
    cause: str  # tells the refusals of one code apart


UNREACHABLE = Refusal(Code.NO_ELIGIBLE_WORKER, "unreachable")
DRAINING = Refusal(Code.NO_ELIGIBLE_WORKER, "draining")
QUARANTINED = Refusal(Code.NO_ELIGIBLE_WORKER, "quarantined")
SETTLING = Refusal(Code.NO_ELIGIBLE_WORKER, "settling")
EXCLUDED = Refusal(Code.NO_ELIGIBLE_WORKER, "excluded")
LABELS = Refusal(Code.NO_ELIGIBLE_WORKER, "labels")
NOT_NAMED = Refusal(Code.NO_ELIGIBLE_WORKER, "not named")
AVOIDED = Refusal(Code.NO_ELIGIBLE_WORKER, "avoided")
UNKNOWN_RESOURCE = Refusal(Code.UNKNOWN_RESOURCE, "")
TOO_BIG = Refusal(Code.TOO_BIG, "")
TASK_LIMIT = Refusal(Code.TASK_LIMIT, "")
MEMORY_PRESSURE = Refusal(Code.MEMORY_PRESSURE, "")
DISK_PRESSURE = Refusal(Code.DISK_PRESSURE, "")
BUSY = Refusal(Code.BUSY, "")
GPU_IN_USE = Refusal(Code.GPU_IN_USE, "")
RESERVED = Refusal(Code.RESERVED, "")

Rule = Callable[[Worker, Shape, Settings], Refusal | None]
NOTHING_USED = Use({})


def not_ready(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if not worker.connected:
        return UNREACHABLE
    if worker.record.draining or worker.leaving:
        return DRAINING
    if worker.quarantine:
        return QUARANTINED
    return SETTLING if worker.load is None or worker.strays else None


def excluded(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return EXCLUDED if worker.name in settings.exclude_workers else None


def not_wanted(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if shape.on and worker.name not in shape.on:
        return NOT_NAMED
    if worker.name in shape.avoid:
        return AVOIDED
    return LABELS if any(worker.offer.labels.get(key) != value for key, value in shape.labels) else None


def too_small(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if any(name not in worker.offer.resources for name, _ in shape.resources):
        return UNKNOWN_RESOURCE
    return None if fits(worker, NOTHING_USED, shape) else TOO_BIG


def task_limit(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return TASK_LIMIT if worker.slots >= max_tasks(worker, settings) else None


def memory_pressure(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return MEMORY_PRESSURE if worker.load and worker.load.memory_percent >= settings.max_memory_percent else None


def disk_pressure(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return DISK_PRESSURE if worker.load and worker.load.free_disk_bytes < settings.min_free_disk else None


def busy(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return None if fits(worker, worker.room.use, shape) else BUSY


def gpu_in_use(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if not shape.gpu_count or not (outside := gpus_in_outside_use(worker, settings)):
        return None
    use = worker.room.use
    blocked = pick_gpus(worker, use, shape, outside) is None and pick_gpus(worker, use, shape) is not None
    return GPU_IN_USE if blocked else None


PERMANENT: tuple[Rule, ...] = (not_wanted, too_small)  # only another worker, or other terms, can lift these
SUITABILITY: tuple[Rule, ...] = (*PERMANENT, excluded, not_ready)
PRESSURE: tuple[Rule, ...] = (memory_pressure, disk_pressure)
ROOM: tuple[Rule, ...] = (busy, task_limit, *PRESSURE, gpu_in_use)


def passes(rules: Iterable[Rule], worker: Worker, shape: Shape, settings: Settings) -> bool:
    for rule in rules:  # noqa: SIM110 - a generator would double the cost of the hottest loop
        if rule(worker, shape, settings) is not None:
            return False
    return True


def refusals(rules: Iterable[Rule], worker: Worker, shape: Shape, settings: Settings) -> list[Refusal]:
    return [refusal for rule in rules if (refusal := rule(worker, shape, settings))]


def max_tasks(worker: Worker, settings: Settings) -> int:
    return min(worker.offer.max_tasks, settings.max_tasks_per_worker or worker.offer.max_tasks)


def fits(worker: Worker, use: Use, shape: Shape, skip_gpus: frozenset[str] = frozenset()) -> bool:
    """Whether the worker has room for `shape` beside `use`. An exact fit fits."""
    offer = worker.offer
    if use.cpus + shape.cpus > offer.cpus or (shape.mem_bytes and use.mem_bytes + shape.mem_bytes > offer.mem_bytes):
        return False
    for name, count in shape.resources:
        if use.resources.get(name, 0) + count > offer.resources.get(name, 0):
            return False
    return not (shape.gpus or shape.gpu_mem_bytes) or pick_gpus(worker, use, shape, skip_gpus) is not None


def pick_gpus(worker: Worker, use: Use, shape: Shape, skip: frozenset[str] = frozenset()) -> GpuShares | None:
    """The devices for one task: the fullest that have room, so that shares leave whole GPUs whole."""
    choices = []
    for at, gpu in enumerate(worker.offer.gpus):
        share = gpu.share_for(shape)
        if share is not None and gpu.uuid not in skip and (left := WHOLE - use.gpus.get(gpu.uuid, 0) - share) >= 0:
            choices.append((left, gpu.mem_bytes, at, gpu.uuid, share))
    if len(choices) < shape.gpu_count:
        return None
    return tuple((uuid, share) for *_, uuid, share in sorted(choices)[: shape.gpu_count])


def gpus_in_outside_use(worker: Worker, settings: Settings) -> frozenset[str]:
    """The devices that have nothing charged to them, and yet are in use."""
    measured = worker.load.gpu_used_bytes if worker.load else {}
    charged = worker.room.use.gpus
    return frozenset(uuid for uuid, used in measured.items() if used > settings.gpu_busy_above and uuid not in charged)
