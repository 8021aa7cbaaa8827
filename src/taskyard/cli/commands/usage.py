"""`usage`."""

import time

import click

from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, print_table
from taskyard.client import Client
from taskyard.model.reporting.reports import UsageRow
from taskyard.model.units import format_hours


@click.command()
@click.option("--since", default="7d", metavar="DURATION", help="How far back, to the whole hour; 7d by default.")
@json_option
def usage(since: str, as_json: bool) -> None:
    """Show CPU and GPU hours by user and queue.

    Hours are those that tasks held, running ones included. The last three columns say how much of what finished tasks
    asked for was used: CPU time over --cpus, peak memory over --mem, and time run over --time.
    """
    found = Client().usage(since)
    if as_json:
        print_json(found)
        return
    start = time.strftime("%Y-%m-%d %H:%M", time.localtime(found.since))
    notify(f"since {start}" if found.rows else f"nothing has run since {start}")
    if found.rows:
        rows = [[*_held([row], row.user, row.queue), *_used(row)] for row in found.rows]
        total = [[*_held(found.rows, "total", ""), "", "", ""]] if len(rows) > 1 else []
        heads = ["USER", "QUEUE", "ATTEMPTS", "CPU HOURS", "GPU HOURS", "CPU USED", "MEMORY USED", "TIME USED"]
        print_table(heads, rows + total, shrink=["USER", "QUEUE"])


def _held(rows: list[UsageRow], user: str, queue: str) -> list[str]:
    cpu_hours, gpu_hours = sum(row.cpu_hours for row in rows), sum(row.gpu_hours for row in rows)
    return [user, queue, f"{sum(row.attempts for row in rows):,}", format_hours(cpu_hours), format_hours(gpu_hours)]


def _used(row: UsageRow) -> list[str]:
    return ["" if part is None else f"{part:.0%}" for part in (row.cpu_used, row.mem_used, row.time_used)]
