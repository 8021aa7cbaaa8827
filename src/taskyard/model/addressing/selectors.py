"""Selectors, the syntax by which users name jobs and tasks.

A list of selectors has ids, such as `12`, `12.3`, `12-20`, `last` or `all`, and filters, such as `name=train-*` or
`state=failed`. It names the jobs that have one of the ids and pass the filters.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from taskyard.model.addressing.spans import Spans
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_FILTER_VALUES, MAX_NAME_LENGTH
from taskyard.model.states import STATES
from taskyard.model.text import quoted, to_bytes

EVERYONE = "*"  # as the value of the filter `user`


class Selector(msgspec.Struct, frozen=True):
    """One parsed id."""

    jobs: int | range | Literal["last", "all"]  # `all` is every unfinished job of the caller's
    index: int | None = None  # of one task; None for whole jobs


class Filters(msgspec.Struct, frozen=True):
    """The values of each filter. A job passes if it has one of the values of every filter that has any."""

    name: tuple[str, ...] = ()  # patterns with the shell's wildcards
    user: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    queue: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if sum(1 for _ in self.pairs()) > MAX_FILTER_VALUES:
            raise TooLarge(f"the filters are past the limit of {MAX_FILTER_VALUES} values. Use wildcards or ids.")
        for key, value in self.pairs():
            if not value:  # as from an unset variable, which must not come to mean every job
                raise BadInput(f"--{key} is empty. Give a value, or leave the option out.")
            if len(value) > 3 * MAX_NAME_LENGTH or re.search("[\ud800-\udfff]", value):
                raise BadInput(f"--{key}: {quoted(value)} is too long, or is not UTF-8 text. No job has that {key}.")
            if key == "state" and value not in STATES:
                raise BadInput(f"--state: {quoted(value)} is not a state. Give one of {', '.join(STATES)}.")

    def __bool__(self) -> bool:
        return bool(self.name or self.user or self.state or self.queue)

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Yield each value with the name of its filter."""
        return ((key, value) for key in self.__struct_fields__ for value in getattr(self, key))

    def selectors(self) -> list[str]:
        """Write the filters as selectors. Characters that would end a selector are percent-encoded."""
        return [f"{key}=" + re.sub(r"[\s,%/]", _percent_encoded, value) for key, value in self.pairs()]

    def describe(self) -> str:
        """Write the filters as the options of the command line, for a message."""
        return " ".join(f"--{key} {quoted(value)}" for key, value in self.pairs())


def _percent_encoded(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in to_bytes(found[0]))


def split(text: str) -> list[str]:
    """Split a list of selectors at its commas and spaces."""
    return text.replace(",", " ").split() or [text]


def parse_selection(text: str) -> tuple[list[Selector], Filters]:
    """Read a list of selectors, and return its ids and its filters."""
    parts = split(text)
    return [_parse(part) for part in parts if "=" not in part], _filters(part for part in parts if "=" in part)


def parse_selectors(text: str) -> list[Selector]:
    """Read a list of selectors that has only ids."""
    return list(map(_parse, split(text)))


def parse_dependency(text: str) -> Iterator[str]:
    """Read one value of an option such as `--after`, and yield lists of selectors. Each adds to the jobs to wait for.

    A part of the value that is not written like an id is the name of a job.
    """
    parts = [text] if "=" in text else [part.strip() for part in text.split(",") if part.strip()] or [text]
    for part in parts:
        if "=" in part or re.fullmatch(r"(?:[\s0-9.+-]|\blast\b|\ball\b)*", part):
            parse_selection(part)
            yield part
        else:
            yield from Filters(name=(part,)).selectors()


def _filters(parts: Iterable[str]) -> Filters:
    """Parse selectors such as `name=train-*`."""
    values: dict[str, list[str]] = {}
    for part in parts:
        key, _, value = part.partition("=")
        if key not in Filters.__struct_fields__:
            raise BadInput(f"{quoted(part)} is not a filter. The filters are name, user, state and queue.")
        if "%" in value:
            from urllib.parse import unquote

            value = unquote(value, errors="surrogateescape")
        values.setdefault(key, []).append(value)
    return Filters(**{key: tuple(found) for key, found in values.items()})


def _parse(text: str) -> Selector:
    """Parse one id."""
    if text == "all":
        return Selector("all")
    if match := re.fullmatch(r"([0-9]{1,18}|last)(?:\.([0-9]{1,18}))?", text):
        return Selector("last" if match[1] == "last" else int(match[1]), int(match[2]) if match[2] else None)
    if (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)) and int(match[1]) <= int(match[2]):
        return Selector(range(int(match[1]), int(match[2]) + 1))
    by_name = " For a job's name, use --name." if text[:1].isalpha() else ""
    raise BadInput(f"{quoted(text)} names no job or task. Write it like 12, 12.3, 12-20 or last.{by_name}")


def as_ranges(jobs: Iterable[int]) -> str:
    """Write job ids as a short list of selectors, such as `3-5,9`."""
    spans = Spans((job, job + 1) for job in jobs)
    return ",".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in spans)
