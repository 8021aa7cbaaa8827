"""The first blocked task reserves the room that frees soonest, so that smaller ones cannot starve it.

Others start in that room only if they cannot delay it: they end in time, or use what it does not need.
"""

from dataclasses import dataclass

from taskyard.core import admission
from taskyard.core.job import Lot, Rank
from taskyard.core.ledger import GpuShares, Lane, Use, Worker
from taskyard.core.yard import Claim, Yard
from taskyard.model.resources import Shape

REVIEW_SECONDS = 5.0  # estimates age, so the choice of worker is made again this often


@dataclass(slots=True)
class Reservation:
    claim: Claim
    start: float  # when the room is expected to be free
    certain: bool  # `start` rests on time limits or estimates, not on a guess from time already run
    deadline: float  # what ends by then cannot delay it
    use_then: Use


def find(yard: Yard, before: Rank | None) -> Reservation | None:
    """The reservation of the first head before this rank that only lacks room. All those heads must be blocked."""
    for lot in yard.order.heads_before(before):
        suitable = yard.candidates(lot.terms.shape).suitable()
        claim = yard.claim if yard.claim and yard.claim.lot is lot else None
        fresh = claim and yard.now < claim.chosen_at + REVIEW_SECONDS and claim.worker.name in suitable
        if claim and fresh and suitable[claim.worker.name] is claim.worker and (kept := forecast(yard, claim)):
            return kept
        since = claim.since if claim else yard.now
        choices = filter(None, (forecast(yard, Claim(lot, worker, since, yard.now)) for worker in suitable.values()))
        if best := min(choices, key=lambda choice: (choice.start, choice.claim.worker.name), default=None):
            return best
    return None


def forecast(yard: Yard, claim: Claim) -> Reservation | None:
    """None if waiting for slots to end would not get the lot onto this worker."""
    worker, shape = claim.worker, claim.lot.terms.shape
    use = worker.room.use.copy_for(worker.offer)
    outside = admission.gpus_in_outside_use(worker, yard.settings)
    if admission.fits(worker, use, shape, outside):
        return None
    slots = [slot for lane in yard.ledger.lanes_in_the_way(worker) for slot in _slots(yard, lane)]
    slots.sort(key=lambda slot: slot.end)
    start, certain = None, True
    for slot in slots:
        if start is not None and slot.end > start:
            break
        _charge(use, worker, slot.lane.worker, slot.lane.lot, slot.lane.gpus, -1)
        certain &= slot.certain
        if start is None and admission.fits(worker, use, shape, outside):
            start = slot.end
    if start is None:
        return None
    # Only work that was there first may open a window for others. Else each overrun would open the next, for ever.
    last_older_end = max((slot.end for slot in slots if slot.began <= claim.since), default=yard.now)
    return Reservation(claim, start, certain, min(start, last_older_end), use)


@dataclass(slots=True)
class _Slot:
    lane: Lane
    began: float
    end: float
    certain: bool


def _slots(yard: Yard, lane: Lane) -> list[_Slot]:
    if lane.written_off:
        return []
    expected = lane.lot.expected_seconds
    starts = [*lane.running.values(), *[lane.active_at] * lane.slots][: lane.slots]
    return [
        _Slot(lane, began, began + expected, True)
        if expected is not None and began + expected >= yard.now
        else _Slot(lane, began, yard.now + (0 if lane.lot.terms.time_limit_seconds else yard.now - began), False)
        for began in starts
    ]


def allows(yard: Yard, reservation: Reservation, lot: Lot, worker: Worker, gpus: GpuShares) -> bool:
    """Whether a task of `lot` may start here without delaying the reservation."""
    claim = reservation.claim
    if not touches(reservation, worker, gpus):
        return True
    if lot.expected_seconds is not None and yard.now + lot.expected_seconds <= reservation.deadline:
        return True
    use = reservation.use_then.copy_for(claim.worker.offer)
    _charge(use, claim.worker, worker, lot, gpus, +1)
    outside = admission.gpus_in_outside_use(claim.worker, yard.settings)
    return admission.fits(claim.worker, use, claim.lot.terms.shape, outside)


def touches(reservation: Reservation, worker: Worker, gpus: GpuShares) -> bool:
    reserved = reservation.claim.worker
    return worker.room is reserved.room or any(gpu.uuid == uuid for uuid, _ in gpus for gpu in reserved.offer.gpus)


def _charge(use: Use, owner: Worker, worker: Worker, lot: Lot, gpus: GpuShares, slots: int) -> None:
    """Charge a slot on `worker` to a copy of `owner`'s use. From another room, only its GPUs count."""
    shape = lot.terms.shape if worker.room is owner.room else Shape(cpus=0)
    use.charge(shape, gpus, slots)
