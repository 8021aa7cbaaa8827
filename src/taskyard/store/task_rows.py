"""Convert a task's status to and from the JSON in the `tasks` table, which has one flat form for every status."""

from functools import lru_cache
from typing import Any, cast

import msgspec

from taskyard.model import task_status
from taskyard.model.states import STARTED, YET_TO_RUN, State
from taskyard.model.task_status import Action, CancelledWithGang, DependencyState, FinalState, Finished, TaskStatus

_ACTIONS: dict[tuple[bool, bool, bool], Any] = {action.value: action for action in Action}


class _Row(msgspec.Struct, omit_defaults=True, gc=False):
    """The stored form. Its fields are explained in `model/task_status.py`, and their names must not change."""

    state: State
    task_config_index: int = msgspec.field(default=0, name="terms")
    attempts: int = 0
    failures: int = 0
    deaths: int = 0
    assignment: int = 0
    is_with_worker: bool = msgspec.field(default=False, name="out")
    held: bool = False
    gate: DependencyState = DependencyState.MET
    backing_off: bool = False
    cancel_unstarted: bool = False
    cancel: bool = False
    requeue: bool = False
    with_peers: bool = False
    paused: bool = False


def encode(status: TaskStatus) -> str:
    """Return the JSON that is stored for a status."""
    if isinstance(status, Finished):  # by far the most common
        row = _Row(status.state, status.task_config_index, status.attempts, gate=status.gate)
    else:
        row = _Row(
            status.state,
            status.task_config_index,
            status.attempts,
            status.failures,
            status.deaths,
            status.assignment,
            status.is_with_worker,
            status.held,
            status.gate,
            status.backing_off,
            status.pending.cancels_unstarted,
            status.cancel_requested,
            status.pending.requeues,
            isinstance(status, CancelledWithGang),
            status.paused,
        )
    return msgspec.json.encode(row).decode()


@lru_cache(maxsize=256)  # the rows of a large job repeat a few texts
def decode(text: str) -> TaskStatus:
    """Return the status that a stored row stands for.

    Release 0.1.0 left flags in a row after they had ceased to apply, such as the hold of a cancelled task. Those are
    dropped.
    """
    row = msgspec.json.decode(text, type=_Row)
    common = row.task_config_index, row.attempts, row.failures, row.deaths, row.assignment
    flags = row.held, row.cancel_unstarted, row.requeue
    if row.state in STARTED:
        return task_status.Running(*common, row.cancel, _ACTIONS[flags], row.paused)
    if row.is_with_worker:
        return task_status.Assigned(*common, row.cancel, _ACTIONS[flags])
    if row.state in YET_TO_RUN:
        return task_status.unsent(row.state is State.SKIPPED, *common, row.held, row.backing_off, row.gate)
    if row.state is State.CANCELLED and row.with_peers and not row.cancel:
        return CancelledWithGang(*common, row.held, row.gate)
    if row.assignment:
        return task_status.InDoubt(*common, row.state is State.CANCELLED, _ACTIONS[flags], row.paused)
    return Finished(row.task_config_index, row.attempts, state=cast(FinalState, row.state), gate=row.gate)
