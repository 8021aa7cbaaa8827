"""The jobs of one executor: their shared surroundings, their shutdown, and their end when the program exits."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from taskyard.client.calls import linking, packing
from taskyard.client.calls.call_jobs import Callbacks, CallJob
from taskyard.client.calls.echo import Echo
from taskyard.client.calls.futures import Futures
from taskyard.client.calls.packing import Needs, PackedFunction
from taskyard.client.calls.resuming.fingerprints import OptionHashes
from taskyard.client.calls.resuming.resumer import Resumer
from taskyard.client.calls.session import session_of
from taskyard.client.client import Client
from taskyard.inheritance import logs, setup
from taskyard.internals.interpreter import RAW_ENVIRON, before_threads_are_joined
from taskyard.model.calls import MOST_JOBS_TO_RETIRE, RunnersOf
from taskyard.model.errors import TaskyardError
from taskyard.model.text import encode_json
from taskyard.pickling import Purpose, Reducer
from taskyard.transport import http_client

_ABORT_SECONDS = 2.0  # to tell the server of an abort. Otherwise it cancels the calls once the client has gone
_RETIRING_SECONDS = 60.0


class CallStyle(NamedTuple):
    """How an executor treats its calls. The defaults are those of `ProcessPoolExecutor`."""

    purpose: Purpose = Purpose.CALL  # with which the submitted callables are pickled
    reducer: Reducer | None = None
    starts_afresh: bool = True  # it has runners of its own, which begin with the state of the client


class ExecutorState:
    """The jobs and pickling caches of one executor, in one process. The views from `options` share it."""

    def __init__(
        self,
        client: Client,
        *,
        detach: bool,
        initializer: setup.Initializer | None,
        style: CallStyle,
        resume: str | None,
        echo: bool,
    ) -> None:
        self.pid, self.name = os.getpid(), os.urandom(8).hex()
        self.session, self.callbacks = session_of(client), Callbacks()
        self.functions, self._reloads = packing.Functions(style.purpose, style.reducer), packing.Reloads()
        self.arguments = self.session.argument_writer(sync=detach or bool(resume))
        self.lock = threading.RLock()
        self.is_shut_down = self.is_aborted = False  # an abort is a shutdown after Ctrl-C
        self.jobs: list[CallJob] = []  # those that are open or detached
        self.jobs_with_futures: weakref.WeakSet[Futures] = weakref.WeakSet()  # open or not; each future keeps its job
        self.current: dict[object, Futures] = {}  # by options and contexts, for the surroundings below
        self._surroundings: tuple[str, dict[bytes, bytes], list[str]] | None = None
        # Empty if its runners are shared with other executors.
        self.runner_owner = self.name if style.starts_afresh else ""
        self._detach, self._initializer, self._echoes = detach, initializer, echo
        self.keeps_results = detach or bool(resume)  # on the server, which treats resumable calls as detached
        self.resumer = Resumer(client, resume, self._await_saved, echo=echo) if resume else None
        self._forwards_logs = False  # as of the present surroundings
        self.setup, self.setup_needs = b"", packing.Needs()  # what runners take over, as of the present surroundings
        self.whole_setup = b""  # the same, even where `setup` only names a blob
        self.job_ids: deque[int] = deque(maxlen=MOST_JOBS_TO_RETIRE)  # of the jobs whose runners must exit at shutdown
        self.jobs_with_files: list[int] = []  # the ids of those whose calls may send files back
        self.first_call_prefix: bytes | None = None  # None until the first call, and then empty
        _states.add(self)

    def check_open(self) -> None:
        """Raise the error of the standard executors if this one has been shut down."""
        if self.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def check_surroundings(self) -> None:
        """Seal the open jobs and capture a new setup if the directory, environment or code has changed.

        A call runs with those of its submission, and a job has only one of each.
        """
        if self._reloads.happened() or (os.getcwd(), RAW_ENVIRON, sys.path) != self._surroundings:
            self._surroundings = None  # an interrupt must not leave the old jobs under the new surroundings
            self.seal_current()
            captured = setup.capture(
                self.session.name,
                self.runner_owner,
                detach=self.keeps_results,
                initializer=self._initializer,
                with_variables=bool(self.runner_owner),  # joblib's workers import modules anew, and inherit none
            )
            self.setup_needs, self.whole_setup = packing.Needs(), captured
            self.setup = packing.pack_setup(captured, self.setup_needs)
            self._forwards_logs = not self.keeps_results and logs.capture() is not None
            if self.resumer:
                self.resumer.note_surroundings(captured, self._initializer)
                self.resumer.read_code()
            if self.first_call_prefix is None:
                self.first_call_prefix = packing.seed_prefix() if self.runner_owner else b""
            self._surroundings = os.getcwd(), dict(RAW_ENVIRON), list(sys.path)

    def pack(
        self,
        fn: Callable[..., object],
        function: PackedFunction,
        arguments: tuple[object, ...],
        keywords: Mapping[str, object],
        needs: Needs,
        options: OptionHashes,
    ) -> bytes:
        """Pickle a call, and put its ties to other calls into `needs`. A call that is resumed needs no pickle.

        `options` matters only to a resumable call.
        """
        call = None
        if self.resumer:
            with self.lock:
                self.check_surroundings()
            call = self.resumer.look_up(fn, function, arguments, keywords, options)
            if call.joins:
                needs.linked = {0: call}
                return b"j" + call.identity.to_bytes(8)
        item = function.prefix + packing.pack_arguments(arguments, keywords, needs, self.arguments)
        if call or needs.inputs or function.needs.inputs:
            needs.linked = {0: linking.tie(call, function.needs, needs, self.session)}
        return item

    def renew_code(self) -> str:
        """Read the project's modules again for the keys of resumable calls, and return their digest.

        A job imports the modules as they were when it was opened. So if they have changed, the open jobs are sealed.
        """
        if self.resumer is None:
            return ""
        with self.lock:
            if self.resumer.read_code():
                self.seal_current()
            return self.resumer.code

    def new_echo(self) -> Echo | None:
        """Return an `Echo` to print a new job's output in this process, or None if echoing is off."""
        return Echo(forwards_logs=self._forwards_logs) if self._echoes else None

    def _await_saved(self) -> None:
        """Wait until the server has saved all the calls so far."""
        for job in self.jobs:
            if job.stream.size:
                job.await_saved(job.stream.size - 1)

    def take_first_call_prefix(self) -> bytes:
        """Return the random seed that goes with the executor's first call, and nothing after that."""
        prefix, self.first_call_prefix = self.first_call_prefix, b""
        return prefix or b""

    def seal_current(self) -> None:
        """Seal the jobs that take `submit` calls, so that the next call opens a new one."""
        while self.current:
            self.current.popitem()[1].seal()

    def finish(self, *, wait: bool, cancel: bool = False, at_once: int = 0) -> None:
        """Shut the executor down. With `cancel`, cancel waiting calls, but still send the first `at_once`."""
        if self.pid != os.getpid():
            return
        try:
            self._finish(wait, cancel, at_once)
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        """Cancel all calls that are not detached, without waiting. This is the shutdown after Ctrl-C."""
        self.is_aborted = True
        for job in self._shut_down():
            if job.detach:
                job.seal()
            else:
                job.abort()
        if self.resumer and not self._detach and all(job.stream.ended.wait(_ABORT_SECONDS) for job in self.jobs):
            self.resumer.drop_leftovers(with_own=True)  # the running calls go on, for the next run to join

    def _shut_down(self) -> list[CallJob]:
        """Refuse further calls, and return the jobs."""
        with self.lock:
            self.is_shut_down = True
            self.seal_current()
        self.release_if_done()
        return self.jobs

    def release_if_done(self) -> None:
        """Stop holding up the program's exit, once the last job has ended and its callbacks have run."""
        if self.is_shut_down and all(job.has_ended for job in self.jobs):
            self.callbacks.after_all(partial(_states.discard, self))

    def _finish(self, wait: bool, cancel: bool, at_once: int) -> None:
        jobs = self._shut_down()
        for job in jobs:
            if cancel:
                job.cancel_waiting(at_once)
            job.seal()
        if wait:
            if threading.current_thread() is self.callbacks.thread:
                raise RuntimeError("a done-callback cannot wait for its own executor. Use shutdown(wait=False).")
            if self.resumer:
                self.resumer.drop_leftovers()
            for job in jobs:
                job.stream.ended.wait()
            if self.resumer:
                self.resumer.finish_echo()
            self.callbacks.wait()
            self._release_fetched()
            self._retire_runners()
            self._fetch_files()

    def _fetch_files(self) -> None:
        """Bring the files that calls wrote on other machines into the project, unless the calls are detached."""
        jobs, self.jobs_with_files = self.jobs_with_files, []
        if jobs and not (self._detach or self.is_aborted):
            from taskyard.client.calls import returning

            returning.bring_files_back(self.session.client, jobs)

    def _release_fetched(self) -> None:
        """Have the server delete the large results that this process has fetched, or has no future for."""
        for job in list(self.jobs_with_futures):
            job.release_fetched()
        self.session.held.flush()

    def _retire_runners(self) -> None:
        """Wait until the runners have exited, and so have flushed their files and joined their threads."""
        with self.lock:
            jobs = list(self.job_ids)
            self.job_ids.clear()
        if jobs and self.runner_owner and not (self._detach or self.is_aborted):
            # Every result is here by now. If the server does not answer, the runners end once they have idled.
            with suppress(http_client.NoAnswer, TaskyardError):
                path, body = f"/jobs/{jobs[-1]}/retire-runners", encode_json(RunnersOf(jobs))
                http_client.request(self.session.client.endpoint, "POST", path, body, timeout=_RETIRING_SECONDS)


_states: set[ExecutorState] = set()


@atexit.register
def _finish_at_exit() -> None:
    """Wait for all calls at exit, as the standard executors do. Detached calls only need to be saved."""
    states = [state for state in list(_states) if state.pid == os.getpid()]
    # At a prompt, the last exception did not end the program.
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    try:
        if was_interrupted:
            for state in states:
                state.abort()
        for state in states:
            for job in state.jobs:
                if job.detach:
                    state.session.close(job.stream)
                    job.stream.ended.wait()
                    if job.stream.refusal:
                        print(
                            f"taskyard: some detached calls were not submitted: {job.stream.refusal}", file=sys.stderr
                        )
            if not state.is_aborted:
                state.finish(wait=True)
    except KeyboardInterrupt:
        for state in states:
            state.abort()
        raise
    finally:
        _states.difference_update(states)
        deadline = time.monotonic() + _ABORT_SECONDS
        for job in (job for state in states for job in state.jobs):
            job.stream.ended.wait(deadline - time.monotonic())


# From Python 3.12 on, no thread can start once `atexit` has begun, and a link that is yet to be opened needs some.
with suppress(RuntimeError):
    before_threads_are_joined(_finish_at_exit)
