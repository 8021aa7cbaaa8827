"""The records that the ledger keeps: workers, their capacities, and what task groups hold on them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core.state.calendar import Booked
from taskyard.core.state.job import Job, TaskGroup, tally
from taskyard.model.addressing.spans import Span, Spans, positions
from taskyard.model.messages.wire import Key, Peers
from taskyard.model.records import AllocationRecord, Drain, WorkerRecord
from taskyard.model.resources import Load, Offer, ResourceRequest
from taskyard.model.states import WorkerState

GpuShares = tuple[tuple[str, int], ...]  # each GPU's UUID, and the thousandths of it that one slot has


@dataclass(slots=True, eq=False)
class Use:
    """An amount of resources that is in use. CPUs, GPUs and named resources are in thousandths."""

    gpus: dict[str, int]  # by UUID
    cpus: int = 0
    mem_bytes: int = 0
    resources: dict[str, int] = field(default_factory=dict)  # the named ones

    def charge(self, request: ResourceRequest, gpus: GpuShares, slots: int) -> None:
        """Add the resources of this many slots or, with a negative number, take them away."""
        self.cpus += request.cpus * slots
        self.mem_bytes += request.mem_bytes * slots
        for name, count in request.resources:
            tally(self.resources, name, count * slots)
        for uuid, share in gpus:
            tally(self.gpus, uuid, share * slots)


@dataclass(slots=True, eq=False)
class Capacity:
    """The CPUs, memory and named resources of one machine, which several workers may offer at once."""

    name: str  # workers that give the same name share it
    use: Use  # `use.gpus` is one dict for all capacities, since a GPU is charged across all of them
    guaranteed: Use  # the part of that which is not preemptible
    queue_cpus: dict[str, int] = field(default_factory=dict)  # the guaranteed CPUs, by queue
    workers: dict[str, "Worker"] = field(default_factory=dict)  # those that offer it, by name
    allocations: dict[int, "Allocation"] = field(default_factory=dict)  # those that are charged to it, by id


class Free(NamedTuple):
    """A summary of what a worker has free, worked out once after each change and not once for each request."""

    cpus: int  # negative while a filter refuses every request
    mem_bytes: int
    largest_gpu_share: int  # the most that is free of any one GPU
    whole_gpus: int  # how many are wholly free
    gpus: tuple[int, ...]  # what is free of each GPU


@dataclass(slots=True, eq=False)
class Worker:
    """A worker that the server knows, whether or not it is connected."""

    name: str
    record: WorkerRecord  # the part that is saved
    offer: Offer  # the resources and labels that it has
    capacity: Capacity  # where its tasks are charged
    heard_at: float  # when its last message came
    connected: bool = False  # whether it has a link to the server now
    disconnected_at: float | None = None  # when it last lost its link to this server
    heartbeat_seconds: float = 0.0  # the pace that it was last told to keep
    awaited: bool = False  # the server started less than `unreachable_after` ago, and has yet to hear from it
    has_unread: bool = False  # reports from it are waiting for a busy server to take them in
    leaving: bool = False  # it has said that it is shutting down
    has_slices: bool = False  # some of the GPUs that it offers are MIG slices
    outdated: bool = False  # it speaks another protocol, and is attached only to finish what it holds
    ends_at: float | None = None  # the end of its lifetime, if it has one; known once it has attached
    load: Load | None = None  # the memory, disk and GPU use that it last reported
    # Its own, by group and place.
    allocations: dict[tuple[TaskGroup, "Place"], "Allocation"] = field(default_factory=dict)
    slots: int = 0  # the sum over its allocations and the nominations on it
    free: Free | None = None  # a cache, which is None until `filters.free_of` fills it
    profile: int = 0  # ready workers with one number suit the same requests, but for their names; 0 while not ready
    backlog: int = 0  # its backlog in the unit of `backlog.metric`, as the last step left it
    reported_backlog: int | None = None  # the same as of its last report; None while it does not count
    report_number: int = 0  # the number of its last report, among the reports of all workers
    round_trip_seconds: float = 0.0  # to the server and back, as it measures that
    strays: set[Key] = field(default_factory=set)  # attempts that it runs, and that the ledger does not know
    unsent_limits: set[Key] = field(default_factory=set)  # attempts whose time limit changed while it was away
    quarantine: str = ""  # why it is quarantined, while it is
    quarantines: int = 0  # how often it has been quarantined, which lengthens the next time
    shunned: frozenset[str] = frozenset()  # the users for whom alone it is quarantined
    bookings: tuple[Booked, ...] = ()  # those in the calendar that keep anything of it, the earliest first
    machine_drain: Drain | None = None  # the calendar's drain of its whole machine

    @property
    def is_draining(self) -> bool:
        """Whether it takes no new tasks, because it or its machine was drained, or because it is shutting down."""
        return self.record.draining or self.leaving or self.machine_drain is not None

    @property
    def drain(self) -> Drain | None:
        """Who has drained its machine or, failing that, the worker itself."""
        return self.machine_drain or self.record.drain

    @property
    def manager(self) -> str | None:
        """The user who may resume or forget it now, as admins may. It is None if only admins may."""
        return None if self.drain and self.drain.by_admin else self.record.ownership.manager

    @property
    def state(self) -> WorkerState:
        """The state that users see, which says whether it takes new tasks."""
        if not self.connected:
            return self.record.departure or (WorkerState.RECONNECTING if self.awaited else WorkerState.UNREACHABLE)
        if self.outdated:
            return WorkerState.UPGRADING
        if self.is_draining:
            return WorkerState.DRAINING if self.allocations or self.strays or self.leaving else WorkerState.DRAINED
        return WorkerState.QUARANTINED if self.quarantine else WorkerState.READY


@dataclass(slots=True, eq=False)
class Allocation:
    """The equal slots that one task group has on one worker, and the attempts that may use them.

    A slot is the resources for one attempt at a time. The slots are interchangeable, so the worker only needs their
    number, and the server never needs to know which attempt has which: it keeps `slots <= attempts`, and the worker
    never runs more than either.
    """

    id: int  # that of its first assignment
    job: Job
    group: TaskGroup  # the job's tasks that it is for
    worker: Worker
    capacity: Capacity  # what it was charged to, even if the worker returns with another
    gpus: GpuShares  # the GPUs that all its slots use
    active_at: float  # when a slot was last granted, or an attempt last ended
    replica: Key | None = None  # the replica that its calls go to, if they need a context
    borrowed: bool = False  # its CPUs are on loan from the task that submitted it, and so are not charged
    unlent_cpus: int = 0  # the part of each borrowed slot that no loan covers, which is charged
    slots: int = 0  # how many attempts may run at once
    assignments: dict[int, "Assignment"] = field(default_factory=dict)  # by id, oldest first
    attempts: int = 0  # the sum over its assignments: on their way, in the backlog or running
    running: dict[Key, float] = field(default_factory=dict)  # the attempts that have started, and when
    # The attempts that its worker was told, on the present link, to stop.
    stopping: set[Key] = field(default_factory=set)
    peers: Peers | None = None  # the other workers of a gang, for its next assignment
    written_off: bool = False  # its worker was silent for `lost_after`, so its attempts count as lost

    @property
    def backlog(self) -> int:
        """How many of its attempts wait on the worker for one of its slots."""
        return self.attempts - self.slots

    @property
    def place(self) -> "Place":
        """Where its slots are."""
        return Place(self.worker, self.capacity, self.gpus, self.replica, self.borrowed)

    @property
    def request(self) -> ResourceRequest:
        """What each slot is charged, which leaves out borrowed CPUs."""
        return replace(self.group.request, cpus=self.unlent_cpus) if self.borrowed else self.group.request

    def attempt_keys(self) -> Iterator[Key]:
        """Yield the keys of its attempts, in the order in which they start."""
        return ((each.id, position) for each in self.assignments.values() for position in positions(each.positions))

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """Its GPUs, by the ids that its worker uses for them."""
        if not self.gpus:
            return ()
        ids = {gpu.uuid: gpu.id for gpu in self.worker.offer.gpus}
        return tuple(ids.get(uuid, uuid) for uuid, _ in self.gpus)

    def record(self) -> AllocationRecord:
        """Return the allocation in the form in which it is stored."""
        return AllocationRecord(
            id=self.id,
            job=self.job.id,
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
    """Some attempts that were sent to an allocation in one message. Its id and a position name one attempt."""

    id: int  # never reused, so that late and repeated messages are harmless
    allocation: Allocation
    number: int  # which attempt this is for each of its tasks, from 1
    positions: Spans  # the tasks whose attempt has not been accounted for
    first: int = -1  # the position that it began with; not saved
    was_recalled: bool = False  # the server has asked for some of it back; not saved
    given_back: tuple[Span, ...] = ()  # those that its worker returned without starting them; not saved


class Place(NamedTuple):
    """Where one task goes. The fields mean the same as those of `Allocation`."""

    worker: Worker
    capacity: Capacity
    gpus: GpuShares
    replica: Key | None = None
    borrowed: bool = False


@dataclass(slots=True, eq=False)
class Nomination:
    """Resources that are charged to a task group while the tasks that it preempted stop.

    It is not saved: after a restart, the first cycle makes it anew.
    """

    group: TaskGroup  # whose next tasks will start there
    places: list[Place]  # one for each task
