"""How long a worker waits between its tries to reach the server."""

import random

_FIRST_SECONDS = 0.02
_LONGEST_LOCAL_SECONDS, _LONGEST_REMOTE_SECONDS = 0.5, 2.0


class Pauses:
    """They grow, and are random, so that thousands of workers do not all call a restarted server at once."""

    def __init__(self, *, remote: bool) -> None:
        self._longest_seconds = _LONGEST_REMOTE_SECONDS if remote else _LONGEST_LOCAL_SECONDS
        self._seconds = _FIRST_SECONDS

    def reset(self) -> None:
        self._seconds = _FIRST_SECONDS

    def next(self) -> float:
        seconds, self._seconds = self._seconds, min(2 * self._seconds, self._longest_seconds)
        return random.uniform(seconds / 2, seconds)
