"""The bookings and drains of machines, as the scheduler holds them. `scheduling.bookings` has the rules."""

from operator import attrgetter
from typing import NamedTuple

from taskyard.model.records import Booking, CalendarRecord
from taskyard.model.resources import Offer


class Booked(NamedTuple):
    """What one booking keeps of one worker."""

    booking: Booking
    gpus: frozenset[str] | None  # the worker's UUIDs for the booked GPUs; None if the whole machine is booked


class Calendar:
    """The bookings that have not ended, the drained machines, and how the core's clock relates to the wall clock."""

    def __init__(self, record: CalendarRecord) -> None:
        self.bookings = {booking.id: booking for booking in record.bookings}
        self.drains = dict(record.drains)  # by host name
        self.last_booking = record.last_booking  # the last id given to a booking
        self.wall_offset: float | None = None  # the Unix time less the core's time; None until the driver has told it
        self.begun: set[int] = set()  # the ids of the bookings whose beginning has been acted on

    def record(self) -> CalendarRecord:
        """Return the calendar in the form in which it is stored."""
        return CalendarRecord(list(self.bookings.values()), dict(self.drains), self.last_booking)

    def booked_of(self, offer: Offer) -> tuple[Booked, ...]:
        """Return the bookings that keep anything of a worker with this offer, the earliest first."""
        found = []
        for booking in self.bookings.values():
            if booking.machine != offer.host:
                continue
            if not booking.gpus:
                found.append(Booked(booking, None))
            elif gpus := frozenset(gpu.uuid for gpu in offer.gpus if booking.covers(gpu)):
                found.append(Booked(booking, gpus))
        return tuple(sorted(found, key=attrgetter("booking.starts_at", "booking.id")))
