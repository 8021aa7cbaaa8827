"""Sample how busy the cluster is, for the charts."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from msgspec.structs import astuple

from taskyard.core.scheduler import JobCounts, Scheduler
from taskyard.model.reporting.reports import Level, Levels
from taskyard.model.states import State
from taskyard.model.units import amount
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import levels

SAMPLE_SECONDS = 10.0
_MOST_STEPS = 120


def level(scheduler: Scheduler, job_counts: JobCounts) -> Level:
    """Return what tasks hold now, and how many run and wait."""
    cpus, mem, gpus = scheduler.usage.held()
    running, waiting = job_counts.tasks_in(State.RUNNING), job_counts.tasks_in(State.WAITING)
    return Level(amount(cpus), mem, amount(gpus), running, waiting)


class Sampler:
    """Samples the cluster's level every few seconds, and saves the mean of each minute."""

    def __init__(self, loop: CommitLoop, job_counts: Callable[[], JobCounts]) -> None:
        self._loop, self._job_counts = loop, job_counts
        self._minute = 0  # since the epoch
        self._samples: list[Level] = []  # of that minute

    async def tend(self) -> None:
        """Take a sample, after saving the last minute's mean if a new minute has begun."""
        minute = int(time.time() // 60)
        if minute != self._minute:
            if any(sample != Level() for sample in self._samples):  # so that an idle server writes nothing
                mean = Level(*map(fmean, zip(*map(astuple, self._samples), strict=True)))
                self._loop.post_without_waking(partial(self._save, self._minute, mean))
            self._minute, self._samples = minute, []
        self._samples.append(level(self._loop.scheduler, self._job_counts()))

    def _save(self, minute: int, mean: Level) -> None:
        """Add a minute's mean to what this turn commits."""
        self._loop.batch.levels[minute] = mean


async def over_last(loop: CommitLoop, job_counts: JobCounts, hours: int) -> Levels:
    """Return the cluster's level now, and its means in equal steps over the last hours."""
    minutes_each = -(-hours * 60 // _MOST_STEPS)
    steps = hours * 60 // minutes_each
    whole_minutes = int((time.time() - 2 * SAMPLE_SECONDS) // 60)  # the one that has just ended may not be saved yet
    first_minute = (whole_minutes // minutes_each - steps) * minutes_each
    means = await loop.query(lambda db: levels.means(db, first_minute, steps, minutes_each))
    cpus, mem, gpus = loop.scheduler.usage.offered()
    return Levels(
        now=level(loop.scheduler, job_counts),
        cpus=amount(cpus),
        mem=mem,
        gpus=amount(gpus),
        start=first_minute * 60,
        step_seconds=minutes_each * 60,
        levels=means,
    )
