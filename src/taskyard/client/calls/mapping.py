"""One call of `Executor.map`: send its inputs in chunks, and yield its results in order."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from taskyard.client.calls import packing
from taskyard.client.calls.call_jobs import Ordered
from taskyard.client.calls.packing import ContextRef, Needs
from taskyard.client.calls.pool import Pool
from taskyard.model.errors import TaskyardError

_FIRST_CHUNK, _LARGEST_CHUNK = 16, 1024  # a `map` sends its first calls while it packs the rest
_CHUNK_BYTES = 1024 * 1024
_GIVE_UP_SECONDS = 5.0


class Mapping:
    """One job, unless the items need different contexts: then one for each stretch that needs the same."""

    def __init__(
        self,
        pool: Pool,
        new_job: Callable[[Iterable[ContextRef]], Ordered],
        fn: Callable[..., Any],
        inputs: Iterator[tuple[Any, ...]],
    ) -> None:
        self._pool, self._new_job, self._inputs = pool, new_job, inputs
        self._function = self._pool.functions.pack(fn)
        self._jobs: dict[frozenset[str], Ordered] = {}
        self._stretches: deque[tuple[Ordered, int]] = deque()  # a job, and how many calls in a row went to it
        self._is_exhausted = False
        self._ahead = 0

    def feed(self, most: int | None) -> None:
        prefix, limit = self._function.prefix, _FIRST_CHUNK
        items: list[bytes] = []
        needs, probe, size = Needs(), Needs(), 0
        taken = 0
        for arguments in islice(self._inputs, most):
            item = prefix + packing.pack_arguments(arguments, {}, probe)
            if items and (
                len(items) >= limit or size >= _CHUNK_BYTES or probe.contexts.keys() != needs.contexts.keys()
            ):
                self._send(items, needs)
                items, needs, size, limit = [], Needs(), 0, min(2 * limit, _LARGEST_CHUNK)
            if probe.blobs or probe.contexts:
                size += sum(len(probe.blobs[name]) for name in probe.blobs.keys() - needs.blobs.keys())
                needs.blobs |= probe.blobs
                needs.contexts, probe = probe.contexts, Needs()
            items.append(item)
            size, taken = size + len(item), taken + 1
        if items:
            self._send(items, needs)
        self._is_exhausted = most is None or taken < most
        for job in self._jobs.values() if self._is_exhausted else ():
            job.seal()

    def _send(self, items: list[bytes], needs: Needs) -> None:
        needed = self._function.needs.contexts | needs.contexts
        key = frozenset(needed)
        if key not in self._jobs or self._pool.is_shut_down:
            with self._pool.lock:
                self._pool.check_surroundings()
                self._jobs[key] = self._new_job(needed.values())
        job = self._jobs[key]
        if self._pool.first_call_prefix:
            items[0] = self._pool.take_first_call_prefix() + items[0]
        job.extend(items, self._function.needs, needs)
        self._stretches.append((job, len(items)))
        self._ahead += len(items)

    def results(self, deadline: float | None, buffersize: int | None) -> Iterator[Any]:
        streams: dict[Ordered, Iterator[Any]] = {}
        try:
            while self._stretches:
                job, count = self._stretches.popleft()
                if job not in streams:
                    streams[job] = job.values(deadline)
                if buffersize is None:
                    yield from islice(streams[job], count)
                    continue
                for _ in range(count):
                    taken = [next(streams[job])]
                    self._ahead -= 1
                    if not self._is_exhausted and self._ahead <= buffersize // 2:
                        self.feed(buffersize - self._ahead)
                    yield taken.pop()
        except BaseException:
            self.give_up()
            raise

    def give_up(self) -> None:
        """The collector may close the iterator in a thread that holds any lock, so another thread does the work."""
        if self._pool.pid != os.getpid() or sys.is_finalizing():
            return
        with suppress(RuntimeError):
            thread = threading.Thread(target=self._cancel_the_rest, daemon=True)
            thread.start()
            thread.join(_GIVE_UP_SECONDS)

    def _cancel_the_rest(self) -> None:
        for job in self._jobs.values():
            if not job.detach:
                with suppress(TaskyardError):  # the job's own end tells of that
                    job.cancel_waiting()
            job.seal()
