"""`workers`, `drain`, `resume`, `forget` and `worker`."""

import os
import sys
import time

import click

from taskyard.cli.completion import worker_names
from taskyard.cli.options import AMOUNTS, NUMBER, PAIRS, json_option
from taskyard.cli.terminal import notify, print_json, print_table, say, say_sentences
from taskyard.client import BadInput, Client
from taskyard.home import Home, configured_server, read_login
from taskyard.model.api import GpuView, WorkerView
from taskyard.model.endpoint import Endpoint, parse_endpoint
from taskyard.model.resources import check_name
from taskyard.model.spec import about, check_labels, check_title, resource_amounts
from taskyard.model.text import plural, quoted
from taskyard.model.units import format_size, parse_duration, parse_size, thousandths

_name = click.argument("name", shell_complete=worker_names)


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, their room, and who holds each GPU."""
    found = Client().workers()
    if as_json:
        print_json(found)
        return
    if not found:
        remedy = "pools start them as work comes" if Client().pools() else "`taskyard worker` starts one"
        notify(f"no worker is attached; {remedy}")
        return
    heads = ["NAME", "STATE", "POOL", "TASKS", "CPUS", "MEMORY", "HOST MEM", "OTHER"]
    rows = list(map(_row, found))
    if len(set(takes := list(map(_whose_tasks, found)))) > 1:
        heads.insert(2, "FOR")
        rows = [[*row[:2], whose, *row[2:]] for row, whose in zip(rows, takes, strict=True)]
    print_table(heads, rows, shrink=["NAME", "OTHER"])
    if gpus := [[each.name, *_gpu_cells(gpu)] for each in found for gpu in each.gpus]:
        say()
        print_table(["WORKER", "GPU", "MODEL", "MEMORY", "HELD BY"], gpus, shrink=["WORKER", "GPU", "MODEL", "HELD BY"])
    for each in found:
        if each.problem:
            say_sentences(f"{each.name}: {each.problem}")


def _row(worker: WorkerView) -> list[object]:
    other = [f"{name} {worker.resources_used[name]:g}/{count:g}" for name, count in worker.resources.items()]
    return [
        worker.name,
        worker.state,
        worker.pool or "",
        f"{worker.running}+{worker.backlog}" if worker.backlog else worker.running,
        f"{worker.cpus_used:g}/{worker.cpus:g}",
        f"{format_size(worker.mem_used) if worker.mem_used else 0}/{format_size(worker.mem)}",
        "" if worker.memory_percent is None else f"{worker.memory_percent:.0f}%",
        ", ".join([*other, *(f"{key}={value}" for key, value in worker.labels.items())]),
    ]


def _whose_tasks(worker: WorkerView) -> str:
    return {"own": worker.user, "accounts": "all", "shared": "all, shared"}[worker.takes]


def _gpu_cells(gpu: GpuView) -> list[object]:
    holders = [
        f"job {holder.job} ({holder.user}{'' if holder.share == 1 else f', {holder.share:g}'})"
        for holder in gpu.holders
    ]
    memory = f"{format_size(gpu.mem_used or 0)}/{format_size(gpu.mem)}" if gpu.mem else ""
    return [gpu.id, gpu.model, memory, ", ".join(holders) or ("an outside program" if gpu.outside_use else "free")]


@click.command()
@_name
@json_option
def drain(name: str, as_json: bool) -> None:
    """Let a worker finish its tasks, and give it no more."""
    view = Client().drain(name)
    print_json(view) if as_json else notify(f"{name} takes no new work; {plural(view.running, 'task')} to finish")


@click.command()
@_name
@json_option
def resume(name: str, as_json: bool) -> None:
    """Give a drained or quarantined worker work again."""
    view = Client().resume(name)
    print_json(view) if as_json else notify(f"{name} is {view.state}")


@click.command()
@_name
def forget(name: str) -> None:
    """Declare an unreachable worker dead.

    Its room is freed, and its tasks run again as their --rerun allows. Be sure that its processes have ended.
    """
    Client().forget(name)
    notify(f"forgot {name}")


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
    os.execv(sys.executable, supervisor_command(options))  # the supervisor stays small by carrying none of this


def _gpu_ids(text: str) -> list[str]:
    ids = [] if text.strip() in ("", "none") else [name.strip() for name in text.split(",")]
    for name in ids:
        if not (name.isascii() and (name.isdecimal() or name.startswith(("GPU-", "MIG-")))) or ids.count(name) > 1:
            raise BadInput(f"--gpus: {quoted(text)} is not a list of GPUs. Give each index or UUID once, as in 0,1.")
    return ids
