"""Measure how long a result takes from its attempt's end to the server's Ack. A backlog must last that long."""

_NEW_SAMPLE_WEIGHT = 0.3
_LONGEST_SECONDS = 0.5  # a server that stalls is no reason to hoard work


class RoundTrip:
    """A moving average of the round trip on one link. It times one report at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0  # the average
        self._unreported_since: float | None = None  # when the oldest unreported attempt ended
        self._timing: tuple[int, float] | None = None  # the number of the report being timed, and its start

    def ended(self, now: float) -> None:
        """Note that an attempt has ended."""
        if self._unreported_since is None:
            self._unreported_since = now

    def reported(self, number: int) -> None:
        """Note that the report with this number was sent, and time it unless another is being timed."""
        if self._timing is None and self._unreported_since is not None:
            self._timing = number, self._unreported_since
        self._unreported_since = None

    def acknowledged(self, number: int, now: float) -> None:
        """Note the server's Ack, and update the average if it covers the report being timed."""
        if self._timing and number >= self._timing[0]:
            self.seconds += _NEW_SAMPLE_WEIGHT * (min(now - self._timing[1], _LONGEST_SECONDS) - self.seconds)
            self._timing = None
