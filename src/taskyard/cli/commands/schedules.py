"""The command `schedules` and its subcommands."""

import time

import click

from taskyard.cli.options import defers_to_subcommand, json_option
from taskyard.cli.terminal import clock_time, notify, print_json, print_table, say_sentences
from taskyard.client import Client
from taskyard.model.states import UNFINISHED
from taskyard.model.timing.schedules import ScheduleView

_ids = click.argument("ids", nargs=-1, required=True, type=int)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def schedules(ctx: click.Context, as_json: bool) -> None:
    """List, pause or remove the schedules of `submit --every`.

    With no subcommand, list them. A schedule has the id of its first run.
    """
    if not defers_to_subcommand(as_json):
        ctx.invoke(ls, as_json=as_json)


@schedules.command()
@json_option
def ls(as_json: bool) -> None:
    """List the schedules."""
    found = Client().schedules()
    if as_json:
        print_json(found)
        return
    if not found:
        notify("there are no schedules; make one with `taskyard submit --every 1h -- COMMAND`")
        return
    several_users = len({each.user for each in found}) > 1
    rows = [_row(each, several_users) for each in found]
    print_table(["ID", "NAME", "USER", "EVERY", "ZONE", "NEXT", "RUNS", "LAST"], rows, shrink=["NAME", "ZONE"])
    for each in found:
        if each.problem:
            say_sentences(f"Schedule {each.id} could not submit its run: {each.problem}")


def _row(schedule: ScheduleView, shows_user: bool) -> list[object]:
    """Return a schedule's row of the table."""
    if schedule.next_at is None:
        upcoming = "paused"
    elif schedule.next_at < time.time() and schedule.last_state in UNFINISHED and not schedule.overlap:
        upcoming = f"after job {schedule.last_job}"
    else:
        upcoming = clock_time(schedule.next_at)
    last = f"job {schedule.last_job} {schedule.last_state}"
    user = schedule.user * shows_user
    return [schedule.id, schedule.name, user, schedule.every, schedule.timezone or "", upcoming, schedule.runs, last]


@schedules.command()
@_ids
@json_option
def pause(ids: tuple[int, ...], as_json: bool) -> None:
    """Make no more runs until the schedules are resumed."""
    client = Client()
    _report([client.pause_schedule(each) for each in ids], as_json)


@schedules.command()
@_ids
@json_option
def resume(ids: tuple[int, ...], as_json: bool) -> None:
    """Let paused schedules go on from their next time."""
    client = Client()
    _report([client.resume_schedule(each) for each in ids], as_json)


def _report(changed: list[ScheduleView], as_json: bool) -> None:
    """Say what has become of the schedules that were paused or resumed."""
    if as_json:
        print_json(changed)
        return
    for each in changed:
        state = "paused" if each.next_at is None else f"next due at {clock_time(each.next_at)}"
        notify(f"schedule {each.id} is {state}")


@schedules.command()
@_ids
@json_option
def remove(ids: tuple[int, ...], as_json: bool) -> None:
    """Remove schedules. Runs whose time has come go on."""
    client = Client()
    for each in ids:
        client.remove_schedule(each)
        if not as_json:
            notify(f"removed schedule {each}")
    if as_json:
        print_json({"removed": ids})
