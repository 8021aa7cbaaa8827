"""The messages between server and worker about live use. None of them is acknowledged, saved or sent again."""

from typing import Annotated

import msgspec

from taskyard.model.resources import Finite, Natural

Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]
_Cpus = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Figures(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The fields of `Use`, with the bounds that a worker's word needs."""

    cpus: _Cpus | None = None
    mem_bytes: _Bytes | None = None
    gpu_percent: Percent | None = None
    gpu_mem_bytes: _Bytes | None = None


class Sample(msgspec.Struct, array_like=True, gc=False):
    """What one command, replica or runner uses."""

    key: tuple[int, Natural]  # of its attempt; for a runner, of the first call of its latest batch
    job: int
    now: Figures
    so_far: Figures  # its means and peaks since the attempt began
    idle_seconds: dict[str, Finite] = {}  # for how long each of its idle GPUs has been so, by id


class CpuDemand(msgspec.Struct, array_like=True, frozen=True):
    """The CPUs that are allocated to tasks which are not asleep, in thousandths."""

    calm: Natural = 0  # to those that stay within their allocation
    greedy: Natural = 0  # to those that would use more
    pinned: tuple[Natural, ...] = ()  # the numbers of the cores that tasks with --pin have, asleep or not
    bound: tuple[Natural, ...] = ()  # those to which calm tasks have bound themselves, while any task is greedy


class UseReport(msgspec.Struct, tag=True):
    """From a worker: what its tasks use now. It comes every few seconds while any task runs."""

    machine: str  # equal for workers that run under one kernel
    cores: str  # equal for those of them that run on the same cores
    demand: CpuDemand
    samples: list[Sample]
    excess_bytes: _Bytes = 0  # how far past its --mem, or past nothing without one, its largest such task is


class Neighbours(msgspec.Struct, tag=True, frozen=True):
    """To a worker: what the other workers on its machine need."""

    count: int = 0  # how many there are
    demand: CpuDemand = CpuDemand()  # the sum over those that run on its cores
    greedy_before: int = 0  # the part of `demand.greedy` that gets lower cores than this worker's greedy tasks
    excess_bytes: int = 0  # the largest that any of them has reported


class WarnTask(msgspec.Struct, tag=True):
    """To a worker: write this line to a running command's stderr."""

    key: tuple[int, int]
    text: str
