"""Decide how long each task runs in a forecast, from what was known when the forecast began."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from math import fsum, inf

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.forecasts import Assumption, Basis
from taskyard.model.records import PastRun

# Which of the suggested run times is taken, from 0 for the shortest to 1 for the longest.
_QUANTILES = {Assumption.EARLY: 0.2, Assumption.LIKELY: 0.5, Assumption.LATE: 0.85}
# What the mean of a job's finished tasks is multiplied by.
_ESTIMATE_FACTORS = {Assumption.EARLY: 0.85, Assumption.LIKELY: 1.0, Assumption.LATE: 1.15}
_DECAY = 0.75  # the weight of a past job, over that of the next
_OTHER_LIMIT_WEIGHT = 0.25  # of a past job with another time limit
_LIMIT_WEIGHT = 0.2  # of the limit itself, once it is nearly reached
_SHORTEST_SECONDS = 1e-4  # so that time always moves on


class Durations:
    """The run times of one forecast. What the core learns from them during the forecast does not change them."""

    def __init__(self, cluster: ClusterState, assumption: Assumption) -> None:
        self._assumption = assumption
        self._history = dict(cluster.run_history.by_user)
        self._estimates: dict[int, float | None] = {}  # each job's, from before any task of it ended in the forecast

    def of_attempt(self, job: Job, limit: float | None, age_seconds: float, *, is_paused: bool) -> tuple[float, Basis]:
        """Return the whole run time of an attempt that has already run for a while, and what that rests on.

        It is infinite if nothing is known. A paused task may stay so, and then only its time limit ends it.
        """
        seconds, basis = self._expected(job, limit, age_seconds)
        if is_paused and self._assumption is not Assumption.EARLY:
            seconds, basis = inf, Basis.UNKNOWN
        if limit and seconds >= limit:
            seconds, basis = limit, Basis.LIMIT
        if basis is Basis.UNKNOWN and self._assumption is Assumption.EARLY:
            seconds = 1.25 * age_seconds
        return max(seconds, age_seconds, _SHORTEST_SECONDS), basis

    def _expected(self, job: Job, limit: float | None, age_seconds: float) -> tuple[float, Basis]:
        """Return the run time that the job's finished tasks suggest or, without any, its user's latest jobs."""
        estimate = self._estimates.setdefault(job.id, job.estimate_seconds)
        if self._assumption is Assumption.LIMITS:
            return inf, Basis.UNKNOWN
        if estimate is not None:
            seconds = estimate * _ESTIMATE_FACTORS[self._assumption]
            overrun = max(age_seconds - estimate, 0)  # a task that is late is expected to be as late again
            return max(seconds, age_seconds + overrun), Basis.FINISHED_TASKS
        past = self._history.get(job.user, ()) if job.kind.runs_as == "command" else ()
        likely = sorted(each for each in _suggested(past, limit) if each[0] > age_seconds)
        if not likely:
            return inf, Basis.UNKNOWN
        if limit and age_seconds < limit:  # the longer it has run, the likelier it is to use all of its limit
            likely.append((limit, _LIMIT_WEIGHT * age_seconds / limit))
        times, weights = zip(*likely, strict=True)
        totals = list(accumulate(weights))
        seconds = times[bisect_left(totals, _QUANTILES[self._assumption] * totals[-1])]
        if self._assumption is Assumption.LIKELY:  # a wait adds up many run times, so the rare long ones count too
            seconds = (seconds + fsum(time * weight for time, weight in likely) / totals[-1]) / 2
        return seconds, Basis.EARLIER_JOBS


def _suggested(past: tuple[PastRun, ...], limit: float | None) -> Iterator[tuple[float, float]]:
    """Yield the run time that each comparable past job suggests for a task with this time limit, and its weight.

    A job with another limit suggests the same fraction of the limit. The limit itself counts as a job before the
    oldest, so that one quick trial run is not taken for the rule.
    """
    for later_jobs, (seconds, its_limit) in enumerate(reversed(past)):
        if its_limit == limit:
            yield seconds, _DECAY**later_jobs
        elif limit and its_limit:
            yield limit * seconds / its_limit, _OTHER_LIMIT_WEIGHT * _DECAY**later_jobs
    if limit:
        yield limit, _OTHER_LIMIT_WEIGHT * _DECAY ** len(past)
