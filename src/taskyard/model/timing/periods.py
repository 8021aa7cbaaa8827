"""Parse the period of a booking, as `--from` and `--until` give it."""

from taskyard.model.command.spec import about
from taskyard.model.errors import BadInput
from taskyard.model.timing.moments import parse_moment, pinned


def parse_period(start: str, until: str, now: float) -> tuple[float, float]:
    """Return the start and the end in Unix seconds. A start that has passed becomes `now`."""
    with about("--from"):
        starts_at = max(parse_moment(start, now), now)
    with about("--until"):
        ends_at = parse_moment(until, now, after=starts_at)
    if ends_at <= starts_at:
        raise BadInput("--until must be later than --from, and in the future. A duration counts from now.")
    return starts_at, ends_at


def pinned_period(start: str, until: str, now: float) -> tuple[str, str]:
    """Check a period, and return texts that mean the same on a machine in any time zone."""
    starts_at, _ = parse_period(start, until, now)
    return pinned(start, now), pinned(until, now, after=starts_at)
