"""`server`."""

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
from taskyard.model.endpoint import split_address
from taskyard.system.home import Home, ServerOptions, configured_server

_OPTIONS = [
    click.option(
        "--worker/--no-worker",
        default=None,
        help="Keep a worker on this machine, or do not. Like the options below, it is remembered for the next start.",
    ),
    click.option("--listen", metavar="HOST:PORT", help="Also serve other machines and users, over TLS. Or none."),
    click.option(
        "--advertise",
        metavar="HOST:PORT",
        multiple=True,
        help="The address for join strings, if others reach it at another. Repeatable. Or none.",
    ),
    click.option(
        "--tls-cert", metavar="FILE", help="Your own certificate chain, as PEM. Or none, for a self-made one."
    ),
    click.option("--tls-key", metavar="FILE", help="Its key, unless that is in the same file."),
    click.option("--store", metavar="URL", help="Keep jobs in PostgreSQL, where a second server stands by. Or sqlite."),
    click.option(
        "--files", metavar="DIR", help="A folder for output and large values that such servers share. Or none."
    ),
]


def _server_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _changes(given: dict[str, Any]) -> dict[str, Any]:
    """Checked here, before a running server is ended for them."""
    changes = {name: value for name, value in given.items() if value not in (None, ())}
    for name, nothing in (("listen", None), ("advertise", ())):
        if changes.get(name) in ("none", ("none",)):
            changes[name] = nothing
        elif name in changes:
            with about(f"--{name}"):
                for address in [changes[name]] if name == "listen" else changes[name]:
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
    """Expand `~` too, which the shell leaves alone in `--files=~/x`."""
    return os.path.abspath(os.path.expanduser(path))


def _check_store(url: str) -> None:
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


def _whereabouts(home: Home) -> str:
    listen, found = home.options().listen, local.status(home)
    if found.running and home.options().store and not found.leader:
        return f"as a standby (pid {found.pid}){f', but {found.problem}' if found.problem else ''}"
    return f"(pid {found.pid}{f', listening on {listen}' if listen else ''})"


def _mention_other_server() -> None:
    """Say so if other commands go to a server at an address, while this one acted on the local home's."""
    with suppress(BadInput):  # a damaged login must not fail a command that has done its work without it
        if (other := configured_server()) and other.addresses:
            notify(f"this command acts only on the local server, and your other commands use {other}")


@click.group()
def server() -> None:
    """Start, stop and look after the local server."""


@server.command()
@_server_options
def start(**given: Any) -> None:
    """Start it in the background, and return once it is ready."""
    home = Home()
    started = local.start(home, _changes(given))
    notify(f"the server {'is' if started else 'was already'} running {_whereabouts(home)}")
    _mention_other_server()


@server.command()
@_server_options
@click.option("--systemd", "by_systemd", is_flag=True, hidden=True)
@click.option("--options-from", type=int, hidden=True)
def run(by_systemd: bool, options_from: int | None, **given: Any) -> None:
    """Run it in the foreground."""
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
    """Start again in this process, since anyone can read its arguments and the URL may hold a password."""
    import tempfile

    with tempfile.TemporaryFile() as nameless:
        os.set_inheritable(descriptor := os.dup(nameless.fileno()), True)
    os.pwrite(descriptor, msgspec.json.encode(options), 0)
    command = [sys.executable, "-P", "-m", "taskyard", "server", "run", f"--options-from={descriptor}"]
    os.execv(sys.executable, command)


@server.command()
@_server_options
def restart(**given: Any) -> None:
    """Start it again, as after an upgrade. Tasks keep running."""
    home = Home()
    local.restart(home, _changes(given))
    notify(f"the server is running {_whereabouts(home)}")
    _mention_other_server()


@server.command()
@click.option("--drain", is_flag=True, help="First let the running tasks finish.")
@click.option("--kill", is_flag=True, help="Stop the running tasks. They run again later, as their --rerun allows.")
def stop(drain: bool, kill: bool) -> None:
    """Stop it, and its worker. Jobs are kept."""
    if drain and kill:
        raise BadInput("--drain waits for running tasks, and --kill stops them. Give only one.")
    notify("the server has stopped" if local.stop(Home(), drain=drain, kill=kill) else "the server was not running")
    _mention_other_server()


@server.command()
@json_option
def status(as_json: bool) -> int:
    """Say whether it runs and leads; exit 1 if it does not run."""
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
    """Run it as systemd user units, across logouts and reboots."""
    for path in local.install(Home(), _changes(given)):
        notify(f"installed and started {path}")
    if refusal := systemd.enable_linger():
        notify("linger is off, so the server and its tasks stop when you log out, and start again when you log in")
        notify(f"{refusal} Ask an administrator to run it.")


@server.command()
@click.argument("file", type=click.Path(readable=False))
def backup(file: str) -> None:
    """Copy the database to a new FILE, while the server runs.

    The copy is a SQLite file, also of a store in PostgreSQL. Output and the large values of Python calls are not in
    it. Copy those afterwards, from store/output and store/blobs, or from under --files.
    """
    (client := Client()).backup(os.path.expanduser(file))
    notify(f"wrote {file}" + (" on the server's host" if client.endpoint.addresses else ""))
