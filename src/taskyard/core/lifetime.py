"""Workers with an end of life, and the tasks that it cuts short."""

from math import ceil, log2

from msgspec.structs import replace

from taskyard.core.job import Lot
from taskyard.core.ledger import Lane, Worker
from taskyard.core.yard import Yard
from taskyard.model.records import Life, Standing
from taskyard.model.wire import END_OF_LIFE, Ended, Hello

_LONGEST_YOUTH_SECONDS = 30.0


def life_of(yard: Yard, hello: Hello) -> Life | None:
    if hello.lifetime_seconds is None:
        return None
    known, member = yard.ledger.workers.get(hello.offer.name), yard.pools.members.get(hello.offer.name)
    if known and known.record.life and known.offer.pid == hello.offer.pid:
        return known.record.life
    return Life((member and member.settings.time) or hello.lifetime_seconds, hello.life_left_seconds)


def _youth(life: Life) -> float:
    return min(life.usable_seconds / 10, _LONGEST_YOUTH_SECONDS)


def needed_seconds(lot: Lot) -> float:
    """0 while nothing is known."""
    return lot.terms.time_limit_seconds or max(lot.job.estimate_seconds or 0, lot.terms.outlasts_seconds)


def lasts(yard: Yard, worker: Worker, lot: Lot) -> bool:
    """Whether the worker lives long enough for a task of the lot that starts now.

    Starting up takes part of every life, so a young worker counts as having all of it. Else a task that asks for a
    whole life would be neither too big nor ever placed.
    """
    if worker.ends_at is None or (life := worker.record.life) is None:
        return True
    left, needed = worker.ends_at - yard.now, needed_seconds(lot)
    return left > 0 and needed <= (life.whole_seconds if left >= life.usable_seconds - _youth(life) else left)


def cut_short_after(yard: Yard, lane: Lane, death: Ended) -> float | None:
    """For how long the attempt had run, if it died of its worker's end of life."""
    ends_at = lane.worker.ends_at
    if death.detail == END_OF_LIFE:
        return death.seconds
    if ends_at is not None and yard.now >= ends_at:
        return max(ends_at - lane.running.get(death.key, ends_at), 0)
    return None


def had_whole_life(worker: Worker, seconds: float) -> bool:
    life = worker.record.life
    return life is None or seconds >= life.usable_seconds - 2 * _youth(life)


def needing_longer(lane: Lane, old: Standing, seconds: float) -> Standing:
    """Its next try waits for a worker with more time left, or old workers could pass it between them for ever."""
    job, life = lane.lot.job, lane.worker.record.life
    terms = job.plan.terms[old.terms]
    if life is None or terms.time_limit_seconds or job.plan.replicas or seconds <= (job.estimate_seconds or 0):
        return old
    rounded = 2.0 ** ceil(log2(max(seconds, 1)))  # so that a job has few terms
    return replace(old, terms=job.number_of(replace(terms, outlasts_seconds=min(rounded, life.whole_seconds))))
