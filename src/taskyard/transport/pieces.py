"""Download the pieces of snapshots and returned files, and check them against their names."""

from collections.abc import Callable, Iterator

from taskyard.model.code import packs
from taskyard.model.code.bodies import MOST_IN_A_BATCH, PieceNames, Pieces
from taskyard.model.errors import TaskyardError


def download(names: list[str], ask: Callable[[PieceNames], Pieces]) -> Iterator[bytes]:
    """Yield these pieces in order. `ask` makes one request, whose answer may have only the first few."""
    at = 0
    while at < len(names):
        for piece in ask(PieceNames(names[at : at + MOST_IN_A_BATCH])).pieces:
            if packs.name_of(piece) != names[at]:
                raise TaskyardError(f"the server's copy of the piece {names[at]} is damaged. Check the server's disk.")
            at += 1
            yield piece
