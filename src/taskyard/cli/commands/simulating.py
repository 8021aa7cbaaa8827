"""The commands `simulate` and `export`."""

import gc
import os
import sys
import time
from itertools import chain
from pathlib import Path

import click
import msgspec

from taskyard.cli.options import Bounded, json_option, pairs
from taskyard.cli.terminal import bar, can_redraw, columns_of, fit, notify, print_json, print_table, say, say_sentences
from taskyard.client import BadInput, Client
from taskyard.model.text import plural, printable, quoted

_FIRST_DRAW_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_NEW_LINE_SECONDS = 5.0  # where stderr is no terminal


class _Meter:
    """Shows a simulation's progress on stderr: as a bar on a terminal, and otherwise as a line now and then."""

    def __init__(self) -> None:
        self._columns = columns_of(2) if can_redraw() else None
        self._due = time.monotonic() + (_FIRST_DRAW_SECONDS if self._columns else _NEW_LINE_SECONDS)
        self._drawn = False

    def show(self, label: str, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        done = min(done, total)
        text = f"{done:,}/{total:,} tasks  {printable(label)}".rstrip()
        if self._columns:
            line = fit(f"{bar(done, total)} {text}", self._columns - 1)
            click.echo(f"\r{line}\x1b[K", nl=False, err=True)
            self._drawn, self._due = True, now + _REDRAW_SECONDS
        else:
            notify(f"simulated {text}")
            self._due = now + _NEW_LINE_SECONDS

    def clear(self) -> None:
        if self._drawn:
            click.echo("\r\x1b[K", nl=False, err=True)


@click.command()
@click.argument("trace", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--cluster",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Read the workers from this TOML file or Alibaba node list, instead of from the trace.",
)
@click.option(
    "--set", "changes", multiple=True, metavar="KEY=VALUE", help="Change a setting for the simulation. Repeatable."
)
@click.option(
    "--compare",
    multiple=True,
    metavar="KEY=A,B",
    help="Run once for each value, and compare. KEY is a setting, seed or cluster (`own` is the trace's). Repeatable.",
)
@click.option(
    "--fill",
    type=float,
    metavar="RATIO",
    help="Test packing: offer each task once, until they have asked for RATIO times all GPUs. No task ends.",
)
@click.option("--forecast", is_flag=True, help="Also score the forecasts that a sample of the jobs get at submission.")
@click.option("--seed", type=Bounded(2**63), default=0, metavar="N", help="The seed for random choices; 0 by default.")
@click.option("--report", type=click.Path(readable=False), metavar="FILE", help="Also write an HTML page with plots.")
@json_option
def simulate(
    trace: str,
    cluster: str | None,
    changes: tuple[str, ...],
    compare: tuple[str, ...],
    fill: float | None,
    forecast: bool,
    seed: int,
    report: str | None,
    as_json: bool,
) -> None:
    """Replay a workload on the scheduler, in virtual time.

    TRACE is the output of `taskyard export` or of `sacct --parsable2`, a log in Standard Workload Format, or Alibaba's
    list of tasks. It may be compressed with gzip, and - is stdin. It does not use a server.

    \b
      taskyard export --since 30d > month.jsonl
      taskyard simulate month.jsonl --compare order=fair,fifo --report r.html
    """
    from taskyard.simulate import study

    if fill is not None and not 0 < fill <= 100:
        raise BadInput(f"--fill: {fill:g} is out of range. Give a ratio above 0 and up to 100, such as 1.3.")
    if fill is not None and forecast:
        raise BadInput("no job waits under --fill, so there is nothing to forecast. Drop --forecast.")
    settings = pairs("--set", changes, last_wins=True)
    question = study.Question(trace, cluster, settings, _compared(compare), seed, fill, forecast)
    if report is not None:
        _check_report(report, [trace, cluster or trace, *question.compared.get("cluster", ())])
    meter = _Meter()
    gc.set_threshold(50_000)  # every job leaves a few cycles, which are cheaper to collect in bulk
    try:
        found = study.conduct(question, meter.show)
    finally:
        meter.clear()
    for note in found.notes():
        notify(note[0].lower() + note[1:].removesuffix("."))
    if as_json:
        print_json([run.as_json() for run in found.runs] if compare else found.runs[0].as_json())
    else:
        heads, rows = found.table()
        say_sentences(f"{found.workload.name} on {found.clusters()}")
        say()
        print_table(["", *map(printable, heads)], rows)
    if report is not None:
        from taskyard.simulate.report import page

        Path(report).write_text(page(found), "utf-8")
        notify(f"wrote {report}")


def _compared(texts: tuple[str, ...]) -> dict[str, list[str]]:
    """Parse the `--compare` options into the list of values for each key."""
    compared = {key: [each.strip() for each in text.split(",")] for key, text in pairs("--compare", texts).items()}
    for key, values in compared.items():
        if not all(values) or len(set(values)) < len(values):
            raise BadInput(f"--compare: {quoted(key)} has an empty or repeated value. Write it like order=fair,fifo.")
    return compared


def _check_report(path: str, inputs: list[str]) -> None:
    """Check that the report's path is usable and is not an input. This is done first, as the runs may be long."""
    if not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise BadInput(f"--report: {quoted(path)} is no file in a folder that exists. Give one, such as report.html.")
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise BadInput(f"--report: {quoted(path)} would overwrite the input. Give another name, such as report.html.")


@click.command()
@click.option("--since", metavar="DURATION", help="Export only the jobs submitted within this time, such as 30d.")
@click.option("--json", is_flag=True, expose_value=False, hidden=True)  # it is JSON anyway
def export(since: str | None) -> None:
    """Print the job history as a workload for `simulate`.

    The output has one JSON object on each line. It lists the workers and, for each task that has run, what it asked
    for, how long it waited and how long it ran. An admin's export also has the settings. Commands, items and
    environments are never included.
    """
    client = Client()
    pages = client.history(since)
    first, setup = next(pages), client.setup()
    sys.stdout.buffer.write(msgspec.json.encode(setup) + b"\n")
    tasks, workers = 0, set[str]()
    for page in chain([first], pages):
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(page.jobs))
        tasks += sum(len(job.tasks) for job in page.jobs)
        workers.update(page.workers)
    sys.stdout.flush()
    notify(f"exported {plural(tasks, 'task')} and {plural(len(setup.workers), 'worker')}")
    if gone := workers - {worker.name for worker in setup.workers}:
        notify(f"tasks also ran on {plural(len(gone), 'worker')} that left. Describe those in `simulate --cluster`")
