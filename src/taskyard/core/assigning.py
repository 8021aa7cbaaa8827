"""Hand ready tasks to a lane."""

from msgspec.structs import replace

from taskyard.core.job import Lot
from taskyard.core.ledger import Assignment, GpuShares, Lane, Worker
from taskyard.core.yard import Yard
from taskyard.model.spans import Spans
from taskyard.model.wire import Assign


def grant(yard: Yard, lot: Lot, worker: Worker, gpus: GpuShares) -> Lane:
    """Charge one more slot, and give it the lot's next task."""
    lane = worker.lanes.get((lot, worker.room, gpus))
    if lane is None:
        lane = Lane(yard.last_assignment + 1, lot, worker, worker.room, gpus, yard.now)  # its first assignment's id
        yard.ledger.add_lane(lane)
    lane.active_at = yard.now
    yard.ledger.charge(lane, +1)
    fill(yard, lane, 1)
    return lane


def fill(yard: Yard, lane: Lane, count: int) -> None:
    """Assign up to `count` of the lot's ready tasks, lowest index first."""
    lot = lane.lot
    while count > 0 and lot.ready:
        start, stop = lot.ready.first()
        stop = min(stop, start + count)
        for first, last, old in lot.job.tasks.runs(start, stop):
            assignment = _unsent(yard, lane, old.attempts + 1)
            assignment.positions.add(first, last)
            yard.put(lot.job, first, last, old, replace(old, assignment=assignment.id, out=True))
        lane.attempts += stop - start
        count -= stop - start
    yard.changed_lanes[lane.id] = lane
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
        terms = lane.lot.terms
        message = Assign(
            id=assignment.id,
            job=lane.lot.job.id,
            number=assignment.number,
            spans=list(assignment.positions),
            lane=lane.id,
            slots=lane.slots,
            cpus=terms.shape.cpus,
            mem_bytes=terms.shape.mem_bytes,
            gpus=lane.gpu_ids,
            time_limit_seconds=terms.time_limit_seconds,
        )
        yard.send(lane.worker, message)
