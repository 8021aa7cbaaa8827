"""Lets a request wait until something about a job has been committed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Flag, auto

from taskyard.model.calls import Results


class Topic(Flag):
    """The kinds of change to a job that a request can wait for."""

    CHANGED = auto()  # any of its tasks, or its config
    OUTPUT = auto()  # there is more, or an attempt with output has ended
    FINISHED = auto()
    RESULTS = auto()  # of Python calls
    INPUT = auto()  # its task has taken some


ResultListener = Callable[[list[Results]], None]  # given none, it must look in the store


class Notifier:
    """Wakes the requests that wait for a change to a job, and hands calls' results to their clients' sessions."""

    def __init__(self) -> None:
        self._watchers: dict[int, dict[asyncio.Event, Topic]] = {}  # by job
        self._listeners: dict[int, set[ResultListener]] = {}  # by job
        self._interrupted: set[asyncio.Event] = set()  # the watchers that are to answer now
        self.closed = False  # the server is ending

    @contextmanager
    def watching(self, job: int, topics: Topic) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever one of these topics is published for the job.

        Begin to watch before looking at the job, or a change may fall between the look and the wait.
        """
        event = asyncio.Event()
        watchers = self._watchers.setdefault(job, {})
        watchers[event] = topics
        try:
            yield event
        finally:
            del watchers[event]
            self._interrupted.discard(event)
            if not watchers:
                del self._watchers[job]

    def publish(self, job: int, topics: Topic) -> None:
        """Wake the requests that watch this job for any of these topics."""
        for event, wanted in self._watchers.get(job, {}).items():
            if wanted & topics:
                event.set()

    @contextmanager
    def listening(self, job: int, listener: ResultListener) -> Iterator[None]:
        """Call `listener` with each batch of the job's results while the block runs."""
        self._listeners.setdefault(job, set()).add(listener)
        try:
            yield
        finally:
            self._listeners[job].remove(listener)
            if not self._listeners[job]:
                del self._listeners[job]

    def publish_results(self, job: int, results: list[Results]) -> None:
        """Give newly committed results to the job's listeners, and wake the requests that wait for them."""
        for listener in self._listeners.get(job, ()):
            listener(results)
        self.publish(job, Topic.RESULTS)

    def send_to_store(self, job: int) -> None:
        """Make the job's listeners look in the store, where there is more than its results."""
        for listener in self._listeners.get(job, ()):
            listener([])

    def lose_results(self) -> None:
        """Make every listener look in the store, after a commit that failed and may be on disk all the same."""
        for job in self._listeners:
            self.publish_results(job, [])

    def interrupt(self) -> None:
        """Make the waiting requests answer now, as if their time were up, so that their clients ask again."""
        for job, watchers in self._watchers.items():
            self._interrupted.update(watchers)
            self.publish(job, ~Topic(0))

    def close(self) -> None:
        """End all waits, now and in future, because the server is ending."""
        self.closed = True
        for job in self._watchers:
            self.publish(job, ~Topic(0))

    async def wait(self, event: asyncio.Event, deadline: float, *, interruptible: bool = True) -> bool:
        """Wait until the event is set or the deadline comes, and return whether the caller should look again.

        The result is False if the deadline had already passed, or the wait was interrupted.
        """
        if self.closed or asyncio.get_running_loop().time() >= deadline:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await event.wait()
        event.clear()
        return not (interruptible and event in self._interrupted)


def deadline_in(seconds: float) -> float:
    """Return the time on the event loop's clock that lies this many seconds ahead."""
    return asyncio.get_running_loop().time() + seconds
