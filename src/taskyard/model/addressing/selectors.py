"""Selectors, the syntax by which users name jobs and tasks: `12`, `12.3`, `12-20`, `last` or `all`."""

import re
from typing import Literal

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted


class Selector(msgspec.Struct, frozen=True):
    """One parsed selector."""

    jobs: int | range | Literal["last", "all"]  # `all` is every unfinished job of the caller's
    index: int | None = None  # of one task; None for whole jobs


def parse_selectors(text: str) -> list[Selector]:
    """Read one selector, or several joined by commas or spaces."""
    return [_parse(part) for part in text.replace(",", " ").split() or [text]]


def _parse(text: str) -> Selector:
    """Parse one selector."""
    if text == "all":
        return Selector("all")
    if match := re.fullmatch(r"([0-9]{1,18}|last)(?:\.([0-9]{1,18}))?", text):
        return Selector("last" if match[1] == "last" else int(match[1]), int(match[2]) if match[2] else None)
    if (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)) and int(match[1]) <= int(match[2]):
        return Selector(range(int(match[1]), int(match[2]) + 1))
    raise BadInput(f"{quoted(text)} names no job or task. Write it like 12, 12.3, 12-20 or last.")
