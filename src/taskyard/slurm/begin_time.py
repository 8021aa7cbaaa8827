"""Read Slurm's notation for points in time, as in --begin and in the --starttime of `sacct`."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm.notation import spelled

_UNITS = {"seconds": "s", "minutes": "m", "hours": "h", "days": "d", "weeks": "w"}
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_NAMED_TIMES = {"midnight": "00:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_ISO_DATE = r"(?P<year>[0-9]{4})-(?P<month>[0-9]{2})-(?P<day>[0-9]{2})"
_US_DATE = r"(?P<month>[0-9]{2})(?P<mark>[/.]?)(?P<day>[0-9]{2})(?:(?P=mark)(?P<year>[0-9]{2}))?"
_TIME = r"([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2})?)? *(am|pm)?"


def converted(text: str, today: date, option: str = "begin") -> str:
    """Return what `taskyard submit --begin` takes for a time such as `now+1hour`, `teatime` or `03/01/27-4pm`."""
    plain = text.strip().lower()
    if offset := re.fullmatch(r"now(?:\+([0-9]{1,9}) *([a-z]*))?", plain):
        if unit := next((short for name, short in _UNITS.items() if name.startswith(offset[2] or "")), None):
            return f"{offset[1] or 0}{unit}"
    elif of_day := _time_of_day(plain):
        return of_day
    elif (found := _split_day(plain, today)) and (of_day := _time_of_day(found[1] or "00:00")):
        return f"{found[0]} {of_day}"
    examples = "16:00, now+1hour or 2027-03-01T22:00"
    raise BadInput(f"{spelled(option)}: {quoted(text)} is not a time. Write it like {examples}.")


def unix_time(text: str, option: str) -> float:
    """Parse a time such as `14:00` or `now-2days` into Unix seconds. It is today, or this year, unless it says so."""
    plain, today = text.strip().lower(), date.today()
    if offset := re.fullmatch(r"now(?:([-+][0-9]{1,9}) *([a-z]*))?", plain):
        for unit, seconds in _SECONDS.items():
            if unit.startswith(offset[2] or ""):
                return time.time() + int(offset[1] or 0) * seconds
    plain = re.sub(r"(?<=[-/])([0-9])(?![0-9:ap])|^([0-9])(?=[/.])", r"0\1\2", plain)  # pad the month and the day
    day, rest = _split_day(plain, date(today.year, 1, 1)) or ((plain, "") if plain in _DAYS else ("today", plain))
    if day in _DAYS:
        day = str(today + timedelta(days=_DAYS[day]))
    if plain and (of_day := _time_of_day(rest or "00:00")):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(f"{day}T{of_day}").timestamp()
    raise BadInput(
        f"{spelled(option)}: {quoted(text)} is not a time. Write it like 2027-01-31T14:00, 14:00 or now-2days."
    )


def _split_day(text: str, today: date) -> tuple[str, str] | None:
    """Return the day with which the text begins and the rest of the text, or None if it begins with no day."""
    for pattern in (r"today|tomorrow", _ISO_DATE, _US_DATE):
        if (match := re.match(rf"({pattern})(?:[t -]+|$)", text)) is None:
            continue
        day = match[1]
        if pattern == _US_DATE:
            month_and_day = f"{match['month']}-{match['day']}"
            year = 2000 + int(match["year"]) if match["year"] else today.year + (month_and_day < f"{today:%m-%d}")
            day = f"{year}-{month_and_day}"
        return day, text[match.end() :]
    return None


def _time_of_day(text: str) -> str | None:
    """Return a time such as `noon` or `4:30pm` on the 24-hour clock, or None if the text is no time of day."""
    match = re.fullmatch(_TIME, _NAMED_TIMES.get(text, text))
    if match is None or not (match[2] or match[3]) or (match[3] and not 1 <= int(match[1]) <= 12):
        return None
    hour = int(match[1]) % 12 + 12 * (match[3] == "pm") if match[3] else int(match[1])
    return f"{hour:02}{match[2] or ':00'}"
