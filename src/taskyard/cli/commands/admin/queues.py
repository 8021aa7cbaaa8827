"""The command `queues`."""

import click

from taskyard.cli.options import json_option
from taskyard.cli.terminal import print_json, print_table, say
from taskyard.client import Client
from taskyard.model.api import UseView
from taskyard.model.units import format_size


@click.command()
@json_option
def queues(as_json: bool) -> None:
    """List the queues, their fair shares and their use.

    SHARE is the fraction of the cluster that a queue gets when all queues are busy. USED is the largest fraction of any
    one resource that its tasks hold now. Preemptible tasks count in neither USED nor RUNNING.
    """
    found = Client().queues()
    if as_json:
        print_json(found)
        return
    heads = ["CPUS", "MEMORY", "GPUS", "RUNNING", "PREEMPTIBLE", "WAITING"]
    rows = [
        [q.name, f"{q.weight:g}", f"{q.share:.0%}", f"{q.used:.0%}", *_cells(q, q.max_cpus, q.max_gpus)] for q in found
    ]
    print_table(["QUEUE", "WEIGHT", "SHARE", "USED", *heads], rows, shrink=["QUEUE"])
    if len({user.name for queue in found for user in queue.users}) > 1:
        say()
        rows = [[q.name, user.name, *_cells(user, None, q.max_gpus_per_user)] for q in found for user in q.users]
        print_table(["QUEUE", "USER", *heads], rows, shrink=["USER"])


def _cells(use: UseView, max_cpus: float | None, max_gpus: float | None) -> list[object]:
    """Return the cells from CPUS to WAITING, for a queue or for one of its users."""
    return [
        _used_of_limit(use.cpus, max_cpus),
        format_size(use.mem) if use.mem else "",
        _used_of_limit(use.gpus, max_gpus) if use.gpus or max_gpus is not None else "",
        use.running,
        use.preemptible or "",
        use.waiting,
    ]


def _used_of_limit(held: float, cap: float | None) -> str:
    """Format an amount as `3/8`, or as `3` if it has no limit."""
    return f"{held:g}" if cap is None else f"{held:g}/{cap:g}"
