"""Exponential back-off: how long to pause before trying again something that keeps failing."""

from typing import NamedTuple

_MOST_STEPS = 32  # far past any longest pause, and small enough that the power cannot overflow


class BackOff(NamedTuple):
    """A pause that grows by a factor after each failure, up to a limit. The caller keeps the count and the clock."""

    first_seconds: float
    longest_seconds: float
    factor: int = 2

    def seconds(self, earlier_pauses: int) -> float:
        """Return the length of the pause that follows this many others in a row. Pass 0 for the first."""
        return min(self.first_seconds * float(self.factor ** min(earlier_pauses, _MOST_STEPS)), self.longest_seconds)
