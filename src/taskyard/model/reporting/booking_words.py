"""Bookings in words, for `why`, `workers`, `top` and the web pages alike.

Times are given from now, since the reader may be in another time zone than the server.
"""

from taskyard.model.api import BookingView
from taskyard.model.units import format_duration


def describe_booking(booking: BookingView) -> str:
    """Say what a booking keeps, for whom and when, as in "GPU 1 of box is booked for ada in 2h, for 8h (deadline)"."""
    what = f"{booking.machine} is"
    if len(booking.gpus) == 1:
        what = f"GPU {booking.gpus[0]} of {booking.machine} is"
    elif booking.gpus:
        what = f"GPUs {','.join(booking.gpus)} of {booking.machine} are"
    when = f"for another {_roughly(booking.ends_in)}"
    if booking.starts_in:
        when = f"in {_roughly(booking.starts_in)}, for {_roughly(booking.ends_at - booking.starts_at)}"
    return f"{what} booked for {booked_for(booking)} {when}" + (f" ({booking.reason})" if booking.reason else "")


def booked_for(booking: BookingView) -> str:
    """Return the user for whom a booking is, or "maintenance"."""
    return booking.user or "maintenance"


def _roughly(seconds: float) -> str:
    """Format a duration to the second or, if it is long, to the minute."""
    return format_duration(max(round(seconds), 1) if seconds < 600 else round(seconds / 60) * 60)
