"""A job in the core's memory, and the groups into which its tasks fall for scheduling."""

from math import inf
from typing import TypeVar

from msgspec.structs import replace

from taskyard.core.state.kind import Kind
from taskyard.core.state.task_map import TaskMap
from taskyard.core.state.track_record import TrackRecord
from taskyard.model import task_status
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.records import Dependency, JobRecord
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.states import UNFINISHED, State
from taskyard.model.task_status import DependencyState, TaskStatus

Rank = tuple[int, int, float, int]  # orders one user's task groups; lower goes first
Turn = tuple[float, ...]  # orders the heads of lines, under the `order` that is set; lower goes first


class TaskGroup:
    """The tasks of one job that have the same task configuration. The scheduler queues groups, and not tasks."""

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
    )

    def __init__(self, job: "Job", number: int) -> None:
        self.job = job
        self.number = number  # the index of its configuration in `job.config.task_configs`
        self.task_config = job.config.task_configs[number]  # its resources, priority and time limit, as they are stored
        # Its request, with the job's queue and the workers that it now avoids.
        self.request = in_queue(self.task_config.request, job.config.queue)
        self.nominations = 0  # how many of its ready tasks wait for the tasks that they preempted to stop
        # A task that was cut short by the end of a worker's lifetime may fit only a new worker, which the rest of its
        # job must not take from it. The same goes for a task that avoids the workers where it failed.
        within_job = -number if self.task_config.avoided else number
        # Its place in its line.
        self.rank: Rank = (-self.task_config.priority, job.id, -self.task_config.outlasts_seconds, within_job)
        self.patient_since: float | None = None  # since when it has waited for a worker that it does not avoid
        self.ready = Spans()  # the positions of its tasks that wait for nothing of their own
        self.queued = False  # whether it is in the order, which it is exactly while it wants a slot

    @property
    def expected_seconds(self) -> float | None:
        """How long one task is expected to run: its time limit or, without one, the job's estimate."""
        return self.task_config.time_limit_seconds or self.job.estimate_seconds

    def next_near(self, worker: str) -> Span | None:
        """Return the next ready task whose inputs are on this worker, if there is one."""
        if near := self.job.kind.near:
            positions = near.get(worker)
            while positions and positions[0] not in self.ready:
                positions.popleft()
            if positions:
                return positions[0], positions[0] + 1
            near.pop(worker, None)
        return None

    def next_for(self, worker: str) -> Span:
        """Return the ready tasks to send to this worker next: one whose inputs it has, or else the lowest."""
        return (self.job.kind.near and self.next_near(worker)) or self.ready.first()


def in_queue(request: ResourceRequest, queue: str) -> ResourceRequest:
    """Return the request with its queue set to this one."""
    return request if request.queue == queue else replace(request, queue=queue)


class Watchers:
    """The dependencies of other jobs on one job, indexed by what they wait for.

    Each table's keys are the dependent job's id and the kind of dependency.
    """

    __slots__ = ("changed", "dependency_state", "each", "of_job", "of_start", "of_task")

    def __init__(self, dependency_state: DependencyState) -> None:
        self.of_job: dict[tuple[int, str], Dependency] = {}  # on the end of the whole job
        self.of_task: dict[int, dict[tuple[int, str], Dependency]] = {}  # on single tasks, by position
        self.of_start: dict[tuple[int, str], Dependency] = {}  # on the start of the whole job
        self.each: dict[tuple[int, str], Dependency] = {}  # those of --after-each
        self.dependency_state = dependency_state  # that of the whole job, as `of_job` last heard it
        self.changed: list[Span] = []  # the tasks whose new state the dependents have yet to hear

    def table_for(self, dependency: Dependency) -> dict[tuple[int, str], Dependency]:
        """Return the table in which this dependency belongs."""
        if dependency.kind == "after-each":
            return self.each
        if dependency.position >= 0:
            return self.of_task.setdefault(dependency.position, {})
        return self.of_start if dependency.kind == "after-start" else self.of_job


class Job:
    """An open job: its configuration, the status of each task, and what the scheduler has worked out from those.

    Make one with `kinds.catalog.new_job`. One that is made directly has no `kind`, and is only for reading a stored
    job.
    """

    __slots__ = (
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
        "launched_on",
        "overdue",
        "review_at",
        "siblings",
        "slots",
        "tasks",
        "track",
        "unmet",
        "user",
        "watchers",
    )

    def __init__(self, record: JobRecord, *, saved: bool) -> None:
        self.config = record.config  # what was submitted, with later updates
        self.config_saved = saved  # whether the store has `config` as it is now
        self.id = record.config.id
        self.user = record.config.user  # who submitted it
        # The numbers by which users know its tasks; the core uses positions.
        self.indexes = parse_indexes(record.config.indexes)
        self.tasks = TaskMap(self.indexes.size, record.runs, saved=saved)  # the status of each task
        self.counts: dict[State, int] = {}  # how many tasks are in each state; never holds a zero
        self.groups: dict[int, TaskGroup] = {}  # by the index of their task configuration
        self.depends_on = record.depends_on  # its dependencies on other jobs
        self.unmet: dict[DependencyState, int] = {}  # how many dependencies of the whole job are in each state
        self.watchers: Watchers | None = None  # the dependencies of other jobs on it
        self.kind: Kind  # the rules and state that are particular to its kind
        self.siblings: dict[int, Job] | None = None  # the jobs that count together against max_running, itself included
        self.slots = 0  # how many it has been granted or is nominated for
        self.estimate_seconds: float | None = None  # how long a task takes, going by those that have finished
        self.estimate_weight = 0.0  # how many results that rests on, with older ones counting less
        self.overdue = False  # whether none of its tasks has started for a day
        self.launch_failures: dict[str, int] = {}  # how many, for each worker that has launched none of its tasks
        self.launched_on: set[str] = set()  # the workers that have launched any
        self.track: TrackRecord | None = None  # its results on each worker
        self.has_detours = False  # whether any of its groups avoids a worker after a failure
        self.review_at = inf  # when it should next be checked which workers it avoids
        # By position: how often in a row workers returned it without cause.
        self.handbacks: dict[int, int] | None = None
        for start, stop, status in self.tasks.runs(0, self.tasks.size):
            self.count(start, stop, status, +1)
        for dependency in self.depends_on:
            if dependency.kind != "after-each":
                tally(self.unmet, dependency.dependency_state, 1)
        self.doomed = saved and self.is_doomed()  # the answer of `is_doomed` that its unstarted tasks now reflect

    def group(self, number: int) -> TaskGroup:
        """Return the group of the task configuration with this index, and make it if there is none."""
        if number not in self.groups:
            self.groups[number] = TaskGroup(self, number)
            self.has_detours |= bool(self.groups[number].task_config.avoided)
        return self.groups[number]

    def number_of(self, task_config: TaskConfig) -> int:
        """Return the index of this task configuration, and add it to the job's configuration if it is new."""
        if task_config not in self.config.task_configs:
            self.config.task_configs.append(task_config)
            self.config_saved = False
        return self.config.task_configs.index(task_config)

    def is_in_doubt_on(self, name: str) -> bool:
        """Return whether its tasks have lately failed on this worker, so that it should have no backlog there."""
        return name in self.launch_failures or bool(self.track and self.track.is_doubtful(name))

    def count(self, start: int, stop: int, status: TaskStatus, sign: int) -> None:
        """Add a run of tasks to the counts and to their group's ready tasks or, with a negative sign, remove it."""
        tally(self.counts, status.state, sign * (stop - start))
        if status.is_ready:
            ready = self.group(status.task_config_index).ready
            if sign > 0:
                ready.add(start, stop)
            else:
                ready.remove(start, stop)

    @property
    def finished(self) -> bool:
        """Whether every task has reached a final state, and no more can come."""
        return UNFINISHED.isdisjoint(self.counts) and not self.config.accepting

    @property
    def dependency_state(self) -> DependencyState:
        """The state of an `--after` dependency on this whole job."""
        if not self.finished:
            return DependencyState.PENDING
        return DependencyState.MET if self.counts.keys() <= {State.SUCCEEDED} else DependencyState.BROKEN

    @property
    def awaits_others(self) -> bool:
        """Whether a dependency of the whole job is still pending."""
        return DependencyState.PENDING in self.unmet

    @property
    def at_max_running(self) -> bool:
        """Whether `--max-running` allows it no further slot."""
        return self.config.max_running is not None and self._counted_slots() >= self.config.max_running

    @property
    def over_max_running(self) -> bool:
        """Whether it has more slots than `--max-running` allows, as after that was lowered."""
        return self.config.max_running is not None and self._counted_slots() > self.config.max_running

    @property
    def free_slots(self) -> int:
        """How many more slots its `--max-running` allows."""
        return (self.config.max_running or 0) - self._counted_slots()

    def _counted_slots(self) -> int:
        """Return the slots that count against `--max-running`, which include those of its siblings."""
        return sum(job.slots for job in self.siblings.values()) if self.siblings else self.slots

    def is_doomed(self) -> bool:
        """Return whether its unstarted tasks are to be skipped, because of a broken dependency or `--max-fails`."""
        if DependencyState.BROKEN in self.unmet:
            return True
        limit = self.config.max_fails
        return limit is not None and self.counts.get(State.FAILED, 0) + self.counts.get(State.TIMED_OUT, 0) >= limit

    def reconsidered(self, status: TaskStatus) -> TaskStatus:
        """Return the status, made skipped or restored according to whether the job is doomed."""
        return task_status.reconsidered(status, self.doomed)


K = TypeVar("K")


def tally(counts: dict[K, int], key: K, change: int) -> None:
    """Add `change` to a count, and remove the key when that reaches zero."""
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
