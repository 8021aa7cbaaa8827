"""Options that several commands share."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar

import click

from taskyard.cli.commands.admin.completion import queue_names, worker_names
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted

F = TypeVar("F", bound=Callable[..., Any])

_NAME_COLUMNS = 22  # the width of the names in `--help`, which is the same in every section

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV, as for a spreadsheet.")


def check_one_format(as_csv: bool, as_json: bool) -> None:
    """Refuse `--csv` together with `--json`."""
    if as_csv and as_json:
        raise BadInput("--csv and --json each say how to print. Give only one.")


def defers_to_subcommand(as_json: bool) -> bool:
    """Return whether the running group of commands was given a subcommand, which then gets the group's `--json`."""
    ctx = click.get_current_context()
    if ctx.invoked_subcommand:
        ctx.default_map = {ctx.invoked_subcommand: {"as_json": as_json}}
    return bool(ctx.invoked_subcommand)


class Heading(StrEnum):
    """The headings that several commands have in `--help`, in their order there: what most jobs need comes first."""

    WHAT = "What to run"
    RESOURCES = "What each task gets"
    MANY = "Many tasks"
    OUTPUT = "Output"
    WHEN = "When it starts"
    AFTER = "After other jobs"
    WHERE = "Where it runs"
    ENVIRONMENT = "Code and environment"
    FAILURES = "Failures, signals and notifications"
    TOGETHER = "One job across workers"
    ITEMS = "Reading items and filling them in"
    OTHER = "Other options"


class Option(click.Option):
    """An option that `--help` lists under the heading `section`.

    `usage` gives its spellings and the name of its value, as in `--max-running, -j N`. The command receives it as the
    argument `name`, which by default follows from the long spelling.
    """

    def __init__(self, section: str, usage: str, help: str, *, name: str | None = None, **settings: Any) -> None:
        spellings, _, metavar = usage.replace(", ", ",").partition(" ")
        declarations = spellings.split(",") + ([name] if name else [])
        super().__init__(declarations, help=help, **{"metavar": metavar or None, **settings})
        self.section = section


class Bounded(click.types.IntParamType):
    """A whole number from 0 to `most`. Click's own range type would show in the help as a formula."""

    def __init__(self, most: int) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not 0 <= (number := super().convert(value, param, ctx)) <= self._most:
            self.fail(f"{number} is out of range. Give a number from 0 to {self._most}.", param, ctx)
        return number


def heading_rank(title: str) -> int:
    """Return the place of a heading in `--help`. A heading that only one command has comes first."""
    return list(Heading).index(Heading(title)) if title in list(Heading) else -1


class Sectioned(click.Command):
    """A command whose `--help` lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", Heading.OTHER), []).append(record)
        for title in sorted(sections, key=heading_rank):
            with formatter.section(title):
                formatter.write_dl([(name.ljust(_NAME_COLUMNS), text) for name, text in sections[title]], _NAME_COLUMNS)


class NeedsSeparator(click.Command):
    """A command whose options may follow its first argument, so that a COMMAND must come after `--`."""

    without_separator = "put -- before the command, so that its options stay its own."

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_separator = "--" in args
        rest = super().parse_args(ctx, args)
        if ctx.params.get("command") and not (has_separator or ctx.resilient_parsing):
            raise click.UsageError(self.without_separator, ctx)
        return rest


def pairs(option: str, texts: Iterable[str], *, last_wins: bool = False) -> dict[str, str]:
    """Parse an option's NAME=VALUE texts. Two different values for one name are an error, unless `last_wins`."""
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise BadInput(f"{option}: {quoted(text)} is not a pair. Write it like NAME=VALUE.")
        if found.get(name, value) != value and not last_wins:
            raise BadInput(f"{option}: {quoted(name)} is given two different values. Keep one.")
        found[name] = value
    return found


def count_or(option: str, text: str, words: tuple[str, ...]) -> Any:
    """Parse an option's value, which is a whole number or one of `words`."""
    if text in words:
        return text
    if not (text.isascii() and text.isdecimal() and len(text) < 18):
        raise BadInput(f"{option}: {quoted(text)} is not valid. Give {' or '.join(['a whole number', *words])}.")
    return int(text)


def _pairs(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    """Parse a repeated NAME=VALUE option, as a Click callback."""
    return pairs(parameter.opts[0], texts, last_wins=parameter.name == "env") or None


def _amounts(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, float] | None:
    """Parse a repeated NAME=NUMBER option, as a Click callback."""
    return {name: NUMBER(text, parameter, ctx) for name, text in pairs("--resource", texts).items()} or None


def _listed(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    """Flatten a repeated option whose values may be lists with commas, as a Click callback."""
    return [name for text in texts for name in text.split(",")] or None


def _once(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> str | None:
    """Refuse an option that is given twice, as a Click callback."""
    if len(texts) > 1:
        raise BadInput(f"{parameter.opts[0]} is given more than once. Give it once, or submit a job for each.")
    return texts[0] if texts else None


class _Number(click.types.FloatParamType):
    """A float that error messages call a number."""

    name = "number"


NUMBER = _Number()
PAIRS: dict[str, Any] = {"multiple": True, "callback": _pairs, "metavar": "K=V"}
ONCE: dict[str, Any] = {"multiple": True, "callback": _once}  # where a second value would silently drop work
AMOUNTS: dict[str, Any] = {"multiple": True, "callback": _amounts, "metavar": "NAME=N"}
WHOM: dict[str, Any] = {
    "type": click.Choice(["all", "first", "marked"]),
    "default": "all",
    "metavar": "WHOM",
    "help": "Which processes get the signal: all (the default), first, or marked (those with TASKYARD_MARKED set).",
}
LISTED: dict[str, Any] = {"multiple": True, "callback": _listed}
_WORKERS: dict[str, Any] = {"multiple": True, "callback": _listed, "metavar": "WORKER", "shell_complete": worker_names}

# Each of these makes an option under one heading of `--help`.
each = partial(Option, Heading.RESOURCES)
many = partial(Option, Heading.MANY)
when = partial(Option, Heading.WHEN)
where = partial(Option, Heading.WHERE)


def request_options() -> list[click.Parameter]:
    """Return the options for resources and placement, which `run`, `submit` and `update` share."""
    return [
        each("--cpus N", "Number of CPUs, such as 4 or 0.5; 1 by default.", type=NUMBER),
        each("--mem SIZE", "Memory, such as 4G. Using more stops the task."),
        each("--gpus N", "Number of GPUs, or a fraction of one, such as 0.25.", type=NUMBER),
        each("--gpu-mem SIZE", "Memory on one GPU; with --gpus, the least on each."),
        each("--time DURATION", "Time limit, such as 2h. The task is then stopped."),
        each("--resource", "N of a named resource, as in licence=1. Repeatable.", name="resources", **AMOUNTS),
        where("--queue NAME", "The queue to submit to.", shell_complete=queue_names),
        where("--label", "Only on workers with this label, or with one of K=A|B. Repeatable.", name="labels", **PAIRS),
        where("--on", "Only on this worker. Repeatable.", **_WORKERS),
        where("--avoid", "Not on this worker. Repeatable.", **_WORKERS),
        where("--tmp SIZE", "Only where the temporary disk is this large."),
        where("--prefer-host HOST", "Prefer this host, and then its rack. Repeatable.", **LISTED),
        where("--prefer-rack RACK", "Prefer workers in this rack. Repeatable.", **LISTED),
        when("--priority P", "An integer, or low (-100), normal (0) or high (100)."),
        many("--max-running, -j N", "Run at most N of the job's tasks at once.", type=int),
    ]


def update_options() -> list[click.Parameter]:
    """Return the options of `update`, which `retry` takes too."""
    begin = when("--begin WHEN", "Start no more tasks before this time, such as 22:00 or 2h; now ends such a wait.")
    return [*request_options(), begin]
