"""The actions that wait for a turn of the commit loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from taskyard.model.messages import wire

_MOST_ACTIONS = 2000  # of clients, in one turn
_MOST_WEIGHT = 1500  # of workers' actions in one turn, which then takes a few tenths of a second at most
# After a restart, the reports of the first workers to return must not keep the others out until they count as lost.
_MOST_WEIGHT_WHILE_JOINING = 150


class Peer(Protocol):
    """The commit loop's view of a worker's link. `Link` in `streams/links.py` describes each part."""

    urgent_orders: int

    def send(self, message: wire.Order) -> None: ...
    def flush(self) -> None: ...
    async def confirm(self) -> None: ...
    def close(self) -> None: ...


@dataclass(slots=True, eq=False)
class Action:
    """A change to make in a turn. After a bug its handler runs again, on a scheduler rebuilt from the store."""

    handler: Callable[[], Any]  # usually gives the scheduler an event, and may add to the turn's batch
    answer: asyncio.Future[Any] | None = None  # gets the outcome, once that is on disk
    hang_up: Callable[[], None] | None = None  # closes the link of the worker that it came from, if it came from one


class Inbox:
    """Holds the waiting actions, and gives each turn a bounded amount of them.

    Thousands of workers can report more than the server can take in, and that must not keep a user waiting.
    """

    def __init__(self) -> None:
        self._others: list[Action] = []
        self._from_workers: deque[tuple[Action, Callable[[], int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._others or self._from_workers)

    def add(self, action: Action) -> None:
        """Queue an action that may pass those of workers."""
        self._others.append(action)

    def add_from_worker(self, action: Action, weigh: Callable[[], int]) -> None:
        """Queue a worker's action. `weigh` is asked for its cost only when it is taken, since it may grow."""
        self._from_workers.append((action, weigh))

    def take(self) -> list[Action]:
        """Remove and return the actions of one turn."""
        is_joining = any(action.hang_up for action in self._others[:_MOST_ACTIONS])
        actions, left = [], _MOST_WEIGHT_WHILE_JOINING if is_joining else _MOST_WEIGHT
        while self._from_workers and left > 0:
            action, weigh = self._from_workers.popleft()
            actions.append(action)
            left -= weigh()
        actions += self._others[:_MOST_ACTIONS]
        del self._others[:_MOST_ACTIONS]
        return actions
