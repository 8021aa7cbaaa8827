"""A job in the core's memory."""

from math import inf
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from taskyard.core.taskmap import TaskMap
from taskyard.core.track_record import TrackRecord
from taskyard.model.indexes import parse_indexes
from taskyard.model.records import JobRecord, Need, Standing, Verdict
from taskyard.model.resources import Shape, Terms
from taskyard.model.spans import Span, Spans
from taskyard.model.states import UNFINISHED, YET_TO_RUN, State
from taskyard.model.wire import Ended

if TYPE_CHECKING:
    from taskyard.core.ledger import Lane

Rank = tuple[int, int, float, int]  # lower goes first
Turn = tuple[float, ...]  # likewise


class Lot:
    """The tasks of one job that have the same terms."""

    __slots__ = ("holds", "job", "number", "patient_since", "queued", "rank", "ready", "shape", "terms", "turn")

    def __init__(self, job: "Job", number: int) -> None:
        self.job = job
        self.number = number
        self.terms = job.plan.terms[number]
        self.shape = in_queue(self.terms.shape, job.plan.queue)
        self.holds = 0  # how many of its ready tasks have room held for them, while others are evicted
        # What an end of life cut short may fit only a new worker, which the rest of its job must not take from it.
        # The same goes for a task on a detour.
        within_job = -number if self.terms.avoided else number
        self.rank: Rank = (-self.terms.priority, job.id, -self.terms.outlasts_seconds, within_job)
        self.patient_since: float | None = None  # when the time began to run out for its detour
        self.turn: Turn = self.rank  # its place among its user's heads, while it is one
        self.ready = Spans()  # the tasks for which `is_ready` holds
        self.queued = False  # it is in the order, which it is exactly while it wants a slot

    @property
    def expected_seconds(self) -> float | None:
        return self.terms.time_limit_seconds or self.job.estimate_seconds


def in_queue(shape: Shape, queue: str) -> Shape:
    return shape if shape.queue == queue else replace(shape, queue=queue)


class Watchers:
    """The dependencies of other jobs on one job, by what they watch."""

    __slots__ = ("changed", "each", "of_job", "of_start", "of_task", "verdict")

    def __init__(self, verdict: Verdict) -> None:
        self.of_job: dict[tuple[int, str], Need] = {}
        self.of_task: dict[int, dict[tuple[int, str], Need]] = {}
        self.of_start: dict[tuple[int, str], Need] = {}  # of the whole job
        self.each: dict[tuple[int, str], Need] = {}
        self.verdict = verdict  # on the whole job, as `of_job` last heard it
        self.changed: list[Span] = []  # tasks whose verdict the others have yet to hear

    def table_for(self, need: Need) -> dict[tuple[int, str], Need]:
        if need.kind == "after-each":
            return self.each
        if need.position >= 0:
            return self.of_task.setdefault(need.position, {})
        return self.of_start if need.kind == "after-start" else self.of_job


class Job:
    __slots__ = (
        "context",
        "counts",
        "doomed",
        "estimate_seconds",
        "estimate_weight",
        "failed_load",
        "group",
        "handbacks",
        "has_detours",
        "id",
        "indexes",
        "lanes",
        "launch_failures",
        "lots",
        "needs",
        "overdue",
        "plan",
        "plan_saved",
        "review_at",
        "slots",
        "tasks",
        "track",
        "unmet",
        "users",
        "watchers",
    )

    def __init__(self, record: JobRecord, *, saved: bool) -> None:
        self.plan = record.plan
        self.plan_saved = saved
        self.id = record.plan.id
        self.indexes = parse_indexes(record.plan.indexes)
        self.tasks = TaskMap(self.indexes.size, record.runs, saved=saved)
        self.counts: dict[State, int] = {}  # never holds a zero
        self.lots: dict[int, Lot] = {}
        self.needs = record.needs
        self.unmet: dict[Verdict, int] = {}  # how many needs of the whole job are pending, and how many broken
        self.watchers: Watchers | None = None
        self.context: Job | None = None  # of a job of calls
        self.group: dict[int, Job] | None = None  # the jobs that count together against max_running
        self.users: dict[int, Job] = {}  # of a context
        self.failed_load: Ended | None = None  # of a context, until its waiting calls have been told
        self.slots = 0  # granted or held
        self.lanes: dict[int, Lane] = {}
        self.estimate_seconds: float | None = None  # from its finished tasks
        self.estimate_weight = 0.0
        self.overdue = False  # none of its tasks has started for a day
        self.launch_failures: dict[str, int] = {}  # by worker; 0 for good once that worker has launched one
        self.track: TrackRecord | None = None  # its results on each worker
        self.has_detours = False  # whether any of its lots avoids a worker
        self.review_at = inf  # when a detour or a bar next runs out
        self.handbacks: dict[int, int] | None = None  # by position: how often in a row, without cause
        for start, stop, standing in self.tasks.runs(0, self.tasks.size):
            self.count(start, stop, standing, +1)
        for need in self.needs:
            if need.kind != "after-each":
                tally(self.unmet, need.verdict, 1)
        self.doomed = saved and self.is_doomed()  # as its unstarted tasks were last set

    def lot(self, number: int) -> Lot:
        if number not in self.lots:
            self.lots[number] = Lot(self, number)
            self.has_detours |= bool(self.lots[number].terms.avoided)
        return self.lots[number]

    def number_of(self, terms: Terms) -> int:
        """Adds them to the plan if they are new."""
        if terms not in self.plan.terms:
            self.plan.terms.append(terms)
            self.plan_saved = False
        return self.plan.terms.index(terms)

    @property
    def nodes(self) -> int:
        return self.plan.terms[0].shape.nodes

    def is_in_doubt_on(self, name: str) -> bool:
        """Whether its tasks have lately failed on this worker, so that it should have no backlog there."""
        return bool(self.launch_failures.get(name) or (self.track and self.track.is_doubtful(name)))

    def count(self, start: int, stop: int, standing: Standing, sign: int) -> None:
        """Enter a run into, or take it out of, all that is derived from the task map."""
        tally(self.counts, standing.state, sign * (stop - start))
        if is_ready(standing):
            ready = self.lot(standing.terms).ready
            (ready.add if sign > 0 else ready.remove)(start, stop)

    @property
    def finished(self) -> bool:
        return UNFINISHED.isdisjoint(self.counts) and not self.plan.accepting

    @property
    def verdict(self) -> Verdict:
        if not self.finished:
            return Verdict.PENDING
        return Verdict.MET if self.counts.keys() <= {State.SUCCEEDED} else Verdict.BROKEN

    @property
    def awaits_others(self) -> bool:
        return Verdict.PENDING in self.unmet

    @property
    def at_max_running(self) -> bool:
        return self.plan.max_running is not None and self._counted_slots() >= self.plan.max_running

    @property
    def over_max_running(self) -> bool:
        return self.plan.max_running is not None and self._counted_slots() > self.plan.max_running

    @property
    def free_slots(self) -> int:
        """What its --max-running leaves."""
        return (self.plan.max_running or 0) - self._counted_slots()

    def _counted_slots(self) -> int:
        return sum(job.slots for job in self.group.values()) if self.group else self.slots

    def is_doomed(self) -> bool:
        """Whether its unstarted tasks are to be skipped."""
        if Verdict.BROKEN in self.unmet:
            return True
        limit = self.plan.max_fails
        return limit is not None and self.counts.get(State.FAILED, 0) + self.counts.get(State.TIMED_OUT, 0) >= limit

    def at_rest(self, standing: Standing) -> Standing:
        """`standing` for a task that is yet to run and is with no worker: waiting, held or skipped."""
        if self.doomed or standing.gate is Verdict.BROKEN:
            return replace(standing, state=State.SKIPPED, out=False)
        return replace(standing, state=State.HELD if standing.held else State.WAITING, out=False)

    def reconsidered(self, standing: Standing) -> Standing:
        return self.at_rest(standing) if standing.state in YET_TO_RUN and not standing.out else standing


def is_ready(standing: Standing) -> bool:
    """Whether nothing about the task itself keeps it from being placed."""
    return (
        not standing.out and standing.state is State.WAITING and standing.gate is Verdict.MET
    ) and not standing.backing_off


def task_verdict(standing: Standing) -> Verdict:
    if standing.state in UNFINISHED:
        return Verdict.PENDING
    return Verdict.MET if standing.state is State.SUCCEEDED else Verdict.BROKEN


K = TypeVar("K")


def tally(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
