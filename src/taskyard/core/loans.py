"""A task that submits calls lends them its CPUs, and nobody else. So it can wait for them on a full worker."""

from msgspec.structs import replace

from taskyard.core import admission, calls, contexts, queues, retiring
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Place, Worker
from taskyard.core.yard import Yard


def lend(yard: Yard) -> None:
    """After the pass, to the calls that found no room of their own."""
    lent: dict[object, int] = {}
    for job in yard.borrowers.values():
        cpus = sum(lane.slots * lane.lot.shape.cpus for lane in job.lanes.values() if lane.borrowed)
        lent[_parent(job)] = lent.get(_parent(job), 0) + cpus
    for job in yard.borrowers.values():
        for lot in job.lots.values():
            while lot.queued and (lender := calls.lender_of(yard, job)):
                so_far = lent[_parent(job)]
                if (so_far and so_far + lot.shape.cpus > lender.lot.shape.cpus) or not _start(yard, lot, lender.worker):
                    break
                lent[_parent(job)] += lot.shape.cpus


def _start(yard: Yard, lot: Lot, worker: Worker) -> bool:
    """The lender already counts against the task limit and the cap on CPUs. All else must be free."""
    context, needed, replica = lot.job.context, lot.shape, None
    if context:
        live = contexts.replicas(yard, context)
        replica = next((each.key for each in live if each.is_idle and each.lane.worker is worker), None)
        if replica is None and not contexts.may_grow(yard, lot, context, live):
            return False
        needed = lot.shape if replica else contexts.with_replica(lot, context)
    if not (worker.connected and worker.slots < worker.offer.max_tasks) or queues.cap_never_met(yard, needed):
        return False
    if not admission.passes(admission.PERMANENT, worker, needed, yard.settings):
        return False
    shape, outside = replace(needed, cpus=0), admission.gpus_in_outside_use(worker, yard.settings)
    if not admission.fits(worker, worker.room.use, shape, outside):
        retiring.make_room(yard, lot, replace(shape, on=(worker.name,)))
        return False
    place = Place(worker, worker.room, admission.pick_gpus(worker, worker.room.use, shape, outside) or ())
    capped = contexts.replica_shape(context) if context else shape
    if place.gpus and queues.cap_passed(yard, capped, lot.job.plan.user, 0, sum(share for _, share in place.gpus)):
        retiring.free_cap(yard, lot, capped)
        return False
    if context:
        place = Place(worker, worker.room, (), replica or contexts.load(yard, context, place))
    contexts.start_on(yard, lot, place._replace(borrowed=True))
    return True


def _parent(job: Job) -> object:
    return job.plan.calls and job.plan.calls.parent
