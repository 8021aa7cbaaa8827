"""Lets a request wait until something about a job has been committed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Flag, auto

from taskyard.model.calls import Results


class Topic(Flag):
    CHANGED = auto()
    OUTPUT = auto()
    FINISHED = auto()
    RESULTS = auto()  # of Python calls
    INPUT = auto()  # its task has taken some


ResultListener = Callable[[list[Results]], None]  # given none, it must look in the store


class Notifier:
    def __init__(self) -> None:
        self._watchers: dict[int, dict[asyncio.Event, Topic]] = {}
        self._listeners: dict[int, set[ResultListener]] = {}
        self._interrupted: set[asyncio.Event] = set()
        self.closed = False

    @contextmanager
    def watching(self, job: int, topics: Topic) -> Iterator[asyncio.Event]:
        """Begin to watch before looking, or the news may fall between the look and the wait."""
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
        for event, wanted in self._watchers.get(job, {}).items():
            if wanted & topics:
                event.set()

    @contextmanager
    def listening(self, job: int, listener: ResultListener) -> Iterator[None]:
        self._listeners.setdefault(job, set()).add(listener)
        try:
            yield
        finally:
            self._listeners[job].remove(listener)
            if not self._listeners[job]:
                del self._listeners[job]

    def publish_results(self, job: int, results: list[Results]) -> None:
        for listener in self._listeners.get(job, ()):
            listener(results)
        self.publish(job, Topic.RESULTS)

    def lose_results(self) -> None:
        """After a commit that failed, and may be on disk all the same."""
        for job in self._listeners:
            self.publish_results(job, [])

    def interrupt(self) -> None:
        """The requests in progress answer now, as if their time were up, and their clients ask again."""
        for job, watchers in self._watchers.items():
            self._interrupted.update(watchers)
            self.publish(job, ~Topic(0))

    def close(self) -> None:
        self.closed = True
        for job in self._watchers:
            self.publish(job, ~Topic(0))

    async def wait(self, event: asyncio.Event, deadline: float, *, interruptible: bool = True) -> bool:
        """False once the deadline, on the event loop's clock, has passed."""
        if self.closed or asyncio.get_running_loop().time() >= deadline:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await event.wait()
        event.clear()
        return not (interruptible and event in self._interrupted)


def deadline_in(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds
