"""GPU room that is free, and yet of no use to the tasks that tend to come. `pack` adds as little to it as it can.

The measure is that of fragmentation gradient descent (Weng et al., USENIX ATC 2023), with shapes that are learnt as
jobs arrive, and with one more term: the room for which the worker lacks the CPUs that usually go with it.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from taskyard.core.policy import filters
from taskyard.core.state.ledger import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

_WINDOW = 4096  # tasks; when this many are counted, all counts are halved
_MOST_OF_A_JOB = 64  # so that one sweep does not wipe out all that is known
_MOST_REQUESTS = 256
_DRIFT = 0.05  # the part of the tasks that must have changed shape before workers are ranked anew
_MOST_REMEMBERED = 50_000


class Mix:
    """GPU shapes, each with its part of the tasks. It never changes, so scores from it can be kept and compared."""

    def __init__(self, counts: dict[ResourceRequest, float]) -> None:
        total = sum(counts.values())
        self.parts = {request: count / total for request, count in counts.items()}
        self._cpus = sorted({request.cpus for request in counts})
        self._sizes = sorted({request.mem_bytes for request in counts})
        self._asks: dict[int, tuple[list[tuple[int, int, int, float]], float]] = {}  # by kind of worker
        self._takers: dict[tuple[int, int, int], tuple[list[int], list[float]]] = {}
        self._stranded: dict[tuple[int, int, int, tuple[int, ...]], float] = {}

    def added(self, worker: Worker, request: ResourceRequest, settings: Settings) -> int:
        """How much more would be stranded with a task of this shape on the worker, in millionths of a GPU."""
        cpus, mem_bytes, largest, _, gpus = worker.free or filters.free_of(worker, settings)
        if not largest:
            return 0
        before = sorted(gpus)
        after = before.copy()
        if asked := _gpus_on(worker, request):
            share = min(asked, WHOLE)
            first = bisect_right(after, share - 1)  # the fullest that have room, as admission picks them
            for at in range(first, min(first + request.gpu_count, len(after))):
                after[at] -= share
            after.sort()
        then = self.stranded(worker, cpus - request.cpus, mem_bytes - request.mem_bytes, tuple(after))
        return round(1000 * (then - self.stranded(worker, cpus, mem_bytes, tuple(before))))

    def stranded(self, worker: Worker, cpus: int, mem_bytes: int, gpus: tuple[int, ...]) -> float:
        """In thousandths of a GPU, if the worker had this much free."""
        key = worker.kind, cpus, mem_bytes, gpus
        if (found := self._stranded.get(key)) is None:
            if len(self._stranded) >= _MOST_REMEMBERED:
                self._stranded.clear()
                self._takers.clear()
                self._asks.clear()
            asks, parts = self._takers_of(worker, cpus, mem_bytes)
            free, whole = sum(gpus), gpus.count(WHOLE) * WHOLE
            usable = whole * parts[bisect_right(asks, whole)]
            for left in gpus:
                if 0 < left < WHOLE:
                    usable += left * parts[bisect_right(asks, left)]
            found = self._stranded[key] = free - usable + max(free - cpus * self._asks[worker.kind][1], 0)
        return found

    def _takers_of(self, worker: Worker, cpus: int, mem_bytes: int) -> tuple[list[int], list[float]]:
        """The GPU asks of the shapes that fit in all else, rising, and the part of tasks that ask less than each."""
        key = worker.kind, bisect_right(self._cpus, cpus), bisect_right(self._sizes, mem_bytes)
        if key not in self._takers:
            if worker.kind not in self._asks:
                self._asks[worker.kind] = self._asks_of(worker)
            parts: dict[int, float] = {}
            for gpus, their_cpus, their_mem_bytes, part in self._asks[worker.kind][0]:
                if their_cpus <= cpus and their_mem_bytes <= mem_bytes:
                    parts[gpus] = parts.get(gpus, 0.0) + part
            self._takers[key] = list(parts), list(accumulate(parts.values(), initial=0.0))
        return self._takers[key]

    def _asks_of(self, worker: Worker) -> tuple[list[tuple[int, int, int, float]], float]:
        """The shapes that may run on it, and how much GPU goes with a CPU among them."""
        asks = sorted(
            (gpus, request.cpus, request.mem_bytes, part)
            for request, part in self.parts.items()
            if (gpus := _gpus_on(worker, request)) and worker.offer.labels.items() >= set(request.labels)
        )
        cpus = sum(cpus * part for _, cpus, _, part in asks)
        return asks, sum(gpus * part for gpus, _, _, part in asks) / cpus if cpus else 0.0


def _gpus_on(worker: Worker, request: ResourceRequest) -> int:
    """The thousandths that a task would take there. 0 if it needs none, or if the devices are too small."""
    if not request.gpu_mem_bytes:
        return request.gpus
    return request.gpu_count * min(filter(None, (gpu.share_for(request) for gpu in worker.offer.gpus)), default=0)


class GpuRequestMix:
    """The shapes of the GPU tasks that were submitted lately."""

    def __init__(self, saved: Iterable[tuple[ResourceRequest, float]]) -> None:
        self.counts = dict(saved)
        self.mix = Mix(self.counts) if self.counts else None
        self._jobs = self._jobs_at_last_look = 0

    def learn(self, request: ResourceRequest, tasks: int, settings: Settings, workers: int) -> bool:
        """Whether `mix` is a new one. That costs in proportion to the workers, and so happens as much more rarely."""
        labels = filters.wanted_labels(request, settings)
        plain = ResourceRequest(
            max(request.cpus, 1), request.mem_bytes, request.gpus, request.gpu_mem_bytes, labels=labels
        )
        if plain not in self.counts and len(self.counts) >= _MOST_REQUESTS:
            del self.counts[min(self.counts, key=self.counts.__getitem__)]
        self.counts[plain] = self.counts.get(plain, 0.0) + min(max(tasks, 1), _MOST_OF_A_JOB)
        if (total := sum(self.counts.values())) > _WINDOW:
            self.counts, total = {each: count / 2 for each, count in self.counts.items()}, total / 2
        self._jobs += 1
        if self._jobs - self._jobs_at_last_look < min(self._jobs_at_last_look, workers):
            return False
        self._jobs_at_last_look, known = self._jobs, self.mix.parts if self.mix else {}
        if sum(max(count / total - known.get(each, 0.0), 0.0) for each, count in self.counts.items()) < _DRIFT:
            return False
        self.mix = Mix(self.counts)
        return True
