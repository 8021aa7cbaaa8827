"""Lets a request wait until something about a job has been committed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Flag, auto


class Topic(Flag):
    CHANGED = auto()
    OUTPUT = auto()
    FINISHED = auto()
    RESULTS = auto()  # of Python calls
    INPUT = auto()  # its task has taken some


class News:
    def __init__(self) -> None:
        self._watchers: dict[int, dict[asyncio.Event, Topic]] = {}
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
            if not watchers:
                del self._watchers[job]

    def publish(self, job: int, topics: Topic) -> None:
        for event, wanted in self._watchers.get(job, {}).items():
            if wanted & topics:
                event.set()

    def close(self) -> None:
        self.closed = True
        for job in self._watchers:
            self.publish(job, ~Topic(0))

    async def wait(self, event: asyncio.Event, deadline: float) -> bool:
        """False once the deadline, on the event loop's clock, has passed."""
        if self.closed or asyncio.get_running_loop().time() >= deadline:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await event.wait()
        event.clear()
        return True


def deadline_in(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds
