"""Parse a point in time as users write it: `now`, `2h`, `22:00`, `tomorrow 9:00` or `2027-03-01 22:00`."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_DURATION_SECONDS
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration

_CLOCK = re.compile(r"(?:(today|tomorrow) +)?([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?|(tomorrow)")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T].{1,40})?")


def zone_named(name: str | None) -> tzinfo | None:
    """Return the time zone with this IANA name. None stands for the zone of this process, here and in the result."""
    if name is None:
        return None
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise BadInput(f"{quoted(name)} is not a time zone. Write it like Europe/Berlin or UTC.") from None


def parse_moment(text: str, now: float, zone: tzinfo | None = None, *, after: float | None = None) -> float:
    """Parse a point in time into Unix seconds, given the present time and the writer's zone.

    A duration counts from now, and a time of day means the next time that the clock shows it. A time that daylight
    saving repeats means its first occurrence, and one that it skips is moved on by the length of the gap.
    For the end of a period, `after` is its start, and a time of day means the next such time from then.
    """
    plain = text.strip()
    try:
        if is_relative(plain):
            return now if plain.lower() == "now" else now + parse_duration(plain)
        if clock := _CLOCK.fullmatch(plain.lower()):
            names_a_day = clock[1] or clock[5]
            return _on_the_clock(clock, now if after is None or names_a_day else after, zone)
        if _DATE.fullmatch(plain):
            written = datetime.fromisoformat(plain)
            at = (written if written.tzinfo else written.replace(tzinfo=zone)).timestamp()
            if abs(at - now) <= MAX_DURATION_SECONDS:
                return at
            raise BadInput(f"{quoted(text)} is past the limit of 100 years from now. Check the year.")
    except BadInput:
        raise
    except (ValueError, OverflowError, OSError):
        pass
    raise BadInput(f"{quoted(text)} is not a time. Write it like 22:00, 2h, 'tomorrow 9:00' or '2027-03-01 22:00'.")


def is_relative(text: str) -> bool:
    """Whether the text is `now` or has the form of a duration, so that it means the same in every time zone."""
    return re.fullmatch(r"now|[0-9.][0-9. wdhms]*", text.strip().lower()) is not None


def pinned(text: str, now: float, zone: tzinfo | None = None, *, after: float | None = None) -> str:
    """Return text that means the same point in time on a machine in any zone. A duration stays as it is."""
    at = parse_moment(text, now, zone, after=after)
    return text if is_relative(text) else datetime.fromtimestamp(at, UTC).astimezone(zone).isoformat()


def _on_the_clock(clock: re.Match[str], now: float, zone: tzinfo | None) -> float:
    """Return the moment that a match of `_CLOCK` names."""
    day, today = clock[1] or clock[5], datetime.fromtimestamp(now, zone).date()
    hour, minute, second = (int(part or 0) for part in clock.group(2, 3, 4))
    of_day = time(hour, minute, second, tzinfo=zone)

    def on(day: date) -> float:
        return datetime.combine(day, of_day).timestamp()

    is_today = day == "today" or (day is None and on(today) >= now)
    return on(today if is_today else today + timedelta(days=1))
