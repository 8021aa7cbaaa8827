"""`queues`."""

import click

from taskyard.cli.options import json_option
from taskyard.cli.terminal import print_json, print_table, say
from taskyard.client import Client
from taskyard.model.api import QueueView, UseView
from taskyard.model.units import format_size


@click.command()
@json_option
def queues(as_json: bool) -> None:
    """List the queues: their shares, and who uses them.

    SHARE is the part of the cluster that a queue's weight gives it when all are busy. USED is the largest part of any
    one resource that it holds. Preemptible tasks count in neither USED nor RUNNING.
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
        print_table(["QUEUE", "USER", *heads], [row for queue in found for row in _user_rows(queue)], shrink=["USER"])


def _user_rows(queue: QueueView) -> list[list[object]]:
    return [[queue.name, user.name, *_cells(user, None, queue.max_gpus_per_user)] for user in queue.users]


def _cells(use: UseView, max_cpus: float | None, max_gpus: float | None) -> list[object]:
    return [
        _against(use.cpus, max_cpus),
        format_size(use.mem) if use.mem else "",
        _against(use.gpus, max_gpus) if use.gpus or max_gpus is not None else "",
        use.running,
        use.preemptible or "",
        use.waiting,
    ]


def _against(held: float, cap: float | None) -> str:
    return f"{held:g}" if cap is None else f"{held:g}/{cap:g}"
