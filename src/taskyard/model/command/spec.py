"""A job's specification as the API takes it, its validation, and its conversion into what the core needs.

Sizes and durations are written as on the command line.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from taskyard.model import limits
from taskyard.model.addressing.indexes import NO_INDEXES, check_task_count, parse_indexes
from taskyard.model.code.record import Code
from taskyard.model.command import grid as grids
from taskyard.model.command import launch_placeholders
from taskyard.model.command.environment import Environment
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.recipe import EarlySignal, Window
from taskyard.model.command.service import ServiceSpec, rules_of
from taskyard.model.errors import BadInput
from taskyard.model.job_config import DEFAULT_QUEUE, Calls, JobConfig, Replicas
from taskyard.model.process_state import ProcessState
from taskyard.model.resources import ResourceRequest, TaskConfig, check_name
from taskyard.model.signals import Whom, signal_number
from taskyard.model.states import Rerun
from taskyard.model.text import quoted, to_bytes
from taskyard.model.units import WHOLE, parse_duration, parse_priority, parse_size, thousandths


class Table(msgspec.Struct, forbid_unknown_fields=True):
    """The data of `--table`. Each row is one task, and each column is a placeholder."""

    columns: list[str]
    rows: Sequence[list[str]]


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
    labels: dict[str, str] | None = None  # that the worker must have; a value such as a100|h100 is a choice
    tmp: str | None = None  # the least size of the worker's temporary disk
    on: list[str] | None = None  # run only on these workers
    avoid: list[str] | None = None  # never run on these workers
    prefer_host: list[str] | None = None
    prefer_rack: list[str] | None = None
    queue: str | None = None


class JobSpec(Ask, kw_only=True):
    """A job to submit. Most fields are the options of `taskyard submit` with the same name.

    Give one of `command`, `shell`, `commands` and `script`, and at most one of `array`, `each`, `table` and
    `grid`.
    """

    command: list[str] = []  # a program and its arguments
    shell: str | None = None  # one shell command
    commands: Sequence[str] | None = None  # one shell command for each task
    script: str | None = None  # the text of a script; `command` then has its arguments
    array: str | None = None  # the tasks' indexes, such as 1-100
    each: Sequence[str] | None = None  # one item for each task
    table: Table | None = None
    grid: grids.Grid | None = None  # the values of each parameter; there is one task for each combination
    batch: int | None = None  # each task gets this many items of `each`, or numbers of `array`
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
    notices: list[str] | None = None  # warnings for `show` to print; unless it is null, the server adds its own
    hold: bool = False  # nothing starts until the job is released
    key: str | None = None  # an idempotency key: submitting it again returns the same job


ITEM_SOURCES = ("array", "each", "table", "grid", "commands")  # the fields that say what a job's tasks are


def item_source(spec: JobSpec) -> str | None:
    """Return which of `ITEM_SOURCES` the job has, if any."""
    return next((name for name in ITEM_SOURCES if getattr(spec, name) is not None), None)


def listed_items(spec: JobSpec) -> Sequence[Any] | None:
    """Return the job's rows or lines, if it has a list of them."""
    return spec.table.rows if spec.table else spec.each if spec.each is not None else spec.commands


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
    if ask.tmp is not None:
        with about("--tmp"):
            request = replace(request, tmp_bytes=int(parse_size(ask.tmp)))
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
            count = parse_indexes(spec.array.replace(NO_INDEXES, "?")).size
        return f"0-{(count - 1) // spec.batch}" if spec.batch else spec.array
    if spec.grid is not None:
        with about("--grid"):
            return f"0-{grids.size(spec.grid) - 1}"
    if (items := listed_items(spec)) is None:
        return "0"
    if not items:
        raise BadInput("the list of items is empty, so there is nothing to run. Give at least one.")
    check_task_count(count := (len(items) - 1) // (spec.batch or 1) + 1)
    return f"0-{count - 1}"


def serial_count(spec: JobSpec) -> int:
    """Return how many serial numbers the job needs: one for each task if it uses `{serial}`, and else none."""
    templates = (spec.output or "", spec.error or "", *spec.task_env.values())
    uses_them = any(launch_placeholders.has(to_bytes(text), "serial") for text in templates)
    return parse_indexes(indexes_of(spec)).size if uses_them else 0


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
