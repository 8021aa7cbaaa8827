"""The runs that one command asks for, and their results side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import prod

import msgspec

from taskyard.model.configuration import settings
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_COMPARED_RUNS
from taskyard.model.text import quoted
from taskyard.simulate import cluster, figures, traces
from taskyard.simulate.fill import Fill, fill
from taskyard.simulate.replay import Replay, replay
from taskyard.simulate.scenario import Scenario
from taskyard.simulate.workload import Workload

OWN_CLUSTER = "own"


@dataclass(frozen=True, slots=True)
class Question:
    """What one `taskyard simulate` command asks for."""

    trace: str  # a path
    cluster: str | None  # the path of a --cluster file
    settings: Mapping[str, str]  # for all runs
    compared: Mapping[str, Sequence[str]]  # settings, `cluster` and `seed`, each with its values
    seed: int
    fill: float | None  # for a packing experiment: the demand, as a multiple of the cluster's GPUs
    forecast: bool = False  # whether to score forecasts


@dataclass(frozen=True, slots=True)
class Run:
    """One simulation of a study, with its results."""

    scenario: Scenario
    outcome: Replay | Fill
    figures: figures.Figures
    skipped: dict[str, int]  # jobs, by reason

    def as_json(self) -> dict[str, object]:
        """Return the run's figures and conditions, as `--json` prints them."""
        conditions = figures.conditions_of(self.scenario, self.skipped)
        return {**msgspec.to_builtins(self.figures), **msgspec.to_builtins(conditions)}


@dataclass(frozen=True, slots=True)
class Study:
    """All the runs of one command on one workload."""

    workload: Workload
    runs: list[Run]
    recorded: figures.Times | None  # what the trace says really happened
    fill: float | None  # as in the question

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return the heads of the table's columns, and its rows, each of which begins with its title."""
        heads = [run.scenario.label or "simulated" for run in self.runs]
        columns = [figures.cells(run.figures) for run in self.runs]
        if self.recorded:
            heads, columns = [*heads, "as recorded"], [*columns, figures.cells(self.recorded)]
        rows = [[title, *(column.get(title, "") for column in columns)] for title in columns[0]]
        return heads, [row for row in rows if any(row[1:])]

    def clusters(self) -> str:
        """Describe the clusters that the runs used."""
        described = {run.scenario.cluster.describe(): run.scenario.label for run in self.runs}
        return "; ".join(f"{text} ({label})" if len(described) > 1 else text for text, label in described.items())

    def notes(self) -> list[str]:
        """List what was skipped and what was assumed, as sentences."""
        skips = [", ".join(f"{count:,} ({why})" for why, count in sorted(run.skipped.items())) for run in self.runs]
        labels = [f" under {run.scenario.label}" if len(set(skips)) > 1 else "" for run in self.runs]
        notes = [f"Skipped{label}: {skip}." for label, skip in zip(labels, skips, strict=True) if skip]
        notes += [*self.workload.notes, *(note for run in self.runs for note in run.scenario.cluster.notes)]
        return list(dict.fromkeys(notes))


def conduct(question: Question, progress: Callable[[str, int, int], None]) -> Study:
    """Make all the runs that a question asks for. Any mistake in it is found before the first run."""
    choices = _choices(question)
    workload = traces.read(question.trace, timed=question.fill is None)
    cluster_in = cache(lambda path: cluster.read(path, workload))
    scenarios = []
    for choice in choices:
        label = " ".join(f"{key}={value}" for key, value in choice.items())
        path, seed = choice.pop("cluster", question.cluster), int(choice.pop("seed", question.seed))
        chosen = settings.changed(workload.settings, {**question.settings, **choice})
        scenarios.append(Scenario(label, cluster_in(None if path == OWN_CLUSTER else path), chosen, seed))
    as_recorded = None if question.fill else figures.recorded(workload)
    runs = []
    for scenario in scenarios:
        report_progress = partial(progress, scenario.label)
        if question.fill:
            filled = fill(workload, scenario, question.fill, report_progress)
            runs.append(Run(scenario, filled, figures.of_fill(filled, scenario), dict(workload.skipped)))
        else:
            done = replay(workload, scenario, report_progress, scores_forecasts=question.forecast)
            runs.append(
                Run(scenario, done, figures.of_replay(done, scenario, as_recorded), workload.skipped + done.skipped)
            )
    return Study(workload, runs, as_recorded, question.fill)


def _choices(question: Question) -> list[dict[str, str]]:
    """Check the settings, and return every combination of the compared values."""
    compared = question.compared
    if (count := prod(map(len, compared.values()))) > MAX_COMPARED_RUNS:
        raise TooLarge(f"--compare asks for {count:,} runs, past the limit of {MAX_COMPARED_RUNS}. Give fewer values.")
    for key, value in [*question.settings.items(), *((name, each) for name in compared for each in compared[name])]:
        if key.startswith("pools."):
            raise BadInput("pools are not simulated. Describe their workers in a --cluster file.")
        if key == "seed" and key in compared:
            if not (value.isascii() and value.isdecimal() and len(value) < 20):
                raise BadInput(f"--compare: {quoted(value)} is no seed. Give whole numbers, as in seed=1,2,3.")
        elif not (key == "cluster" and key in compared):
            settings.read_changes({key: value})
    return [dict(zip(compared, values, strict=True)) for values in product(*compared.values())]
