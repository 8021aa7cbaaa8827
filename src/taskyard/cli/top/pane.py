"""The widget that shows one of `top`'s tables."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.events import Click
from textual.widget import Widget

from taskyard.cli.terminal import COLOURS, lay_out
from taskyard.cli.top.tables import Row, Table

FRAME_LINES = 2  # a pane's title, and the heads of its columns


class Pane(Widget, can_focus=True):
    """A table with a cursor, which stays on the same job or task as the rows change.

    It draws only the lines in view, and fits its columns to its width, so that it never scrolls sideways.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("pagedown", "move(10)", show=False),
        Binding("home", "move(-100000)", show=False),
        Binding("end", "move(100000)", show=False),
    ]

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self.table: Table | None = None
        self._cursor = 0  # the number of the selected row
        self._first = 0  # and of the first row in view

    @property
    def selected(self) -> Row | None:
        """The row under the cursor, if there are any."""
        return self.table.rows[self._cursor] if self.table and self.table.rows else None

    def show(self, table: Table) -> None:
        """Replace the rows."""
        before, self.table = self.selected, table
        keys = [row.key for row in table.rows]
        self._select(keys.index(before.key) if before and before.key in keys else self._cursor)

    def action_move(self, rows: int) -> None:
        self._select(self._cursor + rows)

    def on_click(self, click: Click) -> None:
        self._select(self._first + click.y - FRAME_LINES)

    def _select(self, number: int) -> None:
        self._cursor = max(min(number, len(self.table.rows) - 1 if self.table else 0), 0)
        self.refresh()

    def render(self) -> Text:
        """Draw the title, the heads, and as many rows around the cursor as fit."""
        if (table := self.table) is None:
            return Text()
        width, fitting = self.size.width, max(self.size.height - FRAME_LINES, 1)
        self._first = max(min(self._first, self._cursor, len(table.rows) - fitting), self._cursor - fitting + 1, 0)
        shown = range(self._first, min(self._first + fitting, len(table.rows)))
        place = f", rows {shown.start + 1}-{shown.stop} " if len(shown) < len(table.rows) else " "
        lines = [Text(f"─ {table.heading}{place}".ljust(width, "─"), "bold cyan" if self.has_focus else "cyan")]
        if table.rows:
            cells = [row.cells for row in table.rows]
            heads, *rows = lay_out(table.heads, cells, width, shrink=table.shrink, spare=table.spare)
            lines.append(Text("  ".join(heads), "bold"))
            lines += [self._line(heads, rows[number], table.rows[number], number == self._cursor) for number in shown]
        for line in lines:
            line.truncate(width, overflow="crop", pad=True)
        return Text("\n").join(lines)

    def _line(self, heads: list[str], cells: list[str], row: Row, is_selected: bool) -> Text:
        """Draw one row, with its state in colour."""
        if is_selected and self.has_focus:
            return Text("  ".join(cells), "reverse")
        colours = [
            COLOURS.get(cell.strip(), "") if head.strip() == "STATE" else "yellow" * row.is_flagged
            for head, cell in zip(heads, cells, strict=True)
        ]
        return Text("  ").join(map(Text, cells, colours))
