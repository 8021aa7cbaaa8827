"""`worker`."""

import os
import sys
import time

import click

from taskyard.cli.options import AMOUNTS, NUMBER, PAIRS
from taskyard.cli.terminal import notify
from taskyard.client import BadInput
from taskyard.model.command.spec import about, check_labels, check_title, resource_amounts
from taskyard.model.endpoint import Endpoint, parse_endpoint
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size, thousandths
from taskyard.system.home import Home, configured_server, read_login


@click.command()
@click.option("--join", metavar="STRING", envvar="TASKYARD_JOIN", help="A join string. Or set TASKYARD_JOIN.")
@click.option("--name", metavar="NAME", help="By default USER@HOST, numbered if that is taken.")
@click.option("--cpus", type=NUMBER, metavar="N", help="By default, those that it may use here.")
@click.option("--mem", metavar="SIZE", help="By default, all that it may use here.")
@click.option("--gpus", metavar="IDS", help="Such as 0,1, or none. By default CUDA_VISIBLE_DEVICES, or all.")
@click.option("--resource", "resources", help="Offer a named resource, such as licence=2. Repeatable.", **AMOUNTS)
@click.option("--label", "labels", help="A label that jobs can ask for. Repeatable.", **PAIRS)
@click.option("--host", metavar="NAME", help="By default, this machine's name.")
@click.option("--rack", metavar="NAME", help="The rack that it stands in.")
@click.option("--lifetime", metavar="DURATION", help="Exit within this time, and take no task that would outlast it.")
@click.option("--shared", is_flag=True, help="Run everyone's tasks under its own account. An admin must allow that.")
@click.option(
    "--no-shared-files",
    is_flag=True,
    help="Run tasks in its own directory, environment and Python, not the submitter's.",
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

    Without --join it attaches to the server that other commands would use. It waits for a server that is not up.
    Workers of one host that are given neither --cpus nor --mem share that host's room. Ctrl-C or TERM stops its tasks;
    USR1 lets them finish.

    It takes only your tasks. Started by root, with an admin's consent, it takes everyone's and runs each as its owner.
    """
    from taskyard.worker.options import WorkerOptions, supervisor_command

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
    server = None if automatic else parse_endpoint(join) if join else configured_server()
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
        gpus=None if gpus is None else _gpu_ids(gpus),
        resources=resource_amounts(resources or {}),
        labels=check_labels(labels or {}),
        host=host,
        rack=rack,
        shared_files=not no_shared_files,
        directory=os.getcwd() if no_shared_files else "/",
    )
    try:
        os.execv(sys.executable, supervisor_command(options))  # the supervisor stays small by carrying none of this
    except OSError as error:
        raise OSError(error.errno, error.strerror, sys.executable) from None


def _gpu_ids(text: str) -> list[str]:
    ids = [] if text.strip() in ("", "none") else [name.strip() for name in text.split(",")]
    for name in ids:
        if not (name.isascii() and (name.isdecimal() or name.startswith(("GPU-", "MIG-")))) or ids.count(name) > 1:
            raise BadInput(f"--gpus: {quoted(text)} is not a list of GPUs. Give each index or UUID once, as in 0,1.")
    return ids
