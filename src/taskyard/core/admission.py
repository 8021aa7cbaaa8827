"""Which workers may take a shape, and which have room. The same rules place tasks and answer `why`.

A rule's place in this file says what can change its answer: `SUITABILITY` only a change of the ledger's roster,
`PRESSURE` and `ROOM` also a grant, a release or a report.
"""

from collections.abc import Callable, Iterable

import msgspec

from taskyard.core.ledger import Free, GpuShares, Use, Worker
from taskyard.model.reasons import Code
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings
from taskyard.model.units import WHOLE


class Refusal(msgspec.Struct, frozen=True):
    code: Code
    cause: str  # tells the refusals of one code apart


UNREACHABLE = Refusal(Code.NO_ELIGIBLE_WORKER, "unreachable")
UPGRADING = Refusal(Code.NO_ELIGIBLE_WORKER, "upgrading")
DRAINING = Refusal(Code.NO_ELIGIBLE_WORKER, "draining")
QUARANTINED = Refusal(Code.NO_ELIGIBLE_WORKER, "quarantined")
SETTLING = Refusal(Code.NO_ELIGIBLE_WORKER, "settling")
EXCLUDED = Refusal(Code.NO_ELIGIBLE_WORKER, "excluded")
LABELS = Refusal(Code.NO_ELIGIBLE_WORKER, "labels")
OTHER_PYTHON = Refusal(Code.PYTHON_VERSION, "")
NOT_NAMED = Refusal(Code.NO_ELIGIBLE_WORKER, "not named")
AVOIDED = Refusal(Code.NO_ELIGIBLE_WORKER, "avoided")
NOT_THEIRS = Refusal(Code.NO_ELIGIBLE_WORKER, "not theirs")
UNKNOWN_RESOURCE = Refusal(Code.UNKNOWN_RESOURCE, "")
TOO_BIG = Refusal(Code.TOO_BIG, "")
TASK_LIMIT = Refusal(Code.TASK_LIMIT, "")
MEMORY_PRESSURE = Refusal(Code.MEMORY_PRESSURE, "")
DISK_PRESSURE = Refusal(Code.DISK_PRESSURE, "")
BUSY = Refusal(Code.BUSY, "")
GPU_IN_USE = Refusal(Code.GPU_IN_USE, "")
OVER_SPLIT = Refusal(Code.QUOTA, "over the split")
SPLIT_IN_USE = Refusal(Code.QUOTA, "split in use")
RESERVED = Refusal(Code.RESERVED, "")

Rule = Callable[[Worker, Shape, Settings], Refusal | None]
NOTHING_USED = Use({})
_ANY_SHAPE = Shape()


def not_ready(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if not worker.connected:
        return UNREACHABLE
    if worker.outdated:
        return UPGRADING
    if worker.record.draining or worker.leaving:
        return DRAINING
    if worker.quarantine or shape.user in worker.shunned:
        return QUARANTINED
    return SETTLING if worker.load is None or worker.strays else None


def excluded(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if worker.offer.automatic and settings.pools:  # this may be a login node
        return DRAINING
    return EXCLUDED if worker.name in settings.exclude_workers else None


def not_theirs(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    belonging = worker.record.belonging
    return None if belonging.serves_all or belonging.user == shape.user else NOT_THEIRS


def not_wanted(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if shape.on and worker.name not in shape.on:
        return NOT_NAMED
    if worker.name in shape.avoid:
        return AVOIDED
    labels = worker.offer.labels
    return LABELS if any(labels.get(key) != value for key, value in wanted_labels(shape, settings)) else None


def wanted_labels(shape: Shape, settings: Settings) -> tuple[tuple[str, str], ...]:
    return shape.labels + settings.queues[shape.queue].labels


def other_python(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return OTHER_PYTHON if shape.python and worker.offer.python not in ("", shape.python) else None


def too_small(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if any(name not in worker.offer.resources for name, _ in shape.resources):
        return UNKNOWN_RESOURCE
    return None if fits(worker, NOTHING_USED, shape) else TOO_BIG


def over_split(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    split = split_cpus(worker, shape, settings)
    return OVER_SPLIT if split is not None and shape.cpus > split else None


def split_in_use(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    split = split_cpus(worker, shape, settings)
    return (
        SPLIT_IN_USE if split is not None and worker.room.queue_cpus.get(shape.queue, 0) + shape.cpus > split else None
    )


def task_limit(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return TASK_LIMIT if worker.slots >= max_tasks(worker, settings) else None


def firm_task_limit(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    limit = max_tasks(worker, settings)
    return TASK_LIMIT if worker.slots >= limit and firm_slots(worker) >= limit else None


def memory_pressure(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return MEMORY_PRESSURE if worker.load and worker.load.memory_percent >= settings.max_memory_percent else None


def disk_pressure(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return DISK_PRESSURE if worker.load and worker.load.free_disk_bytes < settings.min_free_disk else None


def busy(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return None if fits(worker, worker.room.use, shape) else BUSY


def firmly_busy(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    return None if fits(worker, worker.room.firm, shape, gpus_in_outside_use(worker, settings)) else BUSY


def gpu_in_use(worker: Worker, shape: Shape, settings: Settings) -> Refusal | None:
    if not shape.gpu_count or not (outside := gpus_in_outside_use(worker, settings)):
        return None
    use = worker.room.use
    blocked = pick_gpus(worker, use, shape, outside) is None and pick_gpus(worker, use, shape) is not None
    return GPU_IN_USE if blocked else None


PERMANENT: tuple[Rule, ...] = (
    not_theirs,
    not_wanted,
    other_python,
    too_small,
    over_split,
)  # no amount of waiting lifts these
SUITABILITY: tuple[Rule, ...] = (*PERMANENT, excluded, not_ready)
PRESSURE: tuple[Rule, ...] = (memory_pressure, disk_pressure)
ROOM: tuple[Rule, ...] = (busy, split_in_use, task_limit, *PRESSURE, gpu_in_use)
_ROOM_BUT_MEMORY = tuple(rule for rule in ROOM if rule is not memory_pressure)
ROOM_AFTER_EVICTION: tuple[Rule, ...] = (firmly_busy, split_in_use, firm_task_limit, *PRESSURE)


def passes(rules: Iterable[Rule], worker: Worker, shape: Shape, settings: Settings) -> bool:
    for rule in rules:  # noqa: SIM110 - a generator would double the cost of the hottest loop
        if rule(worker, shape, settings) is not None:
            return False
    return True


def refusals(rules: Iterable[Rule], worker: Worker, shape: Shape, settings: Settings) -> list[Refusal]:
    return [refusal for rule in rules if (refusal := rule(worker, shape, settings))]


def takes_one_while_idle(worker: Worker, shape: Shape, settings: Settings) -> bool:
    """Whether it runs nothing, and has room but for the pressure on its memory."""
    return not worker.room.use.cpus and passes(_ROOM_BUT_MEMORY, worker, shape, settings)


def free_of(worker: Worker, settings: Settings) -> Free:
    offer, use, outside = worker.offer, worker.room.use, gpus_in_outside_use(worker, settings)
    cpus = offer.cpus - use.cpus if passes((task_limit, *PRESSURE), worker, _ANY_SHAPE, settings) else -1
    gpus = tuple(0 if gpu.uuid in outside else WHOLE - use.gpus.get(gpu.uuid, 0) for gpu in offer.gpus)
    # Memory and devices are charged past their size during an eviction, which must not refuse those that need none.
    worker.free = Free(cpus, max(offer.mem_bytes - use.mem_bytes, 0), max((0, *gpus)), gpus.count(WHOLE), gpus)
    return worker.free


def has_room(shape: Shape, settings: Settings) -> Callable[[Worker], bool]:
    """`ROOM` for one shape, as a test that is quick enough to put to every worker that changes."""
    cpus, mem_bytes, share, whole = shape.cpus, shape.mem_bytes, min(shape.gpus, WHOLE), shape.gpus // WHOLE
    plain = not (shape.resources or shape.gpu_mem_bytes or settings.sharing == "strict")

    def test(worker: Worker) -> bool:
        free = worker.free or free_of(worker, settings)
        if free[0] < cpus or free[1] < mem_bytes or free[2] < share or free[3] < whole:
            return False
        return plain or passes(ROOM, worker, shape, settings)

    return test


def max_tasks(worker: Worker, settings: Settings) -> int:
    return min(worker.offer.max_tasks, settings.max_tasks_per_worker or worker.offer.max_tasks)


def firm_slots(worker: Worker) -> int:
    return worker.slots - sum(lane.slots for lane in worker.lanes.values() if lane.lot.shape.preemptible)


def split_cpus(worker: Worker, shape: Shape, settings: Settings) -> int | None:
    """Under strict sharing, the queue's part of this worker: whole CPUs, rounded half up, and at least one."""
    if settings.sharing != "strict" or shape.preemptible:
        return None
    total = settings.total_weight * WHOLE
    return max((2 * worker.offer.cpus * settings.queues[shape.queue].weight + total) // (2 * total), 1) * WHOLE


def within_splits(workers: Iterable[Worker], shape: Shape, settings: Settings) -> bool:
    """Whether strict sharing lets each of these take one at once. Workers of one room draw on one split."""
    taken: dict[object, int] = {}
    for worker in workers if settings.sharing == "strict" else ():
        taken[worker.room] = taken.get(worker.room, worker.room.queue_cpus.get(shape.queue, 0)) + shape.cpus
        if taken[worker.room] > (split_cpus(worker, shape, settings) or taken[worker.room]):
            return False
    return True


def free_cpus(worker: Worker, shape: Shape, settings: Settings) -> int:
    """Those that the shape's queue may have."""
    free, split = worker.offer.cpus - worker.room.use.cpus, split_cpus(worker, shape, settings)
    return free if split is None else min(free, split - worker.room.queue_cpus.get(shape.queue, 0))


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
