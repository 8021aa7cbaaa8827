"""Options that several commands share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from taskyard.cli.commands.completion import job_ids, queue_names, worker_names
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
one_id = click.argument("id", shell_complete=job_ids)
many_ids = click.argument("ids", nargs=-1, required=True, shell_complete=job_ids)


class Option(click.Option):
    """An option that `--help` lists under the heading `section`."""

    def __init__(self, *declarations: str, section: str, **settings: Any) -> None:
        super().__init__(declarations, **settings)
        self.section = section


class Bounded(click.types.IntParamType):
    """A whole number from 0 to `most`. Click's own range type would show in the help as a formula."""

    def __init__(self, most: int) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not 0 <= (number := super().convert(value, param, ctx)) <= self._most:
            self.fail(f"{number} is out of range. Give a number from 0 to {self._most}.", param, ctx)
        return number


class Sectioned(click.Command):
    """A command whose `--help` lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Other options"), []).append(record)
        for title in sorted(sections, key=lambda title: title == "Advanced"):
            with formatter.section(title):
                formatter.write_dl([(name.ljust(22), text) for name, text in sections[title]])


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
_PLACES: dict[str, Any] = {"multiple": True, "callback": _listed, "section": "Advanced"}
_WORKERS: dict[str, Any] = {"multiple": True, "callback": _listed, "metavar": "WORKER", "shell_complete": worker_names}


def request_options() -> list[click.Parameter]:
    """Return the options for resources and placement, which `run`, `submit` and `update` share."""
    each, where = "What each task gets", "When and where it runs"
    return [
        Option(
            "--cpus",
            section=each,
            type=NUMBER,
            metavar="N",
            help="Number of CPUs; 1 by default. Fractions such as 0.5 are allowed.",
        ),
        Option(
            "--mem", section=each, metavar="SIZE", help="Memory limit, such as 4G. A task that uses more is stopped."
        ),
        Option(
            "--gpus", section=each, type=NUMBER, metavar="N", help="Number of GPUs, or a fraction of one, such as 0.25."
        ),
        Option(
            "--gpu-mem",
            section=each,
            metavar="SIZE",
            help="GPU memory to allocate on one GPU. With --gpus, the least memory that each GPU must have.",
        ),
        Option(
            "--resource",
            "resources",
            section=each,
            help="Allocate N of a named resource, such as licence=1. Repeatable.",
            **AMOUNTS,
        ),
        Option(
            "--time",
            section=each,
            metavar="DURATION",
            help="Time limit, such as 2h. The task then gets TERM, and KILL after the kill_grace setting.",
        ),
        Option(
            "--priority",
            section=where,
            metavar="P",
            help="Priority: low (-100), normal (0), high (100) or any integer.",
        ),
        Option("--queue", section=where, metavar="NAME", shell_complete=queue_names, help="The queue to submit to."),
        Option(
            "--max-running",
            "-j",
            section=where,
            type=int,
            metavar="N",
            help="Run at most N of the job's tasks at once.",
        ),
        Option("--label", "labels", section=where, help="Run only on workers with this label. Repeatable.", **PAIRS),
        Option("--on", section=where, help="Run only on this worker. Repeatable.", **_WORKERS),
        Option("--avoid", section=where, help="Do not run on this worker. Repeatable.", **_WORKERS),
        Option("--prefer-host", metavar="HOST", help="Prefer this host, and then its rack. Repeatable.", **_PLACES),
        Option("--prefer-rack", metavar="RACK", help="Prefer workers in this rack. Repeatable.", **_PLACES),
    ]
