"""Measure the CPU time and GPU use of one keeper's process tree, cheaply enough to do that for hundreds of them."""

import os
import time
from collections import deque
from collections.abc import Mapping

from taskyard.model.messages.wire import Ended
from taskyard.model.messages.wire_use import Figures
from taskyard.model.units import WHOLE
from taskyard.worker.host import tree
from taskyard.worker.host.devices import Reading
from taskyard.worker.keeper.memory import share_bytes
from taskyard.worker.keeper.messages import Launched, Measured

_TICKS_PER_SECOND, _PAGE_BYTES = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_WINDOW_SECONDS = 2.0  # over which the present use of CPUs is averaged
_LEAST_WINDOW_SECONDS = 0.3  # the kernel counts in hundredths of a second
_ASLEEP_BELOW_CPUS, _ASLEEP_AFTER_SECONDS = 0.02, 3.0
_LASTING_SCANS = 3
_NOTABLE_CHANGE = 0.02  # of the resident pages


def is_over(used_cpus: float, allocated: int) -> bool:
    """Return whether this use is clearly more than an allocation, which is in thousandths."""
    return used_cpus > 1.1 * allocated / WHOLE + 0.05


class GpuTally:
    """What has been seen of one attempt's GPUs."""

    def __init__(self, began: float) -> None:
        self._began = began  # by the monotonic clock, like all times here
        self._busy_at: dict[str, float] = {}  # when each was last seen at work, by id
        self._used_bytes: dict[str, int | None] = {}  # the last reading of each
        self._readings, self._percent_sum = 0, 0.0  # for the mean
        self.percent: float | None = None  # the latest mean over the devices
        self.mem_bytes: int | None = None  # the latest sum
        self.peak_bytes: int | None = None
        self.idle_seconds: dict[str, float] = {}  # of those that are idle, by id

    @property
    def mean_percent(self) -> float | None:
        return round(self._percent_sum / self._readings, 1) if self._readings else None

    def add(self, ids: tuple[str, ...], readings: Mapping[str, Reading], now: float) -> None:
        """Take in the latest readings. A device that does not answer, or whose memory changes, is not idle."""
        self.idle_seconds = {}
        for gpu in ids:
            reading = readings.get(gpu)
            if reading and reading.is_idle and self._used_bytes.get(gpu, reading.used_bytes) == reading.used_bytes:
                self.idle_seconds[gpu] = round(now - self._busy_at.get(gpu, self._began), 1)
            else:
                self._busy_at[gpu] = now
            self._used_bytes[gpu] = reading.used_bytes if reading else None
        loads = [load for gpu in ids if gpu in readings and (load := readings[gpu].percent) is not None]
        sizes = [size for gpu in ids if (size := self._used_bytes[gpu]) is not None]
        self.percent = round(sum(loads) / len(loads), 1) if loads else None
        self.mem_bytes = sum(sizes) if sizes else None
        if self.percent is not None:
            self._readings += 1
            self._percent_sum += self.percent
        if self.mem_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, self.mem_bytes)


class Meter:
    """Follows one command, replica or runner. The exact size of its memory comes from its keeper, when asked for."""

    def __init__(self, launched: Launched, limit_bytes: int, *, is_replica: bool = False) -> None:
        self._keeper_pid, began = launched.keeper_pid, launched.began
        self.limit_bytes = limit_bytes  # its --mem, or 0
        self._is_replica = is_replica  # if so, its GPUs stay its own from call to call
        self.pids: list[int] = []  # its processes, as of the last scan
        # Recent scans: when, by the monotonic clock, and the CPU seconds of all that its keeper has run.
        self._points = deque([(began, launched.earlier_cpu_seconds)])
        self._origin = self._points[0]  # the same for the start of the attempt, or of its present long call
        self._awake_at = began  # when it was last seen to want a CPU
        self._runnable = deque([0], maxlen=_LASTING_SCANS)  # how many of its processes wanted a CPU, in each
        self._pages = self._faults = 0  # resident pages and page faults, as of the last scan
        self._measured_pages = self._measured_faults = 0  # the same when the keeper was last asked to measure
        self._measured: Measured | None = None  # the keeper's last answer
        self._peak_bytes: int | None = None  # the highest of its answers since the origin
        self.gpus = GpuTally(began)
        self.is_greedy = False  # it has used or wanted more CPUs than it was allocated
        self.is_expendable = False  # the kernel has been told to kill it before the worker

    def scan(self, now: float) -> None:
        """Read the counters of all its processes, parents first, so that one that ends meanwhile never counts twice."""
        ticks = self._pages = self._faults = 0
        pids, runnable = [self._keeper_pid], 0
        for pid in pids:
            if len(fields := tree.stat(pid)) < 22:
                continue
            ticks += int(fields[13]) + int(fields[14])  # of the children that it has waited for
            if pid != self._keeper_pid:
                ticks += int(fields[11]) + int(fields[12])
                self._faults += int(fields[7])
                self._pages += int(fields[21])
                runnable += fields[0] == b"R"
            pids += tree.children(pid, has_one_thread=fields[17] == b"1")
        self.pids = pids[1:]
        points = self._points
        before_at, before = points[-1]
        seconds = max(ticks / _TICKS_PER_SECOND, before)
        self._runnable.append(runnable)
        if runnable or seconds - before > _ASLEEP_BELOW_CPUS * (now - before_at):
            self._awake_at = now
        points.append((now, seconds))
        while len(points) > 2 and now - points[1][0] >= _WINDOW_SECONDS:
            points.popleft()

    @property
    def cpus(self) -> float | None:
        """The cores that it has kept busy lately, or None if it is too young to tell."""
        return self._rate_since(*self._points[0])

    @property
    def runnable(self) -> int:
        """How many of its processes have wanted a CPU in all of the last few scans, whether or not they got one."""
        return min(self._runnable)

    def _rate_since(self, then: float, cpu_seconds: float) -> float | None:
        now, total = self._points[-1]
        return round((total - cpu_seconds) / (now - then), 3) if now - then >= _LEAST_WINDOW_SECONDS else None

    def is_awake(self, now: float) -> bool:
        """Return whether it has lately wanted a CPU. Others may use the cores of a task that has not."""
        return now - self._awake_at < _ASLEEP_AFTER_SECONDS

    def take_memory_change(self) -> bool:
        """Return whether its memory may have changed enough, since this last said so, to be worth measuring."""
        moved = max(abs(self._pages - self._measured_pages), abs(self._faults - self._measured_faults))
        is_near_limit = 0 < self.limit_bytes * 0.9 < self._pages * _PAGE_BYTES
        if moved <= (0 if is_near_limit else _NOTABLE_CHANGE * self._pages):
            return False
        self._measured_pages, self._measured_faults = self._pages, self._faults
        return True

    def note(self, measured: Measured) -> None:
        """Take in the keeper's measurement of its memory."""
        self._measured = measured
        self._peak_bytes = max(self._peak_bytes or 0, measured.mem_bytes)

    def estimate_bytes(self) -> int:
        """Return its memory at this moment, without the wait for an exact measurement."""
        counted = sum(map(tree.private_bytes, self.pids))
        shared = self._measured.counted_bytes - self._measured.mem_bytes if self._measured else 0
        return counted - shared if counted > shared else min(counted, self.now.mem_bytes or 0)

    def confirm_bytes(self) -> int:
        """Return memory that it surely has. The estimate counts a page again for each process that was just forked."""
        sizes = {pid: tree.private_bytes(pid) for pid in self.pids}
        if (largest := max(sizes.values(), default=0)) >= 0.9 * sum(sizes.values()):
            return largest  # which spares a walk of every page, when there is no time to lose
        return sum(size if (share := share_bytes(pid)) is None else share for pid, size in sizes.items())

    @property
    def now(self) -> Figures:
        """Its present use."""
        mem_bytes = self._measured.mem_bytes if self._measured else None
        return Figures(self.cpus, mem_bytes, self.gpus.percent, self.gpus.mem_bytes)

    @property
    def so_far(self) -> Figures:
        """Its means and peaks since the attempt, or its present long call, began."""
        return Figures(self._rate_since(*self._origin), self._peak_bytes, self.gpus.mean_percent, self.gpus.peak_bytes)

    def begin_call(self) -> None:
        """Count from now on for the call that this runner has, which has turned out to be a long one."""
        self.scan(time.monotonic())
        self._origin, self._peak_bytes = self._points[-1], self.now.mem_bytes
        if not self._is_replica:
            self.gpus = GpuTally(self._origin[0])

    def end_call(self, end: Ended) -> None:
        """Put what a long call has used into its end."""
        self.scan(time.monotonic())
        if (cpus := self._rate_since(*self._origin)) is not None:
            end.cpu_seconds = cpus * end.seconds
        end.peak_mem_bytes = end.peak_mem_bytes or self._peak_bytes
        self.add_gpu_use(end)

    def add_gpu_use(self, end: Ended) -> None:
        end.gpu_percent, end.peak_gpu_mem_bytes = self.gpus.mean_percent, self.gpus.peak_bytes
