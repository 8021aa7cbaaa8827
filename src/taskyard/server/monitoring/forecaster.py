"""Make forecasts when they are asked for, in copies of the server's process, and within a share of one CPU.

A quick forecast answers within a second. If the queue is too long for it, a deep one follows at the lowest priority,
and answers for the jobs that the quick one does not reach.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from taskyard.core.scheduler import Scheduler, events
from taskyard.forecast import making, reading
from taskyard.forecast.copies import Copy, CopyFailed, cpu_seconds
from taskyard.forecast.making import Budget
from taskyard.model import api
from taskyard.model.addressing.spans import Span
from taskyard.model.errors import Unavailable
from taskyard.model.forecasts import Goal, Prediction
from taskyard.model.reporting import waiting_forecasts as words
from taskyard.model.states import State
from taskyard.model.units import WHOLE
from taskyard.server.commit.loop import CommitLoop

T = TypeVar("T")
log = logging.getLogger("taskyard")

GLANCE_SECONDS = 0.1  # how long a list waits for a forecast
PATIENCE_SECONDS = 5.0  # how long `why` and estimates wait for one, which matters only on an overloaded machine
_QUICK = Budget(work=400, seconds=0.1)  # for each of a forecast's three runs
_DEEP = Budget(work=0, seconds=15.0)
_ESTIMATE = Budget(work=150, seconds=0.2)
_WHAT_IF = Budget(work=50, seconds=0.03)
_WHAT_IFS_SECONDS = 0.25
_TOO_SLOW_FOR_WHAT_IFS_SECONDS = 0.7  # after a quick forecast with this much CPU time, one would use up all of theirs
_FRESH_SECONDS = 5.0  # a forecast is made again after this long, even if nothing has changed
_KEPT_SECONDS = 600.0  # an older one is not shown
_CPU_SHARE = 0.04  # of the time, in the long run, for the quick forecasts and again for the deep ones
_SAVED_SECONDS = 2.0  # the most time that can be saved up for a burst of quick forecasts
_LONGEST_SECONDS = 120.0  # a copy that takes longer is stuck
_PIECE_BYTES = 2**16


@dataclass(slots=True)
class _Made:
    """A forecast, with what is needed to tell whether it still holds."""

    prediction: Prediction
    turn: object  # `Forecaster._turn` when it was begun
    last_job: int  # it knows nothing of later ones
    cpu_seconds: float  # that it took
    sooner: dict[int, list[api.Sooner]] = field(default_factory=dict)  # by job, for those that were asked about

    def will_do(self, turn: object, last_job: int) -> bool:
        """Return whether it is recent, and is of this turn. The costly forecast of a long queue need not be."""
        is_recent = 0 <= time.time() - self.prediction.made_at < _FRESH_SECONDS
        return is_recent and (self.turn == turn or (self.prediction.likely.reached < inf and last_job <= self.last_job))


class Forecaster:
    """Answers from the latest forecast, and makes a new one if the state has changed and its share of time allows."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._quick: _Made | None = None
        self._deep: Prediction | None = None
        self._making: asyncio.Task[None] | None = None
        self._deepening: asyncio.Task[None] | None = None
        self._next_deep_at = 0.0  # by the monotonic clock, as is the next
        self._paid_at = -inf  # when the share of time will have made up for all the work so far
        self._last_seconds = 0.0  # how long the latest quick forecast took
        self._one_at_a_time = asyncio.Lock()  # for all copies but the deep one

    def tend(self) -> None:
        """Let go of forecasts that are too old to show."""
        oldest = time.time() - _KEPT_SECONDS
        if self._quick and self._quick.prediction.made_at < oldest:
            self._quick = None
        if self._deep and self._deep.made_at < oldest - 3 * _DEEP.seconds / _CPU_SHARE:  # the next is due by then
            self._deep = None

    async def add_to(self, summaries: Iterable[api.JobSummary], seconds: float = GLANCE_SECONDS) -> None:
        """Fill in the forecasts of the waiting jobs and running arrays among these, waiting for at most `seconds`."""
        wanted = [each for each in summaries if State.WAITING in each.counts or _is_running_array(each)]
        if not wanted:
            return
        await self._refresh(seconds if self._last_seconds <= 2 * seconds else 0, max(each.id for each in wanted))
        for summary in wanted:
            if prediction := self._best_for(summary.id):
                found = _not_in_the_past(reading.times_of(prediction, summary.id))
                summary.expected_end = found.expected_end
                if State.WAITING in summary.counts:
                    summary.position, summary.expected_start = found.position, found.expected_start
                    summary.start_range = found.start_range

    async def of_job(self, summary: api.JobSummary, span: Span | None, *, with_what_ifs: bool) -> api.Forecast:
        """Return the forecast of a job, or of the task in `span`."""
        job, counts = summary.id, summary.counts
        if counts.keys().isdisjoint((State.WAITING, State.RUNNING, State.PAUSED)):
            return api.Forecast(expected_because=words.HELD if State.HELD in counts else "")
        await self._refresh(PATIENCE_SECONDS, job)
        made, prediction = self._quick, self._best_for(job)
        if not self._loop.scheduler.jobs.is_waiting(job, span):
            end = reading.times_of(prediction, job).expected_end if prediction else None
            return _not_in_the_past(api.Forecast(expected_end=end))
        if made is None or prediction is None:
            return api.Forecast(expected_because=words.NOT_READY)
        found = _not_in_the_past(reading.forecast_of(prediction, job, span[0] if span else None))
        if with_what_ifs and job not in made.sooner and made.cpu_seconds < _TOO_SLOW_FOR_WHAT_IFS_SECONDS:
            with suppress(Unavailable):
                made.sooner[job], _ = await self._work_out(partial(_sooner, job=job, found=found), list[api.Sooner])
        found.sooner = made.sooner.get(job, []) if with_what_ifs else []
        return found

    async def estimate(self, submission: Callable[[Scheduler], events.Submit]) -> api.Estimate:
        """Return the forecast of a job as if it were submitted now. `submission` makes the event for that."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._one_at_a_time.acquire()
        except TimeoutError:
            raise Unavailable("the server is busy with other forecasts. Try again in a few seconds.") from None
        try:
            return await _on_copy(
                partial(_estimate, self._loop.scheduler, submission(self._loop.scheduler)), api.Estimate
            )
        finally:
            self._one_at_a_time.release()

    @property
    def _turn(self) -> object:
        """A value that changes whenever the scheduler's state may have."""
        return id(self._loop.scheduler), self._loop.commits

    def _has_time(self) -> bool:
        """Return whether the quick forecasts and the what-ifs are within their share of the time."""
        return self._paid_at <= time.monotonic()

    def _best_for(self, job: int) -> Prediction | None:
        """Return the latest forecast that knows of the job, or the deep one if only that reaches it."""
        quick = self._quick.prediction if self._quick and job <= self._quick.last_job else None
        if quick and quick.likely.reached < inf and self._deep and job in self._deep.likely.outlooks:
            near, far = quick.likely.outlooks.get(job), self._deep.likely.outlooks[job]
            if near is None or (near.end is None and far.end is not None):
                return self._deep
        return quick

    async def _refresh(self, seconds: float, last_job: int) -> None:
        """Have a new forecast made unless the latest will do for jobs up to this id. Wait for at most `seconds`."""
        turn, deadline = self._turn, time.monotonic() + seconds
        for _ in range(2):  # one that is under way may be of an earlier state
            if self._quick and self._quick.will_do(turn, last_job):
                return
            is_new = self._making is None or self._making.done()
            if is_new and not self._has_time():
                return
            if is_new:
                self._making = asyncio.create_task(self._make_quick())
            if self._making and (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([self._making], timeout=left)
            if is_new or self._last_seconds > GLANCE_SECONDS:
                return

    async def _make_quick(self) -> None:
        """Make a quick forecast and, if that was cut short, begin a deep one when it is due."""
        began, turn, last_job = time.monotonic(), self._turn, self._loop.scheduler.jobs.last_id
        with suppress(Unavailable):
            prediction, seconds = await self._work_out(partial(_predict, budget=_QUICK), Prediction)
            self._quick = _Made(prediction, turn, last_job, seconds)
            if prediction.likely.reached == inf:
                self._deep = None
            elif time.monotonic() >= self._next_deep_at:
                self._next_deep_at = inf
                self._deepening = asyncio.create_task(self._make_deep())
        self._last_seconds = time.monotonic() - began

    async def _make_deep(self) -> None:
        """Make a deep forecast."""
        began = time.monotonic()
        with suppress(Unavailable):
            self._deep = await _on_copy(partial(_predict_deeply, self._loop.scheduler), Prediction)
        self._next_deep_at = began + (time.monotonic() - began) / _CPU_SHARE

    async def _work_out(self, work: Callable[[Scheduler], T], kind: type[T]) -> tuple[T, float]:
        """Call `work` on a copy of the scheduler. Return its result and its CPU time, which the share pays for."""
        async with self._one_at_a_time:
            if not self._has_time():
                raise Unavailable("forecasts have used up their share of the time.")
            scheduler, seconds = self._loop.scheduler, _SAVED_SECONDS  # one that fails is not soon tried again
            timed: type[tuple[T, float]] = tuple[kind, float]  # type: ignore[valid-type]
            try:
                result, seconds = await _on_copy(lambda: (work(scheduler), cpu_seconds()), timed)
            finally:
                self._paid_at = (
                    max(self._paid_at, time.monotonic() - _SAVED_SECONDS / _CPU_SHARE) + seconds / _CPU_SHARE
                )
            return result, seconds


async def _on_copy(work: Callable[[], T], kind: type[T]) -> T:
    """Call `work` in a copy of this process, while the event loop goes on. Raise Unavailable if that fails."""

    def expendable() -> T:
        with suppress(OSError):  # if memory runs out, the kernel is to kill this and not the server
            Path("/proc/self/oom_score_adj").write_text("1000", "ascii")
        return work()

    try:
        with Copy(expendable, kind) as copy:
            return copy.result(await _read_to_end(copy.output))
    except (CopyFailed, OSError) as error:
        log.error("a forecast failed: %s", str(error) or "it took too long")
        raise Unavailable("the server could not make a forecast. Its log has the details.") from None


async def _read_to_end(pipe: int) -> bytes:
    """Read a pipe without closing it, which a transport of the event loop would do."""
    loop, ended, written = asyncio.get_running_loop(), asyncio.Event(), bytearray()

    def read() -> None:
        if piece := os.read(pipe, _PIECE_BYTES):
            written.extend(piece)
        else:
            ended.set()

    loop.add_reader(pipe, read)
    try:
        await asyncio.wait_for(ended.wait(), _LONGEST_SECONDS)
    finally:
        loop.remove_reader(pipe)
    return bytes(written)


def _predict(scheduler: Scheduler, budget: Budget) -> Prediction:
    """Make the forecast for all jobs, on a scheduler that is a copy."""
    scheduler.prepare_to_run_forward()
    return making.predict(scheduler, time.time(), Goal(), budget)


def _predict_deeply(scheduler: Scheduler) -> Prediction:
    """Make the deep forecast, with only the CPU time that nothing else wants."""
    os.nice(19)
    return _predict(scheduler, _DEEP)


def _sooner(scheduler: Scheduler, job: int, found: api.Forecast) -> list[api.Sooner]:
    """Find what would let a job with this forecast start much sooner."""
    now = time.time()
    wait_seconds = None if found.expected_start is None else found.expected_start - now
    return making.sooner(scheduler, now, job, wait_seconds, _WHAT_IF, _WHAT_IFS_SECONDS)


def _estimate(scheduler: Scheduler, submission: events.Submit) -> api.Estimate:
    """Submit a job to a scheduler that is a copy, and return its forecast."""
    job = scheduler.handle(submission).job
    info, misfit = scheduler.jobs[job], scheduler.reasons.misfit(job)
    estimate = api.Estimate(needs=info.request.describe())
    if total_cpus := submission.config.total_cpus:
        estimate.needs = f"about {replace(info.request, cpus=round(total_cpus / info.size) * WHOLE).describe()}"
    if not scheduler.jobs.is_waiting(job, None):
        estimate.expected_because = words.WOULD_NOT_WAIT
        return estimate
    found = reading.forecast_of(making.predict(scheduler, time.time(), Goal(job, with_end=True), _ESTIMATE), job)
    found.sooner = _sooner(scheduler, job, found)
    found.copy_to(estimate)
    estimate.notices = [misfit.replace(f"job {job} will wait", "it would wait", 1)] if misfit else []
    return estimate


def _is_running_array(summary: api.JobSummary) -> bool:
    return State.RUNNING in summary.counts and sum(summary.counts.values()) > 1


def _not_in_the_past(found: api.Forecast) -> api.Forecast:
    """Move the times that have passed since a forecast was made up to the present, and return it."""
    now = time.time()
    found.expected_start = found.expected_start and max(found.expected_start, now)
    found.expected_end = found.expected_end and max(found.expected_end, now)
    if found.start_range:
        found.start_range = max(found.start_range[0], now), max(found.start_range[1], now)
    return found
