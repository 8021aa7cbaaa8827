"""Read the lines of a file that may be compressed and the rows of a table in it, with errors that name a line."""

import csv
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_TRACE_LINE_BYTES
from taskyard.model.text import plural, printable, quoted
from taskyard.model.units import format_size

Line = tuple[int, str]  # its number, from 1, and its text
Row = dict[str, str]  # by the column's name in lower case
_DELIMITERS = ",;\t|"
_SUMS = frozenset({"total", "totals", "grand total", "sum"})  # a spreadsheet's last row
_NO_VALUE = frozenset({"", "nan", "na", "n/a", "null", "none"})


def name_of(path: str) -> str:
    """Return what messages call the file at this path."""
    return "the standard input" if path == "-" else printable(os.path.basename(path) or path)


def read(path: str) -> Iterator[Line]:
    """Yield the lines that are not blank from a text file, which may be compressed with gzip. `-` is stdin."""
    name, number = name_of(path), 0
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            with io.TextIOWrapper(unpacked, "utf-8-sig", errors="replace") as text:
                while line := text.readline(MAX_TRACE_LINE_BYTES + 1):
                    number += 1
                    if "\0" in line:
                        raise BadInput(f"{name} is UTF-16, or not text. Save it as UTF-8 text, plain or with gzip.")
                    if len(line) > MAX_TRACE_LINE_BYTES:
                        limit = format_size(MAX_TRACE_LINE_BYTES)
                        raise TooLarge(f"{name}, line {number}, is past the limit of {limit}. Put one job on a line.")
                    if not line.isspace():
                        yield number, line.rstrip("\n")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput(f"{name} is damaged or cut short, after line {number}. Get the file again.") from None
    except OSError as error:
        raise BadInput(f"cannot read {printable(path)}: {error.strerror}. Check the path.") from None


@contextmanager
def at_line(name: str, number: int) -> Iterator[None]:
    """Put the file's name and the line's number before any BadInput that is raised in the block."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{name}, line {number}: {error}") from None


def number_in(text: str, what: str, least: float = 0, most: float = 1e15) -> float:
    """Parse a number within these bounds, or raise BadInput with `what` as its name."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        cause = "is not a number" if math.isnan(number) else f"is outside {least:,.0f} to {most:,.0f}"
        raise BadInput(f"{what} is {quoted(text)}, which {cause}. Fix or remove that line.")
    return number


def count_in(row: Row, column: str, most: int) -> int:
    """Parse the whole number in one cell of a row, or raise BadInput."""
    text = row[column]
    number = number_in(text, column, most=most)
    if number % 1 or re.fullmatch(r"[0-9]{1,3}\.[0-9]{3}", text):  # a spreadsheet may write 12000 as 12.000
        raise BadInput(f"{column} is {quoted(text)}. Write a whole number, with digits alone.")
    return int(number)


def is_given(row: Row, column: str) -> bool:
    """Whether a row has a value in this column, as opposed to nothing or a word such as `NA`."""
    return row.get(column, "").lower() not in _NO_VALUE


def columns_in(line: str) -> tuple[list[str], str]:
    """Return the column names in a table's first line, in lower case, and the delimiter between them."""
    delimiter = max(_DELIMITERS, key=line.count)
    return [
        re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower()) for name in line.split(delimiter)
    ], delimiter


def find_table(head: list[Line], names: set[str]) -> int | None:
    """Return the index of the first line that names any of these columns. A title may stand above it."""
    tables = (at for at, (_, line) in enumerate(head) if len(columns := columns_in(line)[0]) > 1 and names & {*columns})
    return next(tables, None)


def rows(name: str, head: list[Line], rest: Iterable[Line], needed: Iterable[str] = ()) -> Iterator[tuple[int, Row]]:
    """Yield the rows of a table with their line numbers. The first line of `head` names the columns."""
    columns, delimiter = columns_in(head[0][1])
    while not columns[-1]:
        columns.pop()
    if missing := [column for column in needed if column not in columns]:
        raise BadInput(f"{name}, line {head[0][0]}, has no column {missing[0]}. It needs: {', '.join(needed)}.")
    for number, line in chain(head[1:], rest):
        try:
            cells = _cells(line, delimiter, columns)
        except csv.Error as error:
            raise BadInput(f"{name}, line {number}: {error}. Fix or remove that line.") from None
        is_head = [cell.lower() for cell in cells[: len(columns)]] == columns  # joined files repeat it
        is_sum = delimiter != "|" and cells[0].lower().rstrip(":") in _SUMS  # from sacct, that is a job's name
        if is_head or is_sum or not any(cells):
            continue
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            raise BadInput(
                f"{name}, line {number}, has {plural(len(cells), 'cell')}, and line {head[0][0]} names"
                f" {plural(len(columns), 'column')}. Fix or remove that line."
            )
        yield number, dict(zip(columns, cells, strict=False))


def _cells(line: str, delimiter: str, columns: list[str]) -> list[str]:
    """Split one line of a table into its cells."""
    if delimiter != "|":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    cells = [cell.strip().strip('"') for cell in line.split("|")]  # sacct quotes nothing, not even a | in a job's name
    if "jobname" in columns and any(cells[len(columns) :]):
        at = columns.index("jobname")
        del cells[at : at + len(cells) - len(columns) - (not cells[-1])]
    return cells
