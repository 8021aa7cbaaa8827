"""A job in the core's memory."""

from math import inf
from typing import Any, TypeVar

from msgspec.structs import replace

from taskyard.core.state.kind import Kind
from taskyard.core.state.task_map import TaskMap
from taskyard.core.state.track_record import TrackRecord
from taskyard.model import task_status
from taskyard.model.indexes import parse_indexes
from taskyard.model.records import Dependency, JobRecord
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.spans import Span, Spans
from taskyard.model.states import UNFINISHED, State
from taskyard.model.task_status import DependencyState, TaskStatus

Rank = tuple[int, int, float, int]  # lower goes first
Turn = tuple[float, ...]  # likewise


class TaskGroup:
    """The tasks of one job that have the same terms."""

    __slots__ = (
        "job",
        "nominations",
        "number",
        "patient_since",
        "queued",
        "rank",
        "ready",
        "request",
        "task_config",
        "turn",
    )

    def __init__(self, job: "Job", number: int) -> None:
        self.job = job
        self.number = number
        self.task_config = job.config.task_configs[number]
        self.request = in_queue(self.task_config.request, job.config.queue)
        self.nominations = 0  # how many of its ready tasks have room held for them, while others are evicted
        # What an end of life cut short may fit only a new worker, which the rest of its job must not take from it.
        # The same goes for a task on a detour.
        within_job = -number if self.task_config.avoided else number
        self.rank: Rank = (-self.task_config.priority, job.id, -self.task_config.outlasts_seconds, within_job)
        self.patient_since: float | None = None  # when the time began to run out for its detour
        self.turn: Turn = self.rank  # its place among its user's heads, while it is one
        self.ready = Spans()  # the tasks for which `is_ready` holds
        self.queued = False  # it is in the order, which it is exactly while it wants a slot

    @property
    def expected_seconds(self) -> float | None:
        return self.task_config.time_limit_seconds or self.job.estimate_seconds


def in_queue(request: ResourceRequest, queue: str) -> ResourceRequest:
    return request if request.queue == queue else replace(request, queue=queue)


class Watchers:
    """The dependencies of other jobs on one job, by what they watch."""

    __slots__ = ("changed", "dependency_state", "each", "of_job", "of_start", "of_task")

    def __init__(self, dependency_state: DependencyState) -> None:
        self.of_job: dict[tuple[int, str], Dependency] = {}
        self.of_task: dict[int, dict[tuple[int, str], Dependency]] = {}
        self.of_start: dict[tuple[int, str], Dependency] = {}  # of the whole job
        self.each: dict[tuple[int, str], Dependency] = {}
        self.dependency_state = dependency_state  # on the whole job, as `of_job` last heard it
        self.changed: list[Span] = []  # tasks whose verdict the others have yet to hear

    def table_for(self, dependency: Dependency) -> dict[tuple[int, str], Dependency]:
        if dependency.kind == "after-each":
            return self.each
        if dependency.position >= 0:
            return self.of_task.setdefault(dependency.position, {})
        return self.of_start if dependency.kind == "after-start" else self.of_job


class Job:
    __slots__ = (
        "allocations",
        "config",
        "config_saved",
        "counts",
        "depends_on",
        "doomed",
        "estimate_seconds",
        "estimate_weight",
        "groups",
        "handbacks",
        "has_detours",
        "id",
        "indexes",
        "kind",
        "launch_failures",
        "overdue",
        "review_at",
        "siblings",
        "slots",
        "tasks",
        "track",
        "unmet",
        "watchers",
    )

    def __init__(self, record: JobRecord, *, saved: bool) -> None:
        self.config = record.config
        self.config_saved = saved
        self.id = record.config.id
        self.indexes = parse_indexes(record.config.indexes)
        self.tasks = TaskMap(self.indexes.size, record.runs, saved=saved)
        self.counts: dict[State, int] = {}  # never holds a zero
        self.groups: dict[int, TaskGroup] = {}
        self.depends_on = record.depends_on
        self.unmet: dict[DependencyState, int] = {}  # how many needs of the whole job are pending, and how many broken
        self.watchers: Watchers | None = None
        self.kind: Kind
        self.siblings: dict[int, Job] | None = None  # the jobs that count together against max_running
        self.slots = 0  # granted or held
        self.allocations: dict[int, Any] = {}
        self.estimate_seconds: float | None = None  # from its finished tasks
        self.estimate_weight = 0.0
        self.overdue = False  # none of its tasks has started for a day
        self.launch_failures: dict[str, int] = {}  # by worker; 0 for good once that worker has launched one
        self.track: TrackRecord | None = None  # its results on each worker
        self.has_detours = False  # whether any of its lots avoids a worker
        self.review_at = inf  # when a detour or a bar next runs out
        self.handbacks: dict[int, int] | None = None  # by position: how often in a row, without cause
        for start, stop, status in self.tasks.runs(0, self.tasks.size):
            self.count(start, stop, status, +1)
        for dependency in self.depends_on:
            if dependency.kind != "after-each":
                tally(self.unmet, dependency.dependency_state, 1)
        self.doomed = saved and self.is_doomed()  # as its unstarted tasks were last set

    def group(self, number: int) -> TaskGroup:
        if number not in self.groups:
            self.groups[number] = TaskGroup(self, number)
            self.has_detours |= bool(self.groups[number].task_config.avoided)
        return self.groups[number]

    def number_of(self, task_config: TaskConfig) -> int:
        """Adds them to the plan if they are new."""
        if task_config not in self.config.task_configs:
            self.config.task_configs.append(task_config)
            self.config_saved = False
        return self.config.task_configs.index(task_config)

    @property
    def nodes(self) -> int:
        return self.config.task_configs[0].request.nodes

    def is_in_doubt_on(self, name: str) -> bool:
        """Whether its tasks have lately failed on this worker, so that it should have no backlog there."""
        return bool(self.launch_failures.get(name) or (self.track and self.track.is_doubtful(name)))

    def count(self, start: int, stop: int, status: TaskStatus, sign: int) -> None:
        """Enter a run into, or take it out of, all that is derived from the task map."""
        tally(self.counts, status.state, sign * (stop - start))
        if status.is_ready:
            ready = self.group(status.task_config_index).ready
            (ready.add if sign > 0 else ready.remove)(start, stop)

    @property
    def finished(self) -> bool:
        return UNFINISHED.isdisjoint(self.counts) and not self.config.accepting

    @property
    def dependency_state(self) -> DependencyState:
        if not self.finished:
            return DependencyState.PENDING
        return DependencyState.MET if self.counts.keys() <= {State.SUCCEEDED} else DependencyState.BROKEN

    @property
    def awaits_others(self) -> bool:
        return DependencyState.PENDING in self.unmet

    @property
    def at_max_running(self) -> bool:
        return self.config.max_running is not None and self._counted_slots() >= self.config.max_running

    @property
    def over_max_running(self) -> bool:
        return self.config.max_running is not None and self._counted_slots() > self.config.max_running

    @property
    def free_slots(self) -> int:
        """What its --max-running leaves."""
        return (self.config.max_running or 0) - self._counted_slots()

    def _counted_slots(self) -> int:
        return sum(job.slots for job in self.siblings.values()) if self.siblings else self.slots

    def is_doomed(self) -> bool:
        """Whether its unstarted tasks are to be skipped."""
        if DependencyState.BROKEN in self.unmet:
            return True
        limit = self.config.max_fails
        return limit is not None and self.counts.get(State.FAILED, 0) + self.counts.get(State.TIMED_OUT, 0) >= limit

    def reconsidered(self, status: TaskStatus) -> TaskStatus:
        return task_status.reconsidered(status, self.doomed)


K = TypeVar("K")


def tally(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
