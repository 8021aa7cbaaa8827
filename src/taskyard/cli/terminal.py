"""Print tables, JSON and messages. Control characters in users' text are escaped here."""

import os
import re
import sys
import time
from collections.abc import Sequence
from unicodedata import combining, east_asian_width

import click

from taskyard.model.text import encode_json, printable

COLOURS = {  # of the states of tasks and workers
    **dict.fromkeys(("succeeded", "ready"), "green"),
    **dict.fromkeys(("failed", "timed-out", "lost", "unreachable", "quarantined", "dead"), "red"),
    **dict.fromkeys(
        ("waiting", "held", "paused", "booked", "draining", "drained", "upgrading", "reconnecting"), "yellow"
    ),
    **dict.fromkeys(("excluded", "low-disk", "low-memory"), "yellow"),
    "running": "cyan",
}
_NARROWEST = 8
_READABLE = 24
_BAR_CELLS = 20


def print_json(value: object) -> None:
    click.echo(encode_json(value, indent=2 if sys.stdout.isatty() else None))


def say(text: str = "") -> None:
    """Print a line of a command's result to stdout."""
    click.echo(printable(text))


def notify(text: str) -> None:
    """Print a message to stderr, after the prefix `taskyard:`."""
    tell(f"taskyard: {text}")


def tell(text: str) -> None:
    """Print text to stderr, wrapped to the terminal's width."""
    click.echo("\n".join(folded(line, 2) for line in text.split("\n")), err=True)


def say_sentences(text: str) -> None:
    """Print text to stdout, wrapped to the terminal's width."""
    click.echo(folded(text, 1))


def folded(line: str, descriptor: int) -> str:
    """Wrap a line between words if `descriptor` is a terminal. A `command` stays whole, so that it can be copied."""
    line, columns = printable(line), columns_of(descriptor)
    if columns is None or _width(line) <= columns:
        return line
    indent = " " * (len(line) - len(line.lstrip()))
    first, *words = re.findall(r"(?:`[^`]*`|\S)+", line) or [""]
    lines = [indent + first]
    for word in words:
        if _width(f"{lines[-1]} {word}") <= columns:
            lines[-1] += f" {word}"
        else:
            lines.append(f"{indent}  {word}")
    return "\n".join(lines)


def columns_of(descriptor: int) -> int | None:
    """Return the terminal's width, or None if `descriptor` is not a terminal and so its output is never cut."""
    if not os.isatty(descriptor):
        return None
    return os.get_terminal_size(descriptor).columns or 80


def can_redraw() -> bool:
    """Return whether stderr is a terminal on which a line can be overwritten."""
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def bar(done: int, total: int) -> str:
    """Return the characters of a progress bar."""
    return ("█" * (done * _BAR_CELLS // total)).ljust(_BAR_CELLS, "░")


def _width(text: str) -> int:
    """Return how many terminal columns the text takes up."""
    if text.isascii():
        return len(text)
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def fit(text: str, width: int) -> str:
    """Shorten text to `width` columns, ending it with an ellipsis if it was cut."""
    if _width(text) <= width:
        return text
    text = text[: max(width - 1, 0)]
    while text and _width(text) >= width:
        text = text[:-1]
    return text + "…"


def _fit_cell(text: str, width: int, head: str) -> str:
    """Shorten a table's cell. A path in the ITEM column loses its start, since paths differ at their ends."""
    return fit(text[::-1], width)[::-1] if head == "ITEM" and "/" in text else fit(text, width)


def lay_out(
    heads: Sequence[str],
    rows: Sequence[Sequence[object]],
    columns: int | None,
    *,
    shrink: Sequence[str] = (),
    spare: Sequence[str] = (),
) -> list[list[str]]:
    """Return the heads and rows of a table as padded cells, to be joined by two spaces. Empty columns are left out.

    To fit it into a number of `columns`, the widest of those named in `shrink` are shortened. Where that would leave
    little of them, those named in `spare` are left out first.
    """
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = {at: max(_width(row[at]) for row in [heads, *cells]) for at in range(len(heads))}
    widths = {at: width for at, width in widths.items() if any(row[at] for row in cells)}
    for head in spare:
        readable = (min(width, _READABLE) if heads[at] in shrink else width for at, width in widths.items())
        if columns and sum(readable) + 2 * (len(widths) - 1) > columns:
            widths.pop(heads.index(head), None)
    while columns and sum(widths.values()) + 2 * (len(widths) - 1) > columns:
        widest = max((at for at in widths if heads[at] in shrink), key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _NARROWEST:
            break
        widths[widest] = min(widths[widest] - 1, columns)
    fitted = (
        [(_fit_cell(row[at], width, heads[at]), width) for at, width in widths.items()] for row in [heads, *cells]
    )
    return [[text + " " * (width - _width(text)) for text, width in row] for row in fitted]


def print_table(
    heads: Sequence[str], rows: Sequence[Sequence[object]], *, shrink: Sequence[str] = (), spare: Sequence[str] = ()
) -> None:
    """Print a table to stdout. On a terminal, it is fitted to the width as `lay_out` describes."""
    columns = columns_of(1)
    table = lay_out(heads, rows, columns, shrink=shrink, spare=spare)
    coloured = columns and not os.environ.get("NO_COLOR")
    lines = []
    for row in table:
        parts = []
        for head, cell in zip(table[0], row, strict=True):
            text = cell.rstrip()
            if coloured and (row is table[0] or head.rstrip() == "STATE"):
                text = click.style(text, bold=True) if row is table[0] else click.style(text, fg=COLOURS.get(text))
            parts.append(text + cell[len(cell.rstrip()) :])
        lines.append("  ".join(parts).rstrip())
    click.echo("\n".join(lines))


def clock_time(at: float) -> str:
    """Format a Unix time as a local time of day, with the date unless it is today."""
    today = time.localtime(at)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M", time.localtime(at))
