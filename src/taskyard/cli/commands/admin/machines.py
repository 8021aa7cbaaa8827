"""The command `machines`, with `add` and `remove`."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from taskyard.cli.commands.admin.worker import gpu_ids
from taskyard.cli.commands.admin.workers import allocation_cells, print_gpus
from taskyard.cli.options import NUMBER, PAIRS, json_option
from taskyard.cli.terminal import notify, print_json, print_table, say_sentences, tell
from taskyard.client.requests.machines import MachineClient
from taskyard.client.submission.specs import to_struct
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.machines import MachineView, NewMachine, check_machine_count
from taskyard.model.text import plural
from taskyard.model.units import format_size

_POLL_SECONDS = 0.1
_UNLINKED = ("unreachable", "connecting", "installing")
# Takes a name, its machine if that is still there, and whether its state has changed. Returns whether it is done.
_Follow = Callable[[str, MachineView | None, bool], bool]


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def machines(ctx: click.Context, as_json: bool) -> None:
    """List the machines, or add and remove them over SSH.

    Each machine is listed once, however many workers it has. CPUS and MEMORY show what is allocated to tasks, out of
    what its workers offer.
    """
    if ctx.invoked_subcommand:
        return
    found = MachineClient().views()
    if as_json:
        print_json(found)
        return
    if not found:
        notify("no machine has a worker; an admin can add one with `taskyard machines add HOST`")
        return
    heads = ["MACHINE", "STATE", "VERSION", "RUNNING", "CPUS", "MEMORY", "GPUS", "SSH"]
    print_table(heads, list(map(_row, found)), shrink=["MACHINE", "SSH"])
    print_gpus("MACHINE", found)
    for each in found:
        if each.problem:
            say_sentences(f"{each.name}: {each.problem}")


def _row(machine: MachineView) -> list[object]:
    """Return a machine's table row. The cells of resources are empty while it has no worker."""
    resources = [
        str(machine.running),
        *allocation_cells(machine),
        f"{sum(bool(gpu.holders) for gpu in machine.gpus)}/{len(machine.gpus)}" if machine.gpus else "",
    ]
    shown = resources if machine.workers else [""] * len(resources)
    return [machine.name, machine.state, ", ".join(machine.versions), *shown, machine.ssh or ""]


@machines.command()
@click.argument("destinations", nargs=-1, required=True, metavar="[USER@]HOST...")
@click.option("--python", metavar="PATH", help="The Python to use there; by default one of the server's version.")
@click.option("--cpus", type=NUMBER, metavar="N", help="How many CPUs to offer; by default all.")
@click.option("--mem", metavar="SIZE", help="How much memory to offer; by default all.")
@click.option("--gpus", metavar="IDS", help="Which GPUs to offer, such as 0,1 or none; by default all.")
@click.option("--label", "labels", help="Add a label that jobs can ask for. Repeatable.", **PAIRS)
@click.option("--shared", is_flag=True, help="Run everyone's tasks under that account, and not only yours.")
@click.option("--shared-files", is_flag=True, help="It has your files at the same paths, so tasks run in place.")
def add(destinations: tuple[str, ...], **options: Any) -> int:
    """Install Taskyard on machines over SSH, and start a worker on each.

    The server runs `ssh`, with its account's configuration and keys. A machine needs Python 3.11 or later, and neither
    root, a package index nor an open port. Adding a machine again changes its options.
    """
    gpu_ids(options["gpus"] or "")
    options["agent"] = os.environ.get("SSH_AUTH_SOCK")
    requests: dict[str, NewMachine] = {}
    for destination in destinations:
        (request := to_struct(options | {"destination": destination}, NewMachine)).check()
        if requests.setdefault(request.name, request) != request:
            raise BadInput(f"{request.name} is named with two accounts. Keep one.")
    check_machine_count(len(requests))
    client = MachineClient()
    known = client.added()

    def begin(name: str) -> None:
        if os.isatty(0) and client.is_servers_account:
            _let_ssh_ask(requests[name].destination)
        client.add(requests[name])

    def follow(name: str, view: MachineView | None, has_changed: bool) -> bool:
        if view is None:
            raise TaskyardError("it was removed meanwhile.")
        if view.state in ("failed", "unreachable"):
            if name not in known:
                client.remove(name)
            raise TaskyardError(view.problem or "it cannot be reached.")
        if view.state not in _UNLINKED and (view.state != "upgrading" or view.running):
            _announce(view)
            return True
        if view.state == "installing" and has_changed and os.isatty(2):
            notify(f"installing Taskyard on {name}")
        return False

    return _for_each(client, list(requests), begin, follow)


def _let_ssh_ask(destination: str) -> None:
    """Connect once at the terminal, where `ssh` can ask whether to trust a new host key. The server's never asks."""
    if shutil.which("ssh"):
        options = ["-oConnectTimeout=10", "-oNumberOfPasswordPrompts=0", "-oRemoteCommand=none"]
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["ssh", *options, "--", destination, "true"], check=False, **quiet)


def _announce(view: MachineView) -> None:
    """Say that a machine has been added."""
    if view.state == "upgrading":
        notify(f"{view.name} restarts its worker once its running tasks have ended")
    else:
        resources = f"{plural(view.cpus, 'CPU')}, {format_size(view.mem)}, {plural(len(view.gpus), 'GPU')}"
        notify(f"{view.name} is {view.state} ({resources})")
    if view.python not in (None, own := "{}.{}".format(*sys.version_info)):
        notify(f"{view.name} has Python {view.python}, so it takes commands, but no Python calls from {own}")
    if view.notice:
        notify(f"{view.name}: {view.notice}")


@machines.command()
@click.argument("destinations", nargs=-1, required=True, metavar="HOST...")
@click.option("--force", is_flag=True, help="Stop its tasks. If it is unreachable, forget it, and count them as dead.")
def remove(destinations: tuple[str, ...], force: bool) -> int:
    """Let machines finish their tasks, and then delete Taskyard from them.

    It waits until that is done. After Ctrl-C, the server carries on by itself.
    """
    client = MachineClient()
    out_of_reach = {name for name, view in client.added().items() if force and view.state in _UNLINKED}

    def follow(name: str, view: MachineView | None, has_changed: bool) -> bool:
        if view is None:
            notify(
                f"forgot {name}; its worker and ~/.taskyard stay there" if name in out_of_reach else f"removed {name}"
            )
        elif view.state == "unreachable":
            raise TaskyardError(
                f"{view.problem}\nIt is removed once the server reaches it. If it is gone for good, add --force."
            )
        elif view.running and has_changed and not force:
            notify(f"{name} takes no new work; waiting for {plural(view.running, 'task')}")
        return view is None

    names = list(dict.fromkeys(each.rpartition("@")[2] for each in destinations))
    return _for_each(client, names, partial(client.remove, force=force), follow)


def _for_each(client: MachineClient, names: list[str], begin: Callable[[str], None], follow: _Follow) -> int:
    """Begin a change of all machines, and then poll each in turn until `follow` is done. Return the exit status.

    An error ends that machine's part, and no other's.
    """

    def await_end(name: str) -> None:
        state = ""
        while not follow(name, view := client.added().get(name), view is None or view.state != state):
            state = view.state if view else ""
            time.sleep(_POLL_SECONDS)

    remaining = list(names)
    for step in (begin, await_end):
        for name in list(remaining):
            try:
                step(name)
            except TaskyardError as error:
                tell(f"error: {name}: {error}")
                remaining.remove(name)
    return 0 if remaining == names else 1


@machines.command(hidden=True)
def work() -> None:
    """Run the worker of a machine that was added over SSH. Its systemd unit runs this."""
    from taskyard.machines.resident import become_worker
    from taskyard.system.home import Home

    become_worker(Home())
