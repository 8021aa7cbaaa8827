"""A schedule, which submits the same job again and again, and how it moves from one run to the next."""

from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from taskyard.model.command.spec import JobSpec, about
from taskyard.model.states import State

if TYPE_CHECKING:
    from taskyard.model.timing.recurrence import Cron, Interval

DUE_VARIABLE = "TASKYARD_SCHEDULED_AT"


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """A schedule as it is stored, apart from the job that it submits. Times are Unix seconds."""

    id: int  # that of its first run
    user: str
    name: str  # of its jobs
    every: str  # a duration or a cron expression
    timezone: str | None  # of a cron expression
    overlap: bool  # a run may begin while the one before it is unfinished
    by_admin: bool  # an admin made it, so the tasks of its runs may run as root
    token: str  # the digest of the token that made it or last resumed it
    due_at: float  # when the next run is due
    last_job: int  # the id of its latest run
    runs: int = 1  # how many it has submitted
    is_ahead: bool = False  # the run for `due_at` is already submitted, and waits for that time. Only the first can be
    paused: bool = False
    problem: str = ""  # why the latest run could not be submitted

    @property
    def recurrence(self) -> "Interval | Cron":
        """The rule that gives its due times."""
        from taskyard.model.timing.recurrence import parse_recurrence

        return parse_recurrence(self.every, self.timezone)

    def caught_up(self, now: float) -> "Schedule":
        """Return the schedule with its next run after `now`. However many times have passed, they count as one."""
        if self.due_at > now:
            return self
        return replace(self, due_at=self.recurrence.around(self.due_at, now)[1], is_ahead=False)

    def next_run(self, spec: JobSpec, now: float) -> JobSpec:
        """Return the job for the latest time that has come. Its key says which run it is, so it is made only once."""
        due_at, _ = self.recurrence.around(self.due_at, now)
        key = f"schedule {self.id} run {self.runs + 1}"
        return replace(with_due_time(spec, due_at), every=None, overlap=False, begin=None, timezone=None, key=key)


class ScheduleView(msgspec.Struct, kw_only=True):
    """A schedule as the API lists it. Times are Unix seconds."""

    id: int  # that of its first run
    name: str
    user: str
    every: str  # a duration or a cron expression
    timezone: str | None  # of a cron expression
    overlap: bool
    paused: bool
    next_at: float | None  # None while it is paused. It lies in the past while the last run holds the next one back
    runs: int  # how many jobs it has submitted
    last_job: int
    last_state: State
    problem: str | None  # why the latest run could not be submitted


def first_start(spec: JobSpec, now: float) -> float | None:
    """Return the time that `--begin` and `--every` set for a new job, or None if it has neither."""
    if spec.begin is None and spec.every is None:
        return None
    from taskyard.model.timing.moments import parse_moment, zone_named

    with about("--timezone"):
        zone = zone_named(spec.timezone or "UTC")
    with about("--begin"):
        begin_at = now if spec.begin is None else parse_moment(spec.begin, now, zone)
    if spec.every is None:
        return begin_at
    from taskyard.model.timing.recurrence import parse_recurrence

    with about("--every"):
        return parse_recurrence(spec.every, spec.timezone).first(max(begin_at, now))


def with_due_time(spec: JobSpec, due_at: float) -> JobSpec:
    """Return the spec of one run, whose tasks are told the time for which it is due."""
    return replace(spec, task_env=spec.task_env | {DUE_VARIABLE: str(int(due_at))})
