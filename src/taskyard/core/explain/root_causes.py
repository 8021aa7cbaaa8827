"""Follow a job's dependencies upstream, to a job that will not start unless someone acts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.addressing.spans import Span
from taskyard.model.reasons import Reason
from taskyard.model.states import UNSTARTED, State
from taskyard.model.task_status import DependencyState

_Awaited = tuple[int, int]  # a job's id, and the position of one of its tasks, or -1 for all of them


class RootCause(NamedTuple):
    """What keeps a job or task upstream from ever starting."""

    job: Job
    message: str
    remedy: str


class RootCauses:
    """Finds root causes, and is valid until the cluster changes. It visits each dependency once, whoever asks."""

    def __init__(self, cluster: ClusterState, misfit: Callable[[Job, Span], Reason | None]) -> None:
        self._cluster = cluster
        self._misfit = misfit  # says why some of a job's tasks could never be placed, if that is so
        self._found: dict[_Awaited, RootCause | None] = {}

    def upstream_of(self, job: Job) -> RootCause | None:
        """Return the first root cause among all that the job waits for, however indirectly."""
        unvisited = list(self._awaited(job))  # a stack, since a chain may be longer than the limit on recursion
        while unvisited:
            if (awaited := unvisited[-1]) in self._found:
                unvisited.pop()
                continue
            parent = self._cluster.jobs[awaited[0]]
            if further := [each for each in self._awaited(parent) if each not in self._found]:
                unvisited += further
            else:
                self._found[awaited] = self._own_cause(parent, awaited[1]) or self._first_known(parent)
        return self._first_known(job)

    def _first_known(self, job: Job) -> RootCause | None:
        return next(filter(None, map(self._found.get, self._awaited(job))), None)

    def _awaited(self, job: Job) -> Iterator[_Awaited]:
        """Yield the unfinished jobs and tasks that a job's unstarted tasks still depend on."""
        if UNSTARTED.isdisjoint(job.counts):
            return
        for each in job.depends_on:
            is_pending = each.kind == "after-each" or each.dependency_state is DependencyState.PENDING
            if is_pending and (parent := self._cluster.jobs.get(each.parent)) and not parent.finished:
                yield each.parent, each.position

    def _own_cause(self, job: Job, position: int) -> RootCause | None:
        """Return what keeps this job or task itself from starting: a hold, or a request that nothing could serve."""
        if position < 0:
            name, subject, states = str(job.id), f"job {job.id}", list(job.counts)
        else:
            name = f"{job.id}.{job.indexes.index(position)}"
            subject, states = f"task {name}", [job.tasks.at(position).state]
        if State.HELD in states:
            return RootCause(job, f"{subject} {'is held' if len(states) == 1 else 'has held tasks'}", _release(name))
        span = (0, job.tasks.size) if position < 0 else (position, position + 1)
        if State.WAITING in states and (reason := self._misfit(job, span)):
            return RootCause(job, f"{subject} can never start as it is, since {reason.message}", reason.remedy)
        return None


def _release(name: str) -> str:
    return f"Run `taskyard release {name}`."
