"""Which worker takes a shape, among those that admission lets."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush

from taskyard.core import admission
from taskyard.core.ledger import Ledger, Worker
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings

Score = tuple[float, ...]  # lower is better
Entry = tuple[Score, str]


def least_load(worker: Worker) -> Score:
    return worker.slots, round(worker.load.memory_percent) if worker.load else 0


POLICIES: dict[str, Callable[[Worker], Score]] = {"least-load": least_load}
_ROOM_BUT_MEMORY = tuple(rule for rule in admission.ROOM if rule is not admission.memory_pressure)


class Candidates:
    """The workers that could take one shape, best first.

    It catches up with the ledger when asked, and looks only at the workers that changed since. A change of settings
    makes it obsolete.
    """

    def __init__(self, shape: Shape, ledger: Ledger, settings: Settings) -> None:
        self.shape, self._ledger, self._settings = shape, ledger, settings
        self._score = POLICIES[settings.placement]
        self._suitable: dict[str, Worker] = {}
        self._crowded: set[str] = set()  # the suitable workers that are under memory pressure
        self._admitted: dict[str, Entry] = {}
        self._heap: list[Entry] = []  # also holds entries that `_admitted` has replaced
        self._roster_seen = self._changes_seen = 0

    def suitable(self) -> dict[str, Worker]:
        """The workers that would take the shape if they were idle."""
        ledger = self._ledger
        if self._roster_seen != ledger.roster.version:
            for name in ledger.roster.since(self._roster_seen):
                worker = ledger.workers.get(name)
                if worker and admission.passes(admission.SUITABILITY, worker, self.shape, self._settings):
                    self._suitable[name] = worker
                else:
                    self._suitable.pop(name, None)
            self._roster_seen = ledger.roster.version
        return self._suitable

    def best(self, allowed: Callable[[Worker], bool]) -> Worker | None:
        self._catch_up()
        heap, passed_over, found = self._heap, [], None
        while heap and found is None:
            name = heap[0][1]
            if self._admitted.get(name) is not heap[0]:
                heappop(heap)
            elif allowed(self._suitable[name]):
                found = self._suitable[name]
            else:
                passed_over.append(heappop(heap))
        for entry in passed_over:
            heappush(heap, entry)
        return found or self._idle_in_a_crowd(allowed)

    def _idle_in_a_crowd(self, allowed: Callable[[Worker], bool]) -> Worker | None:
        """When every suitable worker is over the memory limit, an idle one takes one task: a laptop stays usable."""
        if len(self._crowded) < len(self._suitable):
            return None
        idle = [
            worker
            for worker in self._suitable.values()
            if not worker.room.use.cpus
            and admission.passes(_ROOM_BUT_MEMORY, worker, self.shape, self._settings)
            and allowed(worker)
        ]
        return min(idle, key=lambda worker: (self._score(worker), worker.name), default=None)

    def _catch_up(self) -> None:
        changes = self._ledger.room_changes
        if self._changes_seen == changes.version:
            return
        suitable, shape, settings = self.suitable(), self.shape, self._settings
        for name in changes.since(self._changes_seen):
            worker = suitable.get(name)
            if worker and admission.passes(admission.ROOM, worker, shape, settings):
                self._admitted[name] = entry = (self._score(worker), name)
                heappush(self._heap, entry)
                self._crowded.discard(name)
                continue
            self._admitted.pop(name, None)
            if worker and admission.memory_pressure(worker, shape, settings):
                self._crowded.add(name)
            else:
                self._crowded.discard(name)
        self._changes_seen = changes.version
        if len(self._heap) > 2 * len(self._admitted) + 16:
            self._heap = list(self._admitted.values())
            heapify(self._heap)
