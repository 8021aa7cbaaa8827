"""The server's log of what it decided, and why. However busy the cluster is, it writes only so many lines a second."""

import logging
import os
from collections import Counter, deque
from contextlib import suppress
from typing import Literal

from taskyard.core.explain.explainer import Explainer
from taskyard.core.policy.scoring import policy_for
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.configuration.settings import Value
from taskyard.model.records import Attempt, JobChange
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.states import Cause, State, WorkerState
from taskyard.model.text import plural, printable, quoted
from taskyard.model.units import format_duration
from taskyard.model.wire import Assign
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
    def __init__(self, cluster: ClusterState) -> None:
        self._spent: Counter[Subject] = Counter()
        self._left_out: Counter[Subject] = Counter()
        self._seconds = 0
        self._unexplained: deque[tuple[int, float]] = deque(maxlen=BURST_LINES)  # new jobs, and when they came
        self._ended: set[int] = set()  # and are still in memory, for what depends on them
        self._settings = cluster.chosen_settings
        self._reserved_for: int | None = None
        self._cluster, self._roster_seen = cluster, 0
        self._out_of_service: dict[str, WorkerState] = {}

    def _has_capacity(self, subject: Subject) -> bool:
        """Asked before a line is put together, which is what costs."""
        has_capacity = self._spent[subject] < BURST_LINES
        (self._spent if has_capacity else self._left_out)[subject] += 1
        return has_capacity

    def steered(self, user: str, action: str, ids: str, tasks: int) -> None:
        if self._has_capacity("requests"):
            _write(f"{user} asked to {action} {ids[:200]}, which applied to {plural(tasks, 'task')}")

    def submitted(self, job: Job, new: NewJob, now: float) -> None:
        if self._has_capacity("jobs"):
            asks = job.config.task_configs[0].request.describe()
            tasks = "takes calls" if job.config.accepting else f"has {plural(job.tasks.size, 'task')}"
            _write(f"job {job.id} {quoted(new.name)} of {new.user} joined queue {new.queue}; it {tasks} of {asks}")
            self._unexplained.append((job.id, now))

    def placed(self, cluster: ClusterState, worker: str, assign: Assign, waited_seconds: float) -> None:
        if self._has_capacity("jobs"):
            job = cluster.jobs[assign.job]
            policy = policy_for(job.group(job.config.shown_config_index).request, cluster.settings)
            gpus = f" with GPU {', '.join(assign.gpus)}" if assign.gpus else ""
            waited = format_duration(waited_seconds)
            _write(f"job {job.id} starts on {worker}{gpus} after {waited}: its turn came, and there is room ({policy})")

    def attempt_ended(self, cluster: ClusterState, attempt: Attempt) -> None:
        job, position, end = cluster.jobs.get(attempt.job), attempt.key[1], attempt.end
        if not (job and end):
            return
        status = job.tasks.at(position)
        if (end.cause not in _ROUTINE or status.backing_off) and self._has_capacity("tasks"):
            cause = end.detail or (f"exit status {end.exit_code}" if end.cause is Cause.EXITED else end.cause)
            fate = "will run again" if status.state is State.WAITING else f"is now {status.state}"
            task = f"{job.id}.{job.indexes.index(position)}"
            _write(f"task {task} {fate}, as attempt {attempt.number} ended on {attempt.worker}: {cause}")

    def job_changed(self, change: JobChange) -> None:
        is_news = change.runs or change.config  # a retry that is refused opens a job and closes it unchanged
        if change.finished and is_news and change.id not in self._ended and self._has_capacity("jobs"):
            _write(f"job {change.id} ended: {describe_counts(change.counts) or 'it had no task'}")
        (self._ended.add if change.finished and change.open else self._ended.discard)(change.id)

    def configured(self, settings: dict[str, Value]) -> None:
        changed = sorted(key for key in settings | self._settings if settings.get(key) != self._settings.get(key))
        self._settings = settings
        if changed and self._has_capacity("requests"):
            _write(f"settings changed: {', '.join(changed)}")  # not their values, which may hold secrets

    def each_second(self, cluster: ClusterState) -> None:
        self._spent -= Counter(dict.fromkeys(self._spent, LINES_A_SECOND))
        self._seconds += 1
        if self._left_out and self._seconds % 10 == 0:
            _write("left out " + ", ".join(f"{plural(n, 'line')} on {each}" for each, n in self._left_out.items()))
            self._left_out.clear()
        self._explain_waits(cluster)
        self._note_reservation(cluster)
        self._note_workers(cluster)

    def _explain_waits(self, cluster: ClusterState) -> None:
        due: list[Job] = []
        while self._unexplained and self._unexplained[0][1] < cluster.now - 1 and len(due) < LINES_A_SECOND:
            job = cluster.jobs.get(self._unexplained.popleft()[0])
            if job and job.counts.keys() == {State.WAITING} and not job.allocations and self._has_capacity("jobs"):
                due.append(job)
        if due:
            explainer = Explainer(cluster)
            for job in due:
                reasons = explainer.explain(job, [(0, job.tasks.size)]).reasons
                _write(f"job {job.id} waits: {'; '.join(reason.message for reason in reasons)}")

    def _note_reservation(self, cluster: ClusterState) -> None:
        claim = cluster.claim
        if claim and claim.group.job.id != self._reserved_for and self._has_capacity("jobs"):
            names = ", ".join(worker.name for worker in claim.workers[:5])
            _write(f"job {claim.group.job.id} has room reserved on {names}: it is first in line, and does not fit yet")
        self._reserved_for = claim.group.job.id if claim else None

    def _note_workers(self, cluster: ClusterState) -> None:
        """Links write their own lines as workers come and go."""
        roster = cluster.ledger.roster
        for name in roster.since(self._roster_seen if cluster is self._cluster else 0):
            worker, before = cluster.ledger.workers.get(name), self._out_of_service.pop(name, WorkerState.READY)
            if worker and worker.connected:
                if worker.state is not WorkerState.READY:
                    self._out_of_service[name] = worker.state
                if worker.state is not before and self._has_capacity("workers"):
                    _write(f"worker {name} is {worker.state}" + (f": {worker.quarantine}" if worker.quarantine else ""))
        self._cluster, self._roster_seen = cluster, roster.version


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
