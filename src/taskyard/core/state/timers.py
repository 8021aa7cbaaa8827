"""What is to happen at a later time."""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []
        self._actions: dict[Hashable, tuple[int, Callable[[], object]]] = {}
        self._serials = count()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._actions

    def set(self, key: Hashable, at: float, action: Callable[[], object]) -> None:
        """Replaces the timer with this key."""
        serial = next(self._serials)
        self._actions[key] = serial, action
        heappush(self._heap, (at, serial, key))

    def cancel(self, key: Hashable) -> None:
        """Drop the timer with this key, if there is one."""
        self._actions.pop(key, None)
        if len(self._heap) > 2 * len(self._actions) + 16:
            self._heap = [each for each in self._heap if self._actions.get(each[2], (None,))[0] == each[1]]
            heapify(self._heap)

    def next_at(self) -> float | None:
        return self._heap[0][0] if self._heap else None

    def run_until(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            _, serial, key = heappop(self._heap)
            if key in self._actions and self._actions[key][0] == serial:
                self._actions.pop(key)[1]()
