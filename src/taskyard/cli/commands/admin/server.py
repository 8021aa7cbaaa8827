"""The command `server` and its subcommands."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
import msgspec

from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import BadInput, Client, Unavailable
from taskyard.client.daemon import local, systemd
from taskyard.model.api import ServerStatus
from taskyard.model.command.spec import about
from taskyard.model.messages.endpoint import split_address
from taskyard.system.home import Home, ServerOptions, configured_server

_OPTIONS = [
    click.option(
        "--worker/--no-worker",
        default=None,
        help="Whether to run a worker on this machine. This and the options below are remembered for the next start.",
    ),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        help="Accept other machines and users at this address, over TLS. `none` turns that off.",
    ),
    click.option(
        "--advertise",
        metavar="HOST:PORT",
        multiple=True,
        help="The address to put in join strings, if it differs from --listen. Repeatable. `none` clears it.",
    ),
    click.option(
        "--tls-cert",
        metavar="FILE",
        help="Use this certificate chain, in PEM format. `none` goes back to a self-signed one.",
    ),
    click.option("--tls-key", metavar="FILE", help="The certificate's private key, unless it is in the same file."),
    click.option(
        "--store",
        metavar="URL",
        help="Keep jobs in this PostgreSQL database, which allows a standby server. `sqlite` is the default.",
    ),
    click.option(
        "--files",
        metavar="DIR",
        help="Keep output and large values in this folder, shared by the servers of one --store. `none` clears it.",
    ),
]


def _server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that all commands which start a server share."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _changes(given: dict[str, Any]) -> dict[str, Any]:
    """Check the given options, and return them as changes to the remembered `ServerOptions`.

    They are checked here so that a mistake is found before a running server is stopped.
    """
    changes = {name: value for name, value in given.items() if value not in (None, ())}
    for name, nothing in (("listen", None), ("advertise", ())):
        if changes.get(name) in ("none", ("none",)):
            changes[name] = nothing
        elif name in changes:
            with about(f"--{name}"):
                addresses = [changes[name]] if name == "listen" else changes[name]
                for address in addresses:
                    split_address(address)
    if "tls_key" in changes and changes.get("tls_cert", "none") == "none":
        raise BadInput("--tls-key is the key of a certificate. Give --tls-cert too.")
    if changes.get("tls_cert", "none") != "none":
        from taskyard.server.auth import certificate

        files: dict[str, Any] = {name: given[name] and _full_path(given[name]) for name in ("tls_cert", "tls_key")}
        certificate.from_files(ServerOptions(**files))
        changes |= files
    if "files" in changes:
        changes["files"] = None if changes["files"] == "none" else _full_path(changes["files"])
    if changes.get("store") == "sqlite":
        changes = {"files": None} | changes | {"store": None}
    elif "store" in changes:
        _check_store(changes["store"])
    return changes


def _full_path(path: str) -> str:
    """Return the absolute path. This expands `~` too, which the shell leaves alone in `--files=~/x`."""
    return os.path.abspath(os.path.expanduser(path))


def _check_store(url: str) -> None:
    """Raise `BadInput` unless the URL names a PostgreSQL database that accepts a connection."""
    from taskyard.store.database import NO_DRIVER, DatabaseError

    if not url.startswith(("postgresql://", "postgres://")):
        raise BadInput("--store takes sqlite, or a URL like postgresql://USER@HOST:PORT/DATABASE.")
    try:
        from taskyard.store.backends.driver import Database
    except ImportError:
        raise BadInput(NO_DRIVER) from None
    database = Database(url)
    try:
        database.connect().close()
    except DatabaseError as error:
        raise BadInput(database.explain(error)) from None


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
@_server_options
def start(**given: Any) -> None:
    """Start the server in the background, and wait until it is ready."""
    home = Home()
    started = local.start(home, _changes(given))
    notify(f"the server {'is' if started else 'was already'} running {_describe_running(home)}")
    _mention_other_server()


@server.command()
@_server_options
@click.option("--systemd", "by_systemd", is_flag=True, hidden=True)
@click.option("--options-from", type=int, hidden=True)
def run(by_systemd: bool, options_from: int | None, **given: Any) -> None:
    """Run the server in the foreground."""
    home = Home()
    options = msgspec.structs.replace(local.chosen_options(home, _changes(given)), systemd=by_systemd)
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
@_server_options
def restart(**given: Any) -> None:
    """Restart the server, as after an upgrade. Tasks keep running."""
    home = Home()
    local.restart(home, _changes(given))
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

    It also says whether the server is the leader or a standby. The exit status is 1 if it is not running.
    """
    try:
        found = Client().status() if configured_server() else local.status(Home())
    except Unavailable as error:
        found = ServerStatus(running=False, problem=str(error))
    if as_json:
        print_json(found)
    else:
        role = f", Taskyard {found.version}, {'leader' if found.leader else 'standby'}" if found.version else ""
        say(f"running (pid {found.pid}{role})" if found.running else "not running")
        if found.problem:
            notify(found.problem)
    return 0 if found.running else 1


@server.command()
@_server_options
def install(**given: Any) -> None:
    """Install the server as a systemd user service.

    The server and its worker then keep running after you log out, and start again after a reboot.
    """
    for path in local.install(Home(), _changes(given)):
        notify(f"installed and started {path}")
    if refusal := systemd.enable_linger():
        notify("linger is off, so the server and its tasks stop when you log out, and start again when you log in")
        notify(f"{refusal} Ask an administrator to run it.")


@server.command()
@click.argument("file", type=click.Path(readable=False))
def backup(file: str) -> None:
    """Copy the database to a new FILE, while the server runs.

    The copy is a SQLite file, even if the store is PostgreSQL. It leaves out task output, snapshots and large values.
    Copy those afterwards, from store/output, store/code and store/blobs, or from the folder that --files names.
    """
    (client := Client()).backup(os.path.expanduser(file))
    notify(f"wrote {file}" + (" on the server's host" if client.endpoint.addresses else ""))
