"""A job of calls on the client's side: its futures, or the ordered results of a `map`."""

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
from taskyard.client.calls.packing import CallFailed, Needs
from taskyard.client.calls.session import Session, SessionThread, Stream
from taskyard.inheritance import logs
from taskyard.internals.futures import FutureWithDispatch, protect_lock
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.api import Why
from taskyard.model.calls import Results
from taskyard.model.errors import NotFound
from taskyard.model.states import State

T = TypeVar("T")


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

    def release_if_done(self) -> None: ...


class CallJob(ABC):
    """A job whose tasks are Python calls.

    It closes itself once it is sealed and no call is outstanding.
    """

    def __init__(self, owner: Owner, create: Callable[[], int], *, detach: bool) -> None:
        self.owner, self.session, self.detach = owner, owner.session, detach
        self.stream = Stream(create, self._on_results, self._end)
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


class Future(FutureWithDispatch[T]):
    """The future of one call. `cancel` and `running` ask the server, since only it knows whether the call started."""

    def __init__(self, job: "Futures") -> None:
        super().__init__()
        protect_lock(self)  # the session's thread needs this lock too
        self._job = job
        self._position = -1

    @property
    def task(self) -> str:
        """The call's task id, such as `"12.3"`, for the command line.

        This waits until the server has saved the call.
        """
        self._job.await_saved(self._position)
        return f"{self._job.stream.job}.{self._position}"

    def why(self) -> Why:
        """Return every reason why the call is waiting."""
        task = self.task
        return self._job.session.client.why(task)

    def running(self) -> bool:
        """Return whether the call is running now."""
        return not self.done() and State.RUNNING in self._job.session.client.wait(self.task, timeout=0).counts

    def cancel(self, *, force: bool = False) -> bool:
        """Cancel the call, and return whether it is now cancelled.

        A call that has started is left alone, unless `force` is true. That stops it by killing the process that runs
        it.
        """
        if self.done() or not self._job.withdraw(self._position, force=force):
            return self.cancelled()
        self._job.resolve_as_cancelled(self._position)
        return super().cancel()

    def _dispatch_callbacks(self, run_all: Callable[[], None]) -> None:
        """Run the done-callbacks, but never on a session's thread, which they could block."""
        if isinstance(threading.current_thread(), SessionThread):
            self._job.owner.callbacks.run(run_all)
        else:
            run_all()


class Unsendable(Future[T]):
    """The future of a call that could not be pickled. It has already failed."""

    def __init__(self, error: Exception) -> None:
        concurrent.futures.Future.__init__(self)
        self.set_exception(error)

    @property
    def task(self) -> str:
        raise NotFound("this call never became a task. Its `exception()` says why.")


class Futures(CallJob):
    """A job for the calls of `Executor.submit`, with one future for each."""

    def __init__(self, owner: Owner, create: Callable[[], int], *, detach: bool) -> None:
        self._pending: dict[int, Future[Any]] = {}
        super().__init__(owner, create, detach=detach)

    def submit(self, item: bytes, *needs: Needs) -> Future[Any]:
        """Add a pickled call, and return its future."""
        future: Future[Any] = Future(self)
        with self.session.changed:
            is_alone = not self._pending and self.session.is_quiet(self.stream)
            try:
                future._position = position = self.add([item], *needs, wake=not is_alone)
                self._pending[position] = future
                if is_alone:
                    self.session.send_now(self.stream)
            except BaseException:  # such as Ctrl-C in the middle of a message
                if is_alone:
                    self.session.start_over()
                raise
        return future

    def withdraw(self, position: int, *, force: bool) -> bool:
        """Cancel the call at `position`, here if it is unsent and else on the server. Return whether that worked."""
        with self.session.changed:
            for chunk in self.stream.unsent:
                if 0 <= position - chunk.start < len(chunk.items) and not chunk.was_sent:
                    chunk.items[position - chunk.start] = b""
                    return True
        if not self.await_saved(position):
            return False
        result = self.session.client.cancel(f"{self.stream.job}.{position}", waiting=not force)
        return State.CANCELLED in result.counts or (force and not result.finished)

    def resolve_as_cancelled(self, position: int) -> None:
        """Mark the future at `position` as cancelled, and wake those who wait for it."""
        with self.session.changed:
            future = self._pending.pop(position, None)
        if future:
            concurrent.futures.Future.cancel(future)
            future.set_running_or_notify_cancel()
        self._close_if_done()

    def _outstanding(self) -> bool:
        return bool(self._pending)

    def _on_results(self, results: Results) -> None:
        for at, position in enumerate(range(results.start, results.start + results.count)):
            if results.state is State.CANCELLED:
                self.resolve_as_cancelled(position)
            elif future := self._pending.pop(position, None):
                if results.values:
                    logs.replay(results.values[at if len(results.values) > 1 else 0])
                value, error = packing.unpack(results, at, self.stream.job, position)
                if error is None:
                    future.set_result(value)
                else:
                    future.set_exception(error)
        self._close_if_done()

    def _on_end(self, error: BaseException | None) -> None:
        if self._is_aborted:
            for position in list(self._pending):
                self.resolve_as_cancelled(position)
        while self._pending and not (self.detach and error is None):
            self._pending.popitem()[1].set_exception(error or CallFailed("its executor was shut down"))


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

    def values(self, deadline: float | None) -> Iterator[Any]:
        """Yield the calls' values in order, waiting for each. Raise `TimeoutError` at the monotonic `deadline`."""
        position = 0
        while True:
            results = self._take(position, deadline)
            position += results.count
            yield from values_of(results, self.stream.job)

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


def values_of(results: Results, job: int | None) -> Iterator[Any]:
    """Yield the values of these results. Raise the exception of the first call that failed."""
    if results.state is State.CANCELLED:
        raise concurrent.futures.CancelledError
    for at in range(results.count):
        yield _value(*packing.unpack(results, at, job, results.start + at))  # with no name, it is freed when dropped


def _value(value: T, error: BaseException | None) -> T:
    """Return the value, or raise the error if there is one."""
    if error is not None:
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
