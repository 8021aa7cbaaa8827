"""Jobs of Python calls. Such a job stays open to more tasks for as long as its client keeps submitting them."""

from itertools import takewhile
from typing import Literal

from msgspec.structs import replace

from taskyard.core.kinds import call_inputs, locality, replica_eviction
from taskyard.core.kinds.array import ArrayKind
from taskyard.core.lifecycle import task_control
from taskyard.core.scheduling import assigning
from taskyard.core.scheduling.decision import Decision, place_on
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Place, Worker
from taskyard.model import task_status
from taskyard.model.addressing.indexes import Indexes, check_task_count
from taskyard.model.errors import TaskyardError
from taskyard.model.job_config import Calls
from taskyard.model.messages.wire import Ended
from taskyard.model.records import Outcome
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import State


def grow(cluster: ClusterState, job: Job, count: int) -> None:
    """Add this many waiting tasks to the end of an open job."""
    start, config = job.tasks.size, job.config
    check_task_count(start + count)
    config.indexes = f"0-{start + count - 1}"
    job.indexes = Indexes([range(start + count)])
    status = task_status.Queued(config.shown_config_index)
    job.tasks.grow(count, status)
    job.count(start, start + count, status, +1)
    if job.doomed:
        cluster.change(job, [(start, start + count)], job.reconsidered)
    cluster.touch_config(job)


def close(cluster: ClusterState, job: Job) -> None:
    """Take no more tasks into the job, and cancel its calls unless they are detached."""
    if not job.config.accepting:
        return
    job.config.accepting = False
    cluster.touch_config(job)
    if job.config.calls and not job.config.calls.detach:
        task_control.cancel(cluster, job, [(0, job.tasks.size)])


def fail_waiting(cluster: ClusterState, group: TaskGroup, detail: str) -> list[Outcome]:
    """Fail the group's ready calls without running them, and return the outcomes that their client will be sent."""
    outcomes = cluster.effects.changes.outcomes
    first = len(outcomes)
    cluster.change(group.job, list(group.ready), lambda old: task_status.finished(old, State.FAILED))
    for outcome in outcomes[first:]:
        outcome.detail = detail
    return outcomes[first:]


class PythonKind(ArrayKind):
    """What jobs of calls and contexts have in common: a Python client owns them, and only it can run them again."""

    reports_outcomes = True

    def check_rerun(self, command: Literal["retry", "requeue"]) -> None:
        cause = "whose arguments are not kept" if command == "retry" else "which cannot be requeued"
        raise TaskyardError(f"job {self.job.id} is one of Python calls, {cause}. Submit them again.")


class CallKind(PythonKind):
    """A job whose tasks are Python calls. If a task submitted it, it borrows CPUs as a `loans.Borrower`."""

    runs_as = "call"

    def __init__(self, cluster: ClusterState, job: Job) -> None:
        super().__init__(cluster, job)
        assert job.config.calls is not None
        self.rules: Calls = job.config.calls  # the part of the job's configuration that is about calls
        self.discards_values = not self.rules.detach
        self.lineage = (self.rules.parent, *self.rules.elders) if self.rules.parent else ()

    def on_open(self) -> None:
        """Register the job as a borrower, and with the other jobs of its executor, which share its `max_running`."""
        cluster, job = self.cluster, self.job
        if self.lineage:
            cluster.loans.borrowers[job.id] = job
        if self.rules.group and job.config.max_running:
            job.siblings = cluster.calls.executor_jobs.setdefault(self.rules.group, {})
            job.siblings[job.id] = job

    def on_close(self) -> None:
        """Undo what `on_open` registered."""
        cluster, job = self.cluster, self.job
        cluster.loans.borrowers.pop(job.id, None)
        call_inputs.forget_job(cluster, job.id)
        if job.siblings:
            del job.siblings[job.id]
            if not job.siblings:
                del cluster.calls.executor_jobs[self.rules.group]

    def on_change(self) -> None:
        """Pass new outcomes on to the calls that wait for them."""
        cluster = self.cluster
        if cluster.graph.sources:
            call_inputs.settle(cluster)
            if self.job.id in cluster.graph.awaiting_calls and not self.job.config.accepting:
                call_inputs.give_up_on_unsent(cluster, self.job)

    def on_attempt_end(self, end: Ended, *, was_running: bool) -> None:
        """Keep large results for their futures, and remember where they were made."""
        if end.blobs:
            changes = self.cluster.effects.changes
            locality.note_made(self.cluster, end.blobs, changes.attempts[-1].worker)
            for outcome in takewhile(lambda each: each.blobs is end.blobs, reversed(changes.outcomes)):
                call_inputs.hold_for_futures(self.cluster, self.job, outcome)

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Start a call on a worker that has its large inputs or, if none is free, as any other task."""
        if self.near and (worker := locality.nearest_worker(decision, group)):
            places = [place_on(self.cluster, worker, group.request)]
            assigning.start(self.cluster, group, places)
            return places
        return super().place(decision, group)

    def explain_gate(self, position: int | None) -> str | None:
        """Name the calls whose results a call waits for."""
        return call_inputs.awaited(self.cluster, self.job, position)

    def on_client_gone(self) -> None:
        """Close the job to further calls."""
        close(self.cluster, self.job)

    def add_lenders(self, tasks: list[tuple[int, int]]) -> None:
        """Let the job borrow from these tasks too, as if they had submitted it."""
        self.rules.elders += tuple(tasks)
        self.lineage += tuple(tasks)
        self.cluster.touch_config(self.job)

    def check_rerun(self, command: Literal["retry", "requeue"]) -> None:
        """Allow only `retry` of calls that keep their arguments: detached ones that take no context or future."""
        if command == "retry" and self.rules.has_links and self.rules.detach:
            remedy = "Run the program again." if self.rules.resume else 'Submit them again, with resume="NAME".'
            raise TaskyardError(f"the calls of job {self.job.id} took results that are no longer kept. {remedy}")
        if command == "requeue" or self.rules.context or not self.rules.detach:
            super().check_rerun(command)

    def can_be_restored(self) -> bool:
        """Return False once the calls' context has been closed or, unless they are detached, their client has gone."""
        has_context = self.rules.context is None or self.rules.context in self.cluster.replicas.contexts
        return (self.job.config.accepting or self.rules.detach) and has_context

    def request_on(self, group: TaskGroup, worker: Worker) -> ResourceRequest | None:
        """Return what a call needs on its lender's worker, which is just its own request."""
        return group.request

    def gpu_request(self, group: TaskGroup) -> ResourceRequest:
        """Return the request under which a call's GPUs count against the caps, which is its own."""
        return group.request

    def make_space_on(self, group: TaskGroup, worker: Worker, request: ResourceRequest) -> None:
        """Retire idle replicas on the lender's worker, if that lets a call with a loan fit."""
        replica_eviction.make_space(self.cluster, group, replace(request, on=(worker.name,)), borrows=True)

    def start_borrowed(self, group: TaskGroup, place: Place) -> Allocation:
        """Start the group's next call here on borrowed CPUs, and return the allocation that it is in."""
        place = place._replace(borrowed=True)
        assigning.start(self.cluster, group, [place])
        return place.worker.allocations[group, place]
