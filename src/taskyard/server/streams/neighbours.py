"""Tell the workers that run on the same cores how many CPUs each other's tasks need.

They may belong to different accounts, so none can see into another. The kernel does not help either: it shares the CPUs
equally between accounts, whatever their tasks were allocated.
"""

from taskyard.model.units import WHOLE
from taskyard.model.wire_use import CpuDemand, Neighbours, UseReport
from taskyard.server.commit.loop import CommitLoop


class NeighbourRelay:
    """Keeps each worker's demand for CPUs, and passes changes on to the other workers on its cores."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._cores_of: dict[str, str] = {}  # by worker
        self._demands: dict[str, dict[str, CpuDemand]] = {}  # by cores, and then by worker
        self._sent: dict[str, Neighbours] = {}  # what each worker was last told

    def take(self, worker: str, report: UseReport) -> None:
        """Note a worker's demand, which counts only up to what its tasks were allocated."""
        cores = self._cores_of.setdefault(worker, report.cores)
        demands = self._demands.setdefault(cores, {})
        demand = report.demand
        if demand != CpuDemand():
            holdings = self._loop.scheduler.holdings.on_worker(worker)
            held = round(sum(each.asked.cpus * each.slots for each in holdings) * WHOLE)
            greedy = min(demand.greedy, held)
            demand = CpuDemand(min(demand.calm, held - greedy), greedy, demand.pinned[: -(-held // WHOLE)])
        if demands.get(worker) != demand:
            demands[worker] = demand
            self._tell(demands)

    def forget(self, worker: str) -> None:
        """Stop counting a worker, and tell its neighbours."""
        self._sent.pop(worker, None)
        if (cores := self._cores_of.pop(worker, None)) is not None:
            del self._demands[cores][worker]
            self._tell(self._demands[cores] or self._demands.pop(cores))

    def _tell(self, demands: dict[str, CpuDemand]) -> None:
        """Send each of these workers the sum of the others' demands, if that has changed."""
        calm, greedy = sum(each.calm for each in demands.values()), sum(each.greedy for each in demands.values())
        pinned = {core for each in demands.values() for core in each.pinned}
        greedy_before = 0
        for worker, own in sorted(demands.items()):
            others = CpuDemand(calm - own.calm, greedy - own.greedy, tuple(sorted(pinned.difference(own.pinned))))
            message = Neighbours(len(demands) - 1, others, greedy_before)
            greedy_before += own.greedy
            if message != self._sent.get(worker) and (link := self._loop.links.get(worker)):
                self._sent[worker] = message
                link.send(message)
