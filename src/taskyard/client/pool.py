"""The jobs of one executor: their shared surroundings, their shutdown, and their end when the program exits."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from taskyard.client import packing, transport
from taskyard.client.calljobs import Callbacks, CallJob, Futures
from taskyard.client.client import Client
from taskyard.client.session import session_of
from taskyard.inheritance import setup
from taskyard.internals.interpreter import RAW_ENVIRON, before_threads_are_joined
from taskyard.model.calls import MOST_JOBS_TO_RETIRE, RunnersOf
from taskyard.model.errors import TaskyardError
from taskyard.model.text import encode_json
from taskyard.pickling import Purpose, Reducer

_ABORT_SECONDS = 2.0  # for the server to hear of it. Failing that, it cancels the calls once it misses the client
_RETIRING_SECONDS = 60.0


class Model(NamedTuple):
    """How an executor treats its calls. The defaults are those of `ProcessPoolExecutor`."""

    purpose: Purpose = Purpose.CALL  # with which the submitted callables are pickled
    reducer: Reducer | None = None
    starts_afresh: bool = True  # it has runners of its own, which begin with the state of the client


class Pool:
    """What an executor shares with those that `options` makes of it. It belongs to one process."""

    def __init__(self, client: Client, *, detach: bool, initializer: setup.Initializer | None, model: Model) -> None:
        self.pid, self.name = os.getpid(), os.urandom(8).hex()
        self.session, self.callbacks = session_of(client), Callbacks()
        self.functions, self._reloads = packing.Functions(model.purpose, model.reducer), packing.Reloads()
        self.lock = threading.RLock()
        self.is_shut_down = self.is_aborted = False
        self.jobs: list[CallJob] = []
        self.current: dict[object, Futures] = {}  # by options and contexts, for the surroundings below
        self._surroundings: tuple[str, dict[bytes, bytes], list[str]] | None = None
        self.runner_owner = self.name if model.starts_afresh else ""
        self._detach, self._initializer = detach, initializer
        self.setup, self.setup_needs = b"", packing.Needs()  # what runners take over, as of the present surroundings
        self.job_ids: deque[int] = deque(maxlen=MOST_JOBS_TO_RETIRE)
        self.first_call_prefix: bytes | None = None  # None until the first call, and then empty
        _pools.add(self)

    def check_surroundings(self) -> None:
        """A call has the directory, environment and code of its submission, and a job has only one of each."""
        if self._reloads.happened() or (os.getcwd(), RAW_ENVIRON, sys.path) != self._surroundings:
            self._surroundings = None  # an interrupt must not leave the old jobs under the new surroundings
            self.seal_current()
            captured = setup.capture(
                self.session.name,
                self.runner_owner,
                detach=self._detach,
                initializer=self._initializer,
                with_variables=bool(self.runner_owner),  # joblib's workers import modules anew, and inherit none
            )
            self.setup_needs = packing.Needs()
            self.setup = packing.pack_setup(captured, self.setup_needs)
            if self.first_call_prefix is None:
                self.first_call_prefix = packing.seed_prefix() if self.runner_owner else b""
            self._surroundings = os.getcwd(), dict(RAW_ENVIRON), list(sys.path)

    def take_first_call_prefix(self) -> bytes:
        prefix, self.first_call_prefix = self.first_call_prefix, b""
        return prefix or b""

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
            self._retire_runners()

    def _retire_runners(self) -> None:
        """Wait until the runners have exited, and so have flushed their files and joined their threads."""
        with self.lock:
            jobs = list(self.job_ids)
            self.job_ids.clear()
        if jobs and self.runner_owner and not (self._detach or self.is_aborted):
            # Every result is here by now. If the server does not answer, the runners end once they have idled.
            with suppress(transport.NoAnswer, TaskyardError):
                path, body = f"/jobs/{jobs[-1]}/retire-runners", encode_json(RunnersOf(jobs))
                transport.request(self.session.client.endpoint, "POST", path, body, timeout=_RETIRING_SECONDS)


_pools: set[Pool] = set()


@atexit.register
def _finish_at_exit() -> None:
    """As with the standard executors, the program waits for its calls. Detached ones need only be on disk."""
    pools = [pool for pool in list(_pools) if pool.pid == os.getpid()]
    # At a prompt, the last exception did not end the program.
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    try:
        if was_interrupted:
            for pool in pools:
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
    before_threads_are_joined(_finish_at_exit)
