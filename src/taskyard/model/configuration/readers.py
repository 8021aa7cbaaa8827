"""How the text of a setting is read, and the form in which it is saved."""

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
    default: Value
    read: Callable[[str], Any]
    meaning: str
    show: Callable[[str, Any], Value] = lambda text, understood: understood  # the form that is saved and shown
    join: Callable[[list[str]], str] = ",".join  # for a value that is given as a list


def as_written(text: str, understood: object) -> Value:
    return text


def as_amount(text: str, understood: int) -> Value:
    return amount(understood)


def as_labels(text: str, understood: tuple[tuple[str, str], ...]) -> Value:
    return [f"{key}={value}" for key, value in understood]


def choice(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise BadInput(f"{quoted(text)} is not valid. The values are: {', '.join(choices)}.")
        return text

    return read


def switch(text: str) -> bool:
    return choice("true", "false")(text.lower()) == "true"


def integer(highest: int, lowest: int = 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and lowest <= int(text) <= highest):
            raise BadInput(f"{quoted(text)} is not valid. Give a whole number from {lowest} to {highest:,}.")
        return int(text)

    return read


def number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", text):
        raise BadInput(f"{quoted(text)} is not valid. Give a number that is not negative, such as 2 or 0.5.")
    return float(text)


def positive(parse: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not (value := parse(text)):
            raise BadInput(f"{quoted(text)} is nothing. Give more than zero.")
        return value

    return read


def names(kind: str) -> Callable[[str], list[str]]:
    return lambda text: [] if text == "none" else [check_name(name, kind) for name in text.replace(",", " ").split()]


def labels(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [part.strip().partition("=") for part in text.split(",") if part.strip() not in ("", "none")]
    if not text.isprintable() or not all(0 < len(key) <= MAX_NAME_LENGTH and equals for key, equals, _ in pairs):
        raise BadInput(f"{quoted(text)} is not a list of labels. Write it like kind=a100,site=lab.")
    return tuple(sorted({key: value for key, _, value in pairs}.items()))
