"""Measure the disk space that a store takes."""

import os
import time
from contextlib import suppress
from pathlib import Path

from taskyard.model.api import DiskUse
from taskyard.store import space
from taskyard.store.database import Store

_REST_FACTOR = 20  # a measurement is reused for this many times as long as it took
_QUICK_SECONDS = 0.05  # unless it took less than this


class DiskMeter:
    """Adds up the sizes of a store's files. With very many files, a recent sum is reused."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: dict[str, int] = {}  # by folder
        self._stale_at = 0.0  # by the monotonic clock

    def measure(self) -> DiskUse:
        """Return what the store takes, and what is free. It blocks while it walks the folders."""
        folder, began = self._store.folder, time.monotonic()
        if began >= self._stale_at:
            self._sizes = {name: _size_of(folder / name) for name in ("output", "input", "blobs", "code")}
            seconds = time.monotonic() - began
            self._stale_at = began + _REST_FACTOR * seconds if seconds > _QUICK_SECONDS else 0.0
        sizes = self._sizes
        return DiskUse(
            database=self._store.database_bytes(),
            output=sizes["output"] + sizes["input"],
            values=sizes["blobs"],
            code=sizes["code"],
            free=space.free_bytes(folder),
        )


def _size_of(folder: Path) -> int:
    """Return the disk space of the files under a folder, of which some may be deleted meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total
