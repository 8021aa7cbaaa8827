"""`taskyard.Executor`: a `concurrent.futures.Executor` whose calls are tasks."""

import concurrent.futures
import copy
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, TypeVar, Unpack, overload

from taskyard.client.calls import contexts, packing
from taskyard.client.calls.call_jobs import CallJob, Ordered
from taskyard.client.calls.executor_state import CallStyle, ExecutorState
from taskyard.client.calls.futures import Future, Futures, Unsendable
from taskyard.client.calls.mapping import Mapping
from taskyard.client.calls.packing import Needs
from taskyard.client.calls.resuming import fingerprints
from taskyard.client.client import Client
from taskyard.client.code.capturing import Capture
from taskyard.client.submission.specs import CallOptions, job_spec, with_defaults
from taskyard.inheritance.settings import HASH_SEED
from taskyard.internals.dask import SizedForDask
from taskyard.model.command.spec import JobSpec, check_count
from taskyard.model.command.spec_checks import check
from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_RESUME_NAME_LENGTH
from taskyard.system.home import acts_as_task, configured_server

T = TypeVar("T")
J = TypeVar("J", bound=CallJob)

_shown_notices: set[str] = set()


class Executor(concurrent.futures.Executor, SizedForDask):
    """Runs Python calls on the cluster. It can replace `concurrent.futures.ProcessPoolExecutor`.

    ```python
    with taskyard.Executor(mem="2G") as pool:
        results = list(pool.map(analyse, paths))
    ```

    `max_workers` limits how many of its calls run at once; by default they may use the whole cluster. `initializer`,
    `initargs` and `max_tasks_per_child` work as in `ProcessPoolExecutor`. `mp_context` is accepted and changes nothing.

    `client` chooses the server. With `detach`, calls outlive this process, and `Client.job(ID).results()` collects
    them. The other options, such as `cpus`, `mem`, `gpus`, `time` and `retries`, are those of `Client.submit`, and
    apply to each call.

    With `resume`, a name of your choice, a later run of the program gets the results of finished calls at once and
    joins unfinished ones. With `echo=False`, what calls print does not show in this process.
    """

    _style = CallStyle()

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
        resume: str | None = None,
        echo: bool = True,
        **options: Unpack[CallOptions],
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise BadInput("max_workers must be greater than 0. Leave it out to use the whole cluster.")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(max_tasks_per_child, int | None):
            raise TypeError("max_tasks_per_child must be an integer")
        check_count(max_tasks_per_child, "max_tasks_per_child", 1)
        if resume is not None and not (isinstance(resume, str) and resume.isprintable() and resume):
            raise BadInput('resume must be a name of printable characters, as in Executor(resume="sweep").')
        if resume and len(resume) > MAX_RESUME_NAME_LENGTH:
            raise BadInput(f"the name for resume is past the limit of {MAX_RESUME_NAME_LENGTH} characters.")
        self._resume = resume or ""
        self._client, self._detach, self._max_running = client or Client(), detach, max_workers
        self._calls_per_runner = max_tasks_per_child
        self._set_options(with_defaults(options, CallOptions))
        self._given = set(options)  # the other options are the project's defaults
        start = None if initializer is None else (initializer, tuple(initargs))
        self._new_state = partial(
            ExecutorState, self._client, detach=detach, initializer=start, style=self._style, resume=resume, echo=echo
        )
        self._holder = [self._new_state()]  # shared with `options`, and replaced after a fork
        self._origin: Executor | None = None
        weakref.finalize(self, _abandon, self._holder).atexit = False

    def _set_options(self, options: dict[str, Any]) -> None:
        """Check and store the options that apply to each call."""
        if unknown := sorted(options.keys() - CallOptions.__annotations__.keys()):
            raise BadInput(f"{unknown[0]} is no option of a call. They are: {', '.join(CallOptions.__annotations__)}.")
        self._options, self._options_key = options, repr(sorted(options.items()))
        check(spec := self._spec("call", session=""))
        self._option_hashes = fingerprints.of_options(options, spec) if self._resume else fingerprints.OptionHashes()

    def options(self, **options: Unpack[CallOptions]) -> "Executor":
        """Return a view of this executor that submits with other options, as in `pool.options(gpus=1).submit(f)`.

        Shutting down either one shuts down both.
        """
        other = copy.copy(self)
        other._origin = self._origin or self
        other._given = self._given | options.keys()
        other._set_options(self._options | dict(options))
        return other

    @property
    def jobs(self) -> list[int]:
        """The ids of this executor's open or detached jobs.

        Reading it waits until the server has saved all the calls so far. If the server refused detached calls, it
        raises that error.
        """
        jobs = [job for job in self._state().jobs if job.stream.size]
        saved = [job.stream for job in jobs if job.await_saved(job.stream.size - 1) or job.detach]
        if refusal := next(filter(None, (stream.refusal for stream in saved)), None):
            raise refusal
        return [stream.job for stream in saved if stream.job]

    def _calls_at_once(self) -> int:
        """Return how many calls can run at once: the limit if there is one, and else the cluster's size.

        A cluster that has yet to grow counts as at least as large as this machine.
        """
        if bound := self._options.get("max_running") or self._max_running:
            return int(bound)
        return max(cluster_slots(self._client, self._options.get("cpus")), len(os.sched_getaffinity(0)))

    def _state(self) -> ExecutorState:
        """Return the executor's state in this process. A forked child gets a new one."""
        if self._holder[0].pid != os.getpid():
            self._holder[0] = self._new_state()
        return self._holder[0]

    def _spec(self, name: str, **fields: Any) -> JobSpec:
        """Build the spec for a new job of calls. Inside a task, that task becomes the job's parent."""
        parent = None
        if _is_its_tasks_server(self._client):
            parent = f"{os.environ['TASKYARD_JOB_ID']}.{os.environ.get('TASKYARD_INDEX', 0)}"
        python = contexts.python_spec(
            detach=self._detach or bool(self._resume), parent=parent, calls_per_runner=self._calls_per_runner, **fields
        )
        python.resume, python.droppable = self._resume, bool(self._resume) and not self._detach
        return job_spec(None, {"name": name[:200], "max_running": self._max_running, "python": python} | self._options)

    def _new_job(
        self, state: ExecutorState, kind: type[J], function: object, needed: Iterable[packing.ContextRef]
    ) -> J:
        """Open a job of this `kind` for calls of `function` that need these contexts."""
        state.check_open()
        owner, session = state.runner_owner, state.session.name
        spec = self._spec(_name_of(function), group=state.name, executor=owner, session=session, setup=state.setup)
        if spec.python:
            spec.python.has_futures = kind.has_futures
        code, replicas = self._client.capture_code(spec), None
        if needed:
            for name in {"gpus", "gpu_mem"} - self._given:  # the context has the GPUs
                setattr(spec, name, None)
            replicas = contexts.replica_spec(needed, spec, state.whole_setup)
            if code and spec.python:
                spec.python.checksums = code.checksums()
        elif "PYTHONHASHSEED" not in os.environ:
            spec.base_env["PYTHONHASHSEED"] = HASH_SEED
        job = kind(state, partial(_create, state, self._client, spec, replicas, code), detach=self._detach)
        job.stream.resend_code = partial(self._client.resend_code, code) if code else None
        job.code = state.renew_code()
        state.jobs = [*(each for each in state.jobs if each.detach or not each.stream.ended.is_set()), job]
        state.session.open(job.stream)  # only once the executor knows of it, and so will close it
        return job

    # No type can say that each argument may also be a future of it, or hold futures, so the arguments go unchecked.
    @overload
    def submit(self, fn: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]: ...

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Schedule `fn(*args, **kwargs)`, and return its future.

        The arguments are pickled now, so later changes to them do not reach the call. This returns at once, before the
        server has saved the call. An argument can be the future of another call, also inside a list or a dict. The call
        then waits for that one, and gets its result.
        """
        state, needs = self._state(), Needs()
        state.check_open()
        try:
            function = state.functions.pack(fn)
            item = state.pack(fn, function, args, kwargs, needs, self._option_hashes)
        except Exception as error:
            return Unsendable(error)
        needed = function.needs.contexts | needs.contexts
        key = (self._options_key, *sorted(needed)) if needed else self._options_key
        with state.lock:
            state.check_surroundings()
            job = state.current.get(key)
            if job is None or job.stream.error:
                job = state.current[key] = self._new_job(state, Futures, fn, needed.values())
                state.jobs_with_futures.add(job)
            if state.first_call_prefix:
                item = state.take_first_call_prefix() + item
            return job.submit(item, function.needs, needs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Call `fn` on each item, and return an iterator over the results in order.

        Each item becomes one task of a single job. Calls are batched automatically, so `chunksize` changes nothing. All
        inputs are read at once, unless `buffersize` limits how far they may run ahead of the results. The iterator
        raises `TimeoutError` if a result is not there `timeout` seconds after the call of `map`. A call's exception
        gets a note that names its item.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be 1 or more")
        state = self._state()
        state.check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        state.renew_code()
        new_job = partial(self._new_job, state, Ordered, fn)
        mapping = Mapping(state, new_job, fn, zip(*iterables, strict=False), self._option_hashes)
        try:
            mapping.feed(buffersize)
        except BaseException:
            mapping.give_up()
            raise
        return mapping.results(deadline, buffersize)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting calls.

        With `wait`, return only when all calls have finished. With `cancel_futures`, first cancel those that have not
        started. Leaving a `with` block calls `shutdown()`, except that Ctrl-C cancels the calls instead.
        """
        self._state().finish(wait=wait, cancel=cancel_futures, at_once=self._max_running or 1)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._state().abort()
        else:
            self.shutdown()


def cluster_slots(client: Client, cpus_per_call: float | None) -> int:
    """Return how many calls of this size the workers' CPUs can run at once."""
    return sum(int(worker.cpus / (cpus_per_call or 1)) for worker in client.workers())


def _is_its_tasks_server(client: Client) -> bool:
    """Return whether this process is a task, and the client does not talk to a local server of another home."""
    if not acts_as_task():
        return False
    own, socket = configured_server(), client.named_endpoint.socket
    return not (socket and own) or socket == own.socket


def _create(
    state: ExecutorState, client: Client, spec: JobSpec, replicas: tuple[JobSpec, bytes] | None, code: Capture | None
) -> int:
    """Submit a job of calls, after its context if it has one, and return its id. Each warning is printed only once."""
    if replicas and spec.python:
        spec.python.context = contexts.open_context(client, *replicas, code=code)
    submitted = client.create_job(spec, code)
    if code and code.may_have_work_folder:
        state.jobs_with_files.append(submitted.id)
    state.job_ids.append(submitted.id)
    for notice in submitted.notices:
        if notice not in _shown_notices:
            _shown_notices.add(notice)
            print(f"taskyard: {notice}", file=sys.stderr)
    return submitted.id


def _name_of(function: object) -> str:
    """Return the job name for calls of this function, looking inside a `functools.partial`."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _abandon(holder: list[ExecutorState]) -> None:
    """Shut down an executor that was garbage collected. A thread does it, since the collector may hold any lock."""
    if not holder[0].is_shut_down and not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=partial(holder[0].finish, wait=True), daemon=True).start()
