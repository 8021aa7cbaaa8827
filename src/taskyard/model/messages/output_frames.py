"""Pages of output in a binary form, which spares large outputs the cost of base64 and JSON.

A frame is one page: the length of its head in four bytes, the head in JSON, and then the data of its pieces.
"""

from collections.abc import Callable
from itertools import starmap
from typing import Literal

import msgspec

from taskyard.model.api import OutputPage, Piece, TaskOutcome
from taskyard.model.states import State
from taskyard.model.text import decode_json, encode_json

_LENGTH_BYTES = 4


class _Head(msgspec.Struct):
    """A page whose pieces are given as columns and without their data, and whose failures are given as rows."""

    page: OutputPage
    indexes: list[int]
    attempts: list[int]
    streams: list[Literal["stdout", "stderr"]]
    sizes: list[int]
    items: list[str | None]
    failures: list[tuple[int, str | None, State, str]]  # the fields of each `TaskOutcome`


def encode_head(page: OutputPage, sizes: list[int]) -> bytes:
    """Return the part of a frame that comes before the data. `sizes` says how many bytes each piece has."""
    pieces = page.pieces
    head = encode_json(
        _Head(
            page=msgspec.structs.replace(page, pieces=[], failures=[]),
            indexes=[piece.index for piece in pieces],
            attempts=[piece.attempt for piece in pieces],
            streams=[piece.stream for piece in pieces],
            sizes=sizes,
            items=[piece.item for piece in pieces],
            failures=list(map(msgspec.structs.astuple, page.failures)),
        )
    )
    return len(head).to_bytes(_LENGTH_BYTES) + head


def read_page(read: Callable[[int], bytes]) -> OutputPage:
    """Read one frame, with a function that returns exactly the number of bytes that it is asked for."""
    head = decode_json(read(int.from_bytes(read(_LENGTH_BYTES))), _Head)
    head.page.pieces = list(map(Piece, head.indexes, head.attempts, head.streams, map(read, head.sizes), head.items))
    head.page.failures = list(starmap(TaskOutcome, head.failures))
    return head.page
