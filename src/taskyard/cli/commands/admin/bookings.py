"""The commands `reserve` and `bookings`."""

import click

from taskyard.cli.commands.admin.completion import booking_ids, gpu_ids, machine_names, user_names
from taskyard.cli.options import defers_to_subcommand, json_option
from taskyard.cli.terminal import clock_time, notify, print_json, print_table, say
from taskyard.client import Client
from taskyard.model.api import BookingView
from taskyard.model.reporting.booking_words import booked_for, describe_booking
from taskyard.model.text import abridged, plural


@click.command()
@click.argument("machine", shell_complete=machine_names)
@click.option("--from", "start", metavar="WHEN", default="now", help="When the booking begins; by default, now.")
@click.option("--until", metavar="WHEN", required=True, help="When the booking ends.")
@click.option(
    "--user",
    metavar="USER",
    shell_complete=user_names,
    help="Let this user's tasks run there. Without it, nobody's may.",
)
@click.option("--gpus", metavar="IDS", shell_complete=gpu_ids, help="Book only the GPUs with these ids, such as 0,1.")
@click.option("--reason", metavar="TEXT", default="", help="Say what the booking is for. Every user sees this.")
@json_option
def reserve(
    machine: str, start: str, until: str, user: str | None, gpus: str | None, reason: str, as_json: bool
) -> None:
    """Book a machine or its GPUs for a user or for maintenance.

    MACHINE is a host name, or the name of any worker on it. Write WHEN like 22:00, 'tomorrow 9:00', '2027-03-01 22:00',
    or 2h for two hours from now. Only admins may book. The booking's id is printed.

    Other users' tasks still start there if their --time ends before the booking. Tasks with no time limit stop starting
    there a day ahead, or as the booking_lead setting says. Only preemptible tasks are stopped for a booking.
    """
    ids = () if gpus is None else gpus.split(",")
    booked = Client().reserve(machine, start=start, until=until, user=user, gpus=ids, reason=reason)
    if as_json:
        print_json(booked)
        return
    booking, jobs = booked.booking, booked.jobs_in_the_way
    say(str(booking.id))
    notify(f"{describe_booking(booking)}, until {clock_time(booking.ends_at)}")
    if jobs:
        notify(f"{plural(len(jobs), 'job')} may still be running there then, and will not be stopped: {abridged(jobs)}")


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def bookings(ctx: click.Context, as_json: bool) -> None:
    """List or cancel the bookings that `reserve` has made.

    With no subcommand, list them.
    """
    if not defers_to_subcommand(as_json):
        ctx.invoke(ls, as_json=as_json)


@bookings.command()
@json_option
def ls(as_json: bool) -> None:
    """List the bookings that have not ended."""
    found = Client().bookings()
    if as_json:
        print_json(found)
    elif found:
        heads = ["ID", "MACHINE", "GPUS", "FOR", "FROM", "UNTIL", "BY", "REASON"]
        print_table(heads, [_row(each) for each in found], shrink=["MACHINE", "GPUS", "REASON"])
    else:
        notify("there are no bookings; an admin can make one with `taskyard reserve`")


def _row(booking: BookingView) -> list[object]:
    """Return a booking's row of the table."""
    period = clock_time(booking.starts_at) if booking.starts_in else "now", clock_time(booking.ends_at)
    gpus = ",".join(booking.gpus)
    return [booking.id, booking.machine, gpus, booked_for(booking), *period, booking.by, booking.reason]


@bookings.command()
@click.argument("ids", nargs=-1, required=True, type=int, shell_complete=booking_ids)
@json_option
def cancel(ids: tuple[int, ...], as_json: bool) -> None:
    """Cancel bookings, or end them early.

    An admin may cancel any booking, and a user may give back one that is for them.
    """
    client = Client()
    for each in ids:
        client.cancel_booking(each)
        if not as_json:
            notify(f"cancelled booking {each}")
    if as_json:
        print_json({"cancelled": ids})
