"""Stop the task that is furthest past its memory request, just before the machine or the container runs out.

The kernel would act only after minutes of thrashing, and might choose the worker, the server or an innocent task.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from taskyard.model.messages.wire import Key
from taskyard.model.messages.wire_use import Neighbours
from taskyard.model.units import format_size
from taskyard.worker.agent.use.meter import Meter
from taskyard.worker.host.hardware import MemoryLeft

_MIB = 2**20
_FASTEST_BYTES_PER_SECOND = 8 * 2**30  # at which tasks are expected to fill the memory
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0  # between two checks
_TIGHT = 0.25  # with less than this part of the memory left, the kernel is told whom to kill first
_NEWS_SECONDS = 1.0  # the longest that it waits to hear of a larger task from another worker
_DYING_SECONDS = 30.0  # for which no other task is chosen while the last one frees its memory


def reserve_bytes(total_bytes: int) -> int:
    """Return how little memory must be left for a task to be stopped: 3%, from 100M to 2G, and at most a tenth."""
    return int(min(max(0.03 * total_bytes, 100 * _MIB), 2048 * _MIB, total_bytes / 10))


class MemoryGuard:
    """Watches how much memory is left, more often the less that is."""

    def __init__(
        self, meters: Mapping[Key, Meter], measure: Callable[[], MemoryLeft], stop: Callable[[Key, str], None]
    ) -> None:
        """`stop` kills the tree of one of the `meters` at once, with a reason for its owner."""
        self._meters, self._measure, self._stop = meters, measure, stop
        self._short_since: float | None = None  # since when less than the reserve is left, by the monotonic clock
        self.excess_bytes = 0  # during a shortage: how far past its request the task that it would stop is
        self._victim: tuple[Key, float] | None = None  # the task that was stopped last, and when

    def check(self, neighbours: Neighbours) -> float:
        """Stop a task if memory is about to run out. Return the seconds until the next check."""
        began, left = time.monotonic(), self._measure()
        reserve = reserve_bytes(left.total_bytes)
        if left.free_bytes < _TIGHT * left.total_bytes:
            self._mark_expendable(began)
        if left.free_bytes >= reserve:
            self._short_since, self.excess_bytes = None, 0
        elif not (self._victim and self._victim[0] in self._meters and began - self._victim[1] < _DYING_SECONDS):
            self._short_since = self._short_since or began
            self._relieve(left, began - self._short_since, Neighbours() if left.is_a_containers else neighbours)
        seconds = min((left.free_bytes - reserve) / _FASTEST_BYTES_PER_SECOND, _LONGEST_SECONDS)
        return max(seconds, _SHORTEST_SECONDS, min(20 * (time.monotonic() - began), _LONGEST_SECONDS))

    def _relieve(self, left: MemoryLeft, waited_seconds: float, neighbours: Neighbours) -> None:
        """Stop the task that is furthest past its request, unless stopping such tasks could not end the shortage.

        Every worker on the machine sees the same shortage, and leaves it to any other that has a larger such task. It
        waits a moment for word of one, and longer the smaller its own is.
        """
        now = time.monotonic()
        key, excess = self._furthest(now, reserve_bytes(left.total_bytes))
        self.excess_bytes = excess
        patience = _NEWS_SECONDS * (1 - 2 * excess / left.total_bytes) if neighbours.count else 0
        if key is None or waited_seconds < (_DYING_SECONDS if neighbours.excess_bytes > excess else patience):
            return
        limit_bytes = self._meters[key].limit_bytes
        asked = f"asked for {format_size(limit_bytes)}" if limit_bytes else "had no --mem"
        place = "container" if left.is_a_containers else "machine"
        self._victim, self._short_since = (key, now), None
        self._stop(
            key,
            f"its {place} was running out of memory, and it was the furthest past its request: it used"
            f" {format_size(limit_bytes + excess)} and {asked}",
        )

    def _furthest(self, now: float, least_bytes: int) -> tuple[Key | None, int]:
        """Return the task that is furthest past its request, and by how many bytes.

        The task is None if all tasks together are less than `least_bytes` past their requests.
        """
        excess, confirmed = {}, set()
        for key, meter in self._meters.items():
            meter.scan(now)
            excess[key] = max(meter.estimate_bytes() - meter.limit_bytes, 0)
        while sum(excess.values()) >= least_bytes:
            key = max(excess, key=excess.__getitem__)
            if key in confirmed:
                return key, excess[key]
            confirmed.add(key)
            excess[key] = max(self._meters[key].confirm_bytes() - self._meters[key].limit_bytes, 0)
        return None, 0

    def _mark_expendable(self, now: float) -> None:
        """Have the kernel prefer the tasks to the worker and the server, in case it must act first after all."""
        for meter in self._meters.values():
            if not meter.is_expendable:
                meter.is_expendable = True
                meter.scan(now)
                for pid in meter.pids:  # their later children inherit it
                    _raise_oom_score(pid)


def _raise_oom_score(pid: int) -> None:
    """Put a process above this one, and above a systemd user service, in the kernel's order of victims."""
    with suppress(OSError):
        own, theirs = Path("/proc/self/oom_score_adj"), Path(f"/proc/{pid}/oom_score_adj")
        theirs.write_text(str(min(max(int(own.read_text()) + 100, int(theirs.read_text()), 300), 1000)))
