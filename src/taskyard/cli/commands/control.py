"""The commands `cancel`, `signal`, `retry`, `requeue`, `hold`, `pause`, `release`, `update` and `prune`."""

import os
import signal as signals
from typing import Any

import click

from taskyard.cli.commands.watching import wait_for
from taskyard.cli.job_table import print_jobs
from taskyard.cli.options import WHOM, Sectioned, json_option, update_options
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import notify, print_json
from taskyard.client import BadInput, Client, JobFilter, TaskyardError
from taskyard.client.job_filter import unfinished
from taskyard.model.addressing.selectors import as_ranges
from taskyard.model.api import ControlReply
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.reporting.outcomes import headline
from taskyard.model.states import UNSTARTED
from taskyard.model.text import plural
from taskyard.model.units import format_size

_dry_run_option = click.option("--dry-run", is_flag=True, help="List the jobs that are selected, and change nothing.")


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


def _as_retried(ids: JobFilter, result: ControlReply) -> JobFilter:
    """Return the jobs that a retry has selected. A filter such as `--state failed` would no longer match them."""
    return JobFilter(as_ranges(result.jobs)) if ids.filters else ids


def _list_selected(ids: JobFilter | str, as_json: bool, *, only_waiting: bool = False) -> int:
    """Print the jobs that a command would act on, for `--dry-run`.

    With `only_waiting`, the jobs whose tasks have all started are left out.
    """
    selected = [job for job in Client().selected(ids) if not (only_waiting and UNSTARTED.isdisjoint(job.counts))]
    if as_json:
        print_json(selected)
    elif selected:
        print_jobs(selected)
    notify(f"this selects {plural(len(selected), 'job')}; nothing was changed")
    return 0


@click.command()
@selects_jobs(required=False)
@click.option(
    "--waiting",
    is_flag=True,
    help="Cancel only tasks that have not started. Without IDS, cancel all of yours that wait.",
)
@_dry_run_option
@json_option
def cancel(ids: JobFilter | None, waiting: bool, dry_run: bool, as_json: bool) -> int:
    """Cancel jobs or tasks, running or not.

    A running task gets TERM, and then KILL after the kill_grace setting. `all` names all your unfinished jobs. If a
    task's worker does not answer, the cancellation stays pending until it does.
    """
    if not ids and not waiting:
        raise BadInput(
            "nothing to cancel was named. Give ids such as 12, 12-20, last or all; or use --name or --waiting."
        )
    if dry_run:
        return _list_selected(unfinished(ids or JobFilter("all")), as_json, only_waiting=waiting)
    return _report("cancel", Client().cancel(ids or "all", waiting=waiting), as_json)


@click.command(context_settings={"ignore_unknown_options": True})
@selects_jobs()
@click.argument("name", metavar="SIG")
@click.option("--to", **WHOM)
@json_option
def signal(ids: JobFilter, name: str, to: str, as_json: bool) -> int:
    """Send a signal, such as USR1, to running tasks."""
    result = Client().signal(ids, name, to=to)
    if not (result.changed or result.problems):
        raise TaskyardError(
            f"no task of {ids} is running. See `taskyard ls {ids}`."
            if ids.filters
            else f"no task of {ids} is running. See `taskyard show {ids.ids[0]}`."
        )
    return _report("signal", result, as_json)


@click.command(cls=Sectioned, params=update_options())
@selects_jobs(queue="--in-queue")
@click.option("--force", is_flag=True, help="Retry even if an unreachable worker may still be running the tasks.")
@click.option(
    "--same-code", is_flag=True, help="Run the job's stored snapshot again, and not the project as it is now."
)
@click.option("--wait", is_flag=True, help="Wait for the tasks to finish, as `taskyard wait` does.")
@_dry_run_option
@json_option
def retry(
    ids: JobFilter, force: bool, same_code: bool, wait: bool, dry_run: bool, as_json: bool, **changes: Any
) -> int:
    """Retry the tasks that did not succeed.

    Tasks that were skipped because of them go back in the queue too. The options of `taskyard update` change the
    retried tasks, except that --queue, --max-running and --begin apply to their whole job.
    """
    if dry_run:
        return _list_selected(ids, as_json)
    client = Client(revive=False)
    result = client.retry(ids, force=force, same_code=same_code, **changes)
    status = _report("retry", result, as_json and not wait)
    return (wait_for(client, _as_retried(ids, result), None, as_json) or status) if wait else status


@click.command()
@selects_jobs()
@click.option("--hold", "held", is_flag=True, help="Hold the requeued tasks until `taskyard release`.")
@_dry_run_option
@json_option
def requeue(ids: JobFilter, held: bool, dry_run: bool, as_json: bool) -> int:
    """Put running or finished tasks back in the queue.

    A running task gets TERM, and then KILL after the kill_grace setting. It is requeued whatever its exit status. A
    finished task is requeued at once, even if it succeeded. A task may requeue itself.
    """
    if dry_run:
        return _list_selected(ids, as_json)
    if "TASKYARD_JOB_ID" in os.environ:  # the TERM is for the task, which would take this command's death for a failure
        signals.signal(signals.SIGTERM, signals.SIG_IGN)
    return _report("requeue", Client().requeue(ids, hold=held), as_json)


@click.command()
@selects_jobs()
@json_option
def hold(ids: JobFilter, as_json: bool) -> int:
    """Keep waiting tasks from starting until they are released."""
    return _report("hold", Client().hold(ids), as_json)


@click.command()
@selects_jobs()
@json_option
def pause(ids: JobFilter, as_json: bool) -> int:
    """Freeze running tasks until they are released.

    All of a task's processes stop where they are. It keeps its CPUs, memory and GPUs, and its time limit keeps running.
    """
    return _report("pause", Client().pause(ids), as_json)


@click.command()
@selects_jobs()
@json_option
def release(ids: JobFilter, as_json: bool) -> int:
    """Let held tasks start, and paused ones go on."""
    return _report("release", Client().release(ids), as_json)


@click.command(cls=Sectioned, params=update_options())
@selects_jobs(queue="--in-queue")
@json_option
def update(ids: JobFilter, as_json: bool, **changes: Any) -> int:
    """Change the resources, limits, priority or queue of tasks.

    For a running task, only --time and --queue can change, and the new time limit counts from the task's start. An
    update that changes nothing fails.
    """
    result = Client().update(ids, **changes)
    if not result.changed_jobs:
        raise TaskyardError("\n".join(["nothing was updated: the job already has these values.", *result.notices]))
    return _report("update", result, as_json)


@click.command()
@selects_jobs(required=False)
@click.option(
    "--older-than",
    metavar="DURATION",
    help="Delete only jobs that finished longer ago than this. By itself it means everyone's jobs, and needs an admin.",
)
@click.option("--dry-run", is_flag=True, help="List the jobs and say what would be freed, but delete nothing.")
@json_option
def prune(ids: JobFilter | None, older_than: str | None, dry_run: bool, as_json: bool) -> int:
    """Delete finished jobs, their environment and their output.

    Give the IDS of your own jobs, filters such as --state failed, or an age such as --older-than 30d.
    """
    pruned = Client().prune_jobs(ids, older_than=older_than, dry_run=dry_run)
    jobs, size = plural(pruned.jobs, "job"), format_size(pruned.freed_bytes)
    if as_json:
        print_json(pruned)
    elif dry_run:
        if pruned.would_prune:
            print_jobs(pruned.would_prune)
        listed = f"; the first {len(pruned.would_prune):,} are listed" * (len(pruned.would_prune) < pruned.jobs)
        notify(f"would prune {jobs}" + f" and free {size}" * bool(pruned.jobs) + listed)
    else:
        notify(f"pruned {jobs}" + f" and freed {size}" * bool(pruned.jobs))
    for problem in pruned.problems:
        notify(problem)
    return int(bool(pruned.problems))
