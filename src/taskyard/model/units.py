"""Parse and format sizes, durations, amounts and priorities."""

import math
import re

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_AMOUNT, MAX_DURATION_SECONDS, MAX_SIZE_BYTES
from taskyard.model.text import quoted

WHOLE = 1000  # CPUs, GPUs and named resources are counted in thousandths
PRIORITIES = {"low": -100, "normal": 0, "high": 100}

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SIZE_UNITS = "bkmgtp"
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


def parse_size(text: str) -> int:
    """Parse a size such as `512M` into bytes. Every unit is a power of 1024."""
    match = re.fullmatch(rf"{_NUMBER} ?(?:([kmgtp])(?:i?b|i)?|b)", text.strip().lower())
    if match is None:
        raise _unreadable(text, "size", "512M or 4G")
    size = round((int if match[1].isdecimal() else float)(match[1]) * 1024 ** _SIZE_UNITS.index(match[2] or "b"))
    if size > MAX_SIZE_BYTES:
        raise BadInput(f"{quoted(text)} is past the limit of {format_size(MAX_SIZE_BYTES)}. Give a smaller size.")
    return int(size)


def parse_duration(text: str) -> float:
    """Parse a duration such as `1h30m` or `01:30:00` into seconds."""
    plain = text.strip().lower()
    part = rf"{_NUMBER}(ms|[wdhms]) ?"
    if clock := re.fullmatch(r"([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])", plain):
        seconds = int(clock[1]) * 3600.0 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(f"(?:{part})+", plain):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, plain))
    else:
        raise _unreadable(text, "duration", "90s, 30m, 1h30m or 01:30:00")
    if seconds > MAX_DURATION_SECONDS:
        raise BadInput(f"{quoted(text)} is past the limit of 100 years. Give a shorter duration.")
    return seconds


def _unreadable(text: str, kind: str, examples: str) -> BadInput:
    """Make the error for text that is not a valid size or duration."""
    cause = "has no unit" if re.fullmatch(_NUMBER, text.strip()) else f"is not a {kind}"
    return BadInput(f"{quoted(text)} {cause}. Write it like {examples}.")


def thousandths(amount: float) -> int:
    """Convert a number of CPUs, GPUs or a named resource to thousandths. Raise BadInput if it is out of range."""
    if not 1 / WHOLE <= amount <= MAX_AMOUNT:
        raise BadInput(f"{amount:g} is out of range. Give a number from 0.001 to {MAX_AMOUNT:,}.")
    return round(amount * WHOLE)


def amount(count: int) -> float:
    """Convert thousandths to a plain number, which prints without a decimal point if it is whole."""
    return count // WHOLE if count % WHOLE == 0 else count / WHOLE


def parse_priority(value: str | int) -> int:
    """Parse `low`, `normal`, `high` or an integer into a priority."""
    text = str(value).strip().lower()
    if text in PRIORITIES:
        return PRIORITIES[text]
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text):
        raise BadInput(f"{quoted(text)} is not a priority. Give low, normal, high or an integer of up to 9 digits.")
    return int(text)


def format_size(size: int) -> str:
    """Format bytes for people, rounded to one decimal, as in `1.5G`."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + _SIZE_UNITS[power].upper()


def format_hours(hours: float) -> str:
    """Format hours with two decimals. An amount that would round to zero is shown as `<0.01`."""
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"


def exact_size(size: int) -> str:
    """Format bytes in the largest unit that needs no rounding."""
    power = max(power for power in range(len(_SIZE_UNITS)) if size % 1024**power == 0) if size else 0
    return f"{size // 1024**power}{_SIZE_UNITS[power].upper()}"


def format_duration(seconds: float) -> str:
    """Format seconds for people, in at most the two largest units, as in `1h30m`."""
    if seconds < 0.9995:
        return f"{math.ceil(seconds * 1000)}ms" if seconds > 0 else "0s"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
