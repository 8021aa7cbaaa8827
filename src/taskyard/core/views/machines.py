"""Work out what keeps a worker from taking a user's tasks, and which machines the overview lists."""

from collections.abc import Sequence

from taskyard.core.policy import filters
from taskyard.core.scheduling import bookings
from taskyard.core.state.calendar import Booked
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Capacity, Worker
from taskyard.model.api import Blocked
from taskyard.model.configuration.settings import Settings
from taskyard.model.reporting.reports import MachinesQuery
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key
from taskyard.model.units import format_size


def obstacles(
    worker: Worker, request: ResourceRequest, settings: Settings, booked_now: Sequence[Booked] = ()
) -> dict[Blocked, str]:
    """Return what keeps a ready worker from taking any task of the request's user, each with its explanation.

    The scheduler's own filters decide. A worker that merely serves another user needs no explanation, and
    nor does one that is booked. `booked_now` has the bookings for others that are in force on it.
    """
    found: dict[Blocked, str] = {}
    if worker.state is not WorkerState.READY:
        return found
    if refusal := filters.excluded(worker, request, settings):
        cause = "the setting exclude_workers names it" if refusal is filters.EXCLUDED else "there is a pool"
        found["excluded"] = f"it takes no work while {cause}"
    if (load := worker.load) and filters.disk_pressure(worker, request, settings):
        least = f"min_free_disk is {format_size(settings.min_free_disk)}"
        free = f"has {format_size(load.free_disk_bytes)} of free disk, and {least}"
        found["low-disk"] = (
            f"it takes no work, since it {free if load.free_disk_bytes >= 0 else 'cannot write to disk'}"
        )
    if load and filters.memory_pressure(worker, request, settings):
        found["low-memory"] = (
            f"{load.memory_percent:.0f}% of its machine's memory is in use, and max_memory_percent is"
            f" {settings.max_memory_percent}, so it takes one task at most, and only if every worker is as full"
        )
    if request.user in worker.shunned:
        found["quarantined"] = "it takes none of your tasks for now, since it could not launch them"
    if any(each.gpus is None for each in booked_now):
        found["booked"] = ""
    if filters.not_theirs(worker, request, settings):
        found["private"] = ""
    return found


class MachineSurvey:
    """All machines in the order of the overview, with the GPUs that are free for one user.

    Workers that share their capacity count as one machine. The order does not depend on their states, so that a
    machine keeps its place.
    """

    def __init__(self, cluster: ClusterState, user: str) -> None:
        ledger, settings, request = cluster.ledger, cluster.settings, ResourceRequest(user=user)
        workers = sorted(ledger.workers.values(), key=lambda each: (not each.offer.gpus, natural_key(each.name)))
        self._machines = list(dict.fromkeys(worker.capacity for worker in workers))
        self.free_gpus: set[str] = set()  # by UUID
        self.troubled: set[Capacity] = set()  # the machines with a worker that is out of service, or has a problem
        self._with_free_gpus: set[Capacity] = set()
        for worker in workers:
            booked_now = bookings.in_force(cluster, worker, user)
            blocked = obstacles(worker, request, settings, booked_now)
            is_ready = worker.state is WorkerState.READY
            if not is_ready or any(blocked.values()) or worker.offer.problem or filters.lost_gpus(worker):
                self.troubled.add(worker.capacity)
            if is_ready and not blocked and worker.offer.gpus:
                unused = {gpu.uuid for gpu in worker.offer.gpus if gpu.uuid not in ledger.gpu_use}
                unused -= {uuid for each in booked_now for uuid in each.gpus or ()}
                if free := unused - filters.unavailable_gpus(worker, settings):
                    self.free_gpus |= free
                    self._with_free_gpus.add(worker.capacity)

    def matching(self, query: MachinesQuery) -> list[Capacity]:
        """Return the machines that pass the query's filter."""
        if query.only == "free-gpus":
            return [each for each in self._machines if each in self._with_free_gpus]
        return [each for each in self._machines if query.only is None or each in self.troubled]
