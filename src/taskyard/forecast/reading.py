"""Read one job's forecast out of the runs that were made for all jobs."""

from bisect import bisect_left
from heapq import nlargest
from math import inf

from taskyard.model import api
from taskyard.model.forecasts import Basis, Future, Outlook, Prediction
from taskyard.model.reporting import waiting_forecasts as words

# The runs know nothing of jobs that have yet to arrive, or of surprises. These widen the range to allow for that.
_EARLIEST_PART = 0.3  # of the expected wait, beyond what a --begin or a booking has fixed
_LATEST_MULTIPLE = 1.6  # of the wait when tasks run long
_MOST_USERS = 10
_JOBS_NAMED = 3  # of each user
_NOTHING = Outlook()


def position_of(future: Future, job: int) -> int | None:
    """Return a job's place in the line, or None if no waiting task of it is expected to start."""
    if position := future.outlooks.get(job, _NOTHING).position:
        return position
    at = bisect_left(future.unreached, job)
    return len(future.line) + at + 1 if future.unreached[at : at + 1] == [job] else None


def times_of(prediction: Prediction, job: int, task: int | None = None) -> api.Forecast:
    """Return a job's position and times. With `task`, which is a position in the job, the start is that task's."""
    likely, made_at = prediction.likely, prediction.made_at
    outlook = likely.outlooks.get(job, _NOTHING)
    found = api.Forecast(position=position_of(likely, job))
    if outlook.end is not None:
        found.expected_end = made_at + outlook.end
    if (wait := _wait(likely, job, task)) is None:
        return found
    waits = [
        wait,
        *(each for run in (prediction.early, prediction.late) if (each := _wait(run, job, task)) is not None),
    ]
    low, high = min(waits), max(waits)
    if outlook.basis is not Basis.BEGIN or wait != outlook.start:
        low, high = min(low, outlook.fixed + _EARLIEST_PART * (wait - outlook.fixed)), _LATEST_MULTIPLE * high
    found.expected_start, found.start_range = made_at + wait, (made_at + low, made_at + high)
    return found


def _wait(future: Future, job: int, task: int | None) -> float | None:
    """Return the wait of a job's next task in one run, or that of a certain task."""
    outlook = future.outlooks.get(job, _NOTHING)
    if task is None or not outlook.later:
        return outlook.start
    return next((at for position, at in outlook.later if position >= task), None)


def forecast_of(prediction: Prediction, job: int, task: int | None = None) -> api.Forecast:
    """Return the whole forecast of a job that has waiting tasks: also what it rests on, and who is ahead."""
    found, likely = times_of(prediction, job, task), prediction.likely
    outlook = likely.outlooks.get(job, _NOTHING)
    if found.expected_start is not None:
        is_next = _wait(likely, job, task) == outlook.start
        found.expected_because = words.basis(outlook.basis, outlook.after) if is_next else words.AFTER_OTHER_TASKS
    elif found.position and likely.unknown:
        found.expected_because = words.unknown_run_time(likely.unknown)
    elif found.position and likely.reached < inf:
        found.expected_because = words.beyond_reach(likely.reached)
    else:
        found.expected_because = words.AWAITS_POOL if likely.has_pools else words.NEVER_STARTS
    if found.position:
        found.ahead = _ahead(likely, found.position)
    return found


def _ahead(future: Future, position: int) -> list[api.Ahead]:
    """Return the users who have the most jobs before this place in the line."""
    counts = {user: bisect_left(places, position - 1) for user, places in future.places.items()}
    line, found = future.line, []
    for user in nlargest(_MOST_USERS, filter(counts.get, counts), key=counts.__getitem__):
        places = future.places[user][: min(counts[user], _JOBS_NAMED)]
        jobs = [line[at] if at < len(line) else future.unreached[at - len(line)] for at in places]
        found.append(api.Ahead(user, counts[user], jobs))
    return found
