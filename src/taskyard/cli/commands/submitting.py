"""`run` and `submit`."""

import os
from typing import Any

import click

from taskyard.cli.commands.completion import file_names, job_ids
from taskyard.cli.items import itemfiles, slips
from taskyard.cli.options import ONCE, PAIRS, WHOM, Option, Sectioned, ask_options, json_option
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import Client, Job
from taskyard.client.specs import job_spec
from taskyard.model.command.spec import JobSpec, check
from taskyard.model.errors import BadInput
from taskyard.model.text import printable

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
        Option("--shell", section=what, metavar="STRING", help="Run STRING with bash -c, in place of COMMAND.", **ONCE),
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
        Option(
            "--encoding",
            section=what,
            metavar="NAME",
            help="Of the file of --each, --table or --commands, such as cp1252 or utf-16; raw keeps its bytes.",
        ),
        Option(
            "--unchecked-table",
            section=what,
            is_flag=True,
            help="Also pass on what looks like a total, a row of units or a decimal comma.",
        ),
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
        Option(
            "--truncate",
            section=how,
            is_flag=True,
            help="Empty those files first: for each attempt, or once if tasks share them.",
        ),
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
    from taskyard.cli.foreground import following

    if pty:
        from taskyard.cli.foreground import interactive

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
    null, encoding, unchecked = options.pop("null"), options.pop("encoding"), options.pop("unchecked_table")
    if encoding is not None and all(options[name] is None for name in ("each", "table", "commands")):
        raise BadInput("--encoding says how to read the file of --each, --table or --commands. Add one of those.")
    if unchecked and options["table"] is None:
        raise BadInput("--unchecked-table says how to read the file of --table. Add that option.")
    if null and options["each"] is None:
        raise BadInput("--null says how to read the file of --each. Add that option.")
    if options["each"] is not None:
        options["each"] = itemfiles.read_lines(options["each"], null=null, encoding=encoding)
    if options["commands"] is not None:
        options["commands"] = itemfiles.read_lines(options["commands"], comments=True, encoding=encoding)
    if (path := options["script"]) is not None:
        options["script"] = itemfiles.read_script(path)
        if options["name"] is None and path != "-":
            options["name"] = printable(os.path.basename(path))
    if options["table"] is not None:
        command = [] if options["verbatim"] else [*options["command"], options["shell"] or ""]
        options["table"] = itemfiles.read_table(options["table"], command, encoding=encoding, checked=not unchecked)
    spec = job_spec(options.pop("command"), options)
    check(spec)
    slips.check_items_are_given(spec)
    for doubt in list(slips.doubts(spec)):
        notify(doubt)
    return spec


def _submit(spec: JobSpec) -> Job:
    job = Client(revive=False).submit_spec(spec)
    for notice in job.notices:
        notify(notice)
    return job


def _print_commands(spec: JobSpec, as_json: bool = False) -> int:
    from taskyard.model.command.placeholders import command_lines

    if as_json:
        print_json({"commands": list(command_lines(spec))})
    else:
        for line in command_lines(spec):
            say(line)
    return 0
