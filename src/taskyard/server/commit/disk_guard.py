"""Keep one job's output and results from filling the server's disk, and fail the attempts that would.

Once some of an attempt's output has been dropped, the attempt is "cut": the rest is dropped too, its worker is told to
stop it, and it cannot succeed. A cut is saved in the same commit that acknowledges the dropped output, so it outlasts
a restart.
"""

import logging
import time
from collections import Counter

from msgspec.structs import replace

from taskyard.core.scheduler import AttemptInfo, Scheduler, events
from taskyard.model.errors import TooLarge
from taskyard.model.messages import wire
from taskyard.model.states import Cause
from taskyard.pickling.results import stored_bytes
from taskyard.pickling.stored import ALONE_BYTES
from taskyard.server.commit.inbox import Peer
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import space
from taskyard.store.database import fact
from taskyard.store.saving import Batch

log = logging.getLogger("taskyard")
_FACT = "cut output"
_BLAME_SECONDS = 60.0  # for which a job that ran into a quota may write nothing
_MOST_REFUSALS = 10_000


class DiskGuard:
    """Decides which output and results the server's disk can take, and stops the attempts that it cuts off."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._scheduler: Scheduler | None = None  # that the fields below belong to; a failed commit replaces it
        self._cuts: dict[wire.Key, str] = {}  # with the reason
        self._recalled_on: dict[wire.Key, Peer | None] = {}  # the link on which each cut attempt was recalled
        self._used: Counter[int] = Counter()  # by job, the bytes accepted since the disk became low
        self._measured_for: Batch | None = None  # the turn in which the free space was last measured
        self._free = self._left = 0  # bytes before this turn, and after what it has accepted so far
        self._refused_values: dict[str, str] = {}  # by blob name, the reason

    def screen(self, worker: str, report: wire.Report) -> wire.Report:
        """Return the report without what must not be stored, and with failures for the attempts that lose by that.

        Call it in the loop's turn, before the scheduler sees the report. The original is left whole, since a turn that
        raises is taken again.
        """
        if self._scheduler is not self._loop.scheduler:
            self._reload()
        if not (self._cuts or report.output or any(end.values for end in report.ended)):
            return report
        output = [output for output in report.output if self._accepts(worker, output)]
        ended = [each for end in report.ended for each in self._screen_end(worker, end)]
        if self._cuts:
            self._stop_cut_attempts(worker)
        return replace(report, output=output, ended=ended)

    def check_value(self, name: str, size: int, unwritten: int) -> None:
        """Raise TooLarge if a blob would fill the disk. Of its `size` bytes so far, `unwritten` are still in memory."""
        self._refused_values.pop(name, None)
        free = space.free_bytes(self._loop.store.folder)
        left = free - unwritten
        if self._is_low(left) and not space.is_full(free) and space.is_too_much(size, left):
            self._refused_values[name] = space.would_fill("its result", free)
            if len(self._refused_values) > _MOST_REFUSALS:
                del self._refused_values[next(iter(self._refused_values))]
            raise TooLarge(f"{space.would_fill('a large value', free)}. Free some disk there, or pass a path instead.")

    def _reload(self) -> None:
        """Start again from the saved cuts, after the scheduler has been replaced."""
        with self._loop.store.reading() as db:
            self._cuts = dict(fact(db, _FACT, list[tuple[wire.Key, str]]) or [])
        self._scheduler = self._loop.scheduler
        self._recalled_on.clear()
        self._used.clear()

    def _accepts(self, worker: str, output: wire.Output) -> bool:
        """Whether a piece of output may be stored. If it would fill the disk, its attempt is cut from here on."""
        attempt = self._loop.scheduler.workers.attempt(output.key, worker)
        if attempt is None or output.key in self._cuts:
            return False
        reason = self._quota_reason(attempt.job) or self._charge(
            attempt, output.key, len(output.data), "its job's output"
        )
        if reason:
            self._cuts[output.key] = f"{reason}, so the rest was not kept"
            self._save_cuts()
            log.warning("stopping a task of job %d: %s", attempt.job, reason)
        return not reason

    def _quota_reason(self, job: int) -> str | None:
        """Return the reason if this job's output has lately run into a quota.

        A quota does not show in the free space, and is known only from a write that has failed.
        """
        overflow = self._loop.store.overflow
        if overflow and overflow.job == job and time.monotonic() - overflow.at < _BLAME_SECONDS:
            return f"the server could not store its output ({overflow.cause})"
        return None

    def _charge(self, attempt: AttemptInfo, key: wire.Key, size: int, what: str) -> str | None:
        """Count these bytes against the attempt's job, or return the reason why they cannot be stored."""
        job = attempt.job
        if self._measured_for is not self._loop.batch:
            self._measure()
        if space.is_full(self._free):  # the worker keeps the bytes until there is space, unless nobody wants them
            status = self._loop.scheduler.jobs.status(job, key[1])
            return "the server's disk was full" if status.cancel_requested else None
        if self._is_low(self._left - size):
            if space.is_too_much(self._used[job] + size, self._left - size):
                return space.would_fill(what, self._left)
            self._used[job] += size
        self._left -= size
        return None

    def _measure(self) -> None:
        """Measure the free space for this turn, and forget what jobs have used unless the disk is still low."""
        self._measured_for = self._loop.batch
        self._free = self._left = space.free_bytes(self._loop.store.folder)
        is_low, open_jobs = self._is_low(self._free), self._loop.scheduler.jobs
        for job in [job for job in self._used if not is_low or job not in open_jobs]:
            del self._used[job]

    def _is_low(self, free: int) -> bool:
        """Whether this many free bytes count as a low disk, given the setting `min_free_disk`."""
        return space.is_low(free, self._loop.scheduler.settings.min_free_disk)

    def _screen_end(self, worker: str, end: wire.Ended) -> list[wire.Ended]:
        """Return an end as it is or, if its output or result was dropped, a failure for each attempt that it covers."""
        if not (self._cuts or end.values):
            return [end]
        reason = self._cuts.get(end.key) or self._lost_result(worker, end)
        if not reason:
            return [end]
        if end.cause not in (Cause.EXITED, Cause.DISK_FULL):
            return [replace(end, detail=f"{end.detail}; {reason}" if end.detail else reason)]
        failed = replace(end, cause=Cause.DISK_FULL, detail=reason, values=[], blobs=[], count=1)
        failed.seconds /= end.count
        return [replace(failed, key=(end.key[0], end.key[1] + n)) for n in range(max(len(end.values), 1))]

    def _lost_result(self, worker: str, end: wire.Ended) -> str | None:
        """Return the reason why a call's result cannot be kept, if there is one.

        Of the small results, only those of detached calls stay on the disk and so add up.
        """
        for name in end.blobs:
            if name in self._refused_values:
                return self._refused_values[name]
        attempt = self._loop.scheduler.workers.attempt(end.key, worker)
        if not (attempt and attempt.is_detached):
            return None
        size = sum(map(stored_bytes, end.values)) if end.blobs else 0
        if size >= ALONE_BYTES and end.count == 1:  # `check_value` has allowed it
            return None
        if not self._loop.store.is_shared:  # or else its database is on another disk
            size += sum(map(len, end.values))
        return self._charge(attempt, end.key, size, "the sum of its job's results") if size else None

    def _stop_cut_attempts(self, worker: str) -> None:
        """Tell a worker to stop its cut attempts, once on each link, and forget the cuts of those that have ended."""
        scheduler, link = self._loop.scheduler, self._loop.links.get(worker)
        for key, reason in list(self._cuts.items()):
            attempt = scheduler.workers.attempt(key)
            if attempt is None:
                del self._cuts[key]
                self._recalled_on.pop(key, None)
                self._save_cuts()
            elif attempt.worker == worker and self._recalled_on.get(key) is not link:
                self._recalled_on[key] = link
                recall = wire.Recall(key[0], [(key[1], key[1] + 1)], True, Cause.DISK_FULL, reason)
                scheduler.handle(events.StopAttempt(worker, recall))

    def _save_cuts(self) -> None:
        """Add the cuts to what this turn commits."""
        self._loop.batch.facts[_FACT] = list(self._cuts.items())
