"""The pass that places tasks: order, then admission, then placement."""

from functools import partial

from taskyard.core import admission, assigning, reservation
from taskyard.core.job import Lot
from taskyard.core.ledger import GpuShares, Worker
from taskyard.core.reservation import Reservation
from taskyard.core.yard import Yard

MOST_PLACEMENTS = 2000  # in one pass, so that no request waits long for the loop


def place(yard: Yard) -> None:
    order, ledger = yard.order, yard.ledger
    if yard.roster_seen != ledger.roster.version:
        order.unpark_all()
    elif yard.room_changes_seen != ledger.room_changes.version:
        order.revisit()
    lot = None if order.revisit_from is None else order.head_from(order.revisit_from, inclusive=True)
    current = _Pass(yard)
    placed = 0
    while lot and ledger.open and placed < MOST_PLACEMENTS:
        started = current.try_to_start(lot)
        placed += started
        lot = order.head_from(lot.rank, inclusive=started)
    order.revisit_from = None
    yard.roster_seen, yard.room_changes_seen = ledger.roster.version, ledger.room_changes.version
    if placed == MOST_PLACEMENTS:
        yard.timers.set("pass", yard.now, order.revisit)


class _Pass:
    """Each head is tried until it is blocked, so all the heads before the current one are blocked."""

    def __init__(self, yard: Yard) -> None:
        self.yard = yard
        self.reserved: Reservation | None = None
        self.looked_for: Lot | None = None  # the last lot for which no reservation was found

    def try_to_start(self, lot: Lot) -> bool:
        yard = self.yard
        candidates = yard.candidates(lot.terms.shape)
        if not candidates.suitable():
            yard.order.park(lot)
            return False
        worker = candidates.best(partial(self._allowed, lot))
        if worker is None:
            return False
        gpus = gpus_for(yard, lot, worker)
        assigning.grant(yard, lot, worker, gpus)
        if yard.claim and yard.claim.lot is lot:
            yard.claim = None
        if self.reserved and reservation.touches(self.reserved, worker, gpus):
            self.reserved = reservation.forecast(yard, self.reserved.claim)
        return True

    def _allowed(self, lot: Lot, worker: Worker) -> bool:
        """A reservation is worked out only once a lower-ranked task has found room, which is when it matters."""
        yard = self.yard
        if self.reserved is None and self.looked_for is not lot:
            self.reserved, self.looked_for = reservation.find(yard, before=lot.rank), lot
            if self.reserved:
                yard.claim = self.reserved.claim
        if self.reserved is None or reservation.allows(yard, self.reserved, lot, worker, gpus_for(yard, lot, worker)):
            return True
        if "review" not in yard.timers:
            yard.timers.set("review", yard.now + reservation.REVIEW_SECONDS, yard.order.revisit)
        return False


def gpus_for(yard: Yard, lot: Lot, worker: Worker) -> GpuShares:
    """The devices that the lot's next task would get on a worker that admits it."""
    shape = lot.terms.shape
    if not shape.gpu_count:
        return ()
    outside = admission.gpus_in_outside_use(worker, yard.settings)
    return admission.pick_gpus(worker, worker.room.use, shape, outside) or ()
