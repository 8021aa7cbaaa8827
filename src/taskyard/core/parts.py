"""--total-cpus: whole CPUs dealt over a job's parts, in rounds, as room appears."""

from collections.abc import Callable

from msgspec.structs import replace

from taskyard.core import admission, assigning, queues
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape
from taskyard.model.units import WHOLE

Allowed = Callable[[Lot, Shape, list[Place]], bool]


def left(job: Job) -> tuple[int, int]:
    """The CPUs that are yet to be dealt, and the parts that are yet to get theirs."""
    cpus, parts = job.plan.total_cpus or 0, 0
    for start, stop, standing in job.tasks.runs(0, job.tasks.size):
        shape = job.plan.terms[standing.terms].shape
        if shape.undealt:
            parts += stop - start
        else:
            cpus -= (stop - start) * shape.cpus // WHOLE
    return cpus, parts


def next_shape(lot: Lot) -> Shape:
    """The least with which the lot can go on: for undealt parts, a round of one."""
    if not lot.shape.undealt:
        return lot.shape
    cpus, parts = left(lot.job)
    return _sized(lot.shape, cpus // max(parts, 1))


def _sized(shape: Shape, cpus: int) -> Shape:
    return replace(shape, cpus=cpus * WHOLE, undealt=False)


def deal(cpus: int, free: list[int]) -> list[int] | None:
    """One CPU to each in turn, passing those that are full. None if they cannot take them all."""
    if sum(free) < cpus:
        return None
    level, full = 0, 0  # each gets `level`, or all that it has free
    for at, least in enumerate(sorted(free)):
        level = min(least, (cpus - full) // (len(free) - at))
        if level < least:
            break
        full += least
    shares = [min(level, most) for most in free]
    for at in [at for at, most in enumerate(free) if most > level][: cpus - sum(shares)]:
        shares[at] += 1
    return shares


def plan_round(yard: Yard, lot: Lot, allowed: Allowed) -> list[tuple[Shape, Place]]:
    """Empty while the round cannot be covered."""
    cpus, parts = left(lot.job)
    job, settings = lot.job, yard.settings
    most = min(lot.ready.count, (job.plan.max_running or parts + job.slots) - job.slots)
    refused: set[Worker] = set()
    while places := _freest(yard, lot, most, refused):
        round_cpus = cpus * len(places) // parts
        shares = deal(round_cpus, [admission.free_cpus(p.worker, lot.shape, settings) // WHOLE for p in places])
        gpus = sum(share for place in places for _, share in place.gpus)
        over_cap = queues.cap_passed(yard, lot.shape, job.plan.user, round_cpus * WHOLE, gpus)
        if over_cap or (shares is None and round_cpus > sum(_size(yard, lot, place.worker) for place in places)):
            most = len(places) - 1  # waiting would not help this round, and a smaller one may go
            continue
        if shares is None:
            break
        dealt = [(_sized(lot.shape, share), place) for share, place in zip(shares, places, strict=True)]
        if not (reserved := {place.worker for shape, place in dealt if not allowed(lot, shape, [place])}):
            return dealt
        refused |= reserved
    return []


def _size(yard: Yard, lot: Lot, worker: Worker) -> int:
    return (admission.split_cpus(worker, lot.shape, yard.settings) or worker.offer.cpus) // WHOLE


def _freest(yard: Yard, lot: Lot, most: int, refused: set[Worker]) -> list[Place]:
    sketch = Sketch(yard.ledger, yard.settings)
    places: dict[object, Place] = {}  # one for each room

    def accept(worker: Worker) -> bool:
        if worker in refused or worker.room in places or (place := sketch.place(worker, lot.shape)) is None:
            return False
        sketch.charge(lot.shape, place, +1)
        places[worker.room] = place
        return True

    yard.candidates(lot.shape).first(most, accept)
    return list(places.values())


def start_round(yard: Yard, lot: Lot, dealt: list[tuple[Shape, Place]]) -> None:
    for shape, place in dealt:
        assigning.start(yard, size_next(yard, lot, shape), [place])


def size_next(yard: Yard, lot: Lot, shape: Shape) -> Lot:
    """Give the next part its CPUs, which it keeps also when it runs again. Returns the lot that it is then in."""
    job, position = lot.job, lot.ready.first()[0]
    number = job.number_of(replace(lot.terms, shape=_sized(lot.terms.shape, shape.cpus // WHOLE)))
    old = job.tasks.at(position)
    yard.put(job, position, position + 1, old, replace(old, terms=number))
    return job.lot(number)
