"""`server`."""

import click
import msgspec

from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import BadInput, Client, Unavailable, local
from taskyard.home import Home, configured_socket
from taskyard.model.api import ServerStatus

_worker = click.option(
    "--worker/--no-worker",
    default=None,
    help="Keep a worker on this machine, or do not. Remembered for the next start.",
)


@click.group()
def server() -> None:
    """Start, stop and look after the local server."""


@server.command()
@_worker
def start(worker: bool | None) -> None:
    """Start it in the background, and return once it is ready."""
    home = Home()
    started = local.start(home, worker)
    notify(f"the server {'is' if started else 'was already'} running (pid {local.status(home).pid})")


@server.command()
@_worker
@click.option("--systemd", is_flag=True, hidden=True)
def run(worker: bool | None, systemd: bool) -> None:
    """Run it in the foreground."""
    from taskyard.server.main import serve

    home = Home()
    serve(home, msgspec.structs.replace(local.chosen_options(home, worker), systemd=systemd))


@server.command()
@_worker
def restart(worker: bool | None) -> None:
    """Start it again, as after an upgrade. Tasks keep running."""
    home = Home()
    local.restart(home, worker)
    notify(f"the server is running (pid {local.status(home).pid})")


@server.command()
@click.option("--drain", is_flag=True, help="First let the running tasks finish.")
@click.option("--kill", is_flag=True, help="Stop the running tasks. They run again later, as their --rerun allows.")
def stop(drain: bool, kill: bool) -> None:
    """Stop it, and its worker. Jobs are kept."""
    if drain and kill:
        raise BadInput("--drain waits for running tasks, and --kill stops them. Give only one.")
    notify("the server has stopped" if local.stop(Home(), drain=drain, kill=kill) else "the server was not running")


@server.command()
@json_option
def status(as_json: bool) -> int:
    """Say whether it runs; exit 1 if it does not."""
    try:
        found = Client().status() if configured_socket() else local.status(Home())
    except Unavailable as error:
        found = ServerStatus(running=False, problem=str(error))
    if as_json:
        print_json(found)
    else:
        say(
            f"running (pid {found.pid}{f', Taskyard {found.version}' if found.version else ''})"
            if found.running
            else "not running"
        )
        if found.problem:
            notify(found.problem)
    return 0 if found.running else 1


@server.command()
@_worker
def install(worker: bool | None) -> None:
    """Run it as systemd user units, across logouts and reboots."""
    for path in local.install(Home(), worker):
        notify(f"installed and started {path}")


@server.command()
@click.argument("file", type=click.Path(readable=False))
def backup(file: str) -> None:
    """Copy the database to a new FILE, while the server runs.

    Output is not in the database. It lies beside it in store/output, and can be copied at any time afterwards.
    """
    Client().backup(file)
    notify(f"wrote {file}")
