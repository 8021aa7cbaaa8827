"""The events that wait for a turn of the commit loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MOST_EVENTS = 2000  # of clients, in one turn
_MOST_WEIGHT = 1500  # of workers' events in one turn, which then takes a few tenths of a second at most


@dataclass(slots=True, eq=False)
class Event:
    """A change to make in a turn. After a bug its handler runs again, on a core that was rebuilt from the store."""

    handler: Callable[[], Any]
    answer: asyncio.Future[Any] | None = None  # gets the outcome, once that is on disk
    hang_up: Callable[[], None] | None = None  # closes the link of the worker that it came from, if it came from one


class Inbox:
    """Thousands of workers can report more than the server can take in. That must not keep a user waiting."""

    def __init__(self) -> None:
        self._others: list[Event] = []
        self._from_workers: deque[tuple[Event, Callable[[], int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._others or self._from_workers)

    def add(self, event: Event) -> None:
        self._others.append(event)

    def add_from_worker(self, event: Event, weigh: Callable[[], int]) -> None:
        self._from_workers.append((event, weigh))

    def take(self) -> list[Event]:
        """Remove and return the events of one turn."""
        events, left = [], _MOST_WEIGHT
        while self._from_workers and left > 0:
            event, weigh = self._from_workers.popleft()
            events.append(event)
            left -= weigh()
        events += self._others[:_MOST_EVENTS]
        del self._others[:_MOST_EVENTS]
        return events
