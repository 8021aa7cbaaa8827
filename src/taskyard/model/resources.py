"""What a task asks for, and what a worker offers. CPUs, GPUs and named resources are in thousandths."""

import re
from typing import Annotated

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.process_state import ProcessState
from taskyard.model.text import plural, quoted
from taskyard.model.units import WHOLE, amount, format_size

# For the numbers that a worker sends. Any user can attach one, so none may overflow a column or be NaN.
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Finite = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]


class ResourceRequest(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Everything about a task that decides where it can run. Equal shapes are scheduled as one."""

    cpus: int = WHOLE
    mem_bytes: int = 0  # 0: none is charged, and there is no limit
    gpus: int = 0  # under one whole: a share of one GPU
    gpu_mem_bytes: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    on: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    prefer_hosts: tuple[str, ...] = ()
    prefer_racks: tuple[str, ...] = ()
    preemptible: bool = False
    nodes: int = 0  # --nodes: this many tasks start together, each on another worker
    undealt: bool = False  # a part of --total-cpus that has yet to be dealt its CPUs
    python: str = ""  # the minor version that a call's pickles need
    context: int = 0  # the job of the replicas that a call needs
    replica: str = ""  # the key of the context that the task loads
    queue: str = "default"  # the core fills it in from the job's plan
    user: str = ""  # likewise
    barred: tuple[str, ...] = ()  # workers on which the task or its job has failed; the core keeps it up to date

    @property
    def gpu_count(self) -> int:
        """How many devices the task touches."""
        return max(self.gpus // WHOLE, 1) if self.gpus or self.gpu_mem_bytes else 0

    def describe_gpus(self) -> str:
        size = format_size(self.gpu_mem_bytes)
        if not self.gpus:
            return f"{size} of GPU memory"
        count = plural(amount(self.gpus), "GPU") if self.gpus >= WHOLE else f"{amount(self.gpus)} of a GPU"
        return f"{count} with {size}" if self.gpu_mem_bytes else count

    def describe(self) -> str:
        parts = [plural(amount(self.cpus), "CPU")]
        if self.mem_bytes:
            parts.append(f"{format_size(self.mem_bytes)} of memory")
        if self.gpu_count:
            parts.append(self.describe_gpus())
        parts += [f"{amount(count)} {name}" for name, count in self.resources]
        return ", ".join(parts[:-1]) + " and " + parts[-1] if len(parts) > 1 else parts[0]


class TaskConfig(msgspec.Struct, frozen=True, omit_defaults=True, rename={"request": "shape"}):
    """What `update` and `retry` can change for some of a job's tasks."""

    request: ResourceRequest
    priority: int = 0
    time_limit_seconds: float | None = None
    by_admin: bool = False  # an admin set the priority, so it also counts against other users' tasks
    outlasts_seconds: float = 0.0  # a worker's end of life has cut it short, so it needs this much of the next one's
    failed_on: tuple[str, ...] = ()  # the workers of its latest attempts, which its retry avoids for a while
    not_launched_on: tuple[str, ...] = ()  # the workers that could not launch it

    @property
    def avoided(self) -> tuple[str, ...]:
        """The workers that a task with these terms is making a detour around."""
        return self.failed_on or self.not_launched_on


class Gpu(msgspec.Struct, frozen=True):
    id: str  # what a task finds in CUDA_VISIBLE_DEVICES
    uuid: str  # what the ledger charges; the same for every worker that sees this device
    mem_bytes: Natural = 0  # 0: unknown
    model: str = ""

    @property
    def is_slice(self) -> bool:
        """Whether it is a MIG slice, and not a whole GPU."""
        return self.uuid.startswith("MIG-")

    def share_for(self, request: ResourceRequest) -> int | None:
        """The thousandths of this device that a task of `shape` takes, or None if the device is too small."""
        if request.gpu_mem_bytes > self.mem_bytes:
            return None
        for_memory = -(-request.gpu_mem_bytes * WHOLE // self.mem_bytes) if request.gpu_mem_bytes else 0
        return min(max(request.gpus, for_memory), WHOLE)


class Offer(msgspec.Struct, frozen=True, kw_only=True, rename={"capacity": "room"}):
    """A worker as it describes itself."""

    name: str
    host: str
    rack: str = ""
    labels: dict[str, str] = {}
    capacity: str  # workers that name the same room share one account of CPUs, memory and named resources
    cpus: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    mem_bytes: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    gpus: tuple[Gpu, ...] = ()
    resources: dict[str, Natural] = {}
    max_tasks: int  # as many as its limit on open files allows
    python: str = ""  # set if it runs calls under its own interpreter, and not the submitter's
    pid: int = 0
    automatic: bool = False  # the one that a local server keeps beside it
    process: ProcessState | None = None  # its own, from which it gives tasks their submitter's
    problem: str = ""  # something that went wrong while it looked at its hardware


MASTER_PORTS = range(20_000, 30_000)  # below those that Linux hands out to outgoing connections


class FoundGpus(msgspec.Struct, frozen=True):
    """The `gpus` and the `problem` of an offer."""

    gpus: tuple[Gpu, ...] = ()
    problem: str = ""


class Load(msgspec.Struct, frozen=True):
    """What a worker measures on its machine, whoever causes it."""

    memory_percent: Finite
    free_disk_bytes: int
    gpu_used_bytes: dict[str, int] = {}  # by UUID
    free_ports: tuple[Annotated[int, msgspec.Meta(ge=MASTER_PORTS.start, lt=MASTER_PORTS.stop)], ...] = ()
    idle_gpus: tuple[str, ...] = ()  # the UUIDs of those that are known to have no compute process
    gpu_faults: dict[str, str] = {}  # by UUID: the error of each device that is lost or does not answer
    found: FoundGpus | None = None  # set once a GPU or NVML has answered that did not when the worker started


def check_name(name: str, kind: str) -> str:
    """For the names of workers and resources, which also name folders and stand in lists."""
    if not re.fullmatch(r"\w[\w@.:+-]*", name) or len(name.encode()) > 200:
        raise BadInput(f"{quoted(name)} cannot name a {kind}. Use up to 200 letters, digits and _ @ . : + -")
    return name
