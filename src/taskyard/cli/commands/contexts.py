"""The command `contexts`."""

import click

from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, print_table
from taskyard.client import Client
from taskyard.model.api import ContextView
from taskyard.model.text import plural
from taskyard.model.units import format_size


@click.command()
@click.option("--undeploy", type=int, metavar="ID", help="Undeploy this context's replicas before listing.")
@json_option
def contexts(undeploy: int | None, as_json: bool) -> None:
    """List the contexts of Python calls, and where each is loaded.

    A context is costly state, such as a model, that a function marked with @taskyard.context loads once for many calls.
    """
    client = Client()
    if undeploy is not None:
        deployed = sum(each.deployed for each in client.contexts() if each.id == undeploy)
        client.pin(undeploy, 0)
        if deployed:
            notify(f"undeployed {plural(deployed, 'replica')}; a replica stays loaded until it is no longer used")
        else:
            notify(f"nothing to undeploy: context {undeploy} was not deployed")
    found = client.contexts()
    if as_json:
        print_json(found)
    elif found:
        heads = ["ID", "CONTEXT", "USER", "MEMORY", "WORKER", "GPUS", "STATE", "DEPLOYED"]
        print_table(heads, [row for context in found for row in _rows(context)], shrink=["CONTEXT", "WORKER"])
    else:
        notify("no context is loaded")


def _rows(context: ContextView) -> list[list[object]]:
    """Return a table row for each replica of a context, or one row if it has none."""
    cells = [context.id, context.name, context.user, format_size(context.mem) if context.mem else ""]
    held = [[each.worker, ",".join(each.gpus), each.state, "yes" * each.deployed] for each in context.replicas]
    return [[*cells, *replica] for replica in held or [["", "", "not loaded", ""]]]
