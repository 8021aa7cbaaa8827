"""Score the forecasts that the server would have given at submission, for `simulate --forecast`."""

from random import Random
from statistics import median

import msgspec

from taskyard.core.scheduler import Scheduler
from taskyard.forecast import making, reading
from taskyard.model.forecasts import Assumption, Goal, Outlook
from taskyard.model.units import format_duration
from taskyard.simulate.crew import Stint

SAMPLE_JOBS = 2000  # each forecast costs as much as replaying some hundred jobs
_BUDGET = making.Budget(work=5000)  # it has no limit in seconds, so that every run gives the same scores


class Scores(msgspec.Struct, kw_only=True):
    """How good the forecasts were for the sampled jobs that had to wait. Errors are in seconds."""

    sampled: int  # the jobs that were drawn
    waited: int  # those that did not start at once
    scored: int  # of those, the ones that got an expected start, and then started
    median_error: float | None
    median_error_from_limits: float | None  # of a forecast in which every task runs until its time limit
    error_ratio: float | None  # of the two, over the jobs that have both forecasts
    range_coverage: float | None  # the fraction whose start was within the 80% range

    def cells(self) -> dict[str, str]:
        """Format the scores for a column of the table, by the titles of its rows."""
        ours, theirs = self.median_error, self.median_error_from_limits
        return {
            "Forecasts scored": f"{self.scored:,} of {self.waited:,} sampled waits",
            "Their median error": "" if ours is None else format_duration(ours),
            "From time limits alone": "" if theirs is None else format_duration(theirs),
            "Ratio of those errors": "" if self.error_ratio is None else f"{self.error_ratio:.2f}",
            "Starts within the 80% range": "" if self.range_coverage is None else f"{self.range_coverage:.0%}",
        }


class Sample:
    """Draws jobs of a replay at random, and keeps the forecast that each gets as it is submitted."""

    def __init__(self, jobs: int, seed: int) -> None:
        self._drawn = set(Random(seed).sample(range(jobs), min(jobs, SAMPLE_JOBS)))  # by their order of arrival
        self._new: list[int] = []  # the ids of those that have arrived in this turn
        self._waited = 0
        # By job: the expected start, its range, and the start that time limits alone suggest.
        self._forecasts: dict[int, tuple[float, tuple[float, float], float | None]] = {}

    def arrived(self, number: int, job: int) -> None:
        """Note a job's arrival. `number` is its place in the order of arrival, from 0, and `job` is its id."""
        if number in self._drawn:
            self._new.append(job)

    def after_step(self, scheduler: Scheduler) -> None:
        """Make the forecasts of the drawn jobs that have just arrived, and have not started at once."""
        new, self._new, now = self._new, [], scheduler.now
        for job in new:
            if job not in scheduler.jobs or scheduler.jobs.workers(job):
                continue
            self._waited += 1
            found = reading.times_of(making.predict(scheduler, now, Goal(job), _BUDGET), job)
            if found.expected_start is not None and found.start_range:
                by_limits = making.run(scheduler, now, Assumption.LIMITS, Goal(job), _BUDGET)
                wait = by_limits.outlooks.get(job, Outlook()).start
                self._forecasts[job] = found.expected_start, found.start_range, None if wait is None else now + wait

    def scores(self, stints: list[Stint]) -> Scores:
        """Compare the forecasts with the starts that followed."""
        starts: dict[int, float] = {}
        for stint in stints:
            if stint.job in self._forecasts:
                starts[stint.job] = min(stint.began, starts.get(stint.job, stint.began))
        cases = [(start, *self._forecasts[job]) for job, start in starts.items()]
        errors = [abs(expected - start) for start, expected, _, _ in cases]
        pairs = [(abs(ours - start), abs(theirs - start)) for start, ours, _, theirs in cases if theirs is not None]
        from_limits = median(theirs for _, theirs in pairs) if pairs else None
        within_range = sum(low <= start <= high for start, _, (low, high), _ in cases)
        return Scores(
            sampled=len(self._drawn),
            waited=self._waited,
            scored=len(cases),
            median_error=median(errors) if cases else None,
            median_error_from_limits=from_limits,
            error_ratio=median(ours for ours, _ in pairs) / from_limits if from_limits else None,
            range_coverage=within_range / len(cases) if cases else None,
        )
