"""The parameters of `--grid`, whose every combination is one task.

The combinations are never listed. A task's values are worked out from its position, and a range stays a range, so the
size of a job's specification does not grow with the number of its tasks.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, zip_longest
from typing import Annotated

import msgspec

from taskyard.model import limits
from taskyard.model.command.columns import COLUMN_LIKE, key_of
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import quoted, to_bytes

_Number = Annotated[int, msgspec.Meta(ge=-(10**18), le=10**18)]
_RANGE = r"(-?[0-9]{1,18})-(-?[0-9]{1,18})(?::([0-9]{1,18}))?"
_DECIMAL = r"-?(?:[0-9]*+\.)?[0-9]++"
_DECIMAL_RANGE = rf"{_DECIMAL}-{_DECIMAL}(?::[0-9.]++)?"


class Range(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The whole numbers from `first` up to and including `last`."""

    first: _Number
    last: _Number
    step: Annotated[int, msgspec.Meta(ge=1, le=10**18)] = 1
    digits: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0  # each number is padded with zeros to this width


Grid = dict[str, list[str | Range]]  # the values of each parameter. The last parameter changes fastest


def parse_values(text: str) -> list[str | Range]:
    r"""Parse a parameter's values, such as `0.1,0.01` or `1-5,10-100:10`. `\,` and `\-` stand for `,` and `-`."""
    return [_parse_value(part.strip()) for part in re.split(r"(?<!\\),", text)]


def _parse_value(text: str) -> str | Range:
    """Parse one value or one range."""
    as_text = f" If it is one value, put a backslash before the dash, as in '{text[:60].replace('-', chr(92) + '-')}'."
    if found := re.fullmatch(_RANGE, text):
        first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
        if last < first or not step:
            raise BadInput(
                f"{quoted(text)} holds no number. Put the lower one first, with a step of 1 or more.{as_text}"
            )
        return Range(first, last, step, len(found[1]) if re.match("0[0-9]", found[1]) else 0)
    if re.fullmatch(_DECIMAL_RANGE, text):
        if "." not in text:
            raise BadInput(f"{quoted(text)} is past the limit of 18 digits in a range. List the values.{as_text}")
        raise BadInput(f"{quoted(text)} is no range of whole numbers. List the values, as in 0.1,0.2,0.3.{as_text}")
    if not text:
        raise BadInput("a value is empty. Write the values like lr=0.1,0.01 or seed=1-3.")
    return re.sub(r"\\([,-])", r"\1", text)


def describe(grid: Grid) -> str:
    """Write a grid in one line, with the first values of each parameter."""
    shown = {name: [*map(_written, values[:20]), *["..."] * (len(values) > 20)] for name, values in grid.items()}
    return " ".join(f"{name}={','.join(values)}" for name, values in shown.items())


def _written(value: str | Range) -> str:
    if isinstance(value, str):
        looks_like_a_range = re.fullmatch(_RANGE, value) or re.fullmatch(_DECIMAL_RANGE, value)
        return value.replace("-", "\\-") if looks_like_a_range else value.replace(",", "\\,")
    return f"{_at(value, 0)}-{_at(value, _count(value) - 1)}" + f":{value.step}" * (value.step > 1)


def _count(value: str | Range) -> int:
    return 1 if isinstance(value, str) else max((value.last - value.first) // value.step + 1, 0)


def _at(value: str | Range, offset: int) -> str:
    return value if isinstance(value, str) else str(value.first + offset * value.step).zfill(value.digits)


def size(grid: Grid) -> int:
    """Return the number of combinations. Raise BadInput if the grid is malformed or too large."""
    if not grid:
        raise BadInput("it has no parameter. Write one like lr=0.1,0.01.")
    if len(grid) > limits.MAX_GRID_PARAMETERS:
        raise TooLarge(f"it is past the limit of {limits.MAX_GRID_PARAMETERS} parameters. Use a --table.")
    if sum(map(len, grid.values())) > limits.MAX_GRID_VALUES:
        raise TooLarge(f"it is past the limit of {limits.MAX_GRID_VALUES:,} listed values. Use ranges, or a --table.")
    product = 1
    for name, values in grid.items():
        if not re.fullmatch(COLUMN_LIKE, name) or len(name) > limits.MAX_NAME_LENGTH or key_of(name) == "index":
            raise BadInput(f"{quoted(name)} cannot name a parameter. Use a word such as lr, other than index.")
        if not (values and all(map(_count, values))):
            raise BadInput(f"{quoted(name)} has no values, or an empty range. Give it at least one value.")
        if (product := product * sum(map(_count, values))) > limits.MAX_TASKS:
            raise TooLarge(
                f"the combinations are past the limit of {limits.MAX_TASKS:,} tasks in one job."
                " Split them over several jobs."
            )
    return product


def items(grid: Grid, positions: Iterable[int]) -> Iterator[bytes]:
    """Yield the item of the task at each position, which is its values joined by NUL, like a table's row."""
    axes = [(values, list(accumulate(map(_count, values), initial=0))) for values in reversed(grid.values())]
    for position in positions:
        row, rest = [], position
        for values, starts in axes:
            rest, offset = divmod(rest, starts[-1])
            at = bisect_right(starts, offset) - 1
            row.append(_at(values[at], offset - starts[at]))
        yield b"\0".join(map(to_bytes, reversed(row)))


def sample_rows(grid: Grid) -> list[list[str]]:
    """Return a few rows that can be checked in place of all the combinations.

    They have every listed value and both ends of every range, and the first of them is the longest combination.
    A parameter that has run out of values gets 0, since to repeat a long value would multiply the size of the grid.
    """
    columns = [
        sorted((_at(value, at) for value in values for at in {0, _count(value) - 1}), key=_longest_first)
        for values in grid.values()
    ]
    return list(map(list, zip_longest(*columns, fillvalue="0")))


def _longest_first(value: str) -> int:
    return -len(value.encode(errors="replace"))
