"""The commands `drain` and `resume`, for a whole machine or for one worker."""

import time
from collections.abc import Callable

import click

from taskyard.cli.commands.admin.completion import machine_names
from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json
from taskyard.client import Client, TaskyardError
from taskyard.model.api import WorkerView
from taskyard.model.reporting import worker_words
from taskyard.model.reporting.use import RunningQuery
from taskyard.model.resources import check_name
from taskyard.model.states import WorkerState
from taskyard.model.text import abridged, plural

_POLL_SECONDS = 0.5

_name = click.argument("name", shell_complete=machine_names)
_only_worker = click.option(
    "--worker", "only_worker", is_flag=True, help="Act only on the worker NAME, even if a machine has that name too."
)


@click.command()
@_name
@click.option("--reason", metavar="TEXT", default="", help="Say why. Every user sees this.")
@click.option("--wait", is_flag=True, help="Wait until no task is left there.")
@_only_worker
@json_option
def drain(name: str, reason: str, wait: bool, only_worker: bool, as_json: bool) -> None:
    """Let a machine or a worker finish its tasks, and start no more.

    NAME is a host name or a worker's name. An admin who drains a machine drains every account's workers on it, and any
    that attach there later. Only an admin can undo that. A user who drains a machine drains their own workers on it.
    """
    client = Client(revive=False)
    is_machine = _is_machine(client, name, only_worker)
    views = client.drain_machine(name, reason=reason) if is_machine else [client.drain(name, reason=reason)]
    if not as_json:
        _tell(name, views, worker_words.describe_drain, "takes no new work")
    if wait:
        _mention_paused(client, views)
        views = _wait_until_empty(client, views)
        if not as_json:
            notify(f"{name} is drained")
    if as_json:
        _print(name, views)


@click.command()
@_name
@_only_worker
@json_option
def resume(name: str, only_worker: bool, as_json: bool) -> None:
    """End the drain or the quarantine of a machine or a worker.

    Only an admin can undo an admin's drain. Resuming a machine leaves alone the workers that other users have drained.
    """
    client = Client()
    views = client.resume_machine(name) if _is_machine(client, name, only_worker) else [client.resume(name)]
    if as_json:
        _print(name, views)
    else:
        _tell(name, views, worker_words.describe_resume, "may take work again")


def _is_machine(client: Client, name: str, only_worker: bool) -> bool:
    """Return whether the name stands for a machine. The server may know a drained one that has no worker now."""
    check_name(name, "machine or worker")
    if only_worker:
        return False
    workers = client.workers()
    return any(each.host == name for each in workers) or all(each.name != name for each in workers)


def _tell(name: str, views: list[WorkerView], describe: Callable[[WorkerView], str], outcome: str) -> None:
    """Say what has become of each worker or, if the machine has none, of the machine."""
    for view in views:
        notify(describe(view))
    if not views:
        notify(f"{name} {outcome}; it has no worker now")


def _print(name: str, views: list[WorkerView]) -> None:
    """Print as JSON the worker that has this name or, if the name is only a machine's, the list of its workers."""
    print_json(next((view for view in views if view.name == name), views))


def _mention_paused(client: Client, drained: list[WorkerView]) -> None:
    """Name the paused jobs on these workers, for which the wait might never end."""
    pages = (client.running(RunningQuery(worker=view.name, limit=10_000)) for view in drained if view.running)
    if jobs := sorted({task.job for page in pages for task in page.tasks if task.paused}):
        notify(
            f"paused tasks do not finish by themselves (job {abridged(jobs)})."
            " Their owner or an admin can release or requeue them."
        )


def _wait_until_empty(client: Client, drained: list[WorkerView]) -> list[WorkerView]:
    """Wait until none of these workers has a task left, and return those that still exist."""
    names, silent = {view.name for view in drained}, set()
    while True:
        client.reach()
        views = [view for view in client.workers() if view.name in names]
        busy = [each for each in views if each.running or each.replicas or each.state is WorkerState.DRAINING]
        if resumed := next((each for each in views if each.drain is None), None):
            raise TaskyardError(f"worker {resumed.name} was resumed, so the wait is over. See `taskyard workers`.")
        if not busy:
            return views
        for view in busy:
            if view.state is WorkerState.UNREACHABLE and view.name not in silent:
                silent.add(view.name)
                notify(f"still waiting for {plural(view.running, 'task')} on {view.name}, which does not answer")
        time.sleep(_POLL_SECONDS)
