"""The workers of a simulation: from a file, from the trace, or as many as the trace ever used at once."""

import tomllib
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from msgspec.structs import replace

from taskyard.model.command.spec import about, resource_amounts
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_AMOUNT, MAX_SIMULATED_GPUS, MAX_SIMULATED_WORKERS, MAX_SIZE_BYTES
from taskyard.model.records import ANYONES, WorkerOwnership
from taskyard.model.reporting.history import WorkerKind
from taskyard.model.resources import Gpu, Offer, ResourceRequest
from taskyard.model.text import plural, printable, quoted
from taskyard.model.units import WHOLE, amount, parse_size, thousandths
from taskyard.simulate import lines, openb
from taskyard.simulate.traces import HEAD_LINES
from taskyard.simulate.workload import Workload

_EXAMPLE = "Write a line [[workers]], and under it lines like cpus = 16 and gpus = 4."


class _ClusterFile(msgspec.Struct, forbid_unknown_fields=True):
    """The content of a --cluster file."""

    workers: list[WorkerKind]
    keep: bool = False  # the trace's own workers as well


@dataclass(slots=True)
class Cluster:
    """The workers of one run, with notes on what had to be assumed about them."""

    workers: list[tuple[Offer, WorkerOwnership]]  # what each offers, and whose it is
    notes: list[str] = field(default_factory=list)  # shown under the table

    @property
    def cpus(self) -> int:
        """All its CPUs, in thousandths. Workers that share their capacity count once."""
        capacities: dict[str, int] = {}
        for offer, _ in self.workers:
            capacities[offer.capacity] = max(offer.cpus, capacities.get(offer.capacity, 0))
        return sum(capacities.values())

    @property
    def gpus(self) -> int:
        """All its GPUs, in thousandths. A device that several workers offer counts once."""
        return WHOLE * len({gpu.uuid for offer, _ in self.workers for gpu in offer.gpus})

    def describe(self) -> str:
        """Say how many workers, CPUs and GPUs it has."""
        gpus = f" and {plural(amount(self.gpus), 'GPU')}" if self.gpus else ""
        return f"{plural(len(self.workers), 'worker')} with {plural(amount(self.cpus), 'CPU')}{gpus}"


def read(path: str | None, workload: Workload) -> Cluster:
    """Return the cluster that a --cluster file describes, or without a file the trace's own."""
    if path is None:
        name, given = workload.name, _ClusterFile([], keep=True)
    else:
        name, given = lines.name_of(path), _file(path)
    kinds, notes = given.workers, []
    if given.keep:
        kinds = [*(workload.workers or [_peak(workload)]), *kinds]
    if given.keep and not workload.workers:
        notes.append("The trace names no workers, so one stands in with the most that its jobs ever used at once.")
    with about(name):
        return Cluster(_workers(kinds, workload), notes)


def _file(path: str) -> _ClusterFile:
    """Read a --cluster file, which is either TOML or Alibaba's list of nodes."""
    name, rest = lines.name_of(path), lines.read(path)
    head = list(islice(rest, HEAD_LINES))
    if (at := lines.find_table(head, {"cpu_milli"})) is not None:
        return _ClusterFile(openb.read_nodes(name, head[at:], rest))
    numbered = dict([*head, *rest])
    try:
        table = tomllib.loads("\n".join(numbered.get(n, "") for n in range(1, max(numbered, default=0) + 1)))
        return msgspec.convert(table, _ClusterFile)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"{name} describes no cluster: {printable(str(error)[:200])}.\n{_EXAMPLE}") from None


def _peak(workload: Workload) -> WorkerKind:
    """Describe one worker with the most CPUs and GPUs that the trace's jobs ever used at once."""
    if not any(each.hosts or each.id for each in workload.arrivals):
        raise BadInput(f"{workload.name} names no workers. Give the list of nodes as --cluster.")
    if not any(each.waits for each in workload.arrivals):
        raise BadInput(f"{workload.name} has no column Start, by which to size the cluster. Add it, or give --cluster.")
    changes = []
    for each in workload.arrivals:
        request = each.task_config.request
        cpus = -(-each.total_cpus // len(each.seconds)) * WHOLE if each.total_cpus else request.cpus
        for wait, seconds in zip(each.waits, each.seconds, strict=False):
            changes += [(each.at + wait, cpus, request.gpus), (each.at + wait + seconds, -cpus, -request.gpus)]
    cpus = gpus = most_cpus = most_gpus = 0
    for _, more_cpus, more_gpus in sorted(changes):
        cpus, gpus = cpus + more_cpus, gpus + more_gpus
        most_cpus, most_gpus = max(most_cpus, cpus, more_cpus), max(most_gpus, gpus, more_gpus)
    return WorkerKind(name="pool", cpus=amount(most_cpus), gpus=-(-most_gpus // WHOLE))


def _workers(kinds: list[WorkerKind], workload: Workload) -> list[tuple[Offer, WorkerOwnership]]:
    """Expand each kind of worker into as many offers as its count says, and check the limits and names."""
    count, gpus = sum(each.count for each in kinds), sum(each.count * each.gpus for each in kinds)
    if not count:
        raise BadInput(f"there is no worker in it. {_EXAMPLE}")
    if count > MAX_SIMULATED_WORKERS or gpus > MAX_SIMULATED_GPUS:
        limits = f"{MAX_SIMULATED_WORKERS:,} workers or {MAX_SIMULATED_GPUS:,} GPUs"
        raise TooLarge(f"it is past the limit of {limits}. Describe a smaller cluster.")
    workers = []
    for number, kind in enumerate(kinds, 1):
        stem = kind.name or f"worker{number}"
        labels = {label: "yes" for label, models in workload.models.items() if _model(kind) in models}
        for nth in range(1, kind.count + 1):
            with about(f"worker {quoted(stem)}"):
                offer = _offer(kind, stem if kind.count == 1 else f"{stem}-{nth}", kind.labels | labels)
            workers.append((offer, WorkerOwnership(user=kind.user) if kind.user else ANYONES))
    name, times = Counter(offer.name for offer, _ in workers).most_common(1)[0]
    if times > 1:
        raise BadInput(f"{times} workers are named {quoted(name)}. Give each a name of its own.")
    return workers


def _model(kind: WorkerKind) -> str:
    """Return the GPU model of a kind of worker, or an empty string if it names none."""
    return kind.labels.get(openb.MODEL_LABEL, "")


def _offer(kind: WorkerKind, name: str, labels: dict[str, str]) -> Offer:
    """Return what one worker of this kind offers to the scheduler."""
    sizes = kind.gpu_mem if isinstance(kind.gpu_mem, list) else [kind.gpu_mem or "0B"] * kind.gpus
    ids = kind.gpu_ids or [f"{name}/{number}" for number in range(kind.gpus)]
    if not len(sizes) == len(set(ids)) == len(ids) == kind.gpus:
        raise BadInput(f"gpus is {kind.gpus}, and gpu_mem or gpu_ids lists another number. Give one for each GPU.")
    return Offer(
        name=name,
        host=kind.host or name,
        rack=kind.rack,
        labels=labels,
        capacity=kind.capacity or name,
        cpus=thousandths(kind.cpus),
        mem_bytes=parse_size(kind.mem) if kind.mem else MAX_SIZE_BYTES,
        gpus=tuple(
            Gpu(str(at), uuid, parse_size(size)) for at, (uuid, size) in enumerate(zip(ids, sizes, strict=True))
        ),
        tmp_bytes=parse_size(kind.tmp) if kind.tmp else 0,
        resources=resource_amounts(kind.resources),
        max_tasks=MAX_AMOUNT,
    )


class Divider:
    """Turns what another scheduler gave a job over several hosts into a request that fits this cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._sizes = Counter((each.cpus, each.mem_bytes, len(each.gpus) * WHOLE) for each, _ in cluster.workers)
        self._workers = len(cluster.workers)
        self._known: dict[tuple[ResourceRequest, int], ResourceRequest | None] = {}

    def divide(self, total: ResourceRequest, hosts: int) -> ResourceRequest | None:
        """Return the request for one of the equal parts of a job, or None if no number of parts fits.

        The job keeps as many parts as it had hosts, or gets more where those would be too large.
        """
        if (total, hosts) not in self._known:
            first = min(hosts, self._workers)
            requests = (_part(total, count) for count in (*range(first, self._workers + 1), *range(first - 1, 0, -1)))
            self._known[total, hosts] = next(filter(self._fits, requests), None)
        return self._known[total, hosts]

    def _fits(self, part: ResourceRequest) -> bool:
        """Whether the cluster has enough workers that are large enough for one part each."""
        return (part.nodes or 1) <= sum(
            count
            for (cpus, mem_bytes, gpus), count in self._sizes.items()
            if part.cpus <= cpus and part.mem_bytes <= mem_bytes and part.gpus <= gpus
        )


def _part(total: ResourceRequest, count: int) -> ResourceRequest:
    """Return the request for each of `count` equal parts that start together. CPUs and GPUs are rounded up."""
    if count == 1:
        return total
    gpus = -(-total.gpus // (count * WHOLE)) * WHOLE
    return replace(total, cpus=-(-total.cpus // count), mem_bytes=total.mem_bytes // count, gpus=gpus, nodes=count)
