"""The ids and the options `--name`, `--user`, `--state` and `--queue`, by which every command selects jobs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from taskyard.cli.commands.admin.completion import job_ids, job_names, queue_names, state_names, user_names
from taskyard.cli.options import Option
from taskyard.client import JobFilter

Command = Callable[..., Any]
_FILTERS = ("name", "user", "state", "queue")


def selects_jobs(
    *,
    one: bool = False,
    required: bool = True,
    name: str = "--name",
    queue: str = "--queue",
    help: dict[str, str] | None = None,
) -> Callable[[Command], Command]:
    """Give a command the argument IDS and the filters. Its parameter `ids` gets them all as one `JobFilter`.

    A command that takes `one` job has the parameter `id` instead. If nothing is selected, the parameter is None, or the
    command fails if that is `required`. `name` and `queue` rename those filters where the usual option already sets
    a new value. `help` replaces the help of some filters.
    """
    parameter = "id" if one else "ids"
    texts = {
        "name": "Select your jobs with this name, which may have wildcards, as in 'train-*'.",
        "user": "Select this user's jobs in place of yours; '*' is everyone.",
        "state": "Select the jobs in this state, such as waiting or failed.",
        "queue": "Select the jobs in this queue.",
    } | (help or {})
    usages = {"name": f"{name} PATTERN", "user": "--user NAME", "state": "--state STATE", "queue": f"{queue} NAME"}
    completions = {"name": job_names, "user": user_names, "state": state_names, "queue": queue_names}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_selection(**arguments: Any) -> Any:
            given, filters = arguments[parameter], {key: _values(key, arguments.pop(f"by_{key}")) for key in _FILTERS}
            ids = None if given in (None, ()) else given
            if ids is not None or any(filters.values()):
                return command(**arguments | {parameter: JobFilter(ids, **filters)})
            if required:
                raise click.UsageError(f"no job was named. Give an id such as 12 or last, or a filter such as {name}.")
            return command(**arguments | {parameter: None})

        options = [
            Option("Which jobs", usages[key], texts[key], name=f"by_{key}", multiple=True, shell_complete=complete)
            for key, complete in completions.items()
        ]
        argument = click.Argument([parameter], nargs=1 if one else -1, required=False, shell_complete=job_ids)
        # Click's decorators collect a function's parameters in this list, in reverse order.
        vars(with_selection).setdefault("__click_params__", []).extend([*reversed(options), argument])
        return with_selection

    return decorate


class IdBeforeCommand(click.Command):
    """A command whose arguments are an optional ID and then, after `--`, a command to run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Keep the first word of the command from being taken for the ID where only filters select the job."""
        before = args[: args.index("--")] if "--" in args else []
        if before and not ctx.resilient_parsing:
            found, _, _ = self.make_parser(ctx).parse_args(list(before))
            if not isinstance(found.get("id"), str) and any(f"by_{key}" in found for key in _FILTERS):
                args = ["all", *args]
        return super().parse_args(ctx, args)


def _values(key: str, texts: tuple[str, ...]) -> list[str] | None:
    """Return the values of a repeated filter. Commas separate users and states, but a name or a queue may have one."""
    return [value for text in texts for value in (text.split(",") if key in ("user", "state") else [text])] or None
