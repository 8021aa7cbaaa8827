"""`cancel`, `signal`, `retry`, `requeue`, `hold`, `release`, `update` and `prune`."""

import os
import signal as signals
from typing import Any

import click

from taskyard.cli.commands.completion import job_ids
from taskyard.cli.commands.watching import wait_for
from taskyard.cli.options import WHOM, Sectioned, ask_options, json_option, many_ids, one_id
from taskyard.cli.terminal import notify, print_json
from taskyard.client import BadInput, Client, TaskyardError
from taskyard.model.api import Pruned, Steered
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.reporting.outcomes import headline
from taskyard.model.text import plural


def _report(action: str, steered: Steered, as_json: bool) -> int:
    """Say what the request did, and return the exit status."""
    if as_json:
        print_json(steered)
    elif not steered.jobs:
        notify(headline(action, steered))
    else:
        subject = f"job {steered.jobs[0]}" if len(steered.jobs) == 1 else plural(len(steered.jobs), "job")
        notify(f"{headline(action, steered)} ({subject}: {describe_counts(steered.counts) or 'no tasks'})")
    for line in (*steered.notices, *steered.problems):
        notify(line)
    return int(bool(steered.problems))


@click.command()
@click.argument("ids", nargs=-1, shell_complete=job_ids)
@click.option("--waiting", is_flag=True, help="Only what has not started; without IDS, all of your own.")
@json_option
def cancel(ids: tuple[str, ...], waiting: bool, as_json: bool) -> int:
    """Cancel jobs or tasks, running or not.

    A running task gets TERM, and KILL after kill_grace. `all` names all your unfinished jobs. If a
    task's worker does not answer, the cancel is pending until it does.
    """
    if not ids and not waiting:
        raise BadInput("nothing to cancel was named. Give ids such as 12, 12-20, last or all; or use --waiting.")
    return _report("cancel", Client().cancel(ids or "all", waiting=waiting), as_json)


@click.command(context_settings={"ignore_unknown_options": True})
@one_id
@click.argument("name", metavar="SIG")
@click.option("--to", **WHOM)
@json_option
def signal(id: str, name: str, to: str, as_json: bool) -> int:
    """Send a signal, such as USR1, to running tasks."""
    steered = Client().signal(id, name, to=to)
    if not (steered.changed or steered.problems):
        raise TaskyardError(f"no task of {id} is running. See `taskyard show {id}`.")
    return _report("signal", steered, as_json)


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
    status = _report("retry", steered, as_json and not wait)
    return wait_for(client, ids, None, as_json) if wait else status


@click.command()
@many_ids
@click.option("--hold", "held", is_flag=True, help="Then keep them until `taskyard release`.")
@json_option
def requeue(ids: tuple[str, ...], held: bool, as_json: bool) -> int:
    """Stop tasks, and let them start over.

    A running task gets TERM, and KILL after kill_grace, and then waits again however it exits. One that has ended,
    even in success, waits again at once. A task may requeue itself.
    """
    if "TASKYARD_JOB_ID" in os.environ:  # the TERM is for the task, which would take this command's death for a failure
        signals.signal(signals.SIGTERM, signals.SIG_IGN)
    return _report("requeue", Client().requeue(ids, hold=held), as_json)


@click.command()
@many_ids
@json_option
def hold(ids: tuple[str, ...], as_json: bool) -> int:
    """Keep tasks that have not started from starting."""
    return _report("hold", Client().hold(ids), as_json)


@click.command()
@many_ids
@json_option
def release(ids: tuple[str, ...], as_json: bool) -> int:
    """Let held tasks start."""
    return _report("release", Client().release(ids), as_json)


@click.command(cls=Sectioned, params=ask_options())
@many_ids
@json_option
def update(ids: tuple[str, ...], as_json: bool, **changes: Any) -> int:
    """Change what tasks ask for.

    A running task takes only a new --time, counted from its start, or a new --queue. An update that changes nothing
    fails.
    """
    steered = Client().update(ids, **changes)
    if not steered.changed_jobs:
        raise TaskyardError("\n".join(["nothing was updated: the job already has these values.", *steered.notices]))
    return _report("update", steered, as_json)


@click.command()
@click.argument("ids", nargs=-1, shell_complete=job_ids)
@click.option("--older-than", metavar="DURATION", help="In place of IDS, for admins. 0s is every finished job.")
@json_option
def prune(ids: tuple[str, ...], older_than: str | None, as_json: bool) -> int:
    """Delete finished jobs, their environment and their output.

    Give the IDS of your own jobs, or an age such as --older-than 30d.
    """
    if bool(ids) == (older_than is not None):
        raise click.UsageError("give either ids or an age: `prune 12 14-20`, or `prune --older-than 30d`.")
    pruned = Client().prune_jobs(ids) if older_than is None else Pruned(Client().prune(older_than))
    if as_json:
        print_json(pruned)
    else:
        notify(f"pruned {plural(pruned.jobs, 'job')}")
    for problem in pruned.problems:
        notify(problem)
    return int(bool(pruned.problems))
