"""Decide which calls of a resumable executor are new, and which join a call of an earlier run.

Each call that runs is stored with a key, an identity and a hash of its options. The key is a hash of what the call is.
The identity is random, and stands for its future in the keys of later calls, so those are new whenever it runs again.
"""

import hashlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from taskyard.client.calls.packing import CallInputs, PackedFunction, seed_prefix
from taskyard.client.calls.resuming import fingerprints, packages
from taskyard.client.calls.resuming.joined_output import JoinedOutput
from taskyard.client.client import Client
from taskyard.client.code import modules
from taskyard.client.code.snapshots import FilesChanged
from taskyard.model.call_graph import ResumeQuery, Task
from taskyard.model.errors import TaskyardError

_KEY_BYTES, _IDENTITY_BYTES = 16, 7
_QUIET_SECONDS = 1.0  # without a submission, after which the program has probably submitted all that it wants
_MOST_FUNCTIONS = 256


class _Earlier(NamedTuple):
    """A call of an earlier run."""

    task: Task
    identity: int
    options: bytes  # the hash of all its options


class Resumer:
    """What one executor knows of the earlier runs under its name.

    `await_saved` blocks until the server has all of the executor's calls so far.
    """

    def __init__(self, client: Client, name: str, await_saved: Callable[[], None], *, echo: bool) -> None:
        self.name = name
        self.code = ""  # the digest of the project's modules, as of `read_code`
        self._client, self._await_saved, self._echoes = client, await_saved, echo
        self._lock = threading.RLock()  # for all below
        self._earlier: dict[bytes, _Earlier] | None = None  # by key
        self._seen: Counter[bytes] = Counter()  # how often each call has been submitted in this run
        self._functions: dict[bytes, bytes] = {}  # the fingerprint of each pickled function, by its prefix
        self._surroundings = b""  # the hash of what all calls share
        self._project = b""  # the hash of what the project's modules depend on, apart from their text
        self._seed: bytes | None = None  # the state of numpy's generator at the first call
        self._has_leftovers = False  # an earlier run has unfinished calls, which this one may not want
        self._outputs: dict[int, JoinedOutput] = {}  # by the id of an earlier job that had unfinished calls
        self._submitted_at = 0.0  # on the monotonic clock
        self._joining: deque[CallInputs] = deque()  # the latest calls that join others; some may not be in a job yet
        self._is_watching = False  # a thread waits for the submissions to pause

    def note_surroundings(self, captured: bytes, initializer: object) -> None:
        """Take in the captured setup with which the next calls run."""
        packages.notice_changes()
        if self._seed is None:
            self._seed = seed_prefix()
        self._surroundings = fingerprints.of_surroundings(captured, initializer, self._seed)
        self._functions = {}

    def read_code(self) -> bool:
        """Read the project's modules as they are now, for the keys of the next calls. Return whether they changed."""
        while True:
            try:
                self._project = fingerprints.of_project(code := modules.capture())
                break
            except FilesChanged:  # a module was saved while it was being read
                modules.forget()
        earlier, self.code = self.code, code.digest
        return self.code != earlier

    def look_up(
        self,
        fn: Callable[..., object],
        function: PackedFunction,
        arguments: tuple[object, ...],
        keywords: Mapping[str, object],
        options: fingerprints.OptionHashes,
    ) -> CallInputs:
        """Return what makes a call join an earlier one or, if it is new, what lets a later run join it.

        A program may submit the same call many times, as for random samples. The nth joins the nth of an earlier run.
        """
        if (of_function := self._functions.get(function.prefix)) is None:
            if len(self._functions) >= _MOST_FUNCTIONS:
                self._functions = {}
            of_function = self._functions[function.prefix] = fingerprints.of_value(fn)
        code, of_arguments = self.code, fingerprints.of_arguments(arguments, keywords)
        parts = self._surroundings, self._project, options.of_result, of_function, of_arguments
        call = hashlib.sha256(b"".join(parts) + code.encode()).digest()
        with self._lock:
            if self._earlier is None:
                self._load()
            self._seen[call] += 1
            key = hashlib.sha256(call + self._seen[call].to_bytes(8)).digest()[:_KEY_BYTES]
            self._submitted_at = time.monotonic()
            found = self._earlier.get(key) if self._earlier and self._has_leftovers else None
            if found and found.options != options.of_all:  # if it is still waiting, it would run with the old ones
                self.drop_leftovers()
            if found := self._earlier.pop(key, None) if self._earlier else None:
                if output := self._outputs.get(found.task[0]):
                    output.positions.add(found.task[1])
                self._all_joins_are_added()
                self._joining.append(CallInputs(joins=found.task, identity=found.identity))
                return self._joining[-1]
            if self._has_leftovers and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._drop_once_quiet, name="taskyard-resume", daemon=True).start()
        identity = os.urandom(_IDENTITY_BYTES)
        return CallInputs(resume_key=key + identity + options.of_all, identity=int.from_bytes(identity), code=code)

    def finish_echo(self) -> None:
        """Show the last of what the joined calls have printed, once they have all ended."""
        for output in self._outputs.values():
            output.catch_up(last_time=True)

    def _all_joins_are_added(self) -> bool:
        """Return whether each call that joins another has been added to a job, and forget those that have."""
        while self._joining and self._joining[0].item:
            self._joining.popleft()
        return not self._joining

    def _load(self) -> None:
        """Read the keys of the earlier calls that have succeeded, or may still. A later call overrides an earlier."""
        earlier, query, end = {}, ResumeQuery(self.name), _KEY_BYTES + _IDENTITY_BYTES
        while page := self._client.resumable_calls(query):
            for each in page:
                self._has_leftovers |= not each.is_finished
                if self._echoes and not each.is_finished and each.job not in self._outputs:
                    self._outputs[each.job] = JoinedOutput(self._client, each.job)
                for position, entry in enumerate(each.keys, each.start):
                    if entry:
                        identity, options = int.from_bytes(entry[_KEY_BYTES:end]), entry[end:]
                        earlier[entry[:_KEY_BYTES]] = _Earlier((each.job, position), identity, options)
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
        with self._lock, suppress(TaskyardError):  # if it fails, the leftovers run although nobody needs them
            if not (with_own or (self._has_leftovers and self._all_joins_are_added())):
                return
            self._await_saved()
            self._earlier = None  # whatever the server answers, some of them may now be cancelled
            self._client.drop_resumable_calls(self.name)
            self._load()
            self._has_leftovers = False
