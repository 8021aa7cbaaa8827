"""Keep a keeper's task to its CPUs and memory, with a cgroup where the worker has one, and without where it has not."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from taskyard.model.states import Cause
from taskyard.model.units import WHOLE, format_size
from taskyard.worker.host import delegation, tree
from taskyard.worker.keeper.memory import MemoryWatch
from taskyard.worker.keeper.messages import Launch
from taskyard.worker.options import WorkerOptions, say

# The kernel balances its cores only roughly, so with equal weights a greedy task still takes a tenth of a neighbour's.
_WEIGHT_OF_A_CPU, _WEIGHT_OF_A_GREEDY_CPU, _MOST_WEIGHT = 50, 5, 10_000
_MOST_ROUNDS = 3  # over a tree that forks while it is being moved
_TOO_SHORT_SECONDS = 0.02  # for a task to have been killed for memory and still succeed


class Breach(NamedTuple):
    """Why a task must be stopped, or was killed by the kernel."""

    cause: Cause
    detail: str


class Confinement:
    """Confines a keeper's attempts, one after another, by CPU affinity and by sampling their memory.

    For each attempt, call `prepare` before its first process starts, `seal` right after, and `release` at its end.
    """

    def __init__(self) -> None:
        self._all_cores = frozenset(os.sched_getaffinity(0))
        self._cores: tuple[int, ...] = ()  # of this process and its tree; empty for all
        self._earlier: tuple[int, ...] = ()  # the same before the last move
        self._moved: dict[int, tuple[frozenset[int], frozenset[int]]] = {}  # each thread's mask, and its own choice
        self.memory = MemoryWatch(0)  # of the present attempt

    def prepare(self, launch: Launch) -> None:
        """Take on what the task is to inherit."""
        self.memory = MemoryWatch(launch.mem_bytes)
        if launch.cores != self._cores:
            self.set_cores(launch.cores)
        self._earlier, self._moved = self._cores, {}

    def seal(self, launch: Launch) -> None:
        """Put on the limits that must not apply to the keeper itself."""

    def enter(self) -> None:
        """Put a newly forked child of the keeper under the present attempt's limits."""

    def give_way(self, launch: Launch) -> None:
        """Let tasks that stay within their CPUs go before this one. Without weights, `set_cores` sees to that."""

    def check(self) -> Breach | None:
        """Return why the task must be stopped, after a sample of its memory."""
        if not self.memory.exceeded:
            return None
        used, limit = format_size(self.memory.peak_bytes), format_size(self.memory.limit_bytes)
        return Breach(Cause.MEMORY_LIMIT, f"it used {used} of memory, past its --mem limit of {limit}")

    def release(self, launch: Launch, *, has_failed: bool) -> Breach | None:
        """Lift the limits. If the task has failed because the kernel killed it for memory, return that."""
        return None

    def set_cores(self, cores: tuple[int, ...]) -> None:
        """Move every thread of this keeper's tree to these cores, or to those of them that it has chosen for itself.

        A thread that was forked during the last move has the mask from before that, and is brought along now.
        """
        allowed = frozenset(cores) or self._all_cores
        chosen_by_mask = dict(self._moved.values())  # for the threads that are new
        chosen_by_mask |= {frozenset(each) or self._all_cores: self._all_cores for each in (self._earlier, self._cores)}
        self._earlier, self._cores = self._cores, cores
        before, self._moved = self._moved, {}
        for _ in range(_MOST_ROUNDS):
            threads = {thread for pid in tree.with_descendants([os.getpid()]) for thread in tree.threads(pid)}
            threads -= self._moved.keys()
            for thread in threads:
                with suppress(OSError):  # it has ended, or belongs to another account
                    own = frozenset(os.sched_getaffinity(thread))
                    given, chosen = before.get(thread, (own, chosen_by_mask.get(own, own)))
                    chosen = chosen if own == given else own
                    mask = chosen & allowed or allowed
                    self._moved[thread] = mask, chosen
                    os.sched_setaffinity(thread, mask)
            chosen_by_mask |= dict(self._moved.values()) | {allowed: self._all_cores}
            if len(threads) <= 1:
                break


class CgroupConfinement(Confinement):
    """Also gives the attempts a cgroup, whose weight is their CPUs and whose memory limit is their --mem.

    The keeper stays in that cgroup, so that a launch costs nothing. It steps out while there is a limit, or the kernel
    might kill it too. The files are opened at once, since a root worker's keeper may not open them later.
    """

    def __init__(self, parent: str) -> None:
        super().__init__()
        folder = f"{parent}/{delegation.KEEPER_PREFIX}{os.getpid()}"
        os.makedirs(folder, exist_ok=True)
        self._outside = os.open(f"{parent}/{delegation.OWN_LEAF}/cgroup.procs", os.O_WRONLY)
        self._files: dict[str, int] = {}  # a descriptor for each that this kernel and these controllers have
        for name in ("cgroup.procs", "cpu.weight", "memory.max", "memory.swap.max", "memory.oom.group"):
            with suppress(FileNotFoundError):
                self._files[name] = os.open(f"{folder}/{name}", os.O_WRONLY)
        for name in ("memory.events", "memory.stat"):
            with suppress(FileNotFoundError):
                self._files[name] = os.open(f"{folder}/{name}", os.O_RDONLY)
        self._is_inside = self._is_limited = False  # whether the keeper is in the cgroup, and whether that has a limit
        self._weight = self._leftover_bytes = 0
        self._began = 0.0  # when the present attempt did, by the monotonic clock
        self._events = self._read("memory.events")  # as of the last attempt's end

    def prepare(self, launch: Launch) -> None:
        super().prepare(launch)
        self._began = time.monotonic()
        self._weigh(launch, _WEIGHT_OF_A_CPU)
        if launch.mem_bytes:  # an earlier task's files in /dev/shm are still charged here
            stat = self._read("memory.stat")
            self._leftover_bytes = stat.get(b"shmem", 0) + stat.get(b"anon", 0)
        if not self._is_inside:
            self._is_inside = self._write("cgroup.procs", 0)

    def give_way(self, launch: Launch) -> None:
        self._weigh(launch, _WEIGHT_OF_A_GREEDY_CPU)

    def _weigh(self, launch: Launch, weight_of_a_cpu: int) -> None:
        """Set the cgroup's weight. A replica has no CPUs of its own, and its calls usually have one."""
        weight = min(max((launch.cpus or WHOLE) * weight_of_a_cpu // WHOLE, 1), _MOST_WEIGHT)
        if weight != self._weight:
            self._weight = weight
            self._write("cpu.weight", weight)

    def seal(self, launch: Launch) -> None:
        if not (launch.mem_bytes and self._is_inside and "memory.max" in self._files):
            return
        with suppress(OSError):  # the limit is then enforced by sampling
            os.write(self._outside, b"0")
            self._is_inside = False
            self._write("memory.oom.group", 1)
            self._write("memory.swap.max", 0)
            self._is_limited = True
            if self._write("memory.max", launch.mem_bytes + self._leftover_bytes):
                self.memory.limit_bytes = 0

    def enter(self) -> None:
        self._write("cgroup.procs", 0)

    def release(self, launch: Launch, *, has_failed: bool) -> Breach | None:
        if self._is_limited:
            self._is_limited = False
            for name, value in (("memory.max", "max"), ("memory.swap.max", "max"), ("memory.oom.group", 0)):
                self._write(name, value)
        if not has_failed and time.monotonic() - self._began < _TOO_SHORT_SECONDS:
            return None
        before, self._events = self._events, self._read("memory.events")
        if not has_failed or self._events.get(b"oom_kill") == before.get(b"oom_kill"):
            return None
        if self._events.get(b"oom") == before.get(b"oom"):
            return Breach(Cause.OUT_OF_MEMORY, "its machine ran out of memory, and the kernel killed it")
        self.memory.peak_bytes = max(self.memory.peak_bytes, launch.mem_bytes)
        limit = format_size(launch.mem_bytes)
        return Breach(Cause.MEMORY_LIMIT, f"it reached its --mem limit of {limit}, and the kernel killed it")

    def _write(self, name: str, value: int | str) -> bool:
        """Write to one of the cgroup's files if it has that, and return whether it worked."""
        try:
            return name in self._files and os.write(self._files[name], str(value).encode()) > 0
        except OSError as error:
            say(f"cannot set {name} of a task's cgroup: {error.strerror}")
            return False

    def _read(self, name: str) -> dict[bytes, int]:
        """Return the counters in one of the cgroup's files, of which there are none without the memory controller."""
        words = os.pread(self._files[name], 8192, 0).split() if name in self._files else []
        return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def confinement_for(options: WorkerOptions) -> Confinement:
    """Return the best confinement that a new keeper can have."""
    if options.cgroup:
        try:
            return CgroupConfinement(options.cgroup)
        except OSError as error:
            say(f"cannot make a cgroup for a task: {error}")
    return Confinement()
