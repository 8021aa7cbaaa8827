"""The indexes of a job's tasks.

Users name a task by its index, which `--array` may spread out. Everything else names it by its position: its rank among
the job's indexes, counted from 0 with no gaps.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_INDEX, MAX_TASKS
from taskyard.model.text import quoted

NO_INDEXES = "()"  # of a job that starts out with no tasks


class Indexes:
    """A job's indexes, kept as ranges. It converts between a task's index and its position."""

    __slots__ = ("_offsets", "_ranges", "size")

    def __init__(self, ranges: list[range]) -> None:
        self._ranges = ranges  # rising, and not interleaved
        *self._offsets, self.size = accumulate(map(len, ranges), initial=0)  # each range's first position

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._ranges)

    def same_as(self, other: "Indexes") -> bool:
        """Return whether both consist of the same ranges."""
        return self._ranges == other._ranges

    def index(self, position: int) -> int:
        """Return the index of the task at this position."""
        at = bisect_right(self._offsets, position) - 1
        return self._ranges[at][position - self._offsets[at]]

    def ranges(self, start: int, stop: int) -> Iterator[range]:
        """Yield the indexes of the positions from `start` up to but not including `stop`, as ranges."""
        for at in range(bisect_right(self._offsets, start) - 1, bisect_right(self._offsets, stop - 1)):
            yield self._ranges[at][max(start - self._offsets[at], 0) : stop - self._offsets[at]]

    def position(self, index: int) -> int | None:
        """Return the position of the task with this index, or None if the job has no such task."""
        at = bisect_right(self._ranges, index, key=lambda part: part.start) - 1
        if at < 0 or index not in self._ranges[at]:
            return None
        return self._offsets[at] + self._ranges[at].index(index)


@lru_cache(maxsize=64)
def parse_indexes(text: str) -> Indexes:
    """Read `1-1000`, `0-98:2`, `1,5,9`, or any list of those."""
    ranges = sorted(map(_parse_range, text.split(",") if text != NO_INDEXES else []), key=lambda part: part.start)
    check_task_count(sum(map(len, ranges)))
    if any(earlier[-1] >= later.start for earlier, later in pairwise(ranges)):
        raise BadInput(f"the parts of {quoted(text)} overlap. Give ranges that lie apart, such as 1-5,8-9.")
    return Indexes(ranges)


def _parse_range(text: str) -> range:
    """Parse one part of --array, such as `0-98:2`."""
    match = re.fullmatch(r"([0-9]{1,30})(?:-([0-9]{1,30})(?::([0-9]{1,30}))?)?", text.strip())
    if match is None:
        remedy = "Use --max-running in place of %N" if "%" in text else "Write it like 1-1000, 0-98:2 or 1,5,9"
        raise BadInput(f"{quoted(text)} is not a range of indexes. {remedy}.")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step == 0:
        raise BadInput(f"{quoted(text)} holds no index. Put the lower number first, and use a step of 1 or more.")
    check_task_count((last - first) // step + 1)
    if last > MAX_INDEX:
        raise TooLarge(f"{last} is past the limit of {MAX_INDEX:,} for an index. Use smaller indexes.")
    return range(first, last + 1, step)


def check_task_count(count: int) -> None:
    """Raise TooLarge if one job may not have this many tasks."""
    if count > MAX_TASKS:
        raise TooLarge(f"{count:,} tasks are past the limit of {MAX_TASKS:,} in one job. Split them over several jobs.")
