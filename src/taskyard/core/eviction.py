"""Preemptible tasks make way for others. The room is held for the task that evicted until they have gone."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from taskyard.core import admission, assigning, nesting
from taskyard.core.job import Job, Lot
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

    def __init__(self, yard: Yard, shape: Shape, job: Job | None = None, *, borrows: bool = False) -> None:
        """With a `job`, the tasks that submitted it are spared. `borrows` is for a call that gets a loan."""
        self._yard, self._shape, self._job = yard, shape, job
        self._sketch = Sketch(yard.ledger, yard.settings, borrows=borrows)
        self._gone: set[Key] = set()

    def clear(self, worker: Worker) -> Clearing | None:
        """Take the most recently started until the shape fits, then spare any that is not needed."""
        sketch, staying = self._sketch, []
        for lane in self._yard.ledger.lanes_in_the_way(worker):
            if not (lane.lot.shape.preemptible and lane.worker.connected):
                continue
            for key in lane.attempt_keys():
                if key in lane.stopping and key not in self._gone:
                    self._gone.add(key)
                    sketch.charge(lane.shape, lane, -1)
                elif key not in self._gone and self._may_evict(lane, key):
                    staying.append((lane.running.get(key, self._yard.now), key, lane))
        taken: list[Victim] = []
        for _, key, lane in sorted(staying, key=lambda each: each[:2], reverse=True):
            if sketch.place(worker, self._shape):
                break
            sketch.charge(lane.shape, lane, -1)
            taken.append((lane, key))
        victims = []
        for lane, key in reversed(taken):
            fitted = sketch.place(worker, self._shape)
            sketch.charge(lane.shape, lane, +1)
            if fitted and not sketch.place(worker, self._shape):
                sketch.charge(lane.shape, lane, -1)
                victims.append((lane, key))
        place = sketch.place(worker, self._shape)
        for lane, _ in victims:
            sketch.charge(lane.shape, lane, +1)
        return Clearing(place, victims) if place else None

    def _may_evict(self, lane: Lane, key: Key) -> bool:
        """Evicting a lender frees its CPUs only if the calls that run on them can be evicted too."""
        job = self._job
        if job and not nesting.may_evict(job, lane, key):
            return False
        return lane not in self._yard.lending or all(
            other.lot.shape.preemptible and (job is None or nesting.may_evict(job, other, call))
            for other, call in _borrowers_of(lane, key)
        )

    def adopt(self, clearing: Clearing) -> None:
        for lane, key in clearing.victims:
            self._gone.add(key)
            self._sketch.charge(lane.shape, lane, -1)
        self._sketch.charge(self._shape, clearing.place, +1)


def evict(yard: Yard, lot: Lot, clearings: list[Clearing]) -> None:
    hold = Hold(lot, [clearing.place for clearing in clearings])
    yard.ledger.holds[hold] = None
    yard.ledger.charge_hold(hold, +1)
    yard.requeue(lot.job)
    _ask_to_leave(yard, lot, clearings)


def make_way(yard: Yard, lot: Lot, clearings: list[Clearing]) -> None:
    """Evict for a call whose room cannot be held, because it needs a replica or a loan.

    No preemptible task starts there until all the victims have gone, or the first would return before the last left.
    """
    _ask_to_leave(yard, lot, clearings)
    for clearing in clearings:
        if _is_clearing(yard, clearing.place.worker):
            yard.making_way[clearing.place.worker] = None


def is_making_way(yard: Yard, worker: Worker) -> bool:
    """Whether preemptible tasks are being evicted from anything that this worker offers."""
    cleared = [*yard.making_way, *(place.worker for hold in yard.ledger.holds for place in hold.places)]
    return shares_with_any(yard, worker, cleared)


def shares_with_any(yard: Yard, worker: Worker, others: Collection[Worker]) -> bool:
    """Whether the worker offers the same CPUs or GPUs as any of the others."""
    return any(each in others for each in yard.ledger.sharers(worker.room, (gpu.uuid for gpu in worker.offer.gpus)))


def end_making_way(yard: Yard) -> None:
    """Let preemptible tasks start again where the victims have gone, now that the calls have had their turn."""
    for worker in [each for each in yard.making_way if not _is_clearing(yard, each)]:
        del yard.making_way[worker]
        yard.timers.set("pass", yard.now, yard.ask_for_pass)


def _ask_to_leave(yard: Yard, lot: Lot, clearings: list[Clearing]) -> None:
    victims = [victim for clearing in clearings for victim in clearing.victims]
    borrowers = [each for victim in victims for each in _borrowers_of(*victim) if each[0].lot.shape.preemptible]
    for lane, key in dict.fromkeys([*victims, *borrowers]):
        lane.stopping.add(key)
        detail = f"it was evicted for job {lot.job.id}"
        yard.send(lane.worker, Recall(key[0], [(key[1], key[1] + 1)], True, Cause.EVICTED, detail))


def _borrowers_of(lender: Lane, key: Key) -> Iterator[Victim]:
    """The calls that may be running on the CPUs of this attempt, and are not stopping yet."""
    for lane in lender.worker.lanes.values():
        if lane.borrowed and (lender.lot.job.id, key[1]) in nesting.lineage(lane.lot.job):
            yield from ((lane, call) for call in lane.attempt_keys() if call not in lane.stopping)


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
        elif not any(_is_clearing(yard, place.worker) for place in hold.places):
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


def _is_clearing(yard: Yard, worker: Worker) -> bool:
    return any(lane.stopping and lane.worker.connected for lane in yard.ledger.lanes_in_the_way(worker))
