"""`taskyard simulate` on public traces, which are not in the project. See docs/development/benchmarks.md."""

import gzip
import json
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import MissingInput, Plan, Result, expect, timed

TRACES = Path(os.environ.get("TRACES") or Path(__file__).resolve().parents[2] / "shared" / "traces")
KTH, CTC = TRACES / "KTH-SP2.swf.gz", TRACES / "CTC-SP2.swf.gz"
PODS, NODES = TRACES / "openb_pod_list_default.csv", TRACES / "openb_node_list_gpu_node.csv"
_SETTINGS = ("order=fair", "order=fifo", "order=shortest", "order=fifo backfill=false")
# The targets of `ordering`. The slowdown and the longest wait are over those of EASY backfilling.
_MOST_SLOWDOWN = {KTH: {"fair": 0.55, "shortest": 0.55}, CTC: {"fair": 0.52, "shortest": 0.50}}
_MOST_LONGEST_WAIT = {"fair": 2.2, "shortest": 1.35}
_MOST_FORECAST_ERROR = {KTH: 0.65, CTC: 0.4}
_FIRST_COME_MEAN_WAIT = 353_776  # seconds on KTH, by an independent simulator


def _require(*traces: Path) -> None:
    if missing := [path.name for path in traces if not path.exists()]:
        raise MissingInput(f"{missing[0]} is missing. Put the traces in a folder, and name it in TRACES.")


def _simulated(*arguments: str | Path) -> tuple[float, dict[str, Any]]:
    """The command's seconds of CPU, and its figures. It has one thread."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, printed = timed([sys.executable, "-m", "taskyard", "simulate", "--json", *map(str, arguments)], dict(os.environ))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(printed)


def _write_log(path: Path, rows: list[list[str]], times: int) -> Path:
    """The rows again and again, each round beginning where the last one's submissions end."""
    span = int(rows[-1][1]) + 1
    lines = (f"{row[0]} {int(row[1]) + nth * span} {' '.join(row[2:])}\n" for nth in range(times) for row in rows)
    path.write_text("; MaxProcs: 100\n" + "".join(lines))
    return path


def simulation(plan: Plan) -> Iterator[Result]:
    """Public traces through `simulate`, once each."""
    _require(KTH, PODS, NODES)
    rows = [line.split() for line in gzip.decompress(KTH.read_bytes()).decode().splitlines() if line[0] != ";"]
    rows = rows[: plan.size(len(rows))]
    with tempfile.TemporaryDirectory() as folder:
        once, runs = _write_log(Path(folder, "once.swf"), rows, 1), []
        for settings in _SETTINGS:
            seconds, found = _simulated(once, *(f"--set={each}" for each in settings.split()))
            expect(found["jobs"] + found["skipped"], len(rows), "the rows")
            runs.append((seconds, found["jobs"]))
            yield Result(f"KTH-SP2, `{settings}`: CPU time", seconds, "under", 20, " s", f"{found['jobs']:,} jobs")
        seconds, found = _simulated(_write_log(Path(folder, "tenfold.swf"), rows, 10))
    expect(found["jobs"], 10 * runs[0][1], "the jobs")
    work = "that log ten times over, with the defaults: time over once"
    yield Result(work, seconds / runs[0][0], "at most", 15, "x", f"{seconds:.1f} s and {runs[0][0]:.1f} s")
    seconds, found = _simulated(PODS, "--cluster", NODES, "--fill", f"{1.3 * min(plan.scale, 1):g}")
    yield Result("Alibaba, `--fill 1.3`: CPU time", seconds, "under", 30, " s", f"{found['jobs']:,} tasks")


def ordering(plan: Plan) -> Iterator[Result]:
    """The orders against EASY backfilling, and forecasts against time limits. It always replays the whole logs."""
    _require(KTH, CTC)
    _, found = _simulated(KTH, "--set=order=fifo", "--set=backfill=false")
    error = 100 * abs(found["mean_wait"] / _FIRST_COME_MEAN_WAIT - 1)
    work = "KTH-SP2, `order=fifo backfill=false`: mean wait, off that of first come, first served by"
    yield Result(work, error, "at most", 1, "%", f"{found['mean_wait']:,.0f} s and {_FIRST_COME_MEAN_WAIT:,} s")
    for log in (KTH, CTC):
        yield from _orders(log)
        yield from _forecast_scores(log)


def _orders(log: Path) -> Iterator[Result]:
    _, easy = _simulated(log, "--set=order=fifo")
    for order, most_slowdown in _MOST_SLOWDOWN[log].items():
        _, found = _simulated(log, f"--set=order={order}")
        expect(found["jobs"], easy["jobs"], "the jobs")
        work = f"{log.name.split('.')[0]}, `order={order}`"
        ours, theirs = found["mean_bounded_slowdown"], easy["mean_bounded_slowdown"]
        behind = (
            f"{ours:.2f} and {theirs:.2f}; mean waits of {found['mean_wait']:,.0f} s and {easy['mean_wait']:,.0f} s"
        )
        yield Result(f"{work}: bounded slowdown over EASY's", ours / theirs, "at most", most_slowdown, "x", behind)
        ours, theirs = found["max_wait"], easy["max_wait"]
        behind = f"{ours / 3600:.0f} h and {theirs / 3600:.0f} h"
        yield Result(
            f"{work}: longest wait over EASY's", ours / theirs, "at most", _MOST_LONGEST_WAIT[order], "x", behind
        )


def _forecast_scores(log: Path) -> Iterator[Result]:
    scores, name = _simulated(log, "--forecast")[1]["forecast"], log.name.split(".")[0]
    work = f"{name}, `--forecast`: median error over that from time limits alone"
    behind = f"{scores['median_error']:,.0f} s and {scores['median_error_from_limits']:,.0f} s"
    yield Result(work, scores["error_ratio"], "at most", _MOST_FORECAST_ERROR[log], "x", behind)
    percent = 100 * scores["range_coverage"]
    work = f"{name}, `--forecast`: the share of starts within the 80% range, off 80% by"
    behind = f"{percent:.1f}% of {scores['scored']:,} forecasts, for {scores['waited']:,} sampled waits"
    yield Result(work, abs(percent - 80), "at most", 10, " points", behind)
