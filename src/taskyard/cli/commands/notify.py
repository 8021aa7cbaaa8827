"""The command `notify` and its subcommands."""

import sys

import click

from taskyard.cli.options import defers_to_subcommand, json_option
from taskyard.cli.terminal import print_json, say
from taskyard.client import BadInput, Client
from taskyard.model.notifications.messages import NotificationSetup
from taskyard.model.notifications.targets import NONE


@click.group(invoke_without_command=True)
@json_option
def notify(as_json: bool) -> None:
    """Show or set your default notification.

    With no subcommand, show it without its secrets, and list the targets that you may name.
    """
    if not defers_to_subcommand(as_json):
        _show(Client().notifications(), as_json)


@notify.command("set")
@click.argument("targets", nargs=-1, required=True)
@click.option(
    "--on",
    "--notify-on",
    "events",
    metavar="EVENTS",
    multiple=True,
    help="When to notify: any of start, end (the default) and fail. With none, a job must give --notify-on.",
)
@json_option
def set_(targets: tuple[str, ...], events: tuple[str, ...], as_json: bool) -> None:
    """Notify these targets of each later job that names none.

    Give - to read a target from the standard input, which keeps it out of your shell's history.
    """
    _show(Client().set_default_notification(list(map(_secret, targets)), on=events), as_json)


@notify.command()
@json_option
def unset(as_json: bool) -> None:
    """Remove your default notification."""
    _show(Client().set_default_notification([]), as_json)


@notify.command()
@click.argument("url")
@click.option("--domain", metavar="DOMAIN", help="Add this domain to addresses that have none, such as users' names.")
@json_option
def mail(url: str, domain: str | None, as_json: bool) -> None:
    """Set up the mail server, as an admin.

    Every user can then notify mailto:ADDRESS, and use `sbatch --mail-type`. URL is one for Apprise, such as
    mailtos://USER:PASSWORD@smtp.example.org?from=taskyard@example.org. Give - to read it from the standard input, or
    none to remove it.
    """
    _show(Client().set_mail_server(None if url == NONE else _secret(url), domain=domain), as_json)


def _secret(argument: str) -> str:
    """Return the argument or, if it is `-`, the next line of the standard input."""
    if argument != "-":
        return argument
    if sys.stdin and (line := sys.stdin.readline().strip()):
        return line
    raise BadInput("the standard input has no target. Give one on each line.")


def _show(setup: NotificationSetup, as_json: bool) -> None:
    """Print the caller's default, and what the caller may name."""
    if as_json:
        print_json(setup)
        return
    events = "for jobs that give --notify-on" if NONE in setup.events else f"on {', '.join(setup.events)}"
    domain = f", at {setup.mail_domain} by default" if setup.mail_domain else ""
    say("default  " + (f"{', '.join(setup.targets)} {events}" if setup.targets else NONE))
    say("allowed  " + ("any target" if setup.allowed is None else ", ".join(setup.allowed) or NONE))
    say("mail     " + (f"mailto:ADDRESS{domain}" if setup.has_mail else "not set up"))
