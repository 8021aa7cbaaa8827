"""What a task asks for, and what a worker offers. CPUs, GPUs and named resources are in thousandths."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.process_state import ProcessState
from taskyard.model.text import joined_with_and, plural, quoted
from taskyard.model.units import WHOLE, amount, format_size

# For the numbers that a worker sends. Any user can attach one, so none may overflow a column or be NaN.
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Finite = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]
# How a worker keeps its tasks to their CPUs, and to their memory.
CpuControl = Literal["cgroup", "affinity"]
MemoryControl = Literal["cgroup", "sampling"]


class ResourceRequest(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Everything about a task that decides where it can run. Tasks with equal requests are scheduled together."""

    cpus: int = WHOLE  # thousandths
    mem_bytes: int = 0  # 0: none is allocated, and there is no limit
    gpus: int = 0  # thousandths; less than a whole is a share of one GPU
    gpu_mem_bytes: int = 0  # on each of its GPUs
    resources: tuple[tuple[str, int], ...] = ()  # the name and thousandths of each named resource
    labels: tuple[tuple[str, str], ...] = ()  # what its worker must have; see `has_labels`
    tmp_bytes: int = 0  # the least size of its worker's temporary disk; none of it is allocated
    on: tuple[str, ...] = ()  # it runs only on these workers; empty allows any
    avoid: tuple[str, ...] = ()  # it never runs on these workers
    prefer_hosts: tuple[str, ...] = ()
    prefer_racks: tuple[str, ...] = ()
    preemptible: bool = False
    nodes: int = 0  # --nodes: this many tasks start together, each on a different worker
    # It is a part of a --total-cpus job whose number of CPUs is not decided yet.
    is_unsized: bool = msgspec.field(default=False, name="undealt")
    python: str = ""  # the version of Python that a call's pickles need, such as 3.12
    context: int = 0  # the id of the job whose replicas a call needs
    replica: str = ""  # for a replica: the key of the context that it loads
    queue: str = "default"  # the core fills in this and `user` from the job's configuration
    user: str = ""
    barred: tuple[str, ...] = ()  # workers on which the task or its job has failed; the core keeps it up to date

    @property
    def gpu_count(self) -> int:
        """The number of devices that the task uses, wholly or in part."""
        return max(self.gpus // WHOLE, 1) if self.gpus or self.gpu_mem_bytes else 0

    def describe_gpus(self) -> str:
        """Describe the GPUs that are asked for, as in "2 GPUs with 16G"."""
        size = format_size(self.gpu_mem_bytes)
        if not self.gpus:
            return f"{size} of GPU memory"
        count = plural(amount(self.gpus), "GPU") if self.gpus >= WHOLE else f"{amount(self.gpus)} of a GPU"
        return f"{count} with {size}" if self.gpu_mem_bytes else count

    def describe(self) -> str:
        """Describe the amounts that are asked for, as in "4 CPUs and 8G of memory"."""
        parts = [plural(amount(self.cpus), "CPU")]
        if self.mem_bytes:
            parts.append(f"{format_size(self.mem_bytes)} of memory")
        if self.gpu_count:
            parts.append(self.describe_gpus())
        parts += [f"{amount(count)} {name}" for name, count in self.resources]
        return joined_with_and(parts)


class TaskConfig(msgspec.Struct, frozen=True, omit_defaults=True, rename={"request": "shape"}):
    """A task's request, priority and time limit. `update` and `retry` can change them for some of a job's tasks."""

    request: ResourceRequest
    priority: int = 0  # higher goes first
    time_limit_seconds: float | None = None
    by_admin: bool = False  # an admin set the priority, so it also counts against other users' tasks
    # The end of a worker's lifetime has cut the task short, so its next worker must have this much time left.
    outlasts_seconds: float = 0.0
    failed_on: tuple[str, ...] = ()  # the workers of its latest attempts, which its retry avoids for a while
    not_launched_on: tuple[str, ...] = ()  # the workers that could not launch it

    @property
    def avoided(self) -> tuple[str, ...]:
        """The workers that the task avoids for now, because it failed or could not be launched there."""
        return self.failed_on or self.not_launched_on


class Gpu(msgspec.Struct, frozen=True):
    """One GPU or MIG slice of a worker."""

    id: str  # what a task finds in CUDA_VISIBLE_DEVICES
    uuid: str  # identifies it in the ledger; the same for every worker that sees this device
    mem_bytes: Natural = 0  # 0: unknown
    model: str = ""
    # The UUID of each other GPU of its machine, with a rank for the connection to it, where higher is faster.
    links: tuple[tuple[str, Natural], ...] = ()

    @property
    def is_slice(self) -> bool:
        """Whether it is a MIG slice, and not a whole GPU."""
        return self.uuid.startswith("MIG-")

    def share_for(self, request: ResourceRequest) -> int | None:
        """Return how many thousandths of this device the request takes, or None if the device is too small."""
        if request.gpu_mem_bytes > self.mem_bytes:
            return None
        for_memory = -(-request.gpu_mem_bytes * WHOLE // self.mem_bytes) if request.gpu_mem_bytes else 0
        return min(max(request.gpus, for_memory), WHOLE)


class Offer(msgspec.Struct, frozen=True, kw_only=True, rename={"capacity": "room"}):
    """A worker's identity and resources, as it reports them."""

    name: str
    host: str
    rack: str = ""
    labels: dict[str, str] = {}
    capacity: str  # workers that give the same name here share their CPUs, memory and named resources
    cpus: Annotated[int, msgspec.Meta(ge=1, le=2**62)]  # thousandths
    mem_bytes: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    gpus: tuple[Gpu, ...] = ()
    resources: dict[str, Natural] = {}  # thousandths of each named resource
    tmp_bytes: Natural = 0  # the size of the file system that has its temporary folder; 0 if unknown
    max_tasks: int  # how many tasks its limit on open files allows at once
    python: str = ""  # its own version, if it runs calls under its own interpreter and not the submitter's
    version: Annotated[str, msgspec.Meta(max_length=64)] = ""  # of Taskyard; empty before 0.2
    directory: str = ""  # where its tasks start by default, if it does not have their submitters' files
    pid: int = 0
    automatic: bool = False  # it is the worker that a local server starts by itself
    process: ProcessState | None = None  # its own priorities and limits, which bound those that it can give tasks
    problem: str = ""  # what went wrong while it detected its hardware
    cpu_control: CpuControl | None = None  # None for a worker of release 0.1.0, as is `memory_control`
    memory_control: MemoryControl | None = None


MASTER_PORTS = range(20_000, 30_000)  # for --nodes jobs; below those that Linux uses for outgoing connections
DERIVED_PORTS = range(15_000, 25_000)  # those that PyTorch Lightning derives from the id of one of Slurm's jobs
SPARE_PORTS = range(10_000, 15_000)  # for such a job's MASTER_PORT, if another on its host has derived the same
SPARE_PORT_VARIABLE = "TASKYARD_SPARE_PORT"  # repeats that MASTER_PORT, to show that it is not the user's choice


class FoundGpus(msgspec.Struct, frozen=True):
    """The result of detecting GPUs, which replaces `gpus` and `problem` in a worker's offer."""

    gpus: tuple[Gpu, ...] = ()
    problem: str = ""


class Load(msgspec.Struct, frozen=True):
    """What a worker measures on its machine, including use by other programs."""

    memory_percent: Finite  # of the machine's memory in use
    free_disk_bytes: int
    gpu_used_bytes: dict[str, int] = {}  # memory in use, by UUID
    # Candidates for the MASTER_PORT of a --nodes job.
    free_ports: tuple[Annotated[int, msgspec.Meta(ge=MASTER_PORTS.start, lt=MASTER_PORTS.stop)], ...] = ()
    idle_gpus: tuple[str, ...] = ()  # the UUIDs of the GPUs that are known to have no compute process
    gpu_faults: dict[str, str] = {}  # by UUID: the error of each device that is lost or does not answer
    # By job: what the worker is making ready for it, such as "building its environment".
    preparing: dict[int, Annotated[str, msgspec.Meta(pattern=r"^[ -~]{1,80}\Z")]] = {}
    gpu_percent: dict[str, Finite] = {}  # how busy each GPU is, by UUID
    found: FoundGpus | None = None  # set once a GPU or NVML has answered that did not when the worker started


def label_choices(key: str, value: str) -> list[list[tuple[str, str]]]:
    """Return the sets of labels of which any one meets a wanted label, whose value may be a choice such as `a100|h100`.

    A choice may have a key of its own, and several labels, as in `gpu=a100|gpu=t4&disk=ssd`.
    """
    if "|" not in value:
        return [[(key, value)]]
    choices = ([part.partition("=") for part in choice.split("&")] for choice in f"{key}={value}".split("|"))
    return [[(first, rest) if equals else (key, first) for first, equals, rest in choice] for choice in choices]


def has_labels(offered: Mapping[str, str], wanted: Iterable[tuple[str, str]]) -> bool:
    """Return whether a worker's labels meet all of the wanted ones."""
    for key, value in wanted:
        if offered.get(key) == value:
            continue
        if "|" not in value or not any(offered.items() >= set(choice) for choice in label_choices(key, value)):
            return False
    return True


def check_name(name: str, kind: str) -> str:
    """Return the name of a worker, user or resource, or raise BadInput if it is not valid.

    These names are restricted because they also name folders, and appear in lists.
    """
    if not re.fullmatch(r"\w[\w@.:+-]*", name) or len(name.encode()) > 200:
        raise BadInput(f"{quoted(name)} cannot name a {kind}. Use up to 200 letters, digits and _ @ . : + -")
    return name
