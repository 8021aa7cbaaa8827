"""Parse and format times, sizes, arrays, ids, dependencies and host lists as Slurm writes them.

A member is one task of an array.
"""

import os
import re
import time
from collections.abc import Iterable
from itertools import pairwise

from taskyard.model.addressing.serials import SERIALS
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_MEMBER_INDEX, MAX_SPELLED_OUT
from taskyard.model.text import quoted

MIB = 1024 * 1024
NULL = "(null)"  # what Slurm prints for a text that is not set
YEAR_MINUTES = 365 * 24 * 60  # it stands for UNLIMITED where Taskyard needs a limit
MAX_ARRAY_SIZE = MAX_MEMBER_INDEX + 1
DEPENDENCY_KINDS = {  # each with the option that it becomes
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_fail",
    "after": "after_start",
    "aftercorr": "after_each",
}


def spelled(option: str) -> str:
    """Return an option's name as it is typed. A setting of `scontrol`, such as TimeLimit, has no dashes."""
    return option if option[:1].isupper() else f"--{option}"


def count(text: str, option: str, least: int = 1) -> int:
    """Parse an option's value as a whole number of at least `least`."""
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,9}", text) or int(text) < least:
        raise BadInput(f"{spelled(option)}: {quoted(text)} is not a whole number of at least {least}. Give one.")
    return int(text)


def minutes(text: str, option: str = "time") -> int | None:
    """Parse a time limit into minutes, rounded up as Slurm does. Return None for no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if match is None:
        raise BadInput(f"{spelled(option)}: {quoted(text)} is not a time. Write it like 90 (minutes) or 1-12:30:00.")
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) or None


def megabytes(text: str, option: str) -> int:
    """Parse a size such as `4G` into megabytes, rounded up. A number without a unit is megabytes."""
    match = re.fullmatch(r"([0-9]{1,15})(?:([KMGT])B?)?", text.upper())
    if match is None:
        raise BadInput(f"{spelled(option)}: {quoted(text)} is not a size. Give a whole number, like 1500M or 4G.")
    return -(-(int(match[1]) << 10 * "KMGT".index(match[2] or "M")) // 1024)


def duration(seconds: float | None, *, hours: bool = False) -> str:
    """Format seconds as [DAYS-][HOURS:]MM:SS, or None as UNLIMITED. With `hours`, those appear even if they are 0."""
    if seconds is None:
        return "UNLIMITED"
    days, left = divmod(max(int(seconds), 0), 86400)
    hour, minute, second = left // 3600, left // 60 % 60, left % 60
    if days or hours:
        return (f"{days}-" if days else "") + f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def clock(seconds: float | None) -> str:
    """Format seconds as [DAYS-]HH:MM:SS, or None as UNLIMITED."""
    return duration(seconds, hours=True)


def size(mem_bytes: int | None) -> str:
    """Format bytes, rounded up to megabytes, in the largest unit that keeps the number whole."""
    number, units = -(-(mem_bytes or 0) // MIB), "MGTP"
    while number and number % 1024 == 0 and units[1:]:
        number, units = number // 1024, units[1:]
    return f"{number}{units[0]}" if number else "0"


def tres(cpus: float, mem_bytes: int | None, *, nodes: int = 0, gpus: float = 0) -> str:
    """Format amounts as Slurm's trackable resources (TRES), leaving out those that are zero."""
    amounts = {"cpu": f"{cpus:g}", "mem": size(mem_bytes), "node": str(nodes), "gres/gpu": f"{gpus:g}"}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount != "0")


def moment(at: float | None, otherwise: str) -> str:
    """Format Unix seconds as local time, as SLURM_TIME_FORMAT asks, or return `otherwise` for None."""
    if at is None:
        return otherwise
    spelling = os.environ.get("SLURM_TIME_FORMAT", "")
    if spelling == "relative":
        spelling = _relative_spelling(at)
    return time.strftime(spelling if "%" in spelling else "%Y-%m-%dT%H:%M:%S", time.localtime(at))


def _relative_spelling(at: float) -> str:
    """Return the format for a time that says only as much of its day as differs from today."""
    from datetime import date

    day, today = date.fromtimestamp(at), date.today()
    near = {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M", **dict.fromkeys(range(2, 7), "%a %H:%M")}
    return near.get((day - today).days, "%-d %b %H:%M" if day.year == today.year else "%-d %b %Y")


def array(text: str) -> tuple[list[range], int | None]:
    """Parse --array into rising ranges that do not overlap, and the limit after % on how many tasks run at once."""
    parts, _, throttle = text.replace("[", "").replace("]", "").partition("%")
    ranges = []
    for part in parts.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,8}))?)?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise BadInput(f"--array: {quoted(part)} is not a range. Write it like 1-100, 0-98:2%4 or 1,5,9.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
        if ranges[-1][-1] >= MAX_ARRAY_SIZE:
            raise TooLarge(f"--array: {quoted(part)} is past the limit of {MAX_MEMBER_INDEX:,}. Use lower indexes.")
    ranges.sort(key=lambda part: part.start)
    if any(earlier[-1] >= later.start for earlier, later in pairwise(ranges)):
        if sum(map(len, ranges)) > MAX_SPELLED_OUT:
            raise BadInput(f"--array: the parts of {quoted(text)} overlap. Give ranges that lie apart.")
        ranges = [range(index, index + 1) for index in sorted({index for part in ranges for index in part})]
    return joined(ranges), count(throttle, "array", 0) or None if "%" in text else None


def joined(ranges: Iterable[range]) -> list[range]:
    """Merge each of these rising ranges into the one before it, where it follows on without a gap."""
    found: list[range] = []
    for part in ranges:
        if found and found[-1][-1] + 1 == part.start and all(_dense(each) for each in (found[-1], part)):
            found[-1] = range(found[-1].start, part[-1] + 1)
        else:
            found.append(part)
    return found


def _dense(part: range) -> bool:
    """Return whether the range skips no number."""
    return part.step == 1 or len(part) == 1


def array_text(ranges: Iterable[range]) -> str:
    """Format ranges as for --array."""
    return ",".join(
        f"{part[0]}" if len(part) == 1 else f"{part[0]}-{part[-1]}" + ("" if _dense(part) else f":{part.step}")
        for part in ranges
    )


def job_id(text: str) -> tuple[int, list[range] | None]:
    """Parse `12`, `12_3`, `12_[1-5]` or a member's own id into the job and its indexes, or None for all of them."""
    match = re.fullmatch(r"([0-9]{1,18})(?:_(\*|[0-9]{1,18}|\[.*\]))?", text)
    if match is None:
        raise BadInput(f"Invalid job id {quoted(text)}. Write it like 12, 12_3 or 12_[1-5].")
    if not match[2] and int(match[1]) in SERIALS:
        from taskyard.slurm import members

        if member := members.find(int(match[1])):
            return member
    job, index = divmod(int(match[1]), MAX_ARRAY_SIZE)
    if job and not match[2]:
        return job, [range(index, index + 1)]
    return int(match[1]), None if match[2] in (None, "*") else array(match[2])[0]


def selectors(text: str) -> list[str]:
    """Convert a Slurm job id into Taskyard's selectors for that job or its tasks."""
    job, ranges = job_id(text)
    if ranges is None:
        return [str(job)]
    if sum(map(len, ranges)) > MAX_SPELLED_OUT:
        raise TooLarge(f"{quoted(text)} is past the limit of {MAX_SPELLED_OUT:,} members. Name the whole job.")
    return [f"{job}.{index}" for part in ranges for index in part]


def split(text: str) -> list[str]:
    """Split a list at the commas and spaces that are outside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)


def hosts(text: str) -> list[str]:
    """Expand a host list such as `a[01-03,7],b` into names."""
    found: list[str] = []
    for name in split(text):
        names = [""]
        for at, piece in enumerate(re.split(r"\[([^\[\]]*)\]", name)):
            endings = _numbers(piece) if at % 2 else [piece]
            if len(found) + len(names) * len(endings) > MAX_SPELLED_OUT:
                raise TooLarge(f"{quoted(text)} is past the limit of {MAX_SPELLED_OUT:,} hosts. Name fewer.")
            names = [start + ending for start in names for ending in endings]
        found += names
    return found


def span(text: str) -> range:
    """Parse `3` or `1-4`. The range is empty if the text is neither."""
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def _numbers(text: str) -> list[str]:
    """Expand the inside of a host list's brackets, such as `01-03,7`, keeping the leading zeros."""
    numbers: list[str] = []
    for part in text.split(","):
        if not (named := span(part)):
            raise BadInput(f"{quoted(part)} is not a range of hosts. Write it like node[01-04,7].")
        width = len(part.partition("-")[0])
        numbers += [f"{number:0{width}}" for number in named[: MAX_SPELLED_OUT + 1 - len(numbers)]]
    return numbers


def host_list(names: Iterable[str]) -> str:
    """Compress names into a host list such as `a[01-03],b`."""
    groups: list[tuple[str, list[str]]] = []  # each stem, with numbers that are padded like the first of them
    for stem, number in map(_stem, names):
        last_stem, numbers = groups[-1] if groups else ("", [""])
        if stem == last_stem and number and numbers[0] and number == str(int(number)).zfill(len(numbers[0])):
            numbers.append(number)
        else:
            groups.append((stem, [number]))
    parts = []
    for stem, numbers in groups:
        if len(numbers) == 1:
            parts.append(stem + numbers[0])
        else:
            width = len(numbers[0])
            spans = array_text(joined(range(int(number), int(number) + 1) for number in numbers))
            padded = ("-".join(number.zfill(width) for number in each.split("-")) for each in spans.split(","))
            parts.append(f"{stem}[{','.join(padded)}]")
    return ",".join(parts)


def _stem(name: str) -> tuple[str, str]:
    """Split a host's name before its final digits."""
    digits = len(name) - len(name.rstrip("0123456789"))
    return (name[:-digits], name[-digits:]) if 0 < digits < 10 else (name, "")
