"""Check that a submission makes sense by itself. The client does so before it sends one, and the server again."""

import posixpath
import re

from taskyard.model import limits
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.selectors import parse_dependency
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.service import NOT_FOR_SERVICES
from taskyard.model.command.spec import (
    ITEM_SOURCES,
    JobSpec,
    about,
    check_count,
    check_title,
    dependencies_of,
    early_signal_of,
    indexes_of,
    job_config_of,
    process_bytes,
)
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import quoted
from taskyard.model.units import format_size, parse_duration

_OWN_DESCRIPTORS = r"/+(dev/(stdin|stdout|stderr|tty|fd)|proc/(self|thread-self))(/|$)"


def check(spec: JobSpec) -> None:
    """Raise BadInput for anything that is wrong with the specification regardless of the cluster.

    Items and placeholders are checked later, as they are compiled.
    """
    if spec.command and spec.shell is not None:
        raise BadInput(f"--shell takes one string, and {quoted(spec.command[0])} follows it. Put all of it in quotes.")
    if spec.service:
        _refuse_fields(spec, NOT_FOR_SERVICES, "does not apply to a service")
    python = spec.python or (spec.service and spec.service.python)
    if python:
        _check_python(spec, python)
    elif (bool(spec.command) or spec.script is not None) + (spec.shell is not None) + (spec.commands is not None) != 1:
        raise BadInput(
            "give exactly one thing to run: a command after --, --shell STRING, --script or --commands FILE."
        )
    if sum(getattr(spec, source) is not None for source in ITEM_SOURCES) > 1:
        raise BadInput("--array, --each, --grid, --table and --commands each say what the tasks are. Give only one.")
    check_count(spec.batch, "--batch", 1)
    if spec.batch and spec.array is None and spec.each is None:
        raise BadInput("--batch groups the lines of --each or the numbers of --array. Use it with one of those.")
    program = spec.command[0] if spec.command else spec.shell or ""
    if spec.script is not None:
        _check_script(spec.script)
    elif not python and spec.commands is None and not program.strip():
        raise BadInput("the command is empty. Name a program to run.")
    if not spec.placeholder:
        raise BadInput("--placeholder is empty. Give the text that stands for the item, such as @@.")
    if spec.placeholder != "{}" and spec.array is None and spec.each is None:
        raise BadInput("--placeholder stands for the index of --array or the line of --each. Add one of those.")
    if not spec.cwd.startswith("/"):
        raise BadInput(f"cwd: {quoted(spec.cwd)} is relative. Give the full path.")
    if spec.pin and (spec.cpus or 1) % 1:
        raise BadInput(f"--pin gives a task whole cores, and --cpus is {spec.cpus:g}. Ask for a whole number.")
    _check_files(spec)
    early_signal_of(spec)
    if not 0 <= spec.umask <= 0o777:
        raise BadInput(f"umask: {spec.umask} is out of range. Give 0 to 511 (octal 777).")
    _check_spread(spec)
    _check_timing(spec)
    _check_notifications(spec)
    if spec.pty and not (spec.stdin and spec.output is None and not spec.retries and not spec.preemptible):
        raise BadInput("--pty is for one try at a live terminal. Drop --output, --retries and --preemptible.")
    if spec.detachable and not spec.pty:
        raise BadInput("--detachable lets a task outlive its terminal. Add --pty.")
    if spec.stdin and parse_indexes(indexes_of(spec)).size > 1:
        if spec.pty:
            raise BadInput("--pty gives the terminal to one task, and this job has several. Run one, or drop --pty.")
        raise BadInput("only a job of one task can be sent input. Have the tasks read a file.")
    for option, title in (("--name", spec.name), ("--key", spec.key)):
        if title is not None:
            check_title(title, option)
    check_count(spec.max_running, "--max-running", 1)
    check_count(spec.max_fails, "--max-fails", 1)
    check_count(spec.retries, "--retries", 0)
    for kind, selectors in dependencies_of(spec).items():
        with about(f"--{kind}"):
            for selector in selectors:
                list(parse_dependency(selector))
    job_config_of(spec, user="")
    _check_process_text(spec)


def _check_script(script: str) -> None:
    """Raise BadInput if a script is empty or too large to store."""
    if len(process_bytes(script)) > limits.MAX_SCRIPT_BYTES:
        raise TooLarge(f"the script is past the limit of {format_size(limits.MAX_SCRIPT_BYTES)}. Keep its data apart.")
    if not script.strip():
        raise BadInput("the script is empty. Put the commands to run in it.")


def _check_files(spec: JobSpec) -> None:
    """Validate `--output`, `--error`, `--truncate` and `--collect`."""
    for option, path in (("--output", spec.output), ("--error", spec.error)):
        if path == "":
            raise BadInput(f"{option} is empty. Give a path, or none.")
        if path and path.startswith("~/"):
            raise BadInput(f"{option}: the home folder of {quoted(path)} is not known here. Give the full path.")
        if path and re.match(_OWN_DESCRIPTORS, posixpath.normpath(posixpath.join(spec.cwd, path))):
            raise BadInput(
                f"{option}: {quoted(path)} would be the worker's, not yours. Give a file, or drop {option} and use"
                " `taskyard run` or `taskyard logs`."
            )
    if len(spec.collect) > limits.MAX_COLLECT_PATTERNS:
        raise TooLarge(f"--collect is past the limit of {limits.MAX_COLLECT_PATTERNS} patterns. Use wildcards.")
    for pattern in spec.collect:
        check_title(pattern, "--collect")
        if pattern.startswith(("/", "~")):
            raise BadInput(f"--collect: {quoted(pattern)} is a full path. Give it relative to the job's directory.")
    if spec.collect and (spec.snapshot is False or (spec.cwd_given and not spec.snapshot)):
        raise BadInput("--collect chooses among the files written in a snapshot, and this job runs none. Drop it.")
    if spec.truncate and spec.output is None and spec.error is None:
        raise BadInput("--truncate empties the files of --output and --error. Add one of those.")
    if spec.pty and spec.error is not None:
        raise BadInput("--pty shows all output on the terminal. Drop --error.")


def _refuse_fields(spec: JobSpec, fields: tuple[str, ...], why: str) -> None:
    """Raise BadInput if any of these fields differs from its default."""
    defaults = JobSpec()
    for field in fields:
        if getattr(spec, field) != getattr(defaults, field):
            raise BadInput(f"{field} {why}. Drop it.")


def _check_python(spec: JobSpec, python: PythonSpec) -> None:
    """Validate a job of Python calls or replicas, which may use none of the options for commands."""
    _refuse_fields(spec, _FOR_COMMANDS_ONLY, "is for commands, and not for Python calls")
    if python.context and (spec.gpus or spec.gpu_mem):
        raise BadInput("a call with a context runs on the context's GPUs. Give gpus to the context alone.")
    if python.replicas:
        with about("keep"):
            parse_duration(python.replicas.keep)
    for text in (python.executable, *python.path, python.session, python.group, python.parent or ""):
        process_bytes(text)
        if not text.isprintable():
            raise BadInput(f"{quoted(text)} is not printable UTF-8, as Python's own paths must be here. Rename it.")


_FOR_COMMANDS_ONLY = (
    *("command", "shell", "commands", "array", "each", "table", "grid", "batch", "nodes", "parts", "total_cpus"),
    *("pin", "pty", "stdin", "output", "after_each", "key", "hold"),
    *("script", "verbatim", "task_env", "error", "truncate", "signal"),
    *("begin", "every", "notify", "notify_on"),
)


def _check_timing(spec: JobSpec) -> None:
    """Refuse the options that conflict with `--every`. Times are parsed later, since that needs the clock."""
    if spec.timezone is not None and spec.begin is None and spec.every is None:
        raise BadInput("--timezone says how to read --begin and --every. Add one of those.")
    if spec.overlap and spec.every is None:
        raise BadInput("--overlap lets the runs of --every overlap. Add that option.")
    if spec.every is not None and (spec.hold or spec.stdin or any(dependencies_of(spec).values())):
        raise BadInput("the runs of --every wait only for their time. Drop --hold, --pty and the --after options.")


def _check_notifications(spec: JobSpec) -> None:
    """Validate `--notify` and `--notify-on`."""
    if spec.notify or spec.notify_on:
        from taskyard.model.notifications import targets

        with about("--notify"):
            targets.check_targets(spec.notify)
        with about("--notify-on"):
            targets.check_events(spec.notify_on)


def _check_spread(spec: JobSpec) -> None:
    """Validate `--nodes`, `--total-cpus` and `--parts`, and refuse the options that conflict with them."""
    for option, count in (("--nodes", spec.nodes), ("--total-cpus", spec.total_cpus), ("--parts", spec.parts)):
        check_count(count, option, 1)
    if (spec.total_cpus is None) != (spec.parts is None):
        raise BadInput("--total-cpus is divided among the tasks of --parts. Give both options.")
    if spec.nodes is None and spec.parts is None:
        return
    option = "--nodes" if spec.nodes else "--parts"
    if (spec.nodes or spec.parts or 0) > limits.MAX_SPREAD:
        raise TooLarge(f"{option} is past the limit of {limits.MAX_SPREAD:,}. Use fewer, or an --array.")
    others: dict[str, object] = {f"--{source}": getattr(spec, source) for source in ITEM_SOURCES}
    if spec.nodes:
        others |= {"--parts": spec.parts, "--max-running": spec.max_running, "--after-each": spec.after_each}
    else:
        others |= {"--cpus": spec.cpus}
    for other, value in others.items():
        if value is not None:
            raise BadInput(f"{option} already says what the tasks are and how they start. Drop {other}.")
    if (spec.parts or 0) > (spec.total_cpus or 0):
        raise BadInput(f"{spec.total_cpus} CPUs cannot give {spec.parts} parts one each. Lower --parts.")


def _check_process_text(spec: JobSpec) -> None:
    """Check that the arguments, paths and variables can be passed to a process on Linux."""
    if "CUDA_VISIBLE_DEVICES" in spec.env | spec.task_env:
        raise BadInput("--env cannot set CUDA_VISIBLE_DEVICES, which names the task's own GPUs. Use --gpus N.")
    variables = spec.base_env | spec.env | spec.task_env
    for name in variables:
        if not name or "=" in name:
            raise BadInput(f"--env: {quoted(name)} cannot name a variable. Write it like NAME=VALUE.")
    words = [*spec.command, spec.shell or "", spec.cwd, spec.output or "", spec.error or "", spec.setup or ""]
    words += map("=".join, variables.items())
    sizes = [len(process_bytes(word)) for word in words]
    if max(sizes) > limits.MAX_ARGUMENT_BYTES or sum(sizes) > limits.MAX_COMMAND_BYTES:
        raise TooLarge(
            "the command is past the limit of 128K for one argument or variable, or of"
            f" {format_size(limits.MAX_COMMAND_BYTES)} for all. Put the data in a file."
        )
