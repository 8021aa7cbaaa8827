"""Encode, quote and print text that came from the operating system, and so need not be UTF-8.

Such text is a `str` in which each stray byte is a lone surrogate (Python's `surrogateescape`). JSON carries those as
`\\udcXX`, which the standard `json` module reads and writes and msgspec does not.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from taskyard.model.errors import BadInput

T = TypeVar("T")


def to_bytes(text: str) -> bytes:
    """Encode text as UTF-8, restoring any stray bytes."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    """Decode UTF-8, keeping any stray bytes as lone surrogates."""
    return data.decode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """Escape stray bytes and control characters, so that a terminal shows them and does not act on them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else _spell(c) for c in text)


def _spell(character: str) -> str:
    """Return the backslash escape for one unprintable character or stray byte."""
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def quoted(text: str) -> str:
    """Quote a user's text for an error message, shortened and on one line."""
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


def plural(count: float, noun: str) -> str:
    """Format a count with its noun, as in "1 task" or "2,000 tasks"."""
    number = f"{count:,.3f}".rstrip("0").rstrip(".")
    return f"{number} {noun}{'' if count == 1 else 's'}"


def abridged(items: Sequence[object], most: int = 10) -> str:
    """Join the first few items with commas, and say how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def joined_with_and(parts: Sequence[str]) -> str:
    """Join words with commas, and the last two with `and`."""
    return ", ".join([*parts[:-2], " and ".join(parts[-2:])])


def natural_key(name: str) -> list[str | int]:
    """Return a sort key under which the numbers in names compare by value, so that `box-2` comes before `box-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name.casefold()))]


def encode_json(value: object, indent: int | None = None) -> bytes:
    """Encode a value as JSON in a way that keeps stray bytes."""
    return json.dumps(msgspec.to_builtins(value), indent=indent).encode()


def decode_json(data: bytes | str, kind: type[T]) -> T:
    """Decode JSON into the given type, keeping stray bytes. Raise BadInput if it does not fit."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the body is not JSON: {error}. Send one JSON object.") from None
    return convert(value, kind)


def convert(value: Any, kind: type[T], *, strict: bool = True) -> T:
    """Convert plain dicts and lists into the given type. Raise BadInput if they do not fit."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"{printable(str(error)[:200])}. The fields are listed in /api/v1/openapi.json.") from None
