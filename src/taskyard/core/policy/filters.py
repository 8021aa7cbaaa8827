"""The filters, which say whether a worker can take a resource request. They both place tasks and answer `why`.

A filter returns a `FilterReason` to refuse the worker, or None to let it pass. The tuple that lists it says what can
change its answer: for `SUITABILITY` only a change to the worker itself (`Ledger.reconsider`) or to the settings, and
for `PRESSURE` and `CAPACITY` also a task that starts or ends, or a report of load.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf

import msgspec

from taskyard.core.policy import gpu_links
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.workers import Allocation, Free, GpuShares, Use, Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.reasons import Code
from taskyard.model.resources import Gpu, Load, ResourceRequest, has_labels
from taskyard.model.units import WHOLE


class FilterReason(msgspec.Struct, frozen=True):
    """Why a worker was refused. `explain.wording` puts it into words."""

    code: Code  # as users see it
    cause: str  # tells the refusals of one code apart


UNREACHABLE = FilterReason(Code.NO_ELIGIBLE_WORKER, "unreachable")
UPGRADING = FilterReason(Code.NO_ELIGIBLE_WORKER, "upgrading")
DRAINING = FilterReason(Code.NO_ELIGIBLE_WORKER, "draining")
QUARANTINED = FilterReason(Code.NO_ELIGIBLE_WORKER, "quarantined")
SETTLING = FilterReason(Code.NO_ELIGIBLE_WORKER, "settling")
EXCLUDED = FilterReason(Code.NO_ELIGIBLE_WORKER, "excluded")
LABELS = FilterReason(Code.NO_ELIGIBLE_WORKER, "labels")
SMALL_TMP = FilterReason(Code.TOO_BIG, "temporary disk")
OTHER_PYTHON = FilterReason(Code.PYTHON_VERSION, "")
NOT_NAMED = FilterReason(Code.NO_ELIGIBLE_WORKER, "not named")
AVOIDED = FilterReason(Code.NO_ELIGIBLE_WORKER, "avoided")
BARRED = FilterReason(Code.NO_ELIGIBLE_WORKER, "the job failed there")
NOT_THEIRS = FilterReason(Code.NO_ELIGIBLE_WORKER, "not theirs")
UNKNOWN_RESOURCE = FilterReason(Code.UNKNOWN_RESOURCE, "")
TOO_BIG = FilterReason(Code.TOO_BIG, "")
TASK_LIMIT = FilterReason(Code.TASK_LIMIT, "")
MEMORY_PRESSURE = FilterReason(Code.MEMORY_PRESSURE, "")
DISK_PRESSURE = FilterReason(Code.DISK_PRESSURE, "")
BUSY = FilterReason(Code.BUSY, "")
GPU_IN_USE = FilterReason(Code.GPU_IN_USE, "")
GPU_LOST = FilterReason(Code.GPU_LOST, "")
OVER_SPLIT = FilterReason(Code.QUOTA, "over the split")
SPLIT_IN_USE = FilterReason(Code.QUOTA, "split in use")
RESERVED = FilterReason(Code.RESERVED, "")
BOOKED = FilterReason(Code.BOOKED, "")

Rule = Callable[[Worker, ResourceRequest, Settings], FilterReason | None]
# A GPU that fits: whether it is a slice to avoid, what would be left, its size, its position, its UUID, and the share.
_GpuChoice = tuple[bool, int, int, int, str, int]
NOTHING_USED = Use({})
_NO_GPUS: frozenset[str] = frozenset()
_ANY_REQUEST = ResourceRequest()


def not_ready(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that is unreachable, upgrading, draining, quarantined or still attaching."""
    if not worker.connected:
        return UNREACHABLE
    if worker.outdated:
        return UPGRADING
    if worker.is_draining:
        return DRAINING
    if worker.quarantine or request.user in worker.shunned:
        return QUARANTINED
    return SETTLING if worker.load is None or worker.strays else None


def excluded(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker in `exclude_workers`, and the automatic local worker once there are pools."""
    if worker.offer.automatic and settings.pools:  # this may be a login node
        return DRAINING
    return EXCLUDED if worker.name in settings.exclude_workers else None


def barred(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that the task avoids because it, or its job, has failed there."""
    return BARRED if worker.name in request.barred else None


def not_theirs(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that serves only another user."""
    ownership = worker.record.ownership
    return None if ownership.serves_all or ownership.user == request.user else NOT_THEIRS


def not_wanted(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that `--on`, `--avoid`, `--tmp` or the wanted labels rule out."""
    if request.on and worker.name not in request.on:
        return NOT_NAMED
    if worker.name in request.avoid:
        return AVOIDED
    if request.tmp_bytes > worker.offer.tmp_bytes > 0:
        return SMALL_TMP
    return None if has_labels(worker.offer.labels, wanted_labels(request, settings)) else LABELS


def wanted_labels(request: ResourceRequest, settings: Settings) -> tuple[tuple[str, str], ...]:
    """Return the labels that a worker must have, for the request itself and for its queue."""
    return request.labels + settings.queues[request.queue].labels


def other_python(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker whose Python version cannot load a call's pickles."""
    return OTHER_PYTHON if request.python and worker.offer.python not in ("", request.python) else None


def too_small(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that could not fit the request even if it were idle."""
    if any(name not in worker.offer.resources for name, _ in request.resources):
        return UNKNOWN_RESOURCE
    return None if fits(worker, NOTHING_USED, request) else TOO_BIG


def over_split(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Under strict sharing, refuse a worker whose part for the queue is smaller than the request."""
    split = split_cpus(worker, request, settings)
    return OVER_SPLIT if split is not None and request.cpus > split else None


def split_in_use(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Under strict sharing, refuse a worker whose part for the queue has too few CPUs free."""
    split = split_cpus(worker, request, settings)
    if split is not None and worker.capacity.queue_cpus.get(request.queue, 0) + request.cpus > split:
        return SPLIT_IN_USE
    return None


def task_limit(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that runs as many tasks as it may."""
    return TASK_LIMIT if worker.slots >= max_tasks(worker, settings) else None


def guaranteed_task_limit(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that would be at its task limit even without its preemptible tasks."""
    limit = max_tasks(worker, settings)
    return TASK_LIMIT if worker.slots >= limit and guaranteed_slots(worker) >= limit else None


def memory_pressure(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker whose measured use of memory is at or over `max_memory_percent`."""
    return MEMORY_PRESSURE if worker.load and worker.load.memory_percent >= settings.max_memory_percent else None


def disk_pressure(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that has less free disk than `min_free_disk`."""
    return DISK_PRESSURE if worker.load and is_short_of_disk(worker.load, settings) else None


def is_short_of_disk(load: Load, settings: Settings) -> bool:
    return load.free_disk_bytes < settings.min_free_disk


def busy(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that has too few resources free now."""
    return None if fits(worker, worker.capacity.use, request) else BUSY


def busy_with_guaranteed_tasks(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that would have too few resources free even without its preemptible tasks."""
    return None if fits(worker, worker.capacity.guaranteed, request, unavailable_gpus(worker, settings)) else BUSY


def gpu_in_use(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that lacks GPUs because programs outside Taskyard are using them."""
    has_any = request.gpu_count and gpus_used_outside(worker, settings)
    return GPU_IN_USE if has_any and _lacks_only_those(worker, request, settings) else None


def gpu_lost(worker: Worker, request: ResourceRequest, settings: Settings) -> FilterReason | None:
    """Refuse a worker that lacks GPUs because some have stopped answering."""
    has_any = request.gpu_count and lost_gpus(worker)
    return GPU_LOST if has_any and _lacks_only_those(worker, request, settings) else None


def _lacks_only_those(worker: Worker, request: ResourceRequest, settings: Settings) -> bool:
    """Return whether the request gets no GPUs now, and would get them if the unavailable ones were available."""
    use, unavailable = worker.capacity.use, unavailable_gpus(worker, settings)
    return pick_gpus(worker, use, request, unavailable) is None and pick_gpus(worker, use, request) is not None


# No amount of waiting lifts these.
PERMANENT: tuple[Rule, ...] = (not_theirs, not_wanted, other_python, too_small, over_split)
# A worker that passes these would take the request if it were idle.
SUITABILITY: tuple[Rule, ...] = (*PERMANENT, excluded, not_ready, barred)
PRESSURE: tuple[Rule, ...] = (memory_pressure, disk_pressure)
# A suitable worker that passes these can take the request now.
CAPACITY: tuple[Rule, ...] = (busy, split_in_use, task_limit, *PRESSURE, gpu_in_use, gpu_lost)
_CAPACITY_BUT_MEMORY = tuple(rule for rule in CAPACITY if rule is not memory_pressure)
# A suitable worker that passes these could take it after a preemption.
CAPACITY_AFTER_EVICTION: tuple[Rule, ...] = (busy_with_guaranteed_tasks, split_in_use, guaranteed_task_limit, *PRESSURE)


def passes(rules: Iterable[Rule], worker: Worker, request: ResourceRequest, settings: Settings) -> bool:
    """Return whether none of these filters refuses the worker."""
    for rule in rules:  # noqa: SIM110 - a generator would double the cost of the hottest loop
        if rule(worker, request, settings) is not None:
            return False
    return True


def refusals(rules: Iterable[Rule], worker: Worker, request: ResourceRequest, settings: Settings) -> list[FilterReason]:
    """Return the reasons of all of these filters that refuse the worker."""
    return [refusal for rule in rules if (refusal := rule(worker, request, settings))]


def takes_one_while_idle(worker: Worker, request: ResourceRequest, settings: Settings) -> bool:
    """Return whether the worker runs nothing, and is refused only for the pressure on its memory."""
    return not worker.capacity.use.cpus and passes(_CAPACITY_BUT_MEMORY, worker, request, settings)


def free_of(worker: Worker, settings: Settings) -> Free:
    """Work out what the worker has free, and cache that in `worker.free`."""
    offer, use, outside = worker.offer, worker.capacity.use, unavailable_gpus(worker, settings)
    cpus = offer.cpus - use.cpus if passes((task_limit, *PRESSURE), worker, _ANY_REQUEST, settings) else -1
    gpus = tuple(0 if gpu.uuid in outside else WHOLE - use.gpus.get(gpu.uuid, 0) for gpu in offer.gpus)
    # Memory and devices are charged past their size during an eviction, which must not refuse those that need none.
    worker.free = Free(cpus, max(offer.mem_bytes - use.mem_bytes, 0), max((0, *gpus)), gpus.count(WHOLE), gpus)
    return worker.free


def has_capacity(request: ResourceRequest, settings: Settings) -> Callable[[Worker], bool]:
    """Return a test that equals `CAPACITY` for one request, and is quick enough for every worker that changes."""
    cpus, mem_bytes = request.cpus, request.mem_bytes
    share, whole = min(request.gpus, WHOLE), request.gpus // WHOLE
    plain = not (request.resources or request.gpu_mem_bytes or settings.sharing == "strict")

    def test(worker: Worker) -> bool:
        free = worker.free or free_of(worker, settings)
        if free[0] < cpus or free[1] < mem_bytes or free[2] < share or free[3] < whole:  # indexes beat names here
            return False
        return (plain and not (whole > 1 and worker.has_slices)) or passes(CAPACITY, worker, request, settings)

    return test


def max_tasks(worker: Worker, settings: Settings) -> int:
    """Return the worker's task limit: the lower of its own and `max_tasks_per_worker`."""
    return min(worker.offer.max_tasks, settings.max_tasks_per_worker or worker.offer.max_tasks)


def guaranteed_slots(worker: Worker) -> int:
    """Return how many of the worker's slots are not preemptible."""
    return worker.slots - sum(each.slots for each in worker.allocations.values() if each.group.request.preemptible)


def split_cpus(worker: Worker, request: ResourceRequest, settings: Settings) -> int | None:
    """Return the queue's part of this worker under strict sharing, or None if no split applies.

    The part is whole CPUs, rounded half up, and at least one.
    """
    if settings.sharing != "strict" or request.preemptible:
        return None
    total = settings.total_weight * WHOLE
    return max((2 * worker.offer.cpus * settings.queues[request.queue].weight + total) // (2 * total), 1) * WHOLE


def within_splits(workers: Iterable[Worker], request: ResourceRequest, settings: Settings) -> bool:
    """Return whether strict sharing lets each worker take one task at once.

    Workers that share a capacity draw on one split.
    """
    if settings.sharing != "strict":
        return True
    taken: dict[object, int] = {}
    for worker in workers:
        before = taken.get(worker.capacity, worker.capacity.queue_cpus.get(request.queue, 0))
        taken[worker.capacity] = before + request.cpus
        split = split_cpus(worker, request, settings)
        if split and taken[worker.capacity] > split:
            return False
    return True


def free_cpus(worker: Worker, request: ResourceRequest, settings: Settings) -> int:
    """Return how many of the worker's free CPUs the request's queue may have."""
    free, split = worker.offer.cpus - worker.capacity.use.cpus, split_cpus(worker, request, settings)
    return free if split is None else min(free, split - worker.capacity.queue_cpus.get(request.queue, 0))


def fits(worker: Worker, use: Use, request: ResourceRequest, skip_gpus: frozenset[str] = frozenset()) -> bool:
    """Return whether the request fits on the worker beside `use`, without the GPUs in `skip_gpus`.

    An exact fit fits.
    """
    offer = worker.offer
    lacks_memory = request.mem_bytes and use.mem_bytes + request.mem_bytes > offer.mem_bytes
    if use.cpus + request.cpus > offer.cpus or lacks_memory:
        return False
    for name, count in request.resources:
        if use.resources.get(name, 0) + count > offer.resources.get(name, 0):
            return False
    needs_gpus = request.gpus or request.gpu_mem_bytes
    return not needs_gpus or pick_gpus(worker, use, request, skip_gpus, by_links=False) is not None


def pick_gpus(
    worker: Worker, use: Use, request: ResourceRequest, skip: frozenset[str] = frozenset(), *, by_links: bool = True
) -> GpuShares | None:
    """Choose the GPUs for one task, or return None if too few are free.

    The fullest that still fit it go first, so that shares leave whole GPUs whole. Whole GPUs go before MIG slices,
    unless the task says with --gpu-mem how large a device it needs. A task with several gets the best-connected set.
    Without `by_links` that search is spared, for a caller that only asks whether there are enough.
    """
    choices = []
    avoids_slices = worker.has_slices and not request.gpu_mem_bytes
    for at, gpu in enumerate(usable_gpus(worker, request) if worker.has_slices else worker.offer.gpus):
        share = gpu.share_for(request)
        if share is not None and gpu.uuid not in skip and (left := WHOLE - use.gpus.get(gpu.uuid, 0) - share) >= 0:
            choices.append((avoids_slices and gpu.is_slice, left, gpu.mem_bytes, at, gpu.uuid, share))
    if len(choices) < request.gpu_count:
        return None
    if by_links and worker.bookings and len(choices) > request.gpu_count > 0:
        choices = _least_booked(worker, request, choices)
    if by_links and len(choices) > request.gpu_count > 1 and any(gpu.links for gpu in worker.offer.gpus):
        shares = {uuid: share for *_, uuid, share in sorted(choices)}
        devices = {gpu.uuid: gpu for gpu in worker.offer.gpus}
        if len(shares) > request.gpu_count:
            best = gpu_links.best_connected([devices[uuid] for uuid in shares], request.gpu_count)
            return tuple((uuid, shares[uuid]) for uuid in best)
    return tuple((uuid, share) for *_, uuid, share in sorted(choices)[: request.gpu_count])


def _least_booked(worker: Worker, request: ResourceRequest, choices: list[_GpuChoice]) -> list[_GpuChoice]:
    """Narrow a choice of GPUs to those that other users' bookings leave alone for longest.

    If any GPUs let the task end before such a booking, these do. Among them, the user's own booked GPUs go first.
    """
    free_until, own = dict.fromkeys((choice[4] for choice in choices), inf), set[str]()
    for booking, gpus in worker.bookings:
        for uuid in free_until.keys() & (gpus or ()):
            if booking.user == request.user:
                own.add(uuid)
            else:
                free_until[uuid] = min(free_until[uuid], booking.starts_at)
    ranks = {uuid: (-until, uuid not in own) for uuid, until in free_until.items()}
    ordered = sorted(choices, key=lambda choice: (ranks[choice[4]], choice))
    last = ranks[ordered[request.gpu_count - 1][4]]
    if ranks[ordered[0][4]] != last:
        return ordered[: request.gpu_count]
    return [choice for choice in ordered if ranks[choice[4]] == last]


def usable_gpus(worker: Worker, request: ResourceRequest) -> Sequence[Gpu]:
    """Return the worker's GPUs, less the MIG slices if the task needs several and there are enough whole ones.

    With most drivers a process can use only one slice, so the task would run on one device and not notice.
    """
    whole = [gpu for gpu in worker.offer.gpus if not gpu.is_slice and gpu.share_for(request) is not None]
    return whole if len(whole) >= request.gpu_count > 1 else worker.offer.gpus


def would_get_slices(worker: Worker, request: ResourceRequest, settings: Settings) -> bool:
    """Return whether a task that is better off with whole GPUs would get a MIG slice on this worker."""
    if not request.gpus or (request.gpu_mem_bytes and request.gpu_count == 1):
        return False
    picked = dict(pick_gpus(worker, worker.capacity.use, request, unavailable_gpus(worker, settings)) or ())
    return any(gpu.is_slice and gpu.uuid in picked for gpu in worker.offer.gpus)


def gpus_used_outside(worker: Worker, settings: Settings) -> frozenset[str]:
    """Return the GPUs that have nothing charged to them, and yet are in use.

    Some devices show memory in use after their last process has ended, so that alone does not count.
    """
    return _used_outside(worker.load, worker, settings) if worker.load else _NO_GPUS


def _used_outside(load: Load, worker: Worker, settings: Settings) -> frozenset[str]:
    """Return what `gpus_used_outside` would if the worker had this load."""
    if not load.gpu_used_bytes:
        return _NO_GPUS
    charged, limit = worker.capacity.use.gpus, settings.gpu_busy_above
    filled = (uuid for uuid, used in load.gpu_used_bytes.items() if used > limit)
    return frozenset(uuid for uuid in filled if uuid not in charged and uuid not in load.idle_gpus)


def lost_gpus(worker: Worker) -> Mapping[str, str]:
    """Return the GPUs that are withdrawn until they answer again, each with its error."""
    return worker.load.gpu_faults if worker.load else {}


def is_on_lost_gpu(ledger: Ledger, allocation: Allocation) -> bool:
    """Return whether the allocation's attempts use a withdrawn GPU, themselves or through their replica."""
    if not (lost := lost_gpus(allocation.worker)):
        return False
    holder = ledger.assignments.get(allocation.replica[0]) if allocation.replica else None
    return any(uuid in lost for uuid, _ in (holder.allocation if holder else allocation).gpus)


def unavailable_gpus(worker: Worker, settings: Settings) -> frozenset[str]:
    """Return the GPUs that no new task may be given, because they are lost or used outside Taskyard."""
    return unavailable_gpus_under(worker.load, worker, settings) if worker.load else _NO_GPUS


def unavailable_gpus_under(load: Load, worker: Worker, settings: Settings) -> frozenset[str]:
    """Return what `unavailable_gpus` would if the worker had this load."""
    outside = _used_outside(load, worker, settings)
    return outside.union(load.gpu_faults) if load.gpu_faults else outside
