"""`run` and `submit`."""

import os
import re
from collections.abc import Iterator
from typing import Any

import click

from taskyard.cli import itemfiles
from taskyard.cli.completion import file_names, job_ids
from taskyard.cli.options import ONCE, PAIRS, WHOM, Option, Sectioned, ask_options, json_option
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import Client, Job
from taskyard.client.specs import job_spec
from taskyard.model.errors import BadInput
from taskyard.model.spec import JobSpec, check
from taskyard.model.text import printable, quoted

_FILE = click.Path(allow_dash=True, readable=False)
_PLACEHOLDERS = """\b
With --array or --each, these stand for each task's own value:
  {}  the index or line      {.}  without its extension
  {/} without its folder     {/.} without either     {index}  the index
"""


def _options() -> list[click.Parameter]:
    what, order, failing, how = "What to run", "When and where it runs", "After a failure", "Its surroundings"
    each = "What each task gets"
    ids: dict[str, Any] = {"section": order, "metavar": "IDS", "multiple": True, "shell_complete": job_ids}
    counts: dict[str, Any] = {"section": "Advanced", "type": int}
    return [
        Option("--shell", section=what, metavar="STRING", help="Run STRING with sh -c, in place of COMMAND.", **ONCE),
        Option(
            "--script",
            section=what,
            type=_FILE,
            metavar="FILE",
            help="Run a copy of FILE as it is now; COMMAND is its arguments.",
            **ONCE,
        ),
        Option(
            "--array", section=what, metavar="RANGE", help="One task for each index: 1-1000, 0-98:2 or 1,5,9.", **ONCE
        ),
        Option("--each", section=what, type=_FILE, metavar="FILE", help="One task for each line; - is stdin.", **ONCE),
        Option("--null", "-0", section=what, is_flag=True, help="The items of --each end in NUL."),
        Option(
            "--table",
            section=what,
            type=_FILE,
            metavar="FILE",
            help="One task for each CSV row; {lr} is its lr cell.",
            **ONCE,
        ),
        Option("--commands", section=what, type=_FILE, metavar="FILE", help="One shell command for each line.", **ONCE),
        Option("--placeholder", section=what, metavar="TEXT", help="Fill in TEXT, and leave {} alone."),
        Option("--verbatim", section=what, is_flag=True, help="Fill in no placeholder in the command."),
        Option("--name", section=what, metavar="NAME", help="The job's name; by default the program's."),
        Option("--dry-run", section=what, is_flag=True, help="Print the commands, and submit nothing."),
        *ask_options(),
        Option("--after", help="Once these have succeeded; skipped if they do not.", **ids),
        Option("--after-any", help="Once these have ended, in any way.", **ids),
        Option("--after-fail", help="Once these have ended without success; skipped if they succeed.", **ids),
        Option("--after-start", help="Once these have started.", **ids),
        Option(
            "--after-each",
            section=order,
            metavar="ID",
            help="Each task once that job's same index has succeeded.",
            **ONCE,
        ),
        Option("--preemptible", section=order, is_flag=True, help="May use any idle room, and may be evicted from it."),
        Option("--hold", section=order, is_flag=True, help="Not until `taskyard release`."),
        Option(
            "--retries", section=failing, type=int, metavar="N", help="Try a failed task N more times, with pauses."
        ),
        Option("--max-fails", section=failing, type=int, metavar="N", help="Skip the rest once N tasks have failed."),
        Option(
            "--rerun",
            section=failing,
            type=click.Choice(["never", "if-dead", "always"]),
            metavar="WHEN",
            help="When its worker is lost: never, if-dead (the default) or always.",
        ),
        Option(
            "--cwd", section=how, type=click.Path(readable=False), metavar="DIR", help="By default, this directory."
        ),
        Option("--env", section=how, help="Set a variable; the rest are inherited. Repeatable.", **PAIRS),
        Option("--unset-env", section=how, multiple=True, metavar="K", help="Do not inherit this one. Repeatable."),
        Option("--clean-env", section=how, is_flag=True, help="Inherit no variable."),
        Option(
            "--output",
            section=how,
            metavar="PATH",
            shell_complete=file_names,
            help="Append all output to this file, with {job} and {index} filled in; none discards it.",
        ),
        Option("--error", section=how, metavar="PATH", shell_complete=file_names, help="Likewise, for stderr alone."),
        Option("--truncate", section=how, is_flag=True, help="Empty those files at the start of each attempt."),
        Option(
            "--task-env", section=how, help="Set a variable, with {job} and {index} filled in. Repeatable.", **PAIRS
        ),
        Option(
            "--signal", section=each, metavar="SIG@DURATION", help="Send SIG that long before the time limit: USR1@90s."
        ),
        Option("--signal-to", section=each, **WHOM),
        Option("--nodes", help="N tasks on N different workers, all at once or not at all.", metavar="N", **counts),
        Option("--total-cpus", help="R CPUs, dealt over the tasks of --parts as room appears.", metavar="R", **counts),
        Option("--parts", help="How many tasks --total-cpus is dealt over.", metavar="E", **counts),
        Option(
            "--key", section="Advanced", metavar="TEXT", help="A second submission with this key returns the first job."
        ),
        click.Argument(["command"], nargs=-1, metavar="-- COMMAND...", shell_complete=file_names),
    ]


_COMMAND: dict[str, Any] = {
    "cls": Sectioned,
    "context_settings": {"allow_interspersed_args": False},
    "epilog": _PLACEHOLDERS,
}


@click.command(params=_options(), **_COMMAND)
@click.option("-k", "--keep-order", is_flag=True, help="Print the tasks' output in index order, not as they end.")
@click.option("--pty", is_flag=True, help="Give the task this terminal, as for a shell. It ends with the terminal.")
def run(keep_order: bool, pty: bool, dry_run: bool, **options: Any) -> int:
    """Run a command, show its output, and exit with its status.

    With many tasks, each one's output comes in one piece, and the status is 1 unless all succeed. Ctrl-C cancels the
    job. If the terminal closes, the job goes on.
    """
    from taskyard.cli import following

    if pty:
        from taskyard.cli import interactive

        spec = _spec(options | {"pty": interactive.window(), "stdin": True})
        return _print_commands(spec) if dry_run else interactive.submit_and_attach(spec, _submit)
    spec = _spec(options)
    if dry_run:
        return _print_commands(spec)
    spec.stdin = following.has_input_for(spec)
    return following.submit_and_follow(spec, _submit, keep_order=keep_order)


@click.command(params=_options(), **_COMMAND)
@json_option
def submit(as_json: bool, dry_run: bool, **options: Any) -> int:
    """Queue a command, print the job's id, and return."""
    spec = _spec(options)
    if dry_run:
        return _print_commands(spec, as_json)
    job = _submit(spec)
    print_json({"id": job.id, "notices": job.notices}) if as_json else say(str(job.id))
    return 0


def _spec(options: dict[str, Any]) -> JobSpec:
    null = options.pop("null")
    if null and options["each"] is None:
        raise BadInput("--null says how to read the file of --each. Add that option.")
    if options["each"] is not None:
        options["each"] = itemfiles.read_lines(options["each"], null=null)
    if options["commands"] is not None:
        options["commands"] = itemfiles.read_lines(options["commands"], comments=True)
    if (path := options["script"]) is not None:
        options["script"] = itemfiles.read_script(path)
        if options["name"] is None and path != "-":
            options["name"] = printable(os.path.basename(path))
    if options["table"] is not None:
        options["table"] = itemfiles.read_table(options["table"])
    spec = job_spec(options.pop("command"), options)
    check(spec)
    for doubt in list(_doubts(spec)):
        notify(doubt)
    return spec


def _doubts(spec: JobSpec) -> Iterator[str]:
    """What is allowed, and is more often a slip. Wrong placeholders are refused here, before a server is started."""
    program = spec.command if spec.script is None else []
    if len(program) == 1 and " " in program[0] and not os.path.exists(os.path.join(spec.cwd, *program)):
        yield f"{quoted(spec.command[0])} is taken as the name of one program. For a shell command, use --shell."
    if {":::", "::::"} & set(program) and os.path.basename(program[0]) != "parallel":
        yield "what follows ::: is passed on as it is. For one task an item, pipe the items to --each -."
    if spec.each is None and spec.table is None and spec.array is None:
        return
    from taskyard.model.placeholders import compile_job, fills_in_a_script, mark_in, uses_placeholder

    recipe, _ = compile_job(spec)
    if spec.array is None and spec.script is None and not spec.verbatim and not uses_placeholder(recipe):
        mark = f"{{{spec.table.columns[0]}}}" if spec.table else spec.placeholder
        yield f"the command has no placeholder such as {mark}, so its tasks see their item only in $TASKYARD_ITEM"
    if spec.array is None and program and fills_in_a_script(recipe):
        yield f"{spec.command[0]} will read each item as part of its script. With --shell, items are never run as code."
    if foreign := re.search(r"(?<!\$)\{(#|%|//)\}", spec.shell or " ".join(program)):
        yield f"{foreign[0]} stays as it is. The placeholders are {{}}, {{.}}, {{/}}, {{/.}} and {{index}}."
    for option, text in (("--cwd", spec.cwd), *(("--env", value) for value in spec.env.values())):
        if unfilled := mark_in(text, spec):
            yield f"{unfilled} is filled in only in the command, and stays as it is in {option}"
    if padded := next((item for item in spec.each or () if item.endswith((" ", "\t"))), None):
        yield f"the item {quoted(padded)} ends in white space, which the command gets too"


def _submit(spec: JobSpec) -> Job:
    job = Client(revive=False).submit_spec(spec)
    for notice in job.notices:
        notify(notice)
    return job


def _print_commands(spec: JobSpec, as_json: bool = False) -> int:
    from taskyard.model.placeholders import command_lines

    if as_json:
        print_json({"commands": list(command_lines(spec))})
    else:
        for line in command_lines(spec):
            say(line)
    return 0
