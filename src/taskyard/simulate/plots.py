"""The axes and plots of the report, which `report.html` draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]
_TIME_STEPS = [
    *(("ms", 0.001, count) for count in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
    *(("s", 1.0, count) for count in (1, 2, 5, 10, 20)),
    *(("m", 60.0, count) for count in (1, 2, 5, 10, 20)),
    *(("h", 3600.0, count) for count in (1, 2, 4, 6, 12)),
    *(("d", 86400.0, count * 10**power) for power in range(9) for count in (1, 2, 5)),
]
_LOG_TICKS = {0.001: "1ms", 0.01: "10ms", 0.1: "0.1s", 1: "1s", 10: "10s", 60: "1m", 600: "10m", 3600: "1h"}
_LOG_TICKS |= {21600: "6h", 86400: "1d", 604800: "7d", 30 * 86400: "30d", 365 * 86400: "1y", 36500 * 86400: "100y"}
_MOST_TICKS = 7


@dataclass(frozen=True, slots=True)
class Axis:
    """The scale and the ticks of one side of a plot."""

    place: Callable[[float], float]  # gives a value's place on the axis, from 0 to 1
    ticks: dict[float, str]  # their labels, by value
    name: str = ""


def linear(most: float, unit: str = "", name: str = "") -> Axis:
    """Return an axis from 0 to a round number that is at least `most`."""
    steps = (count * 10.0**power for power in range(-2, 20) for count in (1, 2, 5))
    step = next(step for step in steps if most <= 5 * step)
    count = max(math.ceil(most / step - 1e-9), 1)
    ticks = {nth * step: f"{nth * step:,.2f}".rstrip("0").rstrip(".") + unit for nth in range(count + 1)}
    return Axis(lambda value: value / (count * step), ticks, name)


def elapsed(seconds: float) -> Axis:
    """Return an axis for this much time, with ticks in a unit that suits it."""
    unit, size, count = next(each for each in _TIME_STEPS if seconds < _MOST_TICKS * each[1] * each[2])
    ticks = {nth * count * size: f"{nth * count:,}{unit}" for nth in range(int(seconds / (count * size)) + 1)}
    return Axis(lambda value: value / seconds, ticks | {0.0: "0"}, "Time since the first submission")


def waits(least: float, most: float) -> Axis:
    """Return a logarithmic axis for waits. A wait that is shorter than its first tick lies on that tick."""
    high = next((tick for tick in _LOG_TICKS if tick >= max(most, 1)), max(_LOG_TICKS))
    shown = [tick for tick in _LOG_TICKS if tick <= high][-_MOST_TICKS - 1 :]
    low = max((tick for tick in shown[:-1] if tick <= least), default=shown[0])
    ticks = {tick: ("≤" if tick == low else "") + _LOG_TICKS[tick] for tick in shown if tick >= low}
    return Axis(lambda value: math.log(min(max(value, low), high) / low) / math.log(high / low), ticks, "Wait")


@dataclass(frozen=True, slots=True)
class LinePlot:
    """A plot with one line for each run, drawn in an SVG box of 1000 by 1000."""

    series: Sequence[Sequence[Point]]
    x: Axis
    y: Axis

    def grid_path(self) -> str:
        """Return the SVG path of the grid lines."""
        across = "".join(f"M0 {1000 - 1000 * self.y.place(tick):.0f}H1000" for tick in self.y.ticks)
        return across + "".join(f"M{1000 * self.x.place(tick):.0f} 0V1000" for tick in self.x.ticks)

    def path(self, points: Sequence[Point]) -> str:
        """Return the SVG coordinates of one line."""
        return " ".join(f"{1000 * self.x.place(x):.1f},{1000 - 1000 * self.y.place(y):.1f}" for x, y in points)


@dataclass(frozen=True, slots=True)
class BarTable:
    """A table in which each row has a name, a count, and for each run a bar with its value and label."""

    heads: tuple[str, str, str]
    rows: Sequence[tuple[str, int, Sequence[tuple[float, str]]]]

    def part(self, value: float) -> float:
        """Return the length of a bar, as a part of the longest."""
        return value / (max(each for *_, values in self.rows for each, _ in values) or 1)
