"""The clock that the server gives the scheduler."""

import time
from collections.abc import Callable

TICK_SECONDS = 1.0


class UptimeClock:
    """Counts only the time in which the server ran.

    The server reads it at least once a tick. A longer gap means that the process was frozen, or the machine asleep, and
    must not count as a worker's silence. The wall clock plays no part.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._last_read = source()
        self._now = 0.0

    def now(self) -> float:
        """Return the seconds for which the server has run since this clock was made."""
        reading = self._source()
        self._now += min(reading - self._last_read, 1.5 * TICK_SECONDS)
        self._last_read = reading
        return self._now
