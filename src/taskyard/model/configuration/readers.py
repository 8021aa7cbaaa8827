"""The `Setting` type, and the readers that parse a setting's text. A reader raises BadInput for invalid text."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_NAME_LENGTH
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import amount

Value = str | int | float | bool | list[str] | None  # a setting as it is written and shown


class Setting(msgspec.Struct, frozen=True):
    """The declaration of one setting."""

    default: Value
    read: Callable[[str], Any]  # parses its text into the value that the code uses
    meaning: str  # the description that users read
    # Turns the text and the parsed value into the form that is saved and shown.
    show: Callable[[str, Any], Value] = lambda text, parsed: parsed
    join: Callable[[list[str]], str] = ",".join  # turns a value that is given as a list into text


def as_written(text: str, parsed: object) -> Value:
    """Save a setting as the user wrote it, such as `4G`."""
    return text


def as_amount(text: str, parsed: int) -> Value:
    """Save a setting that is parsed into thousandths as a plain number."""
    return amount(parsed)


def as_labels(text: str, parsed: tuple[tuple[str, str], ...]) -> Value:
    """Save labels as a list of KEY=VALUE strings."""
    return [f"{key}={value}" for key, value in parsed]


def choice(*choices: str) -> Callable[[str], str]:
    """Make a reader that accepts only these words."""

    def read(text: str) -> str:
        if text not in choices:
            raise BadInput(f"{quoted(text)} is not valid. The values are: {', '.join(choices)}.")
        return text

    return read


def switch(text: str) -> bool:
    """Parse `true` or `false`, in any letter case."""
    return choice("true", "false")(text.lower()) == "true"


def integer(highest: int, lowest: int = 1) -> Callable[[str], int]:
    """Make a reader for a whole number in this range."""

    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and lowest <= int(text) <= highest):
            raise BadInput(f"{quoted(text)} is not valid. Give a whole number from {lowest} to {highest:,}.")
        return int(text)

    return read


def number(text: str) -> float:
    """Parse a decimal number that is not negative."""
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", text):
        raise BadInput(f"{quoted(text)} is not valid. Give a number that is not negative, such as 2 or 0.5.")
    return float(text)


def positive(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Wrap a reader so that it refuses zero."""

    def read(text: str) -> float:
        if not (value := parse(text)):
            raise BadInput(f"{quoted(text)} is too small. Give more than zero.")
        return value

    return read


def names(kind: str) -> Callable[[str], list[str]]:
    """Make a reader for a list of names of this kind, such as "worker". `none` is the empty list."""
    return lambda text: [] if text == "none" else [check_name(name, kind) for name in text.replace(",", " ").split()]


def labels(text: str) -> tuple[tuple[str, str], ...]:
    """Parse KEY=VALUE pairs, separated by commas, into sorted pairs."""
    pairs = [part.strip().partition("=") for part in text.split(",") if part.strip() not in ("", "none")]
    if not text.isprintable() or not all(0 < len(key) <= MAX_NAME_LENGTH and equals for key, equals, _ in pairs):
        raise BadInput(f"{quoted(text)} is not a list of labels. Write it like kind=a100,site=lab.")
    return tuple(sorted({key: value for key, _, value in pairs}.items()))
