"""Watch the wall clock: release the jobs whose `--begin` has come, and submit the runs of schedules.

A run is an ordinary job. It is submitted in the same commit that moves its schedule on, so a crash can neither repeat
nor lose it.
"""

import asyncio
import logging
import time
from functools import partial
from math import inf

from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model.errors import InternalError, TaskyardError
from taskyard.model.timing.schedules import Schedule
from taskyard.server.api import submitting
from taskyard.server.api.submitting import Prepared
from taskyard.server.auth.access import Access
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import schedules
from taskyard.store.database import Connection

log = logging.getLogger("taskyard")
_LOOK_SECONDS = 0.5  # the wall clock may jump, so it is read again at least this often
_REREAD_SECONDS = 60.0  # a commit that was reported as failed may have saved a schedule all the same
_RUNS_AT_ONCE = 16  # their specs are in memory together
_REVOKED = "the token that made it was revoked; resuming it takes the caller's token"


class Timekeeper:
    """Does what is due by the wall clock. It keeps nothing that a restart would need."""

    def __init__(self, loop: CommitLoop, access: Access) -> None:
        self._loop, self._access = loop, access
        self._read_at = -inf  # when the schedules were last read, by the wall clock
        self._next_at = inf  # when the first of those that were not due then will be
        self._held_back: list[int] = []  # the unfinished runs that kept due schedules waiting then

    async def tend(self) -> None:
        """Do what is due, and then sleep until something else may be."""
        loop, now = self._loop, time.time()
        if loop.scheduler.jobs.next_begin_at() <= now:
            await loop.handle(events.WallClock(now))
        is_stale = loop.schedules_changed.is_set() or abs(now - self._read_at) > _REREAD_SECONDS
        if is_stale or self._next_at <= now or not all(map(self._is_active, self._held_back)):
            await self._run_due_schedules(now)
        wake_at = min(self._next_at, loop.scheduler.jobs.next_begin_at())
        await asyncio.sleep(min(max(wake_at - time.time(), 0), _LOOK_SECONDS))

    async def _run_due_schedules(self, now: float) -> None:
        """Read the schedules that are due, and submit a run of each that is not held back by its last one."""
        self._loop.schedules_changed.clear()
        self._read_at = -inf  # if this fails, the next look tries again
        due, next_at = await self._loop.query(partial(schedules.due, now=now))
        ready, self._held_back = [], []
        for schedule in due:
            if schedule.overlap or schedule.is_ahead or not self._is_active(schedule.last_job):
                ready.append(schedule)
            else:
                self._held_back.append(schedule.last_job)
        for first in range(0, len(ready), _RUNS_AT_ONCE):
            await asyncio.gather(*map(self._run, ready[first : first + _RUNS_AT_ONCE]))
        self._read_at, self._next_at = now, inf if next_at is None else next_at

    def _is_active(self, job_id: int) -> bool:
        """Whether a run is unfinished, or may still have processes on a worker that has fallen silent."""
        jobs = self._loop.scheduler.jobs
        return job_id in jobs and (not jobs[job_id].is_finished or bool(jobs.workers(job_id)))

    async def _run(self, schedule: Schedule) -> None:
        """Submit a due schedule's run. If that is refused, note why, and move on to its next time."""
        loop, now = self._loop, time.time()
        run = None if schedule.is_ahead else await loop.query(partial(_prepare, schedule, now))
        try:
            await loop.apply(partial(self._move_on, schedule, now, run))
        except InternalError as error:
            await loop.apply(partial(self._move_on, schedule, now, error))

    def _move_on(self, schedule: Schedule, now: float, run: Prepared | TaskyardError | None) -> None:
        """Submit the run and set the schedule's next time, in the loop's turn."""
        loop = self._loop
        with loop.store.reading() as db:
            if schedules.current(db, loop.batch.schedules, schedule.id) != schedule:  # it was paused or removed
                return
        moved = schedule.caught_up(now)
        if self._access.is_revoked(schedule.token):
            moved = replace(moved, paused=True, problem=_REVOKED)
        elif run:
            try:
                moved = replace(moved, last_job=self._submit(schedule, run), runs=schedule.runs + 1, problem="")
            except TaskyardError as refusal:
                log.warning("schedule %d could not submit its run: %s", schedule.id, refusal)
                moved = replace(moved, problem=str(refusal))
        loop.batch.schedules.records[schedule.id] = moved

    def _submit(self, schedule: Schedule, run: Prepared | TaskyardError) -> int:
        """Submit a run with the rights of whoever made the schedule, and return the job's id."""
        if isinstance(run, TaskyardError):
            raise run
        run.config.by_admin, run.config.token = schedule.by_admin, schedule.token
        return submitting.submit(self._loop, run).id


def _prepare(schedule: Schedule, now: float, db: Connection) -> Prepared | TaskyardError | None:
    """Check and encode a schedule's next run, or return why that is refused. None means that the schedule is gone."""
    try:
        spec = schedules.spec_of(db, schedule.id)
        return submitting.prepare(schedule.next_run(spec, now), schedule.user, None) if spec else None
    except TaskyardError as refusal:
        return refusal
