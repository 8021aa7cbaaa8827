"""`taskyard simulate` on public traces, which are not in the project. See docs/development/benchmarks.md."""

import gzip
import json
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import MissingInput, Plan, Result, expect, timed

TRACES = Path(os.environ.get("TRACES") or Path(__file__).resolve().parents[2] / "shared" / "traces")
KTH = TRACES / "KTH-SP2.swf.gz"
PODS, NODES = TRACES / "openb_pod_list_default.csv", TRACES / "openb_node_list_gpu_node.csv"
_SETTINGS = ("order=fair", "order=fifo", "order=shortest", "order=fifo backfill=false")


def _simulated(*arguments: str | Path) -> tuple[float, dict[str, float]]:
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
    if missing := [path.name for path in (KTH, PODS, NODES) if not path.exists()]:
        raise MissingInput(f"{missing[0]} is missing. Put the traces in a folder, and name it in TRACES.")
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
