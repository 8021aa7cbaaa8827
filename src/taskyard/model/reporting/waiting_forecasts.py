"""Put forecasts into words, for the command line and the web pages alike."""

from collections.abc import Callable

from taskyard.model import api
from taskyard.model.forecasts import Basis
from taskyard.model.reporting.waiting_words import from_now, ordinal, roughly
from taskyard.model.text import joined_with_and, plural

AFTER_OTHER_TASKS = "after the tasks before it in its job"
AT_BEGIN = "at the earliest"
AWAITS_POOL = "none of the present workers is expected to take it, and a pool's next worker cannot be foreseen"
HELD = "nobody can foresee when it will be released"
NEVER_STARTS = "as things stand, waiting alone will not let it start"
NOT_READY = "the forecast is not ready yet, so ask again in a few seconds"
WOULD_NOT_WAIT = "it would be held, or skipped for what it depends on"
_USERS_NAMED = 3


def basis(what: Basis, job: int) -> str:
    """Say what an expected start rests on. `job` is the one whose task ends just before it."""
    return {
        Basis.FREE: "since its resources are free",
        Basis.LIMIT: f"when job {job} reaches its time limit",
        Basis.FINISHED_TASKS: f"when a task of job {job} should end, going by its finished ones",
        Basis.EARLIER_JOBS: f"when job {job} should end, going by its user's earlier jobs",
        Basis.BEGIN: AT_BEGIN,
        Basis.TIMER: "when a delay ends, such as that before a retry",
        Basis.BOOKING: "when a booking ends",
        Basis.STOPPING: f"when a task of job {job} has stopped",
    }[what]


def unknown_run_time(job: int) -> str:
    """Say that there is no basis, because of a job that may run for any time."""
    return f"there is no basis for one, since job {job} has no time limit and no run time to go by"


def beyond_reach(seconds: float) -> str:
    """Say that a job is behind all those that the forecast got through."""
    return f"it is further back than the forecast reaches, which is {roughly(seconds)} ahead"


def sentences(forecast: api.Forecast, job: int | None, now: float, clock: Callable[[float], str]) -> list[str]:
    """Return all that a forecast says. `job` is None if it is not submitted, and `clock` formats a Unix time."""
    found = []
    if forecast.position:
        found.append(f"Place in line: {ordinal(forecast.position)}{_behind(forecast)}.")
    if (start := forecast.expected_start) is not None:
        found.append(f"Expected start: {clock(start)} ({from_now(start, now)}), {forecast.expected_because}.")
    elif forecast.expected_because:
        found.append(f"No expected start: {forecast.expected_because}.")
    if forecast.start_range and forecast.start_range[1] - forecast.start_range[0] >= 1:
        found.append(f"Likely range (80%): {' to '.join(map(clock, forecast.start_range))}.")
    if (end := forecast.expected_end) is not None:
        found.append(f"Expected end: {clock(end)} ({from_now(end, now)}).")
    for each in forecast.sooner:
        change = f"--{each.option} {each.value}"
        remedy = "" if job is None else f" If that is enough, run `taskyard update {job} {change}`."
        found.append(f"With {change} it would start {from_now(each.expected_start, now)}.{remedy}")
    return found


def _behind(forecast: api.Forecast) -> str:
    """Say whose jobs are ahead, as the end of a sentence."""
    named = forecast.ahead[:_USERS_NAMED]
    parts = [f"{_jobs(each)} of {each.user}" for each in named]
    if others := (forecast.position or 1) - 1 - sum(each.count for each in named):
        parts.append(f"{others:,} more")
    return f", behind {joined_with_and(parts)}" if parts else ""


def _jobs(ahead: api.Ahead) -> str:
    """Name one user's jobs by their ids if they are few, and otherwise count them."""
    if ahead.count > len(ahead.jobs):
        return plural(ahead.count, "job")
    return f"job{'s' * (ahead.count > 1)} {joined_with_and([str(job) for job in sorted(ahead.jobs)])}"
