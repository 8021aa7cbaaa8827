"""The limits that control groups put on this process, under version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from taskyard.model.units import WHOLE

_NO_LIMIT = 2**62  # version 1 gives a number above this for none


class Cgroups:
    """The control groups that this process is in. Tests pass another `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._mount = root / "sys/fs/cgroup"
        self._memberships = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]

    def _folders(self, controller: str) -> Iterator[Path]:
        """Yield the folders of this process's group and of all its ancestors, for one controller.

        In a container, the deeper ones do not exist and read as empty.
        """
        for _, controllers, path in self._memberships:
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                for mount in {controllers, controllers and controller}:
                    yield from (self._mount / mount / group for group in (own, *own.parents))

    def cpu_limit(self) -> int | None:
        """Return the lowest CPU quota in thousandths of a CPU, or None if there is none."""
        limits = []
        for folder in self._folders("cpu"):
            both = _text(folder / "cpu.max").split()
            quota, period = both or (_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us"))
            if quota.isdecimal():
                limits.append(int(quota) * WHOLE // int(period))
        return min(limits, default=None)

    def memory_limit(self) -> tuple[int, Path] | None:
        """Return the lowest memory limit in bytes with the group that sets it, or None if there is none."""
        limits = [(limit, folder) for folder in self._folders("memory") if (limit := memory_limit_of(folder))]
        return min(limits, default=None)

    def swap_left(self) -> float:
        """Return how many more bytes the groups may swap out, which is infinite if none limits that."""
        left = [math.inf]
        for folder in self._folders("memory"):
            if (limit := _text(folder / "memory.swap.max")).isdecimal():
                left.append(int(limit) - int(_text(folder / "memory.swap.current") or 0))
            elif (both := _text(folder / "memory.memsw.limit_in_bytes")).isdecimal() and int(both) < _NO_LIMIT:
                left.append(int(both) - (memory_limit_of(folder) or 0) - int(_stat(folder).get("total_swap", 0)))
        return max(min(left), 0)


def memory_limit_of(group: Path) -> int | None:
    """Return one group's own memory limit in bytes, or None if it has none."""
    limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
    return int(limit) if limit.isdecimal() else None


def memory_in_use(group: Path) -> int:
    """Return the bytes that a group uses, without the file cache, which the kernel gives up when it must."""
    fields = _stat(group)
    names = ("total_rss", "total_shmem") if "total_rss" in fields else ("anon", "shmem")
    return sum(int(fields.get(name, 0)) for name in names)


def _stat(group: Path) -> dict[str, str]:
    return dict(line.split() for line in _text(group / "memory.stat").splitlines())


def _text(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
