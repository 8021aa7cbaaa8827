"""Say which bookings keep a task from the workers that would otherwise take it."""

from taskyard.core.explain import advice
from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.model.reasons import Code, Reason
from taskyard.model.records import Booking
from taskyard.model.reporting.booking_words import describe_booking
from taskyard.model.timing.calendar import view_of
from taskyard.model.units import format_duration

_EXAMPLES = 3
_LEAST_USEFUL_SECONDS = 60  # with less time left, it is not worth advising a shorter limit


def booked(cluster: ClusterState, group: TaskGroup, in_the_way: list[Booking]) -> Reason:
    """Say that bookings keep a task of the group off some workers. `in_the_way` has one booking for each worker."""
    now, distinct = bookings.wall_now(cluster), list(dict.fromkeys(in_the_way))
    examples = "; ".join(describe_booking(view_of(each, now)) for each in distinct[:_EXAMPLES])
    message = examples + ("; ..." if len(distinct) > _EXAMPLES else "")
    remedy = f"Wait for {'the' if len(distinct) == 1 else 'a'} booking to end"
    if left := max(bookings.seconds_until(cluster, each) for each in distinct):
        limit = group.task_config.time_limit_seconds
        cause = f"its time limit is {format_duration(limit)}" if limit else "it has no time limit"
        message = f"{cause}, and {message}"
    if left >= _LEAST_USEFUL_SECONDS:
        remedy += f", or let it end in time with {advice.shorter_time(group.job, left)}"
    return Reason(Code.BOOKED, message, len(in_the_way), f"{remedy}.")
