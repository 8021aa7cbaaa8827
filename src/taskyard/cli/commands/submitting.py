"""The commands `run` and `submit`."""

import os
from functools import partial
from typing import Any

import click

from taskyard.cli.commands.admin.completion import file_names, job_ids_or_names
from taskyard.cli.items import mistakes
from taskyard.cli.options import (
    ONCE,
    PAIRS,
    WHOM,
    Heading,
    Option,
    Sectioned,
    each,
    json_option,
    many,
    pairs,
    request_options,
    when,
    where,
)
from taskyard.cli.terminal import notify, print_json, say, say_sentences
from taskyard.client import Client, Job
from taskyard.client.submission.specs import job_spec, with_defaults
from taskyard.model.command.recipe import Window
from taskyard.model.command.spec import JobSpec
from taskyard.model.command.spec_checks import check
from taskyard.model.errors import BadInput
from taskyard.model.text import printable

_FILE = click.Path(allow_dash=True, readable=False)
_EPILOG = """\b
With --array or --each, these stand for each task's own value:
  {}   the index or line   {.}   without its extension   {//}     its folder
  {/}  without its folder  {/.}  without either          {index}  the index
"""


def _grid(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    """Collect the parameters of `--grid`, as a Click callback."""
    names = [text.partition("=")[0] for text in texts]
    if len(set(names)) < len(names):
        raise BadInput("--grid names a parameter twice. Give all its values at once, as in lr=0.1,0.01.")
    return pairs("--grid", texts) or None


def shared_options() -> list[click.Parameter]:
    """Return the options that `run`, `submit` and `service start` share."""
    what = partial(Option, Heading.WHAT)
    output = partial(Option, Heading.OUTPUT)
    after = partial(Option, Heading.AFTER)
    setting = partial(Option, Heading.ENVIRONMENT)
    failing = partial(Option, Heading.FAILURES)
    together = partial(Option, Heading.TOGETHER)
    items = partial(Option, Heading.ITEMS)
    other = partial(Option, Heading.OTHER)
    ids: dict[str, Any] = {"metavar": "IDS", "multiple": True, "shell_complete": job_ids_or_names}
    return [
        what("--shell STRING", "Run STRING with bash -c, in place of COMMAND.", **ONCE),
        what("--script FILE", "Run a copy of FILE, with COMMAND as its arguments.", type=_FILE, **ONCE),
        what("--name NAME", "The job's name; by default the program's."),
        what("--dry-run", "Print the commands, and submit nothing.", is_flag=True),
        many("--array RANGE", "One task for each index: 1-1000, 0-98:2 or 1,5,9.", **ONCE),
        many("--each FILE", "One task for each line of FILE; - is stdin.", type=_FILE, **ONCE),
        many(
            "--grid NAME=VALUES",
            "One task for each combination of values, such as lr=0.1,0.01 or seed=1-3. {lr} is filled in. Repeatable.",
            multiple=True,
            callback=_grid,
        ),
        many("--table FILE", "One task for each CSV row. {lr} is its column lr.", type=_FILE, **ONCE),
        many("--commands FILE", "Run each line of FILE as a shell command.", type=_FILE, **ONCE),
        many("--batch N", "Give each task N items. {} stands for all of them.", type=int),
        *request_options(),
        each("--pin", "Pin the task to cores that no other task uses.", is_flag=True),
        output(
            "--output PATH",
            "Append all output to this file, with {job} and {index} filled in. The path none discards it.",
            shell_complete=file_names,
        ),
        output("--error PATH", "Like --output, but for stderr only.", shell_complete=file_names),
        output("--truncate", "Empty these files before each attempt, or only once if tasks share them.", is_flag=True),
        after("--after", "After these jobs succeed; otherwise skip this one. IDS are ids or names.", **ids),
        after("--after-any", "After these jobs end, however they do.", **ids),
        after("--after-fail", "After these jobs end without success; otherwise skip this one.", **ids),
        after("--after-start", "After these jobs have started.", **ids),
        after("--after-each ID", "Each task after the same index of job ID succeeds.", **ONCE),
        when("--hold", "Not before `taskyard release`.", is_flag=True),
        when("--begin WHEN", "Not before a date, time (22:00) or delay (2h)."),
        when("--timezone ZONE", "The zone of --begin and --every; yours by default."),
        where("--preemptible", "Use any idle resources, and be evicted when other jobs need them.", is_flag=True),
        setting("--cwd DIR", "The working directory; the current one by default.", type=click.Path(readable=False)),
        setting("--env", "Set a variable; the rest are inherited. Repeatable.", **PAIRS),
        setting("--task-env", "Like --env, but fill in {job} and {index}.", **PAIRS),
        setting("--unset-env K", "Do not inherit this variable. Repeatable.", multiple=True),
        setting("--clean-env", "Do not inherit any environment variables.", is_flag=True),
        setting(
            "--requirements FILE",
            "Build an environment on each machine from this uv.lock, pyproject.toml or requirements.txt.",
            shell_complete=file_names,
        ),
        setting("--setup COMMAND", "Run this shell command first, once on each machine."),
        setting(
            "--snapshot/--no-snapshot",
            "Run a copy of the git project as it is now. By default, only workers without your files do.",
            default=None,
        ),
        setting(
            "--collect GLOB", "Bring back only these files from workers without your files. Repeatable.", multiple=True
        ),
        failing("--retries N", "Retry a failed task up to N times, with pauses.", type=int),
        failing("--max-fails N", "Skip the remaining tasks once N tasks have failed.", type=int),
        failing(
            "--rerun WHEN",
            "Whether to rerun a task whose worker is lost: never, if-dead (the default) or always.",
            type=click.Choice(["never", "if-dead", "always"]),
        ),
        failing("--signal SIG@DURATION", "Send SIG this long before the time limit: USR1@90s."),
        failing("--signal-to", **WHOM),
        failing(
            "--notify TARGET",
            "Notify a webhook, mailto:ADDRESS or Apprise URL instead of your default; none turns it off. Repeatable.",
            multiple=True,
        ),
        failing("--notify-on EVENTS", "Notify at any of start, end (the default) and fail.", multiple=True),
        together("--nodes N", "Start N tasks together, on N different workers.", type=int),
        together("--total-cpus R", "Divide R CPUs among --parts tasks as CPUs come free.", type=int),
        together("--parts E", "The number of tasks that share --total-cpus.", type=int),
        items("--null, -0", "Split --each at NUL bytes, as from find -print0.", is_flag=True),
        items(
            "--encoding NAME",
            "The encoding of the --each, --table or --commands file, such as cp1252; raw keeps its bytes.",
        ),
        items(
            "--unchecked-table",
            "Accept --table rows that look like a total or a row of units, or that have a decimal comma.",
            is_flag=True,
        ),
        items("--placeholder TEXT", "Use TEXT as the placeholder instead of {}."),
        items("--verbatim", "Do not fill in any placeholders.", is_flag=True),
        other("--key TEXT", "Submit only once: if a job with this key exists, return that job."),
        other("--no-defaults", "Ignore the project's defaults in taskyard.toml or pyproject.toml.", is_flag=True),
        click.Argument(["command"], nargs=-1, metavar="-- COMMAND...", shell_complete=file_names),
    ]


_command = partial(click.command, cls=Sectioned, context_settings={"allow_interspersed_args": False}, epilog=_EPILOG)


def _run_options() -> list[click.Parameter]:
    """Return the options of `run`."""
    output = partial(Option, Heading.OUTPUT, is_flag=True)
    return [
        *shared_options(),
        output("--keep-order, -k", "Print output in index order, not as tasks finish."),
        output("--tag", "Start each line with its task's item and a tab."),
        each(
            "--pty",
            "Run interactively in this terminal, as for a shell. The task ends if the terminal closes.",
            is_flag=True,
        ),
        each(
            "--detachable",
            "With --pty, let the task outlive the terminal. `taskyard attach` returns to it.",
            is_flag=True,
        ),
    ]


@_command(params=_run_options())
def run(keep_order: bool, tag: bool, pty: bool, dry_run: bool, **options: Any) -> int:
    """Run a command, show its output, and exit with its status.

    \b
      taskyard run --cpus 4 --mem 8G -- make -j4
      taskyard run --each files.txt -j 8 -- gzip -k {}

    If the job has many tasks, each task's output is printed in one piece, and the exit status is 1 unless all succeed.
    Ctrl-C cancels the job. If the terminal closes, the job keeps running.
    """
    from taskyard.cli.foreground import following

    if pty and tag:
        raise BadInput("--pty shows a terminal, whose lines cannot be tagged. Drop --tag.")
    if pty:
        from taskyard.cli.foreground import interactive

        spec = spec_of(options | {"pty": interactive.window(), "stdin": True})
        return print_commands(spec) if dry_run else interactive.submit_and_attach(spec, submit_spec)
    spec = spec_of(options)
    if dry_run:
        return print_commands(spec)
    spec.stdin = following.has_input_for(spec)
    return following.submit_and_follow(spec, submit_spec, keep_order=keep_order, tag=tag)


def submit_options() -> list[click.Parameter]:
    """Return the options of `submit`, which `resubmit` takes too."""
    return [
        *shared_options(),
        when("--every WHEN", "Repeat at an interval (6h) or by a cron expression."),
        when("--overlap", "Let runs of --every overlap.", is_flag=True),
        when("--estimate", "Say when the job would start, and submit nothing.", is_flag=True),
        each("--pty", "A terminal, to which `taskyard attach` connects.", is_flag=True),
    ]


@_command(params=submit_options())
@json_option
def submit(as_json: bool, dry_run: bool, estimate: bool, **options: Any) -> int:
    """Queue a command and print the job's id, without waiting.

    \b
      taskyard submit --gpus 1 --time 2h -- python train.py
      taskyard submit --each files.txt -- gzip -k {}
      taskyard submit --after last --shell 'sort out/* > all.txt'
    """
    return submit_or_print(spec_of(with_terminal(options)), dry_run=dry_run, estimate=estimate, as_json=as_json)


def with_terminal(options: dict[str, Any]) -> dict[str, Any]:
    """Replace the flag `--pty` by the options of a job to whose terminal `attach` connects."""
    rest = {name: value for name, value in options.items() if name != "pty"}
    return rest | {"pty": Window(24, 80), "stdin": True, "detachable": True} if options.get("pty") else rest


def submit_or_print(spec: JobSpec, *, dry_run: bool, estimate: bool, as_json: bool) -> int:
    """Submit the job and print its id, or only print its commands or when it would start."""
    if dry_run and estimate:
        raise BadInput("--dry-run and --estimate print different things. Give one of them.")
    if estimate:
        return print_estimate(spec, as_json)
    if dry_run:
        return print_commands(spec, as_json)
    print_id(submit_spec(spec), as_json)
    return 0


def print_id(job: Job, as_json: bool) -> None:
    """Print the id of a job that has just been submitted."""
    if as_json:
        print_json({"id": job.id, "notices": job.notices})
    else:
        say(str(job.id))


def spec_of(options: dict[str, Any]) -> JobSpec:
    """Build and check a `JobSpec` from the options, reading the files that they name. Warn of likely mistakes."""
    options = _with_defaults(options)
    read_files(options, [*options["command"], options["shell"] or ""])
    spec = job_spec(options.pop("command"), options)
    mistakes.check_items_are_given(spec)
    check_and_warn(spec)
    return spec


def read_files(options: dict[str, Any], command: list[str]) -> None:
    """Replace the file names in the options by their content, and remove the options that say how to read them."""
    null, encoding, unchecked = (options.pop(name, None) for name in ("null", "encoding", "unchecked_table"))
    each, table, commands, script = map(options.get, ("each", "table", "commands", "script"))
    if encoding is not None and each is None and table is None and commands is None:
        raise BadInput("--encoding says how to read the file of --each, --table or --commands. Add one of those.")
    if unchecked and table is None:
        raise BadInput("--unchecked-table says how to read the file of --table. Add that option.")
    if null and each is None:
        raise BadInput("--null says how to read the file of --each. Add that option.")
    if (each, table, commands, script) == (None,) * 4:
        return
    from taskyard.cli.items import itemfiles

    if each is not None:
        options["each"] = itemfiles.read_lines(each, null=bool(null), encoding=encoding)
    if commands is not None:
        options["commands"] = itemfiles.read_lines(commands, comments=True, encoding=encoding)
    if script is not None:
        options["script"] = itemfiles.read_script(script)
        if options.get("name") is None and script != "-":
            options["name"] = printable(os.path.basename(script))
    if table is not None:
        words = [] if options.get("verbatim") else command
        options["table"] = itemfiles.read_table(table, words, encoding=encoding, checked=not unchecked)


def check_and_warn(spec: JobSpec) -> None:
    """Refuse a submission that is wrong, and warn of what is probably a mistake."""
    check(spec)
    for doubt in list(mistakes.doubts(spec)):
        notify(doubt)


def on_the_command_line(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of the options that the user has given."""
    source_of = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source_of(name) is not click.core.ParameterSource.DEFAULT}


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Put the project's defaults in place of the options that were not on the command line."""
    return options if options.pop("no_defaults", False) else options | with_defaults(on_the_command_line(options))


def submit_spec(spec: JobSpec) -> Job:
    """Submit the job, and print the server's warnings."""
    job = Client(revive=False).submit_spec(spec)
    for notice in job.notices:
        notify(notice)
    return job


def print_estimate(spec: JobSpec, as_json: bool) -> int:
    """Print when the job would start, for `--estimate`."""
    from taskyard.cli.describing import forecast_lines

    estimate = Client(revive=False).estimate_spec(spec)
    for notice in estimate.notices:
        notify(notice)
    if as_json:
        print_json(estimate)
        return 0
    for line in [f"Nothing was submitted. A task would need {estimate.needs}.", *forecast_lines(estimate, None)]:
        say_sentences(line)
    return 0


def print_commands(spec: JobSpec, as_json: bool = False) -> int:
    """Print each task's command line, for `--dry-run`."""
    from taskyard.model.command.placeholders import command_lines

    if as_json:
        print_json({"commands": list(command_lines(spec))})
    else:
        for line in command_lines(spec):
            say(line)
    return 0
