"""The client's side of a job of calls: the base class `CallJob`, and `Ordered` for the results of a `map`."""

import concurrent.futures
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from taskyard.client.calls import packing
from taskyard.client.calls.echo import Echo
from taskyard.client.calls.packing import CallFailed, Needs
from taskyard.client.calls.session import Session
from taskyard.client.calls.streams import Stream
from taskyard.inheritance import logs
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.calls import Results
from taskyard.model.errors import NotFound
from taskyard.model.states import State

T = TypeVar("T")
OnError = Callable[[BaseException, int, str], None]  # takes a call's exception, its position and its arguments as text

_LINGER_SECONDS = 1.0


class Callbacks:
    """Runs one executor's done-callbacks in order, on a thread that lasts only while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.thread: threading.Thread | None = None

    def run(self, callback: Callable[[], object]) -> None:
        """Queue a callback for the thread, or run it here if no thread can be started."""
        with self._lock, suppress(RuntimeError):  # no thread can start late in the program's exit
            if self.thread is None:
                thread = threading.Thread(target=self._serve, name="taskyard-callbacks", daemon=True)
                thread.start()
                self.thread = thread
            self._queue.put(callback)
            return
        callback()

    def after_all(self, action: Callable[[], object]) -> None:
        """Run `action` after the callbacks that are queued, or at once if there are none."""
        with self._lock:
            if self.thread:
                self._queue.put(action)
                return
        action()

    def wait(self) -> None:
        """Block until the callbacks that are queued have run."""
        done: SimpleQueue[None] = SimpleQueue()
        self.after_all(lambda: done.put(None))
        done.get()

    def _serve(self) -> None:
        """Run queued callbacks, until none has come for a second."""
        while True:
            try:
                self._queue.get(timeout=_LINGER_SECONDS)()
            except Empty:
                with self._lock:
                    if self._queue.empty():
                        self.thread = None
                        return
            except BaseException:  # such as SystemExit, which a future lets through
                logging.getLogger("concurrent.futures").exception("exception calling callback")


class Owner(Protocol):
    """What a job of calls needs from the executor's state that owns it."""

    session: Session
    callbacks: Callbacks
    setup_needs: Needs
    keeps_results: bool  # the server keeps them until their job is pruned

    def new_echo(self) -> Echo | None: ...
    def release_if_done(self) -> None: ...


class CallJob(ABC):
    """A job whose tasks are Python calls.

    It closes itself once it is sealed and no call is outstanding.
    """

    has_futures = False  # its large results stay on the server until their futures are gone

    def __init__(self, owner: Owner, create: Callable[[], int], *, detach: bool) -> None:
        self.owner, self.session, self.detach = owner, owner.session, detach
        self.stream = Stream(create, self._on_results, self._end)
        self.stream.echo = owner.new_echo()
        self.code = ""  # for resumable calls: the digest of the project's modules that they import
        self._setup_needs = (owner.setup_needs,) if owner.setup_needs.blobs else ()
        self._is_sealed = self._is_aborted = self.has_ended = False

    def add(self, items: list[bytes], *needs: Needs, wake: bool = True) -> int:
        """Queue pickled calls for sending, and return the first one's position. Hold the session's lock.

        The calls go in last and in one step, so an interrupt leaves them either whole or absent.
        """
        stream = self.stream
        if stream.error:
            raise stream.error
        chunk = stream.open_chunk()
        first = chunk.start + len(chunk.items)
        chunk.size_bytes += sum(map(len, items))
        for each in needs + self._setup_needs:
            if each.blobs:
                chunk.size_bytes += sum(
                    len(each.blobs[name]) for name in each.blobs.keys() - chunk.needs.blobs.keys() - each.lasting
                )
                chunk.needs.blobs |= each.blobs
                chunk.needs.lasting |= each.lasting
            if each.linked:
                chunk.add_links(first, items, each.linked, self.code)
        if wake and not chunk.items:
            self.session.changed.notify_all()
        chunk.items += items
        return first

    def seal(self) -> None:
        """Declare that no more calls will be added, so that the job closes after its last result."""
        self._is_sealed = True
        self._close_if_done()

    def abort(self) -> None:
        """Drop the unsent calls and close the job. The server then cancels the rest, running or not."""
        with self.session.changed:
            self._is_aborted = True
            self.stream.drop_unsent()
        self.session.close(self.stream)

    def _close_if_done(self) -> None:
        """Close the job if it is sealed and every call has its result."""
        if self._is_sealed and not self._outstanding():
            self.session.close(self.stream)

    def cancel_waiting(self, at_once: int = 0) -> None:
        """Cancel the calls that have not started.

        The first `at_once` calls are still sent, so that they start if resources are free for them now.
        """
        with self.session.changed:
            fresh = [chunk for chunk in self.stream.unsent if not chunk.was_sent]
            for chunk in fresh:
                kept = chunk.items[: max(at_once - chunk.start, 0)]
                chunk.items = kept + [b""] * (len(chunk.items) - len(kept))
            last = min(max(fresh[0].start, at_once), self.stream.size) if fresh else self.stream.size
        if last and self.await_saved(last - 1):
            self.session.client.cancel(self.stream.job or 0, waiting=True)

    def await_saved(self, position: int) -> bool:
        """Wait until the server has saved the call at `position`. Return False if the job ends first.

        It polls the server, since this may be the very thread that would receive the acknowledgement.
        """
        stream = self.stream
        while not stream.ended.is_set():
            with suppress(NotFound):
                if stream.job and self.session.client.wait(f"{stream.job}.{position}", timeout=0):
                    return True
            time.sleep(0.005)
        return False

    def _end(self, error: BaseException | None) -> None:
        """Settle the remaining calls and tell the owner, once the job's stream has ended."""
        if self.stream.echo:
            self.stream.echo.flush()
        self._on_end(error)
        self.has_ended = True
        self.owner.release_if_done()

    @abstractmethod
    def _outstanding(self) -> bool:
        """Return whether any call still lacks its result."""

    @abstractmethod
    def _on_results(self, results: Results) -> None:
        """Take in results from the server. This runs on the session's thread."""

    @abstractmethod
    def _on_end(self, error: BaseException | None) -> None:
        """Settle whatever still waits for results, once the job has closed or failed with `error`."""


class Ordered(CallJob):
    """A job for the calls of `Executor.map`. Results stay pickled until they are asked for."""

    def __init__(self, owner: Owner, create: Callable[[], int], *, detach: bool) -> None:
        self._lock = threading.Lock()
        self._arrived: SimpleQueue[None] = SimpleQueue()  # wakes the reader, who holds no lock that Ctrl-C could strand
        self._results: dict[int, Results] = {}  # by their first position
        self._received = Spans()
        self._has_ended = False
        super().__init__(owner, create, detach=detach)

    def extend(self, items: list[bytes], *needs: Needs) -> None:
        """Add pickled calls to the job."""
        with self.session.changed:
            self.add(items, *needs)

    def _outstanding(self) -> bool:
        return self._received.count < self.stream.size

    def _on_results(self, results: Results) -> None:
        self.session.fetch(results)
        if self.stream.echo:
            self.stream.echo.end(results)
        with self._lock:
            for start, stop in _gaps(self._received, results.start, results.start + results.count):
                values = results.values
                if len(values) > 1:
                    values = values[start - results.start : stop - results.start]
                logs.replay_all(values)
                self._results[start] = Results(results.id, start, stop - start, results.state, results.detail, values)
                self._received.add(start, stop)
        if self._arrived.empty():
            self._arrived.put(None)
        self._close_if_done()

    def _on_end(self, error: BaseException | None) -> None:
        self._has_ended = True
        self._arrived.put(None)

    def values(self, deadline: float | None, on_error: OnError) -> Iterator[Any]:
        """Yield the calls' values in order, waiting for each. Raise `TimeoutError` at the monotonic `deadline`."""
        position = 0
        while True:
            results = self._take(position, deadline)
            position += results.count
            yield from values_of(results, self.stream.job, on_error)

    def _take(self, position: int, deadline: float | None) -> Results:
        """Wait for the results that begin at `position`, and remove and return them."""
        while not self._has_ended and position not in self._results:
            try:
                self._arrived.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
            except Empty:
                raise TimeoutError from None
        if position not in self._results:
            raise self.stream.error or CallFailed("its executor was shut down")
        return self._results.pop(position)


def values_of(results: Results, job: int | None, on_error: OnError | None = None) -> Iterator[Any]:
    """Yield the values of these results. Raise the exception of the first call that failed, after `on_error`."""
    if results.state is State.CANCELLED:
        raise concurrent.futures.CancelledError
    for at in range(results.count):
        # No variable here refers to the value, so it is freed as soon as the caller drops it.
        yield _value(*packing.unpack(results, at, job, results.start + at), results, at, on_error)


def _value(value: T, error: BaseException | None, results: Results, at: int, on_error: OnError | None) -> T:
    """Return the value, or raise the error if there is one."""
    if error is not None:
        if on_error:
            on_error(error, results.start + at, packing.arguments_of(results, at))
        raise error
    return value


def _gaps(received: Spans, start: int, stop: int) -> list[Span]:
    """Return the ranges between `start` and `stop` that have no result yet.

    Results come again after a restart, and a lost call's may come late. The first result of each call is the one that
    counts.
    """
    missing = Spans([(start, stop)])
    for known in received.within(start, stop):
        missing.remove(*known)
    return list(missing)
