"""The limit on backlogs, which follows what the workers report."""

import math

from taskyard.core.state.workers import Worker
from taskyard.model.configuration.settings import Backlog


class BacklogLimit:
    """Running sums of the workers' reported backlogs, from which the limit is worked out."""

    def __init__(self) -> None:
        self._count = self._sum = self._squares = 0  # of the backlogs that count

    def note(self, worker: Worker, backlog: int | None) -> None:
        """Replace the worker's backlog in the sums. Pass None for one that takes no work, and should not count."""
        if backlog == worker.reported_backlog:
            return
        for value, sign in ((worker.reported_backlog, -1), (backlog, +1)):
            if value is not None:
                self._count += sign
                self._sum += sign * value
                self._squares += sign * value * value
        worker.reported_backlog = backlog

    def value(self, settings: Backlog) -> int:
        """Return the limit: the mean backlog plus `sigma` standard deviations, within the settings' bounds."""
        if not self._count:
            return settings.min
        mean = self._sum // self._count
        spread = self._squares - 2 * mean * self._sum + self._count * mean * mean
        deviation = math.floor(math.sqrt(spread / self._count) + 0.5)
        return max(settings.min, min(math.floor(mean + settings.sigma * deviation), settings.max))
