"""The server's log of what it decided, and why. However busy the cluster is, it writes only so many lines a second."""

import logging
import os
from collections import Counter, deque
from contextlib import suppress
from typing import Literal

from taskyard.core.scheduler import Scheduler
from taskyard.model.configuration.settings import Value
from taskyard.model.messages.wire import Assign
from taskyard.model.records import Attempt, JobChange
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.text import plural, printable, quoted
from taskyard.model.units import format_duration
from taskyard.store.saving import NewJob
from taskyard.system.home import private

log = logging.getLogger("taskyard")
Subject = Literal["jobs", "tasks", "workers", "requests"]

BURST_LINES = 200  # for each subject, so that a flood of one does not hide the others
LINES_A_SECOND = 5
LARGEST_LOG_BYTES = 10 * 1024 * 1024
_LONGEST_LINE = 1000
_ROUTINE = (Cause.EXITED, Cause.CANCELLED, Cause.RETIRED)


class Decisions:
    """Writes a line to the server's log for each decision, within a rate limit for each subject."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._spent: Counter[Subject] = Counter()  # how much of each subject's burst is used up
        self._left_out: Counter[Subject] = Counter()  # lines, since that was last reported
        self._seconds = 0  # calls of `each_second`
        self._unexplained: deque[tuple[int, float]] = deque(maxlen=BURST_LINES)  # new jobs, and when they came
        self._ended: set[int] = set()  # jobs whose end is logged, and that stay in memory for their dependents
        self._settings = scheduler.chosen_settings()  # as they were last logged
        self._reserved_for: int | None = None  # the job that had the reservation a second ago
        self._scheduler = scheduler  # that `_workers_version` belongs to
        self._workers_version = 0  # up to which the changes of workers have been logged
        self._out_of_service: dict[str, WorkerState] = {}  # connected workers that are not ready

    def _may_write(self, subject: Subject) -> bool:
        """Whether the rate limit allows one more line on this subject. The line is counted either way.

        Ask before putting the line together, since that is what costs.
        """
        if self._spent[subject] >= BURST_LINES:
            self._left_out[subject] += 1
            return False
        self._spent[subject] += 1
        return True

    def requested(self, user: str, action: str, ids: str, tasks: int) -> None:
        """Log a user's request to change jobs, such as a cancel."""
        if self._may_write("requests"):
            _write(f"{user} asked to {action} {ids[:200]}, which applied to {plural(tasks, 'task')}")

    def submitted(self, scheduler: Scheduler, new: NewJob) -> None:
        """Log a new job, and remember to say why if it is still waiting in a second."""
        if self._may_write("jobs"):
            job = scheduler.jobs[new.id]
            asks = job.request.describe()
            open_ended = "runs replicas" if job.is_service else "takes calls"
            tasks = open_ended if job.is_accepting else f"has {plural(job.size, 'task')}"
            _write(f"job {job.id} {quoted(new.name)} of {new.user} joined queue {new.queue}; it {tasks} of {asks}")
            self._unexplained.append((job.id, scheduler.now))

    def placed(self, scheduler: Scheduler, worker: str, assign: Assign, waited_seconds: float) -> None:
        """Log where a job's first task starts, and which policy chose that worker."""
        if self._may_write("jobs"):
            job, policy = assign.job, scheduler.jobs.placement_policy(assign.job)
            gpus = f" with GPU {', '.join(assign.gpus)}" if assign.gpus else ""
            waited = format_duration(waited_seconds)
            _write(f"job {job} starts on {worker}{gpus} after {waited}: its turn came, and it fits there ({policy})")

    def attempt_ended(self, scheduler: Scheduler, attempt: Attempt) -> None:
        """Log the end of an attempt if its cause is unusual, or if its task will be retried."""
        job, position, end = attempt.job, attempt.key[1], attempt.end
        if not (end and job in scheduler.jobs):
            return
        status = scheduler.jobs.status(job, position)
        if (end.cause not in _ROUTINE or status.backing_off) and self._may_write("tasks"):
            cause = end.detail or (f"exit status {end.exit_code}" if end.cause is Cause.EXITED else end.cause)
            fate = "will run again" if status.state is State.WAITING else f"is now {status.state}"
            (index,) = scheduler.jobs.indexes(job, [(position, position + 1)])
            _write(f"task {job}.{index} {fate}, as attempt {attempt.number} ended on {attempt.worker}: {cause}")

    def job_changed(self, change: JobChange) -> None:
        """Log a job's end, once, if this change finishes it."""
        has_changed = change.runs or change.config  # a retry that is refused opens a job and closes it unchanged
        if change.finished and has_changed and change.id not in self._ended and self._may_write("jobs"):
            _write(f"job {change.id} ended: {describe_counts(change.counts) or 'it had no task'}")
        if change.finished and change.open:
            self._ended.add(change.id)
        else:
            self._ended.discard(change.id)

    def configured(self, settings: dict[str, Value]) -> None:
        """Log which settings have changed."""
        changed = sorted(key for key in settings | self._settings if settings.get(key) != self._settings.get(key))
        self._settings = settings
        if changed and self._may_write("requests"):
            _write(f"settings changed: {', '.join(changed)}")  # not their values, which may hold secrets

    def each_second(self, scheduler: Scheduler) -> None:
        """Refill the rate limits, and log the waits, reservations and changes of workers that are new."""
        self._spent -= Counter(dict.fromkeys(self._spent, LINES_A_SECOND))
        self._seconds += 1
        if self._left_out and self._seconds % 10 == 0:
            _write("left out " + ", ".join(f"{plural(n, 'line')} on {each}" for each, n in self._left_out.items()))
            self._left_out.clear()
        self._explain_waits(scheduler)
        self._note_reservation(scheduler)
        self._note_workers(scheduler)

    def _explain_waits(self, scheduler: Scheduler) -> None:
        """Log why new jobs wait, for a few of those that have not started within a second."""
        due: list[int] = []
        jobs = scheduler.jobs
        while self._unexplained and self._unexplained[0][1] < scheduler.now - 1 and len(due) < LINES_A_SECOND:
            job, _ = self._unexplained.popleft()
            is_waiting = job in jobs and jobs.counts(job).keys() == {State.WAITING} and not jobs.workers(job)
            if is_waiting and self._may_write("jobs"):
                due.append(job)
        for job, reasons in scheduler.reasons.of_jobs(due).items():
            _write(f"job {job} waits: {'; '.join(reason.message for reason in reasons)}")

    def _note_reservation(self, scheduler: Scheduler) -> None:
        """Log the job that has the reservation, if it has just got it."""
        job, workers = scheduler.reasons.reservation() or (None, [])
        if job and job != self._reserved_for and self._may_write("jobs"):
            names = ", ".join(workers[:5])
            _write(f"job {job} has resources reserved on {names}: it is first in line, and does not fit yet")
        self._reserved_for = job

    def _note_workers(self, scheduler: Scheduler) -> None:
        """Log the connected workers whose state has changed. Links write their own lines as workers come and go."""
        if scheduler is not self._scheduler:
            self._scheduler, self._workers_version = scheduler, 0
        names, self._workers_version = scheduler.workers.changed_since(self._workers_version)
        for name in names:
            before = self._out_of_service.pop(name, WorkerState.READY)
            if not scheduler.workers.is_connected(name):
                continue
            worker = scheduler.workers[name]
            if worker.state is not WorkerState.READY:
                self._out_of_service[name] = worker.state
            if worker.state is not before and self._may_write("workers"):
                _write(f"worker {name} is {worker.state}" + (f": {worker.quarantine}" if worker.quarantine else ""))


def _write(line: str) -> None:
    """Log one line, cut to a bounded length and with unprintable characters escaped."""
    log.info("%s", printable(line[:_LONGEST_LINE]))


def rotate(path: str) -> None:
    """Start a new log file if stderr is this file, as a background server's is, and it has grown too large.

    The system journal or a terminal needs no rotating.
    """
    with suppress(OSError):  # the disk may be full
        if (status := os.fstat(2)).st_size > LARGEST_LOG_BYTES and os.path.samestat(status, os.stat(path)):
            os.replace(path, f"{path}.1")
            with open(path, "ab", opener=private) as fresh:
                os.dup2(fresh.fileno(), 1)
                os.dup2(fresh.fileno(), 2)
