"""The command `resubmit`."""

from typing import Any

import click

from taskyard.cli.commands import submitting
from taskyard.cli.commands.admin.completion import job_ids
from taskyard.cli.options import NeedsSeparator, Option, json_option
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Client
from taskyard.client.resubmitting import DEPENDENCIES, revised


class _Resubmit(NeedsSeparator):
    """A command whose `--help` lists only its own options, since those that it shares with `submit` would bury them."""

    without_separator = "resubmit takes one job. To change its command, put -- before the new one."

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own = [each for each in self.get_params(ctx) if not isinstance(each, Option)]
        with formatter.section("Options, besides those of `taskyard submit`"):
            formatter.write_dl([record for each in own if (record := each.get_help_record(ctx))])


def _parameters() -> list[click.Parameter]:
    """Return the argument ID and the parameters of `submit`. A project's defaults are already in the old job."""
    *options, command = (each for each in submitting.shared_options() if each.name != "no_defaults")
    command.metavar = "[-- COMMAND...]"
    return [click.Argument(["id"], shell_complete=job_ids), *options, command]


@click.command(cls=_Resubmit, params=_parameters())
@click.option("--no-after", is_flag=True, help="Do not wait for the jobs that the old job waited for.")
@click.option("--same-code", is_flag=True, help="Run the old job's stored snapshot, and not the project as it is now.")
@json_option
def resubmit(id: str, no_after: bool, same_code: bool, dry_run: bool, as_json: bool, **options: Any) -> int:
    """Submit a job again, with some options changed.

    The new job has the old one's command, items, directory, environment, resources and dependencies. Any option of
    `taskyard submit` replaces the old value, and so does a COMMAND. Add --dry-run to see the commands first.

    \b
      taskyard resubmit last --gpus 2 --time 8h
      taskyard resubmit 12 --grid seed=4-6
    """
    changes = submitting.on_the_command_line(options)
    if no_after and changes.keys() & DEPENDENCIES:
        raise BadInput("--no-after is not needed with an --after option, which replaces all the old ones. Drop one.")
    client = Client(revive=False)
    old = client.submission(id)
    command = changes.pop("command", None)
    # A table's header is found by the placeholders in the command, which may be the old one.
    words = [*(command or ()), changes.get("shell", "")]
    submitting.read_files(changes, words if any(words) else [*old.spec.command, old.spec.shell or ""])
    spec, notices = revised(old, command, changes | ({"after": []} if no_after else {}), same_code=same_code)
    submitting.check_and_warn(spec)
    for notice in notices:
        notify(notice)
    return submitting.submit_or_print(spec, dry_run=dry_run, as_json=as_json)
