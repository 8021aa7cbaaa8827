"""Tell the server when no future is left for a result that it keeps in a blob."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from taskyard.client.requests.calls import CallRequests
from taskyard.model.call_graph import MOST_RELEASES, RENEWAL_SECONDS, Release
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.text import encode_json
from taskyard.transport import http_client

_GATHER_SECONDS = 0.005  # so that one message and one commit serve many releases
_RETRY_SECONDS = 1.0
_REQUEST_SECONDS = 5.0


class Hold:
    """Keeps the blobs of one outcome on the server, for as long as some future refers to this object."""

    __slots__ = ("__weakref__",)


class HeldResults:
    """The holds of one process on one server. A thread sends their releases, and lasts only while there are any.

    `on_link` takes a job and its releases if it can send them more cheaply than a request, and returns whether it did.
    """

    def __init__(self, client: CallRequests, on_link: Callable[[int, list[int]], bool]) -> None:
        self._client, self._on_link, self._pid = client, on_link, os.getpid()
        self._lock = threading.Lock()  # for the next two fields
        self._holds: dict[int, dict[int, weakref.ref[Hold]]] = {}  # by job and first position, until they are released
        self._has_thread = False
        self._sending = threading.Lock()  # for the next field
        self._dropped: dict[int, set[int]] = {}  # the holds that have died, and are still to be released
        self._deaths: SimpleQueue[tuple[int, int]] = SimpleQueue()  # the garbage collector may put, under any lock
        self._wakes: SimpleQueue[None] = SimpleQueue()  # for the thread, which must not take a death past `flush`
        atexit.register(self._release_all)

    def hold(self, job: int, start: int) -> Hold:
        """Return the hold on the outcome that begins at this position of a job."""
        with self._lock:
            holds = self._holds.setdefault(job, {})
            if (hold := holds[start]() if start in holds else None) is None:
                holds[start] = weakref.ref(hold := Hold(), lambda _: self._note_death(job, start))
            if not self._has_thread:
                with suppress(RuntimeError):  # no thread can start late in the program's exit, which releases all
                    threading.Thread(target=self._serve, name="taskyard-release", daemon=True).start()
                    self._has_thread = True
        return hold

    def _note_death(self, job: int, start: int) -> None:
        self._deaths.put((job, start))
        self._wakes.put(None)

    def _serve(self) -> None:
        """Send releases as holds die, and renew the others now and then, until none is left."""
        renewal_at = time.monotonic() + RENEWAL_SECONDS
        while True:
            with suppress(Empty):
                self._wakes.get(timeout=_RETRY_SECONDS if self._dropped else max(renewal_at - time.monotonic(), 0))
            time.sleep(_GATHER_SECONDS)
            while not self._wakes.empty():
                self._wakes.get()
            self.flush()
            if time.monotonic() >= renewal_at:
                renewal_at = time.monotonic() + RENEWAL_SECONDS
                for job in list(self._holds):
                    self._send(job, [])
            with self._lock:
                if not self._holds:
                    self._has_thread = False
                    return

    def flush(self) -> None:
        """Send the releases that are due. Those that the server does not answer are kept for another try."""
        with self._sending:
            while not self._deaths.empty():
                job, start = self._deaths.get()
                self._dropped.setdefault(job, set()).add(start)
            for job, dropped in list(self._dropped.items()):
                while starts := [dropped.pop() for _ in range(min(len(dropped), MOST_RELEASES))]:
                    if not self._release(job, starts):
                        dropped.update(starts)
                        return
                del self._dropped[job]

    def _release(self, job: int, starts: list[int]) -> bool:
        """Release those of these holds that have not been taken again, and return whether the server answered."""
        holds = self._holds.get(job, {})
        starts = [start for start in starts if start in holds and holds[start]() is None]
        if starts and not (self._on_link(job, starts) or self._send(job, starts)):
            return False
        with self._lock:
            for start in starts:
                if holds[start]() is None:
                    del holds[start]
            if not holds:
                self._holds.pop(job, None)
        return True

    def _send(self, job: int, starts: list[int] | None) -> bool:
        """Send one request, and return False if it is worth sending again. It never starts a server."""
        body = encode_json(Release(starts))
        try:
            path = f"/jobs/{job}/release-results"
            http_client.request(self._client.endpoint, "POST", path, body, timeout=_REQUEST_SECONDS)
        except (http_client.NoAnswer, Unavailable):
            return False
        except TaskyardError:  # the server frees them anyway, once it finds that this process has gone
            pass
        return True

    def _release_all(self) -> None:
        """Release everything as the program exits. If the server does not answer, it notices that later."""
        if self._pid == os.getpid():
            all(self._send(job, None) for job in list(self._holds))
