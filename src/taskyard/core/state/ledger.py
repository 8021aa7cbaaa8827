"""The one account of who holds what. Only grants and releases change it, never a worker's report."""

from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from taskyard.core.state.fair_share import Amounts, Shares
from taskyard.core.state.job import Job, K, TaskGroup, tally
from taskyard.model.records import AllocationRecord, WorkerRecord
from taskyard.model.resources import Load, Offer, ResourceRequest
from taskyard.model.spans import Span, Spans, positions
from taskyard.model.states import WorkerState
from taskyard.model.units import WHOLE
from taskyard.model.wire import Key, Peers

GpuShares = tuple[tuple[str, int], ...]  # UUID and thousandths
_SPARE_NAMES = 16


@dataclass(slots=True, eq=False)
class Use:
    """What is charged."""

    gpus: dict[str, int]  # by UUID
    cpus: int = 0
    mem_bytes: int = 0
    resources: dict[str, int] = field(default_factory=dict)

    def charge(self, request: ResourceRequest, gpus: GpuShares, slots: int) -> None:
        self.cpus += request.cpus * slots
        self.mem_bytes += request.mem_bytes * slots
        for name, count in request.resources:
            tally(self.resources, name, count * slots)
        for uuid, share in gpus:
            tally(self.gpus, uuid, share * slots)


@dataclass(slots=True, eq=False)
class Capacity:
    name: str
    use: Use  # every room's `use.gpus` is the same dict: a device is charged across all rooms
    guaranteed: Use  # the part of that which is not preemptible
    queue_cpus: dict[str, int] = field(default_factory=dict)  # the firm CPUs, by queue
    workers: dict[str, "Worker"] = field(default_factory=dict)
    allocations: dict[int, "Allocation"] = field(default_factory=dict)


class Free(NamedTuple):
    """A worker's room at a glance, worked out once after each change and not once for each shape."""

    cpus: int  # negative while a rule refuses whatever the shape
    mem_bytes: int
    largest_gpu_share: int
    whole_gpus: int
    gpus: tuple[int, ...]  # what is free of each


@dataclass(slots=True, eq=False)
class Worker:
    name: str
    record: WorkerRecord
    offer: Offer
    capacity: Capacity
    heard_at: float
    connected: bool = False
    has_unread: bool = False  # reports of it wait for a busy server to take them in
    leaving: bool = False
    has_slices: bool = False  # some of the GPUs that it offers are MIG slices
    outdated: bool = False  # it speaks another protocol, and is attached only to finish what it holds
    ends_at: float | None = None  # known once it has attached
    load: Load | None = None
    allocations: dict[tuple[TaskGroup, "Place"], "Allocation"] = field(default_factory=dict)
    slots: int = 0  # the sum over its lanes and the holds on it
    free: Free | None = None  # None until it is asked for
    kind: int = 0  # ready workers of one kind differ, for suitability, only in their names; 0 while not ready
    backlog: int = 0  # by `backlog.metric`, as the last step left it
    reported_backlog: int | None = None  # as its last report left it; None while it does not count towards the limit
    report_number: int = 0  # among the reports of all workers
    round_trip_seconds: float = 0.0
    strays: set[Key] = field(default_factory=set)  # it runs these, and the ledger does not know them
    unsent_limits: set[Key] = field(default_factory=set)  # attempts whose time limit changed while it was away
    quarantine: str = ""  # why it is quarantined, while it is
    quarantines: int = 0
    shunned: frozenset[str] = frozenset()  # the users for whom alone it is quarantined

    @property
    def state(self) -> WorkerState:
        if not self.connected:
            return WorkerState.UNREACHABLE
        if self.outdated:
            return WorkerState.UPGRADING
        if self.record.draining or self.leaving:
            return WorkerState.DRAINING
        return WorkerState.QUARANTINED if self.quarantine else WorkerState.READY


@dataclass(slots=True, eq=False)
class Allocation:
    """The equal slots that one lot has on one worker, and the attempts that may use them.

    The slots are interchangeable, so the worker only needs their number, and the server never needs to know which
    attempt has which: it keeps `slots <= attempts`, and the worker never runs more than either.
    """

    id: int
    group: TaskGroup
    worker: Worker
    capacity: Capacity  # what it was charged to, even if the worker returns with another
    gpus: GpuShares
    active_at: float  # when a slot was last granted, or an attempt last ended
    replica: Key | None = None  # that its calls go to
    borrowed: bool = False  # its CPUs are on loan from the task that submitted it, and so are not charged
    unlent_cpus: int = 0  # the part of each borrowed slot that no loan covers, which is charged; loans.py keeps it
    slots: int = 0
    assignments: dict[int, "Assignment"] = field(default_factory=dict)  # oldest first
    attempts: int = 0  # the sum over its assignments: sent, held or running
    running: dict[Key, float] = field(default_factory=dict)  # since when
    stopping: set[Key] = field(default_factory=set)  # asked, on this link, to make way or to follow a peer
    peers: Peers | None = None  # for its next assignment
    written_off: bool = False  # its worker was silent for `lost_after`

    @property
    def backlog(self) -> int:
        return self.attempts - self.slots

    @property
    def place(self) -> "Place":
        return Place(self.worker, self.capacity, self.gpus, self.replica, self.borrowed)

    @property
    def request(self) -> ResourceRequest:
        """What each slot is charged."""
        return replace(self.group.request, cpus=self.unlent_cpus) if self.borrowed else self.group.request

    def attempt_keys(self) -> Iterator[Key]:
        """In the order in which they start."""
        return ((each.id, position) for each in self.assignments.values() for position in positions(each.positions))

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        if not self.gpus:
            return ()
        ids = {gpu.uuid: gpu.id for gpu in self.worker.offer.gpus}
        return tuple(ids.get(uuid, uuid) for uuid, _ in self.gpus)

    def record(self) -> AllocationRecord:
        return AllocationRecord(
            id=self.id,
            job=self.group.job.id,
            task_config_index=self.group.number,
            worker=self.worker.name,
            capacity=self.capacity.name,
            gpus=self.gpus,
            slots=self.slots,
            assignments=[(each.id, each.number, list(each.positions)) for each in self.assignments.values()],
            written_off=self.written_off,
            replica=self.replica,
            borrowed=self.borrowed,
        )


@dataclass(slots=True, eq=False)
class Assignment:
    id: int
    allocation: Allocation
    number: int  # which try this is for each of its tasks
    positions: Spans  # those whose end is unknown
    first: int = -1  # the position that it began with; not saved
    was_recalled: bool = False  # the server has asked for some of it back; not saved
    given_back: tuple[Span, ...] = ()  # those that its worker returned without starting them; not saved


class Place(NamedTuple):
    """Where one task goes."""

    worker: Worker
    capacity: Capacity
    gpus: GpuShares
    replica: Key | None = None
    borrowed: bool = False


@dataclass(slots=True, eq=False)
class Nomination:
    """Room that is charged to a lot while preemptible tasks leave it. It is not saved: a pass makes it anew."""

    group: TaskGroup
    places: list[Place]


class ChangeLog:
    """Which workers changed, so that a reader's work is in proportion to the changes and not to the workers."""

    def __init__(self) -> None:
        self.version = 0
        self._versions: OrderedDict[str, int] = OrderedDict()

    def note(self, name: str) -> None:
        self.version += 1
        self._versions[name] = self.version
        self._versions.move_to_end(name)

    def __len__(self) -> int:
        return len(self._versions)

    def keep_only(self, names: Container[str]) -> None:
        """A reader that is behind will never hear of the others."""
        self._versions = OrderedDict(each for each in self._versions.items() if each[0] in names)

    def latest_first(self) -> Iterator[str]:
        return reversed(self._versions)

    def since(self, version: int) -> list[str]:
        names = []
        for name, changed in reversed(self._versions.items()):
            if changed <= version:
                break
            names.append(name)
        return names


class Ledger:
    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        self.workers: dict[str, Worker] = {}
        self.owners: dict[str, int] = {}  # how many workers serve only this user, or shun them
        self.capacities: dict[str, Capacity] = {}
        self.assignments: dict[int, Assignment] = {}
        self.nominations: dict[Nomination, None] = {}  # oldest first
        self.preemptible_slots = 0
        self._job_allocations: dict[int, dict[int, Allocation]] = {}
        self.replica_slots: dict[Key, int] = {}  # of calls, by the replica that they go to
        self.gpu_use: dict[str, int] = {}
        self.guaranteed_gpu_use: dict[str, int] = {}
        self.gpu_workers: dict[str, dict[str, Worker]] = {}  # who offers each device
        self.gpu_allocations: dict[str, dict[int, Allocation]] = {}  # who holds each device
        self.open: set[str] = set()  # the connected workers with any CPU free
        self.roster = ChangeLog()  # changes to what a worker could ever take
        self.capacity_changes = ChangeLog()  # those, and changes to what it can take now
        self.openings = ChangeLog()  # of those, the ones that could let a blocked task start
        self._kinds: dict[object, int] = {}  # the number of each kind that some worker has
        self._kind_keys: dict[int, object] = {}  # the reverse
        self._kind_sizes: dict[int, int] = {}  # how many workers have each
        self._last_kind = 0  # numbers are never reused, since caches remember them
        self._totals = (0, (0, 0, 0))  # and the version of the roster that they are of

    def capacity(self, name: str) -> Capacity:
        if name not in self.capacities:
            self.capacities[name] = Capacity(name, Use(self.gpu_use), Use(self.guaranteed_gpu_use))
        return self.capacities[name]

    def add_worker(self, worker: Worker) -> None:
        worker.capacity = self.capacity(worker.offer.capacity)
        self.workers[worker.name] = worker.capacity.workers[worker.name] = worker
        worker.has_slices = any(gpu.is_slice for gpu in worker.offer.gpus)
        self._count_owners(worker, +1)
        for gpu in worker.offer.gpus:
            self.gpu_workers.setdefault(gpu.uuid, {})[worker.name] = worker
        self.reconsider(worker)

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker.name], worker.capacity.workers[worker.name]
        self._count_owners(worker, -1)
        for gpu in worker.offer.gpus:
            _discard(self.gpu_workers, gpu.uuid, worker.name)
        self._drop_if_unused(worker.capacity)
        self.reconsider(worker)

    def _count_owners(self, worker: Worker, sign: int) -> None:
        ownership = worker.record.ownership
        for user in worker.shunned if ownership.serves_all else (ownership.user,):
            tally(self.owners, user, sign)

    def shun(self, worker: Worker, users: frozenset[str]) -> None:
        self._count_owners(worker, -1)
        worker.shunned = users
        self._count_owners(worker, +1)
        self.reconsider(worker)

    def reconsider(self, worker: Worker) -> None:
        self.roster.note(worker.name)
        offer, is_ready = worker.offer, worker.state is WorkerState.READY and worker.load and not worker.strays
        sizes = offer.cpus, offer.mem_bytes, *((gpu.mem_bytes, gpu.is_slice) for gpu in offer.gpus)
        kind = sizes, frozenset(offer.labels.items()), frozenset(offer.resources.items()), offer.python, offer.automatic
        users = None if worker.record.ownership.serves_all else worker.record.ownership.user
        is_listed = self.workers.get(worker.name) is worker
        self._set_kind(worker, (users, worker.shunned, kind) if is_ready and is_listed else None)
        self.touch(worker, opening=True)
        if not is_listed:
            self.open.discard(worker.name)

    def _set_kind(self, worker: Worker, key: object) -> None:
        """Give the worker the number of this kind, or 0 for None. A kind is forgotten once no worker has it."""
        if key is not None and key not in self._kinds:
            self._last_kind += 1
            self._kinds[key], self._kind_keys[self._last_kind] = self._last_kind, key
        old, worker.kind = worker.kind, self._kinds.get(key, 0)
        if worker.kind:
            tally(self._kind_sizes, worker.kind, +1)
        if old:
            tally(self._kind_sizes, old, -1)
            if old not in self._kind_sizes:
                del self._kinds[self._kind_keys.pop(old)]

    def touch(self, worker: Worker, *, opening: bool) -> None:
        self.capacity_changes.note(worker.name)
        if opening:
            self.openings.note(worker.name)
        worker.free = None
        if worker.connected and worker.capacity.use.cpus < worker.offer.cpus:
            self.open.add(worker.name)
        else:
            self.open.discard(worker.name)

    def allocations_of(self, job: Job) -> dict[int, Allocation]:
        return self._job_allocations.get(job.id, {})

    def add_allocation(self, allocation: Allocation) -> None:
        allocation.worker.allocations[allocation.group, allocation.place] = allocation.capacity.allocations[
            allocation.id
        ] = allocation
        allocation.group.job.allocations[allocation.id] = allocation
        self._job_allocations.setdefault(allocation.group.job.id, {})[allocation.id] = allocation
        for uuid, _ in allocation.gpus:
            self.gpu_allocations.setdefault(uuid, {})[allocation.id] = allocation

    def remove_allocation(self, allocation: Allocation) -> None:
        del (
            allocation.worker.allocations[allocation.group, allocation.place],
            allocation.capacity.allocations[allocation.id],
        )
        del allocation.group.job.allocations[allocation.id]
        _discard(self._job_allocations, allocation.group.job.id, allocation.id)
        for uuid, _ in allocation.gpus:
            _discard(self.gpu_allocations, uuid, allocation.id)
        self._drop_if_unused(allocation.capacity)

    def charge(self, allocation: Allocation, slots: int) -> None:
        """Grant slots to the lane or, with a negative number, release them."""
        allocation.slots += slots
        self._book(allocation.group, allocation.request, allocation, slots)
        if allocation.replica:
            tally(self.replica_slots, allocation.replica, slots)

    def charge_nomination(self, hold: Nomination, sign: int) -> None:
        hold.group.nominations += sign * len(hold.places)
        for place in hold.places:
            self._book(hold.group, hold.group.request, place, sign)

    def _book(self, group: TaskGroup, request: ResourceRequest, where: Allocation | Place, slots: int) -> None:
        capacity, gpus = where.capacity, where.gpus
        where.worker.slots += 0 if request.replica else slots  # a replica and its call are one task
        group.job.slots += slots
        capacity.use.charge(request, gpus, slots)
        if request.preemptible:
            self.preemptible_slots += slots
        else:
            capacity.guaranteed.charge(request, gpus, slots)
            tally(capacity.queue_cpus, request.queue, request.cpus * slots)
        self.shares.charge(request, group.job.config.user, sum(share for _, share in gpus), slots)
        for worker in self.sharers(capacity, (uuid for uuid, _ in gpus)):
            self.touch(worker, opening=slots < 0)

    def departed(self, names: Collection[str]) -> list[str]:
        """Pick out the names of workers that have left, but only once they have piled up, so that asking is cheap."""
        if len(names) <= 2 * len(self.workers) + _SPARE_NAMES:
            return []
        return [name for name in names if name not in self.workers]

    def totals(self) -> Amounts:
        """The CPUs, memory and GPUs of the whole cluster."""
        if self._totals[0] != self.roster.version:
            capacities = [
                [worker.offer for worker in capacity.workers.values()]
                for capacity in self.capacities.values()
                if capacity.workers
            ]
            cpus = sum(max(offer.cpus for offer in offers) for offers in capacities)
            mem_bytes = sum(max(offer.mem_bytes for offer in offers) for offers in capacities)
            self._totals = self.roster.version, (cpus, mem_bytes, WHOLE * len(self.gpu_workers))
        return self._totals[1]

    def sharers(self, capacity: Capacity, uuids: Iterable[str]) -> Iterable[Worker]:
        """The workers that offer this room or any of these devices."""
        workers = capacity.workers
        for uuid in uuids:
            workers = workers | self.gpu_workers.get(uuid, {})
        return workers.values()

    def sharers_of(self, worker: Worker) -> Iterable[Worker]:
        """Return the workers that offer the same capacity or any of the same GPUs as this one, itself included."""
        return self.sharers(worker.capacity, (gpu.uuid for gpu in worker.offer.gpus))

    def allocations_in_the_way(self, worker: Worker) -> Iterable[Allocation]:
        """The lanes that hold anything that this worker offers."""
        allocations = worker.capacity.allocations
        for gpu in worker.offer.gpus:
            allocations = allocations | self.gpu_allocations.get(gpu.uuid, {})
        return allocations.values()

    def _drop_if_unused(self, capacity: Capacity) -> None:
        if not capacity.workers and not capacity.allocations:
            del self.capacities[capacity.name]


def _discard(by_device: dict[K, dict[Any, Any]], uuid: K, key: object) -> None:
    """Remove one entry of a device, and the device with its last. An offer may list a device twice."""
    entries = by_device.get(uuid, {})
    entries.pop(key, None)
    if not entries:
        by_device.pop(uuid, None)
