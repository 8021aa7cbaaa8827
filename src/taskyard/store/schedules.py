"""Store the schedules of `--every`. A schedule moves on in the same commit that submits its run."""

from collections.abc import Iterator

import msgspec

from taskyard.model.command.spec import JobSpec
from taskyard.model.states import State
from taskyard.model.text import decode_json
from taskyard.model.timing.schedules import Schedule
from taskyard.store.database import Connection, to_json

_decode = msgspec.json.Decoder(Schedule).decode


class ScheduleChanges(msgspec.Struct):
    """The changes to schedules that go into one commit."""

    records: dict[int, Schedule | None] = {}  # by id; None removes one
    specs: dict[int, str] = {}  # what each new one submits, as JSON


def save(db: Connection, changes: ScheduleChanges) -> None:
    """Write the schedules that are new or have changed, and delete those that were removed."""
    for schedule_id, spec in changes.specs.items():
        db.execute("INSERT INTO schedule_specs VALUES (?, ?)", (schedule_id, spec))
    for schedule_id, schedule in changes.records.items():
        if schedule is None:
            db.execute("DELETE FROM schedules WHERE id = ?", (schedule_id,))
            db.execute("DELETE FROM schedule_specs WHERE id = ?", (schedule_id,))
        else:
            db.execute(
                "INSERT INTO schedules VALUES (?, ?, ?, ?)"
                " ON CONFLICT (id) DO UPDATE SET due_at = excluded.due_at, record = excluded.record",
                (schedule_id, schedule.user, None if schedule.paused else schedule.due_at, to_json(schedule)),
            )


def current(db: Connection, unsaved: ScheduleChanges, schedule_id: int) -> Schedule | None:
    """Return a schedule as the present turn has left it, or None if there is none with this id."""
    if schedule_id in unsaved.records:
        return unsaved.records[schedule_id]
    row = db.execute("SELECT record FROM schedules WHERE id = ?", (schedule_id,)).fetchone()
    return _decode(row[0]) if row else None


def spec_of(db: Connection, schedule_id: int) -> JobSpec | None:
    """Read the job that a schedule submits, or return None if the schedule has been removed."""
    row = db.execute("SELECT spec FROM schedule_specs WHERE id = ?", (schedule_id,)).fetchone()
    return decode_json(row[0], JobSpec) if row else None


def due(db: Connection, now: float) -> tuple[list[Schedule], float | None]:
    """Return the schedules whose time has come, longest overdue first, and when the next of the others is due."""
    rows = db.execute("SELECT record FROM schedules WHERE due_at <= ? ORDER BY due_at", (now,)).fetchall()
    (next_at,) = db.execute("SELECT min(due_at) FROM schedules WHERE due_at > ?", (now,)).fetchone()
    return [_decode(record) for (record,) in rows], next_at


def count(db: Connection, user: str) -> int:
    """Count a user's schedules."""
    return int(db.execute("SELECT count(*) FROM schedules WHERE user = ?", (user,)).fetchone()[0])


def ids(db: Connection) -> set[int]:
    """Return the ids of all schedules, which are those of their first runs."""
    return {schedule_id for (schedule_id,) in db.execute("SELECT id FROM schedules")}


def listed(db: Connection) -> Iterator[tuple[Schedule, State]]:
    """Yield every schedule by rising id, with the state of its latest run."""
    for (record,) in db.execute("SELECT record FROM schedules ORDER BY id").fetchall():
        yield (schedule := _decode(record)), last_state(db, schedule)


def last_state(db: Connection, schedule: Schedule) -> State:
    """Read the state of a schedule's latest run."""
    return State(db.execute("SELECT state FROM jobs WHERE id = ?", (schedule.last_job,)).fetchone()[0])


def active(db: Connection, user: str) -> list[Schedule]:
    """List a user's schedules that are not paused."""
    rows = db.execute("SELECT record FROM schedules WHERE user = ? AND due_at IS NOT NULL ORDER BY id", (user,))
    return [_decode(record) for (record,) in rows]
