"""The one account of who holds what. Only grants and releases change it, never a worker's report."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from taskyard.core.job import Lot, tally
from taskyard.model.records import LaneRecord, WorkerRecord
from taskyard.model.resources import Load, Offer, Shape
from taskyard.model.spans import Spans
from taskyard.model.states import WorkerState
from taskyard.model.wire import Key

GpuShares = tuple[tuple[str, int], ...]  # UUID and thousandths


@dataclass(slots=True, eq=False)
class Use:
    """What is charged."""

    gpus: dict[str, int]  # by UUID
    cpus: int = 0
    mem_bytes: int = 0
    resources: dict[str, int] = field(default_factory=dict)

    def charge(self, shape: Shape, gpus: GpuShares, slots: int) -> None:
        self.cpus += shape.cpus * slots
        self.mem_bytes += shape.mem_bytes * slots
        for name, count in shape.resources:
            tally(self.resources, name, count * slots)
        for uuid, share in gpus:
            tally(self.gpus, uuid, share * slots)

    def copy_for(self, offer: Offer) -> "Use":
        gpus = {gpu.uuid: self.gpus[gpu.uuid] for gpu in offer.gpus if gpu.uuid in self.gpus}
        return Use(gpus, self.cpus, self.mem_bytes, dict(self.resources))


@dataclass(slots=True, eq=False)
class Room:
    name: str
    use: Use  # every room's `use.gpus` is the same dict: a device is charged across all rooms
    workers: dict[str, "Worker"] = field(default_factory=dict)
    lanes: dict[int, "Lane"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Worker:
    name: str
    record: WorkerRecord
    offer: Offer
    room: Room
    heard_at: float
    connected: bool = False
    leaving: bool = False
    load: Load | None = None
    lanes: dict[tuple[Lot, Room, GpuShares], "Lane"] = field(default_factory=dict)
    slots: int = 0  # the sum over its lanes
    strays: set[Key] = field(default_factory=set)  # it runs these, and the ledger does not know them
    quarantine: str = ""  # why it is quarantined, while it is
    quarantines: int = 0

    @property
    def state(self) -> WorkerState:
        if not self.connected:
            return WorkerState.UNREACHABLE
        if self.record.draining or self.leaving:
            return WorkerState.DRAINING
        return WorkerState.QUARANTINED if self.quarantine else WorkerState.READY


@dataclass(slots=True, eq=False)
class Lane:
    """The equal slots that one lot has on one worker, and the attempts that may use them.

    The slots are interchangeable, so the worker only needs their number, and the server never needs to know which
    attempt has which: it keeps `slots <= attempts`, and the worker never runs more than either.
    """

    id: int
    lot: Lot
    worker: Worker
    room: Room  # what it was charged to, even if the worker returns with another
    gpus: GpuShares
    active_at: float  # when a slot was last granted, or an attempt last ended
    slots: int = 0
    assignments: dict[int, "Assignment"] = field(default_factory=dict)  # oldest first
    attempts: int = 0  # the sum over its assignments: sent, held or running
    running: dict[Key, float] = field(default_factory=dict)  # since when
    written_off: bool = False  # its worker was silent for `lost_after`

    @property
    def backlog(self) -> int:
        return self.attempts - self.slots

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        if not self.gpus:
            return ()
        ids = {gpu.uuid: gpu.id for gpu in self.worker.offer.gpus}
        return tuple(ids.get(uuid, uuid) for uuid, _ in self.gpus)

    def record(self) -> LaneRecord:
        return LaneRecord(
            id=self.id,
            job=self.lot.job.id,
            terms=self.lot.number,
            worker=self.worker.name,
            room=self.room.name,
            gpus=self.gpus,
            slots=self.slots,
            assignments=[(each.id, each.number, list(each.positions)) for each in self.assignments.values()],
            written_off=self.written_off,
        )


@dataclass(slots=True, eq=False)
class Assignment:
    id: int
    lane: Lane
    number: int  # which try this is for each of its tasks
    positions: Spans  # those whose end is unknown


class ChangeLog:
    """Which workers changed, so that a reader's work is in proportion to the changes and not to the workers."""

    def __init__(self) -> None:
        self.version = 0
        self._versions: OrderedDict[str, int] = OrderedDict()

    def note(self, name: str) -> None:
        self.version += 1
        self._versions[name] = self.version
        self._versions.move_to_end(name)

    def since(self, version: int) -> list[str]:
        names = []
        for name, changed in reversed(self._versions.items()):
            if changed <= version:
                break
            names.append(name)
        return names


class Ledger:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.rooms: dict[str, Room] = {}
        self.assignments: dict[int, Assignment] = {}
        self.gpu_use: dict[str, int] = {}
        self.gpu_workers: dict[str, dict[str, Worker]] = {}  # who offers each device
        self.gpu_lanes: dict[str, dict[int, Lane]] = {}  # who holds each device
        self.open: set[str] = set()  # the connected workers with any CPU free
        self.roster = ChangeLog()  # changes to what a worker could ever take
        self.room_changes = ChangeLog()  # those, and changes to what it can take now

    def room(self, name: str) -> Room:
        if name not in self.rooms:
            self.rooms[name] = Room(name, Use(self.gpu_use))
        return self.rooms[name]

    def add_worker(self, worker: Worker) -> None:
        worker.room = self.room(worker.offer.room)
        self.workers[worker.name] = worker.room.workers[worker.name] = worker
        for gpu in worker.offer.gpus:
            self.gpu_workers.setdefault(gpu.uuid, {})[worker.name] = worker
        self.reconsider(worker)

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker.name], worker.room.workers[worker.name]
        for gpu in worker.offer.gpus:
            del self.gpu_workers[gpu.uuid][worker.name]
        self._drop_if_unused(worker.room)
        self.reconsider(worker)

    def reconsider(self, worker: Worker) -> None:
        self.roster.note(worker.name)
        self.touch(worker)

    def touch(self, worker: Worker) -> None:
        self.room_changes.note(worker.name)
        if worker.connected and worker.room.use.cpus < worker.offer.cpus:
            self.open.add(worker.name)
        else:
            self.open.discard(worker.name)

    def add_lane(self, lane: Lane) -> None:
        lane.worker.lanes[lane.lot, lane.room, lane.gpus] = lane.room.lanes[lane.id] = lane
        lane.lot.job.lanes += 1
        for uuid, _ in lane.gpus:
            self.gpu_lanes.setdefault(uuid, {})[lane.id] = lane

    def remove_lane(self, lane: Lane) -> None:
        del lane.worker.lanes[lane.lot, lane.room, lane.gpus], lane.room.lanes[lane.id]
        lane.lot.job.lanes -= 1
        for uuid, _ in lane.gpus:
            del self.gpu_lanes[uuid][lane.id]
        self._drop_if_unused(lane.room)

    def charge(self, lane: Lane, slots: int) -> None:
        """Grant slots to the lane or, with a negative number, release them."""
        lane.slots += slots
        lane.worker.slots += slots
        lane.lot.job.slots += slots
        lane.room.use.charge(lane.lot.terms.shape, lane.gpus, slots)
        for worker in self.sharers(lane.room, (uuid for uuid, _ in lane.gpus)):
            self.touch(worker)

    def sharers(self, room: Room, uuids: Iterable[str]) -> Iterable[Worker]:
        """The workers that offer this room or any of these devices."""
        workers = room.workers
        for uuid in uuids:
            workers = workers | self.gpu_workers.get(uuid, {})
        return workers.values()

    def lanes_in_the_way(self, worker: Worker) -> Iterable[Lane]:
        """The lanes that hold anything that this worker offers."""
        lanes = worker.room.lanes
        for gpu in worker.offer.gpus:
            lanes = lanes | self.gpu_lanes.get(gpu.uuid, {})
        return lanes.values()

    def _drop_if_unused(self, room: Room) -> None:
        if not room.workers and not room.lanes:
            del self.rooms[room.name]
