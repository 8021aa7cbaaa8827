"""A study as one HTML page, which has no script and loads nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from itertools import accumulate
from statistics import fmean
from typing import TypeVar

from taskyard import __version__
from taskyard.model.configuration.settings import setting_text
from taskyard.model.text import plural
from taskyard.model.units import WHOLE, amount, format_duration
from taskyard.simulate import plots
from taskyard.simulate.figures import quantile
from taskyard.simulate.fill import Fill
from taskyard.simulate.plots import Point, text
from taskyard.simulate.replay import Replay, Served
from taskyard.simulate.study import Study

K = TypeVar("K")
_PERIODS = 120
_POINTS = 400
_MOST_USERS = 10
_SLOWDOWN = "Bounded slowdown is (wait + run time) \N{DIVISION SIGN} run time, where the divisor is at least 10s."


def page(study: Study) -> str:
    replays = [run.outcome for run in study.runs if isinstance(run.outcome, Replay)]
    fills = [run.outcome for run in study.runs if isinstance(run.outcome, Fill)]
    name, credit = text(study.workload.name), study.workload.credit
    doing = f"Packed at {study.fill:.0%} demand" if study.fill else "Replayed"
    body = _of_fills(study, fills) if fills else _of_replays(study, replays)
    notes = [*study.notes(), *([] if fills else [_SLOWDOWN])]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{name}: a Taskyard simulation</title>
<style>{files(__package__).joinpath("report.css").read_text("utf-8")}</style>
<h1>{name}</h1>
<p>{doing} on {text(study.clusters())}.</p>
<p>{_settings(study)}</p>
{_table(study)}
{"".join(f'<p class="note">{text(note)}</p>' for note in notes)}
{body}
<footer><p>Simulated by Taskyard {__version__}.{f" The trace: {text(credit)}." if credit else ""}</p></footer>
</html>
"""


def _settings(study: Study) -> str:
    first, *others = (run.scenario.settings for run in study.runs)
    common = {key: value for key, value in sorted(first.items()) if all(each.get(key) == value for each in others)}
    words = [f"{key}={setting_text(value)}" for key, value in common.items()]
    return f"Settings: {text(', '.join(words))}, and otherwise the defaults." if words else ""


def _key(study: Study, number: int) -> str:
    return f'<span class="key run{number}"></span>' if 1 < len(study.runs) > number else ""


def _table(study: Study) -> str:
    heads, rows = study.table()
    kinds = ["" if at < len(study.runs) else ' class="recorded"' for at in range(len(heads))]
    heads = [_key(study, at) + text(each).replace("=", "=<wbr>") for at, each in enumerate(heads)]
    head = "".join(f'<th scope="col"{kind}>{each}</th>' for kind, each in zip(kinds, heads, strict=True))
    body = ""
    for title, *cells in rows:
        figures = "".join(f"<td{kind}>{cell}</td>" for kind, cell in zip(kinds, cells, strict=True))
        body += f'<tr><th scope="row">{title}</th>{figures}</tr>'
    return (
        f'<div class="scroll"><table style="--columns:{len(heads)}"><thead><tr><td></td>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _section(study: Study, title: str, caption: str, plot: str) -> str:
    keys = "".join(f"<span>{_key(study, at)}{text(run.scenario.label)}</span>" for at, run in enumerate(study.runs))
    legend = f'<div class="legend">{keys}</div>' if len(study.runs) > 1 else ""
    return f"<section><h2>{title}</h2><p>{caption}</p>{legend}{plot}</section>\n"


def _pair(*sections: str) -> str:
    return f'<div class="pair">{"".join(sections)}</div>'


def _of_replays(study: Study, replays: list[Replay]) -> str:
    if not any(replay.served for replay in replays):
        return "<section><h2>No job could start</h2><p>There is nothing to plot.</p></section>"
    end = max(stint.began + stint.seconds for replay in replays for stint in replay.stints) or 1.0
    clusters, x = [run.scenario.cluster for run in study.runs], plots.elapsed(end)
    each_period = f"Averaged over periods of {format_duration(end / _PERIODS)}."
    uses = []
    for kind, totals in (("CPUs", [each.cpus for each in clusters]), ("GPUs", [each.gpus for each in clusters])):
        series = [
            _over_time(
                ((s.began, s.seconds, 100 * getattr(s, kind.lower()) / (total or 1)) for s in replay.stints), end
            )
            for replay, total in zip(replays, totals, strict=True)
        ]
        if any(totals):
            title = f"{kind} in use over time"
            most = max(1, *(percent for points in series for _, percent in points))
            plot = plots.lines(title, series, x, plots.linear(100 if most > 40 else most, "%"))
            uses.append(_section(study, title, each_period, plot))
    waiting = [_over_time(((task.at, task.wait, 1) for task in replay.served), end) for replay in replays]
    y = plots.linear(max(1, *(count for points in waiting for _, count in points)))
    title = "Jobs waiting over time"
    queue = _section(study, title, each_period, plots.lines(title, waiting, x, y))
    if not any(task.wait for replay in replays for task in replay.served):
        queue = f"<section><h2>{title}</h2><p>No job had to wait.</p></section>"
    return "".join([*uses, queue, _spread(study, replays), _pair(_by_size(study, replays), _by_user(study, replays))])


def _over_time(spells: Iterable[tuple[float, float, float]], end: float) -> list[Point]:
    """In each period, the mean of the sum of the heights. A spell is a beginning, a length and a height."""
    period, steps = end / _PERIODS, [0.0] * (_PERIODS + 2)
    for began, seconds, height in spells:
        for moment, change in ((began, height), (began + seconds, -height)):
            at, part = divmod(min(moment / period, _PERIODS), 1)
            steps[int(at)] += change * (1 - part)
            steps[int(at) + 1] += change * part
    return [((at + 0.5) * period, max(level, 0)) for at, level in enumerate(accumulate(steps[:_PERIODS]))]


def _spread(study: Study, replays: list[Replay]) -> str:
    waits = [sorted(task.wait for task in replay.served) for replay in replays]
    positive = sorted(wait for each in waits for wait in each if wait)
    x, title = plots.waits(quantile(positive, 0.01), quantile(positive, 1)), "The spread of waits"
    series = []
    for each in waits:
        points = [(quantile(each, at / _POINTS), 100 * at / _POINTS) for at in range(_POINTS + 1 if each else 0)]
        first = max(sum(x.place(wait) == 0 for wait, _ in points) - 1, 0)
        series.append([*points[first:], (max(x.ticks), 100)] if points else [])
    caption = "The part of the jobs that waited no longer than this. Higher is better."
    return _section(study, title, caption, plots.lines(title, series, x, plots.linear(100, "%")))


def _mean_waits(
    replays: list[Replay], group_of: Callable[[Served], K]
) -> dict[K, tuple[int, Sequence[tuple[float, str]]]]:
    """For each group, how many jobs it has, and their mean wait in each run."""
    groups: dict[K, list[list[float]]] = defaultdict(lambda: [[] for _ in replays])
    for number, replay in enumerate(replays):
        for task in replay.served:
            groups[group_of(task)][number].append(task.wait)
    return {
        group: (max(map(len, runs)), [(fmean(w), format_duration(fmean(w))) if w else (0, "none ran") for w in runs])
        for group, runs in groups.items()
    }


def _size_class(thousandths: int) -> int:
    """0 for a part of one, and then one class for each doubling."""
    return 0 if thousandths < WHOLE else (-(-thousandths // WHOLE) - 1).bit_length() + 1


def _size_name(size_class: int, unit: str) -> str:
    most = 2**size_class // 2
    if size_class == 0:
        return f"under 1 {unit}"
    return plural(most, unit) if most <= 2 else f"{most // 2 + 1:,}\N{EN DASH}{most:,} {unit}s"


def _by_size(study: Study, replays: list[Replay]) -> str:
    groups = _mean_waits(replays, lambda task: ("GPU" if task.gpus else "CPU", _size_class(task.gpus or task.cpus)))
    rows = [(_size_name(size, unit), *groups[unit, size]) for unit, size in sorted(groups)]
    caption = (
        "A job with GPUs counts by those."
        if any(unit == "GPU" for unit, _ in groups)
        else "By the CPUs that a job takes."
    )
    return _section(study, "Waits by job size", caption, plots.bars(("Size", "Jobs", "Mean wait"), rows))


def _by_user(study: Study, replays: list[Replay]) -> str:
    counts = Counter(task.user for replay in replays for task in replay.served)
    shown = [user for user, _ in counts.most_common(_MOST_USERS + (len(counts) == _MOST_USERS + 1))]
    groups = _mean_waits(replays, lambda task: shown.index(task.user) if task.user in shown else len(shown))
    names = [*shown, plural(len(counts) - len(shown), "other")]
    rows = [(names[at], *groups[at]) for at in sorted(groups)]
    plot = plots.bars(("User", "Jobs", "Mean wait"), rows)
    return _section(study, "Waits by user", "Those with the most jobs come first.", plot)


def _of_fills(study: Study, fills: list[Fill]) -> str:
    allocated, refused = [], []
    for fill, run in zip(fills, study.runs, strict=True):
        percent = 100 / run.scenario.cluster.gpus
        points = [(0, 0), *fill.curve[:: len(fill.curve) // _POINTS + 1], *fill.curve[-1:]]
        allocated.append([(asked * percent, given * percent) for asked, given in points])
        refused.append([(asked, max(min(asked, 100) - given, 0)) for asked, given in allocated[-1]])
    x = plots.linear(100 * (study.fill or 1), "%", "GPU room asked for so far")
    lost = plots.linear(max(1, *(value for points in refused for _, value in points)), "%")
    first, second = "GPU room allocated", "GPU room lost"
    return _pair(
        _section(
            study, first, "Of all GPUs. Higher is better.", plots.lines(first, allocated, x, plots.linear(100, "%"))
        ),
        _section(
            study, second, "Asked for, and yet left free. Lower is better.", plots.lines(second, refused, x, lost)
        ),
    ) + _section(study, "Tasks placed, by size", "Each was offered once.", _placed(fills))


def _placed(fills: list[Fill]) -> str:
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
    return plots.bars(("Size", "Offered", "Placed"), rows)
