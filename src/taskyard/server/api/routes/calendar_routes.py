"""The API for booking machines, and for draining and resuming workers and machines."""

import time

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.model.timing.calendar import Booked, NewBooking, NewDrain
from taskyard.model.timing.periods import parse_period
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule

operations = Operations()


@operations.add("GET", "/bookings", Rule.USER)
async def list_bookings(call: Call) -> list[api.BookingView]:
    """List the bookings that have not ended, the earliest first."""
    return call.scheduler.calendar.bookings()


@operations.add("POST", "/bookings", Rule.ADMIN)
async def reserve(call: Call, body: NewBooking) -> Booked:
    """Book a machine, or some of its GPUs, for a user or for maintenance. Bookings may not overlap."""

    def book() -> Booked:
        now = time.time()
        return call.scheduler.handle(events.Book(body, parse_period(body.start, body.until, now), call.user, now))

    return await call.loop.apply(book)


@operations.add("DELETE", "/bookings/{booking}", Rule.PERSON)
async def cancel_booking(call: Call, booking: str) -> None:
    """Cancel a booking, or end one that has begun. An admin may, and so may the user for whom it is."""
    if not (booking.isascii() and booking.isdecimal() and len(booking) < 18):
        raise BadInput(f"{quoted(booking)} is not the id of a booking. `taskyard bookings` lists them.")
    await call.loop.handle(events.CancelBooking(int(booking), call.caller))


async def _set_draining(call: Call, name: str, draining: bool, reason: str, *, machine: bool) -> list[api.WorkerView]:
    """Drain or resume a worker or a machine, and describe the workers that this concerns as they are afterwards."""

    def change() -> list[api.WorkerView]:
        names = call.scheduler.handle(events.AskDraining(name, draining, call.caller, reason, time.time(), machine))
        views = [call.scheduler.workers.view(each, call.user) for each in names]
        visibility.mark_workers(call.caller, views)
        return views

    return await call.loop.apply(change)


@operations.add("POST", "/workers/{name}/drain", Rule.WORKER_OWNER)
async def drain(call: Call, name: str, body: NewDrain) -> api.WorkerView:
    """Let a worker finish what it runs, and give it nothing new."""
    return (await _set_draining(call, name, True, body.reason, machine=False))[0]


@operations.add("POST", "/workers/{name}/resume", Rule.WORKER_OWNER)
async def resume(call: Call, name: str) -> api.WorkerView:
    """Give a drained or quarantined worker work again. Only an admin may undo an admin's drain."""
    return (await _set_draining(call, name, False, "", machine=False))[0]


@operations.add("POST", "/hosts/{host}/drain", Rule.PERSON)
async def drain_machine(call: Call, host: str, body: NewDrain) -> list[api.WorkerView]:
    """Drain a machine: for an admin, all its workers and any that attach later, and for a user, their own."""
    return await _set_draining(call, host, True, body.reason, machine=True)


@operations.add("POST", "/hosts/{host}/resume", Rule.PERSON)
async def resume_machine(call: Call, host: str) -> list[api.WorkerView]:
    """Give a machine's workers work again, except those that another user has drained."""
    return await _set_draining(call, host, False, "", machine=True)
