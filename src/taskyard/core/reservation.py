"""The first blocked task reserves the room that frees soonest, so that smaller ones cannot starve it.

Others start in that room only if they cannot delay it: they end in time, use what it does not need, or are preemptible.
A task with no time limit may never end, though. While one that is older than the reservation is in its way, the
reservation is open: it keeps nobody out. Only older tasks count, so those that pass can delay it just once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Literal

import msgspec

from taskyard.core import admission, demand, lifetime, nesting, queues, time_limits
from taskyard.core.job import Lot
from taskyard.core.ledger import Lane, Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Claim, Outlook, Reserver, Yard
from taskyard.model.resources import Shape
from taskyard.model.wire import Key

_REVIEW_SECONDS = 5.0  # estimates age, so the choice of workers is made again this often
_REVIEW_SECONDS_FOR_EACH_WORKER = 0.01
_CONTESTS_FOR_EACH_REVIEW = 5
_FIRST_LOOK = 64  # a new claim looks at this many workers, and only one that lasts until its review at all


class Slot(msgspec.Struct, gc=False):
    lane: Lane
    key: Key
    end: float
    basis: Literal["limit", "estimate", "guess"]
    passer: bool  # it was let in under the reservation
    is_doubtful: bool = False  # a passer that has only just begun would be guessed to end at once


@dataclass(slots=True)
class Reservation:
    claim: Claim
    shape: Shape
    start: float  # when the room is expected to be free
    last: Slot | None  # the slot whose end frees it
    deadline: float  # what ends by then cannot delay it
    then: Sketch  # the firm use at `start`
    is_certain: bool  # it rests on time limits alone and has nowhere to move to, so time by itself changes nothing
    is_open: bool  # an older task with no time limit is in its way, so others may pass


def review_seconds(yard: Yard) -> float:
    return max(_REVIEW_SECONDS, _REVIEW_SECONDS_FOR_EACH_WORKER * len(yard.ledger.workers))


def may_reserve(yard: Yard, lot: Lot) -> bool:
    if not lot.queued or lot.shape.preemptible:
        return False
    if lot.job.plan.never_evicts and nesting.spares_any(yard, lot.job):
        return False  # a forecast takes the room of every preemptible task to be free
    shape = demand.next_shape(yard, lot)
    return shape is not None and not queues.cap_in_the_way(yard, shape, lot.job.plan.user)


def standing(yard: Yard) -> Reservation | None:
    """The reservation of the yard's claim, if that still holds."""
    claim = yard.claim
    if claim is None or not may_reserve(yard, claim.lot) or yard.order.head_of(claim.lot) is not claim.lot:
        return None
    kept = forecast(yard, claim)
    if kept and len(claim.workers) == len(yard.candidates(kept.shape).suitable()):
        return kept
    # A move gives up the room that it has gathered, on the word of estimates. So each one makes the next wait longer.
    if kept and yard.now < claim.chosen_at + review_seconds(yard) * 4 ** min(claim.moves, 10):
        return kept
    best = make(yard, claim.lot, claim.passed_by, claim.outlook, thorough=kept is not None)
    if kept and (best is None or best.start - yard.now >= (kept.start - yard.now) / 2):
        best = forecast(yard, Claim(claim.lot, claim.workers, yard.now, claim.passed_by))
    if best:
        best.claim.moves, best.claim.outlook = claim.moves + (best.claim.workers != claim.workers), claim.outlook
    return best


def renew(yard: Yard) -> Reservation | None:
    """`standing`, for the pass. A lot whose claim no longer holds begins anew when it next reserves."""
    reserved = standing(yard)
    if reserved is None and yard.claim:
        yard.reservers.pop(yard.claim.lot, None)
    return reserved


def _age_limit(yard: Yard, lot: Lot) -> int | None:
    """The last assignment that is older than the lot's reservation. None if it has yet to make one."""
    return yard.reservers[lot].last_assignment if lot in yard.reservers else None


def displaces(yard: Yard, lot: Lot, reserved: Reservation) -> bool:
    """Whether a blocked lot is to be offered the reservation of another at once."""
    return (reserved.is_open or _age_limit(yard, lot) is None) and yard.order.outranks(lot, reserved.claim.lot)


def may_contest(yard: Yard, lot: Lot, reserved: Reservation) -> bool:
    """Whether a blocked lot would get the reservation of another, if its own turned out not to be open."""
    if lot is reserved.claim.lot or lot.shape.preemptible or yard.now < yard.next_contest_at:
        return False
    return reserved.is_open or (_age_limit(yard, lot) is not None and yard.order.outranks(lot, reserved.claim.lot))


def contest(yard: Yard, contenders: list[Lot], reserved: Reservation) -> Reservation | None:
    """Offer the reservation to the contender that has waited longest for a try. That is costly, and so is rare.

    An open reservation may last for ever, and must not keep every other blocked task from getting one.
    """
    yard.next_contest_at = yard.now + review_seconds(yard) / _CONTESTS_FOR_EACH_REVIEW
    lot = min(contenders, key=lambda each: yard.reservers[each].tried_at if each in yard.reservers else -inf)
    return reserved if lot is reserved.claim.lot else offer(yard, lot, reserved)


def offer(yard: Yard, lot: Lot, reserved: Reservation | None) -> Reservation | None:
    """The lot's own reservation if it can make one that is to replace the present one, or else the present one.

    One that keeps others out goes before an open one. Between two of a kind, the lot that outranks the other wins.
    """
    if not lot.queued:
        return reserved
    made, reserver = first_of(yard, [lot]), yard.reservers.setdefault(lot, Reserver(None, yard.now))
    reserver.tried_at = yard.now
    if made is None:
        reserver.last_assignment = None
        return reserved
    if reserver.last_assignment is None:
        reserver.last_assignment = yard.last_assignment
    if reserved is None:
        return made
    if made.is_open != reserved.is_open:
        return reserved if made.is_open else made
    if not yard.order.outranks(lot, reserved.claim.lot):
        return reserved
    if not reserved.is_open:
        yard.reservers.pop(reserved.claim.lot, None)
    return made


def after_start(yard: Yard, reserved: Reservation, lot: Lot) -> Reservation | None:
    """Update the reservation after a task has started in its room.

    If the task's time limit ends before the reserved start, nothing changes. A task with no limit that outranks the
    reservation counts as older than it.
    """
    limit, claim = lot.terms.time_limit_seconds, reserved.claim
    if not (limit or yard.binds(claim, lot)):
        yard.reservers[claim.lot] = Reserver(yard.last_assignment, yard.now)
    if reserved.is_open and may_reserve(yard, claim.lot):
        return reserved
    is_gone_in_time = reserved.is_certain and limit and yard.now + limit <= reserved.deadline
    is_same = is_gone_in_time and yard.settings.sharing != "strict" and may_reserve(yard, reserved.claim.lot)
    return reserved if is_same and not yard.contexts else renew(yard)


def first_of(yard: Yard, blocked: Iterable[Lot]) -> Reservation | None:
    made = (make(yard, lot, set(), {}, thorough=False) for lot in blocked if may_reserve(yard, lot))
    return next(filter(None, made), None)


def make(yard: Yard, lot: Lot, passed_by: set[Key], outlook: Outlook, *, thorough: bool) -> Reservation | None:
    """None if waiting for slots to end would not let the lot start."""
    shape = demand.next_shape(yard, lot) or lot.shape
    suitable, count = yard.candidates(shape).suitable(), shape.nodes or 1
    if len(suitable) == count == 1:
        return forecast(yard, Claim(lot, list(suitable.values()), yard.now, passed_by))
    workers: Iterable[Worker] = suitable.values()
    if not thorough and len(suitable) > _FIRST_LOOK + count:
        stirring = (suitable[name] for name in yard.ledger.room_changes.latest_first() if name in suitable)
        workers = islice(stirring, _FIRST_LOOK + count)
    workers = (each for each in workers if lifetime.lasts(yard, each, lot))
    choices = []
    mates: dict[object, list[Worker]] = {}  # the choices that draw on each room and device
    for worker in sorted((each for each in workers if _only_lacks_room(yard, each, shape)), key=lambda each: each.name):
        shared = (worker.room, *(gpu.uuid for gpu in worker.offer.gpus if shape.gpu_count)) if shape.nodes else ()
        together = [*dict.fromkeys(mate for key in shared for mate in mates.get(key, ())), worker]
        if (start := _soonest(yard, lot, together, shape, passed_by, outlook)) is not None:
            choices.append((start, worker.name, worker))
            mates |= dict.fromkeys(shared, together)
    if len(choices) < count:
        return None
    return forecast(yard, Claim(lot, [worker for *_, worker in sorted(choices)[:count]], yard.now, passed_by))


def _soonest(
    yard: Yard, lot: Lot, workers: list[Worker], shape: Shape, passed_by: set[Key], outlook: Outlook
) -> float | None:
    """Time limits do not age, so a review works out again only the workers that have changed."""
    worker, is_alone = workers[-1], len(workers) == 1
    free, known = worker.free or admission.free_of(worker, yard.settings), outlook.get(worker)
    if is_alone and known and known[0] is free and known[1] == shape:
        return max(known[2], yard.now)
    if (freed := _free(yard, lot, workers, shape, passed_by)) is None:
        return None
    if is_alone and all(slot.basis == "limit" and not slot.lane.backlog for slot in freed[2]):
        outlook[worker] = free, shape, freed[0]
    return freed[0]


def _only_lacks_room(yard: Yard, worker: Worker, shape: Shape) -> bool:
    """A worker that refuses even with room is not worth keeping idle."""
    settings = yard.settings
    if admission.split_in_use(worker, shape, settings) or admission.disk_pressure(worker, shape, settings):
        return False
    is_full = admission.busy(worker, shape, settings) or admission.task_limit(worker, shape, settings)
    return bool(is_full) or admission.passes(admission.ROOM, worker, shape, settings)


def forecast(yard: Yard, claim: Claim) -> Reservation | None:
    shape = demand.next_shape(yard, claim.lot) or claim.lot.shape
    suitable = yard.candidates(shape).suitable()
    for each in claim.workers:
        is_usable = suitable.get(each.name) is each and _only_lacks_room(yard, each, shape)
        if not (is_usable and lifetime.lasts(yard, each, claim.lot)):
            return None
    if (freed := _free(yard, claim.lot, claim.workers, shape, claim.passed_by)) is None:
        return None
    start, last, slots, then = freed
    # A passer that may overrun opens no window for others, or each overrun would open the next, for ever.
    window_end = max([slot.end for slot in slots if not slot.passer or slot.basis == "limit"], default=yard.now)
    is_certain = len(claim.workers) == len(suitable) and {slot.basis for slot in slots} <= {"limit"}
    is_open = last is not None and yard.settings.backfill and _is_open(yard, claim, shape, slots)
    return Reservation(claim, shape, start, last, min(start, window_end), then, is_certain, is_open)


def _is_open(yard: Yard, claim: Claim, shape: Shape, slots: list[Slot]) -> bool:
    """Whether the shape would still not fit if every task ended but the older ones that have no time limit.

    An idle replica is retired when its room is needed, so a replica stays only as long as the call that it runs.
    """
    age_limit = _age_limit(yard, claim.lot)
    if age_limit is None:
        age_limit = yard.last_assignment
    endless = [
        slot for slot in slots if slot.basis != "limit" and slot.key[0] <= age_limit and not slot.lane.lot.shape.replica
    ]
    if not endless:
        return False
    staying = {slot.key for slot in endless} | {slot.lane.replica for slot in endless}
    rest, _ = _firm_use(yard, claim.lot)
    for slot in slots:
        if slot.key not in staying:
            rest.charge(slot.lane.shape, slot.lane, -1)
    return not rest.all_fit(claim.workers, shape)


def _firm_use(yard: Yard, lot: Lot) -> tuple[Sketch, set[Key]]:
    """A sketch of what is not preemptible, and the attempts that the lot is not to wait for.

    A call that is larger than the task that submitted it reserves only the rest, and borrows its ancestors' CPUs.
    """
    sketch = Sketch(yard.ledger, yard.settings, firm=True)
    lenders = [each for each in nesting.ancestors(yard, lot.job) if not each.lane.lot.shape.preemptible]
    if not lenders or lot.shape.cpus <= lenders[0].lane.lot.shape.cpus:
        return sketch, set()
    for lane in (each.lane for each in lenders):
        sketch.charge(Shape(cpus=lane.shape.cpus), Place(lane.worker, lane.room, ()), -1)
    return sketch, {each.key for each in lenders}


def _free(
    yard: Yard, lot: Lot, workers: list[Worker], shape: Shape, passed_by: set[Key]
) -> tuple[float, Slot | None, list[Slot], Sketch] | None:
    """When all these workers have room, which slot ends last before that, all their slots, and their use by then."""
    if not admission.within_splits(workers, shape, yard.settings):
        return None
    then, lenders = _firm_use(yard, lot)
    lanes = {lane: None for worker in workers for lane in yard.ledger.lanes_in_the_way(worker)}
    slots = [slot for lane in lanes for slot in _slots(yard, lane, passed_by) if slot.key not in lenders]
    slots.sort(key=attrgetter("is_doubtful", "end"))
    lacking = [worker for worker in workers if not then.place(worker, shape)]
    fits, last = not lacking and then.all_fit(workers, shape), None
    for slot in slots:
        if fits and (last is None or slot.is_doubtful or slot.end > last.end):
            break
        then.charge(slot.lane.shape, slot.lane, -1)
        last = slot if last is None or slot.end > last.end else last
        while lacking and then.free_cpus(lacking[-1]) >= shape.cpus and then.place(lacking[-1], shape):
            lacking.pop()
        fits = fits or (not lacking and (len(workers) == 1 or then.all_fit(workers, shape)))
    return (last.end if last else yard.now, last, slots, then) if fits else None


def _slots(yard: Yard, lane: Lane, passed_by: set[Key]) -> Iterator[Slot]:
    """Without a limit or an estimate, or past the estimate, a task is expected to take as long again."""
    lot, running, replicas = lane.lot, lane.running, lane.lot.job.plan.replicas
    if lane.written_off or lot.shape.preemptible or (replicas and replicas.pinned):
        return
    estimate, now = lot.job.estimate_seconds, yard.now
    for key in running if len(running) == lane.attempts == lane.slots else islice(lane.attempt_keys(), lane.slots):
        began, passer = running.get(key, lane.active_at), key in passed_by
        if limit := time_limits.of_attempt(lane, key):
            yield Slot(lane, key, began + limit if began + limit > now else now, "limit", passer)
        elif estimate is not None and began + estimate >= now:
            yield Slot(lane, key, began + estimate, "estimate", passer)
        else:
            yield Slot(lane, key, 2 * now - began, "guess", passer, is_doubtful=passer)


def ends_in_time(yard: Yard, reservation: Reservation, lot: Lot) -> bool:
    return (seconds := lot.expected_seconds) is not None and yard.now + seconds <= reservation.deadline


def spare_cpus(reservation: Reservation) -> int:
    """The most that it leaves on any of its workers."""
    return max(map(reservation.then.free_cpus, reservation.claim.workers)) - reservation.shape.cpus


def allows(yard: Yard, reservation: Reservation, lot: Lot, shape: Shape, places: list[Place]) -> bool:
    """Whether these tasks of a lot that it binds may start without delaying it."""
    if reservation.is_open:
        return True
    touched = {worker: None for place in places for worker in reservation.claim.touches(place)}
    if not touched:
        return True
    if not yard.settings.backfill:
        return False
    if ends_in_time(yard, reservation, lot):
        return True
    for place in places:
        reservation.then.charge(shape, place, +1)
    still_fits = reservation.then.all_fit(touched, reservation.shape)
    for place in places:
        reservation.then.charge(shape, place, -1)
    return still_fits
