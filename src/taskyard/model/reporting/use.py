"""What tasks really use, as the API reports it. Times are Unix seconds, and memory is in bytes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec.structs import astuple

if TYPE_CHECKING:
    from taskyard.model.messages.wire_use import Figures


class Use(msgspec.Struct, frozen=True, gc=False):
    """Measured use. While an attempt runs, these are its latest figures. Afterwards they are its means and peaks."""

    cpus: float | None = None  # cores kept busy
    mem_bytes: int | None = None  # without the file cache, and with each shared page counted once
    gpu_percent: float | None = None  # the mean load of its GPUs; None if it has none, or if they do not tell
    gpu_mem_bytes: int | None = None  # in use on its GPUs together


class Asked(msgspec.Struct, frozen=True, gc=False):
    """What was allocated, to set beside a `Use`."""

    cpus: float = 0
    mem_bytes: int = 0  # 0 without --mem
    gpus: float = 0
    gpu_mem_bytes: int = 0  # its shares of its GPUs' memory together; 0 if that is unknown


class UseSum:
    """Adds up what tasks use, and what they were allocated.

    The load of their GPUs is a mean, weighted by how many each holds. A task with a share of a GPU reports the whole
    device, so only that share of its memory is counted.
    """

    def __init__(self) -> None:
        self._cpus: list[float] = []
        self._sizes: list[int] = []
        self._gpu_sizes: list[float] = []
        self._gpus = self.busy_gpus = 0.0  # the GPUs whose load is known, and the sum of their loads as fractions
        self._asked: dict[Asked, int] = {}  # how many tasks have each

    def add(self, tasks: Iterable["Use | Figures"], asked: Asked) -> None:
        """Add tasks that were each allocated `asked`."""
        count = 0
        for use in tasks:
            count += 1
            if use.cpus is not None:
                self._cpus.append(use.cpus)
            if use.mem_bytes is not None:
                self._sizes.append(use.mem_bytes)
            if use.gpu_percent is not None:
                self._gpus += asked.gpus
                self.busy_gpus += asked.gpus * use.gpu_percent / 100
            if use.gpu_mem_bytes is not None:
                self._gpu_sizes.append(use.gpu_mem_bytes * min(asked.gpus, 1))
        self._asked[asked] = self._asked.get(asked, 0) + count

    def use(self) -> Use:
        """Return what the tasks use together."""
        return Use(
            cpus=round(sum(self._cpus), 3) if self._cpus else None,
            mem_bytes=sum(self._sizes) if self._sizes else None,
            gpu_percent=round(100 * self.busy_gpus / self._gpus, 1) if self._gpus else None,
            gpu_mem_bytes=int(sum(self._gpu_sizes)) if self._gpu_sizes else None,
        )

    def asked(self) -> Asked:
        """Return what the tasks were allocated together."""
        rows = ([value * count for value in astuple(asked)] for asked, count in self._asked.items())
        return Asked(*(round(sum(column), 3) for column in zip(*rows, strict=True)))


class RunningTask(msgspec.Struct, kw_only=True):
    """A running command, a runner that is busy with Python calls, or a replica."""

    job: int
    index: int  # of the task; for a runner, of the first call of its present batch
    name: str  # of the job
    user: str
    queue: str
    worker: str
    kind: Literal["command", "call", "replica"]
    seconds: float  # how long it has run
    asked: Asked
    usage: Use | None  # None until its worker has measured it, and while that worker is silent
    gpus: list[str]  # the ids of its devices
    idle_gpus: list[str]  # those of them that are flagged as idle
    so_far: Use | None = None  # its means and peaks since its attempt began
    paused: bool = False


class RunningQuery(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The filters for the list of running tasks."""

    job: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    user: str | None = None
    worker: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 500


class RunningPage(msgspec.Struct):
    """The running tasks: first those with idle GPUs, and then by job and index."""

    tasks: list[RunningTask]
    more: int  # how many others match


class UsePoint(msgspec.Struct, kw_only=True):
    """A job's use in one step of its history, added up over the tasks that ran. Memory is the peak, the rest means."""

    at: float  # when the step begins
    usage: Use
    asked: Asked


class UseHistory(msgspec.Struct):
    """A job's use over time, in at most 240 steps. They get longer as it runs, and unmeasured ones are left out."""

    step_seconds: float
    points: list[UsePoint]
