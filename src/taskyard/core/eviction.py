"""Preemptible tasks make way for others. The room is held for the task that evicted until they have gone."""

from dataclasses import dataclass

from taskyard.core import admission, assigning
from taskyard.core.job import Lot
from taskyard.core.ledger import Hold, Lane, Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape
from taskyard.model.states import Cause
from taskyard.model.wire import Key, Recall

Victim = tuple[Lane, Key]


@dataclass(slots=True)
class Clearing:
    place: Place
    victims: list[Victim]


class Planner:
    """Plans for one lot, on a sketch from which the tasks that are already leaving have been taken."""

    def __init__(self, yard: Yard, shape: Shape) -> None:
        self._yard, self._shape = yard, shape
        self._sketch = Sketch(yard.ledger, yard.settings)
        self._gone: set[Key] = set()

    def clear(self, worker: Worker) -> Clearing | None:
        """Take the most recently started until the shape fits, then spare any that is not needed."""
        sketch, staying = self._sketch, []
        for lane in self._yard.ledger.lanes_in_the_way(worker):
            for key in (
                lane.attempt_keys()
                if lane.lot.shape.preemptible and lane.worker.connected and not lane.borrowed
                else ()
            ):
                if key in lane.stopping and key not in self._gone:
                    self._gone.add(key)
                    sketch.charge(lane.lot.shape, lane, -1)
                elif key not in self._gone:
                    staying.append((lane.running.get(key, self._yard.now), key, lane))
        taken: list[Victim] = []
        for _, key, lane in sorted(staying, key=lambda each: each[:2], reverse=True):
            if sketch.place(worker, self._shape):
                break
            sketch.charge(lane.lot.shape, lane, -1)
            taken.append((lane, key))
        victims = []
        for lane, key in reversed(taken):
            fitted = sketch.place(worker, self._shape)
            sketch.charge(lane.lot.shape, lane, +1)
            if fitted and not sketch.place(worker, self._shape):
                sketch.charge(lane.lot.shape, lane, -1)
                victims.append((lane, key))
        place = sketch.place(worker, self._shape)
        for lane, _ in victims:
            sketch.charge(lane.lot.shape, lane, +1)
        return Clearing(place, victims) if place else None

    def adopt(self, clearing: Clearing) -> None:
        for lane, key in clearing.victims:
            self._gone.add(key)
            self._sketch.charge(lane.lot.shape, lane, -1)
        self._sketch.charge(self._shape, clearing.place, +1)


def evict(yard: Yard, lot: Lot, clearings: list[Clearing]) -> None:
    hold = Hold(lot, [clearing.place for clearing in clearings])
    yard.ledger.holds[hold] = None
    yard.ledger.charge_hold(hold, +1)
    yard.requeue(lot.job)
    ask_to_leave(yard, lot, clearings)


def ask_to_leave(yard: Yard, lot: Lot, clearings: list[Clearing]) -> None:
    for lane, key in (victim for clearing in clearings for victim in clearing.victims):
        lane.stopping.add(key)
        detail = f"it was evicted for job {lot.job.id}"
        yard.send(lane.worker, Recall(key[0], [(key[1], key[1] + 1)], True, Cause.EVICTED, detail))


def settle_holds(yard: Yard) -> None:
    """Start the tasks whose room has come free, and let go of room that is no longer wanted or to be had."""
    ledger = yard.ledger
    for hold in [hold for hold in ledger.holds if not _is_wanted(yard, hold)]:
        yard.drop_hold(hold)
    if not ledger.holds:
        return
    real = Sketch(ledger, yard.settings)
    for hold in ledger.holds:
        for place in hold.places:
            real.charge(hold.lot.shape, place, -1)
    for hold in list(ledger.holds):
        if real.take_all(hold.places, hold.lot.shape):
            yard.drop_hold(hold)
            assigning.start(yard, hold.lot, hold.places)
        elif not any(_is_clearing(yard, place) for place in hold.places):
            yard.drop_hold(hold)


def _is_wanted(yard: Yard, hold: Hold) -> bool:
    lot, job = hold.lot, hold.lot.job
    if lot.holds > lot.ready.count or job.awaits_others or job.over_max_running:
        return False
    return all(
        yard.ledger.workers.get(place.worker.name) is place.worker
        and place.worker.room is place.room
        and admission.passes(admission.SUITABILITY, place.worker, lot.shape, yard.settings)
        for place in hold.places
    )


def _is_clearing(yard: Yard, place: Place) -> bool:
    return any(lane.stopping and lane.worker.connected for lane in yard.ledger.lanes_in_the_way(place.worker))
