"""`taskyard.Executor`: a `concurrent.futures.Executor` whose calls are tasks."""

import atexit
import concurrent.futures
import copy
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack

from taskyard.client import contexts, packing
from taskyard.client.calljobs import Callbacks, CallJob, Future, Futures, Ordered, Unsendable
from taskyard.client.client import Client
from taskyard.client.packing import Needs
from taskyard.client.session import session_of
from taskyard.client.specs import CallOptions, job_spec
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.spec import JobSpec, check

P = ParamSpec("P")
T = TypeVar("T")
J = TypeVar("J", bound=CallJob)

_FIRST_CHUNK, _LARGEST_CHUNK = 16, 1024  # a `map` sends its first calls while it packs the rest
_CHUNK_BYTES = 1024 * 1024
_GIVE_UP_SECONDS = 5.0
_ABORT_SECONDS = 2.0  # for the server to hear of it. Failing that, it cancels the calls once it misses the client
_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # to compare it quickly


class _Pool:
    """What an executor shares with those that `options` makes of it. It belongs to one process."""

    def __init__(self, client: Client) -> None:
        self.pid, self.name = os.getpid(), os.urandom(8).hex()
        self.session, self.callbacks = session_of(client), Callbacks()
        self.functions, self._reloads = packing.Functions(), packing.Reloads()
        self.lock = threading.RLock()
        self.is_shut_down = self.is_aborted = False
        self.jobs: list[CallJob] = []
        self.current: dict[object, Futures] = {}  # by options and contexts, for the surroundings below
        self._surroundings: tuple[str, dict[bytes, bytes], list[str]] | None = None
        _pools.add(self)

    def check_surroundings(self) -> None:
        """A call has the directory, environment and code of its submission, and a job has only one of each."""
        if self._reloads.happened() or (os.getcwd(), _ENVIRON, sys.path) != self._surroundings:
            self._surroundings = None  # an interrupt must not leave the old jobs under the new surroundings
            self.seal_current()
            self._surroundings = os.getcwd(), dict(_ENVIRON), list(sys.path)

    def seal_current(self) -> None:
        while self.current:
            self.current.popitem()[1].seal()

    def finish(self, *, wait: bool, cancel: bool = False, at_once: int = 0) -> None:
        if self.pid != os.getpid():
            return
        try:
            self._finish(wait, cancel, at_once)
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        """After Ctrl-C: cancels all that is not detached, and waits for nothing."""
        self.is_aborted = True
        for job in self._shut_down():
            job.seal() if job.detach else job.abort()

    def _shut_down(self) -> list[CallJob]:
        with self.lock:
            self.is_shut_down = True
            self.seal_current()
        self.release_if_done()
        return self.jobs

    def release_if_done(self) -> None:
        """The program's exit has nothing more to wait for once the last job has ended and its callbacks have run."""
        if self.is_shut_down and all(job.has_ended for job in self.jobs):
            self.callbacks.after_all(partial(_pools.discard, self))

    def _finish(self, wait: bool, cancel: bool, at_once: int) -> None:
        jobs = self._shut_down()
        for job in jobs:
            if cancel:
                job.cancel_waiting(at_once)
            job.seal()
        if wait:
            if threading.current_thread() is self.callbacks.thread:
                raise RuntimeError("a done-callback cannot wait for its own executor. Use shutdown(wait=False).")
            for job in jobs:
                job.stream.ended.wait()
            self.callbacks.wait()


_pools: set[_Pool] = set()


@atexit.register
def _finish_at_exit() -> None:
    """As with the standard executors, the program waits for its calls. Detached ones need only be on disk."""
    pools = [pool for pool in list(_pools) if pool.pid == os.getpid()]
    # At a prompt, the last exception did not end the program.
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    try:
        for pool in pools if was_interrupted else ():
            pool.abort()
        for pool in pools:
            for job in pool.jobs:
                if job.detach:
                    pool.session.close(job.stream)
                    job.stream.ended.wait()
                    if job.stream.refusal:
                        print(
                            f"taskyard: some detached calls were not submitted: {job.stream.refusal}", file=sys.stderr
                        )
            if not pool.is_aborted:
                pool.finish(wait=True)
    except KeyboardInterrupt:
        for pool in pools:
            pool.abort()
        raise
    finally:
        _pools.difference_update(pools)
        deadline = time.monotonic() + _ABORT_SECONDS
        for job in (job for pool in pools for job in pool.jobs):
            job.stream.ended.wait(deadline - time.monotonic())


# From Python 3.12 on, no thread can start once `atexit` has begun, and a link that is yet to be opened needs some.
with suppress(RuntimeError):
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]


class Executor(concurrent.futures.Executor):
    """Runs Python calls on the cluster. The options are those of `Client.submit`, and hold for each call.

    `max_workers` bounds how many of its calls run at once. With `detach`, calls outlive this process, and
    `Client.job(ID).results()` collects them.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        client: Client | None = None,
        detach: bool = False,
        **options: Unpack[CallOptions],
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise BadInput("max_workers must be greater than 0. Leave it out to use the whole cluster.")
        self._client, self._detach, self._max_workers = client or Client(), detach, max_workers
        self._set_options(dict(options))
        self._holder = [_Pool(self._client)]  # shared with `options`, and replaced after a fork
        self._origin: Executor | None = None
        weakref.finalize(self, _abandon, self._holder).atexit = False

    def _set_options(self, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - CallOptions.__annotations__.keys()):
            raise BadInput(f"{unknown[0]} is no option of a call. They are: {', '.join(CallOptions.__annotations__)}.")
        self._options, self._options_key = options, repr(sorted(options.items()))
        check(self._spec("call", ""))

    def options(self, **options: Unpack[CallOptions]) -> "Executor":
        """The same executor, with these options changed for the calls that go through it."""
        other = copy.copy(self)
        other._origin = self._origin or self
        other._set_options(self._options | dict(options))
        return other

    @property
    def jobs(self) -> list[int]:
        """The ids of its jobs that are open, or detached. Waits until all its calls so far are on disk.

        If the server has refused detached calls, it raises why.
        """
        jobs = [job for job in self._pool().jobs if job.stream.size]
        saved = [job.stream for job in jobs if job.await_saved(job.stream.size - 1) or job.detach]
        if refusal := next(filter(None, (stream.refusal for stream in saved)), None):
            raise refusal
        return [stream.job for stream in saved if stream.job]

    def _pool(self) -> _Pool:
        if self._holder[0].pid != os.getpid():
            self._holder[0] = _Pool(self._client)
        return self._holder[0]

    def _spec(self, name: str, group: str, session: str = "") -> JobSpec:
        inside = os.environ.get("TASKYARD_JOB_ID")
        parent = inside and f"{inside}.{os.environ.get('TASKYARD_INDEX', 0)}"
        python = contexts.python_spec(session=session, group=group, detach=self._detach, parent=parent)
        return job_spec(None, {"name": name[:200], "max_running": self._max_workers, "python": python} | self._options)

    def _new_job(self, pool: _Pool, kind: type[J], function: object, needed: Iterable[contexts.ContextRef]) -> J:
        if pool.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        spec = self._spec(_name_of(function), pool.name, pool.session.name)
        replicas = contexts.replica_spec(needed, spec) if needed else None
        job = kind(pool, partial(_create, self._client, spec, replicas), detach=self._detach)
        pool.jobs = [*(each for each in pool.jobs if each.detach or not each.stream.ended.is_set()), job]
        pool.session.open(job.stream)  # only once the pool knows of it, and so will close it
        return job

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Returns at once, before the call is on disk. The arguments are pickled now."""
        pool, needs = self._pool(), Needs()
        if pool.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        try:
            function = pool.functions.pack(fn)
            item = function.prefix + packing.pack_arguments(args, kwargs, needs)
        except Exception as error:
            return Unsendable(error)
        needed = function.needs.contexts | needs.contexts
        key = (self._options_key, *sorted(needed)) if needed else self._options_key
        with pool.lock:
            pool.check_surroundings()
            job = pool.current.get(key)
            if job is None or job.stream.error:
                job = pool.current[key] = self._new_job(pool, Futures, fn, needed.values())
            return job.submit(item, function.needs, needs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """One job, with a task for each item. It batches by itself, so `chunksize` changes nothing.

        All the inputs are taken at once, unless `buffersize` bounds how far they may run ahead of the results.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be 1 or more")
        if self._pool().is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        deadline = None if timeout is None else time.monotonic() + timeout
        mapping = _Mapping(self, fn, zip(*iterables, strict=False))
        try:
            mapping.feed(buffersize)
        except BaseException:
            mapping.give_up()
            raise
        return mapping.results(deadline, buffersize)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool().finish(wait=wait, cancel=cancel_futures, at_once=self._max_workers or 1)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pool().abort()
        else:
            self.shutdown()


class _Mapping:
    """One job, unless the items need different contexts: then one for each stretch that needs the same."""

    def __init__(self, executor: Executor, fn: Callable[..., Any], inputs: Iterator[tuple[Any, ...]]) -> None:
        self._executor, self._pool, self._fn, self._inputs = executor, executor._pool(), fn, inputs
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
                self._jobs[key] = self._executor._new_job(self._pool, Ordered, self._fn, needed.values())
        job = self._jobs[key]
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


def _create(client: Client, spec: JobSpec, replicas: tuple[JobSpec, bytes] | None) -> int:
    if replicas and spec.python:
        spec.python.context = contexts.open_context(client, *replicas)
    submitted = client.submit_spec(spec)
    for notice in submitted.notices:
        print(f"taskyard: {notice}", file=sys.stderr)
    return submitted.id


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _abandon(holder: list[_Pool]) -> None:
    """An executor that nobody can reach ends its jobs as their calls end. Its collector may hold any lock."""
    if not holder[0].is_shut_down and not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=partial(holder[0].finish, wait=True), daemon=True).start()
