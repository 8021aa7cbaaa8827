"""Where each task of a job stands, kept as runs of tasks that stand alike."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Iterator

from taskyard.model.records import TaskStatus
from taskyard.model.states import State

Run = tuple[int, int, TaskStatus]


class TaskMap:
    __slots__ = ("_starts", "_statuses", "_unsaved", "size")

    def __init__(self, size: int, runs: list[tuple[int, TaskStatus]], *, saved: bool) -> None:
        self.size = size
        self._starts = [start for start, _ in runs]  # rising from 0
        self._statuses = [status for _, status in runs]  # neighbours differ
        # The starts that changed since the last save, and whether the store has a row for each.
        self._unsaved = {} if saved else dict.fromkeys(self._starts, False)

    def at(self, position: int) -> TaskStatus:
        return self._statuses[bisect_right(self._starts, position) - 1]

    def grow(self, count: int, status: TaskStatus) -> None:
        if not self._statuses or self._statuses[-1] != status:
            self._starts.append(self.size)
            self._statuses.append(status)
            self._unsaved.setdefault(self.size, False)
        self.size += count

    def runs(self, start: int, stop: int) -> list[Run]:
        if start >= stop:
            return []
        low, high = bisect_right(self._starts, start), bisect_left(self._starts, stop)
        edges = self._starts[low:high]
        return list(zip([start, *edges], [*edges, stop], self._statuses[low - 1 : high], strict=True))

    def runs_in(self, spans: Iterable[tuple[int, int]]) -> Iterator[Run]:
        """The runs of each of the spans in turn."""
        return (run for span in spans for run in self.runs(*span))

    def start_of_last(self, count: int, states: Container[State]) -> int:
        """Where the last `count` tasks in these states begin. It looks at no run before them."""
        at, start = len(self._starts), self.size
        while count > 0 and (at := at - 1) >= 0:
            count -= start - self._starts[at] if self._statuses[at].state in states else 0
            start = self._starts[at]
        return start

    def set(self, start: int, stop: int, status: TaskStatus) -> None:
        starts, statuses = self._starts, self._statuses
        low, high = bisect_left(starts, start), bisect_left(starts, stop)
        new_starts, new_statuses = [], []
        if low == 0 or statuses[low - 1] != status:
            new_starts.append(start)
            new_statuses.append(status)
        if high < len(starts) and starts[high] == stop:
            high += statuses[high] == status
        elif stop < self.size and statuses[high - 1] != status:
            new_starts.append(stop)
            new_statuses.append(statuses[high - 1])
        for position in starts[low:high]:
            self._unsaved.setdefault(position, True)
        for position in new_starts:
            self._unsaved.setdefault(position, False)
        starts[low:high], statuses[low:high] = new_starts, new_statuses

    def take_changes(self) -> list[tuple[int, TaskStatus | None]]:
        changes: list[tuple[int, TaskStatus | None]] = []
        for position, stored in self._unsaved.items():
            at = bisect_right(self._starts, position) - 1
            if self._starts[at] == position:
                changes.append((position, self._statuses[at]))
            elif stored:
                changes.append((position, None))
        self._unsaved = {}
        return changes
