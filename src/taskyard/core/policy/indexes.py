"""Keep one index of candidate workers for each resource request that is waiting."""

from collections import OrderedDict
from functools import lru_cache

from msgspec.structs import replace

from taskyard.core.policy.filters import wanted_labels
from taskyard.core.policy.fragmentation import GpuRequestMix
from taskyard.core.policy.order import Order
from taskyard.core.policy.placement import Candidates, smallest_like
from taskyard.core.policy.scoring import policy_for, spares_gpus
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest

_SPARE_CANDIDATES = 64  # indexes kept for requests that no longer wait, since they tend to come back
_MOST_CURSORS = 1024
_SPARE_NAMES = 256  # of workers that have left


@lru_cache(maxsize=4096)
def _without_user(request: ResourceRequest) -> ResourceRequest:
    """Return the request without its user. Users with no worker of their own can share an index."""
    return replace(request, user="")


class WorkerIndexes:
    """A cache of `Candidates` by resource request, with what their ranking depends on."""

    def __init__(self, ledger: Ledger, order: Order, settings: Settings, gpu_requests: GpuRequestMix) -> None:
        self._ledger = ledger
        self._order = order  # its number of lines bounds the cache
        self._settings = settings
        self.gpu_requests = gpu_requests  # the GPU requests that came lately, by which `pack` scores
        self._cache: OrderedDict[ResourceRequest, Candidates] = OrderedDict()  # the most recently used last
        self._turns: dict[object, dict[str, int]] = {}  # a round-robin cursor for each set of eligible workers
        self._ranks_by_backlog = False  # whether any index uses `shortest-backlog`

    def candidates(self, request: ResourceRequest) -> Candidates:
        """Return the index of the workers that could take this request, and make it if there is none."""
        cache = self._cache
        if request.user not in self._ledger.owners:
            request = _without_user(request)
        if found := cache.get(request):
            cache.move_to_end(request)
            return found
        settings = self._settings
        turns = self._cursor_for(request) if policy_for(request, settings) == "round-robin" else {}
        mix = self.gpu_requests.mix if spares_gpus(request, settings) else None
        smallest = None if mix else smallest_like(request, settings)
        wider = self.candidates(smallest) if smallest else None
        cache[request] = Candidates(request, self._ledger, settings, turns, wider, mix)
        self._ranks_by_backlog |= cache[request].policy == "shortest-backlog"
        while len(cache) > 2 * self._order.lines + _SPARE_CANDIDATES:
            cache.popitem(last=False)
        return cache[request]

    def _cursor_for(self, request: ResourceRequest) -> dict[str, int]:
        """Return the round-robin cursor that all requests with the same eligible workers share."""
        eligibility = wanted_labels(request, self._settings), request.on, request.avoid, bool(request.gpu_count)
        turns = self._turns[eligibility] = self._turns.pop(eligibility, {})
        if len(self._turns) > _MOST_CURSORS:
            del self._turns[next(iter(self._turns))]
        return turns

    def rerank(self, worker: Worker) -> None:
        """Have the worker scored again after a change that only `shortest-backlog` looks at."""
        if self._ranks_by_backlog:
            self._ledger.touch(worker, opening=False)

    def learn(self, request: ResourceRequest, tasks: int) -> None:
        """Count a new job's GPU request, and drop all indexes if that changes how workers are scored."""
        if self.gpu_requests.learn(request, tasks, self._settings, len(self._ledger.workers)):
            self._cache.clear()

    def reset(self, settings: Settings) -> None:
        """Drop all indexes, since the settings have changed."""
        self._settings = settings
        self._cache.clear()
        self._ranks_by_backlog = False

    def drop_departed(self) -> None:
        """Forget workers that have left. Each worker of a pool has a new name, so their names would pile up."""
        ledger = self._ledger
        if len(ledger.roster) <= 2 * len(ledger.workers) + _SPARE_NAMES:
            return
        for log in (ledger.roster, ledger.capacity_changes, ledger.openings):
            log.keep_only(ledger.workers)
        for turns in self._turns.values():
            for name in turns.keys() - ledger.workers.keys():
                del turns[name]
        self._cache.clear()
