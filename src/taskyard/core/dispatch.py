"""The pass that places tasks: order, admission, locality, placement and, failing that, eviction or a reservation."""

from functools import partial
from math import inf

from taskyard.core import (
    admission,
    assigning,
    contexts,
    demand,
    eviction,
    lifetime,
    parts,
    queues,
    reservation,
    retiring,
)
from taskyard.core.eviction import Clearing
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Place, Worker
from taskyard.core.reservation import Reservation
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape
from taskyard.model.states import State

MOST_PLACEMENTS = 2000  # in one step, so that no request waits long for the loop
_EVICTION_CHOICES = 8  # workers that are compared for the fewest victims
_FEW_WORKERS = 8


def place(yard: Yard) -> None:
    ledger, order = yard.ledger, yard.order
    if yard.roster_seen != ledger.roster.version:
        order.unpark_all()
    eviction.settle_holds(yard)
    if yard.claim and not (yard.claim.lot.queued and order.head_of(yard.claim.lot) is yard.claim.lot):
        yard.reservers.pop(yard.claim.lot, None)
        yard.claim, yard.pass_due = None, True
    opened = yard.pass_due or yard.openings_seen != ledger.openings.version
    again = opened or _backfill_may_have_changed(yard) or _any_newcomer_has_a_chance(yard)
    budget = MOST_PLACEMENTS
    while again and budget > 0:
        current = Pass(yard)
        budget = current.run(budget)
        again = current.must_repeat
    order.fresh.clear()
    yard.roster_seen, yard.openings_seen, yard.pass_due = ledger.roster.version, ledger.openings.version, False
    if budget <= 0:
        yard.timers.set("pass", yard.now, yard.ask_for_pass)


def _has_any_room(yard: Yard) -> bool:
    """A replica that is to be deployed needs no CPU."""
    is_open = bool(yard.ledger.open or yard.ledger.preemptible_slots)
    return is_open or any(State.WAITING in context.counts for context in yard.contexts.values())


def _most_free_cpus(yard: Yard) -> float:
    """No task that asks for more can start. Worked out only for a nearly full cluster, where it rules out most."""
    ledger = yard.ledger
    if len(ledger.open) > _FEW_WORKERS or ledger.preemptible_slots or yard.contexts:
        return inf
    workers = map(ledger.workers.__getitem__, ledger.open)
    return max((worker.offer.cpus - worker.room.use.cpus for worker in workers), default=0)


def _backfill_may_have_changed(yard: Yard) -> bool:
    """The reservation lately refused someone, going by starts and estimates that any news of a task can move."""
    return yard.claim is not None and yard.claim_refused and bool(yard.changed_jobs or yard.changed_lanes)


def _any_newcomer_has_a_chance(yard: Yard) -> bool:
    """Nothing has opened up, so the heads that were blocked still are."""
    claim = yard.claim
    return _has_any_room(yard) and any(
        yard.contexts or yard.candidates(lot.shape).has_any() or (claim and yard.order.outranks(lot, claim.lot))
        for lot in yard.order.fresh
    )


class Pass:
    """A reservation is worked out only once a later task has found room, which is when it begins to matter."""

    def __init__(self, yard: Yard) -> None:
        self._yard = yard
        self._reserved: Reservation | None = None
        self._claim_checked = False
        self._blocked: list[Lot] = []  # those that have yet to be offered the reservation
        self._passed: set[Lot] = set()  # and those that have been
        self._contenders: list[Lot] = []  # of the latter, those that might make better use of it
        self._cleared: set[Worker] = set()  # a blocked lot waits for their replicas to go
        self._refused_any = False
        self._spare_cpus = inf  # the most that a task could keep past the reserved start, once that has refused one
        self.must_repeat = False  # a reservation that had refused someone has gone

    def run(self, budget: int) -> int:
        yard, round_waits, round_changed = self._yard, False, False
        yard.claim_refused = False
        most_cpus = _most_free_cpus(yard)
        if not _has_any_room(yard) or not yard.order.has_head_within(most_cpus):
            return budget
        for lot in yard.order.heads():
            if lot.shape.cpus > most_cpus or (lot.shape.cpus > self._spare_cpus and self._would_delay(lot)):
                self._blocked.append(lot)
                round_waits |= lot.shape.undealt
                continue
            if not yard.candidates(lot.shape).suitable():
                yard.order.park(lot)
            elif queues.cap_in_the_way(yard, lot.shape, lot.job.plan.user):
                if yard.contexts:
                    retiring.free_cap(yard, lot, lot.shape)
            elif places := self._start(lot):
                budget -= len(places)
                self._after_start(lot, places)
                round_changed, most_cpus, self._spare_cpus = round_waits, _most_free_cpus(yard), inf
            else:
                self._blocked.append(lot)
                if yard.contexts:
                    self._retire_for(lot)
                round_waits |= lot.shape.undealt
                if self._refused_any and (reserved := self._reserved) and self._has_all_free_room(reserved):
                    if not (yard.settings.backfill or yard.order.out_of_turn) and reserved.claim.lot in self._passed:
                        break  # it is ahead of all the rest, so a long queue costs nothing
                    self._spare_cpus = reservation.spare_cpus(reserved) if reserved.is_certain else inf
            if budget <= 0 or self.must_repeat or not _has_any_room(yard):
                break
        if self._contenders and self._reserved:
            self._set_reservation(reservation.contest(yard, self._contenders, self._reserved))
        self.must_repeat |= round_changed  # with fewer workers that have room, a round is smaller and may be covered
        return budget

    def _has_all_free_room(self, reserved: Reservation) -> bool:
        ledger, workers = self._yard.ledger, reserved.claim.workers
        if self._yard.contexts or ledger.preemptible_slots or len(ledger.open) > len(workers):
            return False
        return ledger.open <= {each.name for each in workers}

    def _would_delay(self, lot: Lot) -> bool:
        """Of a lot that needs more than the spare CPUs. Most of a long queue is ruled out so, with no search."""
        reserved = self._reservation()
        if reserved is None or self._spare_cpus == inf or lot.shape.undealt:
            return False
        return not reservation.ends_in_time(self._yard, reserved, lot) and self._yard.binds(reserved.claim, lot)

    def _retire_for(self, lot: Lot) -> None:
        yard, context = self._yard, lot.job.context
        if (shape := demand.next_shape(yard, lot)) is None:
            retiring.move_for(yard, lot)
        elif context and shape.replica and contexts.cap_on_replica(yard, context):
            retiring.free_cap(yard, lot, contexts.replica_shape(context))
        elif worker := retiring.make_room(yard, lot, shape):
            self._cleared.add(worker)
            if "cleared" not in yard.timers:  # if the lot is cancelled, nothing opens for those that it kept out
                yard.timers.set("cleared", yard.now + reservation.review_seconds(yard), yard.ask_for_pass)

    def _start(self, lot: Lot) -> list[Place]:
        yard, shape = self._yard, lot.shape
        candidates = yard.candidates(shape)
        if lot.job.context:
            return self._start_call(lot, lot.job.context)
        if (shape.undealt or shape.nodes) and not candidates.has_any():
            return []
        if shape.undealt:
            dealt = parts.plan_round(yard, lot, self.allows)
            parts.start_round(yard, lot, dealt)
            return [place for _, place in dealt] or self._evict_for_a_part(lot)
        if not shape.nodes and (worker := candidates.best(partial(self.accepts, lot), yard.random)):
            places = [place_on(yard, worker, shape)]
            assigning.start(yard, lot, places)
            return places
        if shape.nodes:
            return self._take(lot, self._gather(lot, shape))
        return self._take(lot, self._cheapest_eviction(lot, shape)) if candidates.evictable().entries else []

    def _start_call(self, lot: Lot, context: Job) -> list[Place]:
        yard = self._yard
        places = contexts.start_call(
            yard, lot, context, lambda shape, place: self.allows(lot, shape, [place]), self._cleared
        )
        shape = None if places or not yard.ledger.preemptible_slots else demand.next_shape(yard, lot)
        if shape and not (shape.replica and contexts.cap_on_replica(yard, context)):
            eviction.make_way(yard, lot, self._cheapest_eviction(lot, shape))
        return places

    def accepts(self, lot: Lot, worker: Worker) -> bool:
        if self._is_unhindered(lot.shape) and not lot.shape.gpu_mem_bytes and worker.ends_at is None:
            return True
        return self.allows(lot, lot.shape, [place_on(self._yard, worker, lot.shape)])

    def _cheapest_eviction(self, lot: Lot, shape: Shape) -> list[Clearing]:
        candidates, planner = self._yard.candidates(shape), eviction.Planner(self._yard, shape, lot.job)
        choices: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            if (clearing := planner.clear(worker)) and self.allows(lot, shape, [clearing.place]):
                choices.append(clearing)
                return True
            return False

        candidates.evictable().first(_EVICTION_CHOICES, accept)
        return sorted(choices, key=lambda each: (candidates.locality(each.place.worker), len(each.victims)))[:1]

    def _evict_for_a_part(self, lot: Lot) -> list[Place]:
        """A round of one."""
        yard, shape = self._yard, parts.next_shape(lot)
        if not yard.ledger.preemptible_slots or queues.cap_in_the_way(yard, shape, lot.job.plan.user):
            return []
        clearings = self._cheapest_eviction(lot, shape)
        return self._take(parts.size_next(yard, lot, shape), clearings) if clearings else []

    def _gather(self, lot: Lot, shape: Shape) -> list[Clearing]:
        """Places for all the tasks of a --nodes job, or for none."""
        yard = self._yard
        candidates, planner = yard.candidates(shape), eviction.Planner(yard, shape, lot.job)
        found: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            clearing = planner.clear(worker)
            if not clearing or not self.allows(lot, shape, [*(each.place for each in found), clearing.place]):
                return False
            if not admission.within_splits([*(each.place.worker for each in found), worker], shape, yard.settings):
                return False
            planner.adopt(clearing)
            found.append(clearing)
            return True

        takers = len(candidates.admitted().entries) or len(candidates.idle_in_a_crowd())
        if takers + len(candidates.evictable().entries) >= shape.nodes:
            candidates.first(shape.nodes, accept)
            candidates.evictable().first(shape.nodes - len(found), accept)
        return found if len(found) == shape.nodes else []

    def _take(self, lot: Lot, clearings: list[Clearing]) -> list[Place]:
        yard, places = self._yard, [clearing.place for clearing in clearings]
        if places and Sketch(yard.ledger, yard.settings).take_all(places, lot.shape):
            assigning.start(yard, lot, places)
        elif places:
            eviction.evict(yard, lot, clearings)
        return places

    def allows(self, lot: Lot, shape: Shape, places: list[Place]) -> bool:
        """Whether no end of life, cap or reservation keeps the lot from these places."""
        yard = self._yard
        for place in places:
            if not lifetime.lasts(yard, place.worker, lot):
                return False
        if shape.gpu_mem_bytes:  # what it costs is known only with the devices
            gpus = sum(share for place in places for _, share in place.gpus)
            if queues.cap_passed(yard, shape, lot.job.plan.user, shape.cpus * len(places), gpus):
                return False
        if self._is_unhindered(shape):
            return True
        if shape.preemptible:
            return not any(eviction.shares_with_any(yard, place.worker, yard.making_way) for place in places)
        reserved = self._reservation()
        if reserved is None or not yard.binds(reserved.claim, lot):
            return True
        if reservation.allows(yard, reserved, lot, shape, places):
            return True
        self._refused_any = yard.claim_refused = True
        if not reserved.is_certain and "review" not in yard.timers:
            yard.timers.set("review", yard.now + reservation.review_seconds(yard), yard.ask_for_pass)
        return False

    def _is_unhindered(self, shape: Shape) -> bool:
        return not self._yard.making_way if shape.preemptible else self._yard.claim is None and not self._blocked

    def _reservation(self) -> Reservation | None:
        yard = self._yard
        if not self._claim_checked:
            self._claim_checked = True
            self._set_reservation(reservation.renew(yard))
        blocked, self._blocked = self._blocked, []
        for lot in blocked:
            self._passed.add(lot)
            if self._reserved is None or reservation.displaces(yard, lot, self._reserved):
                self._set_reservation(reservation.offer(yard, lot, self._reserved))
            elif reservation.may_contest(yard, lot, self._reserved):
                self._contenders.append(lot)
        return self._reserved

    def _set_reservation(self, reserved: Reservation | None) -> None:
        claim = reserved.claim if reserved else None
        has_opened = reserved is not None and reserved.is_open
        self.must_repeat |= self._refused_any and (claim is not self._yard.claim or has_opened)
        if reserved is not self._reserved:
            self._spare_cpus = inf
        self._reserved, self._yard.claim = reserved, claim

    def _after_start(self, lot: Lot, places: list[Place]) -> None:
        yard = self._yard
        yard.reservers.pop(lot, None)
        if yard.claim and yard.claim.lot is lot:
            self._set_reservation(None)
            self.must_repeat = True  # those that it kept from reserving get their turn
        elif self._reserved and not lot.shape.preemptible and any(map(self._reserved.claim.touches, places)):
            self._set_reservation(reservation.after_start(yard, self._reserved, lot))


def place_on(yard: Yard, worker: Worker, shape: Shape) -> Place:
    """Where a task would go on a worker that admits it."""
    if not shape.gpu_count:
        return Place(worker, worker.room, ())
    outside = admission.unavailable_gpus(worker, yard.settings)
    return Place(worker, worker.room, admission.pick_gpus(worker, worker.room.use, shape, outside) or ())
