"""Queries about bookings, and about the machines that admins have drained."""

from operator import attrgetter

from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.model import api
from taskyard.model.timing.calendar import view_of


class CalendarViews:
    """Answers questions about what is planned for machines."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._calendar = cluster.ledger.calendar

    def needs_wall_clock(self) -> bool:
        """Whether there is a booking. The driver must then send `WallClock` in its first turn, and after each jump."""
        return bool(self._calendar.bookings)

    def bookings(self) -> list[api.BookingView]:
        """List the bookings that have not ended, the earliest first."""
        now = bookings.wall_now(self._cluster)
        return [
            view_of(each, now) for each in sorted(self._calendar.bookings.values(), key=attrgetter("starts_at", "id"))
        ]
