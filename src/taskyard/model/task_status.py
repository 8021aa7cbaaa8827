"""The status of a task, and every transition from one status to another."""

from functools import partial

from msgspec.structs import replace

from taskyard.model.records import DependencyState, TaskStatus
from taskyard.model.states import UNSTARTED, UNSUCCESSFUL, YET_TO_RUN, State

__all__ = ["DependencyState", "TaskStatus"]

Queued = partial(TaskStatus, State.WAITING)


def assigned(old: TaskStatus, assignment: int) -> TaskStatus:
    return replace(old, assignment=assignment, out=True)


def finished(old: TaskStatus, state: State) -> TaskStatus:
    return TaskStatus(state, old.task_config_index, old.attempts)


def _queued(old: TaskStatus, doomed: bool) -> TaskStatus:
    if doomed or old.gate is DependencyState.BROKEN:
        return replace(old, state=State.SKIPPED, out=False)
    return replace(old, state=State.HELD if old.held else State.WAITING, out=False)


def reconsidered(old: TaskStatus, doomed: bool) -> TaskStatus:
    return _queued(old, doomed) if old.state in YET_TO_RUN and not old.out else old


def ends_gang(status: TaskStatus) -> bool:
    return status.state in UNSUCCESSFUL and status.state is not State.SKIPPED and not status.with_peers


def cancelled_with_gang(old: TaskStatus, *, restorable: bool) -> TaskStatus:
    if old.state not in UNSTARTED:
        return old
    return replace(old, state=State.CANCELLED, backing_off=False, with_peers=restorable)


def restarted_with_gang(old: TaskStatus, task_config_index: int, failures: int, deaths: int) -> TaskStatus:
    new = replace(old, task_config_index=task_config_index, failures=failures, deaths=deaths, with_peers=False)
    return _queued(new, False)
