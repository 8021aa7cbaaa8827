"""Read the files of --each, --commands, --table and `config apply`, as people really save them."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice
from operator import itemgetter

from taskyard.model.command.columns import COLUMN_LIKE, key_of, names_in
from taskyard.model.command.items import Items, as_lines, as_rows
from taskyard.model.command.spec import Table
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_BODY_BYTES, MAX_ITEM_BYTES, MAX_TASKS
from taskyard.model.text import from_bytes, plural, printable, quoted, to_bytes
from taskyard.model.units import format_size

_DELIMITERS = ",;\t"
_RAW = "raw"  # in place of an encoding: the bytes stay as they are
_MOST_TITLE_ROWS = 20
_ROW = r'(?=[^\s,;])(?:"[^"]*+"|[^\r\n])++'  # what follows its first cells that are empty
_CHUNK_BYTES = 256 * 1024


def _name(path: str) -> str:
    """Return what error messages call this file."""
    return "the standard input" if path == "-" else printable(path)


def _expanded(path: str) -> str:
    """Expand a leading ~, which a shell leaves alone in --each=~/list."""
    return path if os.path.lexists(path) else os.path.expanduser(path)


def _read(path: str) -> bytes:
    """Return the bytes of a file, or of stdin for `-`. Refuse more than a request can carry."""
    try:
        with open(0 if path == "-" else _expanded(path), "rb", closefd=path != "-") as file:
            data = file.read(MAX_BODY_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {_name(path)}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BODY_BYTES:
        raise TooLarge(f"{_name(path)} is past the limit of {format_size(MAX_BODY_BYTES)}. Split it into several jobs.")
    return data


def read_text(path: str) -> bytes:
    """Read a text file, without its byte order mark. Bytes that are not UTF-8 stay, as they may be file names."""
    data = _read(path)
    if b"\0" in data:
        raise BadInput(f"{_name(path)} holds NUL bytes: it is UTF-16, or not text. Save it as UTF-8 text.")
    return data.removeprefix(codecs.BOM_UTF8)


def _read_items(path: str, encoding: str | None, *, null: bool = False, nul_remedy: str = "") -> bytes:
    """Return the file in UTF-8 if its encoding is given, and otherwise as it is."""
    data = _read(path)
    if encoding not in (None, _RAW):
        try:
            data = to_bytes(data.decode(encoding))
        except UnicodeError:
            raise BadInput(f"{_name(path)} is not {printable(encoding)} text. Give its real --encoding.") from None
        except (LookupError, ValueError):
            raise BadInput(f"--encoding: {quoted(encoding)} is not known. Give one like cp1252 or utf-16.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and encoding != _RAW:
        raise BadInput(f"{_name(path)} is UTF-16. Save it as UTF-8, or add --encoding utf-16.")
    if null:
        return data
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInput(f"{_name(path)} is a workbook or an archive, and not text. Save it as CSV.")
    if b"\0" in data:
        raise BadInput(
            f"{_name(path)} holds NUL bytes: it is UTF-16, or not text."
            f" Save it as UTF-8 text, or add --encoding utf-16-le{nul_remedy}."
        )
    return data.removeprefix(codecs.BOM_UTF8)


def _check_utf8(path: str, data: bytes, is_file_name: Callable[[bytes], bool] = lambda line: False) -> None:
    """Raise `BadInput` for the first line that is neither UTF-8 nor a file name."""
    try:
        data.decode()
    except UnicodeDecodeError:
        for number, line in enumerate(_split(data), 1):
            if line.decode(errors="ignore").encode() != line and not is_file_name(line):
                raise BadInput(
                    f"{_name(path)}, line {number}, is not UTF-8: {quoted(from_bytes(line))}.\nName its encoding, such"
                    f" as --encoding cp1252 for Windows-1252. To pass its bytes on as they are, add --encoding {_RAW}."
                ) from None


def read_script(path: str) -> str:
    """Read a script, and give it Unix line ends."""
    text = read_text(path)
    return from_bytes(text.replace(b"\r\n" if b"\n" in text else b"\r", b"\n"))


def _split(data: bytes, *, null: bool = False) -> Iterator[bytes]:
    """Yield the lines or, with `null`, the parts between NUL bytes. Only a few of them are in memory at once."""
    edge, start = re.compile(rb"\0" if null else rb"\r\n?|\n"), 0
    while start < len(data):
        stop = found.end() if (found := edge.search(data, start + _CHUNK_BYTES)) else len(data)
        chunk, start = data[start:stop], stop
        yield from chunk.removesuffix(b"\0").split(b"\0") if null else chunk.splitlines()


def _in_pages(path: str, items: Iterable[bytes], cells: int = 1) -> Items:
    """Put a file's items into pages, and refuse too many."""
    rest = iter(items)
    paged = Items(islice(rest, MAX_TASKS), cells=cells)
    if next(rest, None) is not None:
        raise _too_many(path)
    return paged


def _too_many(path: str) -> TooLarge:
    return TooLarge(f"{_name(path)} is past the limit of {MAX_TASKS:,} tasks. Split it into several jobs.")


def read_lines(path: str, *, null: bool = False, comments: bool = False, encoding: str | None = None) -> Sequence[str]:
    """Return a file's items: its lines that are not blank or, with `null`, its parts between NUL bytes.

    With `comments`, lines that begin with # are left out.
    """
    data = _read_items(path, encoding, null=null, nul_remedy="" if comments else ", or add --null")
    # What another program pipes in is often file names, which need not be UTF-8. Those never end in CRLF.
    if encoding is None and not null and (path != "-" or b"\r\n" in data):
        _check_utf8(path, data, is_file_name=os.path.lexists)

    def kept_lines() -> Iterator[bytes]:
        for number, line in enumerate(_split(data, null=null), 1):
            if len(line) > MAX_ITEM_BYTES:
                raise TooLarge(f"{_name(path)}, line {number}, is past the limit of 64K. Pass a file name instead.")
            if (line if null else line.strip()) and not (comments and line.lstrip().startswith(b"#")):
                yield line

    items = _in_pages(path, kept_lines())
    if not items:
        raise BadInput(f"{_name(path)} is empty, so there is nothing to run. Put one task on each line.")
    return as_lines(items)


def read_table(path: str, command: Iterable[str] = (), *, encoding: str | None = None, checked: bool = True) -> Table:
    """Read a CSV file, detecting its delimiter and its header.

    With `checked`, refuse rows that look like totals or units.

    The placeholders in `command` show which row is the header, and which columns are worth checking.
    """
    data = _read_items(path, encoding)
    if encoding is None:
        _check_utf8(path, data)
    text, names, delimiters = from_bytes(data), names_in(command), _DELIMITERS
    if text[:4].lower() == "sep=" and text[5:6] in "\r\n":  # Excel's own way of saying
        delimiters, text = text[4:5] or _DELIMITERS, text[5:]
    starts = {each: list(islice(_rows(path, text, each, strict=False), 50 + _MOST_TITLE_ROWS)) for each in delimiters}
    headers = {each: _header_position([row for _, row in rows], names) for each, rows in starts.items()}
    delimiter = max(delimiters, key=lambda each: _plausibility(starts[each], headers[each]))
    if next(islice(re.finditer(_ROW, text), MAX_TASKS + 1 + (headers[delimiter] or 0), None), None):
        raise _too_many(path)  # reading them would take a minute
    numbered = islice(_rows(path, _unpadded(text, delimiter), delimiter, strict=True), headers[delimiter], None)
    table, lines = _table_of(path, numbered)
    if checked:
        from taskyard.cli.items.table_checks import doubts

        keys = set(map(key_of, names))
        used = [at for at, name in enumerate(table.columns) if key_of(name) in keys] or list(range(len(table.columns)))
        if doubt := next(doubts(table, lines, used, delimiter), None):
            raise BadInput(f"{_name(path)}, {doubt}, or add --unchecked-table if it is meant.")
    return table


def _table_of(path: str, numbered: Iterator[tuple[int, list[str]]]) -> tuple[Table, Sequence[int]]:
    """Return the table whose header is the first of these rows, and the line number of each of its own rows."""
    from array import array

    header_line, header = next(numbered, (0, []))
    columns, lines = [name.strip() for name in header], array("I")
    while columns and not columns[-1]:
        columns.pop()
    width = len(columns)

    def items() -> Iterator[bytes]:
        for line, row in numbered:
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise BadInput(
                    f"{_name(path)}, line {line}, has {plural(len(row), 'cell')}, and line {header_line} names"
                    f" {plural(width, 'column')}.\nBegin with the column names, and give each row a cell for each."
                )
            lines.append(line)
            yield to_bytes("\0".join(compress(row, columns)))

    named = list(filter(None, columns))
    if not (paged := _in_pages(path, items(), len(named))):
        raise BadInput(f"{_name(path)} has no rows. Name the columns in its first line, and put one task on each next.")
    return Table(named, as_rows(paged)), lines


def _header_position(rows: list[list[str]], names: set[str]) -> int | None:
    """Return the position of the row that names the command's columns, if it is the first or follows a title."""
    needed = {key_of(name) for name in names - {"index"} if re.fullmatch(COLUMN_LIKE, name)}
    mentioned = set(map(key_of, names))
    keys = [{key_of(cell) for cell in row if cell.strip()} for row in rows[: _MOST_TITLE_ROWS + 1]]
    for at, found in enumerate(keys):
        if needed <= found and mentioned & found:
            return at if _is_below_titles(rows, at, mentioned) else None
    return None


def _is_below_titles(rows: list[list[str]], at: int, mentioned: set[str]) -> bool:
    """Return whether the rows above row `at` are titles, and not the real header of a table on its side."""
    from taskyard.cli.items.table_checks import is_number

    header = rows[at]
    widest = max((sum(map(bool, row)) for row in rows[:at]), default=0)
    if widest <= 1:
        return True
    below = (
        cell for row in rows[at + 1 :] for name, cell in zip(header, row, strict=False) if key_of(name) in mentioned
    )
    return not any(map(is_number, header)) and (widest <= len(header) - 2 or any(map(is_number, below)))


def _plausibility(rows: list[tuple[int, list[str]]], header: int | None) -> tuple[bool, bool, int]:
    """Score the rows that one delimiter gives. The delimiter with the highest score is used.

    A column's name may hold a comma, so rows of equal length count for more than a larger number of columns.
    """
    widths = [len(row) for _, row in rows[header:][:50]] or [0]
    return header is not None, widths[0] > 1 and len(set(widths)) == 1, widths[0]


def _unpadded(text: str, delimiter: str) -> str:
    """Remove spaces at the ends of cells, except within quotes. `csv` skips only those at their starts."""
    if " " not in text:
        return text
    edge = f"[^{re.escape(delimiter)}\r\n]"
    return re.sub(rf'(?<!{edge})( *+"(?:[^"]++|"")*+")|(?<! ) ++(?!{edge})', r"\1", text)


def _rows(path: str, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with its line number."""
    import csv

    lines = map(itemgetter(0), re.finditer(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        yield from ((reader.line_num, row) for row in reader if "".join(row).strip())
    except csv.Error as error:
        remedy = "A row holds 64K at most" if "limit" in str(error) else 'Write a " inside a quoted cell as ""'
        raise BadInput(f"{_name(path)}, line {reader.line_num}: {error}. {remedy}.") from None
