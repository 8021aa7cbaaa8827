"""The events that wait for a turn of the commit loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

Event = tuple[Callable[[], Any], asyncio.Future[Any] | None]  # a handler, and who awaits its outcome

_MOST_EVENTS = 2000  # of clients, in one turn
_MOST_WEIGHT = 1500  # of workers' events in one turn, which then takes a few tenths of a second at most


class Inbox:
    """Thousands of workers can report more than the server can take in. That must not keep a user waiting."""

    def __init__(self) -> None:
        self._others: list[Event] = []
        self._from_workers: deque[tuple[Event, Callable[[], int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._others or self._from_workers)

    def add(self, event: Event) -> None:
        self._others.append(event)

    def add_from_worker(self, handler: Callable[[], None], weigh: Callable[[], int]) -> None:
        self._from_workers.append(((handler, None), weigh))

    def take(self) -> list[Event]:
        """For one turn."""
        events, left = [], _MOST_WEIGHT
        while self._from_workers and left > 0:
            event, weigh = self._from_workers.popleft()
            events.append(event)
            left -= weigh()
        events += self._others[:_MOST_EVENTS]
        del self._others[:_MOST_EVENTS]
        return events
