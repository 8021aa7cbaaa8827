"""A task lends its CPUs to the calls that it submits, so that it can wait for them on a full worker.

A borrowed slot is charged whatever its lenders do not cover: the excess of a call that is larger than they are, and
all of it once they have ended. That part is worked out again in every step, and so is never saved.
"""

from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core import admission, contexts, eviction, nesting, queues, retiring
from taskyard.core.job import Job, Lot, tally
from taskyard.core.ledger import Lane, Place, Worker
from taskyard.core.nesting import Ancestor, Task
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape


class Loan(NamedTuple):
    """The CPUs that some lenders can give to a call."""

    parts: list[tuple[Ancestor, int]]
    cpus: int  # from all of them
    guest_cpus: int  # from those that do not count against the caps of the call's queue


class Lent:
    """How many CPUs each task has lent on each worker."""

    def __init__(self) -> None:
        self._cpus: dict[tuple[Task, Worker], int] = {}

    def by(self, lender: Ancestor) -> int:
        return self._cpus.get((lender.task, lender.lane.worker), 0)

    def offer(self, lenders: list[Ancestor], shape: Shape, wanted_cpus: int) -> Loan:
        """As many of the wanted CPUs as the lenders have left, taken from the nearest first."""
        parts, cpus, guest_cpus = [], 0, 0
        for lender in lenders:
            theirs = lender.lane.lot.shape
            if (part := min(theirs.cpus - self.by(lender), wanted_cpus - cpus)) > 0:
                parts.append((lender, part))
                cpus += part
                if not shape.preemptible and (theirs.preemptible or theirs.queue != shape.queue):
                    guest_cpus += part
        return Loan(parts, cpus, guest_cpus)

    def add(self, loan: Loan) -> None:
        for lender, cpus in loan.parts:
            tally(self._cpus, (lender.task, lender.lane.worker), cpus)


def lenders_on(yard: Yard, job: Job, worker: Worker) -> list[Ancestor]:
    """The job's ancestors that can lend on this worker, nearest first.

    A task whose lane has a backlog cannot, since the worker would give its slot to the next task as soon as it ended.
    """
    return [each for each in nesting.ancestors_on(yard, job, worker) if not each.lane.backlog]


def settle(yard: Yard) -> Lent:
    """Charge each borrowed lane what its lenders no longer cover, before the pass can give their CPUs away."""
    lent, yard.guest_cpus = Lent(), {}
    lanes = (lane for job in yard.borrowers.values() for lane in job.lanes.values() if lane.borrowed and lane.slots)
    for lane in sorted(lanes, key=lambda each: each.id):
        shape = lane.lot.shape
        loan = lent.offer(lenders_on(yard, lane.lot.job, lane.worker), shape, shape.cpus * lane.slots)
        _book(yard, lent, loan, lane, (shape.cpus * lane.slots - loan.cpus) // lane.slots)
    return lent


def _book(yard: Yard, lent: Lent, loan: Loan, lane: Lane, unlent_cpus: int) -> None:
    lent.add(loan)
    tally(yard.guest_cpus, lane.lot.shape.queue, loan.guest_cpus)
    if unlent_cpus != lane.unlent_cpus:
        slots = lane.slots
        yard.ledger.charge(lane, -slots)
        lane.unlent_cpus = unlent_cpus
        yard.ledger.charge(lane, slots)
        yard.changed_lanes[lane.id] = lane


def lend(yard: Yard, lent: Lent) -> None:
    """After the pass, start on borrowed CPUs the calls that found none of their own."""
    was_lending, yard.lending = yard.lending, set()
    for job in yard.borrowers.values():
        queued = [lot for lot in job.lots.values() if lot.queued]
        if not (queued or any(lane.borrowed for lane in job.lanes.values())):
            continue
        lanes = [each.lane for each in nesting.ancestors(yard, job)]
        yard.lending.update(lanes)
        for lane in lanes:
            if lane.backlog and lane not in was_lending:
                yard.changed_lanes[lane.id] = lane  # so that its backlog is recalled
        for lot in queued:
            for worker in dict.fromkeys(lane.worker for lane in lanes):
                _lend_on(yard, lent, lot, worker)


def _lend_on(yard: Yard, lent: Lent, lot: Lot, worker: Worker) -> None:
    """A call that its lenders cannot cover starts only while the nearest of them has lent nothing."""
    lenders = lenders_on(yard, lot.job, worker)
    if not lenders or any(each.key in each.lane.stopping for each in lenders):
        return
    while lot.queued:
        loan = lent.offer(lenders, lot.shape, lot.shape.cpus)
        if (loan.cpus < lot.shape.cpus and lent.by(lenders[0])) or not (lane := _start(yard, lot, worker, loan)):
            return
        _book(yard, lent, loan, lane, lot.shape.cpus - loan.cpus)
        if yard.claim_refused:  # the call may put off the reserved start, which makes time for others
            yard.timers.set("pass", yard.now, yard.ask_for_pass)


def _start(yard: Yard, lot: Lot, worker: Worker, loan: Loan) -> Lane | None:
    """Start the lot's next call, if all that the loan does not cover is free.

    The lender already counts against the task limit. No reservation keeps the call out, since the lender may be in
    the way of that reservation until the call has ended. A worker that is leaving takes the call, but no replica.
    """
    context, needed, replica = lot.job.context, lot.shape, None
    if context:
        live = contexts.replicas(yard, context)
        replica = next((each.key for each in live if each.is_idle and each.lane.worker is worker), None)
        if replica is None and (worker.leaving or not contexts.may_grow(yard, lot, context, live)):
            return None
        needed = lot.shape if replica else contexts.with_replica(lot, context)
    if not (worker.connected and worker.slots < worker.offer.max_tasks) or queues.cap_never_met(yard, needed):
        return None
    if not admission.passes(admission.PERMANENT, worker, needed, yard.settings):
        return None
    if admission.disk_pressure(worker, needed, yard.settings):  # the worker might hand the call straight back
        return None
    if lot.shape.preemptible and eviction.is_making_way(yard, worker):
        return None
    shape = replace(needed, cpus=needed.cpus - loan.cpus)
    if shape.cpus and admission.split_in_use(worker, shape, yard.settings):
        return None
    if (cpus := shape.cpus + loan.guest_cpus) and queues.cpu_cap_passed(yard, shape, cpus):
        return None
    if (place := _room_for(yard, lot, worker, shape)) is None:
        return None
    if context:
        place = Place(worker, worker.room, (), replica or contexts.load(yard, context, place))
    place = place._replace(borrowed=True)
    contexts.start_on(yard, lot, place)
    return worker.lanes[lot, place]


def _room_for(yard: Yard, lot: Lot, worker: Worker, shape: Shape) -> Place | None:
    """Where the shape fits now. If it does not, ask the replicas and preemptible tasks in its way to leave."""
    use, outside = worker.room.use, admission.unavailable_gpus(worker, yard.settings)
    if admission.fits(worker, use, shape, outside):
        place = Place(worker, worker.room, admission.pick_gpus(worker, use, shape, outside) or ())
        return place if _is_within_gpu_caps(yard, lot, place) else None
    retiring.make_room(yard, lot, replace(shape, on=(worker.name,)), borrows=True)
    if yard.ledger.preemptible_slots and not shape.preemptible:
        clearing = eviction.Planner(yard, shape, lot.job, borrows=True).clear(worker)
        if clearing and _is_within_gpu_caps(yard, lot, clearing.place):
            eviction.make_way(yard, lot, [clearing])
    return None


def _is_within_gpu_caps(yard: Yard, lot: Lot, place: Place) -> bool:
    capped = contexts.replica_shape(lot.job.context) if lot.job.context else lot.shape
    if place.gpus and queues.gpu_cap_passed(yard, capped, lot.job.plan.user, sum(share for _, share in place.gpus)):
        retiring.free_cap(yard, lot, capped)
        return False
    return True
