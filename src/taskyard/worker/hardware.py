"""What this worker offers, and how loaded its machine is."""

import os
import random
import resource
import socket
from contextlib import suppress

import psutil

from taskyard.model.resources import MASTER_PORTS, Load, Offer
from taskyard.model.units import WHOLE
from taskyard.pickling import python_version
from taskyard.worker.cgroups import Cgroups, memory_in_use
from taskyard.worker.gpus import Gpus
from taskyard.worker.options import WorkerOptions

_DESCRIPTORS_OF_THE_AGENT = 40  # beside one for each keeper
_PORTS_TRIED = 8


class Hardware:
    def __init__(self, options: WorkerOptions, supervisor_pid: int, cgroups: Cgroups | None = None) -> None:
        cgroups = cgroups or Cgroups()
        self._spool = options.spool
        name, host = options.name or "", options.host or socket.gethostname()
        cores = sorted(os.sched_getaffinity(0))
        cpus = max(min(len(cores) * WHOLE, cgroups.cpu_limit() or len(cores) * WHOLE), WHOLE)
        mem_bytes = psutil.virtual_memory().total
        self._memory_limit = limit if (limit := cgroups.memory_limit()) and limit[0] < mem_bytes else None
        given_a_size = options.cpus is not None or options.mem_bytes is not None
        room = f"worker {name}" if given_a_size else f"host {host} cores {sum(1 << core for core in cores):x}/{cpus}"
        self.gpus = Gpus(options.gpus, os.environ, room)
        self.offer = Offer(
            name=name,
            host=host,
            rack=options.rack or "",
            labels=options.labels,
            room=room,
            cpus=options.cpus or cpus,
            mem_bytes=options.mem_bytes or (self._memory_limit[0] if self._memory_limit else mem_bytes),
            gpus=self.gpus.devices,
            resources=options.resources,
            max_tasks=max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _DESCRIPTORS_OF_THE_AGENT, 1),
            python="" if options.shared_files else python_version(),
            pid=supervisor_pid,
            automatic=options.automatic,
            problem=self.gpus.problem,
        )

    def measure(self) -> Load:
        percent = psutil.virtual_memory().percent  # what is not available, so file cache is not counted
        if self._memory_limit:
            limit_bytes, group = self._memory_limit
            percent = max(percent, round(100 * memory_in_use(group) / limit_bytes, 1))
        disk = os.statvfs(self._spool)
        return Load(percent, disk.f_bavail * disk.f_frsize, self.gpus.used_bytes(), _free_ports())


def _free_ports() -> tuple[int, ...]:
    """Drawn anew each time, so that the trial does not get in the way of a task that was just given one."""
    free = []
    for port in random.sample(MASTER_PORTS, _PORTS_TRIED):
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            free.append(port)
    return tuple(free)
