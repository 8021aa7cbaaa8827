"""Carry out `update` on one job: new terms for its tasks that have not started, and a new time limit for the others."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from taskyard.core import pending, queues, steering, time_limits
from taskyard.core.job import Job
from taskyard.core.ledger import Lane
from taskyard.core.yard import Yard
from taskyard.model import api
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.spans import Span
from taskyard.model.spec import terms_of
from taskyard.model.states import UNFINISHED, YET_TO_RUN, State
from taskyard.model.text import plural
from taskyard.model.units import format_duration
from taskyard.model.wire import Key


@dataclass
class Outcome:
    """What an update did to one job."""

    changed: int = 0  # how many tasks
    has_effect: bool = False  # on a task, or on the job as a whole
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class JobUpdate:
    """An update of one job. Making it checks the request and may refuse it; `apply` then cannot fail."""

    def __init__(self, yard: Yard, job: Job, spans: list[Span], request: api.Update, *, by_admin: bool) -> None:
        if request.max_running is not None and job.nodes:
            raise BadInput("the tasks of a --nodes job all run at once. Drop --max-running.")
        self._yard, self._job, self._spans, self._request = yard, job, steering.extent(job, spans), request
        self._revise = steering.revision(yard, job, request, by_admin=by_admin)
        self._new_queue = request.queue if request.queue not in (None, job.plan.queue) else None
        self._started = list(self._started_attempts())
        self._limits = {key: limit for lane, key in self._started if (limit := self._new_limit(lane, key))}

    def _started_attempts(self) -> Iterator[tuple[Lane, Key]]:
        """The attempts that keep their resources. This includes lost ones, which may still be running."""
        takes_terms = steering.takes_new_terms(self._job)
        for sent in pending.with_workers(self._yard, self._job, self._spans):
            if not (takes_terms(sent.standing) or sent.standing.cancel or sent.standing.cancel_unstarted):
                yield from ((sent.assignment.lane, (sent.assignment.id, each)) for each in range(sent.start, sent.stop))

    def _limit_for(self, old_seconds: float | None) -> float | None:
        """The limit of a started task. A queue's max_time binds it after a move, but that queue's default does not."""
        if self._request.time is not None:
            return terms_of(self._request).time_limit_seconds
        if self._new_queue and old_seconds is None:
            return self._yard.settings.queues[self._new_queue].max_time
        return old_seconds

    def _new_limit(self, lane: Lane, key: Key) -> float | None:
        """The attempt's limit, if the update changes it."""
        old = time_limits.of_attempt(lane, key)
        if (new := self._limit_for(old)) is None or new == old or self._has_run_out(lane, key):
            return None
        task = f"task {self._job.id}.{self._job.indexes.index(key[1])}"
        if lane.worker.outdated:
            raise TaskyardError(
                f"{task} runs on worker {lane.worker.name}, whose release cannot change a time limit. "
                "That worker upgrades once its tasks have ended."
            )
        if self._request.time is None and self._age_seconds(lane, key) >= new:
            raise TaskyardError(
                f"{task} has already run for longer than the max_time of queue {self._new_queue}, "
                f"{format_duration(new)}. Use another --queue."
            )
        return new

    def _age_seconds(self, lane: Lane, key: Key) -> float:
        return self._yard.now - lane.running.get(key, self._yard.now)

    def _has_run_out(self, lane: Lane, key: Key) -> bool:
        """Whether the worker is already stopping the attempt at its time limit."""
        limit = time_limits.of_attempt(lane, key)
        return lane.worker.connected and limit is not None and self._age_seconds(lane, key) >= limit

    def apply(self) -> Outcome:
        yard, job, request, plan = self._yard, self._job, self._request, self._job.plan
        before = plan.shown_terms, plan.max_running, plan.queue
        outcome = Outcome()
        self._explain(outcome)
        outcome.changed = steering.update(yard, job, self._spans, self._revise) + self._set_limits()
        if not job.finished or State.SKIPPED in job.counts:
            if request.max_running not in (None, plan.max_running):
                outcome.changed = max(outcome.changed, steering.set_max_running(yard, job, request.max_running or 0))
            if self._new_queue:
                queues.move(yard, job.id, self._new_queue)
                outcome.changed = sum(job.counts.get(state, 0) for state in UNFINISHED | YET_TO_RUN)
        outcome.has_effect = bool(outcome.changed) or before != (plan.shown_terms, plan.max_running, plan.queue)
        return outcome

    def _set_limits(self) -> int:
        yard, job = self._yard, self._job

        def limited(number: int) -> int:
            terms = job.plan.terms[number]
            return job.number_of(replace(terms, time_limit_seconds=self._limit_for(terms.time_limit_seconds)))

        for lane, key in self._started:
            if key in self._limits:
                yard.change(job, [(key[1], key[1] + 1)], lambda old: replace(old, terms=limited(old.terms)))
                time_limits.send(yard, lane, key)
        if self._limits and self._spans == [(0, job.tasks.size)]:
            job.plan.shown_terms = limited(job.plan.shown_terms)
            yard.touch_plan(job)
        return len(self._limits)

    def _explain(self, outcome: Outcome) -> None:
        """Say what the update means for the started tasks, where that may not be what the user expects."""
        job, request, now = self._job, self._request, self._yard.now

        def tasks(count: int) -> str:
            return f"{plural(count, 'task')} of job {job.id}"

        if replace(request, time=None, queue=None, max_running=None) != api.Update() and self._started:
            takes_terms = steering.takes_new_terms(job)
            has_others = job.plan.accepting or any(takes_terms(each) for *_, each in job.tasks.runs_in(self._spans))
            (outcome.notices if has_others else outcome.problems).append(
                f"{tasks(len(self._started))} had already started, and only --time and --queue change a running task."
                f" To change the rest, first run `taskyard requeue --hold {job.id}`."
            )
        if request.time is not None and (late := sum(self._has_run_out(*each) for each in self._started)):
            outcome.problems.append(f"{tasks(late)} had already reached the old time limit, and will be stopped")
        changing = [
            (lane, self._limits[key] - self._age_seconds(lane, key))
            for lane, key in self._started
            if key in self._limits
        ]
        if overdue := sum(left <= 0 for _, left in changing):
            outcome.notices.append(f"the new time limit has already passed for {tasks(overdue)}, which will be stopped")
        if request.time is None and changing:
            outcome.notices.append(f"the max_time of queue {self._new_queue} now limits {tasks(len(changing))}")
        for worker in {lane.worker: None for lane, left in changing if now + left > (lane.worker.ends_at or inf)}:
            ends_in = format_duration(max((worker.ends_at or now) - now, 0))
            outcome.notices.append(f"worker {worker.name} ends in {ends_in}, before the new time limit of job {job.id}")
