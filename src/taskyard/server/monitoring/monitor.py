"""Follow every commit, to keep the counts of jobs, the counters of the metrics and the log of decisions."""

from bisect import bisect_left
from collections import Counter

from taskyard.core.scheduler import Effects, JobCounts
from taskyard.model.messages.wire import Assign
from taskyard.model.states import State, attempt_state
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring.decisions import Decisions
from taskyard.server.monitoring.forecaster import Forecaster
from taskyard.server.monitoring.sampling import Sampler
from taskyard.server.monitoring.use_history import UseRecorder
from taskyard.server.streams.live_use import LiveUse
from taskyard.store.accounting.disk_use import DiskMeter
from taskyard.store.saving import Batch
from taskyard.store.views.searching import Names


class Histogram:
    """Counts values in buckets with these upper bounds.

    These are plain counts, so that prometheus-client is loaded only by the first scrape and takes no lock for each
    commit.
    """

    def __init__(self, *bounds: float) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Monitor:
    """Holds what the metrics, the charts and the log need, and updates it after each commit."""

    def __init__(self, loop: CommitLoop, use: LiveUse) -> None:
        self._loop = loop
        self._counted = loop.scheduler  # the scheduler that `_job_counts` belongs to
        self._job_counts = loop.scheduler.usage.count_jobs()
        self.decisions = Decisions(loop.scheduler)
        self.sampler = Sampler(loop, lambda: self.job_counts)
        self.use = use  # what running tasks use now
        self.use_recorder = UseRecorder(loop, use)
        self.disk_meter = DiskMeter(loop.store)
        self.forecaster = Forecaster(loop)
        self.names = Names()  # of jobs, for searches
        self.submitted: Counter[str] = Counter()  # jobs, by queue
        self.ended: Counter[tuple[str, State]] = Counter()  # attempts, by queue and outcome
        self.wait_seconds = Histogram(0.1, 1, 10, 60, 600, 3600, 4 * 3600, 86400)
        self.commit_seconds = Histogram(0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 10)
        self._unplaced: dict[int, float] = {}  # new jobs, and when they came
        loop.on_commit = self._follow

    @property
    def job_counts(self) -> JobCounts:
        """The counts of unfinished jobs and tasks. They are made anew if the scheduler has been replaced."""
        if self._counted is not self._loop.scheduler:
            self._counted = self._loop.scheduler
            self._job_counts = self._counted.usage.count_jobs()
        return self._job_counts

    def _follow(self, batch: Batch, effects: Effects, commit_seconds: float) -> None:
        """Update the counters and write the log's lines for one commit."""
        scheduler, decisions, changes = self._loop.scheduler, self.decisions, batch.changes
        self.commit_seconds.add(commit_seconds)
        for new in batch.new_jobs:
            self.submitted[new.queue] += 1
            self._unplaced[new.id] = scheduler.now
            decisions.submitted(scheduler, new)
        if self._unplaced:
            self._note_first_placements(effects)
        for attempt in changes.attempts:
            if (end := attempt.end) and attempt.charge:
                self.ended[attempt.charge.queue, attempt_state(end.cause, end.exit_code)] += end.count
                if end.exit_code != 0:
                    decisions.attempt_ended(scheduler, attempt)
        if changes.jobs:
            self.sampler.note_change()
        for change in changes.jobs:
            self.job_counts.update(change.id)
            decisions.job_changed(change)
            if change.finished:
                self._unplaced.pop(change.id, None)
        if changes.settings is not None:
            decisions.configured(changes.settings)

    def _note_first_placements(self, effects: Effects) -> None:
        """Record how long each new job has waited, if this commit gives a worker its first task."""
        scheduler = self._loop.scheduler
        for worker, message in effects.messages:
            if isinstance(message, Assign) and message.job in self._unplaced:
                waited_seconds = scheduler.now - self._unplaced.pop(message.job)
                self.wait_seconds.add(waited_seconds)
                self.decisions.placed(scheduler, worker, message, waited_seconds)
