"""How many new workers the waiting tasks would fill, by the admission rules."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from taskyard.core import admission, contexts, demand, lifetime
from taskyard.core.admission import Refusal
from taskyard.core.fleet import Fleet, is_settled
from taskyard.core.job import Lot, tally
from taskyard.core.ledger import Room, Use, Worker
from taskyard.core.shares import CPUS, GPUS
from taskyard.core.yard import Yard
from taskyard.model.limits import MAX_AMOUNT, MAX_SIZE_BYTES
from taskyard.model.pool_settings import Pool
from taskyard.model.reasons import Code
from taskyard.model.records import Belonging, WorkerRecord
from taskyard.model.resources import Gpu, Offer, Shape

SHORT_LIVED = Refusal(Code.TOO_BIG, "short-lived")
TOO_FEW = Refusal(Code.TOO_FEW_WORKERS, "")


class Plan:
    """The workers that one pool would add."""

    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self.fleet, self.pool = fleet, pool
        self.model = _model_worker(fleet, pool)
        self.life_seconds = pool.time or (life.whole_seconds if (life := self.model.record.life) else None)
        self.spare = max(fleet.most - len(fleet.busy), 0)
        self.workers = 0
        self.shapes: list[Shape] = []  # of the tasks that it counts on
        self.longest: Lot | None = None  # of those
        self._with_room: list[_Alike] = []

    def refusal(self, yard: Yard, lot: Lot, shape: Shape) -> Refusal | None:
        """What would keep the task from a new worker of this pool."""
        if found := admission.refusals(admission.PERMANENT, self.model, shape, yard.settings):
            return found[0]
        if self.life_seconds and lifetime.needed_seconds(lot) > self.life_seconds:
            return SHORT_LIVED
        return TOO_FEW if shape.nodes > self.fleet.most > 0 else None

    def take(self, yard: Yard, lot: Lot, shape: Shape, count: int) -> int:
        """First fit, on whole groups of workers at once. Returns how many tasks found room."""
        most = min(count // shape.nodes if shape.nodes else count, count if self.pool.retain else 1)
        groups, left = self._with_room, count
        self._with_room = []
        for group in groups:
            left -= self._fill(yard, group, shape, left, most)
        if left and self.spare:
            each = _charge(yard, _copy(self.model), shape, min(most, left))
            added = min(-(-left // each), self.spare)
            self.spare, self.workers = self.spare - added, self.workers + added
            left -= self._fill(yard, _Alike(self.model, added), shape, left, most)
        if left < count:
            self.shapes.append(shape)
            if lifetime.needed_seconds(lot) > (lifetime.needed_seconds(self.longest) if self.longest else 0):
                self.longest = lot
        return count - left

    def _fill(self, yard: Yard, group: "_Alike", shape: Shape, count: int, most: int) -> int:
        taken, untouched = 0, group.count
        while taken < count and untouched:  # twice at most: those that are filled, and one with the remainder
            worker = _copy(group.worker)
            if not (each := _charge(yard, worker, shape, min(most, count - taken))):
                break
            alike = min(untouched, (count - taken) // each)
            taken, untouched = taken + alike * each, untouched - alike
            if self.pool.retain and worker.room.use.cpus < worker.offer.cpus:
                self._with_room.append(_Alike(worker, alike))
        if untouched:
            self._with_room.append(_Alike(group.worker, untouched))
        return taken


@dataclass(slots=True)
class _Alike:
    worker: Worker
    count: int


def _model_worker(fleet: Fleet, pool: Pool) -> Worker:
    """What the settings leave open is taken to be plenty, until a worker has shown otherwise."""
    if fleet.sample:
        record = replace(fleet.sample, offer=replace(fleet.sample.offer, name=""))
    else:
        offer = Offer(
            name="",
            host="",
            room="",
            labels=dict(pool.labels),
            cpus=pool.cpus,
            mem_bytes=pool.mem or MAX_SIZE_BYTES,
            gpus=tuple(Gpu(str(number), str(number), MAX_SIZE_BYTES) for number in range(pool.gpus)),
            max_tasks=MAX_AMOUNT,
        )
        belonging = Belonging(user=pool.owner or "", pool=fleet.name, serves_all=pool.shared)
        record = WorkerRecord(offer=offer, journal_id="", boot_id="", belonging=belonging)
    return Worker("", record, record.offer, Room("", Use({}), Use({})), 0.0)


def _copy(worker: Worker) -> Worker:
    use = worker.room.use
    copied = Use(dict(use.gpus), use.cpus, use.mem_bytes, dict(use.resources))
    room = Room("", copied, copied, dict(worker.room.queue_cpus))
    return Worker("", worker.record, worker.offer, room, 0.0, slots=worker.slots)


def _charge(yard: Yard, worker: Worker, shape: Shape, most: int) -> int:
    """As many tasks as it admits."""
    room, count = worker.room, 0
    while count < most and admission.passes(admission.ROOM, worker, shape, yard.settings):
        gpus = admission.pick_gpus(worker, room.use, shape) if shape.gpu_count else ()
        room.use.charge(shape, gpus or (), +1)
        tally(room.queue_cpus, shape.queue, 0 if shape.preemptible else shape.cpus)
        worker.slots += 1
        count += 1
    return count


class _Allowance:
    """What caps, --max-running and max_replicas leave, less what has been counted already."""

    def __init__(self, yard: Yard) -> None:
        self._yard = yard
        self._counted: Counter[object] = Counter()

    def limits(self, lot: Lot, shape: Shape, model: Worker) -> list[tuple[object, int, int]]:
        """For each limit: its name, what is left of it, and what one task costs."""
        yard, job, user = self._yard, lot.job, lot.job.plan.user
        found: list[tuple[object, int, int]] = []
        if job.plan.max_running:
            found.append((job.plan.calls.group if job.group and job.plan.calls else job, job.free_slots, 1))
        if context := job.context or (job if job.plan.replicas else None):
            live, most = contexts.replicas(yard, context), contexts.rules(context).max_replicas
            if job.context and not contexts.may_grow(yard, lot, context, live):
                found.append((context, 0, 1))
            elif most:
                found.append((context, most - len(live), 1))
        if not shape.preemptible:
            queue, shares = yard.settings.queues[shape.queue], yard.ledger.shares
            held, own = shares.of_queue(False, shape.queue).held, shares.of_user(False, shape.queue, user).held
            gpus = sum(share for _, share in admission.pick_gpus(model, admission.NOTHING_USED, shape) or ())
            caps = (
                ((shape.queue, CPUS), queue.max_cpus, held[CPUS], shape.cpus),
                ((shape.queue, GPUS), queue.max_gpus, held[GPUS], gpus),
                ((shape.queue, user), queue.max_gpus_per_user, own[GPUS], gpus),
            )
            found += [(name, cap - used, cost) for name, cap, used, cost in caps if cap is not None and cost]
        return found

    def place(self, plan: Plan, lot: Lot, shape: Shape, count: int) -> int:
        limits = self.limits(lot, shape, plan.model)
        count = min([count, *((left - self._counted[name]) // cost for name, left, cost in limits)])
        count -= count % (shape.nodes or 1)
        taken = plan.take(self._yard, lot, shape, count) if count > 0 else 0
        for name, _, cost in limits:
            self._counted[name] += taken * cost
        return taken


def plans(yard: Yard) -> list[Plan]:
    """In the order in which they are offered a task: not failing, then with the fewest GPUs, then by name."""
    found = [Plan(fleet, fleet.settings) for fleet in yard.pools.fleets.values() if fleet.settings]
    return sorted(found, key=lambda plan: (yard.now < plan.fleet.next_try, plan.pool.gpus, plan.fleet.name))


def fill(yard: Yard) -> list[Plan]:
    """Each waiting task counts for one pool. It stops looking once every pool would be at its max."""
    waiting, every, allowance = yard.pools.waiting, plans(yard), _Allowance(yard)
    unsuited = []
    for key, line in waiting.open.items():
        if not any(plan.spare for plan in every):
            break
        lot, left = line.head, line.count
        shape = demand.shape_on_a_new_worker(lot)
        suited = [plan for plan in every if plan.refusal(yard, lot, shape) is None]
        if not suited and is_settled(lot):
            unsuited.append(key)
        for plan in suited:
            left -= allowance.place(plan, lot, shape, left)
    for key in unsuited:
        del waiting.open[key]
    return every
