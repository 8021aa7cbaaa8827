"""Which blobs each call of an assignment needs.

An assignment lists the blobs of all calls that were submitted with its own. A worker that has to download them takes
only the parts that its calls use, in their order, and starts each call as soon as it has those.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from taskyard.model import blob_names
from taskyard.model.messages.wire import Assign
from taskyard.pickling.stored import REFERENCE_BYTES, Reference
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.transfers import Piece

_MOST_REMEMBERED = 64  # assignments


@dataclass(slots=True)
class Stretch:
    """Consecutive calls of an assignment that need the same blobs."""

    stop: int  # the rank of the first call after it
    pieces: list[Piece]  # all that its calls need


def _stretches(assign: Assign) -> list[Stretch]:
    """Divide an assignment's calls into stretches."""
    listed = set(assign.blobs)
    runs: list[tuple[int, dict[str, tuple[int, int]]]] = []  # each with the bytes that it needs of each segment
    for stop, item in enumerate(assign.items, 1):
        starts = [at for at in blob_names.find_segments(item) if at + REFERENCE_BYTES <= len(item)]
        references = [each for at in starts if (each := Reference.decode(item, at)).segment in listed]
        is_alike = runs and runs[-1][1].keys() == {each.segment for each in references}
        spans = runs.pop()[1] if is_alike else {}
        for name, offset, size, _ in references:
            start, end = spans.get(name, (offset, offset))
            spans[name] = min(start, offset), max(end, offset + size)
        runs.append((stop, spans))
    named = {name for _, spans in runs for name in spans}
    common = [Piece(name) for name in assign.blobs if name not in named and not blob_names.is_argument_segment(name)]
    return [Stretch(stop, [*common, *map(_piece, spans, spans.values())]) for stop, spans in runs]


def _piece(name: str, span: tuple[int, int]) -> Piece:
    """Return what to download of a segment. A segment of results is taken whole, as it may be here already."""
    return Piece(name, span) if blob_names.is_argument_segment(name) else Piece(name)


class CallBlobs:
    """Finds the stretches of a backlog, and remembers those of the latest assignments."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Assign, list[Stretch]]] = {}  # by the assignment's id

    def stretches_of(self, backlog: Sequence[LocalAttempt]) -> Iterator[tuple[int, list[Piece]]]:
        """Yield the backlog's stretches in order, each as its number of calls that are left and what they need."""
        at = 0
        while at < len(backlog):
            call = backlog[at]
            stretches = self._of(call.assign)
            stretch = stretches[bisect_right(stretches, call.rank, key=lambda each: each.stop)]
            yield stretch.stop - call.rank, stretch.pieces
            at += stretch.stop - call.rank

    def _of(self, assign: Assign) -> list[Stretch]:
        known = self._known.get(assign.id)
        if known is None or known[0] is not assign:  # ids begin again with a new store
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            known = self._known[assign.id] = assign, _stretches(assign)
        return known[1]
