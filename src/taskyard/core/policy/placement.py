"""Choose the worker for a resource request, among those that pass the filters: first by locality, then by score."""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush
from itertools import islice
from math import inf
from random import Random

from msgspec.structs import replace

from taskyard.core.policy import filters
from taskyard.core.policy.fragmentation import Mix
from taskyard.core.policy.scoring import POLICIES, Score, least_load, policy_for, spread
from taskyard.core.state.change_log import ChangeLog
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

Accept = Callable[[Worker], bool]
_Entry = tuple[Score, str]
_FAR_BEHIND = 200  # changes, after which skimming is quicker than catching up
_MOST_SKIMMED = 50
ON_HOST, IN_RACK, ANYWHERE = range(3)


class Ranking:
    """Workers in order of score, in a heap from which replaced entries are dropped only as they surface."""

    __slots__ = ("_heap", "_workers", "entries")

    def __init__(self, workers: dict[str, Worker]) -> None:
        self._workers = workers  # by name
        self.entries: dict[str, _Entry] = {}  # each ranked worker's present entry
        self._heap: list[_Entry] = []  # those entries, and some that have been replaced

    def set(self, name: str, score: Score) -> None:
        """Add the worker with this score, or change its score."""
        old = self.entries.get(name)
        if old is None or old[0] != score:
            self.entries[name] = entry = score, name
            heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self.entries) + 16:
                self.reset(list(self.entries.values()))

    def reset(self, entries: list[_Entry]) -> None:
        """Replace all entries."""
        heapify(entries)
        self.entries, self._heap = {entry[1]: entry for entry in entries}, entries

    def first(self, count: int, accept: Accept, most_refusals: float = inf) -> list[Worker]:
        """Return the best `count` workers that `accept` takes. It gives up after `most_refusals` others."""
        heap = self._heap
        seen: list[_Entry] = []
        found: list[Worker] = []
        while heap and len(found) < count and len(seen) - len(found) < most_refusals:
            entry = heappop(heap)
            if self.entries.get(entry[1]) is entry:
                seen.append(entry)
                if accept(worker := self._workers[entry[1]]):
                    found.append(worker)
        for entry in seen:
            heappush(heap, entry)
        return found


class Candidates:
    """An index of the workers that could take one resource request.

    It catches up with the ledger when asked, and looks only at the workers that changed since. A change of settings, or
    of the mix of GPU requests, makes it obsolete.

    While a large cluster fills, every request would have to catch up with every grant. Most workers have space then, so
    it is quicker to skim the top of `smallest`: the index of the least request that ranks the workers alike.
    """

    def __init__(
        self,
        request: ResourceRequest,
        ledger: Ledger,
        settings: Settings,
        turns: dict[str, int],
        smallest: "Candidates | None",
        mix: Mix | None,
    ) -> None:
        self.request, self._ledger, self._settings = request, ledger, settings
        self.turns = turns  # the round-robin cursor: when each worker was last chosen
        self._smallest = smallest  # the index to skim, if there is one
        self._mix = mix  # the GPU requests to expect, if stranded GPUs count in the score
        self._has_capacity = filters.has_capacity(request, settings)  # the quick form of `filters.CAPACITY`
        self._suited_profiles: dict[int, bool] = {}  # whether each profile of worker is suitable
        # These may be treated differently from other workers of their profile.
        self._named = {*request.on, *request.avoid, *request.barred, *settings.exclude_workers}
        self.policy = policy_for(request, settings)  # the name of its scoring policy
        self._racks = frozenset(request.prefer_racks)  # the preferred racks, with those of the preferred hosts
        self._host_racks: dict[str, str] = {}  # the rack of each worker on a preferred host
        self._suitable: dict[str, Worker] = {}  # they would take the request if they were idle
        self._admitted = Ranking(self._suitable)  # they can take it now
        self._evictable = Ranking(self._suitable)  # they cannot, but could without their preemptible tasks
        self._is_full = False  # whether the last search found that it fits nowhere
        self._least_gpu_share: int | None = None  # a cache for `least_gpu_share`
        self._roster_seen = self._changes_seen = self._openings_seen = 0  # how far it has read the ledger's logs

    def suitable(self) -> dict[str, Worker]:
        """Return the workers that would take the request if they were idle, by name."""
        ledger, request = self._ledger, self.request
        if self._roster_seen == ledger.roster.version:
            return self._suitable
        changed = ledger.roster.since(self._roster_seen) if self._roster_seen or request.prefer_hosts else None
        if changed is None:
            self._suitable.update({name: worker for name, worker in ledger.workers.items() if self._suits(worker)})
        for name in changed or ():
            worker = ledger.workers.get(name)
            if worker and self._suits(worker):
                self._suitable[name] = worker
            else:
                self._suitable.pop(name, None)
            if not request.prefer_hosts:
                continue
            if worker and worker.offer.rack and worker.offer.host in request.prefer_hosts:
                self._host_racks[name] = worker.offer.rack
            else:
                self._host_racks.pop(name, None)
        if (racks := frozenset([*request.prefer_racks, *self._host_racks.values()])) != self._racks:
            self._racks, self._changes_seen, self._openings_seen = racks, 0, 0
        self._roster_seen, self._least_gpu_share = ledger.roster.version, None
        return self._suitable

    def _suits(self, worker: Worker) -> bool:
        """Return whether the worker passes `SUITABILITY`. The answer is reused for workers of the same profile."""
        if worker.profile in self._suited_profiles and worker.name not in self._named:
            return self._suited_profiles[worker.profile]
        suits = filters.passes(filters.SUITABILITY, worker, self.request, self._settings)
        if worker.profile and worker.name not in self._named:
            if len(self._suited_profiles) > 2 * len(self._ledger.workers):  # most of them are of workers that have left
                self._suited_profiles.clear()
            self._suited_profiles[worker.profile] = suits
        return suits

    def least_gpu_share(self) -> int:
        """Return the smallest share of a GPU that the request would take on any suitable worker."""
        workers = self.suitable().values()
        if self._least_gpu_share is None:
            shares = (gpu.share_for(self.request) for worker in workers for gpu in worker.offer.gpus)
            self._least_gpu_share = min(filter(None, shares), default=WHOLE)
        return self._least_gpu_share

    def admitted(self) -> Ranking:
        """Return the ranking of the workers that can take the request now."""
        self._catch_up()
        return self._admitted

    def evictable(self) -> Ranking:
        """Return the ranking of the workers that could take the request only after a preemption."""
        self._catch_up()
        return self._evictable

    def is_known_full(self) -> bool:
        """Return whether the request fitted nowhere when last asked, and nothing has opened up since."""
        return self._is_full and self._openings_seen == self._ledger.openings.version

    def has_any(self) -> bool:
        """Return False only if no placement of this request can succeed."""
        has_taker = self._skim(1, lambda _: True) or self.admitted().entries
        return bool(has_taker or self._evictable.entries or self._all_under_pressure())

    def _skim(self, count: int, accept: Accept) -> list[Worker]:
        """Return the best workers without catching up, or none if they are not near the top of `smallest`."""
        log, seen = self._news()
        if self._smallest is None or log.version - seen < _FAR_BEHIND:
            return []
        suitable, has_capacity = self.suitable(), self._has_capacity
        found = self._smallest.admitted().first(
            count, lambda worker: worker.name in suitable and has_capacity(worker) and accept(worker), _MOST_SKIMMED
        )
        return found if len(found) == count else []

    def best(self, accept: Accept, random: Random) -> Worker | None:
        """Return the best worker that can take the request now and that `accept` takes, if there is one.

        Under `shortest-backlog` it is a random one among the best few.
        """
        if self.is_known_full():
            return None
        count = self._settings.backlog.top_k if self.policy == "shortest-backlog" else 1
        found = self._skim(count, accept) or self.admitted().first(count, accept)
        if len(found) > 1 and (nearest := self.locality(found[0])) != IN_RACK:
            return random.choice([worker for worker in found if self.locality(worker) == nearest])
        self._is_full = not (found or self._admitted.entries or self._evictable.entries or self._all_under_pressure())
        return found[0] if found else next(filter(accept, self.idle_under_pressure()), None)

    def first(self, count: int, accept: Accept) -> list[Worker]:
        """Return the best `count` workers that `accept` takes, for a job that is spread over several."""
        return self.admitted().first(count, accept) or list(islice(filter(accept, self.idle_under_pressure()), count))

    def admits(self, worker: Worker) -> bool:
        """Return whether this worker passes all filters now."""
        return worker.name in self.suitable() and self._has_capacity(worker)

    def best_of(self, workers: Iterable[Worker]) -> Worker | None:
        """Return the one of these workers that has the best score."""
        return min(workers, key=lambda worker: (self._score(worker), worker.name), default=None)

    def took_turn(self, worker: Worker) -> None:
        """Move the round-robin cursor past a worker that was just given a task."""
        if self.policy == "round-robin":
            self.turns[worker.name] = self._ledger.capacity_changes.version

    def locality(self, worker: Worker) -> int:
        """Return how near the worker is to where the request prefers to run. Lower is nearer."""
        if worker.offer.host in self.request.prefer_hosts:
            return ON_HOST
        return IN_RACK if worker.offer.rack in self._racks else ANYWHERE

    def _score(self, worker: Worker) -> Score:
        """Score a worker: by locality, then avoiding MIG slices, then stranding fewer GPUs, then by the policy."""
        locality = self.locality(worker)
        policy = least_load if locality == IN_RACK else spread if self.request.replica else POLICIES[self.policy]
        stranded = self._mix.added(worker, self.request, self._settings) if self._mix and locality != IN_RACK else 0
        sliced = worker.has_slices and filters.would_get_slices(worker, self.request, self._settings)
        return locality, sliced, stranded, *policy(worker, self.request, self._settings, self.turns)

    def _all_under_pressure(self) -> bool:
        """Return whether there are suitable workers, and all of them are over the memory limit."""
        workers = self._suitable.values()
        return bool(workers) and all(filters.memory_pressure(each, self.request, self._settings) for each in workers)

    def idle_under_pressure(self) -> list[Worker]:
        """Return the idle workers, best first, if every suitable worker is over the memory limit.

        Each of those may still take one task, so that a laptop stays usable.
        """
        if not self._all_under_pressure():
            return []
        workers = self._suitable.values()
        idle = [each for each in workers if filters.takes_one_while_idle(each, self.request, self._settings)]
        return sorted(idle, key=lambda worker: (self._score(worker), worker.name))

    def _news(self) -> tuple[ChangeLog, int]:
        """Return the change log that matters, and how far it has been read.

        A request that fits nowhere needs to hear only of openings.
        """
        if self._admitted.entries or self._evictable.entries:
            return self._ledger.capacity_changes, self._changes_seen
        return self._ledger.openings, self._openings_seen

    def _catch_up(self) -> None:
        """Bring both rankings up to date with the ledger. If most workers have changed, rank all anew."""
        ledger, suitable, has_capacity, admitted = self._ledger, self.suitable(), self._has_capacity, self._admitted
        log, seen = self._news()
        if seen == log.version:
            return
        self._is_full = False
        may_evict = ledger.preemptible_slots and not self.request.preemptible
        changed = log.since(seen) if seen else None
        if changed is None or 2 * len(changed) > len(suitable) > _MOST_SKIMMED:
            admitted.reset(self._scored([worker for worker in suitable.values() if has_capacity(worker)]))
            self._evictable.reset([])
            refusing = list(suitable.keys() - admitted.entries.keys()) if may_evict else []
        else:
            refusing = []
            for name in changed:
                if name in suitable and has_capacity(suitable[name]):
                    admitted.set(name, self._score(suitable[name]))
                    self._evictable.entries.pop(name, None)
                else:
                    admitted.entries.pop(name, None)
                    refusing.append(name)
        if may_evict or self._evictable.entries:
            self._rank_evictable(refusing, bool(may_evict))
        self._changes_seen, self._openings_seen = ledger.capacity_changes.version, ledger.openings.version

    def _rank_evictable(self, names: list[str], may_evict: bool) -> None:
        """Work out again whether preemption would help on these workers, none of which can take the request now."""
        for name in names:
            worker = self._suitable.get(name) if may_evict else None
            if worker and filters.passes(filters.CAPACITY_AFTER_EVICTION, worker, self.request, self._settings):
                self._evictable.set(name, (self.locality(worker), worker.capacity.guaranteed.cpus - worker.offer.cpus))
            else:
                self._evictable.entries.pop(name, None)

    def _scored(self, workers: list[Worker]) -> list[_Entry]:
        """Return a ranking's entry for each of these workers."""
        request = self.request
        if self.policy != "pack" or request.prefer_hosts or request.prefer_racks or request.gpu_mem_bytes:
            return [(self._score(worker), worker.name) for worker in workers]
        alike = {(worker.profile, worker.free): worker for worker in workers}  # under `pack`, these score alike
        scores = {key: self._score(worker) for key, worker in alike.items()}
        return [(scores[worker.profile, worker.free], worker.name) for worker in workers]


def smallest_like(request: ResourceRequest, settings: Settings) -> ResourceRequest | None:
    """Return the least request that ranks workers as this one does.

    It is None if the ranking depends on the request's size, or if this request is the least already.
    """
    smallest = replace(request, cpus=1, mem_bytes=0, gpus=min(request.gpu_count, 1), gpu_mem_bytes=0, resources=())
    return None if smallest == request or policy_for(request, settings) in ("pack", "spread") else smallest
