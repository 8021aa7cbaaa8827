"""Work out how many new workers the waiting tasks would fill, by placing them on imagined workers with the filters."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from taskyard.core.autoscale.pool_state import PoolState, is_settled
from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters
from taskyard.core.policy.filters import FilterReason
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import CPUS, GPUS
from taskyard.core.state.job import TaskGroup, tally
from taskyard.core.state.workers import Capacity, Use, Worker
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.limits import MAX_AMOUNT, MAX_SIZE_BYTES
from taskyard.model.reasons import Code
from taskyard.model.records import WorkerOwnership, WorkerRecord
from taskyard.model.resources import Gpu, Offer, ResourceRequest

SHORT_LIVED = FilterReason(Code.TOO_BIG, "short-lived")
TOO_FEW = FilterReason(Code.TOO_FEW_WORKERS, "")


class PoolPlan:
    """The workers that one pool would add, as waiting tasks are placed on them."""

    def __init__(self, state: PoolState, pool: Pool) -> None:
        self.state, self.pool = state, pool
        self.model = _model_worker(state, pool)  # what a new worker of the pool looks like
        reported = self.model.record.lifetime
        self.lifetime_seconds = pool.time or (reported.whole_seconds if reported else None)  # of each worker
        self.spare = max(state.most - len(state.busy), 0)  # how many more workers it may add
        self.workers = 0  # how many it has added
        self.requests: list[ResourceRequest] = []  # those of the tasks that were placed
        self.longest: TaskGroup | None = None  # the placed group that needs a worker for longest
        self._with_capacity: list[_Alike] = []  # the added workers that could take more

    def refusal(self, cluster: ClusterState, group: TaskGroup, request: ResourceRequest) -> FilterReason | None:
        """Return what would keep the task from a new worker of this pool, if anything."""
        if found := filters.refusals(filters.PERMANENT, self.model, request, cluster.settings):
            return found[0]
        if self.lifetime_seconds and lifetime.needed_seconds(group) > self.lifetime_seconds:
            return SHORT_LIVED
        return TOO_FEW if request.nodes > self.state.most > 0 else None

    def take(self, cluster: ClusterState, group: TaskGroup, request: ResourceRequest, count: int) -> int:
        """Place up to `count` tasks, adding workers as needed, and return how many were placed.

        It is first fit, done on whole batches of equal workers at once.
        """
        most = min(count // request.nodes if request.nodes else count, count if self.pool.retain else 1)
        left = count
        batches, self._with_capacity = self._with_capacity, []
        for batch in batches:
            left -= self._fill(cluster, batch, request, left, most)
        if left and self.spare:
            each = _charge(cluster, _copy(self.model), request, min(most, left))
            added = min(-(-left // each), self.spare)
            self.spare -= added
            self.workers += added
            left -= self._fill(cluster, _Alike(self.model, added), request, left, most)
        if left < count:
            self.requests.append(request)
            if lifetime.needed_seconds(group) > (lifetime.needed_seconds(self.longest) if self.longest else 0):
                self.longest = group
        return count - left

    def _fill(self, cluster: ClusterState, batch: "_Alike", request: ResourceRequest, count: int, most: int) -> int:
        """Place up to `count` tasks on a batch, at most `most` on each worker, and return how many were placed."""
        taken, untouched = 0, batch.count
        # This runs twice at most: for the workers that are filled, and for the one that takes the remainder.
        while taken < count and untouched:
            worker = _copy(batch.worker)
            if not (each := _charge(cluster, worker, request, min(most, count - taken))):
                break
            alike = min(untouched, (count - taken) // each)
            taken += alike * each
            untouched -= alike
            if self.pool.retain and worker.capacity.use.cpus < worker.offer.cpus:
                self._with_capacity.append(_Alike(worker, alike))
        if untouched:
            self._with_capacity.append(_Alike(batch.worker, untouched))
        return taken


@dataclass(slots=True)
class _Alike:
    """A batch of imagined workers that all have the same tasks."""

    worker: Worker  # stands for each of them
    count: int


def _model_worker(state: PoolState, pool: Pool) -> Worker:
    """Return an imagined idle worker of the pool.

    What the settings leave open is taken to be plenty, until a real worker has shown otherwise.
    """
    if state.sample:
        record = replace(state.sample, offer=replace(state.sample.offer, name=""))
    else:
        offer = Offer(
            name="",
            host="",
            capacity="",
            labels=dict(pool.labels),
            cpus=pool.cpus,
            mem_bytes=pool.mem or MAX_SIZE_BYTES,
            gpus=tuple(Gpu(str(number), str(number), MAX_SIZE_BYTES) for number in range(pool.gpus)),
            max_tasks=MAX_AMOUNT,
        )
        ownership = WorkerOwnership(user=pool.owner or "", pool=state.name, serves_all=pool.shared)
        record = WorkerRecord(offer=offer, journal_id="", boot_id="", ownership=ownership)
    return Worker("", record, record.offer, Capacity("", Use({}), Use({})), 0.0)


def _copy(worker: Worker) -> Worker:
    """Return a copy of an imagined worker that can be charged separately."""
    use = worker.capacity.use
    copied = Use(dict(use.gpus), use.cpus, use.mem_bytes, dict(use.resources))
    capacity = Capacity("", copied, copied, dict(worker.capacity.queue_cpus))
    return Worker("", worker.record, worker.offer, capacity, 0.0, slots=worker.slots)


def _charge(cluster: ClusterState, worker: Worker, request: ResourceRequest, most: int) -> int:
    """Charge an imagined worker with as many tasks as fit, up to `most`, and return how many that is."""
    capacity, count = worker.capacity, 0
    while count < most and filters.passes(filters.CAPACITY, worker, request, cluster.settings):
        gpus = filters.pick_gpus(worker, capacity.use, request) if request.gpu_count else ()
        capacity.use.charge(request, gpus or (), +1)
        tally(capacity.queue_cpus, request.queue, 0 if request.preemptible else request.cpus)
        worker.slots += 1
        count += 1
    return count


class _Allowance:
    """Counts planned tasks against the queues' caps, --max-running and max_replicas, so that none is exceeded."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._counted: Counter[object] = Counter()  # by the key of each limit

    def limits(self, group: TaskGroup, request: ResourceRequest, model: Worker) -> list[tuple[object, int, int]]:
        """Return each limit on the group's tasks: a key for it, what is left of it, and what one task costs."""
        cluster, job, user = self._cluster, group.job, group.job.user
        found: list[tuple[object, int, int]] = []
        if job.config.max_running:
            found.append((id(job.siblings or job), job.free_slots, 1))
        if limit := job.kind.growth_limit():
            found.append((("kind", limit[0]), limit[1], 1))
        if not request.preemptible:
            queue, shares = cluster.settings.queues[request.queue], cluster.ledger.shares
            held, own = shares.of_queue(False, request.queue).held, shares.of_user(False, request.queue, user).held
            gpus = sum(share for _, share in filters.pick_gpus(model, filters.NOTHING_USED, request) or ())
            caps = (
                ((request.queue, CPUS), queue.max_cpus, held[CPUS], request.cpus),
                ((request.queue, GPUS), queue.max_gpus, held[GPUS], gpus),
                ((request.queue, user), queue.max_gpus_per_user, own[GPUS], gpus),
            )
            found += [(name, cap - used, cost) for name, cap, used, cost in caps if cap is not None and cost]
        return found

    def place(self, plan: PoolPlan, group: TaskGroup, request: ResourceRequest, count: int) -> int:
        """Place as many of `count` tasks in the plan as the limits allow, and return how many were placed."""
        limits = self.limits(group, request, plan.model)
        count = min([count, *((left - self._counted[name]) // cost for name, left, cost in limits)])
        count -= count % (request.nodes or 1)
        taken = plan.take(self._cluster, group, request, count) if count > 0 else 0
        for name, _, cost in limits:
            self._counted[name] += taken * cost
        return taken


def plans(cluster: ClusterState) -> list[PoolPlan]:
    """Return an empty plan for each pool, in the order in which pools are offered a task.

    Those that are not failing come first, then those with the fewest GPUs, and then it goes by name.
    """
    found = [PoolPlan(state, state.settings) for state in cluster.pools.pool_states.values() if state.settings]
    return sorted(found, key=lambda plan: (cluster.now < plan.state.next_try, plan.pool.gpus, plan.state.name))


def fill(cluster: ClusterState) -> list[PoolPlan]:
    """Return each pool's plan, with the waiting tasks placed in them.

    Each task counts for one pool. It stops looking once every pool would be at its max.
    """
    waiting, every, allowance = cluster.pools.waiting, plans(cluster), _Allowance(cluster)
    unsuited = []
    for key, line in waiting.open.items():
        if not any(plan.spare for plan in every):
            break
        group, left = line.head, line.count
        request = group.job.kind.request_on_new_worker(group.request)
        suited = [plan for plan in every if plan.refusal(cluster, group, request) is None]
        if not suited and is_settled(group):
            unsuited.append(key)
        for plan in suited:
            left -= allowance.place(plan, group, request, left)
    for key in unsuited:
        del waiting.open[key]
    return every
