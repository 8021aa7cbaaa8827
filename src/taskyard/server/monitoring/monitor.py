"""Follows every commit, to keep the census, the counters of the metrics and the log of decisions."""

from bisect import bisect_left
from collections import Counter

from taskyard.core.state.cluster import Effects
from taskyard.model.states import State, attempt_state
from taskyard.model.wire import Assign
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring.decisions import Decisions
from taskyard.server.monitoring.job_counts import JobCounts
from taskyard.server.monitoring.sampling import Sampler
from taskyard.store.saving import Batch
from taskyard.store.views.searching import Names


class Histogram:
    """Plain counts, so that prometheus-client is loaded by the first scrape and takes no lock for each commit."""

    def __init__(self, *bounds: float) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Monitor:
    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._job_counts = JobCounts(loop.cluster)
        self.decisions, self.sampler, self.names = (
            Decisions(loop.cluster),
            Sampler(loop, lambda: self.job_counts),
            Names(),
        )
        self.submitted: Counter[str] = Counter()  # jobs, by queue
        self.ended: Counter[tuple[str, State]] = Counter()  # attempts, by queue and outcome
        self.wait_seconds = Histogram(0.1, 1, 10, 60, 600, 3600, 4 * 3600, 86400)
        self.commit_seconds = Histogram(0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 10)
        self._unplaced: dict[int, float] = {}  # new jobs, and when they came
        loop.on_commit = self._follow

    @property
    def job_counts(self) -> JobCounts:
        if self._job_counts.cluster is not self._loop.cluster:
            self._job_counts = JobCounts(self._loop.cluster)
        return self._job_counts

    def _follow(self, batch: Batch, effects: Effects, commit_seconds: float) -> None:
        cluster, decisions, changes = self._loop.cluster, self.decisions, batch.changes
        self.commit_seconds.add(commit_seconds)
        for new in batch.new_jobs:
            self.submitted[new.queue] += 1
            self._unplaced[new.id] = cluster.now
            decisions.submitted(cluster.jobs[new.id], new, cluster.now)
        for worker, message in effects.messages if self._unplaced else ():
            if isinstance(message, Assign) and (came_at := self._unplaced.pop(message.job, None)) is not None:
                self.wait_seconds.add(cluster.now - came_at)
                decisions.placed(cluster, worker, message, cluster.now - came_at)
        for attempt in changes.attempts:
            if (end := attempt.end) and attempt.charge:
                self.ended[attempt.charge.queue, attempt_state(end.cause, end.exit_code)] += end.count
                if end.exit_code != 0:
                    decisions.attempt_ended(cluster, attempt)
        for change in changes.jobs:
            if job := cluster.jobs.get(change.id):  # one that a bug has failed is not in the core
                self.job_counts.update(job)
            decisions.job_changed(change)
            if change.finished:
                self._unplaced.pop(change.id, None)
        if changes.settings is not None:
            decisions.configured(changes.settings)
