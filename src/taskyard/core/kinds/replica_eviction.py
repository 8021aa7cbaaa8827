"""Retire replicas that are not deployed, when waiting work needs their memory, their GPUs or their part of a cap."""

from msgspec.structs import replace

from taskyard.core.kinds import replicas
from taskyard.core.kinds.replicas import Replica
from taskyard.core.policy import filters, queues
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.workers import Place, Worker
from taskyard.model.resources import ResourceRequest


def _spare(cluster: ClusterState, group: TaskGroup) -> list[Replica]:
    """Return the replicas that may be retired for this group: the longest idle first, and busy ones last.

    A call whose own context has a replica takes none that is in demand.
    """
    own = cluster.jobs.get(group.job.kind.served_by or 0)
    is_served = own is not None and any(each.allocation.worker.connected for each in replicas.live(cluster, own))
    found = [
        replica
        for context in cluster.replicas.contexts.values()
        if context is not own and context is not group.job
        if not (is_served and _is_in_demand(cluster, context))
        for replica in replicas.live(cluster, context)
        if not replica.is_pinned and replica.allocation.worker.connected and (replica.is_idle or not is_served)
    ]
    return sorted(found, key=lambda each: (not each.is_idle, cluster.replicas.idle_since.get(each.key, cluster.now)))


def _is_in_demand(cluster: ClusterState, context: Job) -> bool:
    """Return whether any call waits for a replica of this context."""
    return any(group.queued for job_id in context.kind.serves for group in cluster.jobs[job_id].groups.values())


def make_space(
    cluster: ClusterState, group: TaskGroup, request: ResourceRequest, *, borrows: bool = False
) -> Worker | None:
    """Retire idle replicas if that lets a blocked task fit, and return the worker whose replicas it waits for.

    If some of those that it needs are busy, none is retired yet. `borrows` is for a call that gets a loan.
    """
    if not (request.mem_bytes or request.gpu_count):
        return None
    spare = _spare(cluster, group)
    allocations = cluster.ledger.allocations_of_all(cluster.replicas.contexts.values())
    leaving = [allocation for allocation in allocations for _ in allocation.stopping]
    if not (spare or leaving):
        return None
    present = LedgerOverlay(cluster.ledger, cluster.settings, borrows=borrows)
    without_cpus = replace(request, cpus=0)
    workers = _sharers(cluster, request, [each.allocation.worker for each in spare] + [each.worker for each in leaving])
    peers = _place_peers(present, workers, without_cpus)
    plans = []
    for worker in workers:
        is_kept_out = worker not in peers and not present.place(worker, without_cpus)
        if not is_kept_out or filters.disk_pressure(worker, request, cluster.settings):
            continue  # replicas are not what it waits for there
        overlay = LedgerOverlay(cluster.ledger, cluster.settings, borrows=borrows)
        for place in peers.values():
            overlay.charge(without_cpus, place, +1)
        for allocation in leaving:
            overlay.charge(allocation.request, allocation, -1)
        if (taken := _enough(cluster, overlay, worker, request, spare)) is not None:
            plans.append((not all(each.is_idle for each in taken), len(taken), worker.name, worker, taken))
    if not plans:
        return None
    any_busy, _, _, worker, taken = min(plans)
    if not any_busy:
        for replica in taken:
            replicas.retire(cluster, replica, f"job {group.job.id} needed its resources")
    return worker


def _place_peers(overlay: LedgerOverlay, workers: list[Worker], request: ResourceRequest) -> dict[Worker, Place]:
    """Charge the other tasks of a --nodes job where they fit, since workers may offer the same memory or devices."""
    places: dict[Worker, Place] = {}
    for worker in workers:
        if len(places) < request.nodes - 1 and (place := overlay.place(worker, request)):
            overlay.charge(request, place, +1)
            places[worker] = place
    return places


def _sharers(cluster: ClusterState, request: ResourceRequest, holders: list[Worker]) -> list[Worker]:
    """Return the suitable workers that draw on the same memory or GPUs as these holders of replicas."""
    suitable = cluster.candidates(request).suitable()
    sharers = (worker for holder in dict.fromkeys(holders) for worker in cluster.ledger.sharers_of(holder))
    return [worker for worker in dict.fromkeys(sharers) if worker.name in suitable]


def _enough(
    cluster: ClusterState, overlay: LedgerOverlay, worker: Worker, request: ResourceRequest, spare: list[Replica]
) -> list[Replica] | None:
    """Return the replicas that must go for the request to fit on the worker, or None if all are not enough.

    It takes replicas, with the calls that they are running, until the request fits. Then it spares any that is not
    needed.
    """
    in_the_way = set(cluster.ledger.allocations_in_the_way(worker))

    def charge(replica: Replica, sign: int) -> None:
        overlay.charge(replica.allocation.request, replica.allocation, sign)
        for allocation in replica.allocation.worker.allocations.values():
            if allocation.replica == replica.key:
                overlay.charge(allocation.request, allocation, sign * allocation.slots)

    taken = []
    for replica in (each for each in spare if each.allocation in in_the_way):
        if overlay.place(worker, request):
            break
        charge(replica, -1)
        taken.append(replica)
    if not overlay.place(worker, request):
        return None
    needed = []
    for replica in reversed(taken):
        charge(replica, +1)
        if not overlay.place(worker, request):
            charge(replica, -1)
            needed.append(replica)
    return needed


def free_cap(cluster: ClusterState, group: TaskGroup, request: ResourceRequest) -> None:
    """Retire idle replicas, if only their GPUs keep a task with this request past a cap of its queue."""
    user = group.job.user
    cap = queues.cap_in_the_way(cluster, request, user)
    if cap not in ("max_gpus", "max_gpus_per_user"):
        return

    def counts(held: TaskGroup) -> bool:
        return held.request.queue == request.queue and (cap == "max_gpus" or held.job.user == user)

    of_replicas = cluster.ledger.allocations_of_all(cluster.replicas.contexts.values())
    allocations = (each for each in of_replicas if counts(each.group))
    wanted = queues.least_gpus(cluster, request) * (request.nodes or 1)
    wanted -= sum(share * len(allocation.stopping) for allocation in allocations for _, share in allocation.gpus)
    with_gpus = (each for each in _spare(cluster, group) if each.allocation.gpus)
    idle = [each for each in with_gpus if each.is_idle and counts(each.allocation.group)]
    for count in range(len(idle) + 1):
        freed = sum(share for each in idle[:count] for _, share in each.allocation.gpus)
        if not queues.cap_passed(cluster, request, user, 0, wanted - freed):
            for replica in idle[:count]:
                replicas.retire(cluster, replica, f"job {group.job.id} needed its part of {cap}")
            return
