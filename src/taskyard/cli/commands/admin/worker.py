"""The command `worker`."""

import os
import sys
import time

import click

from taskyard.cli.options import AMOUNTS, NUMBER, PAIRS
from taskyard.cli.terminal import notify
from taskyard.client import BadInput
from taskyard.model.command.spec import about, check_labels, check_title, resource_amounts
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size, thousandths
from taskyard.system.home import Home, configured_server, read_login


@click.command()
@click.option(
    "--join",
    metavar="STRING",
    envvar="TASKYARD_JOIN",
    help="Attach to the server of this join string. TASKYARD_JOIN also sets it.",
)
@click.option("--name", metavar="NAME", help="The worker's name; USER@HOST by default, with a number if that is taken.")
@click.option(
    "--cpus", type=NUMBER, metavar="N", help="How many CPUs to offer; by default all that this process may use."
)
@click.option("--mem", metavar="SIZE", help="How much memory to offer; by default all that this process may use.")
@click.option(
    "--gpus",
    metavar="IDS",
    help="Which GPUs to offer, such as 0,1 or none; by default CUDA_VISIBLE_DEVICES, or else all.",
)
@click.option("--resource", "resources", help="Offer a named resource, such as licence=2. Repeatable.", **AMOUNTS)
@click.option("--label", "labels", help="Add a label that jobs can ask for. Repeatable.", **PAIRS)
@click.option("--host", metavar="NAME", help="The host name to report; this machine's by default.")
@click.option("--rack", metavar="NAME", help="The rack that this machine is in, for --prefer-rack.")
@click.option("--lifetime", metavar="DURATION", help="Exit within this time, and take no task that would outlast it.")
@click.option(
    "--shared", is_flag=True, help="Run everyone's tasks under the worker's account. An admin must allow that."
)
@click.option(
    "--no-shared-files",
    is_flag=True,
    help="Run tasks with the worker's directory, environment and Python, instead of the submitter's.",
)
@click.option("--automatic", is_flag=True, hidden=True)
@click.option("--pooled", is_flag=True, hidden=True)
@click.option("--kept", "login", hidden=True)
def worker(
    join: str | None,
    name: str | None,
    cpus: float | None,
    mem: str | None,
    gpus: str | None,
    resources: dict[str, float] | None,
    labels: dict[str, str] | None,
    host: str | None,
    rack: str | None,
    lifetime: str | None,
    shared: bool,
    no_shared_files: bool,
    automatic: bool,
    pooled: bool,
    login: str | None,
) -> None:
    """Run a worker in the foreground.

    Without --join, it attaches to the server that other commands use. If the server is down, it waits. Workers on one
    host that are given neither --cpus nor --mem share that host's resources.

    Ctrl-C or TERM stops the worker and its tasks. USR1 lets the tasks finish first.

    A worker runs only your tasks. If root starts it and an admin allows it, it runs everyone's tasks, each under its
    owner's account.
    """
    from taskyard.worker.options import WorkerOptions

    for option, text in (("--host", host), ("--rack", rack)):
        if text is not None:
            check_title(text, option)
    with about("--cpus"):
        cpu_count = None if cpus is None else thousandths(cpus)
    with about("--mem"):
        if (mem_bytes := None if mem is None else parse_size(mem)) == 0:
            raise BadInput("a worker with no memory could run nothing. Give more than zero.")
    with about("--lifetime"):
        if (lifetime_seconds := None if lifetime is None else parse_duration(lifetime)) == 0:
            raise BadInput("a worker with no time could run nothing. Give more than zero.")
    home = Home()
    server = None
    if not automatic:
        server = parse_endpoint(join) if join else configured_server()
    if login and not (server := read_login(login)):  # after a `logout` on another host with the same home directory
        notify("you are logged out, so no worker is kept")
        return
    server = server or Endpoint(socket=home.socket)
    os.environ["TASKYARD_JOIN"] = server.text() if server.token else ""  # anyone can read a command line
    options = WorkerOptions(
        home=home.path,
        socket=server.socket,
        joined=bool(server.token),
        automatic=automatic,
        pooled=pooled,
        lifetime_seconds=lifetime_seconds,
        born_at=time.monotonic() if lifetime_seconds else 0.0,
        kept=bool(login),
        shared=shared,
        name=None if name is None else check_name(name, "worker"),
        cpus=cpu_count,
        mem_bytes=mem_bytes,
        gpus=None if gpus is None else gpu_ids(gpus),
        resources=resource_amounts(resources or {}),
        labels=check_labels(labels or {}),
        host=host,
        rack=rack,
        shared_files=not no_shared_files,
        directory=os.getcwd() if no_shared_files else "/",
    )
    try:
        os.execv(sys.executable, options.supervisor_command())  # so that the supervisor has none of our imports
    except OSError as error:
        raise OSError(error.errno, error.strerror, sys.executable) from None


def gpu_ids(text: str) -> list[str]:
    """Parse the value of `--gpus` into a list of GPU indexes or UUIDs."""
    ids = [] if text.strip() in ("", "none") else [name.strip() for name in text.split(",")]
    for name in ids:
        if not (name.isascii() and (name.isdecimal() or name.startswith(("GPU-", "MIG-")))) or ids.count(name) > 1:
            raise BadInput(f"--gpus: {quoted(text)} is not a list of GPUs. Give each index or UUID once, as in 0,1.")
    return ids
