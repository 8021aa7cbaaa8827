"""The command `server` and its subcommands."""

import os
import sys
from contextlib import suppress
from typing import Any

import click
import msgspec

from taskyard.cli import hidden_server
from taskyard.cli.commands.admin.backups import backup, restore
from taskyard.cli.commands.admin.server_options import checked_changes, server_options
from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import BadInput, Client, TaskyardError, Unavailable
from taskyard.client.daemon import local, systemd
from taskyard.model.api import ServerStatus
from taskyard.model.reporting.disk_words import describe_disk_use
from taskyard.system.home import Home, ServerOptions, configured_server


def _describe_running(home: Home) -> str:
    """Return the words that follow "the server is running": its pid, and its address or standby role."""
    listen, found = home.options().listen, local.status(home)
    if found.running and home.options().store and not found.leader:
        return f"as a standby (pid {found.pid}){f', but {found.problem}' if found.problem else ''}"
    return f"(pid {found.pid}{f', listening on {listen}' if listen else ''})"


def _mention_other_server() -> None:
    """Warn if other commands use a remote server, since this command acted on the local one."""
    with suppress(BadInput):  # a damaged login must not fail a command that has done its work without it
        if (other := configured_server()) and other.addresses:
            notify(f"this command acts only on the local server, and your other commands use {other}")


@click.group()
def server() -> None:
    """Start, stop and manage the local server."""


@server.command()
@server_options
def start(**given: Any) -> None:
    """Start the server in the background, and wait until it is ready."""
    home = Home()
    started = local.start(home, checked_changes(given))
    notify(f"the server {'is' if started else 'was already'} running {_describe_running(home)}")
    _mention_other_server()


@server.command()
@server_options
@click.option("--systemd", "by_systemd", is_flag=True, hidden=True)
@click.option("--options-from", type=int, hidden=True)
def run(by_systemd: bool, options_from: int | None, **given: Any) -> None:
    """Run the server in the foreground."""
    home = Home()
    options = msgspec.structs.replace(local.chosen_options(home, checked_changes(given)), systemd=by_systemd)
    if options_from is not None:
        with open(options_from, "rb") as file:
            options = msgspec.json.decode(file.read(), type=ServerOptions)
    elif given["store"] and options.store:
        _run_without_arguments(options)
    from taskyard.server.main import serve

    serve(home, options)


def _run_without_arguments(options: ServerOptions) -> None:
    """Re-execute `server run` with the options in a hidden file instead of on the command line.

    Anyone can read a process's arguments, and the store's URL may hold a password.
    """
    import tempfile

    with tempfile.TemporaryFile() as nameless:
        os.set_inheritable(descriptor := os.dup(nameless.fileno()), True)
    os.pwrite(descriptor, msgspec.json.encode(options), 0)
    command = [sys.executable, "-P", "-m", "taskyard", "server", "run", f"--options-from={descriptor}"]
    os.execv(sys.executable, command)


@server.command()
@server_options
def restart(**given: Any) -> None:
    """Restart the server, as after an upgrade. Tasks keep running."""
    home = Home()
    local.restart(home, checked_changes(given))
    notify(f"the server is running {_describe_running(home)}")
    _mention_other_server()


@server.command()
@click.option("--drain", is_flag=True, help="Wait for running tasks to finish first.")
@click.option("--kill", is_flag=True, help="Stop the running tasks. They run again later, as their --rerun allows.")
def stop(drain: bool, kill: bool) -> None:
    """Stop the server and its worker. Jobs are kept."""
    if drain and kill:
        raise BadInput("--drain waits for running tasks, and --kill stops them. Give only one.")
    notify("the server has stopped" if local.stop(Home(), drain=drain, kill=kill) else "the server was not running")
    _mention_other_server()


@server.command()
@json_option
def status(as_json: bool) -> int:
    """Show whether the server is running.

    It also says whether the server is the leader or a standby, and tells an admin how much disk it uses. The exit
    status is 1 if it is not running.
    """
    try:
        found = Client().status() if configured_server() else local.status(Home())
    except Unavailable as error:
        found = ServerStatus(running=False, problem=str(error))
    if found.leader:
        with suppress(TaskyardError):  # only an admin may ask
            found.disk = Client(start=False).disk_use()
    if as_json:
        print_json(found)
    else:
        role = f", Taskyard {found.version}, {'leader' if found.leader else 'standby'}" if found.version else ""
        say(f"running (pid {found.pid}{role})" if found.running else "not running")
        if found.disk:
            say(f"disk: {describe_disk_use(found.disk)}")
        if found.problem:
            notify(found.problem)
    hidden_server.mention(only_once=False)
    return 0 if found.running else 1


@server.command()
@server_options
def install(**given: Any) -> None:
    """Install the server as a systemd user service.

    The server and its worker then keep running after you log out, and start again after a reboot.
    """
    for path in local.install(Home(), checked_changes(given)):
        notify(f"installed and started {path}")
    if refusal := systemd.enable_linger():
        notify("linger is off, so the server and its tasks stop when you log out, and start again when you log in")
        notify(f"{refusal} Ask an administrator to run it.")


server.add_command(backup)
server.add_command(restore)
