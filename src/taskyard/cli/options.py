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
    def __init__(self, *declarations: str, section: str, **settings: Any) -> None:
        super().__init__(declarations, **settings)
        self.section = section


class Bounded(click.types.IntParamType):
    """A whole number from 0. Click's own range would write itself into the help as a formula."""

    def __init__(self, most: int) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not 0 <= (number := super().convert(value, param, ctx)) <= self._most:
            self.fail(f"{number} is out of range. Give a number from 0 to {self._most}.", param, ctx)
        return number


class Sectioned(click.Command):
    """Lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Other options"), []).append(record)
        for title in sorted(sections, key=lambda title: title == "Advanced"):
            with formatter.section(title):
                formatter.write_dl([(name.ljust(22), text) for name, text in sections[title]])


def pairs(option: str, texts: Iterable[str], *, last_wins: bool = False) -> dict[str, str]:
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
    return pairs(parameter.opts[0], texts, last_wins=parameter.name == "env") or None


def _amounts(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, float] | None:
    return {name: NUMBER(text, parameter, ctx) for name, text in pairs("--resource", texts).items()} or None


def _listed(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    return [name for text in texts for name in text.split(",")] or None


def _once(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> str | None:
    if len(texts) > 1:
        raise BadInput(f"{parameter.opts[0]} is given more than once. Give it once, or submit a job for each.")
    return texts[0] if texts else None


class _Number(click.types.FloatParamType):
    name = "number"


NUMBER = _Number()
PAIRS: dict[str, Any] = {"multiple": True, "callback": _pairs, "metavar": "K=V"}
ONCE: dict[str, Any] = {"multiple": True, "callback": _once}  # where a second value would silently drop work
AMOUNTS: dict[str, Any] = {"multiple": True, "callback": _amounts, "metavar": "NAME=N"}
WHOM: dict[str, Any] = {
    "type": click.Choice(["all", "first", "marked"]),
    "default": "all",
    "metavar": "WHOM",
    "help": "Which of a task's processes: all (the default), first, or marked (those with TASKYARD_MARKED set).",
}
_PLACES: dict[str, Any] = {"multiple": True, "callback": _listed, "section": "Advanced"}
_WORKERS: dict[str, Any] = {"multiple": True, "callback": _listed, "metavar": "WORKER", "shell_complete": worker_names}


def ask_options() -> list[click.Parameter]:
    """What a task asks for, at submission and in `update`."""
    each, where = "What each task gets", "When and where it runs"
    return [
        Option("--cpus", section=each, type=NUMBER, metavar="N", help="CPUs; 1 by default. 0.5 is allowed."),
        Option("--mem", section=each, metavar="SIZE", help="Memory, such as 4G. A task that uses more is stopped."),
        Option("--gpus", section=each, type=NUMBER, metavar="N", help="Whole GPUs, or a share of one, such as 0.25."),
        Option(
            "--gpu-mem",
            section=each,
            metavar="SIZE",
            help="Alone: that much of one GPU. With --gpus: their least size.",
        ),
        Option("--resource", "resources", section=each, help="A named resource of a worker. Repeatable.", **AMOUNTS),
        Option(
            "--time", section=each, metavar="DURATION", help="A limit, such as 2h: TERM, then KILL after kill_grace."
        ),
        Option("--priority", section=where, metavar="P", help="low, normal, high (-100, 0, 100) or an integer."),
        Option("--queue", section=where, metavar="NAME", shell_complete=queue_names, help="The share to charge it to."),
        Option("--max-running", "-j", section=where, type=int, metavar="N", help="At most N of its tasks at once."),
        Option("--label", "labels", section=where, help="Only on workers with this label. Repeatable.", **PAIRS),
        Option("--on", section=where, help="Only on this worker. Repeatable.", **_WORKERS),
        Option("--avoid", section=where, help="Not on this worker. Repeatable.", **_WORKERS),
        Option("--prefer-host", metavar="HOST", help="There if it has room, else in its rack. Repeatable.", **_PLACES),
        Option("--prefer-rack", metavar="RACK", help="In this rack if it has room. Repeatable.", **_PLACES),
    ]
