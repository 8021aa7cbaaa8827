"""Every status that a task can have is stored in the form of release 0.1.0, and comes back unchanged."""

import json

import pytest

from taskyard.model import task_status
from taskyard.model.states import State
from taskyard.model.task_status import (
    Action,
    Assigned,
    CancelledWithGang,
    DependencyState,
    Finished,
    InDoubt,
    Queued,
    Running,
    Skipped,
)
from taskyard.store import task_rows

COUNTS = {"terms": 1, "attempts": 5, "failures": 2, "deaths": 3}
SENT = COUNTS | {"assignment": 7}
OUT = SENT | {"out": True}
FIELDS = 1, 5, 2, 3, 7
PENDING, BROKEN = DependencyState.PENDING, DependencyState.BROKEN

ROWS = [
    ("waiting", {}, Queued()),
    ("waiting", {"gate": "pending"}, Queued(gate=PENDING)),
    ("waiting", SENT, Queued(*FIELDS)),
    ("held", COUNTS | {"held": True, "backing_off": True}, Queued(1, 5, 2, 3, held=True, backing_off=True)),
    ("skipped", {"held": True, "gate": "broken"}, Skipped(held=True, gate=BROKEN)),
    ("skipped", SENT, Skipped(*FIELDS)),
    ("waiting", OUT, Assigned(*FIELDS)),
    ("waiting", OUT | {"held": True}, Assigned(*FIELDS, pending=Action.HOLD)),
    ("waiting", OUT | {"cancel_unstarted": True, "cancel": True}, Assigned(*FIELDS, True, Action.CANCEL_UNSTARTED)),
    (
        "waiting",
        OUT | {"cancel_unstarted": True, "held": True},
        Assigned(*FIELDS, pending=Action.HOLD_AND_CANCEL_UNSTARTED),
    ),
    ("running", OUT, Running(*FIELDS)),
    ("running", OUT | {"requeue": True, "cancel": True}, Running(*FIELDS, True, Action.REQUEUE)),
    ("running", OUT | {"requeue": True, "held": True}, Running(*FIELDS, pending=Action.REQUEUE_AND_HOLD)),
    ("lost", SENT, InDoubt(*FIELDS)),
    ("lost", SENT | {"cancel_unstarted": True}, InDoubt(*FIELDS, pending=Action.CANCEL_UNSTARTED)),
    ("lost", SENT | {"requeue": True, "held": True}, InDoubt(*FIELDS, pending=Action.REQUEUE_AND_HOLD)),
    ("cancelled", SENT | {"cancel": True}, InDoubt(*FIELDS, cancel_requested=True)),
    ("cancelled", SENT | {"with_peers": True, "held": True}, CancelledWithGang(*FIELDS, held=True)),
    ("cancelled", {"with_peers": True, "gate": "pending"}, CancelledWithGang(gate=PENDING)),
    ("cancelled", {"gate": "broken"}, Finished(state=State.CANCELLED, gate=BROKEN)),
    *(
        (state, {"terms": 1, "attempts": 5}, Finished(1, 5, state=State(state)))
        for state in ("succeeded", "failed", "timed-out", "lost", "cancelled")
    ),
]


@pytest.mark.parametrize(("state", "fields", "status"), ROWS)
def test_a_row_of_the_first_release_is_read_and_written_alike(state, fields, status):
    row = {"state": state, **fields}
    assert task_rows.decode(json.dumps(row)) == status
    assert json.loads(task_rows.encode(status)) == row


def test_flags_that_had_ceased_to_apply_are_dropped():
    cancelled = {"state": "cancelled", "held": True, **COUNTS}
    assert task_rows.decode(json.dumps(cancelled)) == Finished(1, 5, state=State.CANCELLED)
    found_running = {"state": "running", "with_peers": True, **OUT}
    assert task_rows.decode(json.dumps(found_running)) == Running(*FIELDS)


def _next_statuses(old):
    """Yield what each transition that can happen to this status makes of it, leaving the counts as they are."""
    yield from (task_status.cancelled(old), task_status.cancelled_if_unstarted(old), task_status.aborted(old))
    yield task_status.back_off_ended(old)
    if old.is_ready:
        yield task_status.assigned(old, 7)
    if old.assignment:
        yield task_status.started(old, 0)
    for flag in (False, True):
        yield task_status.with_hold(old, flag)
        yield task_status.reconsidered(old, flag)
        yield task_status.revived(old, flag, held=old.held)
        yield from (task_status.with_gate(old, flag, gate) for gate in DependencyState)
        if old.assignment:
            yield task_status.given_back(old, flag, 0, 0)
            yield task_status.queued_again(old, flag, 0)
        if isinstance(old, Running):
            yield task_status.requeue_requested(old, flag)
        if old.is_with_worker:
            yield task_status.written_off(old, False, 0, rerun_at_once=flag)
        else:
            yield task_status.cancelled_with_gang(old, restorable=flag)
            yield task_status.restarted_with_gang(old, 0, 0, 0)


def test_every_status_that_transitions_can_reach_survives_the_store():
    unvisited = [Queued(gate=PENDING), task_status.queued_for_retry(Running(), False, 0, 0)]
    seen = set(unvisited)
    while unvisited:
        status = unvisited.pop()
        assert task_rows.decode(task_rows.encode(status)) == status
        new = set(_next_statuses(status)) - seen
        seen |= new
        unvisited += new
    assert {type(each) for each in seen} == set(task_status.TaskStatus.__args__)
    assert {each.pending for each in seen if isinstance(each, InDoubt)} == set(Action)
