"""Counts of the unfinished work, kept up with each commit, so that no page or scrape passes over every open job."""

from collections import defaultdict
from typing import NamedTuple

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, tally
from taskyard.model.states import State, job_state


class _Entry(NamedTuple):
    queue: str
    user: str
    counts: tuple[tuple[State, int], ...]
    state: State


class JobCounts:
    """Of one yard. A core that has been rebuilt needs a new one."""

    def __init__(self, cluster: ClusterState) -> None:
        self.cluster = cluster
        self.jobs: dict[tuple[str, str], int] = {}  # by queue and user; like the next, it never holds a zero
        self.tasks: dict[tuple[str, str, State], int] = {}
        self._by_state: defaultdict[State, set[int]] = defaultdict(set)
        self._by_queue: defaultdict[str, set[int]] = defaultdict(set)
        self._entries: dict[int, _Entry] = {}
        for job in cluster.jobs.values():
            self.update(job)

    def update(self, job: Job) -> None:
        if old := self._entries.pop(job.id, None):
            self._count(old, -1)
            self._by_state[old.state].remove(job.id)
            self._by_queue[old.queue].remove(job.id)
        if not job.finished:
            state = job_state(job.counts) if job.counts else State.WAITING
            new = self._entries[job.id] = _Entry(job.config.queue, job.config.user, tuple(job.counts.items()), state)
            self._count(new, +1)
            self._by_state[state].add(job.id)
            self._by_queue[new.queue].add(job.id)

    def _count(self, entry: _Entry, sign: int) -> None:
        tally(self.jobs, (entry.queue, entry.user), sign)
        for state, count in entry.counts:
            tally(self.tasks, (entry.queue, entry.user, state), sign * count)

    def tasks_in(self, state: State) -> int:
        return sum(count for key, count in self.tasks.items() if key[2] is state)

    def few(self, state: State | None, queue: str | None, most: int) -> list[int] | None:
        """Ids that include all unfinished jobs in that state and queue, or None if that takes more than `most`."""
        sets = [self._by_state.get(state, set())] if state else []
        sets += [] if queue is None else [self._by_queue.get(queue, set())]
        return next((list(ids) for ids in sets if len(ids) <= most), None)
