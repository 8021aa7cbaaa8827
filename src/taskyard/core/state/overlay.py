"""A scratch copy of the ledger, for asking what would fit if some tasks started or ended."""

from collections.abc import Callable, Collection, Iterable

from taskyard.core.policy import filters
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.workers import Allocation, Capacity, GpuShares, Place, Use, Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

_NO_GPUS = frozenset[str]()


class LedgerOverlay:
    """Charges that lie on top of the ledger's and leave it unchanged. It copies only what it is asked about."""

    def __init__(self, ledger: Ledger, settings: Settings, *, guaranteed: bool = False, borrows: bool = False) -> None:
        """With `guaranteed`, leave preemptible tasks out. With `borrows`, lift the task limit, as a loan does."""
        self._settings, self._guaranteed, self._borrows = settings, guaranteed, borrows
        self._real_gpus = ledger.guaranteed_gpu_use if guaranteed else ledger.gpu_use  # the ledger's use of each GPU
        self._capacities: dict[Capacity, Use] = {}  # what is in use of each capacity that was asked about
        self._gpus: dict[str, int] = {}  # likewise for GPUs, by UUID
        self._copied_gpus: set[str] = set()  # the GPUs that were asked about, since `_gpus` drops a zero
        self._spare_slots: dict[Worker, int] = {}  # what each worker's task limit leaves
        # Gives the GPUs of a worker with bookings that `place` must not choose.
        self.booked_gpus: Callable[[Worker], frozenset[str]] | None = None

    def _copy_gpus(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if uuid not in self._copied_gpus:
                self._copied_gpus.add(uuid)
                self._gpus[uuid] = self._real_gpus.get(uuid, 0)

    def _use(self, capacity: Capacity) -> Use:
        """Return the overlay's own copy of what is in use of this capacity."""
        if capacity not in self._capacities:
            real = capacity.guaranteed if self._guaranteed else capacity.use
            self._capacities[capacity] = Use(self._gpus, real.cpus, real.mem_bytes, dict(real.resources))
        return self._capacities[capacity]

    def _spare(self, worker: Worker) -> int:
        """Return how many more tasks the worker's task limit allows."""
        if worker not in self._spare_slots:
            slots = filters.guaranteed_slots(worker) if self._guaranteed else worker.slots
            self._spare_slots[worker] = filters.max_tasks(worker, self._settings) - slots
        return self._spare_slots[worker]

    def charge(self, request: ResourceRequest, where: Allocation | Place, slots: int) -> None:
        """Add slots in this place or, with a negative number, take them away."""
        tasks = 0 if request.replica and not request.cpus else slots  # a replica and its call are one task
        self._spare_slots[where.worker] = self._spare(where.worker) - tasks
        if where.gpus:
            self._copy_gpus(uuid for uuid, _ in where.gpus)
        self._use(where.capacity).charge(request, where.gpus, slots)

    def free_cpus(self, worker: Worker) -> int:
        return worker.offer.cpus - self._use(worker.capacity).cpus

    def free_mem_bytes(self, worker: Worker) -> int:
        return worker.offer.mem_bytes - self._use(worker.capacity).mem_bytes

    def place(self, worker: Worker, request: ResourceRequest) -> Place | None:
        """Return where on the worker the request would go, or None if it does not fit. Nothing is charged."""
        use, has_gpus = self._use(worker.capacity), request.gpu_count
        outside = _NO_GPUS
        if has_gpus:
            self._copy_gpus(gpu.uuid for gpu in worker.offer.gpus)
            outside = filters.unavailable_gpus(worker, self._settings)
            if worker.bookings and self.booked_gpus:
                outside |= self.booked_gpus(worker)
        if (self._spare(worker) <= 0 and not self._borrows) or not filters.fits(worker, use, request, outside):
            return None
        gpus: GpuShares | None = filters.pick_gpus(worker, use, request, outside) if has_gpus else ()
        return Place(worker, worker.capacity, gpus or ())

    def all_fit(self, workers: Collection[Worker], request: ResourceRequest) -> bool:
        """Return whether each of the workers could take one task with this request at the same time."""
        places = []
        for worker in workers:
            if (place := self.place(worker, request)) is None:
                break
            self.charge(request, place, +1)
            places.append(place)
        for place in places:
            self.charge(request, place, -1)
        return len(places) == len(workers)

    def take_all(self, places: list[Place], request: ResourceRequest) -> bool:
        """Charge the request to exactly these places if it fits in all of them, and return whether it did."""
        for place in places:
            self.charge(request, place, +1)
        if all(self._is_within_offer(place, request) for place in places):
            return True
        for place in places:
            self.charge(request, place, -1)
        return False

    def _is_within_offer(self, place: Place, request: ResourceRequest) -> bool:
        """Return whether the worker offers all that is charged to it, of what the request uses."""
        use, offer = self._capacities[place.capacity], place.worker.offer
        return (
            use.cpus <= offer.cpus
            and self._spare(place.worker) >= 0
            and (use.mem_bytes <= offer.mem_bytes or not request.mem_bytes)
            and all(use.resources[name] <= offer.resources.get(name, 0) for name, _ in request.resources)
            and all(use.gpus[uuid] <= WHOLE for uuid, _ in place.gpus)
        )
