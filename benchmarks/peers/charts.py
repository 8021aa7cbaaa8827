"""The races as one table, and as one plot with a dot for each run."""

from pathlib import Path

from benchmarks.measuring import Race

_OURS, _THEIRS, _INK = "#2563eb", "#9ca3af", "#111827"


def table(races: list[Race]) -> str:
    """Each cell has the median, and the least and the most of the runs."""

    def cell(race: Race, name: str) -> str:
        if not (samples := race.samples.get(name)):
            return ""
        return f"{race.show(race.median(name))} ({race.show(min(samples))} to {race.show(max(samples))})"

    names = dict.fromkeys(name for race in races for name in race.samples)
    rows = [["", *(f"{race.work}, {race.unit}" for race in races)], ["---"] * (len(races) + 1)]
    rows += [[name, *(cell(race, name) for race in races)] for name in names]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(races: list[Race], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator, StrMethodFormatter

    heights = [len(race.samples) + 1 for race in races]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.6 * len(races)), layout="constrained")
    for race, (axes,) in zip(races, figure.subplots(len(races), squeeze=False, height_ratios=heights), strict=True):
        names = sorted(race.samples, key=race.median, reverse=not race.more_is_better)
        medians = list(map(race.median, names))
        axes.barh(names, medians, 0.7, color=[_OURS if name == "Taskyard" else _THEIRS for name in names])
        for name in names:
            samples = race.samples[name]
            axes.plot(samples, [name] * len(samples), ".", color=_INK, markersize=3)
            label = race.show(race.median(name))
            axes.annotate(label, (max(samples), name), (5, 0), textcoords="offset points", va="center", size=9)
        if is_wide := max(medians) > 50 * min(medians):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        notes = f"{race.unit}; {'more' if race.more_is_better else 'less'} is better{'; logarithmic' * is_wide}"
        axes.set_title(f"{race.work.replace('`', '')} ({notes})", loc="left", size=10)
    figure.savefig(path, dpi=110)
