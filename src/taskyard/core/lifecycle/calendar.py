"""Make and cancel bookings, and act when they begin and end.

Bookings are on the wall clock, which the core does not have. Its driver reports that clock, and the core then sets
timers on its own clock. So a driver that only runs the core forward has to report it just once.
"""

from functools import partial
from math import inf

from taskyard.core.lifecycle import draining, time_limits
from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.access import Caller
from taskyard.model.errors import BadInput, Forbidden, NotFound, TaskyardError
from taskyard.model.records import Booking
from taskyard.model.reporting.booking_words import describe_booking
from taskyard.model.resources import check_name
from taskyard.model.states import Cause
from taskyard.model.text import natural_key, quoted
from taskyard.model.timing.calendar import MAX_BOOKINGS, Booked, NewBooking, check_reason, view_of

_DRIFT_SECONDS = 0.25  # the clocks are read at slightly different moments, which must not move the timer each time
_TIMER_SLACK_SECONDS = 0.001  # so that rounding never wakes the core just before a booking's time


def read_wall_clock(cluster: ClusterState, unix_seconds: float) -> None:
    """Note how the wall clock relates to the core's. If that is new, work out again which bookings are in force."""
    calendar, offset = cluster.ledger.calendar, unix_seconds - cluster.now
    if calendar.wall_offset is not None and abs(offset - calendar.wall_offset) <= _DRIFT_SECONDS:
        return
    calendar.wall_offset = offset
    if calendar.bookings:
        _review(cluster)
        for machine in dict.fromkeys(booking.machine for booking in calendar.bookings.values()):
            _reconsider(cluster, machine)


def book(
    cluster: ClusterState, request: NewBooking, period: tuple[float, float], by: str, unix_seconds: float
) -> Booked:
    """Book a machine or some of its GPUs. Tasks that already run there go on."""
    calendar = cluster.ledger.calendar
    starts_at, ends_at = period
    machine = draining.machine_named(cluster, request.machine)
    booking = Booking(
        id=calendar.last_booking + 1,
        machine=machine,
        starts_at=starts_at,
        ends_at=ends_at,
        user=None if request.user is None else check_name(request.user, "user"),
        gpus=_gpus_named(cluster, machine, request.gpus),
        reason=check_reason(request.reason),
        by=by,
    )
    if other := next(filter(booking.overlaps, calendar.bookings.values()), None):
        raise TaskyardError(
            f"that overlaps booking {other.id}: {describe_booking(view_of(other, unix_seconds))}.\n"
            f"Choose another time, or cancel that one with `taskyard bookings cancel {other.id}`."
        )
    if len(calendar.bookings) >= MAX_BOOKINGS:
        raise TaskyardError(f"there are {MAX_BOOKINGS:,} bookings, which is the limit. Cancel some first.")
    calendar.wall_offset = unix_seconds - cluster.now
    calendar.last_booking = booking.id
    calendar.bookings[booking.id] = booking
    _save(cluster, machine)
    _review(cluster)
    return Booked(view_of(booking, unix_seconds), _jobs_in_the_way(cluster, booking))


def _gpus_named(cluster: ClusterState, machine: str, names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """Return the id and the UUID of each GPU of the machine that these ids or UUIDs name."""
    offered = {(gpu.id, gpu.uuid) for each in cluster.ledger.workers_on(machine) for gpu in each.offer.gpus}
    ordered = sorted(offered, key=lambda gpu: (natural_key(gpu[0]), gpu[1]))
    for name in names:
        if not any(name in gpu for gpu in offered):
            ids = ", ".join(dict.fromkeys(gpu[0] for gpu in ordered))
            remedy = f"Its GPUs are {ids}." if ids else "It has none, so leave out --gpus."
            raise BadInput(f"--gpus: machine {machine} has no GPU {quoted(name)}. {remedy}")
    return tuple(gpu for gpu in ordered if not set(names).isdisjoint(gpu))


def _jobs_in_the_way(cluster: ClusterState, booking: Booking) -> list[int]:
    """Return the jobs whose tasks hold the booked resources, cannot be made to leave, and may not end in time."""
    found, begins_at = set(), cluster.now + bookings.seconds_until(cluster, booking)
    for worker in cluster.ledger.workers_on(booking.machine):
        for allocation in worker.allocations.values():
            if bookings.can_be_moved(allocation.group) or not bookings.takes_from(cluster, booking, allocation):
                continue
            for key in allocation.attempt_keys():
                began = allocation.running.get(key, cluster.now)
                if began + (time_limits.of_attempt(allocation, key) or inf) > begins_at:
                    found.add(allocation.job.id)
    return sorted(found)


def cancel(cluster: ClusterState, booking_id: int, caller: Caller) -> None:
    """Cancel a booking, or end one that has begun. An admin may, and so may the user for whom it is."""
    if (booking := cluster.ledger.calendar.bookings.get(booking_id)) is None:
        raise NotFound(f"there is no booking {booking_id}, or it has ended. `taskyard bookings` lists them.")
    if not (caller.is_admin or caller.user == booking.user):
        raise Forbidden(f"booking {booking_id} is for {booking.user or 'maintenance'}. Ask an admin to cancel it.")
    _remove(cluster, booking)
    _review(cluster)


def _remove(cluster: ClusterState, booking: Booking) -> None:
    """Take a booking out of the calendar."""
    del cluster.ledger.calendar.bookings[booking.id]
    cluster.ledger.calendar.begun.discard(booking.id)
    _save(cluster, booking.machine)


def _save(cluster: ClusterState, machine: str) -> None:
    """Have the calendar saved after a change to this machine's bookings, and apply them to its workers."""
    cluster.effects.changes.calendar = cluster.ledger.calendar.record()
    _reconsider(cluster, machine)


def _reconsider(cluster: ClusterState, machine: str) -> None:
    """Have this step look again at what may start on the machine, and at what may stay there."""
    for worker in cluster.ledger.workers_on(machine):
        cluster.ledger.apply_calendar(worker)
        cluster.ledger.reconsider(worker)
        enforce(cluster, worker)
    cluster.ask_for_pass()


def _review(cluster: ClusterState) -> None:
    """End and begin the bookings whose time has come, and set a timer for the next such time."""
    calendar, now = cluster.ledger.calendar, bookings.wall_now(cluster)
    next_at = inf
    for booking in list(calendar.bookings.values()):
        if booking.ends_at <= now:
            _remove(cluster, booking)
        elif booking.starts_at > now:
            calendar.begun.discard(booking.id)  # the wall clock may have been set back
            next_at = min(next_at, booking.starts_at)
        else:
            next_at = min(next_at, booking.ends_at)
            if booking.id not in calendar.begun:
                calendar.begun.add(booking.id)
                _reconsider(cluster, booking.machine)
    if next_at == inf:
        cluster.timers.cancel("bookings")
    else:
        cluster.timers.set("bookings", cluster.now + next_at - now + _TIMER_SLACK_SECONDS, partial(_review, cluster))


def enforce(cluster: ClusterState, worker: Worker) -> None:
    """Have the worker's backlogs checked against its bookings, and clear the bookings that have begun.

    Preemptible tasks are evicted here. Replicas are moved by their own kinds, and all other tasks run to their end.
    """
    if not worker.bookings:
        return
    for allocation in worker.allocations.values():
        if allocation.backlog:
            cluster.changed_allocations[allocation.id] = allocation
        if allocation.group.request.preemptible and bookings.must_leave(cluster, allocation):
            _evict(cluster, allocation)


def _evict(cluster: ClusterState, allocation: Allocation) -> None:
    """Stop the allocation's attempts, so that their tasks wait again."""
    for key in allocation.attempt_keys():
        if key not in allocation.stopping:
            cluster.stop_attempt(allocation, key, Cause.EVICTED, "it was evicted as a booking began")
