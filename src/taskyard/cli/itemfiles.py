"""Read the files of --each, --commands, --table and `config apply`, as people really save them."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_BODY_BYTES, MAX_ITEM_BYTES, MAX_TASKS
from taskyard.model.spec import Table
from taskyard.model.text import from_bytes, plural, printable
from taskyard.model.units import format_size

_DELIMITERS = ",;\t"
_COMMAND = rb"(?<![^\r\n])[^\S\r\n]*+[^\s#]"  # the start of a line that is no comment
_ROW = r'(?=[^\s,;])(?:"[^"]*+"|[^\r\n])++'  # what follows its first cells that are empty


def _name(path: str) -> str:
    return "the standard input" if path == "-" else printable(path)


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BODY_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {_name(path)}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BODY_BYTES:
        raise TooLarge(f"{_name(path)} is past the limit of {format_size(MAX_BODY_BYTES)}. Split it into several jobs.")
    return data


def read_text(path: str, nul_remedy: str = "") -> bytes:
    """Bytes that are not UTF-8 stay as they are: they may be file names."""
    data = _read(path)
    if b"\0" in data:
        raise BadInput(f"{_name(path)} holds NUL bytes: it is UTF-16, or not text. Save it as UTF-8 text{nul_remedy}.")
    return data.removeprefix(codecs.BOM_UTF8)


def read_script(path: str) -> str:
    """With Unix line ends, whichever it was saved with."""
    text = read_text(path)
    return from_bytes(text.replace(b"\r\n" if b"\n" in text else b"\r", b"\n"))


def _check_count(path: str, tasks: Iterable[object]) -> None:
    """Before they are kept, which for so many would take gigabytes."""
    if next(islice(tasks, MAX_TASKS, None), None):
        raise TooLarge(f"{_name(path)} is past the limit of {MAX_TASKS:,} tasks. Split it into several jobs.")


def read_lines(path: str, *, null: bool = False, comments: bool = False) -> list[str]:
    data = _read(path) if null else read_text(path, "" if comments else ", or add --null")
    _check_count(path, re.finditer(rb"[^\0]+" if null else _COMMAND if comments else rb"\S[^\r\n]*", data))
    items = []
    for number, line in enumerate(data.split(b"\0") if null else data.splitlines(), 1):
        if len(line) > MAX_ITEM_BYTES:
            raise TooLarge(f"{_name(path)}, line {number}, is past the limit of 64K. Pass a file name instead.")
        if (line if null else line.strip()) and not (comments and line.lstrip().startswith(b"#")):
            items.append(from_bytes(line))
    if not items:
        raise BadInput(f"{_name(path)} is empty, so there is nothing to run. Put one task on each line.")
    return items


def read_table(path: str) -> Table:
    text = from_bytes(read_text(path))
    delimiters = _DELIMITERS
    if text.lower().startswith("sep=") and text[5:6] in "\r\n":  # Excel's own way of saying
        delimiters, text = text[4:5] or _DELIMITERS, text[5:]
    _check_count(path, islice(re.finditer(_ROW, text), 1, None))
    delimiter = max(delimiters, key=lambda each: _plausibility(path, text, each))
    numbered = list(_rows(path, _unpadded(text, delimiter), delimiter, strict=True))
    if len(numbered) < 2:
        raise BadInput(f"{_name(path)} has no rows. Name the columns in its first line, and put one task on each next.")
    columns = [name.strip() for name in numbered[0][1]]
    while not columns[-1]:
        columns.pop()
    for line, row in numbered[1:]:
        if len(row) < len(columns) or any(cell.strip() for cell in row[len(columns) :]):
            raise BadInput(
                f"{_name(path)}, line {line}, has {plural(len(row), 'cell')}, and line {numbered[0][0]} names"
                f" {plural(len(columns), 'column')}.\nBegin with the column names, and give each row a cell for each."
            )
    named = [at for at, name in enumerate(columns) if name]
    return Table([columns[at] for at in named], [[row[at] for at in named] for _, row in numbered[1:]])


def _plausibility(path: str, text: str, delimiter: str) -> tuple[bool, int]:
    """A column's name may hold a comma, so the delimiter that gives even rows wins over the one that gives more."""
    widths = [len(row) for _, row in islice(_rows(path, text, delimiter, strict=False), 50)] or [0]
    return widths[0] > 1 and len(set(widths)) == 1, widths[0]


def _unpadded(text: str, delimiter: str) -> str:
    """Without spaces at the ends of cells, except within quotes. `csv` skips only those at their starts."""
    edge = f"[^{re.escape(delimiter)}\r\n]"
    return re.sub(rf'(?<!{edge})( *+"(?:[^"]++|"")*+")|(?<! ) ++(?!{edge})', r"\1", text)


def _rows(path: str, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that has anything in it, with its line number."""
    import csv
    import io

    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        yield from ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))
    except csv.Error as error:
        remedy = "A row holds 64K at most" if "limit" in str(error) else 'Write a " inside a quoted cell as ""'
        raise BadInput(f"{_name(path)}, line {reader.line_num}: {error}. {remedy}.") from None
