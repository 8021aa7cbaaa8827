"""How long a worker waits between its tries to reach the server."""

import random

from taskyard.model.back_off import BackOff

_LOCAL = BackOff(first_seconds=0.02, longest_seconds=0.5)
_REMOTE = BackOff(first_seconds=0.02, longest_seconds=2.0)


class ReconnectDelay:
    """Exponential back-off with jitter, so that thousands of workers do not all call a restarted server at once."""

    def __init__(self, *, remote: bool) -> None:
        self._back_off = _REMOTE if remote else _LOCAL
        self._failures = 0  # in a row

    def reset(self) -> None:
        """Go back to the shortest delay, after a connection has succeeded."""
        self._failures = 0

    def next_seconds(self) -> float:
        """Count one more failure, and return how long to wait before the next try."""
        seconds = self._back_off.seconds(self._failures)
        self._failures += 1
        return random.uniform(seconds / 2, seconds)
