"""Print the tables of `squeue` and `sinfo` as their --format, --Format and --sort options ask."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from taskyard.model.text import printable, quoted
from taskyard.slurm.notation import count
from taskyard.slurm.options import Given, listed, unsupported

T = TypeVar("T")
_LONG_WIDTH = 20
_LEAST_FITTED_WIDTH = 9


class Field(Generic[T]):
    """Something that a table can show about a row: its names, its heading, and how to get its value."""

    def __init__(
        self, names: str, head: str, value: Callable[[T], object], *, key: Callable[[T], Any] | None = None
    ) -> None:
        """Declare a field. `names` has its letter for --format, if any, and its names for --Format.

        Rows are sorted by `key`, or else by their values as text.
        """
        self.names, self.head, self.value = names.split(), head, value
        self.key = key or (lambda row: _naturally(value(row)))


def fixed(by_value: Mapping[str, str]) -> Iterator[Field[Any]]:
    """Yield fields that are the same for every row.

    Each is declared like `z,sct=S:C:T`: its letter if any, its name, and its heading unless that is its name.
    """
    for value, declarations in by_value.items():
        constant = partial(_same, value)
        for declaration in declarations.split():
            names, equals, head = declaration.partition("=")
            head = head if equals else names.rpartition(",")[2].upper().replace("-", "_")
            yield Field(names.replace(",", " "), head, constant)


def _same(value: str, row: object) -> str:
    return value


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
        if text.lower() == ("all" if long else "%all"):
            text, long = "|".join(self.names(long=False)), False
        if long:
            self.columns = list(map(self._named, listed(text)))
            return
        self.prefix, *parts = (part.replace("\0", "%") for part in text.replace("%%", "\0").split("%"))
        for part in parts:
            dot, width, letter, suffix = re.findall(r"(\.?)(#|[0-9]{0,4})(.?)(.*)", part, re.DOTALL)[0]
            size = None if width == "#" else int(width or 0)  # None: as wide as it needs
            self.columns.append(Column(self._field(letter, "%" + part), size, bool(dot), suffix))

    def names(self, *, long: bool) -> list[str]:
        """Return the fields that --Format takes or, without `long`, those of --format, with small letters first."""
        names = sorted((name for name in self.fields if (len(name) > 1) == long), key=str.swapcase)
        return names if long else [f"%{letter}" for letter in names]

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
            known = " ".join(self.names(long=written[:1] != "%"))
            raise unsupported(f"the field {quoted(written)}", f"The fields are: {known}")
        return self.fields[name]

    def sort(self, rows: list[T], order: str) -> None:
        """Sort the rows in place by a --sort list, such as `P,-t`."""
        for key, is_falling in reversed([(self._sort_key(part, rows), part[0] == "-") for part in listed(order)]):
            rows.sort(key=key, reverse=is_falling)

    def _sort_key(self, part: str, rows: list[T]) -> Callable[[T], Any]:
        """Return the key for one entry of --sort. After a #, values keep the order in which these rows have them."""
        name = part.lstrip("+-#")
        field = self._field(name.lower() if name[1:] else name, "%" + part)
        if "#" not in part:
            return field.key
        ranks = {value: rank for rank, value in enumerate(dict.fromkeys(map(field.value, rows)))}
        return lambda row: ranks[field.value(row)]

    def print(self, rows: Iterable[T], *, head: bool) -> None:
        """Print the rows, with a line of headings if `head` is set."""
        values: Iterable[list[object]] = ([column.field.value(row) for column in self.columns] for row in rows)
        columns = list(self.columns)  # a fitted width holds only for these rows, and not for those of a later call
        for at, column in enumerate(self.columns):
            if column.width is None:
                values = list(values)
                texts = [column.field.head, *(str(line[at]) for line in values)]
                width = max(_LEAST_FITTED_WIDTH, *map(len, texts))
                columns[at] = Column(column.field, width, column.right, column.suffix)
        if head:
            self._line(columns, [column.field.head for column in columns])
        for line in values:
            self._line(columns, line)

    def _line(self, columns: list[Column[T]], values: list[object]) -> None:
        """Print one line of the table."""
        cells = (column.cell(value) for column, value in zip(columns, values, strict=True))
        sys.stdout.write(self.prefix + "".join(cells) + "\n")


def print_repeatedly(
    layout: Layout[T], fetch: Callable[[], list[T]], given: Given, *, expand: Callable[[T], Iterable[T]] | None = None
) -> None:
    """Fetch and print a table once, or again and again under --iterate. `expand` turns one row into several."""
    pause_seconds = count(given.get("iterate", "0"), "iterate", 0)
    while True:
        rows = fetch()
        if "noheader" not in given and ("long" in given or pause_seconds):
            print(time.strftime("%a %b %d %H:%M:%S %Y"))
        layout.print((each for row in rows for each in expand(row)) if expand else rows, head="noheader" not in given)
        if not pause_seconds:
            return
        print(flush=True)
        time.sleep(pause_seconds)


def _naturally(value: object) -> list[tuple[int, str]]:
    """Return a sort key under which 9 comes before 10, and 59:00 before 1:00:00."""
    text = str(value)
    if re.fullmatch(r"[0-9][-0-9]*:[0-9:]+", text):
        text = f"{len(text)} {text}"
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"([0-9]{0,18})([^0-9]*)", text)]
