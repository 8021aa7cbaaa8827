"""`taskyard.Executor`: a `concurrent.futures.Executor` whose calls are tasks."""

import concurrent.futures
import copy
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack

from taskyard.client.calls import contexts, packing
from taskyard.client.calls.call_jobs import CallJob, Future, Futures, Ordered, Unsendable
from taskyard.client.calls.mapping import Mapping
from taskyard.client.calls.packing import Needs
from taskyard.client.calls.pool import Model, Pool
from taskyard.client.client import Client
from taskyard.client.specs import CallOptions, job_spec
from taskyard.inheritance.settings import HASH_SEED
from taskyard.internals.dask import SizedForDask
from taskyard.model.command.spec import JobSpec, check, check_count
from taskyard.model.errors import BadInput
from taskyard.system.home import acts_as_task, configured_server

P = ParamSpec("P")
T = TypeVar("T")
J = TypeVar("J", bound=CallJob)

_shown_notices: set[str] = set()


class Executor(concurrent.futures.Executor, SizedForDask):
    """Runs Python calls on the cluster. The options are those of `Client.submit`, and hold for each call.

    `max_workers` bounds how many of its calls run at once. With `detach`, calls outlive this process, and
    `Client.job(ID).results()` collects them. `initializer`, `initargs` and `max_tasks_per_child` work as in
    `ProcessPoolExecutor`. `mp_context` is accepted and changes nothing.
    """

    _model = Model()

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_tasks_per_child: int | None = None,
        client: Client | None = None,
        detach: bool = False,
        **options: Unpack[CallOptions],
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise BadInput("max_workers must be greater than 0. Leave it out to use the whole cluster.")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(max_tasks_per_child, int | None):
            raise TypeError("max_tasks_per_child must be an integer")
        check_count(max_tasks_per_child, "max_tasks_per_child", 1)
        self._client, self._detach, self._max_running = client or Client(), detach, max_workers
        self._calls_per_runner = max_tasks_per_child
        self._set_options(dict(options))
        start = None if initializer is None else (initializer, tuple(initargs))
        self._new_pool = partial(Pool, self._client, detach=detach, initializer=start, model=self._model)
        self._holder = [self._new_pool()]  # shared with `options`, and replaced after a fork
        self._origin: Executor | None = None
        weakref.finalize(self, _abandon, self._holder).atexit = False

    def _set_options(self, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - CallOptions.__annotations__.keys()):
            raise BadInput(f"{unknown[0]} is no option of a call. They are: {', '.join(CallOptions.__annotations__)}.")
        self._options, self._options_key = options, repr(sorted(options.items()))
        check(self._spec("call", session=""))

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

    def _calls_at_once(self) -> int:
        """Without a bound, the whole cluster. A cluster that is yet to grow counts as large as this machine."""
        if bound := self._options.get("max_running") or self._max_running:
            return int(bound)
        return max(cluster_slots(self._client, self._options.get("cpus")), len(os.sched_getaffinity(0)))

    def _pool(self) -> Pool:
        if self._holder[0].pid != os.getpid():
            self._holder[0] = self._new_pool()
        return self._holder[0]

    def _spec(self, name: str, **fields: Any) -> JobSpec:
        parent = None
        if _is_its_tasks_server(self._client):
            parent = f"{os.environ['TASKYARD_JOB_ID']}.{os.environ.get('TASKYARD_INDEX', 0)}"
        python = contexts.python_spec(
            detach=self._detach, parent=parent, calls_per_runner=self._calls_per_runner, **fields
        )
        return job_spec(None, {"name": name[:200], "max_running": self._max_running, "python": python} | self._options)

    def _new_job(self, pool: Pool, kind: type[J], function: object, needed: Iterable[packing.ContextRef]) -> J:
        if pool.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        spec = self._spec(
            _name_of(function), group=pool.name, executor=pool.runner_owner, session=pool.session.name, setup=pool.setup
        )
        replicas = None
        if needed:
            replicas = contexts.replica_spec(needed, spec, next(iter(pool.setup_needs.blobs.values()), pool.setup))
        elif "PYTHONHASHSEED" not in os.environ:
            spec.base_env["PYTHONHASHSEED"] = HASH_SEED
        job = kind(pool, partial(_create, pool, self._client, spec, replicas), detach=self._detach)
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
            if pool.first_call_prefix:
                item = pool.take_first_call_prefix() + item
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
        pool = self._pool()
        mapping = Mapping(pool, partial(self._new_job, pool, Ordered, fn), fn, zip(*iterables, strict=False))
        try:
            mapping.feed(buffersize)
        except BaseException:
            mapping.give_up()
            raise
        return mapping.results(deadline, buffersize)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool().finish(wait=wait, cancel=cancel_futures, at_once=self._max_running or 1)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pool().abort()
        else:
            self.shutdown()


def cluster_slots(client: Client, cpus_per_call: float | None) -> int:
    """How many calls of this size the workers' CPUs can run at once."""
    return sum(int(worker.cpus / (cpus_per_call or 1)) for worker in client.workers())


def _is_its_tasks_server(client: Client) -> bool:
    """Whether this process is a task, and the client is not one for a local server in some other home."""
    if not acts_as_task():
        return False
    own, socket = configured_server(), client.named_endpoint.socket
    return not (socket and own) or socket == own.socket


def _create(pool: Pool, client: Client, spec: JobSpec, replicas: tuple[JobSpec, bytes] | None) -> int:
    if replicas and spec.python:
        spec.python.context = contexts.open_context(client, *replicas)
    submitted = client.submit_spec(spec)
    pool.job_ids.append(submitted.id)
    for notice in submitted.notices:
        if notice not in _shown_notices:
            _shown_notices.add(notice)
            print(f"taskyard: {notice}", file=sys.stderr)
    return submitted.id


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _abandon(holder: list[Pool]) -> None:
    """An executor that nobody can reach ends its jobs as their calls end. Its collector may hold any lock."""
    if not holder[0].is_shut_down and not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=partial(holder[0].finish, wait=True), daemon=True).start()
