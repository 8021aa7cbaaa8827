"""The wall clock, for `--begin`. Unlike the core's clock it runs while the server is down, and it may be set."""

from math import inf
from random import Random

from taskyard.core.scheduler import events
from taskyard.model.timing.moments import parse_moment

_EPOCH = 1000.0


class WallClock:
    """It has a source of chance of its own, so that the seeds in which no job uses it stay as they are."""

    def __init__(self, world):
        self._time, self._random = world.time, Random(f"wall clock {world.seed}")
        self._rate = 0.4 if world.seed % 10 in (0, 2) else 0
        self._offset = _EPOCH
        self.latest = 0.0  # the latest time that the server has read from it
        for _ in range(2 if self._rate or world.seed % 20 == 4 else 0):
            self._time.after(self._random.uniform(0, 12), self._set, self._random.uniform(-4, 4))

    def _set(self, seconds):
        self._offset += seconds

    def now(self):
        return self._time.now + self._offset

    def begin_option(self):
        """Return the option that makes a new job wait for a time, or no option."""
        return {"begin_at": self.now() + self._random.uniform(-1, 15)} if self._random.random() < self._rate else {}

    def begin_change(self):
        """Return the change that gives a job another time, or no change."""
        if self._random.random() >= self._rate:
            return {}
        self.latest = max(self.latest, self.now())
        return {"begin": self._random.choice(["now", "1s", "6s"])}

    def begin_at(self, changes):
        """Return the Unix time that these changes ask for, as the server works it out."""
        return parse_moment(changes["begin"], self.now()) if "begin" in changes else None

    def report_to(self, scheduler):
        """Tell the scheduler the time if a job's has come, as the server's timekeeper does."""
        self.latest = max(self.latest, self.now())
        if scheduler.jobs.next_begin_at() <= self.now() or scheduler.calendar.needs_wall_clock():
            scheduler.handle(events.WallClock(self.now()))

    def seconds_until_needed(self, scheduler):
        """Return when the server should next read the clock, or None if no job waits for it."""
        if scheduler.calendar.needs_wall_clock():
            return 0.5
        at = scheduler.jobs.next_begin_at()
        return None if at == inf else min(max(at - self.now(), 0) + 1e-6, 0.5)
