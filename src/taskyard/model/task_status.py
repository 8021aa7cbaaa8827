"""The status of a task, and every transition from one status to another.

A task normally goes from `Queued` to `Assigned`, `Running` and `Finished`, and back to `Queued` for a retry. It is
`InDoubt` while its worker is silent, and `CancelledWithGang` while another task of its --nodes job is. A task that
would be queued is `Skipped` for as long as a dependency or --max-fails rules it out.

A status is immutable, and a transition is a pure function that returns the next one. The rules that choose among the
transitions are in `core/lifecycle`. Where one takes `doomed`, that says whether the task's job skips all its unstarted
tasks, because a dependency is broken or --max-fails is reached.
"""

from enum import Enum, StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from taskyard.model.states import UNFINISHED, UNSTARTED, State


class DependencyState(StrEnum):
    """Whether a dependency is met, may yet be met, or cannot be met unless its parent runs again."""

    MET = "met"
    PENDING = "pending"
    BROKEN = "broken"


class Action(Enum):
    """What a user has asked for that takes effect only when a worker returns the task."""

    NONE = False, False, False
    HOLD = True, False, False
    CANCEL_UNSTARTED = False, True, False  # `cancel --waiting`, which lapses if the task turns out to have started
    HOLD_AND_CANCEL_UNSTARTED = True, True, False
    REQUEUE = False, False, True  # wait again, however this attempt ends
    REQUEUE_AND_HOLD = True, False, True

    def __init__(self, holds: bool, cancels_unstarted: bool, requeues: bool) -> None:
        self.holds = holds
        self.cancels_unstarted = cancels_unstarted
        self.requeues = requeues


FinalState = Literal[State.SUCCEEDED, State.FAILED, State.TIMED_OUT, State.LOST, State.CANCELLED]


class _Status(Struct, frozen=True, gc=False):
    """What can be read from any status. A status that lacks one of these fields has the constant given here."""

    task_config_index: int = 0  # into its job's `task_configs`
    attempts: int = 0  # how many have begun

    failures = 0  # how many of them count against --retries
    deaths = 0  # how many of them count against the rerun limit
    assignment = 0  # the id under which its latest attempt was sent, until that attempt's end is known
    gate = DependencyState.MET  # the dependency on its own parent task, under --after-each
    backing_off = False  # it is pausing before a retry
    pending = Action.NONE
    cancel_requested = False  # its attempt is to be stopped for good, whatever else is pending
    paused = False  # its attempt is to be frozen
    is_with_worker = False  # its attempt is with a worker that has not been written off

    @property
    def held(self) -> bool:
        """Whether the task is held, or will be once it is queued again."""
        return self.pending.holds

    @property
    def is_ready(self) -> bool:
        """Whether nothing about the task itself keeps it from being placed."""
        return False

    @property
    def is_being_cancelled(self) -> bool:
        """Whether a `cancel`, with or without --waiting, awaits the worker's answer."""
        return self.cancel_requested or self.pending.cancels_unstarted


class _Unsent(_Status, frozen=True, gc=False):
    """The fields of a task that has yet to run, or to run again, and that no worker is counted on for."""

    failures: int = 0
    deaths: int = 0
    assignment: int = 0  # only under --rerun always, which does not wait to learn what a silent worker did
    held: bool = False
    backing_off: bool = False


class Queued(_Unsent, frozen=True, gc=False):
    """A task that waits for a worker, or is held."""

    gate: Literal[DependencyState.MET, DependencyState.PENDING] = DependencyState.MET

    @property
    def state(self) -> Literal[State.HELD, State.WAITING]:
        return State.HELD if self.held else State.WAITING

    @property
    def is_ready(self) -> bool:
        return not (self.held or self.backing_off) and self.gate is DependencyState.MET


class Skipped(_Unsent, frozen=True, gc=False):
    """A task that is ruled out by its gate or by its job. A later success upstream makes it `Queued` again."""

    gate: DependencyState = DependencyState.MET

    state = State.SKIPPED


class _Sent(_Status, frozen=True, gc=False):
    """The fields of a task whose latest attempt was sent to a worker, and has no known end."""

    failures: int = 0
    deaths: int = 0
    assignment: int = 0
    cancel_requested: bool = False


class Assigned(_Sent, frozen=True, gc=False):
    """A task that was sent to a worker, which has not reported its start. Users still see it as waiting."""

    pending: Literal[Action.NONE, Action.HOLD, Action.CANCEL_UNSTARTED, Action.HOLD_AND_CANCEL_UNSTARTED] = Action.NONE

    state = State.WAITING
    is_with_worker = True


class Running(_Sent, frozen=True, gc=False):
    """A task whose worker has reported its start."""

    pending: Literal[Action.NONE, Action.REQUEUE, Action.REQUEUE_AND_HOLD] = Action.NONE
    paused: bool = False

    is_with_worker = True

    @property
    def state(self) -> Literal[State.RUNNING, State.PAUSED]:
        return State.PAUSED if self.paused else State.RUNNING


class InDoubt(_Sent, frozen=True, gc=False):
    """A task whose worker has been silent for `lost_after`. It counts as ended, but may yet be found running."""

    pending: Action = Action.NONE
    paused: bool = False  # it is paused again if it is found running

    @property
    def state(self) -> Literal[State.CANCELLED, State.LOST]:
        return State.CANCELLED if self.cancel_requested else State.LOST


class CancelledWithGang(_Status, frozen=True, gc=False):
    """A task of a --nodes job that is cancelled only because another did not succeed, and comes back if that does."""

    failures: int = 0
    deaths: int = 0
    assignment: int = 0  # as in `Queued`
    held: bool = False
    gate: DependencyState = DependencyState.MET

    state = State.CANCELLED


class Finished(_Status, frozen=True, gc=False, kw_only=True):
    """A task that has ended for certain, and runs again only if a user asks."""

    state: FinalState
    gate: DependencyState = DependencyState.MET  # kept up to date in case of a `retry`


Unsent = Queued | Skipped
TaskStatus = Queued | Skipped | Assigned | Running | InDoubt | CancelledWithGang | Finished


def unsent(
    doomed: bool,
    task_config_index: int = 0,
    attempts: int = 0,
    failures: int = 0,
    deaths: int = 0,
    assignment: int = 0,
    held: bool = False,
    backing_off: bool = False,
    gate: DependencyState = DependencyState.MET,
) -> Unsent:
    """Return the status of a task that has yet to run: `Skipped` if its job or its gate rules it out, or `Queued`."""
    if doomed or gate is DependencyState.BROKEN:
        return Skipped(task_config_index, attempts, failures, deaths, assignment, held, backing_off, gate)
    return Queued(task_config_index, attempts, failures, deaths, assignment, held, backing_off, gate)


# The course of an attempt.


def assigned(old: TaskStatus, assignment: int) -> Assigned:
    """Return the status of a ready task once it is sent to a worker."""
    return Assigned(old.task_config_index, old.attempts, old.failures, old.deaths, assignment)


def started(old: TaskStatus, attempts: int) -> Running:
    """Return the status of a task that is found running. It is too late for a hold or a `cancel --waiting`."""
    new = Running(old.task_config_index, attempts, old.failures, old.deaths, old.assignment, old.cancel_requested)
    if old.paused:
        return replace(new, paused=True)
    return replace(new, pending=old.pending) if old.pending.requeues else new


def finished(old: TaskStatus, state: FinalState) -> Finished:
    """Return the status of a task that ends in this state without another attempt."""
    return Finished(old.task_config_index, old.attempts, state=state, gate=old.gate)


def queued_again(old: TaskStatus, doomed: bool, attempts: int, *, deaths: int = 0) -> Unsent:
    """Return the status of a task that can run again at once. `deaths` is how many reruns that uses up."""
    return unsent(doomed, old.task_config_index, attempts, old.failures, old.deaths + deaths, held=old.held)


def queued_for_retry(old: TaskStatus, doomed: bool, attempts: int, task_config_index: int) -> Unsent:
    """Return the status of a task that has failed, uses up a retry, and pauses before it runs again."""
    return unsent(doomed, task_config_index, attempts, old.failures + 1, old.deaths, held=old.held, backing_off=True)


def back_off_ended(old: TaskStatus) -> TaskStatus:
    """Return the status of a task once its pause before a retry, if it has one, is over."""
    return replace(old, backing_off=False) if old.backing_off else old


def given_back(old: TaskStatus, doomed: bool, attempts: int, task_config_index: int) -> Unsent | Finished:
    """Return the status of a task whose latest attempt never ran. It uses up no retry and no rerun."""
    if old.is_being_cancelled:
        return Finished(old.task_config_index, attempts, state=State.CANCELLED)
    return unsent(doomed, task_config_index, attempts, old.failures, old.deaths, held=old.held)


def written_off(old: TaskStatus, doomed: bool, attempts: int, *, rerun_at_once: bool) -> Unsent | InDoubt:
    """Return the status of a task whose worker has been silent for too long."""
    kept = old.task_config_index, attempts, old.failures, old.deaths, old.assignment
    if rerun_at_once and not old.is_being_cancelled:
        return unsent(doomed, *kept, held=old.held)
    return InDoubt(*kept, old.cancel_requested, old.pending, old.paused)


def aborted(old: TaskStatus) -> TaskStatus:
    """Return the status of a task whose job has failed on an internal error, and whose attempts are forgotten."""
    if old.state in UNFINISHED:
        return finished(old, State.FAILED)
    if isinstance(old, InDoubt):
        return finished(old, old.state)
    return replace(old, assignment=0) if old.assignment else old


# Requests from users. Each leaves a task to which it does not apply as it is.


def cancelled(old: TaskStatus) -> TaskStatus:
    """Return the status after `cancel`. A task that is with a worker goes on until that worker answers."""
    if isinstance(old, Assigned | Running):
        return replace(with_pause(old, False), cancel_requested=True)
    may_yet_run = old.state in UNSTARTED or (isinstance(old, InDoubt) and not old.cancel_requested)
    if not may_yet_run:
        return old
    if old.assignment:  # it may yet be found running
        return InDoubt(old.task_config_index, old.attempts, assignment=old.assignment, cancel_requested=True)
    return finished(old, State.CANCELLED)


def cancelled_if_unstarted(old: TaskStatus) -> TaskStatus:
    """Return the status after `cancel --waiting`."""
    if isinstance(old, Assigned):
        return replace(old, pending=Action.HOLD_AND_CANCEL_UNSTARTED if old.held else Action.CANCEL_UNSTARTED)
    return cancelled(old) if old.state in UNSTARTED else old


def with_hold(old: TaskStatus, held: bool) -> TaskStatus:
    """Return the status after `hold` or `release`.

    A skipped task is released too, or it would be held again once it is restored.
    """
    if old.is_being_cancelled:
        return old
    if isinstance(old, Queued) or (isinstance(old, Skipped) and not held):
        return replace(old, held=held)
    if isinstance(old, Assigned) or old.pending is Action.HOLD:  # the latter if its worker has gone silent since
        return replace(old, pending=Action.HOLD if held else Action.NONE)
    return requeue_requested(old, held) if old.pending.requeues else old


def requeue_requested(old: TaskStatus, held: bool) -> TaskStatus:
    """Return the status of a started task that is to wait again once its worker has stopped it."""
    if old.cancel_requested:
        return old
    return replace(with_pause(old, False), pending=Action.REQUEUE_AND_HOLD if held else Action.REQUEUE)


def with_pause(old: TaskStatus, paused: bool) -> TaskStatus:
    """Return the status after `pause` or `release`. A task that is being stopped runs, so that it can clean up."""
    if not paused:
        return replace(old, paused=False) if old.paused else old
    may_pause = isinstance(old, Running) and not (old.cancel_requested or old.pending.requeues)
    return replace(old, paused=True) if may_pause else old


def revived(old: TaskStatus, doomed: bool, *, held: bool) -> Unsent:
    """Return the status of an ended task after `retry` or `requeue`, with a fresh count of retries and reruns."""
    return unsent(doomed, old.task_config_index, old.attempts, held=held, gate=old.gate)


# Changes that follow from other tasks.


def reconsidered(old: TaskStatus, doomed: bool) -> TaskStatus:
    """Return the status with a queued task skipped or restored, as its job and its gate now require."""
    return unsent(doomed, *astuple(old)) if isinstance(old, _Unsent) else old


def with_gate(old: TaskStatus, doomed: bool, gate: DependencyState) -> TaskStatus:
    """Return the status after a change in the task's --after-each parent. A gate that was met stays met."""
    return old if old.gate is DependencyState.MET else reconsidered(replace(old, gate=gate), doomed)


def ends_gang(status: TaskStatus) -> bool:
    """Whether this task has ended without success on its own account, so that its --nodes job cannot go on."""
    return isinstance(status, Finished | InDoubt) and status.state is not State.SUCCEEDED


def cancelled_with_gang(old: TaskStatus, *, restorable: bool) -> TaskStatus:
    """Return the status of a task whose --nodes job cannot go on. Only one that waits or is held changes.

    It is `restorable` if a task that was lost may turn out to be dead and run again, since its peers must then too.
    """
    if old.state not in UNSTARTED:
        return old
    if not restorable:
        return finished(old, State.CANCELLED)
    return CancelledWithGang(
        old.task_config_index, old.attempts, old.failures, old.deaths, old.assignment, old.held, old.gate
    )


def restarted_with_gang(old: TaskStatus, task_config_index: int, failures: int, deaths: int) -> Unsent:
    """Return the status of a task whose --nodes job starts over. All its tasks get the same config and counts."""
    kept = old.assignment, old.held, old.backing_off, old.gate
    return unsent(False, task_config_index, old.attempts, failures, deaths, *kept)
