"""Make the runs of one forecast, each on a copy of its own, and try what would let a job start sooner."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

import msgspec

from taskyard.core.scheduler import Scheduler, events
from taskyard.forecast.copies import cpu_seconds, on_copy
from taskyard.model import api
from taskyard.model.errors import TaskyardError
from taskyard.model.forecasts import Assumption, Future, Goal, Prediction
from taskyard.model.resources import TaskConfig
from taskyard.model.units import WHOLE, exact_size, format_duration

_LEAST_SAVING_SECONDS = 30.0  # a start is much sooner if it saves this much, and half of the wait
_MINUTES = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, *(60 * hours for hours in (2, 3, 4, 6, 8, 12, 18, 24, 48, 96, 168)))
_MEBIBYTE = 2**20


@dataclass(frozen=True, slots=True)
class Budget:
    """How much one run may do. It is cut short once it has used up both parts."""

    work: int  # steps and started tasks, so that a short queue gets a whole forecast however busy the machine is
    seconds: float = 0.0

    def start(self) -> Callable[[int], bool]:
        """Return the function that tells a run, which begins now, whether it has used up this budget."""
        deadline = time.monotonic() + self.seconds
        return lambda work: work >= self.work and time.monotonic() >= deadline


def run(scheduler: Scheduler, wall_now: float, assumption: Assumption, goal: Goal, budget: Budget) -> Future:
    """Run a copy of the scheduler into the future."""
    return on_copy(lambda: scheduler.run_forward(wall_now, assumption, goal, budget.start()), Future)


def predict(scheduler: Scheduler, wall_now: float, goal: Goal, budget: Budget) -> Prediction:
    """Make the three runs of a forecast. The scheduler is left as it is."""
    assumptions = Assumption.LIKELY, Assumption.EARLY, Assumption.LATE
    return Prediction(wall_now, *(run(scheduler, wall_now, each, goal, budget) for each in assumptions))


def sooner(
    scheduler: Scheduler, wall_now: float, job: int, wait_seconds: float | None, budget: Budget, most_seconds: float
) -> list[api.Sooner]:
    """Find, for each option, the least reduction with which a waiting job would start much sooner.

    `wait_seconds` is its expected wait, if it has one. After `most_seconds` of CPU time no further value is tried.
    """
    deadline, found = cpu_seconds() + most_seconds, []
    latest = inf if wait_seconds is None else min(wait_seconds / 2, wait_seconds - _LEAST_SAVING_SECONDS)
    if latest < 0 or not (asked := scheduler.jobs.adjustable(job)):
        return []
    for option, values in _reductions(*asked):
        wait_with = partial(_wait_with, scheduler, wall_now, Goal(job, seconds=latest), budget, option)
        best, low, high = None, 0, len(values)
        while low < high and cpu_seconds() < deadline:
            at = (low + high) // 2 if best else 0  # if the smallest value does not help, no other is tried
            if (wait := on_copy(partial(wait_with, values[at]), float)) == inf:
                high = at
            else:
                best, low = api.Sooner(option, values[at], wall_now + wait), at + 1
        if best:
            found.append(best)
    return found


def _wait_with(scheduler: Scheduler, wall_now: float, goal: Goal, budget: Budget, option: str, value: str) -> float:
    """Update the goal's job on a scheduler that is a copy, and return its wait. That is infinite if it is too long."""
    job, change = goal.job or 0, msgspec.convert({option: value}, api.Update, strict=False)
    try:
        scheduler.handle(events.Update({job: None}, change, False, wall_now))
    except TaskyardError:
        return inf
    outlook = scheduler.run_forward(wall_now, Assumption.LIKELY, goal, budget.start()).outlooks.get(job)
    return inf if outlook is None or outlook.start is None else outlook.start


def _reductions(config: TaskConfig, needed_seconds: float) -> Iterator[tuple[api.ReducedOption, list[str]]]:
    """Yield each option with the smaller values that are worth trying, the smallest first."""
    request, limits = config.request, (60.0 * minutes for minutes in _MINUTES)
    yield (
        "time",
        [format_duration(each) for each in limits if needed_seconds < each < (config.time_limit_seconds or inf)],
    )
    yield "gpus", [str(count) for count in _counts_below(request.gpus // WHOLE)]
    yield "cpus", [str(count) for count in _counts_below(request.cpus // WHOLE)]
    mebibytes = [request.mem_bytes * eighths // 8 // _MEBIBYTE for eighths in (1, 2, 4, 6)]
    yield "mem", [exact_size(each * _MEBIBYTE) for each in mebibytes if each]


def _counts_below(count: int) -> list[int]:
    """Return up to 15 whole numbers that are spread evenly below this one, and at least 1."""
    return sorted({count * sixteenths // 16 for sixteenths in range(1, 16)} - {0})
