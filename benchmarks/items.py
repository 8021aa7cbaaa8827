"""The largest jobs that the limits allow: the server's peak memory while they are submitted and read back."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import Server
from taskyard.model.limits import MAX_BODY_BYTES, MAX_TASKS

_MOST_MEGABYTES = 300
_BATCH = 100
_LINES_AT_ONCE = 100_000


def _write(path: Path, header: str, line: Callable[[int], str], count: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(header)
        for first in range(0, count, _LINES_AT_ONCE):
            file.write("\n".join(map(line, range(first, min(first + _LINES_AT_ONCE, count)))) + "\n")


def _peak_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.pid()}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _lifetime(plan: Plan, options: list[str], tasks: int, last_item: str) -> tuple[int, float, float]:
    """Submit, show, retry and resubmit a job, and restart. Return the peak, and the seconds of each submission."""
    with tempfile.TemporaryDirectory(prefix="taskyard-bench-", dir=plan.disk) as home:
        server = Server(home)

        def check(job: int) -> None:
            server.expect_counts(job, waiting=tasks)
            expect(server.client.show(f"{job}.{tasks - 1}").tasks[0].item, last_item, f"the last item of job {job}")
            server.cli("show", str(job))

        try:
            server.cli("server", "start", "--no-worker")
            submit_seconds, _ = server.cli("submit", *options)
            server.cli("cancel", "1")
            server.cli("retry", "1")
            check(1)
            resubmit_seconds, _ = server.cli("resubmit", "1")
            peak_bytes = _peak_bytes(server)
            server.cli("server", "restart")
            check(2)
            return max(peak_bytes, _peak_bytes(server)), submit_seconds, resubmit_seconds
        finally:
            server.cli("server", "stop")


def items(plan: Plan) -> Iterator[Result]:
    """Jobs of 10 million items, from files that are just under the limit on size."""
    count = plan.size(MAX_TASKS // _BATCH) * _BATCH
    longer = (MAX_BODY_BYTES - 64) % MAX_TASKS * count // MAX_TASKS  # so many lines have one more byte than the rest

    def line(number: int) -> str:  # in JSON, this would take twice the space
        return f'é"/{number:08}' + "x" * (number < longer)

    def row(number: int) -> str:
        return f"é{number:07},a{number % 10}" + "x" * (number < longer)

    last = count - 1
    with tempfile.TemporaryDirectory(prefix="taskyard-bench-", dir=plan.disk) as folder:
        lines, table = Path(folder, "lines"), Path(folder, "table.csv")
        _write(lines, "", line, count)
        _write(table, "name,kind\n", row, count)
        size, batch = f"{lines.stat().st_size:,} bytes", " ".join(map(line, range(count - _BATCH, count)))
        grid = ["--grid", f"a=1-{count // _BATCH}", "--grid", f"b=1-{_BATCH}", "echo", "{a}", "{b}"]
        cases = {
            f"`--each`, {size}": (["--each", str(lines), "echo", "{}"], count, line(last)),
            f"`--commands`, {size}": (["--commands", str(lines)], count, line(last)),
            f"`--each` and `--batch {_BATCH}`": (
                ["--each", str(lines), "--batch", str(_BATCH), "echo", "{}"],
                count // _BATCH,
                batch,
            ),
            f"`--table`, {table.stat().st_size:,} bytes": (
                ["--table", str(table), "echo", "{name}", "{kind}"],
                count,
                "name={} kind={}".format(*row(last).split(",")),
            ),
            "`--grid`": (grid, count, f"a={count // _BATCH} b={_BATCH}"),
        }
        for name, case in cases.items():
            peak_bytes, submit_seconds, resubmit_seconds = _lifetime(plan, *case)
            behind = f"`submit` took {submit_seconds:.1f} s, and `resubmit` {resubmit_seconds:.1f} s"
            work = f"{count:,} items by {name}: the server's peak memory"
            yield Result(work, peak_bytes / 1e6, "at most", _MOST_MEGABYTES, " MB", behind)
