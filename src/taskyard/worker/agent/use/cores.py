"""Decide which cores each task may run on.

A task that stays within its allocation is left alone. A greedy one is confined to cores of its own, and to those that
no other task needs. The kernel then moves the others to the cores that remain.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from taskyard.model.messages.wire import Key
from taskyard.model.messages.wire_use import Neighbours
from taskyard.model.units import WHOLE

K = TypeVar("K")


def lay_out(
    free: Sequence[int], greedy: Mapping[K, int], calm: int, neighbours: Neighbours
) -> dict[K, tuple[int, ...]]:
    """Return the cores of each greedy task, out of the `free` ones. Amounts are in thousandths of a CPU.

    The greedy tasks of all the machine's workers lie side by side from the first core on, and the last cores are
    kept for the calm ones. Where more is allocated than there are cores, all get less in proportion.
    """
    all_greedy, all_calm = sum(greedy.values()) + neighbours.demand.greedy, calm + neighbours.demand.calm
    count = len(free)
    total = max(all_greedy + all_calm, count * WHOLE)

    def cores_for(cpus: int) -> int:
        return -(-cpus * count // total)  # rounded up

    spare = range(cores_for(all_greedy), count - cores_for(all_calm))
    start, layout = neighbours.greedy_before, {}
    for key, cpus in sorted(greedy.items(), key=lambda each: each[1] % WHOLE != 0):  # whole ones straddle no core
        first = min(start * count // total, count - 1)
        own = range(first, min(max(cores_for(start + cpus), first + 1), count))
        layout[key] = tuple(sorted(free[at] for at in {*own, *spare}))
        start += cpus
    return layout


class Pins:
    """The cores that tasks with --pin have to themselves.

    Each is locked by binding an abstract socket, which the workers of other accounts see at once, and which ends with
    this process.
    """

    def __init__(self, cores: Sequence[int]) -> None:
        self._cores = cores  # all that this worker may use
        self.by_task: dict[Key, tuple[int, ...]] = {}
        self._locks: dict[Key, ExitStack] = {}

    def taken(self) -> tuple[int, ...]:
        """Return the cores of all of this worker's pinned tasks."""
        return tuple(sorted({core for cores in self.by_task.values() for core in cores}))

    def take(self, key: Key, cpus: int, store_id: str) -> tuple[int, ...]:
        """Choose a task's cores, highest first. On a worker that offers more CPUs than it has, they may be shared."""
        wanted = -(-cpus // WHOLE)
        locks = self._locks[key] = ExitStack()
        chosen: list[int] = []
        for core in reversed(self._cores):
            if len(chosen) < wanted:
                with suppress(OSError), ExitStack() as trial:
                    trial.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0taskyard {store_id} core {core}")
                    locks.push(trial.pop_all())
                    chosen.append(core)
        held = [core for cores in self.by_task.values() for core in cores]
        chosen += sorted((core for core in self._cores if core not in chosen), key=held.count)[: wanted - len(chosen)]
        self.by_task[key] = tuple(sorted(chosen))
        return self.by_task[key]

    def release(self, key: Key) -> None:
        """Free a task's cores."""
        del self.by_task[key]
        self._locks.pop(key).close()
