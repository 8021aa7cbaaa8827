"""Sets of task positions, kept as ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # start, and the position after the last


class Spans:
    """A mutable set of task positions, kept as ranges. Each range excludes its `stop`."""

    __slots__ = ("_edges", "count")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # start, stop, start, stop, strictly rising
        self.count = 0  # how many positions are in the set
        for start, stop in spans:
            self.add(start, stop)

    def __bool__(self) -> bool:
        return self.count > 0

    def __contains__(self, position: int) -> bool:
        return bisect_right(self._edges, position) % 2 == 1

    def __iter__(self) -> Iterator[Span]:
        """Iterate over a copy of the ranges, so that the set may change meanwhile."""
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def first(self) -> Span:
        """Return the lowest range. The set must not be empty."""
        return self._edges[0], self._edges[1]

    def add(self, start: int, stop: int) -> None:
        self._paint(start, stop, 1)

    def remove(self, start: int, stop: int) -> None:
        self._paint(start, stop, 0)

    def within(self, start: int, stop: int) -> list[Span]:
        """Return the parts of the set that lie between `start` and `stop`."""
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        edges = [start] * (low % 2) + self._edges[low:high] + [stop] * (high % 2)
        return list(zip(edges[::2], edges[1::2], strict=True)) if start < stop else []

    def _paint(self, start: int, stop: int, inside: int) -> None:
        """Add the range to the set if `inside` is 1, or remove it if `inside` is 0."""
        if start >= stop:
            return
        edges = self._edges
        low, high = bisect_left(edges, start), bisect_right(edges, stop)
        covered = (stop if high % 2 else 0) - (start if low % 2 else 0)
        for at in range(low, high):
            covered += edges[at] if at % 2 else -edges[at]
        self.count += (stop - start) * inside - covered
        edges[low:high] = [start] * (low % 2 != inside) + [stop] * (high % 2 != inside)


def positions(spans: Iterable[Span]) -> Iterator[int]:
    """Yield every position in these ranges."""
    for start, stop in spans:
        yield from range(start, stop)
