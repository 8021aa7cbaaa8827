"""The commands `server backup` and `server restore`."""

import os
import shlex
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from taskyard.cli.commands.admin.server_options import checked_changes, full_path
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Client
from taskyard.client.daemon import local
from taskyard.model.text import abridged, plural
from taskyard.model.units import format_size
from taskyard.system.home import Home

if TYPE_CHECKING:
    from taskyard.store.backups.manifest import Manifest
    from taskyard.store.backups.restoring import Restored

_DATABASE_SUFFIXES = {".db", ".sqlite", ".sqlite3"}
_MOST_NAMES = 100
_folder = click.argument("folder", metavar="DIR", type=click.Path(readable=False))


@click.command()
@_folder
def backup(folder: str) -> int:
    """Copy everything that the server keeps into a new folder.

    The backup has the jobs, their output, large values and snapshots, and the tokens, certificate, keys, settings and
    server options, all as they were at one moment. Tasks keep running meanwhile. Only you can read DIR, which is on the
    server's machine.

    If the name ends in .db or .sqlite, only the database is copied, to a SQLite file of that name.
    """
    if not folder:
        raise BadInput("the name of the backup is empty. Name a new folder.")
    client, path = Client(), os.path.expanduser(folder)
    place = folder + (" on the server's host" if client.endpoint.addresses else "")
    if _DATABASE_SUFFIXES & set(Path(path).suffixes) and not (path.endswith("/") or os.path.isdir(path)):
        client.backup(path)
        notify(f"wrote {place}, which has only the database; `taskyard server backup DIR` takes everything")
        return 0
    made = client.backup_everything(path)
    notify(f"wrote {place} ({plural(made.jobs, 'job')}, {format_size(made.size)})")
    if made.missing_files:
        notify(f"the store itself has lost all or part of {plural(made.missing_files, 'file')}, and so has the backup")
    return 1 if made.missing_files else 0


@click.command()
@_folder
@click.option("--check", "only_check", is_flag=True, help="Only verify the backup. The server may keep running.")
@click.option("--store", metavar="URL", help="Restore into this empty PostgreSQL database, or into `sqlite`.")
@click.option("--files", metavar="DIR", type=click.Path(readable=False), help="With --store, as for `server start`.")
@click.option("--next-id", type=click.IntRange(1, 2**40), metavar="N", help="The id to give to the next job.")
def restore(folder: str, only_check: bool, store: str | None, files: str | None, next_id: int | None) -> None:
    """Replace the local server's state with a backup.

    DIR is a folder that `server backup` wrote, on this machine or another. Stop the server first. Every file is
    verified before anything is replaced, and what is replaced is moved aside, not deleted.

    It says which revoked tokens work again. New jobs continue after the last id that was given out. If the earlier
    store is not there to say which that was, a million ids are skipped.
    """
    from taskyard.store.backups import manifest, restoring

    path = Path(full_path(folder))
    if only_check:
        listing = restoring.check(path)
        size = format_size(sum(each.size for each in listing.files.values()))
        notify(f"the backup {_origin(listing)} is whole ({plural(len(listing.files), 'file')}, {size})")
        return
    manifest.read(path)  # so that a wrong name is the first thing that is reported
    home = Home()
    options = local.chosen_options(home, checked_changes({"store": store, "files": files}))
    with local.kept_stopped(home):
        restored = restoring.restore(path, home, options, next_id)
    for line in _describe(restored):
        notify(line)


def _origin(listing: "Manifest") -> str:
    return f"of {listing.host} from {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(listing.made_at))}"


def _describe(restored: "Restored") -> list[str]:
    """Return what a restore has done, and what is left to do."""
    lines = [f"restored the backup {_origin(restored.manifest)}, with {plural(restored.jobs, 'job')}"]
    lines.append(f"the next job gets the id {restored.next_job}")
    if returning := abridged(restored.returning_tokens, _MOST_NAMES):
        lines.append(
            f"these tokens were revoked or rotated since, and their old strings work again: {returning}"
            if restored.knows_the_rest
            else f"these tokens work as they did then, even if they were revoked or rotated since: {returning}"
        )
        lines.append(
            "once the server runs, use `taskyard token revoke` or `taskyard token rotate` where that is needed"
        )
    if lost := abridged(restored.lost_tokens, _MOST_NAMES):
        lines.append(f"these tokens were made since, and no longer work: {lost}")
    if restored.running_jobs:
        lines.append(
            f"the tasks that were running (job {abridged(restored.running_jobs)}) run again as their --rerun allows,"
            " once their worker is back or you have run `taskyard forget` for it"
        )
    lines += [
        f"what it replaced is in {shlex.quote(str(folder))}, which you may delete" for folder in restored.set_aside
    ]
    if restored.options.listen and restored.manifest.host != socket.gethostname():
        lines.append(f"join strings still have the addresses of {restored.manifest.host}; put this machine's in them")
    listening = f", which will listen on {restored.options.listen}" if restored.options.listen else ""
    return [*lines, f"run `taskyard server start` to start the server{listening}"]
