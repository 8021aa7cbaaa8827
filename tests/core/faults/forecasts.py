"""Forecasts that are asked for in the middle of the storm."""

from random import Random

from taskyard.forecast import making, reading
from taskyard.model.forecasts import Goal
from taskyard.model.states import State
from tests.core.invariants import all_allocations

_BUDGET = making.Budget(work=400)


class Forecasts:
    """Checks that a forecast never fails, makes sense, and leaves the real state as it was."""

    def __init__(self, world):
        self._world, self._random = world, Random(f"forecasts {world.seed}")

    def begin(self, seconds):
        """Plan one forecast, in a third of the seeds."""
        if self._world.seed % 3 == 0:
            self._world.time.after(self._random.uniform(seconds / 4, seconds), self._check)

    def _check(self):
        server, now = self._world.server, self._world.wall_clock.now()
        if not server.up:
            return
        before = _picture(server.cluster)
        prediction = making.predict(server.scheduler, now, Goal(), _BUDGET)
        waiting = [job.id for job in server.cluster.jobs.values() if State.WAITING in job.counts]
        found = [reading.forecast_of(prediction, job) for job in waiting]
        if waiting:
            making.sooner(server.scheduler, now, self._random.choice(waiting), None, _BUDGET, 0.01)
        assert _picture(server.cluster) == before, "a forecast changed the real state"
        places = [each.position for each in found if each.position]
        assert len(set(places)) == len(places), "two jobs have one place in line"
        for each in found:
            assert each.expected_because, "a waiting job has no forecast, and is not told why"
            if each.expected_start is not None:
                assert now <= each.start_range[0] <= each.expected_start <= each.start_range[1]
                assert each.expected_end is None or each.expected_end >= each.expected_start


def _picture(cluster):
    """Return what running forward would change."""
    jobs = {job.id: (repr(job.config), job.tasks.runs(0, job.tasks.size)) for job in cluster.jobs.values()}
    allocations = [(each.record(), dict(each.running)) for each in all_allocations(cluster)]
    return cluster.now, cluster.settings, cluster.timers.next_at(), cluster.random.getstate(), jobs, allocations
