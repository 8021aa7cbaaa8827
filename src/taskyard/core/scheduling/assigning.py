"""Assign ready tasks to workers: charge their slots, and send the messages that start them."""

from msgspec.structs import replace

from taskyard.core.policy import ageing
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Assignment, Place, Worker
from taskyard.model import task_status
from taskyard.model.addressing.spans import Spans
from taskyard.model.messages.wire import Assign, Owner, Peers
from taskyard.model.resources import MASTER_PORTS
from taskyard.model.units import WHOLE


def start(cluster: ClusterState, group: TaskGroup, places: list[Place]) -> None:
    """Charge a slot in each place, and assign the group's next tasks to those slots in that order."""
    peers = None
    if group.job.kind.starts_together:
        peers = Peers(tuple(place.worker.offer.host for place in places), _take_port(cluster, places[0].worker))
    for place in places:
        allocation = place.worker.allocations.get((group, place))
        if allocation is None:
            worker, capacity, gpus, replica, borrowed = place
            new_id = cluster.last_assignment + 1  # that of its first assignment
            allocation = Allocation(new_id, group.job, group, worker, capacity, gpus, cluster.now, replica, borrowed)
            cluster.ledger.add_allocation(allocation)
        allocation.active_at, allocation.peers = cluster.now, peers
        cluster.ledger.charge(allocation, +1)
        cluster.candidates(group.request).took_turn(place.worker)
        position = group.next_for(place.worker.name)[0]
        fill(cluster, allocation, 1)
        if (claim := cluster.reservations.claim) and cluster.binds(claim, group) and claim.touches(place):
            claim.passed_by.add((group.job.tasks.at(position).assignment, position))
        if cluster.pools.members and not group.job.kind.is_long_running:
            _drain_if_single_use(cluster, place.worker)


def _take_port(cluster: ClusterState, worker: Worker) -> int:
    """Return a port for a gang's first task. It is one that the worker has lately found free, while those last."""
    if worker.load is None or not (free := worker.load.free_ports):
        return MASTER_PORTS[cluster.last_assignment % len(MASTER_PORTS)]
    worker.load = replace(worker.load, free_ports=free[1:])
    return free[0]


def _drain_if_single_use(cluster: ClusterState, worker: Worker) -> None:
    """Drain a pool's worker that has just been given a task, if its pool does not retain workers."""
    if (member := cluster.pools.members.get(worker.name)) and not member.settings.retain:
        worker.record.draining = True
        cluster.effects.changes.workers[worker.name] = worker.record
        cluster.ledger.reconsider(worker)


def fill(cluster: ClusterState, allocation: Allocation, count: int) -> None:
    """Assign up to `count` ready tasks to the allocation, and count that as a turn of its group."""
    add_tasks(cluster, allocation, count)
    ageing.after_start(cluster, allocation.group)
    cluster.requeue(allocation.job)


def add_tasks(cluster: ClusterState, allocation: Allocation, count: int) -> None:
    """Assign up to `count` ready tasks to the allocation, as `next_for` orders them. No slot is charged."""
    group = allocation.group
    while count > 0 and group.ready:
        start, stop = group.next_for(allocation.worker.name)
        stop = min(stop, start + count)
        for first, last, old in group.job.tasks.runs(start, stop):
            assignment = _unsent(cluster, allocation, old.attempts + 1)
            assignment.positions.add(first, last)
            assignment.first = assignment.positions.first()[0]
            cluster.put(group.job, first, last, old, task_status.assigned(old, assignment.id))
        allocation.attempts += stop - start
        count -= stop - start
    cluster.changed_allocations[allocation.id] = allocation


def _unsent(cluster: ClusterState, allocation: Allocation, number: int) -> Assignment:
    """Return this step's assignment for the allocation and the attempt number, and make it if there is none."""
    for assignment in reversed(allocation.assignments.values()):
        if assignment.id <= cluster.saved_counters.assignment:
            break
        if assignment.number == number:
            return assignment
    cluster.last_assignment += 1
    assignment = Assignment(cluster.last_assignment, allocation, number, Spans())
    allocation.assignments[assignment.id] = cluster.ledger.assignments[assignment.id] = assignment
    return assignment


def halts_on_failure(job: Job) -> bool:
    """Return whether a worker on which a task of the job fails must hear from the server before it starts another."""
    return job.config.max_fails is not None and job.kind.allows_backlog and job.kind.runs_as == "command"


def send_new(cluster: ClusterState) -> None:
    """Send each assignment that was made in this step to its worker."""
    for assignment_id in range(cluster.saved_counters.assignment + 1, cluster.last_assignment + 1):
        assignment = cluster.ledger.assignments[assignment_id]
        allocation = assignment.allocation
        job, task_config = allocation.job, allocation.group.task_config
        config, ownership = job.config, allocation.worker.record.ownership
        message = Assign(
            id=assignment.id,
            job=job.id,
            number=assignment.number,
            spans=list(assignment.positions),
            allocation=allocation.id,
            slots=allocation.slots,
            cpus=task_config.request.cpus or WHOLE,
            mem_bytes=task_config.request.mem_bytes,
            gpus=allocation.gpu_ids,
            time_limit_seconds=task_config.time_limit_seconds,
            peers=allocation.peers,
            kind=job.kind.runs_as,
            replica=allocation.replica,
            borrowed=allocation.borrowed,
            owner=Owner(config.user, config.by_admin, not ownership.serves_all) if ownership.switches else None,
            health=config.service.health if config.service else None,
            estimate_seconds=job.estimate_seconds,
            halts_on_failure=halts_on_failure(job),
        )
        cluster.send(allocation.worker, message)
