"""--total-cpus: whole CPUs dealt over a job's parts, in rounds, as room appears."""

from collections.abc import Callable

from msgspec.structs import replace

from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import assigning
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Place, Worker
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

Allowed = Callable[[TaskGroup, ResourceRequest, list[Place]], bool]


def left(job: Job) -> tuple[int, int]:
    """The CPUs that are yet to be dealt, and the parts that are yet to get theirs."""
    cpus, parts = job.config.total_cpus or 0, 0
    for start, stop, status in job.tasks.runs(0, job.tasks.size):
        request = job.config.task_configs[status.task_config_index].request
        if request.undealt:
            parts += stop - start
        else:
            cpus -= (stop - start) * request.cpus // WHOLE
    return cpus, parts


def next_request(group: TaskGroup) -> ResourceRequest:
    """The least with which the lot can go on: for undealt parts, a round of one."""
    if not group.request.undealt:
        return group.request
    cpus, parts = left(group.job)
    return _sized(group.request, cpus // max(parts, 1))


def _sized(request: ResourceRequest, cpus: int) -> ResourceRequest:
    return replace(request, cpus=cpus * WHOLE, undealt=False)


def deal(cpus: int, free: list[int]) -> list[int] | None:
    """One CPU to each in turn, passing those that are full. None if they cannot take them all."""
    if sum(free) < cpus:
        return None
    level, full = 0, 0  # each gets `level`, or all that it has free
    for at, least in enumerate(sorted(free)):
        level = min(least, (cpus - full) // (len(free) - at))
        if level < least:
            break
        full += least
    shares = [min(level, most) for most in free]
    for at in [at for at, most in enumerate(free) if most > level][: cpus - sum(shares)]:
        shares[at] += 1
    return shares


def plan_round(cluster: ClusterState, group: TaskGroup, allowed: Allowed) -> list[tuple[ResourceRequest, Place]]:
    """Empty while the round cannot be covered."""
    cpus, parts = left(group.job)
    job, settings = group.job, cluster.settings
    most = min(group.ready.count, (job.config.max_running or parts + job.slots) - job.slots)
    refused: set[Worker] = set()
    while places := _freest(cluster, group, most, refused):
        round_cpus = cpus * len(places) // parts
        shares = deal(round_cpus, [filters.free_cpus(p.worker, group.request, settings) // WHOLE for p in places])
        gpus = sum(share for place in places for _, share in place.gpus)
        over_cap = queues.cap_passed(cluster, group.request, job.config.user, round_cpus * WHOLE, gpus)
        if over_cap or (shares is None and round_cpus > sum(_size(cluster, group, place.worker) for place in places)):
            most = len(places) - 1  # waiting would not help this round, and a smaller one may go
            continue
        if shares is None:
            break
        dealt = [(_sized(group.request, share), place) for share, place in zip(shares, places, strict=True)]
        if not (reserved := {place.worker for request, place in dealt if not allowed(group, request, [place])}):
            return dealt
        refused |= reserved
    return []


def _size(cluster: ClusterState, group: TaskGroup, worker: Worker) -> int:
    return (filters.split_cpus(worker, group.request, cluster.settings) or worker.offer.cpus) // WHOLE


def _freest(cluster: ClusterState, group: TaskGroup, most: int, refused: set[Worker]) -> list[Place]:
    overlay = LedgerOverlay(cluster.ledger, cluster.settings)
    places: dict[object, Place] = {}  # one for each room

    def accept(worker: Worker) -> bool:
        if worker in refused or worker.capacity in places or (place := overlay.place(worker, group.request)) is None:
            return False
        overlay.charge(group.request, place, +1)
        places[worker.capacity] = place
        return True

    cluster.candidates(group.request).first(most, accept)
    return list(places.values())


def start_round(cluster: ClusterState, group: TaskGroup, dealt: list[tuple[ResourceRequest, Place]]) -> None:
    for request, place in dealt:
        assigning.start(cluster, size_next(cluster, group, request), [place])


def size_next(cluster: ClusterState, group: TaskGroup, request: ResourceRequest) -> TaskGroup:
    """Give the next part its CPUs, which it keeps also when it runs again. Returns the lot that it is then in."""
    job, position = group.job, group.ready.first()[0]
    number = job.number_of(replace(group.task_config, request=_sized(group.task_config.request, request.cpus // WHOLE)))
    old = job.tasks.at(position)
    cluster.put(job, position, position + 1, old, replace(old, task_config_index=number))
    return job.group(number)
