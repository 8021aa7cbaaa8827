"""Plots as HTML. Only the marks are SVG and stretch with the page, so the text keeps its size on any screen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from taskyard.model.text import printable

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
    place: Callable[[float], float]  # from 0 to 1
    ticks: dict[float, str]
    name: str = ""


def text(words: str) -> str:
    return escape(printable(words))


def linear(most: float, unit: str = "", name: str = "") -> Axis:
    """From 0 to a round number."""
    steps = (count * 10.0**power for power in range(-2, 20) for count in (1, 2, 5))
    step = next(step for step in steps if most <= 5 * step)
    count = max(math.ceil(most / step - 1e-9), 1)
    ticks = {nth * step: f"{nth * step:,.2f}".rstrip("0").rstrip(".") + unit for nth in range(count + 1)}
    return Axis(lambda value: value / (count * step), ticks, name)


def elapsed(seconds: float) -> Axis:
    unit, size, count = next(each for each in _TIME_STEPS if seconds < _MOST_TICKS * each[1] * each[2])
    ticks = {nth * count * size: f"{nth * count:,}{unit}" for nth in range(int(seconds / (count * size)) + 1)}
    return Axis(lambda value: value / seconds, ticks | {0.0: "0"}, "Time since the first submission")


def waits(least: float, most: float) -> Axis:
    """Logarithmic. What is shorter than its first tick lies on that."""
    high = next((tick for tick in _LOG_TICKS if tick >= max(most, 1)), max(_LOG_TICKS))
    shown = [tick for tick in _LOG_TICKS if tick <= high][-_MOST_TICKS - 1 :]
    low = max((tick for tick in shown[:-1] if tick <= least), default=shown[0])
    ticks = {tick: ("≤" if tick == low else "") + _LOG_TICKS[tick] for tick in shown if tick >= low}
    return Axis(lambda value: math.log(min(max(value, low), high) / low) / math.log(high / low), ticks, "Wait")


def lines(title: str, series: Sequence[Sequence[Point]], x: Axis, y: Axis) -> str:
    grid = "".join(f"M0 {1000 - 1000 * y.place(tick):.0f}H1000" for tick in y.ticks)
    grid += "".join(f"M{1000 * x.place(tick):.0f} 0V1000" for tick in x.ticks)
    marks = []
    for number, points in enumerate(series):
        path = " ".join(f"{1000 * x.place(at):.1f},{1000 - 1000 * y.place(value):.1f}" for at, value in points)
        marks.append(f'<polyline class="run{number}" points="{path}"/>')
    left = "".join(f'<span class="y" style="bottom:{y.place(at):.2%}">{label}</span>' for at, label in y.ticks.items())
    below = "".join(f'<span class="x" style="left:{x.place(at):.2%}">{label}</span>' for at, label in x.ticks.items())
    below += f'<span class="axis">{x.name}</span>'
    return (
        f'<div class="plot"><svg role="img" aria-label="{text(title)}" viewBox="0 0 1000 1000"'
        f' preserveAspectRatio="none"><path class="grid" d="{grid}"/>{"".join(marks)}</svg>{left}{below}</div>'
    )


def bars(heads: tuple[str, str, str], rows: Sequence[tuple[str, int, Sequence[tuple[float, str]]]]) -> str:
    """Each row has a name, a count, and for each run a value with its text."""
    most = max((value for *_, values in rows for value, _ in values), default=0) or 1
    body = []
    for name, count, values in rows:
        marks = "".join(
            f'<div class="bar"><svg class="run{number}" aria-hidden="true" style="--part:{value / most:.4f}">'
            f'<rect width="100%" height="100%" rx="2"/></svg>{label}</div>'
            for number, (value, label) in enumerate(values)
        )
        body.append(
            f'<tr><th scope="row" title="{text(name)}">{text(name)}</th><td>{count:,}</td><td>{marks}</td></tr>'
        )
    head = "".join(f'<th scope="col">{each}</th>' for each in heads)
    return f'<table class="bars"><thead><tr>{head}</tr></thead><tbody>{"".join(body)}</tbody></table>'
