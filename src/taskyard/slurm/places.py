"""Turn Slurm's nodes, features and types of GPU into workers and labels."""

import re
from typing import Any

from taskyard.client import BadInput, Client
from taskyard.model.api import WorkerView
from taskyard.model.resources import has_labels
from taskyard.model.text import quoted
from taskyard.slurm import notation
from taskyard.slurm.options import Given, unsupported
from taskyard.slurm.sizes import Size


def choose(client: Client, given: Given, size: Size) -> dict[str, Any]:
    """Convert --constraint, --nodelist, --exclude and a GPU type into Taskyard's `labels`, `on` and `avoid`.

    Under --exclusive, this also raises `size.cpus` to that of the largest worker that suits.
    """
    whole = given.get("exclusive") == ""
    if given.get("exclusive"):
        raise unsupported(f"--exclusive={quoted(given['exclusive'])}", "Give --exclusive alone.")
    if not (whole or size.gpu_type or any(given.get(name) for name in ("constraint", "nodelist", "exclude"))):
        return {}
    from taskyard.slurm import constraints

    workers = client.workers()
    labels = labels_for(workers, given.get("constraint", ""), size.nodes)
    on, avoid = (named(workers, given.get(name, ""), name) for name in ("nodelist", "exclude"))
    if size.gpu_type and (of_the_type := constraints.labels_named(size.gpu_type, _offered(workers))):
        labels.update(of_the_type[:1])
    elif size.gpu_type:
        on = with_gpus([each for each in workers if not on or each.name in on], size.gpu_type)
    if whole:
        suitable = (
            int(each.cpus)
            for each in workers
            if has_labels(each.labels, labels.items()) and each.name in (on or [each.name]) and each.name not in avoid
            if len(each.gpus) >= size.gpus
        )
        if not (largest := max(suitable, default=0)):
            raise BadInput("--exclusive takes all the CPUs of a worker, and none that suits is attached. Use -c N.")
        if size.mem_grows_with_cpus and largest > size.cpus:
            size.mem_megabytes = size.mem_megabytes // size.cpus * largest
        size.cpus = max(size.cpus, largest)
    return {"labels": labels or None, "on": on or None, "avoid": avoid or None}


def labels_for(workers: list[WorkerView], constraint: str, nodes: int) -> dict[str, str]:
    """Convert a constraint into labels."""
    from taskyard.slurm import constraints

    return constraints.labels_for(constraint, _offered(workers), nodes)


def _offered(workers: list[WorkerView]) -> list[tuple[str, str]]:
    """Return the labels that any of the workers has."""
    return sorted({label for worker in workers for label in worker.labels.items()})


def named(workers: list[WorkerView], text: str, option: str) -> list[str]:
    """Return the names of the workers that a host list refers to, by their own name or their host's."""
    by_name: dict[str, list[str]] = {}
    for worker in workers:
        for name in {worker.name, worker.host, worker.host.partition(".")[0]}:
            by_name.setdefault(name, []).append(worker.name)
    for name in (names := notation.hosts(text)):
        if name not in by_name:
            raise BadInput(f"{notation.spelled(option)}: there is no node {quoted(name)}. `sinfo -N` lists them.")
    return [worker for name in names for worker in by_name[name]]


def with_gpus(workers: list[WorkerView], kind: str) -> list[str]:
    """Return the names of the workers whose GPUs are all of this type, or raise BadInput if there is none.

    The type is looked for in the model's name, so `a100` and `rtx3090` are found, but `a10` does not match an A100.
    """
    letters = r"[\W_]*".join(re.findall(r"[^\W_]", kind))
    pattern = re.compile(rf"(?<![a-z0-9]){letters}(?![0-9])", re.IGNORECASE)
    names = [each.name for each in workers if each.gpus and all(pattern.search(gpu.model) for gpu in each.gpus)]
    if not names:
        models = ", ".join(sorted({gpu.model for each in workers for gpu in each.gpus if gpu.model})) or "none"
        raise BadInput(
            f"no worker has only GPUs of the type {quoted(kind)}; the models are: {models}.\n"
            f"Leave the type out, or start a worker with --label gpu={kind[:60]}."
        )
    return names
