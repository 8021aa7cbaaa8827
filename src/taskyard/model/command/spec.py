"""A job's specification as the API takes it, its validation, and its conversion into what the core needs.

Sizes and durations are written as on the command line.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from taskyard.model import limits
from taskyard.model.addressing.indexes import NO_INDEXES, check_task_count, parse_indexes
from taskyard.model.addressing.selectors import parse_selectors
from taskyard.model.calls import PythonSpec
from taskyard.model.code.record import Code
from taskyard.model.command.environment import Environment
from taskyard.model.command.recipe import EarlySignal, Window
from taskyard.model.command.service import NOT_FOR_SERVICES, ServiceSpec, rules_of
from taskyard.model.configuration.settings import DEFAULT_QUEUE
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.process_state import ProcessState
from taskyard.model.records import Calls, JobConfig, Replicas
from taskyard.model.resources import ResourceRequest, TaskConfig, check_name
from taskyard.model.signals import Whom, signal_number
from taskyard.model.states import Rerun
from taskyard.model.text import quoted, to_bytes
from taskyard.model.units import WHOLE, format_size, parse_duration, parse_priority, parse_size, thousandths

_OWN_DESCRIPTORS = r"/+(dev/(stdin|stdout|stderr|tty|fd)|proc/(self|thread-self))(/|$)"


class Table(msgspec.Struct, forbid_unknown_fields=True):
    """The data of `--table`. Each row is one task, and each column is a placeholder."""

    columns: list[str]
    rows: list[list[str]]


class Ask(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The resources, constraints and priority that each task asks for.

    A field that is left out keeps its default or, in an update, its present value.
    """

    cpus: float | None = None
    mem: str | None = None  # a size such as 4G, as is `gpu_mem`
    gpus: float | None = None  # a whole number, or a fraction of one GPU
    gpu_mem: str | None = None
    resources: dict[str, float] | None = None  # the amount of each named resource
    time: str | None = None  # the time limit, such as 1h30m
    priority: str | int | None = None  # low, normal, high or an integer
    labels: dict[str, str] | None = None  # that the worker must have
    on: list[str] | None = None  # run only on these workers
    avoid: list[str] | None = None  # never run on these workers
    prefer_host: list[str] | None = None
    prefer_rack: list[str] | None = None
    queue: str | None = None


class JobSpec(Ask, kw_only=True):
    """A job to submit. Most fields are the options of `taskyard submit` with the same name.

    Give one of `command`, `shell`, `commands` and `script`, and at most one of `array`, `each` and `table`.
    """

    command: list[str] = []  # a program and its arguments
    shell: str | None = None  # one shell command
    commands: list[str] | None = None  # one shell command for each task
    script: str | None = None  # the text of a script; `command` then has its arguments
    array: str | None = None  # the tasks' indexes, such as 1-100
    each: list[str] | None = None  # one item for each task
    table: Table | None = None
    nodes: int | None = None  # this many tasks start together, each on a different worker
    total_cpus: int | None = None  # divided among `parts` tasks as capacity becomes free
    parts: int | None = None
    preemptible: bool = False
    pin: bool = False  # each task gets fixed cores of its own
    pty: Window | None = None  # the task gets a terminal of this size, and needs `stdin`
    detachable: bool = False  # with `pty`: the task goes on without a sender, and another may take over
    placeholder: str = "{}"  # the text in the command that stands for the item
    verbatim: bool = False  # the command has no placeholders
    name: str | None = None
    python: PythonSpec | None = None  # makes it a job of Python calls or of replicas
    service: ServiceSpec | None = None  # makes it a service, whose name is `name`
    cwd: str = "/"
    cwd_given: bool = False  # the user chose `cwd`, which is otherwise where the submitter was
    snapshot: bool | None = None  # true: run a snapshot everywhere; false: nowhere; null: where the files are missing
    collect: list[str] = []  # patterns for the files that come back from a worker without the submitter's files
    code: Code | None = None  # the client fills it in; not compared under `key`
    base_env: dict[str, str] = {}  # inherited from the submitter; not compared under `key`
    env: dict[str, str] = {}  # variables that the user set explicitly
    task_env: dict[str, str] = {}  # variables with placeholders, as in `output`. One that comes out empty is not set
    environment: Environment | None = None  # what `--requirements` asks for
    setup: str | None = None  # a shell command that each machine runs once, before the first task
    umask: int = 0o022
    process: ProcessState | None = None  # the submitter's priorities, limits and groups; not compared under `key`
    output: str | None = None  # the file for stdout, or "none"; by default Taskyard keeps the output
    error: str | None = None  # the file for stderr; by default it goes with stdout
    truncate: bool = False  # empty those files first, and do not append
    signal: str | None = None  # such as USR1@90s: that long before the time limit
    signal_to: Whom = "all"  # which of a task's processes get that signal
    stdin: bool = False  # the submitter will send input
    max_running: int | None = None  # the most tasks that may run at once
    max_fails: int | None = None  # after this many tasks have failed, the rest are skipped
    retries: int = 0  # how often a failed task is tried again
    rerun: Rerun = Rerun.IF_DEAD  # whether a task runs again after its worker is lost
    after: list[str] = []  # the jobs or tasks that must have succeeded first
    after_any: list[str] = []  # those that must have finished, in any way
    after_fail: list[str] = []  # those that must have finished without success
    after_start: list[str] = []  # those that must have started
    after_each: str | None = None  # a job; each task waits until the task with the same index in that job has succeeded
    begin: str | None = None  # nothing starts before this time: 22:00, 2h or a date; not compared under `key`
    every: str | None = None  # a duration or a cron expression; makes a schedule that submits the job again and again
    timezone: str | None = None  # of `begin` and `every`, such as Europe/Berlin; UTC by default
    overlap: bool = False  # a run of `every` may begin while the one before it is unfinished
    notify: list[str] = []  # targets, which are never shown again; by default the user's own, and ["none"] for none
    notify_on: list[str] = []  # of start, end and fail; by default end
    hold: bool = False  # nothing starts until the job is released
    key: str | None = None  # an idempotency key: submitting it again returns the same job


def dependencies_of(spec: JobSpec) -> dict[str, list[str]]:
    """Return the selectors of the jobs and tasks that this job waits for, by kind of dependency."""
    return {
        "after": spec.after,
        "after-any": spec.after_any,
        "after-fail": spec.after_fail,
        "after-start": spec.after_start,
        "after-each": [] if spec.after_each is None else [spec.after_each],
    }


def early_signal_of(spec: JobSpec) -> EarlySignal | None:
    """Parse `--signal` and `--signal-to`. Return None if the job asks for no warning."""
    if spec.signal is None:
        if spec.signal_to != "all":
            raise BadInput("--signal-to says who gets the signal of --signal. Add that option.")
        return None
    name, at, lead = spec.signal.partition("@")
    with about("--signal"):
        if not at:
            raise BadInput(f"{quoted(spec.signal)} does not say how long before the limit. Write it like USR1@90s.")
        return EarlySignal(signal_number(name), parse_duration(lead), spec.signal_to)


@contextmanager
def about(option: str) -> Iterator[None]:
    """Put the option's name in front of the message of any BadInput that the block raises."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{option}: {error}") from None


def task_config_of(ask: Ask, base: TaskConfig | None = None) -> TaskConfig:
    """Validate `ask`, and return `base`, or else the defaults, with the fields that `ask` gives replaced."""
    task_config = base or TaskConfig(ResourceRequest())
    request = task_config.request
    replace = msgspec.structs.replace
    if ask.queue is not None:
        check_title(ask.queue, "--queue")
    if ask.cpus is not None:
        with about("--cpus"):
            request = replace(request, cpus=thousandths(ask.cpus))
    if ask.mem is not None:
        with about("--mem"):
            request = replace(request, mem_bytes=int(_above_zero(ask.mem, parse_size(ask.mem))))
    if ask.gpus is not None:
        with about("--gpus"):
            request = replace(request, gpus=thousandths(ask.gpus) if ask.gpus else 0)
            if request.gpus > WHOLE and request.gpus % WHOLE:
                raise BadInput(f"{ask.gpus:g} mixes whole and shared GPUs. Give a whole number, or less than 1.")
    if ask.gpu_mem is not None:
        with about("--gpu-mem"):
            request = replace(request, gpu_mem_bytes=int(_above_zero(ask.gpu_mem, parse_size(ask.gpu_mem))))
    if ask.resources is not None:
        request = replace(request, resources=tuple(sorted(resource_amounts(ask.resources).items())))
    if ask.labels is not None:
        request = replace(request, labels=tuple(sorted(check_labels(ask.labels).items())))
    if ask.on is not None:
        request = replace(request, on=tuple(sorted({check_name(name, "worker") for name in ask.on})))
    if ask.avoid is not None:
        request = replace(request, avoid=tuple(sorted({check_name(name, "worker") for name in ask.avoid})))
    if ask.prefer_host is not None:
        request = replace(request, prefer_hosts=_places(ask.prefer_host, "--prefer-host"))
    if ask.prefer_rack is not None:
        request = replace(request, prefer_racks=_places(ask.prefer_rack, "--prefer-rack"))
    if request.is_unsized and (request.prefer_hosts or request.prefer_racks):
        raise BadInput("--total-cpus goes to the freest workers, wherever they are. Use --label or --on to limit them.")
    if request.on and set(request.on) <= set(request.avoid):
        raise BadInput("every worker in --on is also in --avoid, so the job could never run. Drop one of the two.")
    if ask.time is not None:
        with about("--time"):
            task_config = replace(task_config, time_limit_seconds=_above_zero(ask.time, parse_duration(ask.time)))
    if ask.priority is not None:
        with about("--priority"):
            task_config = replace(task_config, priority=parse_priority(ask.priority))
    return replace(task_config, request=request)


def job_config_of(spec: JobSpec, user: str) -> JobConfig:
    """Convert a specification into the configuration that the core schedules by. The id is still 0."""
    is_unsized = spec.total_cpus is not None
    request = ResourceRequest(preemptible=spec.preemptible, nodes=spec.nodes or 0, is_unsized=is_unsized)
    config = JobConfig(
        id=0,
        user=user,
        queue=DEFAULT_QUEUE if spec.queue is None else spec.queue,
        indexes=indexes_of(spec),
        task_configs=[task_config_of(spec, TaskConfig(request))],
        max_running=spec.max_running,
        max_fails=spec.max_fails,
        retries=spec.retries,
        rerun=spec.rerun,
        sent_input=spec.pty is not None,
        total_cpus=spec.total_cpus,
    )
    if service := spec.service:
        config.service, config.accepting, config.rerun = rules_of(service, spec.name), True, Rerun.NEVER
        if service.python:
            request = msgspec.structs.replace(config.task_configs[0].request, python=service.python.version)
            config.task_configs = [msgspec.structs.replace(config.task_configs[0], request=request)]
    elif python := spec.python:
        config.accepting = True
        task_config = config.task_configs[0]
        request = msgspec.structs.replace(task_config.request, python=python.version, context=python.context or 0)
        if replicas := python.replicas:
            keep_seconds = parse_duration(replicas.keep)
            config.replicas = Replicas(replicas.key, name_of(spec), replicas.max_replicas, keep_seconds, replicas.call)
            config.replicas.origin, config.replicas.client = replicas.origin, python.session
            config.rerun = Rerun.NEVER
            request = msgspec.structs.replace(request, cpus=0, replica=replicas.key)
        else:
            config.calls = Calls(python.detach, python.group, python.context, has_futures=python.has_futures)
            if python.detach:
                config.calls.resume, config.calls.droppable = python.resume, python.droppable
        config.task_configs = [msgspec.structs.replace(task_config, request=request)]
    return config


def _places(names: list[str], option: str) -> tuple[str, ...]:
    """Validate the names of preferred hosts or racks, and return them sorted and without repeats."""
    for name in names:
        check_title(name, option)
    return tuple(sorted(set(names)))


def _above_zero(text: str, value: float) -> float:
    """Return the value that was parsed from `text`, or raise BadInput if it is zero."""
    if not value:
        raise BadInput(f"{quoted(text)} is too small. Give more than zero, or leave the option out.")
    return value


def resource_amounts(resources: dict[str, float]) -> dict[str, int]:
    """Validate a request for named resources, and convert its amounts to thousandths."""
    with about("--resource"):
        for name in resources.keys() & {"cpus", "mem", "gpus"}:
            raise BadInput(f"{name} is not a named resource. Use --{name}.")
        return {check_name(name, "resource"): thousandths(count) for name, count in resources.items()}


def check_labels(labels: dict[str, str]) -> dict[str, str]:
    """Return the labels, or raise BadInput if a key or a value is too long or is not text."""
    for key, value in labels.items():
        check_title(key, "--label")
        check_title(value or key, "--label")
    return labels


def check_title(text: str, option: str) -> None:
    """Raise BadInput unless the text can serve as a name, key or label: 1 to 256 characters of UTF-8."""
    if not 0 < len(text) <= limits.MAX_NAME_LENGTH:
        raise BadInput(f"{option}: {quoted(text)} is empty or past the limit. Give 1 to 256 characters.")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise BadInput(f"{option}: {quoted(text)} is not UTF-8 text. Use another.")


def check_count(count: int | None, option: str, least: int) -> None:
    """Raise BadInput if a count is given and lies outside `least` to MAX_AMOUNT."""
    if count is not None and not least <= count <= limits.MAX_AMOUNT:
        raise BadInput(f"{option}: {count} is out of range. Give a number from {least} to {limits.MAX_AMOUNT:,}.")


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
    if sum(source is not None for source in (spec.array, spec.each, spec.table, spec.commands)) > 1:
        raise BadInput("--array, --each, --table and --commands each say what the tasks are. Give only one.")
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
                parse_selectors(selector)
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
    *("command", "shell", "commands", "array", "each", "table", "nodes", "parts", "total_cpus"),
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
    others: dict[str, object]
    others = {"--array": spec.array, "--each": spec.each, "--table": spec.table, "--commands": spec.commands}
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


def process_bytes(text: str) -> bytes:
    """Encode text for use as an argument, a path or a variable. Raise BadInput if no process could take it."""
    try:
        if "\0" not in text:
            return to_bytes(text)
    except UnicodeEncodeError:
        pass
    raise BadInput(f"{quoted(text)} holds a NUL or half a character, which no program can be given. Remove it.")


def indexes_of(spec: JobSpec) -> str:
    """Return the indexes of the job's tasks, written as for `--array`."""
    if spec.python or spec.service:
        return NO_INDEXES
    if count := spec.nodes or spec.parts:
        return f"0-{count - 1}"
    if spec.array is not None:
        with about("--array"):
            parse_indexes(spec.array.replace(NO_INDEXES, "?"))
        return spec.array
    items = spec.table.rows if spec.table else spec.each if spec.each is not None else spec.commands
    if items is None:
        return "0"
    if not items:
        raise BadInput("the list of items is empty, so there is nothing to run. Give at least one.")
    check_task_count(len(items))
    return f"0-{len(items) - 1}"


def _program_of(shell: str) -> str:
    """Return the program that a shell command starts with, to name its job after.

    Everyone sees a job's name, so where in doubt this is `sh`, and never a piece of a variable or an argument.
    """
    assignment = r"""\w+=(?:[^\s'"`({\\]|'[^']*'|"[^"`({\\]*")*+\s+"""
    found = re.match(rf"""\s*(?:{assignment})*+([^\s='"`()\\<>;|&#]++)(?![='"`(\\])""", shell)
    return found[1] if found else "sh"


def name_of(spec: JobSpec) -> str:
    """Return the job's name: the one that was given, or else one made from what it runs."""
    if spec.name is not None or spec.python or spec.script is not None:
        return spec.name or ("python" if spec.python else "script")
    program = spec.command[0] if spec.command else _program_of(next(iter(spec.commands or [spec.shell or ""])))
    name = to_bytes(program.rstrip("/").rpartition("/")[2] or program).decode(errors="backslashreplace")
    return name[: limits.MAX_NAME_LENGTH]
