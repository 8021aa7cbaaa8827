"""Report usage: the stored sums of attempts that have ended, and what running ones have held so far."""

import time

from taskyard.model.reporting.reports import Usage, UsageRow
from taskyard.model.units import WHOLE
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import usage
from taskyard.store.usage import HOUR, Sums


async def usage_in_last(loop: CommitLoop, seconds: float) -> Usage:
    """Return each user's usage of each queue in the last so many seconds, from the start of that hour."""
    first_hour = max(int((time.time() - seconds) // HOUR), 0)
    sums = await loop.query(lambda db: usage.since(db, first_hour))
    for charge, attempts, run_seconds in loop.scheduler.usage.running(time.time() - first_hour * HOUR, time.time()):
        total = sums.setdefault((charge.user, charge.queue), Sums())
        total.attempts += attempts
        total.cpu_held += run_seconds * charge.cpus / WHOLE
        total.gpu_held += run_seconds * charge.gpus / WHOLE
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
