"""The options of the commands that start a server, and their checks."""

import os
from collections.abc import Callable
from typing import Any

import click

from taskyard.client import BadInput
from taskyard.model.command.spec import about
from taskyard.model.messages.endpoint import split_address
from taskyard.system.home import ServerOptions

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


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that all commands which start a server share."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def checked_changes(given: dict[str, Any]) -> dict[str, Any]:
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

        files: dict[str, Any] = {name: given[name] and full_path(given[name]) for name in ("tls_cert", "tls_key")}
        certificate.from_files(ServerOptions(**files))
        changes |= files
    if "files" in changes:
        changes["files"] = None if changes["files"] == "none" else full_path(changes["files"])
    if changes.get("store") == "sqlite":
        changes = {"files": None} | changes | {"store": None}
    elif "store" in changes:
        _check_store(changes["store"])
    return changes


def full_path(path: str) -> str:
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
