"""The command `resubmit`."""

from typing import Any

import click

from taskyard.cli.commands import submitting
from taskyard.cli.options import NeedsSeparator, json_option
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Client, JobFilter
from taskyard.client.submission.resubmitting import DEPENDENCIES, revised

# A project's defaults are already in the old job.
_OF_SUBMIT: list[click.Parameter] = [
    each for each in submitting.submit_options() if isinstance(each, click.Option) and each.name != "no_defaults"
]
_FILTER_HELP = {"user": "Select this user's jobs. Only your own can be resubmitted."}


class _Resubmit(NeedsSeparator):
    """A command whose `--help` lists only its own options, since those that it shares with `submit` would bury them."""

    without_separator = "resubmit takes one job. To change its command, put -- before the new one."

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own = [each for each in self.get_params(ctx) if isinstance(each, click.Option) and each not in _OF_SUBMIT]
        with formatter.section("Options, besides those of `taskyard submit`"):
            formatter.write_dl([record for each in own if (record := each.get_help_record(ctx))])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Take exactly what follows `--` as the command, since there may be no ID before it."""
        if ctx.resilient_parsing or "--" not in args:
            return super().parse_args(ctx, args)
        end = args.index("--")
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = tuple(args[end + 1 :])
        return rest


@click.command(cls=_Resubmit, params=list(_OF_SUBMIT))
@selects_jobs(one=True, name="--named", queue="--in-queue", help=_FILTER_HELP)
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]", type=click.Path(readable=False))
@click.option("--no-after", is_flag=True, help="Do not wait for the jobs that the old job waited for.")
@click.option("--same-code", is_flag=True, help="Run the old job's stored snapshot, and not the project as it is now.")
@json_option
def resubmit(
    id: JobFilter,
    command: tuple[str, ...],
    no_after: bool,
    same_code: bool,
    dry_run: bool,
    estimate: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Submit a job again, with some options changed.

    The new job has the old one's command, items, directory, environment, resources and dependencies. Any option of
    `taskyard submit` replaces the old value, and so does a COMMAND. Add --dry-run to see the commands first.

    \b
      taskyard resubmit last --gpus 2 --time 8h
      taskyard resubmit last --named sweep --grid seed=4-6
    """
    changes = submitting.with_terminal(submitting.on_the_command_line(options))
    if no_after and changes.keys() & DEPENDENCIES:
        raise BadInput("--no-after is not needed with an --after option, which replaces all the old ones. Drop one.")
    old = Client(revive=False).submission(id)
    if "name" in changes and str(id) == "last":
        notify(f"--name names the new job, which repeats job {old.id}. To select a job by its name, use --named.")
    # A table's header is found by the placeholders in the command, which may be the old one.
    words = [*command, changes.get("shell", "")]
    submitting.read_files(changes, words if any(words) else [*old.spec.command, old.spec.shell or ""])
    spec, notices = revised(old, command, changes | ({"after": []} if no_after else {}), same_code=same_code)
    submitting.check_and_warn(spec)
    for notice in notices:
        notify(notice)
    return submitting.submit_or_print(spec, dry_run=dry_run, estimate=estimate, as_json=as_json)
