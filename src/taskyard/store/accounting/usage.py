"""Usage accounting: what attempts were allocated and what they used, summed by hour, user and queue.

The sums are kept when jobs are pruned.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import astuple

from taskyard.model.records import Attempt, Charge
from taskyard.model.units import WHOLE
from taskyard.store.database import Connection

HOUR = 3600
_MOST_HOURS = 24 * 366  # that one attempt is spread over, whatever its worker says


class Sums(msgspec.Struct):
    """The usage totals of one user in one queue.

    Each `asked` field counts only the attempts for which the matching `used` field is known.
    """

    attempts: int = 0
    cpu_held: float = 0  # CPU-seconds allocated
    gpu_held: float = 0  # GPU-seconds allocated
    cpu_asked: float = 0  # CPU-seconds allocated
    cpu_used: float = 0  # CPU-seconds measured
    mem_asked: float = 0  # bytes requested, times seconds run
    mem_used: float = 0  # peak bytes, times seconds run
    time_asked: float = 0  # seconds of time limit
    time_used: float = 0  # seconds run
    gpu_asked: float = 0  # GPU-seconds allocated
    gpu_used: float = 0  # those, times the load that was measured


_COLUMNS = Sums.__struct_fields__
_ADD = (
    f"INSERT INTO usage (hour, user, queue, {', '.join(_COLUMNS)}) VALUES (?, ?, ?{', ?' * len(_COLUMNS)})"
    " ON CONFLICT (hour, user, queue) DO UPDATE SET "
    + ", ".join(f"{column} = usage.{column} + excluded.{column}" for column in _COLUMNS)
)


def add(db: Connection, attempts: Iterable[Attempt], wall_time: float) -> None:
    """Add the attempts that have ended to the sums.

    Call it in the commit that records their ends, so each counts once.
    """
    rows: dict[tuple[int, str, str], Sums] = {}
    for attempt in attempts:
        if not ((end := attempt.end) and (charge := attempt.charge) and end.seconds > 0):
            continue
        ended_at = min(end.ended_at or wall_time, wall_time)
        for hour, queue, part in _split(charge, ended_at - end.seconds, ended_at):
            key, seconds = (hour, charge.user, queue), end.seconds * part
            sums = rows.get(key) or rows.setdefault(key, Sums())
            sums.cpu_held += seconds * charge.cpus / WHOLE
            sums.gpu_held += seconds * charge.gpus / WHOLE
            if end.cpu_seconds is not None and charge.cpus:
                sums.cpu_asked += seconds * charge.cpus / WHOLE
                sums.cpu_used += part * end.cpu_seconds
            if end.peak_mem_bytes and charge.mem_bytes:
                sums.mem_asked += seconds * charge.mem_bytes
                sums.mem_used += seconds * end.peak_mem_bytes
            if end.gpu_percent is not None:
                sums.gpu_asked += seconds * charge.gpus / WHOLE
                sums.gpu_used += seconds * charge.gpus / WHOLE * end.gpu_percent / 100
            if charge.time_limit_seconds:
                sums.time_asked += part * charge.time_limit_seconds * end.count
                sums.time_used += seconds
        sums.attempts += end.count
    if rows:
        db.executemany(_ADD, [(*key, *astuple(sums)) for key, sums in rows.items()])


def _split(charge: Charge, start: float, stop: float) -> list[tuple[int, str, float]]:
    """Return the hours and queues in which an attempt ran, each with its fraction of the attempt's time."""
    if not charge.earlier_queues or stop <= start:
        return [(hour, charge.queue, part) for hour, part in _split_by_hour(start, stop)]
    return [
        (hour, queue, part * (until - since) / (stop - start))
        for queue, since, until in charge.by_queue(start, stop)
        for hour, part in _split_by_hour(since, until)
    ]


def _split_by_hour(start: float, stop: float) -> list[tuple[int, float]]:
    """Return the hours that a period touches, each with its fraction of the period."""
    first, last = int(start // HOUR), int(stop // HOUR)
    if not 0 < last - first <= _MOST_HOURS:
        return [(last, 1.0)]
    return [
        (hour, (min(stop, (hour + 1) * HOUR) - max(start, hour * HOUR)) / (stop - start))
        for hour in range(first, last + 1)
    ]


def since(db: Connection, hour: int) -> dict[tuple[str, str], Sums]:
    """Return the totals from this hour on, by user and queue. Hours are counted from the Unix epoch."""
    totals = ", ".join(f"sum({column})" for column in _COLUMNS)
    rows = db.execute(f"SELECT user, queue, {totals} FROM usage WHERE hour >= ? GROUP BY user, queue", (hour,))
    return {(user, queue): Sums(*sums) for user, queue, *sums in rows}
