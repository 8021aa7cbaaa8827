"""The commands `cancel`, `signal`, `retry`, `requeue`, `hold`, `release`, `update` and `prune`."""

import os
import signal as signals
from typing import Any

import click

from taskyard.cli.commands.admin.completion import job_ids
from taskyard.cli.commands.watching import wait_for
from taskyard.cli.options import WHOM, Sectioned, json_option, many_ids, one_id, request_options
from taskyard.cli.terminal import notify, print_json
from taskyard.client import BadInput, Client, TaskyardError
from taskyard.model.api import ControlReply, Pruned
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.reporting.outcomes import headline
from taskyard.model.text import plural


def _report(action: str, result: ControlReply, as_json: bool) -> int:
    """Say what the request did, and return the exit status."""
    if as_json:
        print_json(result)
    elif not result.jobs:
        notify(headline(action, result))
    else:
        subject = f"job {result.jobs[0]}" if len(result.jobs) == 1 else plural(len(result.jobs), "job")
        notify(f"{headline(action, result)} ({subject}: {describe_counts(result.counts) or 'no tasks'})")
    for line in (*result.notices, *result.problems):
        notify(line)
    return int(bool(result.problems))


@click.command()
@click.argument("ids", nargs=-1, shell_complete=job_ids)
@click.option(
    "--waiting",
    is_flag=True,
    help="Cancel only tasks that have not started. Without IDS, cancel all of yours that wait.",
)
@json_option
def cancel(ids: tuple[str, ...], waiting: bool, as_json: bool) -> int:
    """Cancel jobs or tasks, running or not.

    A running task gets TERM, and then KILL after the kill_grace setting. `all` names all your unfinished jobs. If a
    task's worker does not answer, the cancellation stays pending until it does.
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
    result = Client().signal(id, name, to=to)
    if not (result.changed or result.problems):
        raise TaskyardError(f"no task of {id} is running. See `taskyard show {id}`.")
    return _report("signal", result, as_json)


@click.command()
@many_ids
@click.option("--mem", metavar="SIZE", help="Set a new memory limit for the retried tasks.")
@click.option("--time", metavar="DURATION", help="Set a new time limit for the retried tasks.")
@click.option("--force", is_flag=True, help="Retry even if an unreachable worker may still be running the tasks.")
@click.option(
    "--same-code", is_flag=True, help="Run the job's stored snapshot again, and not the project as it is now."
)
@click.option("--wait", is_flag=True, help="Wait for the tasks to finish, as `taskyard wait` does.")
@json_option
def retry(
    ids: tuple[str, ...], mem: str | None, time: str | None, force: bool, same_code: bool, wait: bool, as_json: bool
) -> int:
    """Retry the tasks that did not succeed.

    Tasks that were skipped because of them go back in the queue too.
    """
    client = Client(revive=False)
    result = client.retry(ids, mem=mem, time=time, force=force, same_code=same_code)
    status = _report("retry", result, as_json and not wait)
    return wait_for(client, ids, None, as_json) if wait else status


@click.command()
@many_ids
@click.option("--hold", "held", is_flag=True, help="Hold the requeued tasks until `taskyard release`.")
@json_option
def requeue(ids: tuple[str, ...], held: bool, as_json: bool) -> int:
    """Put running or finished tasks back in the queue.

    A running task gets TERM, and then KILL after the kill_grace setting. It is requeued whatever its exit status. A
    finished task is requeued at once, even if it succeeded. A task may requeue itself.
    """
    if "TASKYARD_JOB_ID" in os.environ:  # the TERM is for the task, which would take this command's death for a failure
        signals.signal(signals.SIGTERM, signals.SIG_IGN)
    return _report("requeue", Client().requeue(ids, hold=held), as_json)


@click.command()
@many_ids
@json_option
def hold(ids: tuple[str, ...], as_json: bool) -> int:
    """Keep waiting tasks from starting until they are released."""
    return _report("hold", Client().hold(ids), as_json)


@click.command()
@many_ids
@json_option
def release(ids: tuple[str, ...], as_json: bool) -> int:
    """Let held tasks start."""
    return _report("release", Client().release(ids), as_json)


@click.command(cls=Sectioned, params=request_options())
@many_ids
@json_option
def update(ids: tuple[str, ...], as_json: bool, **changes: Any) -> int:
    """Change the resources, limits, priority or queue of tasks.

    For a running task, only --time and --queue can change, and the new time limit counts from the task's start. An
    update that changes nothing fails.
    """
    result = Client().update(ids, **changes)
    if not result.changed_jobs:
        raise TaskyardError("\n".join(["nothing was updated: the job already has these values.", *result.notices]))
    return _report("update", result, as_json)


@click.command()
@click.argument("ids", nargs=-1, shell_complete=job_ids)
@click.option(
    "--older-than",
    metavar="DURATION",
    help="Delete all jobs that finished longer ago than this; 0s means every finished job. Admins only.",
)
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
