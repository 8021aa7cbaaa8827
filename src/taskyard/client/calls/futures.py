"""The futures of `Executor.submit`, and the job that resolves them.

A large result stays on the server until somebody asks for it. A future that is pickled as an argument of another call
stands for its result there.
"""

import concurrent.futures
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from taskyard.client.calls import packing
from taskyard.client.calls.call_jobs import CallJob, Owner
from taskyard.client.calls.packing import CallFailed, Needs
from taskyard.client.calls.session import SessionThread
from taskyard.inheritance import logs
from taskyard.internals.futures import FutureWithDispatch, protect_lock
from taskyard.model.api import Why
from taskyard.model.call_graph import Ending
from taskyard.model.calls import Results
from taskyard.model.errors import BadInput, NotFound, TaskyardError, Unavailable
from taskyard.model.states import STARTED, State
from taskyard.pickling import StandIn, inputs
from taskyard.pickling.results import blob_of

T = TypeVar("T")

_RETRY_SECONDS = 0.05
_keys: Iterator[int]


def _begin_keys() -> None:
    """Start the keys of futures at a random number, since resuming assumes that equal keys mean equal results."""
    global _keys
    _keys = itertools.count(int.from_bytes(os.urandom(7)))


_begin_keys()
os.register_at_fork(after_in_child=_begin_keys)


class StoredResult:
    """A result that has yet to be fetched from the server. It is fetched once, whichever threads ask."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.outcome: tuple[Any, BaseException | None] | None = None  # the value or the error, once it is fetched


class Future(FutureWithDispatch[T], StandIn):
    """The future of one call. Pass it to another call, also inside a list or a dict, and that call gets its result.

    `cancel` and `running` ask the server, since only it knows whether the call started.
    """

    _key = 0  # names it in the pickles of calls; given out on first use
    _was_passed = False  # it has been an argument of a call
    _encoded = b""  # its result or exception as the server sent it
    _results: Results | None = None  # how the call ended, if it did not return a value
    _hold: object = None  # keeps a result that is in a blob on the server
    _is_released = False  # the server no longer has that blob
    _stored: StoredResult | None = None  # set if its result was left on the server
    _joined: str | None = None  # the task of an earlier run, from which it takes its outcome

    def __init__(self, job: "Futures") -> None:
        super().__init__()
        protect_lock(self)  # the session's thread needs this lock too
        self._job = job
        self._position = -1

    @property
    def task(self) -> str:
        """The call's task id, such as `"12.3"`, for the command line. For a resumed call it is that of the earlier run.

        This waits until the server has saved the call.
        """
        self._job.await_saved(self._position)
        return self._joined or f"{self._job.stream.job}.{self._position}"

    def why(self) -> Why:
        """Return every reason why the call is waiting."""
        task = self.task
        return self._job.session.client.why(task)

    def running(self) -> bool:
        """Return whether the call is running now."""
        return not self.done() and not STARTED.isdisjoint(self._job.session.client.wait(self.task, timeout=0).counts)

    def cancel(self, *, force: bool = False) -> bool:
        """Cancel the call, and return whether it is now cancelled. Calls that take its future are cancelled too.

        A call that has started is left alone, unless `force` is true. That stops it by killing the process that runs
        it.
        """
        if self.done() or not self._job.withdraw(self._position, self._joined, force=force):
            return self.cancelled()
        self._job.resolve_as_cancelled(self._position)
        return super().cancel()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the call, and return its value or raise its exception. A large value is fetched only now."""
        try:
            value = super().result(timeout)
            if self._stored is None:
                return value
            value, error = self._fetched(self._stored)
            if error is not None:
                raise error
            return value
        finally:
            self = error = None  # type: ignore[assignment]  # or the traceback would keep them in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the call, and return the exception that `result` would raise, or None.

        Fetching a large value can fail, so this fetches it too, unless the future has been passed on to another call.
        """
        error = super().exception(timeout)
        if (stored := self._stored) and (stored.outcome or not self._was_passed or _is_in_event_loop()):
            return self._fetched(stored)[1]
        return error

    def _fetched(self, stored: StoredResult) -> tuple[Any, BaseException | None]:
        """Fetch the value that was left on the server, and return (value, None) or (None, exception)."""
        with stored.lock:
            if stored.outcome is None:
                try:
                    stored.outcome = self._job.fetch(self._position, self._encoded)
                except TaskyardError as error:  # such as a server that is away, so the next call tries again
                    return None, error
                self._job.note_fetched(self)
            return stored.outcome

    def _dispatch_callbacks(self, run_all: Callable[[], None]) -> None:
        """Run the done-callbacks, but never on a session's thread, which they could block."""
        if isinstance(threading.current_thread(), SessionThread):
            self._job.owner.callbacks.run(run_all)
        else:
            run_all()

    def is_plain(self) -> bool:
        """Return whether it is pickled as its key, and not as its value."""
        return not self._is_released

    def __reduce__(self) -> tuple[object, ...]:
        """Stand for the result in a call's pickle, and note that the call has to wait for it."""
        needs = packing.noticed()
        if needs is None:
            raise TypeError("a future cannot be pickled or copied. Pass it to a call, or use its result().")
        key, self._was_passed = self.key, True
        if self._is_released:
            return _same, (self.result(),)
        if needs.inputs is None:
            needs.inputs = {}
        needs.inputs[key] = self
        return inputs.input_value, (key,)

    @property
    def key(self) -> int:
        """The number that stands for this future in the pickles and the keys of other calls."""
        if not self._key:
            self._key = next(_keys)
        return self._key

    def origin(self) -> tuple[CallJob, int]:
        """Return the job that has this future's call, and the call's position in it."""
        return self._job, self._position

    def ending(self) -> Ending | None:
        """Return how the call has ended, as far as this process has heard. None means that the server will know."""
        job, results = self._job.stream.job or 0, self._results
        if results:
            return Ending(job, self._position, results.state, results.detail, self._encoded)
        if self._encoded:
            return Ending(job, self._position, State.SUCCEEDED, "", self._encoded)
        if self.cancelled():
            return Ending(job, self._position, State.CANCELLED)
        if error := self._job.stream.error:
            return Ending(job, self._position, State.FAILED, str(error))
        return None


def _is_in_event_loop() -> bool:
    """Return whether asyncio runs in this thread. It trusts `exception`, and would hang if `result` then raised."""
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False


def _same(value: T) -> T:
    return value


class Unsendable(Future[T]):
    """The future of a call that could not be pickled. It has already failed, and so does a call that takes it."""

    def __init__(self, error: Exception) -> None:
        concurrent.futures.Future.__init__(self)
        self.set_exception(error)

    @property
    def task(self) -> str:
        raise NotFound("this call never became a task. Its `exception()` says why.")

    def __reduce__(self) -> tuple[object, ...]:
        raise self.exception() or BadInput("this future has no call.")


class Futures(CallJob):
    """A job for the calls of `Executor.submit`, with one future for each."""

    has_futures = True

    def __init__(self, owner: Owner, create: Callable[[], int], *, detach: bool) -> None:
        self._pending: dict[int, Future[Any]] = {}
        self._fetched: weakref.WeakSet[Future[Any]] = weakref.WeakSet()  # they hold a blob, and have its value too
        self._fetched_lock = threading.Lock()
        self._is_shut_down = False
        super().__init__(owner, create, detach=detach)

    def submit(self, item: bytes, of_function: Needs, needs: Needs) -> Future[Any]:
        """Add a pickled call, and return its future."""
        future: Future[Any] = Future(self)
        if needs.linked and (call := needs.linked[0]).identity:
            future._key, future._joined = call.identity, call.joins and "{}.{}".format(*call.joins)
        with self.session.changed:
            is_alone = not self._pending and self.session.is_quiet(self.stream)
            try:
                future._position = position = self.add([item], of_function, needs, wake=not is_alone)
                self._pending[position] = future
                if is_alone:
                    self.session.send_now(self.stream)
            except BaseException:  # such as Ctrl-C in the middle of a message
                if is_alone:
                    self.session.start_over()
                raise
        return future

    def withdraw(self, position: int, joined: str | None, *, force: bool) -> bool:
        """Cancel the call at `position`, here if it is unsent and else on the server. Return whether that worked.

        For a resumed call, `joined` is the task that does its work, and that one is cancelled.
        """
        with self.session.changed:
            for chunk in self.stream.unsent:
                if 0 <= position - chunk.start < len(chunk.items) and not (chunk.was_sent or joined):
                    chunk.items[position - chunk.start] = b""
                    return True
        if not self.await_saved(position):
            return False
        result = self.session.client.cancel(joined or f"{self.stream.job}.{position}", waiting=not force)
        return State.CANCELLED in result.counts or (force and not result.finished)

    def resolve_as_cancelled(self, position: int) -> None:
        """Mark the future at `position` as cancelled, and wake those who wait for it."""
        with self.session.changed:
            if future := self._pending.get(position):
                future._results = Results(0, position, 1, State.CANCELLED, "", [])
                self._pending.pop(position, None)
        if future:
            concurrent.futures.Future.cancel(future)
            future.set_running_or_notify_cancel()
        self._close_if_done()

    def _outstanding(self) -> bool:
        return bool(self._pending)

    def _on_results(self, results: Results) -> None:
        if results.state is State.CANCELLED:
            for position in range(results.start, results.start + results.count):
                self.resolve_as_cancelled(position)
            return
        encoded = list(results.values)
        has_blob = any(map(blob_of, encoded))
        is_left = has_blob and packing.can_stay_on_server(results)
        if has_blob and not is_left:
            self.session.fetch(results)
        # Not before the fetch: if that breaks off, the hold would die and free results that are yet to come again.
        is_held = has_blob and not self.owner.keeps_results
        hold = self.session.held.hold(self.stream.job or 0, results.start) if is_held else None
        if self.stream.echo:
            self.stream.echo.end(results)
        for at, position in enumerate(range(results.start, results.start + results.count)):
            if (future := self._pending.get(position)) is None:
                continue
            # The future learns this before it stops being outstanding, and so before the server may forget it.
            if results.state is not State.SUCCEEDED or not encoded:
                future._results = Results(0, position, 1, results.state, results.detail, [])
            if encoded:
                future._encoded = encoded[at if len(encoded) > 1 else 0]
            if hold:
                future._hold = hold
            if self._pending.pop(position, None):
                self._resolve(future, results, at, is_left=is_left)
        self._close_if_done()

    def _resolve(self, future: Future[Any], results: Results, at: int, *, is_left: bool) -> None:
        """Give a future the `at`-th of these results or, if that is left on the server, the means to fetch it."""
        if results.values:
            logs.replay(results.value_at(at))
        if is_left:
            future._stored = StoredResult()
            future.set_result(future._stored)
            return
        value, error = packing.unpack(results, at, self.stream.job, future._position)
        if future._hold:
            self.note_fetched(future)
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    def fetch(self, position: int, encoded: bytes) -> tuple[Any, BaseException | None]:
        """Fetch and unpickle a result that was left on the server, and return (value, None) or (None, exception)."""
        results = Results(0, position, 1, State.SUCCEEDED, "", [encoded])
        while True:
            with suppress(Unavailable):
                self.session.fetch(results)
                break
            try:
                self.session.client.status()  # this starts a local server that has been stopped
            except Unavailable:
                self.session.client.reach()  # and this waits for any other to come back
            time.sleep(_RETRY_SECONDS)
        return packing.unpack(results, 0, self.stream.job, position)

    def note_fetched(self, future: Future[Any]) -> None:
        """Record that a future has its value, so that it need not keep a blob after the executor's shutdown."""
        with self._fetched_lock:
            self._fetched.add(future)
        if self._is_shut_down:
            self.release_fetched()

    def release_fetched(self) -> None:
        """Let go of the blobs whose values this process has, now that the executor has shut down."""
        self._is_shut_down = True
        with self._fetched_lock:
            fetched, self._fetched = list(self._fetched), weakref.WeakSet()
        for future in fetched:
            if future._hold and not future._was_passed:  # one that has been an argument may be on its way as one again
                future._is_released, future._hold = True, None

    def _on_end(self, error: BaseException | None) -> None:
        if self._is_aborted:
            for position in list(self._pending):
                self.resolve_as_cancelled(position)
        while self._pending and not (self.detach and error is None):
            self._pending.popitem()[1].set_exception(error or CallFailed("its executor was shut down"))
