"""Decide which calls of a resumable executor are new, and which join a call of an earlier run.

Each call that runs is stored with a key and an identity. The key is a hash of what the call is. The identity is
random, and stands for its future in the keys of later calls, so those are new whenever it has had to run again.
"""

import hashlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress

from taskyard.client.base_client import BaseClient
from taskyard.client.calls.packing import CallInputs, PackedFunction
from taskyard.client.calls.resuming import fingerprints
from taskyard.client.code import modules
from taskyard.model.call_graph import ResumeQuery, Task
from taskyard.model.errors import TaskyardError

_KEY_BYTES, _IDENTITY_BYTES = 16, 7
_QUIET_SECONDS = 1.0  # without a submission, after which the program has probably submitted all that it wants
_MOST_FUNCTIONS = 256


class Resumer:
    """What one executor knows of the earlier runs under its name.

    `await_saved` blocks until the server has all of the executor's calls so far.
    """

    def __init__(self, client: BaseClient, name: str, await_saved: Callable[[], None]) -> None:
        self.name = name
        self.code = ""  # the digest of the project's modules, as of `read_code`
        self._client, self._await_saved = client, await_saved
        self._lock = threading.RLock()  # for all below
        self._earlier: dict[bytes, tuple[Task, int]] | None = None  # by key: a task, and its identity
        self._seen: Counter[bytes] = Counter()  # how often each call has been submitted in this run
        self._functions: dict[bytes, bytes] = {}  # the fingerprint of each pickled function, by its prefix
        self._surroundings = b""
        self._has_leftovers = False  # an earlier run has unfinished calls, which this one may not want
        self._submitted_at = 0.0  # on the monotonic clock
        self._joining: deque[CallInputs] = deque()  # the latest calls that join others; some may not be in a job yet
        self._is_watching = False  # a thread waits for the submissions to pause

    def note_surroundings(self, captured: bytes, initializer: object) -> None:
        """Take in the captured setup with which the next calls run."""
        self._surroundings = fingerprints.of_surroundings(captured, initializer)
        self._functions = {}

    def read_code(self) -> bool:
        """Read the project's modules as they are now, for the keys of the next calls. Return whether they changed."""
        earlier, self.code = self.code, modules.capture().digest
        return self.code != earlier

    def look_up(
        self,
        fn: Callable[..., object],
        function: PackedFunction,
        arguments: tuple[object, ...],
        keywords: Mapping[str, object],
        environment: object,
    ) -> CallInputs:
        """Return what makes a call join an earlier one or, if it is new, what lets a later run join it.

        A program may submit the same call many times, as for random samples. The nth joins the nth of an earlier run.
        """
        if (of_function := self._functions.get(function.prefix)) is None:
            if len(self._functions) >= _MOST_FUNCTIONS:
                self._functions = {}
            of_function = self._functions[function.prefix] = fingerprints.of_value(fn)
        of_environment = fingerprints.of_value(environment) if environment else b""
        code = self.code
        parts = self._surroundings, of_environment, of_function, fingerprints.of_arguments(arguments, keywords)
        call = hashlib.sha256(b"".join(parts) + code.encode()).digest()
        with self._lock:
            if self._earlier is None:
                self._load()
            self._seen[call] += 1
            key = hashlib.sha256(call + self._seen[call].to_bytes(8)).digest()[:_KEY_BYTES]
            self._submitted_at = time.monotonic()
            if found := self._earlier.pop(key, None) if self._earlier else None:
                self._all_joins_are_added()
                self._joining.append(CallInputs(joins=found[0], identity=found[1]))
                return self._joining[-1]
            if self._has_leftovers and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._drop_once_quiet, name="taskyard-resume", daemon=True).start()
        identity = os.urandom(_IDENTITY_BYTES)
        return CallInputs(resume_key=key + identity, identity=int.from_bytes(identity), code=code)

    def _all_joins_are_added(self) -> bool:
        """Return whether each call that joins another has been added to a job, and forget those that have."""
        while self._joining and self._joining[0].item:
            self._joining.popleft()
        return not self._joining

    def _load(self) -> None:
        """Read the keys of the earlier calls that have succeeded, or may still. A later call overrides an earlier."""
        earlier, query = {}, ResumeQuery(self.name)
        while page := self._client.resumable_calls(query):
            for each in page:
                self._has_leftovers |= not each.is_finished
                for position, entry in enumerate(each.keys, each.start):
                    if entry:
                        earlier[entry[:_KEY_BYTES]] = (each.job, position), int.from_bytes(entry[_KEY_BYTES:])
            query.job, query.position = page[-1].job, page[-1].start + 1
        self._earlier = earlier

    def _drop_once_quiet(self) -> None:
        """Wait until the submissions pause, and then drop the leftovers, or they would keep the new calls waiting."""
        while (pause := self._submitted_at + _QUIET_SECONDS - time.monotonic()) > 0:
            time.sleep(pause)
        self.drop_leftovers()
        self._is_watching = False

    def drop_leftovers(self, *, with_own: bool = False) -> None:
        """Cancel the waiting calls of runs that have ended, unless they have been joined. That loses no work.

        If the program submits one of them after all, it is a new call. `with_own` says that this run has ended too.
        """
        with self._lock, suppress(TaskyardError):  # then they only run in vain
            if not (with_own or (self._has_leftovers and self._all_joins_are_added())):
                return
            self._await_saved()
            self._earlier = None  # whatever the server answers, some of them may now be cancelled
            self._client.drop_resumable_calls(self.name)
            self._load()
            self._has_leftovers = False
