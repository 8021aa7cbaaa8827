"""Hand ready tasks to a lane."""

from msgspec.structs import replace

from taskyard.core import ageing
from taskyard.core.job import Lot
from taskyard.core.ledger import Assignment, Lane, Place, Worker
from taskyard.core.yard import Yard
from taskyard.model.resources import MASTER_PORTS
from taskyard.model.spans import Spans
from taskyard.model.units import WHOLE
from taskyard.model.wire import Assign, Owner, Peers


def start(yard: Yard, lot: Lot, places: list[Place]) -> None:
    """Charge a slot in each place, and give them the lot's next tasks in that order."""
    peers = None
    if lot.shape.nodes:
        peers = Peers(tuple(place.worker.offer.host for place in places), _take_port(yard, places[0].worker))
    for place in places:
        lane = place.worker.lanes.get((lot, place))
        if lane is None:
            lane = Lane(yard.last_assignment + 1, lot, place.worker, place.room, place.gpus, yard.now, *place[3:])
            yard.ledger.add_lane(lane)  # it has the id of its first assignment
        lane.active_at, lane.peers = yard.now, peers
        yard.ledger.charge(lane, +1)
        yard.candidates(lot.shape).took_turn(place.worker)
        position = lot.ready.first()[0]
        fill(yard, lane, 1)
        if (claim := yard.claim) and yard.binds(claim, lot) and claim.touches(place):
            claim.passed_by.add((lot.job.tasks.at(position).assignment, position))
        if yard.pools.members and not lot.job.plan.replicas:
            _spend(yard, place.worker)


def _take_port(yard: Yard, worker: Worker) -> int:
    """One that the worker has lately found free, while those last."""
    if worker.load is None or not (free := worker.load.free_ports):
        return MASTER_PORTS[yard.last_assignment % len(MASTER_PORTS)]
    worker.load = replace(worker.load, free_ports=free[1:])
    return free[0]


def _spend(yard: Yard, worker: Worker) -> None:
    """In a pool that does not retain its workers, one task is all that each gets."""
    if (member := yard.pools.members.get(worker.name)) and not member.settings.retain:
        worker.record.draining = True
        yard.effects.changes.workers[worker.name] = worker.record
        yard.ledger.reconsider(worker)


def fill(yard: Yard, lane: Lane, count: int) -> None:
    """Assign up to `count` of the lot's ready tasks, lowest index first."""
    lot = lane.lot
    while count > 0 and lot.ready:
        start, stop = lot.ready.first()
        stop = min(stop, start + count)
        for first, last, old in lot.job.tasks.runs(start, stop):
            assignment = _unsent(yard, lane, old.attempts + 1)
            assignment.positions.add(first, last)
            assignment.first = assignment.positions.first()[0]
            yard.put(lot.job, first, last, old, replace(old, assignment=assignment.id, out=True))
        lane.attempts += stop - start
        count -= stop - start
    yard.changed_lanes[lane.id] = lane
    ageing.begin_day(yard, lot.job)
    yard.requeue(lot.job)


def _unsent(yard: Yard, lane: Lane, number: int) -> Assignment:
    """This step's assignment for the lane and attempt number."""
    for assignment in reversed(lane.assignments.values()):
        if assignment.id <= yard.saved_counters.assignment:
            break
        if assignment.number == number:
            return assignment
    yard.last_assignment += 1
    assignment = Assignment(yard.last_assignment, lane, number, Spans())
    lane.assignments[assignment.id] = yard.ledger.assignments[assignment.id] = assignment
    return assignment


def send_new(yard: Yard) -> None:
    for assignment_id in range(yard.saved_counters.assignment + 1, yard.last_assignment + 1):
        assignment = yard.ledger.assignments[assignment_id]
        lane = assignment.lane
        terms, plan, belonging = lane.lot.terms, lane.lot.job.plan, lane.worker.record.belonging
        message = Assign(
            id=assignment.id,
            job=lane.lot.job.id,
            number=assignment.number,
            spans=list(assignment.positions),
            lane=lane.id,
            slots=lane.slots,
            cpus=terms.shape.cpus or WHOLE,
            mem_bytes=terms.shape.mem_bytes,
            gpus=lane.gpu_ids,
            time_limit_seconds=terms.time_limit_seconds,
            peers=lane.peers,
            kind="call" if plan.calls else "replica" if plan.replicas else "command",
            replica=lane.replica,
            borrowed=lane.borrowed,
            owner=Owner(plan.user, plan.by_admin, not belonging.serves_all) if belonging.switches else None,
            estimate_seconds=lane.lot.job.estimate_seconds,
        )
        yard.send(lane.worker, message)
