"""The states of tasks and workers, and the causes that end an attempt."""

from collections.abc import Mapping
from enum import StrEnum


class State(StrEnum):
    """The state of a task or a job. A job has the first of these that any of its tasks has."""

    RUNNING = "running"
    PAUSED = "paused"  # its processes are frozen until it is released, and it keeps its resources
    WAITING = "waiting"
    HELD = "held"  # it does not start until it is released
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    LOST = "lost"  # its worker went away, and it is not run again
    CANCELLED = "cancelled"
    SKIPPED = "skipped"  # not run, because of a dependency or --max-fails
    SUCCEEDED = "succeeded"


STATES = tuple(State)
STARTED = frozenset({State.RUNNING, State.PAUSED})  # the task has processes
UNSTARTED = frozenset({State.WAITING, State.HELD})
UNFINISHED = STARTED | UNSTARTED
YET_TO_RUN = UNSTARTED | {State.SKIPPED}  # a success upstream restores a skipped task
UNSUCCESSFUL = frozenset(State) - UNFINISHED - {State.SUCCEEDED}


def job_state(counts: Mapping[State, int]) -> State:
    """Return a job's state, given how many of its tasks are in each state."""
    return next((state for state in STATES if counts.get(state)), State.SUCCEEDED)


def in_order(counts: Mapping[State, int]) -> dict[State, int]:
    """Return counts of tasks in the order in which states are shown."""
    return {state: counts[state] for state in STATES if state in counts}


class Cause(StrEnum):
    """Why an attempt ended, apart from its exit status."""

    EXITED = "exited"  # by itself, or by a signal that Taskyard did not send to stop it
    LAUNCH_FAILED = "launch-failed"
    TIME_LIMIT = "time-limit"
    MEMORY_LIMIT = "memory-limit"
    OUT_OF_MEMORY = "out-of-memory"  # its machine was running out, and it was the furthest past its request
    DISK_FULL = "disk-full"
    INPUT_CUT = "input-cut"  # the sender of its piped input went away before the end
    INTERNAL_ERROR = "internal-error"  # a bug in Taskyard, and no fault of the task
    CANCELLED = "cancelled"
    RETIRED = "retired"  # a replica that was no longer needed
    EVICTED = "evicted"  # it was preempted
    REQUEUED = "requeued"
    PEER_ENDED = "peer-ended"  # stopped because another task of its --nodes job ended early
    DIED = "died"  # its worker went away, and its processes are known to have ended
    SILENT = "silent"  # its worker went away, and nothing is known of it


def attempt_state(cause: Cause, exit_code: int | None) -> State:
    """Return the state of an attempt that ended with this cause and exit code."""
    if cause is Cause.EXITED and exit_code == 0:
        return State.SUCCEEDED
    return _STATE_BY_CAUSE.get(cause, State.FAILED)


_STATE_BY_CAUSE = {
    Cause.TIME_LIMIT: State.TIMED_OUT,
    Cause.CANCELLED: State.CANCELLED,
    Cause.RETIRED: State.SUCCEEDED,
    Cause.EVICTED: State.CANCELLED,
    Cause.REQUEUED: State.CANCELLED,
    Cause.PEER_ENDED: State.CANCELLED,
    Cause.DIED: State.LOST,
    Cause.SILENT: State.LOST,
}


class Rerun(StrEnum):
    """The policy of `--rerun`: whether a task runs again after its worker has gone away."""

    NEVER = "never"
    IF_DEAD = "if-dead"  # only if its processes are known to have ended
    ALWAYS = "always"  # even if they may still be running


class WorkerState(StrEnum):
    """The state of a worker. Only a ready one gets new tasks."""

    READY = "ready"
    DRAINING = "draining"  # it finishes the tasks that it has
    DRAINED = "drained"  # it was told to drain, and has no tasks left
    QUARANTINED = "quarantined"  # it keeps failing to launch tasks that other workers can launch
    UPGRADING = "upgrading"  # it runs another release, and restarts as the installed one once its tasks have ended
    RECONNECTING = "reconnecting"  # the server has just started, and has yet to hear from it
    UNREACHABLE = "unreachable"  # its link broke, or it has been silent for too long; its tasks may still run
    STOPPED = "stopped"  # it exited while it was drained
    DEAD = "dead"  # it was killed, and its tasks are known to have ended

    @property
    def is_attached(self) -> bool:
        """Whether a worker in this state has a link to the server."""
        return self not in (WorkerState.RECONNECTING, WorkerState.UNREACHABLE, WorkerState.STOPPED, WorkerState.DEAD)
