"""Text that came from the operating system, which need not be UTF-8.

Such text is a `str` in which each stray byte is a lone surrogate (Python's `surrogateescape`). JSON carries those as
`\\udcXX`, which the standard `json` module reads and writes and msgspec does not.
"""

import json
from typing import Any, TypeVar

import msgspec

from taskyard.model.errors import BadInput

T = TypeVar("T")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """`text` with stray bytes and control characters spelled out, so that a terminal shows it and does not obey it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else _spell(c) for c in text)


def _spell(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def quoted(text: str) -> str:
    """A user's text as an error message cites it: short, and on one line."""
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


def plural(count: float, noun: str) -> str:
    number = f"{count:,.3f}".rstrip("0").rstrip(".")
    return f"{number} {noun}{'' if count == 1 else 's'}"


def encode_json(value: object, indent: int | None = None) -> bytes:
    return json.dumps(msgspec.to_builtins(value), indent=indent).encode()


def decode_json(data: bytes | str, kind: type[T]) -> T:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the body is not JSON: {error}. Send one JSON object.") from None
    return convert(value, kind)


def convert(value: Any, kind: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"{printable(str(error)[:200])}. The fields are listed in /api/v1/openapi.json.") from None
