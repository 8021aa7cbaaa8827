"""The commands `workers` and `forget`."""

from collections.abc import Sequence

import click

from taskyard.cli.commands.admin.completion import worker_names
from taskyard.cli.options import json_option
from taskyard.cli.terminal import notify, print_json, print_table, say, say_sentences
from taskyard.client import Client
from taskyard.model.api import GpuView, WorkerView
from taskyard.model.machines import MachineView
from taskyard.model.reporting import worker_words
from taskyard.model.reporting.use_words import describe_gpu_load, describe_protection
from taskyard.model.units import format_size

_name = click.argument("name", shell_complete=worker_names)


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, their resources, and who holds each GPU.

    CPUS and MEMORY show what is allocated to tasks, out of what the worker offers. HOST MEM is how much of the
    machine's memory is in use. In RUNNING, a number after + counts the tasks queued on the worker. FOR says whose tasks
    it runs. LIMITS says how it keeps tasks to their CPUs and their memory: by a cgroup, or by affinity and sampling.
    """
    found = Client().workers()
    if as_json:
        print_json(found)
        return
    if not found:
        remedy = "pools start them as work comes" if Client().pools() else "`taskyard worker` starts one"
        notify(f"no worker is attached; {remedy}")
        return
    heads = ["WORKER", "STATE", "FOR", "POOL", "RUNNING", "CPUS", "MEMORY", "HOST MEM", "LIMITS", "OTHER"]
    is_mixed = len(set(map(_whose_tasks, found))) > 1 or any(each.blocked == "private" for each in found)
    print_table(heads, [_row(each, is_mixed) for each in found], shrink=["WORKER", "OTHER"])
    print_gpus("WORKER", found)
    for each in found:
        for note in worker_words.notes(each):
            say_sentences(f"{each.name}: {note}")
    for note in worker_words.booking_notes(found):
        say_sentences(note)


def _row(worker: WorkerView, says_whose: bool) -> list[object]:
    """Return a worker's table row. Its FOR cell is empty unless `says_whose`."""
    other = [f"{name} {worker.resources_used[name]:g}/{count:g}" for name, count in worker.resources.items()]
    return [
        worker.name,
        worker_words.shown_state(worker),
        _whose_tasks(worker) * says_whose,
        worker.pool or "",
        f"{worker.running}+{worker.backlog}" if worker.backlog else worker.running,
        *allocation_cells(worker),
        "" if worker.memory_percent is None else f"{worker.memory_percent:.0f}%",
        describe_protection(worker),
        ", ".join([*other, *(f"{key}={value}" for key, value in worker.labels.items())]),
    ]


def _whose_tasks(worker: WorkerView) -> str:
    return {"own": worker.user, "accounts": "all", "shared": "all, shared"}[worker.takes]


def allocation_cells(holder: WorkerView | MachineView) -> list[str]:
    """Return the cells CPUS and MEMORY: what is allocated, out of what is offered."""
    memory = f"{format_size(holder.mem_used) if holder.mem_used else 0}/{format_size(holder.mem)}"
    return [f"{holder.cpus_used:g}/{holder.cpus:g}", memory]


def print_gpus(head: str, holders: Sequence[WorkerView | MachineView]) -> None:
    """Print a table of these workers' or machines' GPUs, if they have any. `head` is that of its first column."""
    if rows := [[each.name, *_gpu_cells(gpu)] for each in holders for gpu in each.gpus]:
        say()
        print_table([head, "GPU", "MODEL", "MEMORY", "HELD BY"], rows, shrink=[head, "GPU", "MODEL", "HELD BY"])


def _gpu_cells(gpu: GpuView) -> list[object]:
    """Return the cells from GPU to HELD BY for one GPU."""
    memory = f"{format_size(gpu.mem_used or 0)}/{format_size(gpu.mem)}" if gpu.mem and not gpu.fault else ""
    return [
        gpu.id,
        gpu.model,
        memory,
        "; ".join(filter(None, [worker_words.describe_gpu(gpu), describe_gpu_load(gpu)])),
    ]


@click.command()
@_name
def forget(name: str) -> None:
    """Remove a worker that is dead, stopped or unreachable.

    Its resources are freed, and its tasks run again as their --rerun allows. An unreachable worker is taken to be dead,
    so make sure first that its processes have ended.
    """
    Client().forget(name)
    notify(f"forgot {name}")
