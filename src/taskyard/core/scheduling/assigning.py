"""Hand ready tasks to a lane."""

from msgspec.structs import replace

from taskyard.core.policy import ageing
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.ledger import Allocation, Assignment, Place, Worker
from taskyard.model import task_status
from taskyard.model.resources import MASTER_PORTS
from taskyard.model.spans import Spans
from taskyard.model.units import WHOLE
from taskyard.model.wire import Assign, Owner, Peers


def start(cluster: ClusterState, group: TaskGroup, places: list[Place]) -> None:
    """Charge a slot in each place, and give them the lot's next tasks in that order."""
    peers = None
    if group.job.kind.starts_together:
        peers = Peers(tuple(place.worker.offer.host for place in places), _take_port(cluster, places[0].worker))
    for place in places:
        allocation = place.worker.allocations.get((group, place))
        if allocation is None:
            allocation = Allocation(
                cluster.last_assignment + 1, group, place.worker, place.capacity, place.gpus, cluster.now, *place[3:]
            )
            cluster.ledger.add_allocation(allocation)  # it has the id of its first assignment
        allocation.active_at, allocation.peers = cluster.now, peers
        cluster.ledger.charge(allocation, +1)
        cluster.candidates(group.request).took_turn(place.worker)
        position = group.ready.first()[0]
        fill(cluster, allocation, 1)
        if (claim := cluster.reservations.claim) and cluster.binds(claim, group) and claim.touches(place):
            claim.passed_by.add((group.job.tasks.at(position).assignment, position))
        if cluster.pools.members and not group.job.kind.is_long_running:
            _spend(cluster, place.worker)


def _take_port(cluster: ClusterState, worker: Worker) -> int:
    """One that the worker has lately found free, while those last."""
    if worker.load is None or not (free := worker.load.free_ports):
        return MASTER_PORTS[cluster.last_assignment % len(MASTER_PORTS)]
    worker.load = replace(worker.load, free_ports=free[1:])
    return free[0]


def _spend(cluster: ClusterState, worker: Worker) -> None:
    """In a pool that does not retain its workers, one task is all that each gets."""
    if (member := cluster.pools.members.get(worker.name)) and not member.settings.retain:
        worker.record.draining = True
        cluster.effects.changes.workers[worker.name] = worker.record
        cluster.ledger.reconsider(worker)


def fill(cluster: ClusterState, allocation: Allocation, count: int) -> None:
    """Assign up to `count` of the lot's ready tasks, lowest index first."""
    group = allocation.group
    while count > 0 and group.ready:
        start, stop = group.ready.first()
        stop = min(stop, start + count)
        for first, last, old in group.job.tasks.runs(start, stop):
            assignment = _unsent(cluster, allocation, old.attempts + 1)
            assignment.positions.add(first, last)
            assignment.first = assignment.positions.first()[0]
            cluster.put(group.job, first, last, old, task_status.assigned(old, assignment.id))
        allocation.attempts += stop - start
        count -= stop - start
    cluster.changed_allocations[allocation.id] = allocation
    ageing.begin_day(cluster, group.job)
    cluster.requeue(group.job)


def _unsent(cluster: ClusterState, allocation: Allocation, number: int) -> Assignment:
    """This step's assignment for the lane and attempt number."""
    for assignment in reversed(allocation.assignments.values()):
        if assignment.id <= cluster.saved_counters.assignment:
            break
        if assignment.number == number:
            return assignment
    cluster.last_assignment += 1
    assignment = Assignment(cluster.last_assignment, allocation, number, Spans())
    allocation.assignments[assignment.id] = cluster.ledger.assignments[assignment.id] = assignment
    return assignment


def send_new(cluster: ClusterState) -> None:
    for assignment_id in range(cluster.saved_counters.assignment + 1, cluster.last_assignment + 1):
        assignment = cluster.ledger.assignments[assignment_id]
        allocation = assignment.allocation
        task_config, config, ownership = (
            allocation.group.task_config,
            allocation.group.job.config,
            allocation.worker.record.ownership,
        )
        message = Assign(
            id=assignment.id,
            job=allocation.group.job.id,
            number=assignment.number,
            spans=list(assignment.positions),
            allocation=allocation.id,
            slots=allocation.slots,
            cpus=task_config.request.cpus or WHOLE,
            mem_bytes=task_config.request.mem_bytes,
            gpus=allocation.gpu_ids,
            time_limit_seconds=task_config.time_limit_seconds,
            peers=allocation.peers,
            kind=allocation.group.job.kind.runs_as,
            replica=allocation.replica,
            borrowed=allocation.borrowed,
            owner=Owner(config.user, config.by_admin, not ownership.serves_all) if ownership.switches else None,
            estimate_seconds=allocation.group.job.estimate_seconds,
        )
        cluster.send(allocation.worker, message)
