"""Write the parts of docs/ that come from the code: `make docs`.

A page marks such a part with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of `PARTS`.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

from taskyard.cli.main import taskyard
from taskyard.cli.options import Heading, Sectioned, heading_rank
from taskyard.model import limits
from taskyard.model.configuration.pool_settings import POOL_SETTINGS
from taskyard.model.configuration.settings import QUEUE_SETTINGS, SETTINGS, setting_text
from taskyard.model.units import format_size
from taskyard.server.main import OPERATIONS
from taskyard.slurm.commands import sacct, sbatch, scancel, scontrol, sinfo, squeue, srun, sstat
from taskyard.slurm.options import Grammar

DOCS = Path(__file__).parent.parent / "docs"

LIMITED = {
    "MAX_TASKS": "Tasks in one job",
    "MAX_SPREAD": "`--nodes` and `--parts`",
    "MAX_GRID_PARAMETERS": "Parameters of `--grid`",
    "MAX_GRID_VALUES": "Values that `--grid` lists, where a range counts as one",
    "MAX_REPLICAS": "Replicas of one service",
    "MAX_INDEX": "An index of `--array`",
    "MAX_ITEM_BYTES": "A line of `--each` or `--commands`, a row of `--table` or `--grid`, or one `--batch`",
    "MAX_ARGUMENT_BYTES": "One argument, or one variable with its name",
    "MAX_COMMAND_BYTES": "A command's arguments and environment together",
    "MAX_SCRIPT_BYTES": "The file of `--script`, or of `sbatch`",
    "MAX_SNAPSHOT_BYTES": "The files of a snapshot together",
    "MAX_SNAPSHOT_FILES": "Files in a snapshot",
    "MAX_COLLECT_PATTERNS": "Patterns of `--collect`",
    "MAX_BODY_BYTES": "A file of items, and the body of a request",
    "MAX_SELECTOR_BYTES": "The ids in one request",
    "MAX_FILTER_VALUES": "Values of `--name`, `--user`, `--state` and `--queue` together",
    "MAX_NAME_LENGTH": "Characters in a job's name, a key or a label",
    "MAX_AMOUNT": "CPUs, GPUs, a named resource, `--retries`, `--max-running` and `--max-fails`",
    "MAX_SIZE_BYTES": "A size",
    "MAX_DURATION_SECONDS": "A duration",
    "MAX_INPUT_BYTES": "One piece of a task's input, in the API",
    "MAX_ENVIRONMENT_BYTES": "The files of `--requirements` together, once compressed",
    "MAX_MACHINES": "Machines that are added over SSH",
    "MAX_EXEC_BYTES": "The arguments of `exec` together",
    "MAX_SCHEDULES": "Schedules of one user",
    "MAX_TARGETS": "Targets of `--notify`",
    "MAX_TARGET_LENGTH": "Characters in a target",
    "MAX_POOL_WORKERS": "Workers in a pool",
    "MAX_POOL_WORKER_GPUS": "GPUs of a pool's worker",
    "MAX_MEMBER_INDEX": "An index of `sbatch --array`",
    "MAX_SPELLED_OUT": "Hosts in a list such as `node[1-8]`, or members in an id such as `12_[1-8]`",
    "MAX_TRACE_LINE_BYTES": "A line of a trace for `simulate`",
    "MAX_SIMULATED_WORKERS": "Workers in a simulation",
    "MAX_SIMULATED_GPUS": "GPUs in a simulation",
    "MAX_FILL_TASKS": "Tasks that `simulate --fill` offers",
    "MAX_COMPARED_RUNS": "Runs of `simulate --compare`",
    "MAX_RESUME_NAME_LENGTH": "Characters in the name of `Executor(resume=NAME)`",
}


def table(heads: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [heads, *rows]]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def paragraphs(text: str | None) -> Iterator[str]:
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        yield f"```text\n{paragraph[2:]}\n```" if paragraph.startswith("\b") else paragraph


def command_blocks(ctx: click.Context, earlier: dict[str, list[list[str]]]) -> Iterator[str]:
    """`earlier` gathers each command's options, so that a later one which shares many can refer to it."""
    command = ctx.command
    if ctx.parent:
        name = ctx.command_path.removeprefix("taskyard ")
        yield f"{'#' * len(ctx.command_path.split())} {name}"
        yield f"```text\n{' '.join([ctx.command_path, *command.collect_usage_pieces(ctx)])}\n```"
        yield from paragraphs(command.help)
        sections: dict[str, list[list[str]]] = {}
        unnamed = Heading.OTHER if isinstance(command, Sectioned) else "Option"
        for option in command.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections.setdefault(getattr(option, "section", unnamed), []).append([f"`{record[0]}`", record[1]])
        own = [row for rows in sections.values() for row in rows]
        model = next((other for other, rows in earlier.items() if sum(row in rows for row in own) > 5), None)
        if model:
            shared = [row for row in earlier[model] if row in own]
            lacks = [row[0] for row in earlier[model] if row not in own]
            link = f"[`{model}`](#{model.replace(' ', '-')})"
            if len(lacks) < len(shared):
                yield f"It takes the options of {link}" + (f", but for {' and '.join(lacks)}." if lacks else ".")
            else:
                yield f"It takes these options of {link}: {', '.join(row[0] for row in shared)}."
            sections = {"Option": rest} if (rest := [row for row in own if row not in shared]) else {}
        earlier[name] = own
        for title in sorted(sections, key=heading_rank):
            yield table([title, "Meaning"], sections[title])
        yield from paragraphs(None if model else command.epilog)
    for name in (command.commands or command.list_commands(ctx)) if isinstance(command, click.Group) else ():
        yield from command_blocks(click.Context(command.get_command(ctx, name), ctx, name), earlier)


def commands() -> str:
    ctx = click.Context(taskyard, info_name="taskyard")
    contents = ", ".join(f"[{name}](#{name})" for name in taskyard.list_commands(ctx))
    return "\n\n".join([contents, *command_blocks(ctx, {})])


def settings() -> str:
    every = SETTINGS | {f"queues.NAME.{key}": setting for key, setting in QUEUE_SETTINGS.items()}
    every |= {f"pools.NAME.{key}": setting for key, setting in POOL_SETTINGS.items()}
    rows = ([f"`{key}`", f"`{setting_text(each.default)}`", each.meaning] for key, each in every.items())
    return table(["Key", "Default", "Meaning"], rows)


def routes() -> str:
    rows = (
        [f"`{each.method} {each.path}`", each.rule, " ".join(inspect.getdoc(each.handler).split())]
        for each in OPERATIONS
    )
    return table(["Route", "For", "Does"], rows)


def limit_text(name: str, value: int) -> str:
    if name.endswith("_SECONDS"):
        return f"{value // 86400:,} days"
    if name.endswith("_BYTES"):
        return format_size(value) if value % 1024 == 0 else f"{value:,} bytes"
    return f"{value:,}"


def stated_limits() -> str:
    rows = ([LIMITED[name], limit_text(name, value)] for name, value in vars(limits).items() if name.isupper())
    return table(["What", "At most"], rows)


def slurm_options() -> str:
    def row(title: str, grammar: Grammar, wanted: Callable[[str], bool] = lambda name: True) -> list[str]:
        kinds = (
            grammar.spelled(filter(wanted, kind)) for kind in (grammar.supported, grammar.ignored, grammar.refused)
        )
        return [title, *(", ".join(f"`{option}`" for option in kind) for kind in kinds)]

    def alike(name: str) -> bool:
        both = sbatch.GRAMMAR, srun.GRAMMAR
        return len({(name in each.supported, name in each.ignored, each.takes.get(name)) for each in both}) == 1

    rows = [row("`sbatch` and `srun`", sbatch.GRAMMAR, alike)]
    rows += (row(f"`{m.GRAMMAR.command}` alone", m.GRAMMAR, lambda name: not alike(name)) for m in (sbatch, srun))
    rows += (row(f"`{m.GRAMMAR.command}`", m.GRAMMAR) for m in (squeue, sacct, sstat, scancel, sinfo, scontrol))
    return table(["Command", "Supported", "Ignored", "Refused"], rows)


PARTS = {"slurm": slurm_options, "commands": commands, "settings": settings, "routes": routes, "limits": stated_limits}


def regenerated(page: str) -> str:
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda part: f"{part[1]}\n{PARTS[part[2]]()}\n\n{part[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in DOCS.glob("reference/*.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
