"""The command `pools`."""

import time

import click

from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, print_table, say_sentences
from taskyard.client import Client
from taskyard.model.api import PoolView
from taskyard.model.text import plural
from taskyard.model.units import format_duration, format_size


@click.command()
@json_option
def pools(as_json: bool) -> None:
    """List the pools that start and stop workers on demand.

    EACH is the size of one worker. TARGET is how many workers the pool needs for the current work. A pool's last error
    and next try are shown below the table. To create a pool, set pools.NAME.* with `taskyard config`.
    """
    found = Client().pools()
    if as_json:
        print_json(found)
        return
    if not found:
        notify("there is no pool; an admin can create one with `taskyard config set pools.NAME.provider local`")
        return
    heads = ["POOL", "PROVIDER", "EACH", "MIN", "MAX", "TARGET", "STARTING", "BUSY", "IDLE", "STOPPING"]
    print_table(heads, list(map(_row, found)), shrink=["POOL", "EACH"])
    for pool in found:
        for note in _notes(pool):
            say_sentences(f"{pool.name}: {note}")


def _row(pool: PoolView) -> list[object]:
    """Return a pool's table row."""
    each = [plural(pool.cpus, "CPU"), pool.mem and format_size(pool.mem), pool.gpus and plural(pool.gpus, "GPU")]
    size = ", ".join(part for part in each if isinstance(part, str))
    counts = [pool.min, "" if pool.max is None else pool.max, pool.target, pool.starting, pool.busy, pool.idle]
    return [pool.name, pool.provider or "", size, *counts, pool.stopping or ""]


def _notes(pool: PoolView) -> list[str]:
    """Return the lines to print below the table for a pool: what it lacks or waits for, and its last error."""
    notes, now = [], time.time()
    if pool.removed:
        notes.append(f"removed, and waiting for the end of {', '.join(pool.workers[:10])}")
    if pool.missing:
        notes.append(f"it starts nothing until it has {' and '.join(f'pools.{pool.name}.{m}' for m in pool.missing)}")
    if pool.waiting_for:
        notes.append(f"waiting for its engine: {pool.waiting_for}")
    if pool.last_error and pool.last_error_at:
        notes.append(f"last error, {format_duration(round(now - pool.last_error_at))} ago: {pool.last_error}")
    if pool.next_try:
        notes.append(f"next try in {format_duration(max(round(pool.next_try - now), 1))}")
    return notes
