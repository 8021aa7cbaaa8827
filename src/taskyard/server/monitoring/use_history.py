"""Record each running job's use over time, and save it now and then as part of a commit that is made anyway."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from taskyard.model.errors import TaskyardError
from taskyard.model.reporting.use import UseHistory, UseSum
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring.use_series import FIRST_STEP_SECONDS, Series
from taskyard.server.streams.live_use import LiveUse
from taskyard.store.accounting import use_histories

RECORD_SECONDS = 2.0
_SAVE_EVERY_STEPS = 15  # a crash loses at most this much of a history
_TASKS_A_SECOND = 2000  # the most that are added up, so a large cluster is measured more rarely
_HOLDING_AS_TASKS = 4  # finding a job's tasks on one worker counts as adding up this many more
_TASKS_AT_ONCE = 2000  # that are gathered before the event loop goes on
_KEEP_SECONDS = 30.0  # after its last measurement, in case another task of the job starts


@dataclass(slots=True)
class _Recording:
    """The history of a job that runs, or has just run."""

    series: Series
    saved_at: float  # when it was last saved or loaded, in Unix seconds
    measured_at: float = 0.0  # when it last grew


class UseRecorder:
    """Adds up the samples of each job's tasks, and keeps the sums in a `Series` for each job."""

    def __init__(self, loop: CommitLoop, live: LiveUse) -> None:
        self._loop, self._live = loop, live
        self._recordings: dict[int, _Recording] = {}  # by job
        self._next_at = 0.0  # when it may next add up, by the monotonic clock

    async def tend(self) -> None:
        """Add the present use to the histories, and save those that are due."""
        if time.monotonic() < self._next_at:
            return
        now, used = time.time(), await self._measure()
        if new := used.keys() - self._recordings.keys():
            stored = await self._loop.query(partial(use_histories.load, jobs=new))
            for job in new:
                self._recordings[job] = _Recording(Series.decode(stored[job]) if job in stored else Series(now), now)
        for job, recording in list(self._recordings.items()):
            if total := used.get(job):
                recording.series.add(now, total.use(), total.asked())
                recording.measured_at = now
            if not total or now - recording.saved_at >= _SAVE_EVERY_STEPS * recording.series.step_seconds:
                self._save(job, recording)
            if now - recording.measured_at > _KEEP_SECONDS:
                del self._recordings[job]

    async def _measure(self) -> dict[int, UseSum]:
        """Add up what each job's measured tasks use now, without holding up the event loop."""
        used: defaultdict[int, UseSum] = defaultdict(UseSum)
        began, tasks, paused_at = time.monotonic(), 0, 0
        for worker in self._live.measured_workers():
            for holding, samples in self._live.samples_on(worker):
                used[holding.job].add((sample.now for sample in samples), holding.asked)
                tasks += len(samples) + _HOLDING_AS_TASKS
            if tasks > paused_at + _TASKS_AT_ONCE:
                paused_at = tasks
                await asyncio.sleep(0)
        self._next_at = began + tasks / _TASKS_A_SECOND
        return used

    async def save_all(self) -> None:
        """Save every history now, because the server is about to stop. It does not wait long for a failing store."""
        if self._recordings:
            for job, recording in self._recordings.items():
                self._save(job, recording)
            with suppress(TaskyardError, TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._loop.apply(lambda: None)), RECORD_SECONDS)

    def _save(self, job: int, recording: _Recording) -> None:
        """Have a history saved in the next turn, if it has grown and is long enough to plot."""
        if recording.measured_at > recording.saved_at and len(recording.series) > 1:
            recording.saved_at, data = recording.measured_at, recording.series.encode()
            self._loop.post_without_waking(lambda: self._loop.batch.use_histories.update({job: data}))

    async def history(self, job: int) -> UseHistory:
        """Return a job's use over time, whether it runs or has ended."""
        if recording := self._recordings.get(job):
            return recording.series.history()
        stored = await self._loop.query(partial(use_histories.load, jobs=[job]))
        return Series.decode(stored[job]).history() if stored else UseHistory(FIRST_STEP_SECONDS, [])
