"""The command `usage`."""

import time

import click

from taskyard.cli.options import check_one_format, csv_option, json_option
from taskyard.cli.terminal import notify, print_json, print_table
from taskyard.client import Client
from taskyard.model.reporting.reports import UsageRow
from taskyard.model.reporting.use_words import describe_use
from taskyard.model.text import plural
from taskyard.model.units import format_hours


@click.command()
@click.option(
    "--since", default="7d", metavar="DURATION", help="How far back to count, rounded to a whole hour; 7d by default."
)
@csv_option
@json_option
def usage(since: str, as_csv: bool, as_json: bool) -> None:
    """Show CPU and GPU hours by user and queue.

    The hours are those allocated to tasks, including running ones. The USED columns show how much of their
    request the tasks really used: CPU time against --cpus, peak memory against --mem, the run time of finished tasks
    against --time, and the load of their GPUs. NOW is what the running tasks use.
    """
    check_one_format(as_csv, as_json)
    found = Client().usage(since)
    if as_csv:
        from taskyard.cli import csv_output

        csv_output.print_usage(found)
        return
    if as_json:
        print_json(found)
        return
    start = time.strftime("%Y-%m-%d %H:%M", time.localtime(found.since))
    notify(f"since {start}" if found.rows else f"nothing has run since {start}")
    if found.rows:
        rows = [[*_allocated_cells([row], row.user, row.queue), *_efficiency_cells(row)] for row in found.rows]
        total = [[*_allocated_cells(found.rows, "total", ""), *[""] * 5]] if len(rows) > 1 else []
        heads = ["USER", "QUEUE", "ATTEMPTS", "CPU HOURS", "GPU HOURS", "CPU USED", "MEMORY USED", "TIME USED"]
        heads += ["GPU USED", "NOW"]
        print_table(heads, rows + total, shrink=["USER", "QUEUE", "NOW"])


def _allocated_cells(rows: list[UsageRow], user: str, queue: str) -> list[str]:
    """Return the cells from USER to GPU HOURS, summed over these rows."""
    cpu_hours, gpu_hours = sum(row.cpu_hours for row in rows), sum(row.gpu_hours for row in rows)
    return [user, queue, f"{sum(row.attempts for row in rows):,}", format_hours(cpu_hours), format_hours(gpu_hours)]


def _efficiency_cells(row: UsageRow) -> list[str]:
    """Return the percentages of the requested CPU, memory, time and GPUs that were used, and the present use."""
    parts = row.cpu_used, row.mem_used, row.time_used, row.gpu_used
    now = [plural(row.idle_gpus, "idle GPU")] if row.idle_gpus else []
    if row.usage:
        now.append(describe_use(row.usage))
    return [*("" if part is None else f"{part:.0%}" for part in parts), ", ".join(now)]
