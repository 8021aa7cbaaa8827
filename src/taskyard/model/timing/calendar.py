"""The requests that book and drain machines, and the checks of their input.

A machine is known by its host name, so both apply to every worker there, whoever has started it and whenever.
"""

from typing import Annotated

import msgspec

from taskyard.model.api import BookingView, Request
from taskyard.model.errors import BadInput
from taskyard.model.records import Booking

MAX_BOOKINGS = 1000
MAX_REASON_LENGTH = 200


def view_of(booking: Booking, now: float) -> BookingView:
    """Describe a booking for the API, at this Unix time."""
    return BookingView(
        id=booking.id,
        machine=booking.machine,
        gpus=list(dict.fromkeys(name for name, _ in booking.gpus)),
        starts_at=booking.starts_at,
        ends_at=booking.ends_at,
        starts_in=max(booking.starts_at - now, 0),
        ends_in=max(booking.ends_at - now, 0),
        user=booking.user,
        reason=booking.reason,
        by=booking.by,
    )


class NewBooking(Request, kw_only=True):
    """A request to book a machine, or some of its GPUs."""

    machine: str  # its host name, or the name of one of its workers
    start: str = "now"  # written as for --begin, as is `until`; a time of day is in the server's zone
    until: str
    user: str | None = None  # whose tasks may run there; with none, it is booked for maintenance
    gpus: Annotated[tuple[str, ...], msgspec.Meta(max_length=256)] = ()  # their ids; with none, the whole machine
    reason: str = ""  # every user sees it


class Booked(msgspec.Struct):
    """The response to a request for a booking."""

    booking: BookingView
    jobs_in_the_way: list[int]  # they run there now, may still do so when it begins, and are not stopped


class NewDrain(Request):
    """A request to drain a worker or a machine."""

    reason: str = ""  # every user sees it


def check_reason(reason: str) -> str:
    """Return the reason for a booking or a drain without the spaces around it, or raise BadInput."""
    if len(reason) > MAX_REASON_LENGTH or not reason.isprintable():
        raise BadInput(f"--reason must be one line of up to {MAX_REASON_LENGTH} printable characters. Shorten it.")
    return reason.strip()
