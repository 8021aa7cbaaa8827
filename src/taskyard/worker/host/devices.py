"""What the drivers of all vendors say about GPUs, and the interface that `Gpus` asks them through."""

from typing import Any, NamedTuple, Protocol

from taskyard.model.resources import Gpu

# By the index of each physical GPU: a rank for its connection to each other one, where higher is faster.
Links = dict[int, dict[int, int]]


class Device(NamedTuple):
    """Something that a task can be given: a whole GPU, or a MIG slice of one."""

    gpu: Gpu
    handle: Any  # the driver's, for `read`


class Card(NamedTuple):
    """One physical GPU."""

    model: str
    devices: list[Device]  # itself or, in MIG mode, its slices


class Reading(NamedTuple):
    """How a device is being used. None stands for what the driver cannot tell."""

    used_bytes: int | None
    has_processes: bool | None  # whether any program is computing on it
    percent: float | None = None  # for how much of the last moment it was computing

    @property
    def is_idle(self) -> bool:
        """Whether it is known to be doing nothing."""
        return self.has_processes is False if self.percent is None else self.percent == 0


class Driver(Protocol):
    """One vendor's GPUs. Any of these calls can block or raise, so they are made through probes."""

    def count_cards(self) -> int: ...
    def describe(self, index: int) -> Card: ...
    def links(self, count: int) -> Links: ...
    def read(self, handle: Any) -> Reading: ...
