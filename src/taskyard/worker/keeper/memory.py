"""Measure a process tree's own memory: anonymous, shared and swapped pages, each counted once, and no file cache."""

import os
import re
import time

from taskyard.worker.host import tree

_RECHECK_SECONDS = 0.02
_YOUNG_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 120.0
_MAPPING = rb"(?m)^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \S+ *(.*)$"  # the line that begins one, with its path
_SHARED_MEMORY = (b"/dev/zero", b"/dev/shm/", b"/SYSV", b"/memfd:", b"[anon_shmem:")


class MemoryWatch:
    """Samples the memory of this process's descendants, and keeps the peak."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes  # 0 for no limit
        self.peak_bytes = 0  # the most that the tree was seen to use
        self.mapped_file_bytes = 0  # the most that one process was seen to have
        self.present_bytes = 0  # what it used at the last sample
        self.counted_bytes = 0  # the same, with each shared page counted once for each process
        self._began = self.earliest = time.monotonic()  # no sample is worth its cost before `earliest`
        self._suspect: dict[int, int] = {}  # sizes by pid that make a new peak, if the next sample confirms them

    @property
    def exceeded(self) -> bool:
        """Whether the peak is above the limit."""
        return 0 < self.limit_bytes < self.peak_bytes

    @property
    def first_sample_seconds(self) -> float:
        """How long after the start to take the first sample.

        A sample costs as much as a launch. With no limit to enforce, the kernel's figure is enough for a short task.
        """
        return 0.05 if self.limit_bytes else 0.25

    @property
    def is_confirmed(self) -> bool:
        """Whether the last sample can be trusted without another."""
        return not self._suspect

    def sample(self) -> float:
        """Measure the tree, update the peak, and return the seconds until the next sample is due.

        After its first seconds that is long, since the agent asks for a sample whenever it sees the memory change.
        """
        began = time.process_time()
        sizes = self._sizes()
        # Shared pages count more than once when a process forks or ends in mid-scan. So a new peak in a tree must last
        # for two samples.
        self.present_bytes = sum(sizes.values())
        if self._suspect:
            self.peak_bytes = max(self.peak_bytes, sum(min(self._suspect.get(pid, 0), n) for pid, n in sizes.items()))
            self._suspect = {}
        elif len(sizes) == 1:
            self.peak_bytes = max(self.peak_bytes, *sizes.values())
        elif sum(sizes.values()) > self.peak_bytes:
            self._suspect = sizes
            return _RECHECK_SECONDS
        cost_seconds, now = time.process_time() - began, time.monotonic()
        pause = max(0.1, 30 * cost_seconds) if self.limit_bytes else max(1.0, 200 * cost_seconds)
        self.earliest, age = now + pause, now - self._began
        return pause if age < _YOUNG_SECONDS else max(pause, min(4 * age, _LONGEST_PAUSE_SECONDS))

    def _sizes(self) -> dict[int, int]:
        """Return the bytes that each process of the tree uses, by pid."""
        sizes = {}
        statuses: dict[int, dict[bytes, int]] = {}
        for pid in tree.with_descendants(tree.children(os.getpid())):
            text = tree.read(pid, "status")
            status = statuses[pid] = _fields(text)
            # Between vfork and exec a child lives in its parent's memory, and every figure of the two is the same.
            # After a fork they differ, since mapped files start out unread.
            if (parent := re.search(rb"^PPid:\s+(\d+)", text, re.MULTILINE)) and status == statuses.get(int(parent[1])):
                continue
            if b"RssAnon" in status or b"VmRSS" not in status:
                sizes[pid] = sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))
            else:  # gVisor gives only the sum with the file cache
                sizes[pid] = _share_by_mappings(pid) or 0
                status = status | {b"RssFile": max(status[b"VmRSS"] - sizes[pid], 0)}
            self.mapped_file_bytes = max(self.mapped_file_bytes, status.get(b"RssFile", 0))
        # Those sizes count a shared page once for each process. The exact ones cost a walk of every page.
        self.counted_bytes = sum(sizes.values())
        if len(sizes) > 1:
            for pid in sizes:
                if b"RssAnon" in statuses[pid] and (share := share_bytes(pid)) is not None:
                    sizes[pid] = share
        return sizes


def share_bytes(pid: int) -> int | None:
    """Return a process's memory with only its share of the pages that others have too, or None if that is hidden."""
    if b"Pss_Anon" in (shares := _fields(tree.read(pid, "smaps_rollup"))):
        return shares[b"Pss_Anon"] + shares[b"Pss_Shmem"] + shares[b"SwapPss"]
    return _share_by_mappings(pid)


def _share_by_mappings(pid: int) -> int | None:
    """Add up a process's share of its pages, mapping by mapping, as Linux does by itself from 5.3 on.

    Return None if its mappings cannot be read.
    """
    _, *pieces = re.split(_MAPPING, tree.read(pid, "smaps"))
    total = 0
    for path, text in zip(pieces[::2], pieces[1::2], strict=True):
        sizes = _fields(text)
        resident = sizes.get(b"Pss", 0)
        if not path.startswith(_SHARED_MEMORY):  # of a file, only the pages that the process has changed count
            resident = min(resident, sizes.get(b"Anonymous", 0))
        total += resident + sizes.get(b"SwapPss", 0)
    return total if pieces else None


def _fields(text: bytes) -> dict[bytes, int]:
    """Parse the lines of a /proc file that give a size in kB, into bytes by name."""
    return {name: int(size) * 1024 for name, size in re.findall(rb"^(\w+):\s+(\d+) kB", text, re.MULTILINE)}
