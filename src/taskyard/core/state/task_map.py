"""The status of each task of a job, kept as runs of neighbouring tasks with equal statuses."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Iterator

from taskyard.model.states import State
from taskyard.model.task_status import TaskStatus

Run = tuple[int, int, TaskStatus]  # the first position, one past the last, and the status of all between


class TaskMap:
    """A run-length map from a task's position to its status, which also tracks the runs that are not yet saved."""

    __slots__ = ("_starts", "_statuses", "_unsaved", "size")

    def __init__(self, size: int, runs: list[tuple[int, TaskStatus]], *, saved: bool) -> None:
        self.size = size  # how many tasks
        self._starts = [start for start, _ in runs]  # rising from 0
        self._statuses = [status for _, status in runs]  # neighbours differ
        # The starts that changed since the last save, and whether the store has a row for each.
        self._unsaved = {} if saved else dict.fromkeys(self._starts, False)

    def at(self, position: int) -> TaskStatus:
        """Return the status of the task at this position."""
        return self._statuses[bisect_right(self._starts, position) - 1]

    def grow(self, count: int, status: TaskStatus) -> None:
        """Add `count` tasks with this status at the end."""
        if not self._statuses or self._statuses[-1] != status:
            self._starts.append(self.size)
            self._statuses.append(status)
            self._unsaved.setdefault(self.size, False)
        self.size += count

    def runs(self, start: int, stop: int) -> list[Run]:
        """Return the runs that cover these positions, cut to fit them."""
        if start >= stop:
            return []
        low, high = bisect_right(self._starts, start), bisect_left(self._starts, stop)
        edges = self._starts[low:high]
        return list(zip([start, *edges], [*edges, stop], self._statuses[low - 1 : high], strict=True))

    def runs_in(self, spans: Iterable[tuple[int, int]]) -> Iterator[Run]:
        """Yield the runs of each of the spans in turn."""
        return (run for span in spans for run in self.runs(*span))

    def start_of_last(self, count: int, states: Container[State]) -> int:
        """Return a position from which on lie the last `count` tasks in these states. It reads no earlier run."""
        at, start = len(self._starts), self.size
        while count > 0 and at > 0:
            at -= 1
            if self._statuses[at].state in states:
                count -= start - self._starts[at]
            start = self._starts[at]
        return start

    def set(self, start: int, stop: int, status: TaskStatus) -> None:
        """Give these positions one status, splitting and merging runs as needed."""
        starts, statuses = self._starts, self._statuses
        low, high = bisect_left(starts, start), bisect_left(starts, stop)
        new_starts, new_statuses = [], []
        if low == 0 or statuses[low - 1] != status:
            new_starts.append(start)
            new_statuses.append(status)
        if high < len(starts) and starts[high] == stop:
            if statuses[high] == status:  # the next run joins this one
                high += 1
        elif stop < self.size and statuses[high - 1] != status:  # the rest of a run that is split
            new_starts.append(stop)
            new_statuses.append(statuses[high - 1])
        for position in starts[low:high]:
            self._unsaved.setdefault(position, True)
        for position in new_starts:
            self._unsaved.setdefault(position, False)
        starts[low:high], statuses[low:high] = new_starts, new_statuses

    def take_changes(self) -> list[tuple[int, TaskStatus | None]]:
        """Return the rows to save since the last call, by first position. None means that the row is deleted."""
        changes: list[tuple[int, TaskStatus | None]] = []
        for position, stored in self._unsaved.items():
            at = bisect_right(self._starts, position) - 1
            if self._starts[at] == position:
                changes.append((position, self._statuses[at]))
            elif stored:
                changes.append((position, None))
        self._unsaved = {}
        return changes
