"""The interface through which the core asks a job about everything that depends on its kind.

The kinds themselves are in `core/kinds`. The answers given here are those of a plain array of commands, so a kind
overrides only what is different about it. Placing tasks needs the ledger, which is built on jobs, so the methods for
that are declared in `scheduling.decision.Placer`.
"""

from collections import deque
from collections.abc import Collection
from typing import Literal

from taskyard.model.call_graph import Task as Task
from taskyard.model.command.spec import Ask
from taskyard.model.messages.wire import Ended, Key
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest


class Kind:
    """The rules and the state that are particular to one job's kind. Each job in memory has its own instance."""

    # How a worker runs its tasks.
    runs_as: Literal["command", "call", "replica"] = "command"
    # Its tasks start, stop and run again as one, so they count as started as soon as they are assigned.
    starts_together = False
    # How many tasks must be placed at once, each on another worker.
    tasks_at_once = 1
    # Its tasks are interchangeable, and run until they are stopped. Their run time therefore predicts nothing.
    is_long_running = False
    # Its tasks are the replicas of a service: ordinary commands, for whose end nothing waits.
    is_service = False
    # A Python client adds its tasks and is sent their outcomes, so it has no fixed indexes.
    reports_outcomes = False
    # The arguments and results of its tasks are deleted when it leaves memory.
    discards_values = False
    # A worker may queue more of its tasks than it has slots for.
    allows_backlog = True
    # What to tell a user whose tasks ask for too many CPUs, if `update` cannot lower them.
    advice_for_fewer_cpus: str | None = None
    # The job whose long-running tasks run the tasks of this one, as a context's replicas run calls.
    served_by: int | None = None
    # The jobs that this one serves in that way.
    serves: Collection[int] = ()
    # The task that submitted it, the task that submitted that one, and so on. They lend it their CPUs.
    lineage: tuple[Task, ...] = ()
    # By the name of a worker, the positions of the tasks that became ready with their inputs on that worker.
    near: dict[str, deque[int]] | None = None

    # What its tasks need.

    def task_request(self, request: ResourceRequest) -> ResourceRequest:
        """Return the least that the next task of a group needs for itself, given the group's own request."""
        return request

    def next_request(self, request: ResourceRequest) -> ResourceRequest | None:
        """Return the resources that the next task of a group waits for, with all that must start beside it.

        None means that it waits for a task of the job that serves it to come free.
        """
        return self.task_request(request)

    def request_on_new_worker(self, request: ResourceRequest) -> ResourceRequest:
        """Return what the next task of a group would need on a worker that runs nothing yet."""
        return self.task_request(request)

    def growth_limit(self) -> tuple[int, int] | None:
        """Return any limit of its own on the tasks that new workers could run: whose limit it is, and what is left."""
        return None

    def is_kept_running(self) -> bool:
        """Return whether its tasks stay where they are, however much other work needs their resources."""
        return False

    def explain_free_workers(self, request: ResourceRequest, free: int, ever: int) -> Reason:
        """Say why a group with this request waits, although `free` workers have space now and `ever` could have."""
        return Reason(Code.STARTING, "next in line for resources that are free", 0, "")

    def explain_pause(self) -> tuple[Code, str]:
        """Say why a task that is backing off waits."""
        return Code.BACK_OFF, "pausing after a failure, before the next retry"

    def explain_gate(self, position: int | None) -> str | None:
        """Say what the task at this position waits for, if not for a dependency of its job. None asks about several."""
        return None

    # What may be done to it. A check raises an error that tells the user what to do instead.

    def check_update(self, ask: Ask) -> None:
        """Refuse a change of resources that does not apply to this kind."""

    def check_rerun(self, command: Literal["retry", "requeue"]) -> None:
        """Refuse the command, if its tasks cannot run again in that way."""

    def can_be_restored(self) -> bool:
        """Return whether its skipped tasks could still run, if what they depend on succeeded after all."""
        return True

    def cancel_notice(self, *, has_cancelled: bool) -> str | None:
        """Return what a user should know after `cancel`, if that did more or less than they may expect."""
        return None

    # What has happened to it.

    def on_open(self) -> None:
        """React to the job's entering memory, whether it is new or comes from the store."""

    def on_close(self) -> None:
        """React to the job's leaving memory."""

    def on_change(self) -> None:
        """Bring the job's tasks into line with each other, after any of them has changed."""

    def on_attempt_end(self, end: Ended, *, was_running: bool) -> None:
        """React to the end of an attempt, whose task already has its new status."""

    def on_cancel(self) -> None:
        """React to a user's cancelling some of its tasks."""

    def on_cancel_all(self) -> None:
        """React to a user's cancelling the whole job, before any task is cancelled."""

    def on_client_gone(self) -> None:
        """React to the end of the client that submitted it, or to that client's having finished with it."""

    def on_gpu_lost(self, attempts: Collection[Key]) -> None:
        """React to the withdrawal of a GPU that these attempts use."""

    def on_abort(self) -> None:
        """React to the job's being failed by an internal error."""
