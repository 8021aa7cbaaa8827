"""Render a study as one HTML page, which has no script and loads nothing.

The command imports this module, and so Jinja2, only when a report is asked for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple, TypeVar

from taskyard import __version__
from taskyard.model.configuration.settings import setting_text
from taskyard.model.templates import html_environment
from taskyard.model.text import plural, printable
from taskyard.model.units import WHOLE, amount, format_duration
from taskyard.simulate import plots
from taskyard.simulate.figures import quantile
from taskyard.simulate.fill import Fill
from taskyard.simulate.plots import BarTable, LinePlot, Point
from taskyard.simulate.replay import Replay, Served
from taskyard.simulate.study import Study

K = TypeVar("K")
_PERIODS = 120
_POINTS = 400
_MOST_USERS = 10


class _Section(NamedTuple):
    """A part of the page, under a heading of its own."""

    title: str
    caption: str
    plot: LinePlot | BarTable | None = None


def page(study: Study) -> str:
    """Render the report of a study."""
    environment = html_environment(__package__, ".")
    environment.keep_trailing_newline = True
    replays = [run.outcome for run in study.runs if isinstance(run.outcome, Replay)]
    fills = [run.outcome for run in study.runs if isinstance(run.outcome, Fill)]
    sections = _fill_sections(study, fills) if fills else _replay_sections(study, replays)
    template = environment.get_template("report.html")
    return template.render(study=study, settings=_common_settings(study), sections=sections, version=__version__)


def _common_settings(study: Study) -> list[str]:
    """List the settings that were chosen alike for all runs, as `key=value`."""
    first, *others = (run.scenario.settings for run in study.runs)
    common = {key: value for key, value in sorted(first.items()) if all(each.get(key) == value for each in others)}
    return [printable(f"{key}={setting_text(value)}") for key, value in common.items()]


def _replay_sections(study: Study, replays: list[Replay]) -> list[list[_Section]]:
    """Return the sections of a replay's report, in rows of one or two."""
    if not any(replay.served for replay in replays):
        return [[_Section("No job could start", "There is nothing to plot.")]]
    end = max(stint.began + stint.seconds for replay in replays for stint in replay.stints) or 1.0
    clusters = [run.scenario.cluster for run in study.runs]
    rows = []
    for kind, totals in (("CPUs", [each.cpus for each in clusters]), ("GPUs", [each.gpus for each in clusters])):
        if any(totals):
            rows.append([_use_over_time(replays, kind, totals, end)])
    return [*rows, [_waiting_over_time(replays, end)], [_spread(replays)], [_by_size(replays), _by_user(replays)]]


def _use_over_time(replays: list[Replay], kind: str, totals: list[int], end: float) -> _Section:
    """Plot the percentage of the "CPUs" or "GPUs" that was in use. `totals` has what each run's cluster offers."""
    series = []
    for replay, total in zip(replays, totals, strict=True):
        spells = (
            (each.began, each.seconds, 100 * getattr(each, kind.lower()) / (total or 1)) for each in replay.stints
        )
        series.append(_over_time(spells, end))
    most = _highest(series)
    return _time_section(f"{kind} in use over time", series, plots.linear(100 if most > 40 else most, "%"), end)


def _waiting_over_time(replays: list[Replay], end: float) -> _Section:
    """Plot how many jobs were waiting."""
    title = "Jobs waiting over time"
    if not any(task.wait for replay in replays for task in replay.served):
        return _Section(title, "No job had to wait.")
    series = [_over_time(((task.at, task.wait, 1) for task in replay.served), end) for replay in replays]
    return _time_section(title, series, plots.linear(_highest(series)), end)


def _time_section(title: str, series: list[list[Point]], y: plots.Axis, end: float) -> _Section:
    """Return a section that plots these series against the time since the first submission."""
    caption = f"Averaged over periods of {format_duration(end / _PERIODS)}."
    return _Section(title, caption, LinePlot(series, plots.elapsed(end), y))


def _highest(series: list[list[Point]]) -> float:
    """Return the highest value in any of the series, but at least 1."""
    return max(1, *(value for points in series for _, value in points))


def _over_time(spells: Iterable[tuple[float, float, float]], end: float) -> list[Point]:
    """Return the mean sum of the spells' heights in each period. A spell is a beginning, a length and a height."""
    period, steps = end / _PERIODS, [0.0] * (_PERIODS + 2)
    for began, seconds, height in spells:
        for moment, change in ((began, height), (began + seconds, -height)):
            at, part = divmod(min(moment / period, _PERIODS), 1)
            steps[int(at)] += change * (1 - part)
            steps[int(at) + 1] += change * part
    return [((at + 0.5) * period, max(level, 0)) for at, level in enumerate(accumulate(steps[:_PERIODS]))]


def _spread(replays: list[Replay]) -> _Section:
    """Plot the cumulative distribution of the jobs' waits."""
    waits = [sorted(task.wait for task in replay.served) for replay in replays]
    positive = sorted(wait for each in waits for wait in each if wait)
    x = plots.waits(quantile(positive, 0.01), quantile(positive, 1))
    series = []
    for each in waits:
        points = [(quantile(each, at / _POINTS), 100 * at / _POINTS) for at in range(_POINTS + 1 if each else 0)]
        first = max(sum(x.place(wait) == 0 for wait, _ in points) - 1, 0)
        series.append([*points[first:], (max(x.ticks), 100)] if points else [])
    caption = "The part of the jobs that waited no longer than this. Higher is better."
    return _Section("The spread of waits", caption, LinePlot(series, x, plots.linear(100, "%")))


def _mean_waits(
    replays: list[Replay], group_of: Callable[[Served], K]
) -> dict[K, tuple[int, Sequence[tuple[float, str]]]]:
    """Return for each group how many jobs it has, and their mean wait in each run with its label."""
    groups: dict[K, list[list[float]]] = defaultdict(lambda: [[] for _ in replays])
    for number, replay in enumerate(replays):
        for task in replay.served:
            groups[group_of(task)][number].append(task.wait)
    return {
        group: (max(map(len, runs)), [(fmean(w), format_duration(fmean(w))) if w else (0, "none ran") for w in runs])
        for group, runs in groups.items()
    }


def _size_class(thousandths: int) -> int:
    """Classify an amount of CPUs or GPUs: 0 for less than one, and then one class for each doubling."""
    return 0 if thousandths < WHOLE else (-(-thousandths // WHOLE) - 1).bit_length() + 1


def _size_name(size_class: int, unit: str) -> str:
    """Name a class of `_size_class`, such as "under 1 CPU" or "2 GPUs"."""
    most = 2**size_class // 2
    if size_class == 0:
        return f"under 1 {unit}"
    return plural(most, unit) if most <= 2 else f"{most // 2 + 1:,}\N{EN DASH}{most:,} {unit}s"


def _by_size(replays: list[Replay]) -> _Section:
    """Compare the mean waits of jobs of different sizes."""
    groups = _mean_waits(replays, lambda task: ("GPU" if task.gpus else "CPU", _size_class(task.gpus or task.cpus)))
    rows = [(_size_name(size, unit), *groups[unit, size]) for unit, size in sorted(groups)]
    caption = (
        "A job with GPUs counts by those."
        if any(unit == "GPU" for unit, _ in groups)
        else "By the CPUs that a job takes."
    )
    return _Section("Waits by job size", caption, BarTable(("Size", "Jobs", "Mean wait"), rows))


def _by_user(replays: list[Replay]) -> _Section:
    """Compare the mean waits of the users with the most jobs, and of all others together."""
    counts = Counter(task.user for replay in replays for task in replay.served)
    shown = [user for user, _ in counts.most_common(_MOST_USERS + (len(counts) == _MOST_USERS + 1))]
    groups = _mean_waits(replays, lambda task: shown.index(task.user) if task.user in shown else len(shown))
    names = [*shown, plural(len(counts) - len(shown), "other")]
    rows = [(names[at], *groups[at]) for at in sorted(groups)]
    plot = BarTable(("User", "Jobs", "Mean wait"), rows)
    return _Section("Waits by user", "Those with the most jobs come first.", plot)


def _fill_sections(study: Study, fills: list[Fill]) -> list[list[_Section]]:
    """Return the sections of a packing experiment's report, in rows of one or two."""
    allocated: list[list[Point]] = []
    refused: list[list[Point]] = []
    for fill, run in zip(fills, study.runs, strict=True):
        percent = 100 / run.scenario.cluster.gpus
        points = [(0, 0), *fill.curve[:: len(fill.curve) // _POINTS + 1], *fill.curve[-1:]]
        allocated.append([(asked * percent, given * percent) for asked, given in points])
        refused.append([(asked, max(min(asked, 100) - given, 0)) for asked, given in allocated[-1]])
    x = plots.linear(100 * (study.fill or 1), "%", "GPU capacity asked for so far")
    gained = LinePlot(allocated, x, plots.linear(100, "%"))
    lost = LinePlot(refused, x, plots.linear(_highest(refused), "%"))
    return [
        [
            _Section("GPU capacity allocated", "Of all GPUs. Higher is better.", gained),
            _Section("GPU capacity lost", "Asked for, and yet left free. Lower is better.", lost),
        ],
        [_Section("Tasks placed, by size", "Each was offered once.", _placed(fills))],
    ]


def _placed(fills: list[Fill]) -> BarTable:
    """Tabulate which part of the offered tasks was placed, by their number of GPUs."""

    def name(gpus: int) -> str:
        return "no GPU" if not gpus else "part of a GPU" if gpus < WHOLE else plural(amount(gpus), "GPU")

    rows = []
    for group in dict.fromkeys(map(name, sorted({gpus for fill in fills for gpus in fill.offered}))):
        offered = [sum(count for gpus, count in fill.offered.items() if name(gpus) == group) for fill in fills]
        placed = [sum(count for gpus, count in fill.placed.items() if name(gpus) == group) for fill in fills]
        parts = [
            (some / each, f"{some / each:.1%}") if each else (0, "") for some, each in zip(placed, offered, strict=True)
        ]
        rows.append((group, max(offered), parts))
    return BarTable(("Size", "Offered", "Placed"), rows)
