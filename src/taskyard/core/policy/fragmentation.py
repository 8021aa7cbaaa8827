"""Measure GPU fragmentation: GPU capacity that is free, and yet of no use to the tasks that tend to come.

`pack` strands as little more as it can. The measure is that of fragmentation gradient descent (Weng et al., USENIX ATC
2023), with requests that are learnt as jobs arrive, and with one more term: the GPU capacity for which the worker lacks
the CPUs that usually go with it.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from taskyard.core.policy import filters
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest, has_labels
from taskyard.model.units import WHOLE

_WINDOW = 4096  # tasks; when this many are counted, all counts are halved
_MOST_OF_A_JOB = 64  # so that one sweep does not wipe out all that is known
_MOST_REQUESTS = 256
_DRIFT = 0.05  # the part of the tasks that must have changed their request before workers are ranked anew
_MOST_REMEMBERED = 50_000


class Mix:
    """GPU requests, each with its fraction of the tasks. It never changes, so its scores can be kept and compared."""

    def __init__(self, counts: dict[ResourceRequest, float]) -> None:
        total = sum(counts.values())
        self.parts = {request: count / total for request, count in counts.items()}  # each request's fraction
        self._cpus = sorted({request.cpus for request in counts})  # the amounts of CPUs that occur
        self._sizes = sorted({request.mem_bytes for request in counts})  # and of memory
        self._asks: dict[int, tuple[list[tuple[int, int, int, float]], float]] = {}  # caches `_asks_of`, by profile
        self._takers: dict[tuple[int, int, int], tuple[list[int], list[float]]] = {}  # caches `_takers_of`
        self._stranded: dict[tuple[int, int, int, tuple[int, ...]], float] = {}  # caches `stranded`

    def added(self, worker: Worker, request: ResourceRequest, settings: Settings) -> int:
        """Return how much more would be stranded if the worker took this request, in millionths of a GPU."""
        cpus, mem_bytes, largest, _, gpus = worker.free or filters.free_of(worker, settings)
        if not largest:
            return 0
        before = sorted(gpus)
        after = before.copy()
        if asked := _gpus_on(worker, request):
            share = min(asked, WHOLE)
            first = bisect_right(after, share - 1)  # the fullest that fit it, as `pick_gpus` picks them
            for at in range(first, min(first + request.gpu_count, len(after))):
                after[at] -= share
            after.sort()
        then = self.stranded(worker, cpus - request.cpus, mem_bytes - request.mem_bytes, tuple(after))
        return round(1000 * (then - self.stranded(worker, cpus, mem_bytes, tuple(before))))

    def stranded(self, worker: Worker, cpus: int, mem_bytes: int, gpus: tuple[int, ...]) -> float:
        """Return how much would be stranded if the worker had this much free, in thousandths of a GPU."""
        key = worker.profile, cpus, mem_bytes, gpus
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
            found = self._stranded[key] = free - usable + max(free - cpus * self._asks[worker.profile][1], 0)
        return found

    def _takers_of(self, worker: Worker, cpus: int, mem_bytes: int) -> tuple[list[int], list[float]]:
        """Return the GPU amounts of the requests that fit these CPUs and this memory, in rising order.

        With them comes a running total: the fraction of all tasks that fit and ask for less than each amount.
        """
        key = worker.profile, bisect_right(self._cpus, cpus), bisect_right(self._sizes, mem_bytes)
        if key not in self._takers:
            if worker.profile not in self._asks:
                self._asks[worker.profile] = self._asks_of(worker)
            parts: dict[int, float] = {}
            for gpus, their_cpus, their_mem_bytes, part in self._asks[worker.profile][0]:
                if their_cpus <= cpus and their_mem_bytes <= mem_bytes:
                    parts[gpus] = parts.get(gpus, 0.0) + part
            self._takers[key] = list(parts), list(accumulate(parts.values(), initial=0.0))
        return self._takers[key]

    def _asks_of(self, worker: Worker) -> tuple[list[tuple[int, int, int, float]], float]:
        """Return the requests that may run on the worker, and how much GPU goes with one CPU among them.

        Each request is given as its GPUs, its CPUs, its memory and its fraction of the tasks.
        """
        asks = sorted(
            (gpus, request.cpus, request.mem_bytes, part)
            for request, part in self.parts.items()
            if (gpus := _gpus_on(worker, request)) and has_labels(worker.offer.labels, request.labels)
        )
        cpus = sum(cpus * part for _, cpus, _, part in asks)
        return asks, sum(gpus * part for gpus, _, _, part in asks) / cpus if cpus else 0.0


def _gpus_on(worker: Worker, request: ResourceRequest) -> int:
    """Return the thousandths of GPUs that a task would take there: 0 if it needs none, or if they are too small."""
    if not request.gpu_mem_bytes:
        return request.gpus
    return request.gpu_count * min(filter(None, (gpu.share_for(request) for gpu in worker.offer.gpus)), default=0)


class GpuRequestMix:
    """A count of the GPU requests that were submitted lately."""

    def __init__(self, saved: Iterable[tuple[ResourceRequest, float]]) -> None:
        self.counts = dict(saved)  # how many tasks lately had each request
        self.mix = Mix(self.counts) if self.counts else None  # the counts as they were when workers were last ranked
        self._jobs = self._jobs_at_last_look = 0  # how many it has counted, now and at the last check for drift

    def learn(self, request: ResourceRequest, tasks: int, settings: Settings, workers: int) -> bool:
        """Count a new job's request, and return whether `mix` was replaced because the counts have drifted.

        A new mix means ranking all workers again, so the more workers there are, the more rarely that is considered.
        """
        labels = filters.wanted_labels(request, settings)
        plain = ResourceRequest(
            max(request.cpus, 1), request.mem_bytes, request.gpus, request.gpu_mem_bytes, labels=labels
        )
        if plain not in self.counts and len(self.counts) >= _MOST_REQUESTS:
            del self.counts[min(self.counts, key=self.counts.__getitem__)]
        self.counts[plain] = self.counts.get(plain, 0.0) + min(max(tasks, 1), _MOST_OF_A_JOB)
        if (total := sum(self.counts.values())) > _WINDOW:
            self.counts = {each: count / 2 for each, count in self.counts.items()}
            total /= 2
        self._jobs += 1
        if self._jobs - self._jobs_at_last_look < min(self._jobs_at_last_look, workers):
            return False
        self._jobs_at_last_look = self._jobs
        known = self.mix.parts if self.mix else {}
        if sum(max(count / total - known.get(each, 0.0), 0.0) for each, count in self.counts.items()) < _DRIFT:
            return False
        self.mix = Mix(self.counts)
        return True
