"""The command `token` and its subcommands."""

import os
import time

import click
from msgspec.structs import replace

from taskyard.cli.commands.admin.completion import token_names
from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, print_table, say
from taskyard.client import Client
from taskyard.client.daemon import local
from taskyard.model.access import Role, TokenUse
from taskyard.model.addressing.selectors import as_ranges
from taskyard.model.api import WorkerView
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.text import abridged, plural
from taskyard.model.units import parse_duration
from taskyard.system.home import login_path, read_login, replace_file

_ROLES = click.Choice([role.value for role in Role])
_RECONNECT_SECONDS = 10.0  # added to the wait for a revoked worker to report that its tasks have stopped
_existing_name = click.argument("name", shell_complete=token_names)


@click.group()
def token() -> None:
    """Create, list, rotate and revoke access tokens."""


@token.command()
@click.argument("name")
@click.option("--role", type=_ROLES, default="user", help="What the token may do; user by default.")
@click.option("--user", metavar="USER", help="The user who owns the token; NAME by default.")
@json_option
def create(name: str, role: str, user: str | None, as_json: bool) -> None:
    """Create a token, and print its join string.

    The join string is a secret, and is shown only once. Give it to `taskyard login` or `taskyard worker --join`.

    A user's token can also attach that user's workers. A worker token made without --user belongs to a machine: its
    workers may run everyone's tasks, when started as root or with --shared.
    """
    made = Client().create_token(name, role=role, user=user)
    if as_json:
        print_json(made)
    else:
        say(made.join)


@token.command("ls")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens."""
    found = Client().tokens()
    if as_json:
        print_json(found)
    elif not found:
        notify("there is no token; `taskyard token create NAME` makes one")
    else:
        rows: list[list[object]] = [
            [t.name, t.user, t.role, "everyone's" if t.may_share else "own", _day(t.created_at), _day(t.rotated_at)]
            for t in found
        ]
        heads = ["NAME", "USER", "ROLE", "TASKS ITS WORKERS MAY RUN", "MADE", "ROTATED"]
        print_table(heads, rows, shrink=["NAME", "USER"])


def _day(moment: float | None) -> str:
    return "" if moment is None else time.strftime("%Y-%m-%d", time.localtime(moment))


@token.command()
@_existing_name
@click.option("--grace", metavar="DURATION", help="Let the old string work for this long, for running programs.")
@json_option
def rotate(name: str, grace: str | None, as_json: bool) -> None:
    """Replace a token's join string, and print the new one. No task stops.

    The old string stops working at once, except for the workers that have already joined with it. Those need no
    restart. Jobs and schedules carry on, and their tasks can still use the server.

    If a running program needs the old string to keep its tasks going, as an Executor or `run --pty` does, you are asked
    for --grace.
    """
    client = Client()
    workers = [each.name for each in client.token_use(name).workers]
    is_own = client.identity().token == name
    rotated = client.rotate_token(name, grace=grace)
    if as_json:
        print_json(rotated)
    else:
        say(rotated.join)
    notify(f"rotated {name}; the old string " + (f"works for {grace} more" if _lasts(grace) else "no longer logs in"))
    if workers:
        notify(f"these workers carry on: {abridged(workers)}. If you do not know one, revoke the token instead.")
    if is_own:
        _update_own_login(rotated.join)


def _lasts(duration: str | None) -> bool:
    return duration is not None and parse_duration(duration) > 0


def _update_own_login(join: str) -> None:
    """Put the new secret into the saved login of an admin who has rotated their own token."""
    if os.environ.get("TASKYARD_SERVER"):
        notify("TASKYARD_SERVER has the old string; set it to the new one")
    elif saved := read_login(path := login_path()):
        replace_file(path, os.fsencode(replace(saved, token=parse_endpoint(join).token).text()))
        notify("your saved login now has the new string")


@token.command()
@_existing_name
@click.option("--cancel", is_flag=True, help="Also cancel the unfinished jobs that were submitted with it.")
@click.option("--dry-run", is_flag=True, help="Only say what it would stop.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before stopping tasks.")
def revoke(name: str, cancel: bool, dry_run: bool, yes: bool) -> int:
    """Revoke a token, and stop its workers.

    It first says what it will stop, and at a terminal asks before it stops any task. It then waits until the workers
    have stopped their tasks, whose resources are free from then on. Those tasks can run again on other workers.

    The token's jobs stay unless you give --cancel, but cannot submit more. To replace a join string without stopping
    anything, use `token rotate`.
    """
    client = Client()
    use = client.token_use(name)
    for line in (consequences := _consequences(use, cancel)):
        notify(line)
    if dry_run:
        if not consequences:
            notify(f"no worker or unfinished job uses {name}")
        return 0
    stops_tasks = use.attended_jobs or (cancel and use.jobs) or any(map(_busy_count, use.workers))
    if stops_tasks and not yes and os.isatty(0) and os.isatty(2) and not click.confirm(f"Revoke {name}?", err=True):
        notify("nothing was changed")
        return 1
    is_own = client.identity().token == name
    if cancel and use.jobs:
        client.cancel(as_ranges(use.jobs))
    client.revoke_token(name)
    notify(f"revoked {name}")
    if not is_own:  # or else the server no longer answers this client
        _await_stopped_workers(client, use.workers)
    if use.jobs and not cancel:
        notify(f"to end the jobs that it submitted, run `taskyard cancel {as_ranges(use.jobs)}`")
    return 0


def _busy_count(worker: WorkerView) -> int:
    return worker.running + worker.replicas


def _consequences(use: TokenUse, cancel: bool) -> list[str]:
    """Return a line for each kind of thing that revoking a token stops."""
    lines = []
    if workers := [f"{each.name} ({plural(_busy_count(each), 'task')})" for each in use.workers]:
        lines.append(f"revoking stops {plural(len(workers), 'worker')}: {abridged(workers)}")
    if cancel and use.jobs:
        lines.append(f"revoking cancels {plural(len(use.jobs), 'job')}: {abridged(use.jobs)}")
    elif jobs := use.attended_jobs:
        lines.append(f"revoking cuts off the programs that are running {plural(len(jobs), 'job')}: {abridged(jobs)}")
    return lines


def _await_stopped_workers(client: Client, workers: list[WorkerView]) -> None:
    """Wait until the server has forgotten a revoked token's workers, and name those that it has not."""

    def left() -> set[str]:
        return {each.name for each in client.workers()} & {each.name for each in workers}

    if not any(map(_busy_count, workers)):
        return
    expected = {each.name for each in workers if each.state.is_attached}
    grace_seconds = parse_duration(str(client.config()["kill_grace"]))
    local.until(lambda: not left() & expected, grace_seconds + _RECONNECT_SECONDS)
    if not (silent := sorted(left())):
        notify("its workers have stopped their tasks, and the resources of those are free")
    for name in silent:
        notify(f"worker {name} has not said that its tasks have stopped. If it is down, run `taskyard forget {name}`.")
