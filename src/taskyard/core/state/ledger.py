"""The ledger: the workers, and the one account of which task groups hold their resources.

Only grants and releases change that account, never a worker's report.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from taskyard.core.state.calendar import Calendar
from taskyard.core.state.change_log import ChangeLog
from taskyard.core.state.fair_share import Amounts, Shares
from taskyard.core.state.job import Job, K, TaskGroup, tally
from taskyard.core.state.totals import Totals
from taskyard.core.state.workers import (
    Allocation,
    Assignment,
    Capacity,
    Nomination,
    Place,
    Use,
    Worker,
)
from taskyard.model.messages.wire import Key
from taskyard.model.records import CalendarRecord
from taskyard.model.resources import Offer, ResourceRequest
from taskyard.model.states import WorkerState

_SPARE_NAMES = 16


class Ledger:
    """The workers and what is allocated on them, with the indexes and change logs that scheduling needs."""

    def __init__(self, shares: Shares, calendar: CalendarRecord | None = None) -> None:
        self.calendar = Calendar(calendar or CalendarRecord())  # the bookings and drains of machines
        self.shares = shares  # the same charges, by queue and user
        self.workers: dict[str, Worker] = {}  # by name
        self._host_workers: dict[str, dict[str, Worker]] = {}  # by the name of the host, and then their own
        self._journal_workers: dict[str, dict[str, Worker]] = {}  # likewise, by the id of their journal
        self.owners: dict[str, int] = {}  # for each user, how many workers serve only them or are quarantined for them
        self.capacities: dict[str, Capacity] = {}  # by name
        self.assignments: dict[int, Assignment] = {}  # by id
        self.nominations: dict[Nomination, None] = {}  # used as a set, oldest first
        self.preemptible_slots = 0  # how many there are in the whole cluster
        self._job_allocations: dict[int, dict[int, Allocation]] = {}  # by the id of the job, and then their own
        self.replica_slots: dict[Key, int] = {}  # how many slots of calls go to each replica
        self.gpu_use: dict[str, int] = {}  # the thousandths that are charged of each GPU, by UUID
        self.guaranteed_gpu_use: dict[str, int] = {}  # the part of that which is not preemptible
        self.gpu_workers: dict[str, dict[str, Worker]] = {}  # the workers that offer each GPU
        self.gpu_allocations: dict[str, dict[int, Allocation]] = {}  # the allocations that hold each GPU
        self.open: set[str] = set()  # the names of the connected workers with any CPU free
        self.roster = ChangeLog()  # changes to what a worker could ever take
        self.capacity_changes = ChangeLog()  # those, and changes to what it can take now
        self.openings = ChangeLog()  # of those, the ones that could let a blocked task start
        self._profiles: dict[object, int] = {}  # the number of each profile that some worker has
        self._profile_keys: dict[int, object] = {}  # the reverse
        self._profile_sizes: dict[int, int] = {}  # how many workers have each
        self._last_profile = 0  # numbers are never reused, since caches remember them
        self._totals = Totals()

    def capacity(self, name: str) -> Capacity:
        """Return the capacity with this name, and make it if there is none."""
        if name not in self.capacities:
            self.capacities[name] = Capacity(name, Use(self.gpu_use), Use(self.guaranteed_gpu_use))
        return self.capacities[name]

    def add_worker(self, worker: Worker) -> None:
        """List a worker, with the capacity and the GPUs that it offers."""
        worker.capacity = self.capacity(worker.offer.capacity)
        self.workers[worker.name] = worker.capacity.workers[worker.name] = worker
        self._host_workers.setdefault(worker.offer.host, {})[worker.name] = worker
        self._journal_workers.setdefault(worker.record.journal_id, {})[worker.name] = worker
        worker.has_slices = any(gpu.is_slice for gpu in worker.offer.gpus)
        self.apply_calendar(worker)
        self._count_owners(worker, +1)
        for gpu in worker.offer.gpus:
            self.gpu_workers.setdefault(gpu.uuid, {})[worker.name] = worker
        self.reconsider(worker)

    def apply_calendar(self, worker: Worker) -> None:
        """Copy to the worker what the calendar says of its machine."""
        worker.bookings = self.calendar.booked_of(worker.offer)
        worker.machine_drain = self.calendar.drains.get(worker.offer.host)

    def workers_on(self, host: str) -> list[Worker]:
        """Return the workers of the machine with this host name."""
        return list(self._host_workers.get(host, {}).values())

    def workers_with_journal(self, journal_id: str) -> list[Worker]:
        """Return the workers that last attached with this journal."""
        return list(self._journal_workers.get(journal_id, {}).values())

    def remove_worker(self, worker: Worker) -> None:
        """Stop listing a worker. Its allocations are not touched."""
        del self.workers[worker.name], worker.capacity.workers[worker.name]
        _discard(self._host_workers, worker.offer.host, worker.name)
        _discard(self._journal_workers, worker.record.journal_id, worker.name)
        self._count_owners(worker, -1)
        for gpu in worker.offer.gpus:
            _discard(self.gpu_workers, gpu.uuid, worker.name)
        self._drop_if_unused(worker.capacity)
        self.reconsider(worker)

    def _count_owners(self, worker: Worker, sign: int) -> None:
        """Add the worker to `owners` or, with a negative sign, take it out."""
        ownership = worker.record.ownership
        users = worker.shunned if ownership.serves_all else (ownership.user,)
        for user in users:
            tally(self.owners, user, sign)

    def shun(self, worker: Worker, users: frozenset[str]) -> None:
        """Set the users for whom the worker is quarantined."""
        self._count_owners(worker, -1)
        worker.shunned = users
        self._count_owners(worker, +1)
        self.reconsider(worker)

    def reconsider(self, worker: Worker) -> None:
        """Record that the tasks which this worker could ever take may have changed."""
        self.roster.note(worker.name)
        offer, ownership = worker.offer, worker.record.ownership
        is_listed = self.workers.get(worker.name) is worker
        is_ready = worker.state is WorkerState.READY and worker.load and not worker.strays
        sizes = offer.cpus, offer.mem_bytes, offer.tmp_bytes, *((gpu.mem_bytes, gpu.is_slice) for gpu in offer.gpus)
        traits = frozenset(offer.labels.items()), frozenset(offer.resources.items()), offer.python, offer.automatic
        users = None if ownership.serves_all else ownership.user, worker.shunned
        self._set_profile(worker, (users, sizes, traits) if is_ready and is_listed else None)
        self.touch(worker, opening=True)
        if not is_listed:
            self.open.discard(worker.name)
        sharers = self.capacities[offer.capacity].workers if offer.capacity in self.capacities else {}
        self._totals.set_capacity(offer.capacity, _present_offers(sharers))
        for gpu in offer.gpus:
            self._totals.set_gpu(gpu.uuid, is_offered=bool(_present_offers(self.gpu_workers.get(gpu.uuid, {}))))

    def _set_profile(self, worker: Worker, key: object) -> None:
        """Give the worker the number of this profile, or 0 for None. A profile that no worker has is forgotten."""
        if key is not None and key not in self._profiles:
            self._last_profile += 1
            self._profiles[key], self._profile_keys[self._last_profile] = self._last_profile, key
        old = worker.profile
        worker.profile = self._profiles.get(key, 0)
        if worker.profile:
            tally(self._profile_sizes, worker.profile, +1)
        if old:
            tally(self._profile_sizes, old, -1)
            if old not in self._profile_sizes:
                del self._profiles[self._profile_keys.pop(old)]

    def touch(self, worker: Worker, *, opening: bool) -> None:
        """Record that what this worker can take now has changed. `opening` says that it may take more than before."""
        self.capacity_changes.note(worker.name)
        if opening:
            self.openings.note(worker.name)
        worker.free = None
        if worker.connected and worker.capacity.use.cpus < worker.offer.cpus:
            self.open.add(worker.name)
        else:
            self.open.discard(worker.name)

    def most_free_cpus(self) -> int:
        """Return the most CPUs that any connected worker has free. It passes over all that have any."""
        self.open = set(self.open)  # a set that once held every worker stays as slow to pass over, and a copy does not
        workers = map(self.workers.__getitem__, self.open)
        return max((worker.offer.cpus - worker.capacity.use.cpus for worker in workers), default=0)

    def allocations_of(self, job: Job) -> dict[int, Allocation]:
        """Return the job's allocations, by id."""
        return self._job_allocations.get(job.id, {})

    def allocations_of_all(self, jobs: Iterable[Job]) -> Iterator[Allocation]:
        """Yield the allocations of each of these jobs in turn."""
        return (allocation for job in jobs for allocation in self.allocations_of(job).values())

    def add_allocation(self, allocation: Allocation) -> None:
        """Enter a new allocation into every index. Nothing is charged yet."""
        allocation.worker.allocations[allocation.group, allocation.place] = allocation
        allocation.capacity.allocations[allocation.id] = allocation
        self._job_allocations.setdefault(allocation.job.id, {})[allocation.id] = allocation
        for uuid, _ in allocation.gpus:
            self.gpu_allocations.setdefault(uuid, {})[allocation.id] = allocation

    def remove_allocation(self, allocation: Allocation) -> None:
        """Take an allocation that has no slots left out of every index."""
        del allocation.worker.allocations[allocation.group, allocation.place]
        del allocation.capacity.allocations[allocation.id]
        _discard(self._job_allocations, allocation.job.id, allocation.id)
        for uuid, _ in allocation.gpus:
            _discard(self.gpu_allocations, uuid, allocation.id)
        self._drop_if_unused(allocation.capacity)

    def charge(self, allocation: Allocation, slots: int) -> None:
        """Grant slots to the allocation or, with a negative number, release them."""
        allocation.slots += slots
        self._charge_slots(allocation.group, allocation.request, allocation, slots)
        if allocation.replica:
            tally(self.replica_slots, allocation.replica, slots)

    def assignment_of(self, key: Key) -> Assignment | None:
        """Return the assignment that holds this attempt, or None if the attempt is no longer with a worker."""
        assignment = self.assignments.get(key[0])
        return assignment if assignment and key[1] in assignment.positions else None

    def charge_nomination(self, nomination: Nomination, sign: int) -> None:
        """Charge a nomination's places to its group or, with a negative sign, release them."""
        nomination.group.nominations += sign * len(nomination.places)
        for place in nomination.places:
            self._charge_slots(nomination.group, nomination.group.request, place, sign)

    def _charge_slots(self, group: TaskGroup, request: ResourceRequest, where: Allocation | Place, slots: int) -> None:
        """Enter slots into every account: the worker's, the job's, the capacity's and the fair shares."""
        capacity, gpus = where.capacity, where.gpus
        where.worker.slots += 0 if request.replica else slots  # a replica and its call are one task
        group.job.slots += slots
        capacity.use.charge(request, gpus, slots)
        if request.preemptible:
            self.preemptible_slots += slots
        else:
            capacity.guaranteed.charge(request, gpus, slots)
            tally(capacity.queue_cpus, request.queue, request.cpus * slots)
        self.shares.charge(request, group.job.user, sum(share for _, share in gpus) if gpus else 0, slots)
        sharers = self.sharers(capacity, (uuid for uuid, _ in gpus)) if gpus else capacity.workers.values()
        for worker in sharers:
            self.touch(worker, opening=slots < 0)

    def departed(self, names: Collection[str]) -> list[str]:
        """Pick out the names of workers that have left, but only once they have piled up, so that asking is cheap."""
        if len(names) <= 2 * len(self.workers) + _SPARE_NAMES:
            return []
        return [name for name in names if name not in self.workers]

    def totals(self) -> Amounts:
        """Return the CPUs, memory and GPUs of the whole cluster, without the workers that are stopped or dead."""
        return self._totals.amounts

    def sharers(self, capacity: Capacity, uuids: Iterable[str]) -> Iterable[Worker]:
        """Return the workers that offer this capacity or any of these GPUs."""
        workers = capacity.workers
        for uuid in uuids:
            workers = workers | self.gpu_workers.get(uuid, {})
        return workers.values()

    def sharers_of(self, worker: Worker) -> Iterable[Worker]:
        """Return the workers that offer the same capacity or any of the same GPUs as this one, itself included."""
        return self.sharers(worker.capacity, (gpu.uuid for gpu in worker.offer.gpus))

    def allocations_in_the_way(self, worker: Worker) -> Iterable[Allocation]:
        """Return the allocations that hold anything that this worker offers."""
        allocations = worker.capacity.allocations
        for gpu in worker.offer.gpus:
            allocations = allocations | self.gpu_allocations.get(gpu.uuid, {})
        return allocations.values()

    def _drop_if_unused(self, capacity: Capacity) -> None:
        if not capacity.workers and not capacity.allocations:
            del self.capacities[capacity.name]


def _discard(tables: dict[K, dict[Any, Any]], name: K, key: object) -> None:
    """Remove one entry from a table of tables, and the inner table with its last. An offer may list a GPU twice."""
    entries = tables.get(name, {})
    entries.pop(key, None)
    if not entries:
        tables.pop(name, None)


def _present_offers(workers: dict[str, Worker]) -> list[Offer]:
    return [worker.offer for worker in workers.values() if not worker.record.departure]
