"""Work out how many processes, CPUs, GPUs and megabytes Slurm's options ask for on each node."""

import re
from collections.abc import Callable, Iterable

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm.notation import count, hosts, megabytes
from taskyard.slurm.options import Given, listed, unsupported


class Size(msgspec.Struct, kw_only=True):
    """A number of nodes, and what is asked for on each of them."""

    nodes: int
    tasks: int  # in Slurm's sense: the processes that `srun` starts. Later nodes may have one fewer
    total_tasks: int  # on all nodes together
    cpus: int
    gpus: int
    gpu_type: str  # such as a100; empty for any
    resources: dict[str, int]  # the other generic resources of --gres
    mem_megabytes: int  # 0: no limit
    mem_grows_with_cpus: bool  # it was given as --mem-per-cpu


def size_of(given: Given) -> Size:
    """Combine the options for nodes, tasks, CPUs, GPUs and memory into one `Size`."""

    def number(name: str, least: int = 1) -> int:
        return count(given[name], name, least) if name in given else 0

    named = len(set(hosts(given.get("nodelist", "")))) or 1
    nodes = count(given.get("nodes", str(named)).partition("-")[0], "nodes")
    total, per_node = number("ntasks"), number("ntasks-per-node")
    if total and per_node:
        nodes = max(nodes, -(-total // per_node))
    nodes = min(nodes, total or nodes)
    tasks = -(-total // nodes) or per_node
    resources, gpus, gpu_type = _gres(given.get("gres", ""))
    for name in filter(given.__contains__, ["gpus-per-node", "gpus"]):
        its_type, gpus = typed_count(given[name], name)
        gpu_type, gpus = its_type or gpu_type, _divide_evenly(gpus, nodes if name == "gpus" else 1, name)
    if "gpus-per-task" in given:
        its_type, each = typed_count(given["gpus-per-task"], "gpus-per-task")
        tasks = tasks or (each and gpus // each)
        gpu_type, gpus = its_type or gpu_type, max(gpus, each * (tasks or 1))
    if per_gpu := number("ntasks-per-gpu"):
        gpus = gpus or -(-tasks // per_gpu)
        tasks = tasks or gpus * per_gpu
    need_gpus = given.keys() & {"cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"}
    if need_gpus and not gpus:
        raise BadInput(f"--{min(need_gpus)} is for a job with GPUs. Add --gpus.")
    tasks = tasks or 1
    gpu_binding(given.get("gpu-bind", "none"))  # only to refuse a bad value early
    if min(nodes, tasks) > 1 and not given.get("distribution", "block").startswith(("block", "*")):
        raise unsupported(f"--distribution={quoted(given['distribution'])} over several nodes", "Use block.")
    cpus = (number("cpus-per-task") or 1) * (1 if "overcommit" in given else tasks)
    cpus = max(cpus, number("cpus-per-gpu") * gpus, number("mincpus"))
    factors = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    mem = sum(megabytes(given[name], name) * factor for name, factor in factors.items() if name in given)
    return Size(
        nodes=nodes,
        tasks=tasks,
        total_tasks=total or tasks * nodes,
        cpus=cpus,
        gpus=gpus,
        gpu_type=gpu_type,
        resources=resources,
        mem_megabytes=mem,
        mem_grows_with_cpus="mem-per-cpu" in given,
    )


def spread(total: int, nodes: int) -> list[int]:
    """Return the number of tasks on each node. Where they do not divide evenly, the first nodes have one more."""
    return [total // nodes + (position < total % nodes) for position in range(nodes)]


def _divide_evenly(total: int, nodes: int, option: str) -> int:
    """Return each node's part of a total, and refuse a total that does not divide evenly."""
    if total % nodes:
        raise unsupported(f"--{option}={total} on {nodes} nodes", "Give each node the same number.")
    return total // nodes


def typed_count(text: str, option: str) -> tuple[str, int]:
    """Parse `2` or `a100:2` into a GPU type, which may be empty, and a count."""
    if "," in text:
        raise unsupported(f"several types of GPU in --{option}", "Ask for one type.")
    kind, _, number = text.rpartition(":")
    return kind, count(number, option, 0)


def gpu_binding(text: str) -> Callable[[int], Iterable[int]] | None:
    """Parse --gpu-bind into a function from a task's number on its node to the positions of the GPUs that it sees.

    Return None if every task sees all of them.
    """
    kind, _, value = text.removeprefix("verbose,").partition(":")
    if kind in ("none", "closest", "verbose"):
        return None
    if kind == "map_gpu":
        positions = [count(each, "gpu-bind", 0) for each in value.split(",")]
        return lambda task: [positions[task % len(positions)]]
    if kind not in ("single", "per_task"):
        raise unsupported(f"--gpu-bind={quoted(text)}", "Give single:N, per_task:N, map_gpu:LIST, closest or none.")
    number = count(value, "gpu-bind")
    return lambda task: [task // number] if kind == "single" else range(task * number, (task + 1) * number)


def _gres(text: str) -> tuple[dict[str, int], int, str]:
    """Parse --gres into the named resources, the number of GPUs and their type."""
    if text.lower() == "none":
        return {}, 0, ""
    found: dict[str, tuple[str, int]] = {}
    for part in listed(text):
        match = re.fullmatch(r"(?:gres[:/])?([\w.+-]+)(?::(?![0-9]+$)([\w.+-]+))??(?::([0-9]{1,9}))?", part)
        if match is None:
            raise BadInput(f"--gres: {quoted(part)} is not a resource. Write it like gpu:2 or gpu:a100:2.")
        if match[1] in found or (match[2] and match[1] != "gpu"):
            raise unsupported(f"--gres={quoted(text)}", "Name each resource once, and give a type only to gpu.")
        found[match[1]] = match[2] or "", int(match[3] or 1)
    gpu_type, gpus = found.pop("gpu", ("", 0))
    return {name: number for name, (_, number) in found.items() if number}, gpus, gpu_type
