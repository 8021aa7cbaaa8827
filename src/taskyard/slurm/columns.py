"""Print the tables of `squeue` and `sinfo` as their --format, --Format and --sort options ask."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from taskyard.model.text import printable, quoted
from taskyard.slurm.options import listed, unsupported

T = TypeVar("T")
_LONG_WIDTH = 20


class Field(Generic[T]):
    """Something that a table can show about a row: its names, its heading, and how to get its value."""

    def __init__(self, names: str, head: str, value: Callable[[T], object]) -> None:
        """Declare a field. `names` has its letter for --format, if any, and its names for --Format."""
        self.names, self.head, self.value = names.split(), head, value


class Column(Generic[T]):
    """A field as one format places it, with its width, its alignment and the text that follows it.

    A width of 0 leaves each value as it is, and None fits the widest value.
    """

    def __init__(self, field: Field[T], width: int | None, right: bool, suffix: str) -> None:
        self.field, self.width, self.right, self.suffix = field, width, right, suffix

    def cell(self, value: object) -> str:
        """Format a value for this column."""
        text = printable(str(value))
        if self.width:
            text = (str.rjust if self.right else str.ljust)(text[: self.width], self.width)
        return text + self.suffix


class Layout(Generic[T]):
    """The columns of a table, parsed from a --format string or, with `long`, from a --Format list."""

    def __init__(self, fields: Iterable[Field[T]], text: str, *, long: bool) -> None:
        self.fields: Mapping[str, Field[T]] = {name: field for field in fields for name in field.names}
        self.prefix = ""
        self.columns: list[Column[T]] = []
        if long:
            self.columns = list(map(self._named, listed(text)))
            return
        self.prefix, *parts = text.split("%")
        for part in parts:
            dot, width, letter, suffix = re.findall(r"(\.?)(#|[0-9]{0,4})(.?)(.*)", part, re.DOTALL)[0]
            size = None if width == "#" else int(width or 0)  # None: as wide as it needs
            self.columns.append(Column(self._field(letter, "%" + part), size, bool(dot), suffix))

    def _named(self, part: str) -> Column[T]:
        """Parse one entry of --Format, such as `name:.20`."""
        name, colon, rest = part.partition(":")
        field = self._field(name.lower() if len(name) > 1 else "", name)
        if not colon:  # a value that fills its column must not run into the next
            return Column(field, _LONG_WIDTH - 1, False, " ")
        dot, width, suffix = re.findall(r"(\.?)([0-9]{0,4})(.*)", rest, re.DOTALL)[0]
        return Column(field, int(width or 0), bool(dot), suffix)

    def _field(self, name: str, written: str) -> Field[T]:
        """Look up a field by its letter or name. `written` is how the user gave it, for the error."""
        if name not in self.fields:
            known = " ".join(sorted(each for each in self.fields if (len(each) > 1) == (written[:1] != "%")))
            raise unsupported(f"the field {quoted(written)}", f"The fields are: {known}")
        return self.fields[name]

    def sort(self, rows: list[T], order: str) -> None:
        """Sort the rows in place by a --sort list, such as `P,-t`."""
        for part in reversed(listed(order)):
            field = self._field(part.lstrip("+-#"), "%" + part)
            rows.sort(key=lambda row: _naturally(field.value(row)), reverse="-" in part)

    def print(self, rows: Iterable[T], *, head: bool) -> None:
        """Print the rows, with a line of headings if `head` is set."""
        values: Iterable[list[object]] = ([column.field.value(row) for column in self.columns] for row in rows)
        for at, column in enumerate(self.columns):
            if column.width is None:
                values = list(values)
                column.width = max(len(str(each)) for each in [column.field.head, *(line[at] for line in values)])
        if head:
            self._line([column.field.head for column in self.columns])
        for line in values:
            self._line(line)

    def _line(self, values: list[object]) -> None:
        """Print one line of the table."""
        cells = (column.cell(value) for column, value in zip(self.columns, values, strict=True))
        sys.stdout.write(self.prefix + "".join(cells) + "\n")


def _naturally(value: object) -> list[tuple[int, str]]:
    """Return a sort key under which 9 comes before 10, and 59:00 before 1:00:00."""
    text = str(value)
    if re.fullmatch(r"[0-9][-0-9]*:[0-9:]+", text):
        text = f"{len(text)} {text}"
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"([0-9]{0,18})([^0-9]*)", text)]
