"""Work out what a terminal would show of one stream of output, with the emulator pyte."""

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyte
from pyte.screens import Char, StaticDefaultDict, wcwidth

COLUMNS = 2000  # a longer line wraps
_ROWS = 100  # how far a program can move back up
_BLANK = Char(" ")
_ALTERNATE_SCREEN = {47, 1047, 1049}
_cell = lru_cache(maxsize=4096)(Char)
# Sequences that show nothing, and of which pyte would show a part: colours with colons, keyboard modes, device strings.
_UNKNOWN_TO_PYTE = re.compile(r"\x1b(?:\[[0-9;:]*m|\[[<=>][0-9;]*[@-~]|[P_^X][^\x1b]*\x1b\\)")


class _Row(StaticDefaultDict[int, Char]):
    """The cells of one row, by column."""

    def __init__(self, stamp: int) -> None:
        super().__init__(_BLANK)
        self.stamp: float = stamp  # of the data that last wrote to it
        self.begun: int | None = None  # the stamp of the data that first did

    def text(self) -> str:
        return "".join([self[column].data for column in range(max(self, default=-1) + 1)]).rstrip()


class _Screen(pyte.Screen):
    """A screen without colours that keeps the rows which scroll off it, and notes when each row was written."""

    def __init__(self, most_lines: int) -> None:
        self.stamp = 0  # of the data that is being fed
        self.scrolled: deque[tuple[float, str]] = deque(maxlen=most_lines)  # each row's stamp and text
        self.has_dropped = False  # more rows have scrolled off than are kept
        super().__init__(COLUMNS, _ROWS)
        self.rows: dict[int, _Row] = defaultdict(lambda: _Row(self.stamp))
        self.buffer = self.rows  # type: ignore[assignment]

    def draw(self, data: str) -> None:
        """Write text at the cursor. pyte's own loop is too slow for hours of progress bars, and stops at a joiner."""
        if self.cursor.x + len(data) <= COLUMNS and all(wcwidth(each) == 1 for each in set(data)):
            self.rows[self.cursor.y].update(enumerate(map(_cell, data), self.cursor.x))
            self.cursor.x += len(data)
        else:
            for character in data:
                super().draw(character)
        row = self.rows[self.cursor.y]
        row.stamp, row.begun = self.stamp, row.begun or self.stamp

    def linefeed(self) -> None:
        """Begin a new line, as a terminal's driver makes a newline do.

        A worker sends stdout before the stderr of the same moment. So a line that was begun earlier, such as a progress
        bar, is taken to have ended before the data that came just ahead of its end.
        """
        row = self.rows[self.cursor.y]
        row.stamp = max(row.begun or self.stamp, self.stamp - 1.5)
        self.index()
        self.carriage_return()

    def index(self) -> None:
        """Move down, and keep the top row if that scrolls it off."""
        if self.cursor.y == _ROWS - 1 and self.margins is None:
            self._keep(self.rows[0])
        super().index()

    def _keep(self, row: _Row) -> None:
        self.has_dropped |= len(self.scrolled) == self.scrolled.maxlen
        self.scrolled.append((row.stamp, row.text()))

    def _turn_page(self) -> None:
        """Scroll every row off, which leaves the screen empty."""
        for row in self.used_rows():
            self._keep(row)
        self.rows.clear()

    def used_rows(self) -> list[_Row]:
        """Return the rows down to the cursor or to the last with text, whichever is further."""
        last = max((number for number, row in self.rows.items() if row.text()), default=-1)
        return [self.rows[number] for number in range(max(last + 1, self.cursor.y))]

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        """Erase to the end of the row, to its start, or all of it, without visiting its empty columns."""
        row, cursor = self.rows[self.cursor.y], self.cursor.x
        erased = {0: range(cursor, COLUMNS), 1: range(cursor + 1), 2: range(COLUMNS)}.get(how, ())
        for column in [each for each in row if each in erased]:
            del row[column]

    def set_mode(self, *modes: int, **options: Any) -> None:
        """Give a full-screen program an empty screen. Other modes would only change the looks or the size."""
        if options.get("private") and not _ALTERNATE_SCREEN.isdisjoint(modes):
            self._turn_page()
            self.cursor_position()

    reset_mode = set_mode

    def alignment_display(self) -> None:
        """Ignore the test pattern, which would fill every cell."""


class Emulator:
    """A terminal that one stream is written to. It keeps what is on its screen, and some lines from before that."""

    def __init__(self, most_lines: int) -> None:
        self._screen = _Screen(most_lines)
        self._parser = pyte.Stream(self._screen)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def feed(self, data: bytes, stamp: int) -> None:
        """Write data, which may end in mid-character or mid-sequence. Stamps count pieces of data from 1."""
        self._screen.stamp = stamp
        text = _UNKNOWN_TO_PYTE.sub("", self._decode(data)).replace("\0", r"\x00")  # or data would look like no output
        # pyte raises these for a malformed sequence, and drops the rest of the text, so each is fed by itself.
        for part in re.split(r"(\x1b\[[^@-~]*[@-~]|\n)", text):
            with suppress(TypeError, ValueError, UnboundLocalError):
                self._parser.feed(part)

    @property
    def has_dropped(self) -> bool:
        """Whether there were earlier lines than those that it has kept."""
        return self._screen.has_dropped

    def lines(self) -> Iterator[tuple[float, str]]:
        """Yield each line from the top, with the latest stamp of any line so far."""
        latest = 0.0
        for stamp, text in [*self._screen.scrolled, *((row.stamp, row.text()) for row in self._screen.used_rows())]:
            yield (latest := max(latest, stamp)), text
