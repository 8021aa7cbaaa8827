"""What this worker offers, and how loaded its machine is."""

import os
import random
import re
import resource
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from taskyard import __version__
from taskyard.model.errors import BadInput
from taskyard.model.resources import DERIVED_PORTS, MASTER_PORTS, Load, Offer
from taskyard.model.text import printable
from taskyard.model.units import WHOLE
from taskyard.pickling import python_version
from taskyard.system import process_state
from taskyard.worker.host import delegation
from taskyard.worker.host.cgroups import Cgroups, memory_in_use, memory_limit_of
from taskyard.worker.host.gpus import OTHER_VENDORS, Gpus
from taskyard.worker.options import WorkerOptions

_DESCRIPTORS_OF_THE_AGENT = 40  # beside one for each keeper
_PORTS_TRIED = 8
_NVML_SECONDS = 5.0  # after this the worker starts without the GPUs that have not answered, and adds them later
_NVML_SECONDS_IN_A_POOL = 60.0  # a pool judges what its workers offer by those that have attached


class MemoryLeft(NamedTuple):
    """How far tasks are from running out of memory."""

    free_bytes: int  # including the file cache, and the swap space that they may still use
    total_bytes: int
    is_a_containers: bool = False  # the limit of a cgroup is nearer than the end of the machine's memory


class _MachineMemory(NamedTuple):
    """The memory of the whole machine, whatever control group the worker is in."""

    total_bytes: int
    available_bytes: int  # including the file cache
    free_swap_bytes: int


class Hardware:
    """Detects the resources that this worker offers to the server, and measures their load."""

    def __init__(self, options: WorkerOptions, supervisor_pid: int, root: Path = Path("/")) -> None:
        """Look at the machine. Tests pass another `root`."""
        self._cgroups = cgroups = Cgroups(root)
        self._proc = str(root / "proc")
        self._spool = options.spool
        name, host = options.name or "", options.host or socket.gethostname()
        cores = sorted(os.sched_getaffinity(0))
        cpus = max(min(len(cores) * WHOLE, cgroups.cpu_limit() or len(cores) * WHOLE), WHOLE)
        mem_bytes = _machine_memory(self._proc).total_bytes
        limit = cgroups.memory_limit()
        # The bytes and the folder of a control group that allows less than the machine has.
        self._memory_limit = limit if limit and limit[0] < mem_bytes else None
        given_a_size = options.cpus is not None or options.mem_bytes is not None
        # Workers with the same name for their capacity share it, so that one machine is not counted twice.
        core_mask = sum(1 << core for core in cores)
        capacity = f"worker {name}" if given_a_size else f"host {host} cores {core_mask:x}/{cpus}"
        self.gpus = _find_gpus(options, capacity)
        self._has_changed = False  # whether the GPUs of `offer` have changed since the worker started
        controllers = delegation.controllers(options.cgroup)
        self.offer = Offer(
            name=name,
            host=host,
            rack=options.rack or "",
            labels=options.labels,
            capacity=capacity,
            cpus=options.cpus or cpus,
            mem_bytes=options.mem_bytes or (self._memory_limit[0] if self._memory_limit else mem_bytes),
            gpus=self.gpus.found.gpus,
            resources=options.resources,
            tmp_bytes=_temporary_disk_bytes(),
            max_tasks=max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _DESCRIPTORS_OF_THE_AGENT, 1),
            python="" if options.shared_files else python_version(),
            version=__version__,
            directory="" if options.shared_files else printable(options.directory),
            pid=supervisor_pid,
            automatic=options.automatic,
            process=process_state.current() if options.shared_files else None,
            problem=self.gpus.found.problem,
            cpu_control="cgroup" if "cpu" in controllers else "affinity",
            memory_control="cgroup" if "memory" in controllers else "sampling",
        )

    def memory_left(self) -> MemoryLeft:
        """Measure the memory that is left. It is cheap enough to be called many times a second."""
        total_bytes, available_bytes, swap_bytes = _machine_memory(self._proc)
        left = MemoryLeft(available_bytes + swap_bytes, total_bytes)
        if self._memory_limit and (limit_bytes := memory_limit_of(group := self._memory_limit[1])):  # it may change
            swap_bytes = swap_bytes and int(min(swap_bytes, self._cgroups.swap_left()))
            free_bytes = limit_bytes - memory_in_use(group) + swap_bytes
            return min(left, MemoryLeft(free_bytes, limit_bytes, is_a_containers=True))
        return left

    def measure(self) -> Load:
        """Measure memory, disk, GPUs and free ports for a heartbeat.

        It also updates `offer` if the GPUs have changed.
        """
        total_bytes, available_bytes, _ = _machine_memory(self._proc)
        percent = round(100 * max(total_bytes - available_bytes, 0) / total_bytes, 1)
        if self._memory_limit:
            limit_bytes, group = self._memory_limit
            percent = max(percent, round(100 * memory_in_use(group) / limit_bytes, 1))
        disk = os.statvfs(self._spool)
        probes, found = self.gpus.measure(), self.gpus.found
        if (found.gpus, found.problem) != (self.offer.gpus, self.offer.problem):
            self.offer, self._has_changed = replace(self.offer, gpus=found.gpus, problem=found.problem), True
        faults = {uuid: fault for uuid, probe in probes.items() if (fault := probe.fault)}
        readings = {uuid: probe.value for uuid, probe in probes.items() if probe.value and uuid not in faults}
        return Load(
            memory_percent=percent,
            free_disk_bytes=disk.f_bavail * disk.f_frsize,
            gpu_used_bytes={uuid: each.used_bytes for uuid, each in readings.items() if each.used_bytes is not None},
            free_ports=_free_ports(),
            idle_gpus=tuple(uuid for uuid, each in readings.items() if each.has_processes is False),
            gpu_percent={uuid: each.percent for uuid, each in readings.items() if each.percent is not None},
            gpu_faults=faults,
            found=found if self._has_changed else None,
        )


def _temporary_disk_bytes() -> int:
    """Return the size of the file system that has this worker's temporary folder, or 0 if there is no such folder."""
    with suppress(OSError):
        disk = os.statvfs(os.environ.get("TMPDIR") or "/tmp")
        return disk.f_blocks * disk.f_frsize
    return 0


def _machine_memory(proc: str) -> _MachineMemory:
    """Read how much memory the whole machine has, and how much of it is left."""
    with open(f"{proc}/meminfo", "rb", buffering=0) as file:
        found = re.findall(rb"(MemTotal|MemAvailable|SwapFree): +(\d+)", file.read(8192))
    sizes = {name: int(size) * 1024 for name, size in found}
    available_bytes = sizes.get(b"MemAvailable", sizes[b"MemTotal"]) + _zfs_cache_bytes(proc)
    return _MachineMemory(sizes[b"MemTotal"], available_bytes, sizes.get(b"SwapFree", 0))


def _zfs_cache_bytes(proc: str) -> int:
    """Return how much of its file cache ZFS would give up. The kernel does not count that as available."""
    with suppress(OSError), open(f"{proc}/spl/kstat/zfs/arcstats", "rb") as file:
        sizes = dict(re.findall(rb"(?m)^(size|c_min) +\d+ +(\d+)", file.read()))
        return max(int(sizes.get(b"size", 0)) - int(sizes.get(b"c_min", 0)), 0)
    return 0


def _find_gpus(options: WorkerOptions, capacity: str) -> Gpus:
    """Search for the GPUs to offer. Raises BadInput if the given ids are wrong.

    The automatic worker is more lenient: it has the environment of whichever command started the server, and nobody
    would see it fail.
    """
    ignored = OTHER_VENDORS if options.automatic else ()
    gpus = Gpus(options.gpus, {name: value for name, value in os.environ.items() if name not in ignored}, capacity)
    gpus.search(_NVML_SECONDS_IN_A_POOL if options.pooled else _NVML_SECONDS)
    if gpus.refusal and not options.automatic:
        raise BadInput(gpus.refusal)
    return gpus


def _free_ports() -> tuple[int, ...]:
    """Return a few free ports for the rendezvous of multi-node jobs.

    They are drawn anew each time, so that trying them does not get in the way of a task that was just given one.
    """
    free = []
    for port in random.sample(range(DERIVED_PORTS.stop, MASTER_PORTS.stop), _PORTS_TRIED):
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            free.append(port)
    return tuple(free)
