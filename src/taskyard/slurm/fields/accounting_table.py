"""Print the tables of `sacct` and `sstat`, which share their --format and their options for output."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from taskyard.model.errors import BadInput
from taskyard.model.text import printable, quoted
from taskyard.slurm import notation
from taskyard.slurm.options import Given, listed, unsupported

T = TypeVar("T")


class Bytes(int):
    """A size, which --units converts."""


class Table(Generic[T]):
    """The columns that a --format list chooses, and how the options want them printed."""

    def __init__(
        self, command: str, fields: Mapping[str, tuple[int, Callable[[T], object]]], text: str, given: Given
    ) -> None:
        """Choose the columns that the --format list `text` names.

        `fields` has each field's default width, which is negative for left alignment, and how to get its value.
        """
        self._command, self._fields, self._given = command, fields, given
        self._columns = [column for part in listed(text) for column in self._parse(part)]
        self._is_parsable = bool(given.keys() & {"parsable", "parsable2"})
        self._unit = given.get("units", "").upper()
        if self._unit not in ("", *"KMGTP"):
            raise BadInput(f"--units: {quoted(self._unit)} is not a unit. Give K, M, G, T or P.")

    def _parse(self, part: str) -> list[tuple[str, int]]:
        """Parse an entry such as `JobName%20` or `all` into the names and widths of its fields.

        An abbreviated name means the first field that begins with it.
        """
        start, _, width = part.lower().partition("%")
        alike = sorted((name for name in self._fields if name.lower().startswith(start)), key=str.lower)
        names = sorted(self._fields, key=str.lower) if start == "all" else alike[:1]
        if not start or not names or not re.fullmatch(r"(-?[1-9][0-9]{0,3})?", width):
            raise unsupported(f"the field {quoted(part)}", f"`{self._command} --helpformat` lists the fields.")
        return [(name, int(width or self._fields[name][0])) for name in names]

    def print(self, records: Iterable[T]) -> None:
        """Print the records, below the headings unless --noheader is given."""
        if "noheader" not in self._given:
            self._line([name if self._is_parsable else name[: abs(width)] for name, width in self._columns])
            if not self._is_parsable:
                self._line(["-" * abs(width) for _, width in self._columns])
        for record in records:
            self._line([self._text(self._fields[name][1](record)) for name, _ in self._columns])

    def _line(self, cells: list[str]) -> None:
        """Print one line of the table."""
        if self._is_parsable:
            print(self._given.get("delimiter", "|").join([*cells, *[""] * ("parsable2" not in self._given)]))
        else:
            print("".join(_fit(cell, width) + " " for cell, (_, width) in zip(cells, self._columns, strict=True)))

    def _text(self, value: object) -> str:
        """Format a field's value, converting a size to the unit of --units."""
        if not isinstance(value, Bytes):
            return printable(str(value))
        if self._unit:
            return f"{value / 1024 ** ('KMGTP'.index(self._unit) + 1):.2f}".removesuffix(".00") + self._unit
        return f"{value // 1024}K" if value % notation.MIB else notation.size(value)


def _fit(text: str, width: int) -> str:
    """Pad the text to the width, or cut it and end it with +. A negative width aligns it to the left."""
    if len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.rjust(width).ljust(-width)


def print_names(fields: Iterable[str]) -> None:
    """Print the answer to --helpformat."""
    print("\n".join(sorted(fields, key=str.lower)))
