"""Tell the workers of one machine how many CPUs and how much memory each other's tasks take.

They may belong to different accounts, so none can see into another. The kernel does not help either: it shares the CPUs
equally between accounts, whatever their tasks were allocated.
"""

from msgspec.structs import replace

from taskyard.model.messages.wire_use import CpuDemand, Neighbours, UseReport
from taskyard.model.units import WHOLE
from taskyard.server.commit.loop import CommitLoop


class NeighbourRelay:
    """Keeps what each worker's tasks take of its machine, and passes changes on to the other workers there."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._machine_of: dict[str, str] = {}  # by worker
        self._reports: dict[str, dict[str, UseReport]] = {}  # without their samples; by machine, and then by worker
        self._sent: dict[str, Neighbours] = {}  # what each worker was last told

    def take(self, worker: str, report: UseReport) -> None:
        """Note a worker's report. Its demand for CPUs counts only up to what its tasks were allocated."""
        reports = self._reports.setdefault(self._machine_of.setdefault(worker, report.machine), {})
        report, demand = replace(report, samples=[]), report.demand
        if len(reports) == 1 and reports.get(worker) == report:  # it has no neighbour to tell, and nothing is new
            return
        if demand != CpuDemand():
            holdings = self._loop.scheduler.holdings.on_worker(worker)
            held = round(sum(each.asked.cpus * each.slots for each in holdings) * WHOLE)
            greedy = min(demand.greedy, held)
            most = -(-held // WHOLE)
            demand = CpuDemand(min(demand.calm, held - greedy), greedy, demand.pinned[:most], demand.bound[:most])
        report = replace(report, demand=demand)
        if reports.get(worker) != report:
            reports[worker] = report
            self._tell(reports)

    def forget(self, worker: str) -> None:
        """Stop counting a worker, and tell its neighbours."""
        self._sent.pop(worker, None)
        if (machine := self._machine_of.pop(worker, None)) is not None:
            del self._reports[machine][worker]
            self._tell(self._reports[machine] or self._reports.pop(machine))

    def _tell(self, reports: dict[str, UseReport]) -> None:
        """Send each worker of one machine what the others take, if that has changed."""
        by_cores: dict[str, dict[str, CpuDemand]] = {}
        for worker, report in sorted(reports.items()):
            by_cores.setdefault(report.cores, {})[worker] = report.demand
        largest = sorted(((each.excess_bytes, worker) for worker, each in reports.items()), reverse=True)[:2]
        for demands in by_cores.values():
            calm, greedy = sum(each.calm for each in demands.values()), sum(each.greedy for each in demands.values())
            pinned = {core for each in demands.values() for core in each.pinned}
            bound = tuple(sorted({core for each in demands.values() for core in each.bound}))
            greedy_before = 0
            for worker, own in demands.items():
                pinned_by_others = tuple(sorted(pinned.difference(own.pinned)))
                others = CpuDemand(calm - own.calm, greedy - own.greedy, pinned_by_others, bound)
                excess_bytes = next((size for size, name in largest if name != worker), 0)
                message = Neighbours(len(reports) - 1, others, greedy_before, excess_bytes)
                greedy_before += own.greedy
                if message != self._sent.get(worker) and (link := self._loop.links.get(worker)):
                    self._sent[worker] = message
                    link.send(message)
