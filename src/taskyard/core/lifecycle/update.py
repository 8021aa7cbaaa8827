"""Carry out `update` on one job: a new config for its unstarted tasks, and a new time limit for the others."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from taskyard.core.lifecycle import begin_times, pending, task_control, time_limits
from taskyard.core.policy import queues
from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Allocation
from taskyard.model import api
from taskyard.model.addressing.spans import Span
from taskyard.model.command.spec import task_config_of
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.messages.wire import Key
from taskyard.model.reporting.booking_words import describe_booking
from taskyard.model.states import UNFINISHED, YET_TO_RUN, State
from taskyard.model.task_status import TaskStatus
from taskyard.model.text import plural
from taskyard.model.timing.calendar import view_of
from taskyard.model.units import format_duration


class UpdateContext(NamedTuple):
    """What the driver knows about an update, besides the request."""

    by_admin: bool = False
    wall_now: float = 0.0  # the Unix time
    begin_at: float | None = None  # the Unix time that the request's `begin` means


class JobUpdate:
    """An update of one job. Making it checks the request and may refuse it; `apply` then cannot fail."""

    def __init__(
        self, cluster: ClusterState, job: Job, spans: list[Span], request: api.Update, context: UpdateContext
    ) -> None:
        if request.max_running is not None and job.kind.starts_together:
            raise BadInput("the tasks of a --nodes job all run at once. Drop --max-running.")
        if context.begin_at is not None:
            begin_times.check_movable(job)
        self._cluster, self._job, self._request = cluster, job, request
        self._by_admin, self._wall_now, self._begin_at = context
        self._spans = task_control.extent(job, spans)
        self._revise = task_control.revision(cluster, job, request, by_admin=self._by_admin)
        self._new_queue = request.queue if request.queue not in (None, job.config.queue) else None
        self._started = list(self._started_attempts())
        # The new time limit of each started attempt whose limit changes.
        self._limits = {key: limit for allocation, key in self._started if (limit := self._new_limit(allocation, key))}

    def _started_attempts(self) -> Iterator[tuple[Allocation, Key]]:
        """Yield the attempts that keep their resources. This includes lost ones, which may still be running."""
        takes_task_config = task_control.takes_new_task_config(self._job)
        for sent in pending.with_workers(self._cluster, self._job, self._spans):
            if not (takes_task_config(sent.status) or sent.status.is_being_cancelled):
                for position in range(sent.start, sent.stop):
                    yield sent.assignment.allocation, (sent.assignment.id, position)

    def _limit_for(self, old_seconds: float | None) -> float | None:
        """Return the time limit that a started task has after the update, given the one that it had.

        A queue's max_time binds it after a move, but that queue's default does not.
        """
        if self._request.time is not None:
            return task_config_of(self._request).time_limit_seconds
        if self._new_queue and old_seconds is None:
            return self._cluster.settings.queues[self._new_queue].max_time
        return old_seconds

    def _new_limit(self, allocation: Allocation, key: Key) -> float | None:
        """Return the attempt's new time limit, or None if it stays. Refuse a change that cannot be made."""
        old = time_limits.of_attempt(allocation, key)
        new = self._limit_for(old)
        if new is None or new == old or self._has_run_out(allocation, key):
            return None
        task = f"task {self._job.id}.{self._job.indexes.index(key[1])}"
        if allocation.worker.outdated:
            raise TaskyardError(
                f"{task} runs on worker {allocation.worker.name}, whose release cannot change a time limit. "
                "That worker upgrades once its tasks have ended."
            )
        if self._request.time is None and self._age_seconds(allocation, key) >= new:
            raise TaskyardError(
                f"{task} has already run for longer than the max_time of queue {self._new_queue}, "
                f"{format_duration(new)}. Use another --queue."
            )
        if old and new > old and not (self._by_admin or bookings.can_be_moved(allocation.group)):
            left = new - self._age_seconds(allocation, key)
            if booking := bookings.met_within(self._cluster, allocation, left):
                booked = describe_booking(view_of(booking, bookings.wall_now(self._cluster)))
                raise TaskyardError(f"{task} would not end in time: {booked}. Give a shorter --time, or ask an admin.")
        return new

    def _age_seconds(self, allocation: Allocation, key: Key) -> float:
        """Return for how long the attempt has run, or 0 if its start is not known."""
        return self._cluster.now - allocation.running.get(key, self._cluster.now)

    def _has_run_out(self, allocation: Allocation, key: Key) -> bool:
        """Whether the worker is already stopping the attempt at its time limit."""
        limit = time_limits.of_attempt(allocation, key)
        return allocation.worker.connected and limit is not None and self._age_seconds(allocation, key) >= limit

    def apply(self, notices: list[str], problems: list[str]) -> tuple[int, bool]:
        """Make the change, and return how many tasks changed and whether anything did.

        What the user may not expect is added to `notices`, and what could not be done to `problems`.
        """
        cluster, job, request, config = self._cluster, self._job, self._request, self._job.config
        before = config.shown_config_index, config.max_running, config.queue
        self._explain(notices, problems)
        changed = task_control.update(cluster, job, self._spans, self._revise) + self._set_limits()
        if not job.finished or State.SKIPPED in job.counts:
            if request.max_running is not None and request.max_running != config.max_running:
                changed = max(changed, task_control.set_max_running(cluster, job, request.max_running))
            if self._new_queue:
                queues.move(cluster, job.id, self._new_queue, self._wall_now)
                changed = sum(job.counts.get(state, 0) for state in UNFINISHED | YET_TO_RUN)
        if self._begin_at is not None:
            changed = max(changed, task_control.set_begin(cluster, job, self._begin_at, self._wall_now))
        return changed, bool(changed) or before != (config.shown_config_index, config.max_running, config.queue)

    def _set_limits(self) -> int:
        """Give the started attempts their new time limits, tell their workers, and return how many changed."""
        cluster, job = self._cluster, self._job

        def limited(index: int) -> int:
            task_config = job.config.task_configs[index]
            limit = self._limit_for(task_config.time_limit_seconds)
            return job.number_of(replace(task_config, time_limit_seconds=limit))

        def rule(old: TaskStatus) -> TaskStatus:
            return replace(old, task_config_index=limited(old.task_config_index))

        for allocation, key in self._started:
            if key in self._limits:
                cluster.change(job, [(key[1], key[1] + 1)], rule)
                time_limits.send(cluster, allocation, key)
        if self._limits and self._spans == [(0, job.tasks.size)]:
            job.config.shown_config_index = limited(job.config.shown_config_index)
            cluster.touch_config(job)
        return len(self._limits)

    def _explain(self, notices: list[str], problems: list[str]) -> None:
        """Say what the update means for the started tasks, where that may not be what the user expects."""
        job, request, now = self._job, self._request, self._cluster.now

        def tasks(count: int) -> str:
            return f"{plural(count, 'task')} of job {job.id}"

        if replace(request, time=None, queue=None, max_running=None) != api.Update() and self._started:
            applies = task_control.takes_new_task_config(job)
            has_others = job.config.accepting or any(applies(each) for *_, each in job.tasks.runs_in(self._spans))
            messages = notices if has_others else problems
            remedy = f"first run `taskyard requeue --hold {job.id}`"
            remedy = "start the service again with the new options" if job.config.service else remedy
            messages.append(
                f"{tasks(len(self._started))} had already started, and only --time and --queue change a running task."
                f" To change the rest, {remedy}."
            )
        if request.time is not None and (late := sum(self._has_run_out(*each) for each in self._started)):
            problems.append(f"{tasks(late)} had already reached the old time limit, and will be stopped")
        limited = (each for each in self._started if each[1] in self._limits)
        changing = [(allocation, self._limits[key] - self._age_seconds(allocation, key)) for allocation, key in limited]
        if overdue := sum(left <= 0 for _, left in changing):
            notices.append(f"the new time limit has already passed for {tasks(overdue)}, which will be stopped")
        if request.time is None and changing:
            notices.append(f"the max_time of queue {self._new_queue} now limits {tasks(len(changing))}")
        outlived = (each.worker for each, left in changing if now + left > (each.worker.ends_at or inf))
        for worker in dict.fromkeys(outlived):
            ends_in = format_duration(max((worker.ends_at or now) - now, 0))
            notices.append(f"worker {worker.name} ends in {ends_in}, before the new time limit of job {job.id}")
