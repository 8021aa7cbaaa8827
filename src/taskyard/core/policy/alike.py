"""Group the workers that the filters cannot tell apart, so that one of them can be asked in place of thousands."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice

from taskyard.core.policy import filters
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Settings


class AlikeWorkers:
    """All workers, in groups that every filter treats alike. It is valid until the cluster changes."""

    def __init__(self, ledger: Ledger, settings: Settings, stands_out: Callable[[Worker], bool]) -> None:
        """A worker for which `stands_out` holds gets a group to itself."""
        self._ledger, self._settings = ledger, settings
        groups: dict[object, list[Worker]] = {}
        for name in sorted(ledger.workers):
            worker = ledger.workers[name]
            groups.setdefault(name if stands_out(worker) else self._key(worker), []).append(worker)
        self._groups = list(groups.values())

    def _key(self, worker: Worker) -> object:
        """Return all that the filters read of a worker or, if it is in an unusual state, its name."""
        settings, capacity = self._settings, worker.capacity
        free = worker.free or filters.free_of(worker, settings)
        if not worker.profile or free.cpus < 0 or (free.gpus and filters.unavailable_gpus(worker, settings)):
            return worker.name
        key: tuple[object, ...] = worker.profile, worker.record.ownership.pool, free, *capacity.use.resources.items()
        if settings.sharing == "strict":
            key += (frozenset(capacity.queue_cpus.items()),)
        if self._ledger.preemptible_slots:
            kept = capacity.guaranteed
            gpus = tuple(kept.gpus.get(gpu.uuid) for gpu in worker.offer.gpus)
            key += kept.cpus, kept.mem_bytes, gpus, *kept.resources.items()
        return key

    def groups(self, named: Collection[str], most: int | None) -> Iterator[list[Worker]]:
        """Yield the first `most` workers of each group, by name. Each of the `named` is a group of its own."""
        for group in self._groups:
            if not named:
                yield group[:most]
            elif others := list(islice((each for each in group if each.name not in named), most)):
                yield others
        yield from ([self._ledger.workers[name]] for name in named if name in self._ledger.workers)
