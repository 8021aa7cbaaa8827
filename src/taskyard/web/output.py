"""The end of a job's output as lines, the way a terminal would have left them."""

import re
from dataclasses import dataclass

from taskyard.model.api import Piece

_CONTROL_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\([0B])")
_LONGEST_LINE = 2000


@dataclass(slots=True)
class Line:
    """One line that the task with this index wrote to stdout or stderr."""

    index: int
    stream: str
    data: bytearray

    @property
    def text(self) -> str:
        """The line as a terminal would show it, without colours and cut to a readable length."""
        plain = _CONTROL_SEQUENCE.sub("", self.data.decode(errors="replace"))
        last = plain.rstrip("\r").rpartition("\r")[2].expandtabs()  # a progress bar draws over itself
        return last if len(last) <= _LONGEST_LINE else f"{last[:_LONGEST_LINE]}…"


def lines(pieces: list[Piece]) -> list[Line]:
    """Join pieces of output into lines.

    A piece may end in mid-line or mid-character, and another task's may come before the rest.
    """
    found: list[Line] = []
    unended: dict[tuple[int, int, str], Line] = {}
    for piece in pieces:
        key = piece.index, piece.attempt, piece.stream
        for part in re.findall(rb"[^\n]*\n|[^\n]+", piece.data):
            if key not in unended:
                found.append(unended.setdefault(key, Line(piece.index, piece.stream, bytearray())))
            (unended.pop(key) if part.endswith(b"\n") else unended[key]).data += part.removesuffix(b"\n")
    return found
