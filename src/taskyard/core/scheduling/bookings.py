"""Decide whether a booking keeps a task off a worker or a GPU. Nothing here changes state.

A task of another user starts on booked resources only if it is sure to have left them when the booking begins. Its time
limit says that. One without a limit is taken to need `booking_lead`. Preemptible tasks and replicas can be made to
leave, so they start until the last moment. `lifecycle.calendar` makes bookings, and acts when they begin and end.
"""

from collections.abc import Iterator
from math import ceil

from taskyard.core.state.calendar import Booked
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Allocation, GpuShares, Place, Worker
from taskyard.model.records import Booking

_BACKLOG_MARGIN_SECONDS = 60.0  # a backlog has to be back from its worker before it is too late to start


def wall_now(cluster: ClusterState) -> float:
    """Return the Unix time. It means nothing until the driver has reported the wall clock."""
    return cluster.now + (cluster.ledger.calendar.wall_offset or 0)


def can_be_moved(group: TaskGroup) -> bool:
    """Return whether the group's tasks are made to leave when a booking begins."""
    return group.request.preemptible or group.job.kind.is_long_running


def needed_seconds(cluster: ClusterState, group: TaskGroup) -> float:
    """Return for how long a task of the group must be expected to keep its resources, whoever else needs them."""
    if can_be_moved(group):
        return 0
    return group.task_config.time_limit_seconds or cluster.settings.booking_lead


def _during(cluster: ClusterState, worker: Worker, user: str, seconds: float, delay: float = 0) -> Iterator[Booked]:
    """Yield the worker's bookings that are not the user's, and that fall in a period which begins after `delay`.

    While the wall clock is not known, any booking might.
    """
    is_known, begin = cluster.ledger.calendar.wall_offset is not None, wall_now(cluster) + delay
    for booked in worker.bookings:
        booking = booked.booking
        if is_known and booking.starts_at > begin + seconds:
            return
        if booking.user != user and (not is_known or booking.ends_at > begin):
            yield booked


def against(cluster: ClusterState, worker: Worker, group: TaskGroup, delay: float = 0) -> Iterator[Booked]:
    """Yield the worker's bookings that a task of the group could run into, if it started after `delay` seconds."""
    return _during(cluster, worker, group.job.user, needed_seconds(cluster, group), delay)


def in_force(cluster: ClusterState, worker: Worker, user: str) -> list[Booked]:
    """Return the worker's bookings that have begun, and are not for this user."""
    return list(_during(cluster, worker, user, 0)) if worker.bookings else []


def _first_on(found: Iterator[Booked], gpus: GpuShares) -> Booking | None:
    """Return the first of these bookings that keeps the whole machine or any of these GPUs."""
    for booking, booked_gpus in found:
        if booked_gpus is None or any(uuid in booked_gpus for uuid, _ in gpus):
            return booking
    return None


def _gpus_at(cluster: ClusterState, where: Allocation | Place) -> GpuShares:
    """Return the GPUs that a task uses in this place. Those of a call that needs a context are its replica's."""
    holder = cluster.ledger.assignments.get(where.replica[0]) if where.replica else None
    return holder.allocation.gpus if holder else where.gpus


def in_the_way(cluster: ClusterState, group: TaskGroup, place: Place) -> Booking | None:
    """Return the first booking that keeps a task of the group from starting in this place now, if there is one."""
    if not place.worker.bookings:
        return None
    return _first_on(against(cluster, place.worker, group), _gpus_at(cluster, place))


def closes(cluster: ClusterState, worker: Worker, group: TaskGroup, delay: float = 0) -> bool:
    """Return whether a booking of the whole machine keeps out a task of the group that starts after `delay`."""
    return bool(worker.bookings) and _first_on(against(cluster, worker, group, delay), ()) is not None


def closed_gpus(cluster: ClusterState, group: TaskGroup, worker: Worker, delay: float = 0) -> frozenset[str]:
    """Return the worker's GPUs that bookings of GPUs keep from a task of the group that starts after `delay`."""
    return frozenset(uuid for _, gpus in against(cluster, worker, group, delay) for uuid in gpus or ())


def met_within(cluster: ClusterState, allocation: Allocation, seconds: float) -> Booking | None:
    """Return the first booking, not for its user, that needs the allocation's resources within so many seconds."""
    if not allocation.worker.bookings:
        return None
    return _first_on(_during(cluster, allocation.worker, allocation.job.user, seconds), _gpus_at(cluster, allocation))


def takes_from(cluster: ClusterState, booking: Booking, allocation: Allocation) -> bool:
    """Return whether the booking is for someone else, and keeps any resources that the allocation holds."""
    same = (each for each in allocation.worker.bookings if each.booking is booking)
    return booking.user != allocation.job.user and _first_on(same, _gpus_at(cluster, allocation)) is not None


def must_leave(cluster: ClusterState, allocation: Allocation) -> bool:
    """Return whether the allocation holds resources of a booking that has begun, and is not for its user."""
    return met_within(cluster, allocation, 0) is not None and cluster.ledger.calendar.wall_offset is not None


def allows_backlog(cluster: ClusterState, allocation: Allocation) -> bool:
    """Return whether the allocation's worker may start further tasks from a backlog, which it does without asking.

    This is asked again whenever one of its tasks ends, so the next starts within one time limit.
    """
    if not allocation.worker.bookings:
        return True
    limit = allocation.group.task_config.time_limit_seconds
    seconds = 2 * limit if limit else cluster.settings.booking_lead
    return met_within(cluster, allocation, seconds + _BACKLOG_MARGIN_SECONDS) is None


def seconds_until(cluster: ClusterState, booking: Booking) -> int:
    """Return the whole seconds until a booking begins, which is 0 once it has."""
    return max(ceil(booking.starts_at - wall_now(cluster)), 0)
