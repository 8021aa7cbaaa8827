"""Start each line of output with the item or the id of the task that wrote it, for `--tag`."""

from collections.abc import Iterator

from msgspec.structs import replace

from taskyard.model.api import Piece
from taskyard.model.text import printable, to_bytes

_LONGEST_LINE_BYTES = 1024 * 1024  # a longer line is printed in parts, each with the tag


class Tagger:
    """Turns the pieces of one job's output into whole lines, each with a tag and a tab in front.

    The tag is the task's item, or its id if it has none. With `with_id`, it always begins with the id. An unfinished
    line is held back. Unless the tasks' pieces are `interleaved`, it is ended when another task's output begins.
    """

    def __init__(self, job: int, *, interleaved: bool, with_id: bool = False) -> None:
        self._job, self._interleaved, self._with_id = job, interleaved, with_id
        self._unfinished: dict[tuple[int, str], Piece] = {}  # by task and stream

    def lines(self, piece: Piece) -> Iterator[Piece]:
        """Yield the lines that this piece completes."""
        if not self._interleaved and any(index != piece.index for index, _ in self._unfinished):
            yield from self.rest()
        earlier = self._unfinished.pop((piece.index, piece.stream), None)
        whole, newline, rest = (earlier.data + piece.data if earlier else piece.data).rpartition(b"\n")
        if newline:
            yield self._tagged(piece, whole)
        if len(rest) >= _LONGEST_LINE_BYTES:
            yield self._tagged(piece, rest)
        elif rest:
            self._unfinished[piece.index, piece.stream] = replace(piece, data=rest)

    def rest(self) -> list[Piece]:
        """End the unfinished lines, and return them."""
        pieces, self._unfinished = self._unfinished.values(), {}
        return [self._tagged(piece, piece.data) for piece in pieces]

    def _tagged(self, piece: Piece, lines: bytes) -> Piece:
        """Return a piece with these lines, which lack their last newline."""
        id = f"{self._job}.{piece.index}"
        text = id if piece.item is None else f"{id} {piece.item}" if self._with_id else piece.item
        tag = to_bytes(printable(text)) + b"\t"
        return replace(piece, data=tag + lines.replace(b"\n", b"\n" + tag) + b"\n")
