"""Counts of the unfinished work, kept up with each commit, so that no page or scrape passes over every open job."""

from collections import defaultdict
from typing import NamedTuple

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import tally
from taskyard.model.states import State, job_state


class _Entry(NamedTuple):
    """What one job has added to the counts, so that it can be taken out again."""

    queue: str
    user: str
    counts: tuple[tuple[State, int], ...]
    state: State


class JobCounts:
    """Counts one scheduler's unfinished jobs and their tasks. Its holder calls `update` for each job that changes."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self.jobs: dict[tuple[str, str], int] = {}  # by queue and user; never holds a zero
        self.tasks: dict[tuple[str, str, State], int] = {}  # by queue, user and state; likewise
        self._by_state: defaultdict[State, set[int]] = defaultdict(set)  # the jobs' ids
        self._by_queue: defaultdict[str, set[int]] = defaultdict(set)  # likewise
        self._with_waiting: set[int] = set()  # the jobs that have a waiting task
        self._entries: dict[int, _Entry] = {}  # by job
        for job_id in cluster.jobs:
            self.update(job_id)

    def update(self, job_id: int) -> None:
        """Count a job again after it has changed."""
        if old := self._entries.pop(job_id, None):
            self._count(old, -1)
            self._by_state[old.state].remove(job_id)
            self._by_queue[old.queue].remove(job_id)
            self._with_waiting.discard(job_id)
        job = self._cluster.jobs.get(job_id)  # one that a bug has failed is not in memory
        if job and not job.finished:
            state = job_state(job.counts) if job.counts else State.WAITING
            new = self._entries[job_id] = _Entry(job.config.queue, job.user, tuple(job.counts.items()), state)
            self._count(new, +1)
            self._by_state[state].add(job_id)
            self._by_queue[new.queue].add(job_id)
            if State.WAITING in job.counts:
                self._with_waiting.add(job_id)

    def _count(self, entry: _Entry, sign: int) -> None:
        """Add a job to the counts, or take it out if `sign` is -1."""
        tally(self.jobs, (entry.queue, entry.user), sign)
        for state, count in entry.counts:
            tally(self.tasks, (entry.queue, entry.user, state), sign * count)

    def tasks_in(self, state: State) -> int:
        """Count the tasks of unfinished jobs that are in this state."""
        return sum(count for key, count in self.tasks.items() if key[2] is state)

    def with_waiting_tasks(self, user: str | None) -> list[int]:
        """Return the jobs that have a waiting task, of one user or of all, in no order."""
        return [job for job in self._with_waiting if user is None or self._entries[job].user == user]

    def candidates(self, state: State | None, queue: str | None, most: int) -> list[int] | None:
        """Return a superset of the unfinished jobs in that state and queue, or None if no index has at most `most`."""
        sets = [self._by_state[state]] if state else []
        if queue is not None:
            sets.append(self._by_queue.get(queue, set()))
        return next((list(ids) for ids in sets if len(ids) <= most), None)
