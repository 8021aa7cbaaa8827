"""Play the workers and the clock, so that the real core schedules the waiting jobs in virtual time.

No scheduling rule is repeated here. Every task succeeds, no job arrives, and no worker comes or goes. Services keep
their present size, and their replicas are ready as they start and have no requests to finish.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core import events, handlers
from taskyard.core.forecast.durations import Durations
from taskyard.core.forecast.findings import Findings
from taskyard.core.forecast.handover import Handover
from taskyard.core.kinds import calls, rollout
from taskyard.core.lifecycle import attempts, membership, time_limits
from taskyard.core.scheduling import stepping
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation
from taskyard.model.addressing.spans import positions
from taskyard.model.forecasts import Assumption, Basis, Future, Goal
from taskyard.model.messages import wire
from taskyard.model.records import Outcome
from taskyard.model.states import UNFINISHED, Cause, State
from taskyard.model.task_status import Finished

# These timers only bring on another look at the same state, which every end of a task does too.
_IDLE_TIMERS = ("review", "overdue", "learned stats")
# Other timers repeat too. So after some steps in a row in which no task starts or ends, each step moves the clock at
# least twice as far as the last, and after some more, timers no longer move it. Bookings always keep their times.
_EXACT_IDLE_STEPS, _MOST_IDLE_STEPS = 6, 24
_ANY_RESULT = b"?"  # stands for the value of a call, without which the calls that take it would fail
_BLIND_SECONDS = 60.0  # between the ends of tasks of which nothing is known, which are played only for the order
_MOST_ENDS = 1500  # before a step, as in a turn of the server, so that a run can be cut short among equal ends
_EXACT_TASKS = 100  # a group with no more ready tasks than this is played task by task
_BATCH_PART = 8  # a batch takes at most one part in this many of the time so far, and of its slot's share of the tasks


class _End(NamedTuple):
    """The coming end of an attempt."""

    at: float  # in seconds from the beginning of the run
    serial: int  # keeps equal ends in the order of their starts
    key: wire.Key
    seconds: float  # its run time
    basis: Basis
    cause: Cause = Cause.EXITED
    extra: int = 0  # how many further tasks of its group have run in its slot by then
    alike: Sequence[wire.Key] = ()  # it and the attempts that end like it, which get their entries one after another
    place: int = 0  # its own among those


def run_forward(
    cluster: ClusterState,
    handover: Handover,
    wall_now: float,
    assumption: Assumption,
    goal: Goal,
    is_spent: Callable[[int], bool],
) -> Future:
    """Run the cluster into the future, which leaves it unfit for any other use.

    `is_spent` is given the number of steps and started tasks so far, and says whether to cut the run short.
    """
    return _Run(cluster, wall_now, assumption).until(handover, goal, is_spent)


class _Run:
    """The state of one run."""

    def __init__(self, cluster: ClusterState, wall_now: float, assumption: Assumption) -> None:
        self._cluster = cluster
        self._began, self._wall_began = cluster.now, wall_now  # the beginning, on the core's clock and the wall clock
        self._elapsed = 0.0
        self._last_real_assignment = cluster.last_assignment
        self._assumption = assumption
        self._durations = Durations(cluster, assumption)
        self._findings = Findings(cluster, wall_now)
        self._ends: list[_End] = []  # a heap. Those of which nothing is known are at infinity
        self._serials = count()
        self._batched: dict[TaskGroup, int] = {}  # how many ready tasks running batches stand for
        self._work = 0  # the steps and the started tasks
        self._idle_steps = 0

    def until(self, handover: Handover, goal: Goal, is_spent: Callable[[int], bool]) -> Future:
        """Move the clock from event to event, until the goal is reached or nothing more can happen."""
        cluster, findings = self._cluster, self._findings
        for service in cluster.services.by_name.values():
            service.needed_until = dict.fromkeys(service.needed_until, inf)
        for allocation, keys in handover:
            self._start(allocation, keys[0], keys)
        rollout.note_load(cluster, {}, {})
        handlers.handle(cluster, events.WallClock(self._wall_began), None)
        while True:
            self._step()
            if findings.has_met(goal):
                return findings.future(is_cut_short=False)
            if is_spent(self._work):
                gives_places = self._assumption is Assumption.LIKELY and (goal.job is None or goal.with_end)
                return findings.future(is_cut_short=True, with_rest=gives_places)
            if not self._advance() or self._elapsed > goal.seconds:
                return findings.future(is_cut_short=False)

    def _step(self) -> None:
        """Let the core take a step, and carry out its orders."""
        cluster = self._cluster
        self._work += 1
        self._idle_steps += 1
        effects = stepping.step(cluster)
        for _, order in effects.messages:
            if isinstance(order, wire.Assign):
                for position in positions(order.spans):
                    self._start(cluster.ledger.assignments[order.id].allocation, (order.id, position))
            elif isinstance(order, wire.Recall) and order.stop:
                for position in positions(order.spans):
                    self._stop((order.assignment, position), order.cause)
        for change in effects.changes.jobs:
            if change.finished:
                self._findings.note_end(change.id, self._elapsed)
        drains = (drain for service in cluster.services.by_name.values() for drain in service.draining.values())
        if not all(drain.is_known for drain in drains):
            rollout.note_load(cluster, {}, {})
        for timer in _IDLE_TIMERS:
            cluster.timers.cancel(timer)

    def _start(self, allocation: Allocation, key: wire.Key, alike: Sequence[wire.Key] = ()) -> None:
        """Start an attempt unless it runs already, and schedule its end. It may be the first of several `alike`."""
        cluster, job = self._cluster, allocation.job
        self._work += len(alike) or 1
        self._idle_steps = 0
        status = job.tasks.at(key[1])
        if key not in allocation.running:
            if status.state is State.WAITING and key[0] <= self._last_real_assignment:
                self._findings.note_starting(job)
            elif status.state is State.WAITING:
                self._findings.note_start(job, key[1], self._elapsed)
            attempts.started(cluster, cluster.ledger.assignments[key[0]], wire.Started(key, 0.0))
        if job.kind.is_service:
            name = allocation.worker.name
            rollout.note_ready(cluster, name, {key, *cluster.services.ready.get(name, ())})
        age_seconds, limit = cluster.now - allocation.running[key], time_limits.of_attempt(allocation, key)
        seconds, basis = self._durations.of_attempt(job, limit, age_seconds, is_paused=status.paused)
        if status.cancel_requested or status.pending.requeues or key in allocation.stopping:
            self._stop(key, Cause.CANCELLED if status.cancel_requested else Cause.EVICTED)
        elif not job.kind.is_long_running:
            extra = self._batch_for(allocation.group, seconds)
            at = self._elapsed + seconds * (1 + extra) - age_seconds
            heappush(self._ends, _End(at, next(self._serials), key, seconds, basis, Cause.EXITED, extra, alike))

    def _batch_for(self, group: TaskGroup, seconds: float) -> int:
        """Return how many further tasks are to follow one that starts, in the same slot and without a step between.

        Batches grow with the time that has passed, so the steps grow only with the logarithm of an array's size.
        """
        left = group.ready.count - self._batched.get(group, 0)
        if left <= _EXACT_TASKS:
            return 0
        extra = int(min(self._elapsed / seconds, left / group.job.slots) / _BATCH_PART)
        self._batched[group] = self._batched.get(group, 0) + extra
        return extra

    def _stop(self, key: wire.Key, cause: Cause) -> None:
        """Have an attempt end at once."""
        heappush(self._ends, _End(self._elapsed, next(self._serials), key, 0.0, Basis.STOPPING, cause))

    def _advance(self) -> bool:
        """Move the clock to the next event, and tell the core of it. Return False if there is none."""
        cluster, ends = self._cluster, self._ends
        while ends and not cluster.ledger.assignment_of(ends[0].key):
            self._pop_end()
        timer, basis = self._next_timer()
        timer_at = timer - self._began
        begin_time = cluster.begin_times[0][0] if cluster.begin_times else inf
        begin_at = begin_time - self._wall_began
        # A job may wait for a task that has just started, and a service for its replica.
        is_due = cluster.services.by_name and cluster.services.is_due
        if is_due or any(job.watchers for job in cluster.changed_jobs.values()):
            timer, timer_at, basis = cluster.now, self._elapsed, Basis.TIMER
        at = min(ends[0].at if ends else inf, timer_at, begin_at)
        if at == inf:
            if not ends:
                return False
            at = self._elapsed + _BLIND_SECONDS
            heappush(ends, self._pop_end()._replace(at=at, seconds=_BLIND_SECONDS))
        if at > self._elapsed:
            self._elapsed = at
            self._findings.note_cause(Basis.BEGIN if at == begin_at else basis, 0, at)
        now = timer if at == timer_at else self._began + at  # so that no rounding misses it
        stepping.advance(cluster, max(cluster.now, now))
        if at >= begin_at or (at == timer_at and basis is Basis.BOOKING):
            self._idle_steps = 0
        if at >= begin_at:
            handlers.handle(cluster, events.WallClock(begin_time), None)
        for _ in range(_MOST_ENDS):
            if not ends or ends[0].at > self._elapsed:
                break
            self._end(self._pop_end())
        return True

    def _pop_end(self) -> _End:
        """Take the first end out of the heap, and leave in its place the next attempt that ends like it."""
        end = heappop(self._ends)
        if (place := end.place + 1) >= len(end.alike):
            return end
        heappush(self._ends, end._replace(key=end.alike[place], place=place))
        return end._replace(alike=())

    def _next_timer(self) -> tuple[float, Basis]:
        """Return the time on the core's clock of the next step for timers, which may be infinite, and its kind."""
        cluster = self._cluster
        cluster.timers.drop_outdated()
        at, booking_at = cluster.timers.next_at(), cluster.timers.time_of("bookings")
        if at is None or self._idle_steps >= _MOST_IDLE_STEPS:
            at = inf
        elif self._idle_steps > _EXACT_IDLE_STEPS and at > cluster.now:
            at = max(at, cluster.now + 2 ** (self._idle_steps - _EXACT_IDLE_STEPS))
        return (booking_at, Basis.BOOKING) if booking_at is not None and booking_at <= at else (at, Basis.TIMER)

    def _end(self, end: _End) -> None:
        """End an attempt with the rest of its batch, unless it was stopped earlier."""
        cluster = self._cluster
        if not (assignment := cluster.ledger.assignment_of(end.key)):
            return
        self._idle_steps = 0
        allocation = assignment.allocation
        self._findings.note_cause(end.basis, allocation.job.id, self._elapsed)
        outcomes = cluster.effects.changes.outcomes
        first_new = len(outcomes)
        if end.extra:
            self._finish_ready(allocation.group, end.extra)
        attempts.ended(cluster, assignment, wire.Ended(end.key, end.cause, 0.0, 0.0, 0, seconds=end.seconds))
        if allocation.job.kind.runs_as == "call":
            self._play_client(allocation.job, outcomes[first_new:])
        self._relieve(allocation)

    def _play_client(self, job: Job, outcomes: list[Outcome]) -> None:
        """Give ended calls the results that other calls may wait for, and close their job after its last call."""
        for outcome in outcomes:
            outcome.values = [_ANY_RESULT]
        if UNFINISHED.isdisjoint(job.counts):
            calls.close(self._cluster, job)

    def _finish_ready(self, group: TaskGroup, tasks: int) -> None:
        """Let the group's first ready tasks succeed without an attempt of their own."""
        self._batched[group] -= tasks
        while tasks and group.ready:
            start, stop = group.ready.first()
            stop = min(stop, start + tasks)
            self._cluster.change(group.job, [(start, stop)], lambda _: Finished(group.number, 1, state=State.SUCCEEDED))
            tasks -= stop - start

    def _relieve(self, allocation: Allocation) -> None:
        """Take an ended task's memory out of what its machine measures, where it would count as another program's."""
        freed = dict(allocation.gpus)
        for worker in self._cluster.ledger.sharers(allocation.capacity, freed):
            if (load := worker.load) is None:
                continue
            is_short = load.memory_percent >= self._cluster.settings.max_memory_percent
            if is_short or not freed.keys().isdisjoint(load.gpu_used_bytes):
                used = {uuid: size for uuid, size in load.gpu_used_bytes.items() if uuid not in freed}
                load = replace(load, memory_percent=0 if is_short else load.memory_percent, gpu_used_bytes=used)
                membership.update_load(self._cluster, worker, load)
