"""The plots of what a job used over time, beside what it asked for."""

from collections.abc import Callable
from typing import NamedTuple

from taskyard.model.reporting.use import UseHistory, UsePoint
from taskyard.model.units import format_size


class Plot(NamedTuple):
    """One resource over time. Its lines are the points of SVG polylines in a box of 100 by 100."""

    name: str  # of the field of `Use`
    title: str
    latest: str  # the last step's use, in words
    peak: str
    asked: str  # the last step's request; empty if there was none
    used_lines: list[str]  # one for each period without a gap in the measurements
    asked_lines: list[str]


class _Resource(NamedTuple):
    """How to read one resource from a step of the history, and to write its amounts."""

    name: str
    title: str
    asked: Callable[[UsePoint], float]
    words: Callable[[float], str]
    least_top: float = 0  # of the axis, so that noise does not fill the plot


def _size(size_bytes: float) -> str:
    return format_size(round(size_bytes))


_RESOURCES = [
    _Resource("cpus", "CPUs", lambda point: point.asked.cpus, lambda cpus: f"{round(cpus, 2):g}", 1),
    _Resource("mem_bytes", "Memory", lambda point: point.asked.mem_bytes, _size),
    _Resource("gpu_percent", "GPU load", lambda point: 0, "{:.0f}%".format, 100),
    _Resource("gpu_mem_bytes", "GPU memory", lambda point: point.asked.gpu_mem_bytes, _size),
]


def span_seconds(history: UseHistory) -> float:
    """Return the time from the start of the first step to the end of the last."""
    return history.points[-1].at + history.step_seconds - history.points[0].at


def plots(history: UseHistory) -> list[Plot]:
    """Return a plot for each resource that has been measured."""
    return [plot for resource in _RESOURCES if (plot := _plot(history, resource))]


def _plot(history: UseHistory, resource: _Resource) -> Plot | None:
    measured = [point for point in history.points if getattr(point.usage, resource.name) is not None]
    if not measured:
        return None
    used = [(point.at, float(getattr(point.usage, resource.name))) for point in measured]
    asked = [(point.at, resource.asked(point)) for point in measured if resource.asked(point)]
    top = max(resource.least_top, *(value for _, value in used + asked)) or 1
    return Plot(
        resource.name,
        resource.title,
        latest=resource.words(used[-1][1]),
        peak=resource.words(max(value for _, value in used)),
        asked=resource.words(asked[-1][1]) if asked else "",
        used_lines=_lines(history, used, top),
        asked_lines=_lines(history, asked, top),
    )


def _lines(history: UseHistory, values: list[tuple[float, float]], top: float) -> list[str]:
    """Draw each value level across its step, and begin a new line after a step that has none."""
    start, step, seconds = history.points[0].at, history.step_seconds, span_seconds(history)
    lines: list[list[str]] = []
    before = -float("inf")
    for at, value in values:
        if at - before > 1.5 * step:
            lines.append([])
        lines[-1] += [f"{100 * (edge - start) / seconds:.1f},{100 - 100 * value / top:.1f}" for edge in (at, at + step)]
        before = at
    return [" ".join(line) for line in lines]


def area_under(line: str) -> str:
    """Return the points of the polygon between a line and the bottom of its plot."""
    first, *_, last = (point.partition(",")[0] for point in line.split())
    return f"{first},100 {line} {last},100"
