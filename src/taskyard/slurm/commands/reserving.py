"""Present Taskyard's bookings as Slurm's reservations, for `scontrol` and `sinfo --reservation`."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from taskyard.client import BadInput, Client, NotFound, TaskyardError
from taskyard.model.api import BookingView
from taskyard.model.text import natural_key, printable, quoted
from taskyard.slurm import nodes, notation
from taskyard.slurm.begin_time import converted
from taskyard.slurm.notation import clock, moment
from taskyard.slurm.options import listed, unsupported

Reservation = list[BookingView]  # one booking for each of its nodes
NONE = "No reservations in the system"
_SETTINGS = {
    *("res", "reservation", "reservationname"),
    *("starttime", "endtime", "duration", "nodes", "users", "user", "flags"),
}


def reservations(client: Client, name: str = "") -> list[Reservation]:
    """Return the reservations, or those of one name. Bookings that differ only in their machine make one."""
    found: dict[object, Reservation] = {}
    for each in client.bookings():
        if name in ("", its_name := nodes.reservation_name(each)):
            found.setdefault((its_name, each.ends_at, each.user, *each.gpus), []).append(each)
    if name and not found:
        raise NotFound(f"Reservation {quoted(name)} not found. `scontrol show reservations` lists them.")
    return list(found.values())


def _facts(reservation: Reservation) -> tuple[str, ...]:
    """Return a reservation's name, state, start, end, duration and nodes."""
    first, hosts = reservation[0], sorted((each.machine for each in reservation), key=natural_key)
    times = moment(first.starts_at, ""), moment(first.ends_at, ""), clock(round(first.ends_at - first.starts_at))
    return nodes.reservation_name(first), "INACTIVE" if first.starts_in else "ACTIVE", *times, notation.host_list(hosts)


def record(reservation: Reservation) -> Iterator[str]:
    """Yield the lines of a reservation's record in `scontrol show`."""
    first, (name, state, start, end, duration, hosts) = reservation[0], _facts(reservation)
    flags = "SPEC_NODES" if first.user else "MAINT,SPEC_NODES"
    yield f"ReservationName={name} StartTime={start} EndTime={end} Duration={duration}"
    yield f"Nodes={hosts} NodeCnt={len(reservation)} Features=(null) PartitionName=(null) Flags={flags}"
    if first.gpus:
        yield f"TRES=gres/gpu={len(first.gpus) * len(reservation)}"
    yield f"Users={first.user or '(null)'} Groups=(null) Accounts=(null) Licenses=(null) State={state}"
    if first.reason not in ("", name):
        yield f"Comment={first.reason}"


def print_table(client: Client, *, head: bool) -> None:
    """Print the table of `sinfo --reservation`."""
    lines = list(map(_facts, reservations(client)))
    if not lines:
        print(NONE)
        return
    heads = "RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"
    width = max(len(line[0]) for line in (heads, *lines))
    for name, state, start, end, duration, hosts in [heads] * head + lines:
        print(printable(f"{name:{width}}  {state:>8}  {start:>19}  {end:>19}  {duration:>11}  {hosts}"))


def create(client: Client, settings: dict[str, str]) -> None:
    """Run `scontrol create reservation`, which books all of the nodes or none."""
    if not settings.keys() & {"res", "reservation", "reservationname"}:
        raise unsupported("creating anything but a reservation", "Write `scontrol create reservation`.")
    flags = set(listed(settings.get("flags", "").lower()))
    if unknown := (settings.keys() - _SETTINGS) | (flags - {"maint", "ignore_jobs"}):
        remedy = "Give Nodes, StartTime, Duration or EndTime, and one of Users or Flags=MAINT."
        raise unsupported(f"{quoted(min(unknown))} in a reservation", remedy)
    users = listed(settings.get("users") or settings.get("user"))
    if "maint" not in flags and len(users) != 1:
        raise BadInput("a reservation is for one user or for maintenance. Give Users=NAME or Flags=MAINT.")
    name = settings.get("reservationname") or settings.get("reservation") or ""
    if name and (not nodes.is_word(name) or name in map(nodes.reservation_name, client.bookings())):
        raise BadInput(f"ReservationName: {quoted(name)} is in use, or is not one word. Give another.")
    hosts = notation.hosts(settings.get("nodes", ""))
    if [host.upper() for host in hosts] == ["ALL"]:
        hosts = [worker.host for worker in client.workers()]
    if not hosts:
        raise BadInput("the reservation has no nodes. Give Nodes=LIST or Nodes=ALL.")
    start, until = _period(settings)
    made: list[BookingView] = []
    try:
        for host in dict.fromkeys(hosts):
            user = None if "maint" in flags else users[0]
            made.append(client.reserve(host, start=start, until=until, user=user, reason=name).booking)
    except TaskyardError:
        for booking in made:
            client.cancel_booking(booking.id)
        raise
    for each in dict.fromkeys(map(nodes.reservation_name, made)):
        print(f"Reservation created: {each}")


def _period(settings: dict[str, str]) -> tuple[datetime, datetime]:
    """Return when a new reservation begins and ends."""
    from taskyard.model.timing.moments import parse_moment

    def read(key: str) -> float:
        return parse_moment(converted(settings[key.lower()], datetime.now().date(), key), time.time())

    if "starttime" not in settings or ("endtime" in settings) == ("duration" in settings):
        raise BadInput("the reservation has no period. Give a StartTime, and either a Duration or an EndTime.")
    start = read("StartTime")
    minutes = notation.minutes(settings.get("duration", "0"), "Duration") or notation.YEAR_MINUTES
    end = read("EndTime") if "endtime" in settings else start + 60 * minutes
    return datetime.fromtimestamp(start, UTC), datetime.fromtimestamp(end, UTC)


def delete(client: Client, settings: dict[str, str]) -> None:
    """Run `scontrol delete ReservationName=NAME`."""
    if len(settings) > 1 or not (name := settings.get("reservationname") or settings.get("reservation")):
        raise unsupported("deleting anything but a reservation", "Give ReservationName=NAME.")
    reservation, *others = reservations(client, name)
    if others:
        raise BadInput(f"several reservations are named {quoted(name)}. Use `taskyard bookings cancel ID`.")
    for booking in reservation:
        client.cancel_booking(booking.id)
