"""Timers for the core, which has no clock of its own."""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count


class Timers:
    """Actions to run at later times, each under a key by which it can be replaced or cancelled."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []  # time, serial and key; may have outdated entries
        self._actions: dict[Hashable, tuple[int, Callable[[], object]]] = {}  # by key, with the current serial
        self._serials = count()  # tell a key's current entry from older ones, and break ties

    def __contains__(self, key: Hashable) -> bool:
        return key in self._actions

    def set(self, key: Hashable, at: float, action: Callable[[], object]) -> None:
        """Run `action` at this time, in place of any timer with the same key."""
        serial = next(self._serials)
        self._actions[key] = serial, action
        heappush(self._heap, (at, serial, key))

    def cancel(self, key: Hashable) -> None:
        """Drop the timer with this key, if there is one."""
        self._actions.pop(key, None)
        if len(self._heap) > 2 * len(self._actions) + 16:
            current = {serial for serial, _ in self._actions.values()}
            self._heap = [entry for entry in self._heap if entry[1] in current]
            heapify(self._heap)

    def next_at(self) -> float | None:
        """Return the earliest time at which a timer may be due, or None if there is none."""
        return self._heap[0][0] if self._heap else None

    def drop_outdated(self) -> None:
        """Make `next_at` exact, by dropping the earliest entries of timers that were cancelled or replaced."""
        while self._heap and self._actions.get(self._heap[0][2], (None,))[0] != self._heap[0][1]:
            heappop(self._heap)

    def time_of(self, key: Hashable) -> float | None:
        """Return when the timer with this key is due, or None if there is none. It looks through all timers."""
        if key not in self._actions:
            return None
        return next(at for at, serial, _ in self._heap if serial == self._actions[key][0])

    def run_until(self, now: float) -> None:
        """Run the actions that are due by `now`, earliest first."""
        while self._heap and self._heap[0][0] <= now:
            _, serial, key = heappop(self._heap)
            if key in self._actions and self._actions[key][0] == serial:
                self._actions.pop(key)[1]()
