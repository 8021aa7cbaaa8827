"""The checks that ask the server: the connection, versions, workers, and the server's disk."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress

from taskyard import __version__
from taskyard.cli import hidden_server
from taskyard.cli.doctor.findings import Finding, from_error, ok, problem, warning
from taskyard.cli.doctor.this_machine import judge_disk
from taskyard.client import Client, TaskyardError
from taskyard.client.daemon import local
from taskyard.model.access import Role
from taskyard.model.api import WorkerView
from taskyard.model.reporting import worker_words
from taskyard.model.reporting.disk_words import describe_disk_use
from taskyard.model.states import WorkerState
from taskyard.model.text import abridged, plural
from taskyard.model.units import parse_size
from taskyard.system.home import Home, configured_server, lock_holder

_MOST_WORKERS = 10  # how many troubled workers get a line of their own


def min_free_disk() -> int | None:
    """Return the cluster's `min_free_disk` in bytes, if its server runs and lets this user read it."""
    with suppress(TaskyardError):
        if configured_server() is None and local.status(Home()).leader:
            return parse_size(str(Client(start=False).config()["min_free_disk"]))
    return None


def check(home: Home) -> Iterator[Finding]:
    """Check the server that commands use, and its workers."""
    try:
        yield from _check_choice_of_server(home)
        is_local = configured_server() is None
        if is_local and (status := local.status(home)).problem and not status.leader:  # frozen, outdated or cut off
            yield from_error("connection", status.problem)
        elif not is_local or lock_holder(home.server_lock):
            yield from _check_server(Client(start=False))
    except TaskyardError as error:
        yield from_error("connection", error)


def _check_choice_of_server(home: Home) -> Iterator[Finding]:
    """Check that commands go where the user would expect, and that no second scheduler uses this machine."""
    is_logged_in, has_own_worker = configured_server() is not None, lock_holder(home.automatic_worker_lock)
    if (login := hidden_server.overriding_login()) and hidden_server.leads_elsewhere(login):
        yield warning("connection", hidden_server.cause(login), hidden_server.remedy())
    if (has_own_worker or not is_logged_in) and (neighbour := local.rival(home.options())):
        if has_own_worker:
            remedy = "Run `taskyard server stop`." + (f" {neighbour.how_to_join()}" * (not is_logged_in))
            yield warning("connection", f"{neighbour}, and your own server hands out the same CPUs and GPUs", remedy)
        else:
            yield warning("connection", f"{neighbour}, and you are not logged in", neighbour.how_to_join())
    elif not (is_logged_in or lock_holder(home.server_lock)):
        if os.path.exists(home.server_lock) and not os.path.exists(home.stopped_marker):
            remedy = f"Run `taskyard server start`. If that fails, see {home.server_log}."
            yield warning("connection", "the local server is not running, although nobody stopped it", remedy)
        else:
            yield ok("connection", "the local server is not running; the first command that needs it starts it")


def _check_server(client: Client) -> Iterator[Finding]:
    """Check a server that should answer."""
    status, identity = client.status(), client.identity()
    source = "TASKYARD_SERVER" if os.environ.get("TASKYARD_SERVER") else "your login"
    server = f"the server at {client.endpoint}, from {source}," if configured_server() else "the local server"
    yield ok("connection", f"{server} knows you as {identity.user} ({identity.role})")
    if status.problem:
        yield from_error("connection", status.problem)
    if identity.role is Role.WORKER:
        yield warning("connection", "this token can only attach workers", "Ask an admin for one with --role user.")
        return
    workers = client.workers()
    yield from _check_versions(status.version, workers)
    yield from _check_workers(workers, has_pools=bool(client.pools()))
    if identity.role is Role.ADMIN:
        disk, least = client.disk_use(), parse_size(str(client.config()["min_free_disk"]))
        yield judge_disk(f"the server has {describe_disk_use(disk)}", disk.free, least)


def _check_versions(server_version: str | None, workers: list[WorkerView]) -> Iterator[Finding]:
    """Check that this command, the server and the attached workers are of one release."""
    others = [f"{w.name} ({w.version})" for w in workers if w.state.is_attached and w.version != server_version]
    if server_version != __version__:
        remedy = "Install the same release on both, and run `taskyard server restart` on the server's machine."
        yield warning("versions", f"this command is {__version__}, and the server is {server_version}", remedy)
    if others:
        remedy = "Install that release on their machines, and start them again once their tasks have ended."
        yield warning("versions", f"the server is {server_version}, unlike the workers {abridged(others)}", remedy)
    if server_version == __version__ and not others:
        yield ok("versions", f"this command, the server and its workers are all {__version__}")


def _check_workers(workers: list[WorkerView], *, has_pools: bool) -> Iterator[Finding]:
    """Check that some worker would take the user's tasks, and report those in trouble, this machine's first."""
    usable = [each for each in workers if worker_words.shown_state(each) == WorkerState.READY]
    if usable or has_pools:
        pools = ", and pools start more" * has_pools
        yield ok("workers", f"{len(usable):,} of {plural(len(workers), 'worker')} can take your tasks{pools}")
    else:
        remedy = (
            "Run `taskyard login --worker` for one of your own." if configured_server() else "Run `taskyard worker`."
        )
        yield problem(
            "workers", "no worker takes your tasks", f"`taskyard workers` says why. {remedy}" if workers else remedy
        )
    here = socket.gethostname()
    troubled = sorted(filter(_is_in_trouble, workers), key=lambda each: each.host != here)
    for worker in troubled[:_MOST_WORKERS]:
        text = f"{worker.name} is {worker_words.shown_state(worker)}"
        yield warning("workers", text, " ".join(note[:1].upper() + note[1:] for note in worker_words.notes(worker)))
    if more := troubled[_MOST_WORKERS:]:
        yield warning("workers", f"{len(more):,} more are in trouble", "`taskyard workers` lists them.")
    for gpu in worker_words.machine_gpus([each for each in workers if each.host == here]):
        if gpu.fault:
            yield problem("GPUs", f"GPU {gpu.id} is withdrawn: {gpu.fault}", "Check it with `nvidia-smi` and `dmesg`.")
        elif gpu.outside_use:
            text = f"GPU {gpu.id} gets no tasks, since a program outside Taskyard is using it"
            yield warning("GPUs", text, "Find that program with `nvidia-smi`, and end it.")


def _is_in_trouble(worker: WorkerView) -> bool:
    """Whether something is wrong with a worker. Being another user's, or drained on purpose, is not."""
    if worker.state in (WorkerState.UNREACHABLE, WorkerState.DEAD, WorkerState.QUARANTINED):
        return True
    return worker.blocked != "private" and worker.state is WorkerState.READY and bool(worker.problem)
