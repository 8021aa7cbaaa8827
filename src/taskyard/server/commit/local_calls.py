"""Recognise the turns whose commit need not wait for the disk.

A commit that is written and not synced survives `kill -9`, and is lost only if the machine stops. Suppose that a turn
only moves attached calls along, and that their client and their workers are on this machine. Then whatever loses the
commit also ends everyone who heard of it, and the calls are cancelled for want of a client. Any later commit that is
synced takes the earlier ones to the disk with it.
"""

from msgspec.structs import replace

from taskyard.core.scheduler import Effects
from taskyard.model.records import Changes
from taskyard.store.saving import Batch
from taskyard.store.values import ValueChanges

_NOTHING = Batch()
_NO_CHANGES, _NO_VALUES = Changes(), ValueChanges()


class LocalCalls:
    """The jobs and workers that cannot outlive this machine's present boot."""

    def __init__(self) -> None:
        self.jobs: set[int] = set()  # of attached calls, which may run again after a reboot, and whose client is here
        self.workers: set[str] = set()  # by name, those that last attached from this machine

    def are_all_that_changed(self, batch: Batch, effects: Effects) -> bool:
        """Return whether a turn concerns only these jobs and workers. A change that is not listed here is synced."""
        changes, values = batch.changes, batch.values
        if not (self.jobs and changes.jobs and all(job.id in self.jobs for job in changes.jobs)):
            return False
        jobs = {*(each.job for each in changes.attempts), *(each.job for each in values.appended), *values.delivered}
        if not (jobs <= self.jobs and all(name in self.workers for name, _ in effects.messages)):
            return False
        # These follow from the jobs' changes, or only free space, or are statistics.
        rest = replace(changes, jobs=[], attempts=[], outcomes=[], allocations={}, graph=None)
        rest.counters = rest.recent_use = rest.learned_stats = None
        return (
            rest == _NO_CHANGES
            and replace(values, appended=[], delivered={}, released=[], offered=[]) == _NO_VALUES
            and replace(batch, changes=_NO_CHANGES, values=_NO_VALUES) == _NOTHING
        )
