"""Where each task of a job stands, kept as runs of tasks that stand alike."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Iterator

from taskyard.model.records import Standing
from taskyard.model.states import State

Run = tuple[int, int, Standing]


class TaskMap:
    __slots__ = ("_standings", "_starts", "_unsaved", "size")

    def __init__(self, size: int, runs: list[tuple[int, Standing]], *, saved: bool) -> None:
        self.size = size
        self._starts = [start for start, _ in runs]  # rising from 0
        self._standings = [standing for _, standing in runs]  # neighbours differ
        # The starts that changed since the last save, and whether the store has a row for each.
        self._unsaved = {} if saved else dict.fromkeys(self._starts, False)

    def at(self, position: int) -> Standing:
        return self._standings[bisect_right(self._starts, position) - 1]

    def grow(self, count: int, standing: Standing) -> None:
        if not self._standings or self._standings[-1] != standing:
            self._starts.append(self.size)
            self._standings.append(standing)
            self._unsaved.setdefault(self.size, False)
        self.size += count

    def runs(self, start: int, stop: int) -> list[Run]:
        if start >= stop:
            return []
        low, high = bisect_right(self._starts, start), bisect_left(self._starts, stop)
        edges = self._starts[low:high]
        return list(zip([start, *edges], [*edges, stop], self._standings[low - 1 : high], strict=True))

    def runs_in(self, spans: Iterable[tuple[int, int]]) -> Iterator[Run]:
        """The runs of each of the spans in turn."""
        return (run for span in spans for run in self.runs(*span))

    def start_of_last(self, count: int, states: Container[State]) -> int:
        """Where the last `count` tasks in these states begin. It looks at no run before them."""
        at, start = len(self._starts), self.size
        while count > 0 and (at := at - 1) >= 0:
            count -= start - self._starts[at] if self._standings[at].state in states else 0
            start = self._starts[at]
        return start

    def set(self, start: int, stop: int, standing: Standing) -> None:
        starts, standings = self._starts, self._standings
        low, high = bisect_left(starts, start), bisect_left(starts, stop)
        new_starts, new_standings = [], []
        if low == 0 or standings[low - 1] != standing:
            new_starts.append(start)
            new_standings.append(standing)
        if high < len(starts) and starts[high] == stop:
            high += standings[high] == standing
        elif stop < self.size and standings[high - 1] != standing:
            new_starts.append(stop)
            new_standings.append(standings[high - 1])
        for position in starts[low:high]:
            self._unsaved.setdefault(position, True)
        for position in new_starts:
            self._unsaved.setdefault(position, False)
        starts[low:high], standings[low:high] = new_starts, new_standings

    def take_changes(self) -> list[tuple[int, Standing | None]]:
        changes: list[tuple[int, Standing | None]] = []
        for position, stored in self._unsaved.items():
            at = bisect_right(self._starts, position) - 1
            if self._starts[at] == position:
                changes.append((position, self._standings[at]))
            elif stored:
                changes.append((position, None))
        self._unsaved = {}
        return changes
