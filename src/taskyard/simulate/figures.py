"""The figures of a run, which `--json` prints and from which the table and the report are made."""

from collections.abc import Sequence
from math import ceil, fsum

import msgspec

from taskyard.model.configuration.settings import Value
from taskyard.model.units import amount, format_duration
from taskyard.simulate.fill import Fill
from taskyard.simulate.forecasts import Scores
from taskyard.simulate.replay import Replay
from taskyard.simulate.scenario import Scenario
from taskyard.simulate.workload import Workload

_SHORTEST_SECONDS = 10.0  # in a bounded slowdown, so that the briefest jobs do not dominate the mean


class Times(msgspec.Struct, kw_only=True):
    """How long the jobs of a run waited and took, in seconds."""

    jobs: int
    mean_wait: float
    median_wait: float
    p95_wait: float
    max_wait: float
    mean_bounded_slowdown: float
    makespan: float  # from the first submission to the last end


class Conditions(msgspec.Struct, kw_only=True):
    """What a run was given, and what it left out."""

    label: str
    settings: dict[str, Value]
    seed: int
    workers: int
    cpus: float
    gpus: float
    skipped: int
    skipped_by_reason: dict[str, int]


class ReplayFigures(Times, kw_only=True):
    """The results of a replay."""

    utilization: float  # of the CPUs, from 0 to 1
    gpu_utilization: float | None  # None for a cluster without GPUs
    timed_out: int
    evictions: int
    recorded: Times | None  # what the trace says really happened
    forecast: Scores | None  # with --forecast


class FillFigures(msgspec.Struct, kw_only=True):
    """The results of a packing experiment."""

    gpu_allocation: float  # in percent
    cpu_allocation: float  # likewise
    jobs: int  # how many tasks were offered
    placed: int
    idle_gpus: int  # devices that have no task


Figures = ReplayFigures | FillFigures


def quantile(rising: Sequence[float], part: float) -> float:
    """Return the value below or at which this part of a sorted sequence lies, or 0 if it is empty."""
    return rising[max(ceil(part * len(rising)) - 1, 0)] if rising else 0.0


def _times(jobs: Sequence[tuple[float, float, float]]) -> Times:
    """Summarize jobs, each given as its time of submission, its wait and its run time."""
    waits, count = sorted(wait for _, wait, _ in jobs), max(len(jobs), 1)
    slowdowns = (max((wait + seconds) / max(seconds, _SHORTEST_SECONDS), 1.0) for _, wait, seconds in jobs)
    return Times(
        jobs=len(jobs),
        mean_wait=fsum(waits) / count,
        median_wait=quantile(waits, 0.5),
        p95_wait=quantile(waits, 0.95),
        max_wait=quantile(waits, 1),
        mean_bounded_slowdown=fsum(slowdowns) / count,
        makespan=max(map(sum, jobs), default=0.0) - min((at for at, _, _ in jobs), default=0.0),
    )


def recorded(workload: Workload) -> Times | None:
    """Summarize the waits that the trace itself records, or return None if it has none."""
    jobs = [
        (each.at - workload.arrivals[0].at, wait, seconds)
        for each in workload.arrivals
        for wait, seconds in zip(each.waits[: each.count], each.seconds, strict=False)
    ]
    return _times(jobs) if jobs else None


def of_replay(replay: Replay, scenario: Scenario, as_recorded: Times | None) -> ReplayFigures:
    """Work out the figures of a replay. `as_recorded` has those of the trace itself, for comparison."""
    times, cluster = _times([(each.at, each.wait, each.seconds) for each in replay.served]), scenario.cluster
    span = times.makespan or 1.0
    gpu_seconds = fsum(each.gpus * each.seconds for each in replay.stints)
    return ReplayFigures(
        **msgspec.structs.asdict(times),
        utilization=fsum(each.cpus * each.seconds for each in replay.stints) / (cluster.cpus * span),
        gpu_utilization=gpu_seconds / (cluster.gpus * span) if cluster.gpus else None,
        timed_out=replay.timed_out,
        evictions=replay.evictions,
        recorded=as_recorded,
        forecast=replay.forecasts,
    )


def of_fill(fill: Fill, scenario: Scenario) -> FillFigures:
    """Work out the figures of a packing experiment."""
    return FillFigures(
        gpu_allocation=100 * fill.curve[-1][1] / scenario.cluster.gpus if fill.curve else 0.0,
        cpu_allocation=100 * fill.cpus / scenario.cluster.cpus,
        jobs=fill.offered.total(),
        placed=fill.placed.total(),
        idle_gpus=fill.idle_gpus,
    )


def conditions_of(scenario: Scenario, skipped: dict[str, int]) -> Conditions:
    """Describe what a run was given, for `--json`."""
    return Conditions(
        label=scenario.label,
        settings=dict(sorted(scenario.settings.items())),
        seed=scenario.seed,
        workers=len(scenario.cluster.workers),
        cpus=amount(scenario.cluster.cpus),
        gpus=amount(scenario.cluster.gpus),
        skipped=sum(skipped.values()),
        skipped_by_reason=dict(sorted(skipped.items())),
    )


def cells(figures: Figures | Times) -> dict[str, str]:
    """Format the figures for a column of the table, by the titles of its rows."""
    if isinstance(figures, FillFigures):
        return {
            "GPU capacity allocated": f"{figures.gpu_allocation:.2f}%",
            "CPUs allocated": f"{figures.cpu_allocation:.1f}%",
            "Tasks offered": f"{figures.jobs:,}",
            "Tasks placed": f"{figures.placed:,}",
            "GPUs left wholly idle": f"{figures.idle_gpus:,}",
        }
    found = {
        "Jobs": f"{figures.jobs:,}",
        "Mean wait": format_duration(figures.mean_wait),
        "Median wait": format_duration(figures.median_wait),
        "95% waited at most": format_duration(figures.p95_wait),
        "Longest wait": format_duration(figures.max_wait),
        "Mean bounded slowdown": f"{figures.mean_bounded_slowdown:,.2f}",
        "Total time": format_duration(figures.makespan),
    }
    if not figures.jobs:
        found = dict.fromkeys(found, "-") | {"Jobs": "0"}
    if isinstance(figures, ReplayFigures):
        found["CPUs in use"] = f"{figures.utilization:.1%}"
        found["GPUs in use"] = "" if figures.gpu_utilization is None else f"{figures.gpu_utilization:.1%}"
        found["Stopped at their limit"] = f"{figures.timed_out:,}" if figures.timed_out else ""
        found["Evictions"] = f"{figures.evictions:,}" if figures.evictions else ""
        found |= figures.forecast.cells() if figures.forecast else {}
    return found
