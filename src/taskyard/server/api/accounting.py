"""Report usage: the stored sums of attempts that have ended, and what running ones have held and used so far."""

import time
from collections import defaultdict

from taskyard.model.reporting.reports import Usage, UsageRow
from taskyard.model.units import WHOLE
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.streams.live_use import LiveTask, LiveUse, count_idle_gpus, total_use
from taskyard.store.accounting import usage
from taskyard.store.accounting.usage import HOUR, Sums


async def usage_in_last(loop: CommitLoop, live: LiveUse, seconds: float) -> Usage:
    """Return each user's usage of each queue in the last so many seconds, from the start of that hour."""
    first_hour = max(int((time.time() - seconds) // HOUR), 0)
    sums = await loop.query(lambda db: usage.since(db, first_hour))
    for charge, attempts, run_seconds in loop.scheduler.usage.running(time.time() - first_hour * HOUR, time.time()):
        total = sums.setdefault((charge.user, charge.queue), Sums())
        total.attempts += attempts
        total.cpu_held += run_seconds * charge.cpus / WHOLE
        total.gpu_held += run_seconds * charge.gpus / WHOLE
    running: defaultdict[tuple[str, str], list[LiveTask]] = defaultdict(list)
    for task in live.measured():
        if task.sample:
            owner = task.holding.user, task.holding.queue
            running[owner].append(task)
            _add_so_far(sums.setdefault(owner, Sums()), task, min(task.seconds, time.time() - first_hour * HOUR))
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
            gpu_used=each.gpu_used / each.gpu_asked if each.gpu_asked else None,
            usage=total_use(running[user, queue]),
            idle_gpus=count_idle_gpus(running[user, queue]),
        )
        for (user, queue), each in sorted(sums.items())
    ]
    return Usage(first_hour * HOUR, rows)


def _add_so_far(sums: Sums, task: LiveTask, seconds: float) -> None:
    """Add what a running task has used, for the seconds that it has run in the period."""
    assert task.sample is not None
    asked, used = task.holding.asked, task.sample.so_far
    if used.cpus is not None and asked.cpus:
        sums.cpu_asked += seconds * asked.cpus
        sums.cpu_used += seconds * used.cpus
    if used.mem_bytes and asked.mem_bytes:
        sums.mem_asked += seconds * asked.mem_bytes
        sums.mem_used += seconds * used.mem_bytes
    if used.gpu_percent is not None:
        sums.gpu_asked += seconds * asked.gpus
        sums.gpu_used += seconds * asked.gpus * used.gpu_percent / 100
