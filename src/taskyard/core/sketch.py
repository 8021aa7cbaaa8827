"""A scratch copy of the ledger, for asking what would fit. It copies only what it is asked about."""

from collections.abc import Iterable

from taskyard.core import admission
from taskyard.core.ledger import GpuShares, Lane, Ledger, Place, Room, Use, Worker
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings
from taskyard.model.units import WHOLE

_NO_GPUS = frozenset[str]()


class Sketch:
    def __init__(self, ledger: Ledger, settings: Settings, *, firm: bool = False, borrows: bool = False) -> None:
        """With `firm`, preemptible tasks are left out. `borrows` lifts the task limit, which a loan is not under."""
        self._settings, self._firm, self._borrows = settings, firm, borrows
        self._real_gpus = ledger.firm_gpu_use if firm else ledger.gpu_use
        self._rooms: dict[Room, Use] = {}
        self._gpus: dict[str, int] = {}
        self._copied_gpus: set[str] = set()
        self._spare_slots: dict[Worker, int] = {}

    def _copy_gpus(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if uuid not in self._copied_gpus:
                self._copied_gpus.add(uuid)
                self._gpus[uuid] = self._real_gpus.get(uuid, 0)

    def _use(self, room: Room) -> Use:
        if room not in self._rooms:
            real = room.firm if self._firm else room.use
            self._rooms[room] = Use(self._gpus, real.cpus, real.mem_bytes, dict(real.resources))
        return self._rooms[room]

    def _spare(self, worker: Worker) -> int:
        """How many more tasks its limit allows."""
        if worker not in self._spare_slots:
            slots = admission.firm_slots(worker) if self._firm else worker.slots
            self._spare_slots[worker] = admission.max_tasks(worker, self._settings) - slots
        return self._spare_slots[worker]

    def charge(self, shape: Shape, where: Lane | Place, slots: int) -> None:
        self._spare_slots[where.worker] = self._spare(where.worker) - (0 if shape.replica and not shape.cpus else slots)
        if where.gpus:
            self._copy_gpus(uuid for uuid, _ in where.gpus)
        self._use(where.room).charge(shape, where.gpus, slots)

    def free_cpus(self, worker: Worker) -> int:
        return worker.offer.cpus - self._use(worker.room).cpus

    def place(self, worker: Worker, shape: Shape) -> Place | None:
        """Where on the worker the shape would go. Nothing is charged."""
        use, outside, has_gpus = self._use(worker.room), _NO_GPUS, shape.gpu_count
        if has_gpus:
            self._copy_gpus(gpu.uuid for gpu in worker.offer.gpus)
            outside = admission.unavailable_gpus(worker, self._settings)
        if (self._spare(worker) <= 0 and not self._borrows) or not admission.fits(worker, use, shape, outside):
            return None
        gpus: GpuShares | None = admission.pick_gpus(worker, use, shape, outside) if has_gpus else ()
        return Place(worker, worker.room, gpus or ())

    def all_fit(self, workers: Iterable[Worker], shape: Shape) -> bool:
        """Whether each of the workers could take one at the same time."""
        places, fit = [], True
        for worker in workers:
            if (place := self.place(worker, shape)) is None:
                fit = False
                break
            self.charge(shape, place, +1)
            places.append(place)
        for place in places:
            self.charge(shape, place, -1)
        return fit

    def take_all(self, places: list[Place], shape: Shape) -> bool:
        """Charge the shape to exactly these places, if they all have room for it."""
        for place in places:
            self.charge(shape, place, +1)
        if all(self._is_within_offer(place, shape) for place in places):
            return True
        for place in places:
            self.charge(shape, place, -1)
        return False

    def _is_within_offer(self, place: Place, shape: Shape) -> bool:
        use, offer = self._rooms[place.room], place.worker.offer
        return (
            use.cpus <= offer.cpus
            and self._spare(place.worker) >= 0
            and (use.mem_bytes <= offer.mem_bytes or not shape.mem_bytes)
            and all(use.resources[name] <= offer.resources.get(name, 0) for name, _ in shape.resources)
            and all(use.gpus[uuid] <= WHOLE for uuid, _ in place.gpus)
        )
