"""The times at which `--every` is due: at a fixed interval, or by a cron expression in a time zone."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo

from cronsim import CronSim, CronSimError

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_NAME_LENGTH
from taskyard.model.text import quoted
from taskyard.model.timing.moments import zone_named
from taskyard.model.units import parse_duration

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CRON_FIELDS = 5
_SHORTEST_SECONDS = 1
_EXAMPLES = "Give a duration such as 6h, or a cron expression of five fields such as '30 2 * * 1-5'."


@dataclass(frozen=True)
class Interval:
    """Due every so many seconds, whatever the clock on the wall shows."""

    seconds: float

    def first(self, begin_at: float) -> float:
        """Return the first due time of a schedule that begins then."""
        return begin_at

    def around(self, due_at: float, now: float) -> tuple[float, float]:
        """Return the last due time up to `now` and the first after it, given one that has come."""
        latest = due_at + (now - due_at) // self.seconds * self.seconds
        return latest, latest + self.seconds


@dataclass(frozen=True)
class Cron:
    """Due whenever the clock in a time zone matches an expression. Daylight saving is treated as in Debian's cron."""

    expression: str
    zone: tzinfo | None

    def first(self, begin_at: float) -> float:
        """Return the first due time of a schedule that begins then."""
        return next(at for at in self._times(begin_at - 1) if at >= begin_at)

    def around(self, due_at: float, now: float) -> tuple[float, float]:
        """Return the last due time up to `now` and the first after it, given one that has come."""
        # In an hour that the clock repeats, the library may give a time on the wrong side of the start, or miss one.
        latest = max(due_at, next(at for at in self._times(now, reverse=True) if at <= now))
        times = self._times(latest)
        while (following := next(times)) <= now:
            latest = following
        return latest, following

    def _times(self, start: float, *, reverse: bool = False) -> Iterator[float]:
        """Yield the due times after `start`, or those before it, in Unix seconds."""
        for moment in CronSim(self.expression, datetime.fromtimestamp(start, self.zone), reverse=reverse):
            yield moment.timestamp()
        raise BadInput(f"{quoted(self.expression)} matches no day in 50 years. Check its day and month.")


def is_cron(text: str) -> bool:
    """Whether the value of `--every` is meant as a cron expression, and so depends on a time zone."""
    return "*" in text or "@" in text or len(text.split()) >= _CRON_FIELDS


def parse_recurrence(text: str, zone_name: str | None) -> Interval | Cron:
    """Parse the value of `--every`. A cron expression is in the named zone, or else in UTC."""
    if not is_cron(text):
        try:
            seconds = parse_duration(text)
        except BadInput as error:
            raise BadInput(f"{error} Or give a cron expression, such as '30 2 * * *' for 02:30 each day.") from None
        if seconds < _SHORTEST_SECONDS:
            raise BadInput(f"{quoted(text)} is too short. Give {_SHORTEST_SECONDS}s or more.")
        return Interval(seconds)
    expression = _NICKNAMES.get(text.strip().lower(), text)
    if len(expression) > MAX_NAME_LENGTH or len(expression.split()) != _CRON_FIELDS:
        raise BadInput(f"{quoted(text)} is not a recurrence. {_EXAMPLES}")
    try:
        CronSim(expression, datetime.min)
    except CronSimError as error:
        raise BadInput(f"{quoted(text)} is not a cron expression: {str(error).lower()}. {_EXAMPLES}") from None
    return Cron(expression, zone_named(zone_name or "UTC"))
