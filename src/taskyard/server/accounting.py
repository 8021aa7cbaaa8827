"""Usage: the stored sums of attempts that have ended, and what running ones have held so far."""

import time

from taskyard.core.attempts import charge_of
from taskyard.core.yard import Yard
from taskyard.model.reports import Usage, UsageRow
from taskyard.model.units import WHOLE
from taskyard.server.loop import CommitLoop
from taskyard.store import usage
from taskyard.store.usage import HOUR, Sums


async def usage_in_last(loop: CommitLoop, seconds: float) -> Usage:
    first_hour = max(int((time.time() - seconds) // HOUR), 0)
    sums = await loop.query(lambda db: usage.since(db, first_hour))
    _add_running(loop.yard, sums, time.time() - first_hour * HOUR)
    rows = [
        UsageRow(
            user=user,
            queue=queue,
            attempts=each.attempts,
            cpu_hours=each.cpu_held / HOUR,
            gpu_hours=each.gpu_held / HOUR,
            cpu_used=each.cpu_used / each.cpu_asked if each.cpu_asked else None,
            mem_used=each.mem_used / each.mem_asked if each.mem_asked else None,
            time_used=each.time_used / each.time_asked if each.time_asked else None,
        )
        for (user, queue), each in sorted(sums.items())
    ]
    return Usage(first_hour * HOUR, rows)


def _add_running(yard: Yard, sums: dict[tuple[str, str], Sums], period_seconds: float) -> None:
    for lane in (lane for worker in yard.ledger.workers.values() for lane in worker.lanes.values()):
        if lane.running and not lane.written_off:
            charge = charge_of(lane)
            seconds = sum(min(yard.now - since, period_seconds) for since in lane.running.values())
            each = sums.setdefault((charge.user, charge.queue), Sums())
            each.attempts += len(lane.running)
            each.cpu_held += seconds * charge.cpus / WHOLE
            each.gpu_held += seconds * charge.gpus / WHOLE
