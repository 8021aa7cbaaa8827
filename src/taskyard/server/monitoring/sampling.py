"""Sample how busy the cluster is, for the charts."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import astuple

from taskyard.core.scheduler import JobCounts, Scheduler
from taskyard.model.reporting.reports import Level, Levels
from taskyard.model.states import State
from taskyard.model.units import amount
from taskyard.server.commit.loop import CommitLoop
from taskyard.store.accounting import levels

SAMPLE_SECONDS = 10.0
_AFTER_CHANGE_SECONDS = 0.5
_MOST_STEPS = 120


def level(scheduler: Scheduler, job_counts: JobCounts) -> Level:
    """Return what tasks hold now, and how many run and wait."""
    cpus, mem, gpus = scheduler.usage.held()
    running, waiting = job_counts.tasks_in(State.RUNNING), job_counts.tasks_in(State.WAITING)
    return Level(amount(cpus), mem, amount(gpus), running, waiting)


def _higher(one: Level, other: Level) -> Level:
    """Return the larger of two levels in each of their figures."""
    return Level(*map(max, astuple(one), astuple(other)))


class Sampler:
    """Samples the cluster's level every few seconds and soon after it changes, and saves the peaks of each minute."""

    def __init__(self, loop: CommitLoop, job_counts: Callable[[], JobCounts]) -> None:
        self._loop, self._job_counts = loop, job_counts
        self._minute = 0  # since the epoch
        self._peaks: dict[int, Level] = {}  # of that minute, and of the one before it, which may not be saved yet
        self._is_due = False  # a sample is about to be taken

    async def tend(self) -> None:
        """Take a sample. This runs every few seconds."""
        self._sample()

    def note_change(self) -> None:
        """Take a sample shortly, so that a brief peak is seen without adding work to every commit."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_AFTER_CHANGE_SECONDS, self._sample)

    def _sample(self) -> Level:
        """Take a sample and return it, after saving the last minute's peaks if a new minute has begun."""
        self._is_due = False
        if (minute := int(time.time() // 60)) != self._minute:
            ended = self._peaks.get(self._minute, Level())
            if ended != Level():  # so that an idle server writes nothing
                self._loop.post_without_waking(partial(self._save, self._minute, ended))
            self._minute, self._peaks = minute, {self._minute: ended}
        now = level(self._loop.scheduler, self._job_counts())
        self._peaks[minute] = _higher(self._peaks.get(minute, now), now)
        return now

    def _save(self, minute: int, peaks: Level) -> None:
        """Add a minute's peaks to what this turn commits."""
        self._loop.batch.levels[minute] = peaks

    async def over_last(self, hours: int) -> Levels:
        """Return the cluster's level now, and its peaks in equal steps over the last hours, up to this moment."""
        now = self._sample()
        minutes_each = -(-hours * 60 // _MOST_STEPS)
        steps = hours * 60 // minutes_each
        first_minute = (self._minute // minutes_each + 1 - steps) * minutes_each
        unsaved = dict(self._peaks)
        peaks = await self._loop.query(lambda db: levels.peaks(db, first_minute, steps, minutes_each))
        for minute, each in unsaved.items():
            if 0 <= (step := (minute - first_minute) // minutes_each) < steps:
                peaks[step] = _higher(peaks[step], each)
        cpus, mem, gpus = self._loop.scheduler.usage.offered()
        return Levels(
            now=now,
            cpus=amount(cpus),
            mem=mem,
            gpus=amount(gpus),
            start=first_minute * 60,
            step_seconds=minutes_each * 60,
            levels=peaks,
        )
