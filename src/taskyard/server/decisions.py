"""The server's log of what it decided, and why. However busy the cluster is, it writes only so many lines a second."""

import logging
import os
from collections import Counter, deque
from contextlib import suppress
from typing import Literal

from taskyard.core.explain import Explainer
from taskyard.core.job import Job
from taskyard.core.policies import policy_for
from taskyard.core.yard import Yard
from taskyard.home import private
from taskyard.model.describing import describe_counts
from taskyard.model.records import Attempt, JobChange
from taskyard.model.settings import Value
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.text import plural, printable, quoted
from taskyard.model.units import format_duration
from taskyard.model.wire import Assign
from taskyard.store.saving import NewJob

log = logging.getLogger("taskyard")
Subject = Literal["jobs", "tasks", "workers", "requests"]

BURST_LINES = 200  # for each subject, so that a flood of one does not hide the others
LINES_A_SECOND = 5
LARGEST_LOG_BYTES = 10 * 1024 * 1024
_LONGEST_LINE = 1000
_ROUTINE = (Cause.EXITED, Cause.CANCELLED, Cause.RETIRED)


class Decisions:
    def __init__(self, yard: Yard) -> None:
        self._spent: Counter[Subject] = Counter()
        self._left_out: Counter[Subject] = Counter()
        self._seconds = 0
        self._unexplained: deque[tuple[int, float]] = deque(maxlen=BURST_LINES)  # new jobs, and when they came
        self._ended: set[int] = set()  # and are still in memory, for what depends on them
        self._settings = yard.chosen_settings
        self._reserved_for: int | None = None
        self._yard, self._roster_seen = yard, 0
        self._out_of_service: dict[str, WorkerState] = {}

    def _has_room(self, subject: Subject) -> bool:
        """Asked before a line is put together, which is what costs."""
        has_room = self._spent[subject] < BURST_LINES
        (self._spent if has_room else self._left_out)[subject] += 1
        return has_room

    def steered(self, user: str, action: str, ids: str, tasks: int) -> None:
        if self._has_room("requests"):
            _write(f"{user} asked to {action} {ids[:200]}, which applied to {plural(tasks, 'task')}")

    def submitted(self, job: Job, new: NewJob, now: float) -> None:
        if self._has_room("jobs"):
            asks = job.plan.terms[0].shape.describe()
            tasks = "takes calls" if job.plan.accepting else f"has {plural(job.tasks.size, 'task')}"
            _write(f"job {job.id} {quoted(new.name)} of {new.user} joined queue {new.queue}; it {tasks} of {asks}")
            self._unexplained.append((job.id, now))

    def placed(self, yard: Yard, worker: str, assign: Assign, waited_seconds: float) -> None:
        if self._has_room("jobs"):
            job = yard.jobs[assign.job]
            policy = policy_for(job.lot(job.plan.shown_terms).shape, yard.settings)
            gpus = f" with GPU {', '.join(assign.gpus)}" if assign.gpus else ""
            waited = format_duration(waited_seconds)
            _write(f"job {job.id} starts on {worker}{gpus} after {waited}: its turn came, and there is room ({policy})")

    def attempt_ended(self, yard: Yard, attempt: Attempt) -> None:
        job, position, end = yard.jobs.get(attempt.job), attempt.key[1], attempt.end
        if not (job and end):
            return
        standing = job.tasks.at(position)
        if (end.cause not in _ROUTINE or standing.backing_off) and self._has_room("tasks"):
            cause = end.detail or (f"exit status {end.exit_code}" if end.cause is Cause.EXITED else end.cause)
            fate = "will run again" if standing.state is State.WAITING else f"is now {standing.state}"
            task = f"{job.id}.{job.indexes.index(position)}"
            _write(f"task {task} {fate}, as attempt {attempt.number} ended on {attempt.worker}: {cause}")

    def job_changed(self, change: JobChange) -> None:
        is_news = change.runs or change.plan  # a retry that is refused opens a job and closes it unchanged
        if change.finished and is_news and change.id not in self._ended and self._has_room("jobs"):
            _write(f"job {change.id} ended: {describe_counts(change.counts) or 'it had no task'}")
        (self._ended.add if change.finished and change.open else self._ended.discard)(change.id)

    def configured(self, settings: dict[str, Value]) -> None:
        changed = sorted(key for key in settings | self._settings if settings.get(key) != self._settings.get(key))
        self._settings = settings
        if changed and self._has_room("requests"):
            _write(f"settings changed: {', '.join(changed)}")  # not their values, which may hold secrets

    def each_second(self, yard: Yard) -> None:
        self._spent -= Counter(dict.fromkeys(self._spent, LINES_A_SECOND))
        self._seconds += 1
        if self._left_out and self._seconds % 10 == 0:
            _write("left out " + ", ".join(f"{plural(n, 'line')} on {each}" for each, n in self._left_out.items()))
            self._left_out.clear()
        self._explain_waits(yard)
        self._note_reservation(yard)
        self._note_workers(yard)

    def _explain_waits(self, yard: Yard) -> None:
        due: list[Job] = []
        while self._unexplained and self._unexplained[0][1] < yard.now - 1 and len(due) < LINES_A_SECOND:
            job = yard.jobs.get(self._unexplained.popleft()[0])
            if job and job.counts.keys() == {State.WAITING} and not job.lanes and self._has_room("jobs"):
                due.append(job)
        if due:
            explainer = Explainer(yard)
            for job in due:
                reasons = explainer.explain(job, [(0, job.tasks.size)]).reasons
                _write(f"job {job.id} waits: {'; '.join(reason.message for reason in reasons)}")

    def _note_reservation(self, yard: Yard) -> None:
        claim = yard.claim
        if claim and claim.lot.job.id != self._reserved_for and self._has_room("jobs"):
            names = ", ".join(worker.name for worker in claim.workers[:5])
            _write(f"job {claim.lot.job.id} has room reserved on {names}: it is first in line, and does not fit yet")
        self._reserved_for = claim.lot.job.id if claim else None

    def _note_workers(self, yard: Yard) -> None:
        """Links write their own lines as workers come and go."""
        roster = yard.ledger.roster
        for name in roster.since(self._roster_seen if yard is self._yard else 0):
            worker, before = yard.ledger.workers.get(name), self._out_of_service.pop(name, WorkerState.READY)
            if worker and worker.connected:
                if worker.state is not WorkerState.READY:
                    self._out_of_service[name] = worker.state
                if worker.state is not before and self._has_room("workers"):
                    _write(f"worker {name} is {worker.state}" + (f": {worker.quarantine}" if worker.quarantine else ""))
        self._yard, self._roster_seen = yard, roster.version


def _write(line: str) -> None:
    log.info("%s", printable(line[:_LONGEST_LINE]))


def rotate(path: str) -> None:
    """Where stderr is this file, as a background server's is. A journal or a terminal sees to itself."""
    with suppress(OSError):  # the disk may be full
        if (status := os.fstat(2)).st_size > LARGEST_LOG_BYTES and os.path.samestat(status, os.stat(path)):
            os.replace(path, f"{path}.1")
            with open(path, "ab", opener=private) as fresh:
                os.dup2(fresh.fileno(), 1)
                os.dup2(fresh.fileno(), 2)
