"""One call of `Executor.map`: send its inputs in chunks, and yield its results in order."""

import os
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from inspect import GEN_CREATED, getgeneratorstate
from itertools import chain, islice
from typing import Any

from taskyard.client.calls import linking, packing
from taskyard.client.calls.call_jobs import Ordered
from taskyard.client.calls.executor_state import ExecutorState
from taskyard.client.calls.packing import ContextRef, Needs
from taskyard.client.calls.resuming.fingerprints import OptionHashes
from taskyard.model.errors import TaskyardError

_FIRST_CHUNK, _LARGEST_CHUNK = 16, 1024  # a `map` sends its first calls while it packs the rest
_CHUNK_BYTES = 1024 * 1024
_GIVE_UP_SECONDS = 5.0
_NewJob = Callable[[Iterable[ContextRef]], Ordered]


class MapResults(chain[Any]):
    """The iterator that `Executor.map` returns. As a `chain` of one generator, it adds no Python call to a result.

    A generator that has not begun runs none of its code when it is closed, so `close` cancels the calls in that case.
    Dropping it then cancels nothing, since programs call `map` for its effects alone, as with CPython's executors.
    """

    generator: Generator[Any, None, None]
    mapping: "weakref.ref[Mapping]"  # the generator keeps it alive, and frees it with the last result

    def close(self) -> None:
        """Yield no more results, and cancel the calls that have not started."""
        if getgeneratorstate(self.generator) == GEN_CREATED and (mapping := self.mapping()):
            mapping.give_up()
        self.generator.close()


class Mapping:
    """One call of `Executor.map`. It uses one job, or one for each set of contexts if the items need different ones."""

    def __init__(
        self,
        state: ExecutorState,
        new_job: _NewJob,
        fn: Callable[..., Any],
        inputs: Iterator[tuple[Any, ...]],
        options: OptionHashes,
    ) -> None:
        self._state, self._new_job, self._inputs = state, new_job, inputs
        self._function = self._state.functions.pack(fn)
        self._pack = partial(state.pack, fn, self._function, options=options)
        self._index_shift = 0  # from a call's position in the job that is being read, to its item's index
        self._jobs: dict[frozenset[str], Ordered] = {}
        self._stretches: deque[tuple[Ordered, int]] = deque()  # a job, and how many calls in a row went to it
        self._is_exhausted = False  # every input has been read
        self._ahead = 0  # how many calls have been sent and not yet yielded

    def feed(self, most: int | None) -> None:
        """Pickle and send up to `most` more inputs, or all if it is None. Seal the jobs after the last input."""
        prefix, limit, writer = self._function.prefix, _FIRST_CHUNK, self._state.arguments
        items: list[bytes] = []
        needs, probe, size = Needs(), Needs(), 0
        taken, is_tied = 0, bool(self._state.resumer or self._function.needs.inputs)
        for arguments in islice(self._inputs, most):
            if is_tied:
                item = self._pack(arguments, {}, probe)
            else:  # the same, with less work for each of many tiny calls
                item = prefix + packing.pack_arguments(arguments, {}, probe, writer)
                if probe.inputs:
                    probe.linked = {0: linking.tie(None, self._function.needs, probe, self._state.session)}
            if items and (
                len(items) >= limit or size >= _CHUNK_BYTES or probe.contexts.keys() != needs.contexts.keys()
            ):
                self._send(items, needs)
                items, needs, size, limit = [], Needs(), 0, min(2 * limit, _LARGEST_CHUNK)
            if probe.blobs or probe.contexts or probe.linked:
                if probe.linked:
                    needs.linked = needs.linked or {}
                    needs.linked[len(items)] = probe.linked[0]
                    needs.lasting |= probe.lasting
                size += sum(len(probe.blobs[name]) for name in probe.blobs.keys() - needs.blobs.keys())
                needs.blobs |= probe.blobs
                needs.contexts, probe = probe.contexts, Needs()
            items.append(item)
            size, taken = size + len(item), taken + 1
        if items:
            self._send(items, needs)
        self._is_exhausted = most is None or taken < most
        if self._is_exhausted:
            for job in self._jobs.values():
                job.seal()

    def _send(self, items: list[bytes], needs: Needs) -> None:
        """Add a chunk of pickled calls to the job for its contexts, opening that job if needed."""
        needed = self._function.needs.contexts | needs.contexts
        key = frozenset(needed)
        if key not in self._jobs or self._state.is_shut_down:
            with self._state.lock:
                self._state.check_surroundings()
                self._jobs[key] = self._new_job(needed.values())
        job = self._jobs[key]
        if self._state.first_call_prefix:
            items[0] = self._state.take_first_call_prefix() + items[0]
        job.extend(items, self._function.needs, needs)
        self._stretches.append((job, len(items)))
        self._ahead += len(items)

    def results(self, deadline: float | None, buffersize: int | None) -> MapResults:
        """Return an iterator over the results."""
        results = MapResults(generator := self._generate(deadline, buffersize))
        results.generator, results.mapping = generator, weakref.ref(self)
        return results

    def _generate(self, deadline: float | None, buffersize: int | None) -> Generator[Any, None, None]:
        """Yield the results in order. With `buffersize`, send more inputs as results are taken."""
        streams: dict[Ordered, Iterator[Any]] = {}
        read: Counter[Ordered] = Counter()  # how many results the stretches so far have in each job
        try:
            while self._stretches:
                job, count = self._stretches.popleft()
                if job not in streams:
                    streams[job] = job.values(deadline, self._name_item)
                self._index_shift = read.total() - read[job]
                read[job] += count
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

    def _name_item(self, error: BaseException, position: int, arguments: str) -> None:
        """Add a note to a call's exception that says which item of the `map` it came from."""
        note = f"This came from the item at index {position + self._index_shift} of map()"
        with suppress(Exception):  # an exception may refuse attributes
            error.add_note(f"{note}: {arguments}" if arguments else f"{note}.")

    def give_up(self) -> None:
        """Cancel the calls that have not started, once nobody will read their results.

        Another thread does the work, since the garbage collector may close the iterator in a thread that holds any
        lock.
        """
        if self._state.pid != os.getpid() or sys.is_finalizing():
            return
        with suppress(RuntimeError):
            thread = threading.Thread(target=self._cancel_the_rest, daemon=True)
            thread.start()
            thread.join(_GIVE_UP_SECONDS)

    def _cancel_the_rest(self) -> None:
        for job in self._jobs.values():
            if not job.detach:
                with suppress(TaskyardError):  # the job reports the error when it ends
                    job.cancel_waiting()
            job.seal()
