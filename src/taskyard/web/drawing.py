"""The geometry of bars, charts and maps, in percent. It goes into attributes and classes, as no style may be inline."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from taskyard.model.api import AttemptView, TaskView
from taskyard.model.reporting.reports import Cell
from taskyard.model.states import UNFINISHED, State

_DONE_FIRST = [*(state for state in reversed(State) if state not in UNFINISHED), State.RUNNING, State.PAUSED]
_NOTABLE_FIRST = [State.FAILED, State.TIMED_OUT, State.LOST, State.RUNNING, *State]
_THINNEST = 0.6


class Stretch(NamedTuple):
    """The left edge and the width of a rectangle, as percentages for SVG attributes."""

    x: str
    width: str


def stretch(start: float, stop: float, whole: float) -> Stretch:
    """Return the rectangle from `start` to `stop` on a scale up to `whole`. It is never too thin to see."""
    width = min(max(100 * (stop - start) / whole, _THINNEST), 100)
    return Stretch(f"{min(100 * start / whole, 100 - width):.2f}%", f"{width:.2f}%")


def progress(counts: Mapping[State, int]) -> list[tuple[State, Stretch]]:
    """Return the parts of a progress bar, one for each state. Tasks that have not started leave the bar empty."""
    total, start, parts = sum(counts.values()), 0, []
    for state in filter(counts.get, _DONE_FIRST):
        parts.append((state, stretch(start, start + counts[state], total)))
        start += counts[state]
    return sorted(parts, key=lambda part: -counts[part[0]])  # the thin ones are drawn last, on top


def outline(values: Sequence[float], top: float) -> str:
    """Return the points of an SVG line chart in a box of 100 by 100."""
    step = 100 / (len(values) - 1)
    return " ".join(f"{at * step:.1f},{100 - 100 * value / (top or 1):.0f}" for at, value in enumerate(values))


def cell_classes(cell: Cell) -> str:
    """Return the CSS classes for a square of the task map.

    They name its commonest state, and the most notable other one with its rough share, so that a single failure shows.
    """
    common = max(cell.counts, key=cell.counts.__getitem__)
    if (other := next((state for state in _NOTABLE_FIRST if state in cell.counts and state != common), None)) is None:
        return common.value
    return f"{common} with-{other} {'half' if 8 * cell.counts[other] > 3 * sum(cell.counts.values()) else 'some'}"


class Timeline:
    """A time axis that spans all the attempts of some tasks."""

    def __init__(self, tasks: Sequence[TaskView], now: float) -> None:
        self._now = now
        intervals = [self._interval(each) for task in tasks for each in task.attempts if each.started_at is not None]
        self.start = min((start for start, _ in intervals), default=now)
        self.seconds = max((stop for _, stop in intervals), default=now) - self.start

    def _interval(self, attempt: AttemptView) -> tuple[float, float]:
        start = attempt.started_at or self._now
        return start, max(attempt.ended_at or self._now, start)

    def place(self, attempt: AttemptView) -> Stretch:
        """Return where an attempt's bar lies on the axis."""
        start, stop = self._interval(attempt)
        return stretch(start - self.start, stop - self.start, self.seconds or 1)
