"""`cancel`, `signal`, `retry`, `requeue`, `hold`, `release`, `update` and `prune`."""

import os
import signal as signals
from typing import Any

import click

from taskyard.cli.completion import job_ids
from taskyard.cli.options import WHOM, Sectioned, ask_options, json_option, many_ids, one_id
from taskyard.cli.terminal import notify, print_json
from taskyard.cli.watching import wait_for
from taskyard.client import BadInput, Client, TaskyardError
from taskyard.model.api import Steered
from taskyard.model.describing import describe_counts
from taskyard.model.text import plural


def _report(steered: Steered, done: str, nothing: str, as_json: bool) -> None:
    if as_json:
        print_json(steered)
    else:
        subject = f"job {steered.jobs[0]}" if len(steered.jobs) == 1 else plural(len(steered.jobs), "job")
        what = f"{done} {plural(steered.changed, 'task')}" if steered.changed else nothing
        notify(f"{what} ({subject}: {describe_counts(steered.counts)})" if steered.jobs else what)
    for notice in steered.notices:
        notify(notice)


@click.command()
@click.argument("ids", nargs=-1, shell_complete=job_ids)
@click.option("--waiting", is_flag=True, help="Only what has not started; without IDS, all of your own.")
@json_option
def cancel(ids: tuple[str, ...], waiting: bool, as_json: bool) -> None:
    """Cancel jobs or tasks, running or not.

    A running task gets TERM, and KILL after kill_grace. `all` names all your unfinished jobs.
    """
    if not ids and not waiting:
        raise BadInput("nothing to cancel was named. Give ids such as 12, 12-20, last or all; or use --waiting.")
    _report(Client().cancel(ids or "all", waiting=waiting), "cancelled", "nothing to cancel", as_json)


@click.command(context_settings={"ignore_unknown_options": True})
@one_id
@click.argument("name", metavar="SIG")
@click.option("--to", **WHOM)
@json_option
def signal(id: str, name: str, to: str, as_json: bool) -> None:
    """Send a signal, such as USR1, to running tasks."""
    steered = Client().signal(id, name, to=to)
    if not steered.changed:
        raise TaskyardError(f"no task of {id} is running on a worker that answers. See `taskyard show {id}`.")
    _report(steered, "signalled", "", as_json)


@click.command()
@many_ids
@click.option("--mem", metavar="SIZE", help="With this memory limit.")
@click.option("--time", metavar="DURATION", help="With this time limit.")
@click.option("--force", is_flag=True, help="Even if a silent worker may still be running them.")
@click.option("--wait", is_flag=True, help="Then wait, as `taskyard wait` does.")
@json_option
def retry(ids: tuple[str, ...], mem: str | None, time: str | None, force: bool, wait: bool, as_json: bool) -> int:
    """Run again the tasks that did not succeed.

    What was skipped because of them waits again too.
    """
    client = Client(revive=False)
    steered = client.retry(ids, mem=mem, time=time, force=force)
    _report(steered, "retrying", "nothing to retry", as_json and not wait)
    return wait_for(client, ids, None, as_json) if wait else int(bool(steered.notices) and not steered.changed)


@click.command()
@many_ids
@click.option("--hold", "held", is_flag=True, help="Then keep them until `taskyard release`.")
@json_option
def requeue(ids: tuple[str, ...], held: bool, as_json: bool) -> None:
    """Stop tasks, and let them start over.

    A running task gets TERM, and KILL after kill_grace, and then waits again however it exits. One that has ended,
    even in success, waits again at once. A task may requeue itself.
    """
    if "TASKYARD_JOB_ID" in os.environ:  # the TERM is for the task, which would take this command's death for a failure
        signals.signal(signals.SIGTERM, signals.SIG_IGN)
    _report(Client().requeue(ids, hold=held), "requeued", "nothing to requeue", as_json)


@click.command()
@many_ids
@json_option
def hold(ids: tuple[str, ...], as_json: bool) -> None:
    """Keep tasks that have not started from starting."""
    _report(Client().hold(ids), "held", "nothing to hold", as_json)


@click.command()
@many_ids
@json_option
def release(ids: tuple[str, ...], as_json: bool) -> None:
    """Let held tasks start."""
    _report(Client().release(ids), "released", "nothing to release", as_json)


@click.command(cls=Sectioned, params=ask_options())
@many_ids
@json_option
def update(ids: tuple[str, ...], as_json: bool, **changes: Any) -> None:
    """Change what tasks ask for, before they start."""
    steered = Client().update(ids, **changes)
    if steered.finished and not steered.changed:
        raise TaskyardError("all of that has finished. To run it again with more memory or time, use `taskyard retry`.")
    _report(steered, "updated", "nothing to update", as_json)


@click.command()
@click.option("--older-than", required=True, metavar="DURATION", help="Such as 30d; 0s is every finished job.")
@json_option
def prune(older_than: str, as_json: bool) -> None:
    """Delete finished jobs, their environment and their output."""
    count = Client().prune(older_than)
    print_json({"jobs": count}) if as_json else notify(f"pruned {plural(count, 'job')}")
