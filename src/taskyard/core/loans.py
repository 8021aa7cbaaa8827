"""A task that submits calls lends them its CPUs, and nobody else. So it can wait for them on a full worker."""

from msgspec.structs import replace

from taskyard.core import admission, assigning
from taskyard.core.job import Job
from taskyard.core.ledger import Lane, Place
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard


def lender_of(yard: Yard, job: Job) -> Lane | None:
    """The lane of the task that submitted the job, while that runs."""
    if not (job.plan.calls and job.plan.calls.parent) or not (parent := yard.jobs.get(job.plan.calls.parent[0])):
        return None
    standing = parent.tasks.at(job.plan.calls.parent[1])
    return yard.ledger.assignments[standing.assignment].lane if standing.out else None


def lend(yard: Yard) -> None:
    """After the pass, to the calls that found no room of their own."""
    lent: dict[object, int] = {}
    for job in yard.borrowers.values():
        cpus = sum(lane.slots * lane.lot.shape.cpus for lane in job.lanes.values() if lane.borrowed)
        lent[_parent(job)] = lent.get(_parent(job), 0) + cpus
    for job in yard.borrowers.values():
        for lot in job.lots.values():
            while lot.queued and job.context is None and (lender := lender_of(yard, job)):
                worker, shape, so_far = lender.worker, replace(lot.shape, cpus=0), lent[_parent(job)]
                if so_far and so_far + lot.shape.cpus > lender.lot.shape.cpus:
                    break
                place = Sketch(yard.ledger, yard.settings).place(worker, shape)
                if not (
                    place and worker.connected and admission.passes(admission.PERMANENT, worker, shape, yard.settings)
                ):
                    break
                assigning.start(yard, lot, [Place(worker, place.room, place.gpus, borrowed=True)])
                lent[_parent(job)] += lot.shape.cpus


def _parent(job: Job) -> object:
    return job.plan.calls and job.plan.calls.parent
