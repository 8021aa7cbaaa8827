"""The part of `--every` in requests about jobs: a submission makes a schedule, and a cancel does not end one."""

import time

from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import TooLarge
from taskyard.model.job_config import JobConfig
from taskyard.model.limits import MAX_SCHEDULES
from taskyard.model.timing.schedules import Schedule
from taskyard.store import schedules
from taskyard.store.database import Connection
from taskyard.store.schedules import ScheduleChanges


def check_count(db: Connection, user: str) -> None:
    """Refuse one more schedule for a user who has reached the limit."""
    if schedules.count(db, user) >= MAX_SCHEDULES:
        raise TooLarge(f"you have reached the limit of {MAX_SCHEDULES:,} schedules. Remove some, or use an --array.")


def add(changes: ScheduleChanges, spec: JobSpec, spec_json: str, first_run: JobConfig, name: str) -> str:
    """Make the schedule whose first run has just been submitted, and return a notice for its submitter."""
    assert spec.every is not None
    schedule = Schedule(
        id=first_run.id,
        user=first_run.user,
        name=name,
        every=spec.every,
        timezone=spec.timezone,
        overlap=spec.overlap,
        by_admin=first_run.by_admin,
        token=first_run.token,
        due_at=first_run.begin_at,
        last_job=first_run.id,
        is_ahead=True,
    )
    changes.records[schedule.id], changes.specs[schedule.id] = schedule.caught_up(time.time()), spec_json
    return f"this job is the first run of schedule {schedule.id}. `taskyard schedules remove {schedule.id}` ends that."


def cancel_notices(db: Connection, user: str, cancelled: list[int]) -> list[str]:
    """Tell a user who has cancelled runs that their schedules go on."""
    jobs = set(cancelled)
    return [
        f"schedule {each.id} goes on. `taskyard schedules remove {each.id}` ends it."
        for each in schedules.active(db, user)
        if each.id in jobs or each.last_job in jobs
    ]
