"""Turn Python values into a submission."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

import msgspec

from taskyard.client.job_filter import JobFilter, flatten
from taskyard.client.submission import project, surroundings
from taskyard.client.submission.surroundings import os_text
from taskyard.model.command import grid
from taskyard.model.command.service import NOT_FOR_SERVICES
from taskyard.model.command.spec import JobSpec, about, task_config_of
from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_GRID_VALUES
from taskyard.model.text import printable, quoted
from taskyard.system.home import TASK_HOME_VARIABLE

if TYPE_CHECKING:
    from datetime import datetime, timedelta

    from taskyard.model.api import Update

T = TypeVar("T")
U = TypeVar("U", bound="Update")
Text: TypeAlias = "str | bytes | os.PathLike[str] | int | float"


class JobId:
    """The id of a job, or of one of its tasks. A `Job` is one."""

    def __init__(self, id: int, index: int | None = None) -> None:
        self.id = id
        self.index = index  # None for the whole job

    def __str__(self) -> str:
        return str(self.id) if self.index is None else f"{self.id}.{self.index}"


Id: TypeAlias = int | str | JobId | JobFilter
Ids: TypeAlias = "Id | Iterable[Id]"


class TaskOptions(TypedDict, total=False):
    """What each task needs. The names and values are those of the command line's options."""

    cpus: float
    mem: str
    gpus: float
    gpu_mem: str
    resources: Mapping[str, float]
    time: "str | timedelta"
    priority: str | int
    labels: Mapping[str, str]
    tmp: str
    on: str | Sequence[str]
    avoid: str | Sequence[str]
    prefer_host: str | Sequence[str]
    prefer_rack: str | Sequence[str]
    queue: str
    max_running: int


class UpdateOptions(TaskOptions, total=False):
    """The options of `Client.update` and `Client.retry`."""

    begin: "str | datetime | timedelta"


class CallOptions(TaskOptions, total=False):
    """The options of an `Executor`. `Client.submit` takes them too."""

    preemptible: bool
    max_fails: int
    after: Ids
    after_any: Ids
    after_fail: Ids
    after_start: Ids
    retries: int
    rerun: str
    name: str
    cwd: "str | os.PathLike[str]"
    env: Mapping[str, Text]
    unset_env: Iterable[str]
    clean_env: bool
    requirements: "str | os.PathLike[str]"
    setup: str
    defaults: bool  # false ignores the project's defaults
    snapshot: bool
    collect: str | Sequence[str]


class Options(CallOptions, total=False):
    """The options of `Client.submit`."""

    shell: str
    script: str  # its text
    verbatim: bool
    array: str | Iterable[int]
    each: Iterable[Text]
    table: "Iterable[Mapping[str, Text]]"
    grid: "Mapping[str, str | Iterable[Text]]"
    batch: int
    commands: Iterable[str]
    nodes: int
    total_cpus: int
    parts: int
    placeholder: str
    after_each: Ids
    output: "str | os.PathLike[str]"
    error: "str | os.PathLike[str]"
    truncate: bool
    pin: bool
    task_env: Mapping[str, str]
    signal: str
    signal_to: str
    begin: "str | datetime | timedelta"
    every: "str | timedelta"
    timezone: str
    overlap: bool
    notify: str | Iterable[str]
    notify_on: str | Iterable[str]
    hold: bool
    key: str


# The types of the defaults that are converted before they go into a `JobSpec`.
_DEFAULT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("unset_env", "on", "avoid", "prefer_host", "prefer_rack", "collect"), str | list[str]),
    "requirements": str,
    "clean_env": bool,
    "snapshot": bool,
}


def unset_names(options: Mapping[str, Any]) -> list[str]:
    """Return the names in the option `unset_env`. That may be an iterator, so a caller must keep this list instead."""
    unset = options.get("unset_env", ())
    return [unset] if isinstance(unset, str) else list(unset)


def with_defaults(options: Mapping[str, Any], kind: type = Options) -> dict[str, Any]:
    """Return these options with the project's defaults for those of `kind` that are missing or None."""
    given = dict(options)
    path, defaults = (
        ("", {}) if given.pop("defaults", None) is False else project.find_defaults(Options.__annotations__)
    )
    if not defaults:
        return given
    with about(printable(path)):
        for name, value in defaults.items():
            _check_default(name, value)
    applicable = kind.__annotations__.keys() - (NOT_FOR_SERVICES if given.get("service") else ())
    given["unset_env"] = unset_names(given) if given.get("unset_env") is not None else None
    return project.merge({name: value for name, value in defaults.items() if name in applicable}, given)


def _check_default(name: str, value: object) -> None:
    """Raise BadInput if a project's default has the wrong type, or asks for resources in a wrong way."""
    if name in _DEFAULT_TYPES:
        try:
            msgspec.convert(value, _DEFAULT_TYPES[name])
        except msgspec.ValidationError as error:
            raise BadInput(f"{name}: {error}. Fix it, or add --no-defaults.") from None
    elif name in JobSpec.__struct_fields__:
        task_config_of(to_struct({name: value}, JobSpec))


def job_spec(command: "Iterable[Text] | None", options: Mapping[str, Any]) -> JobSpec:
    """Build a `JobSpec` from a command and options, adding this process's directory, environment and limits."""
    fields = {name: value for name, value in options.items() if value is not None}
    unset, clean = unset_names(fields), fields.pop("clean_env", False)
    fields.pop("unset_env", None)
    for name in unset:
        if not name or "=" in name:
            raise BadInput(f"--unset-env: {quoted(name)} cannot name a variable. Give the name alone.")
    if fields.get("cwd") == "":
        raise BadInput("--cwd is empty. Give a directory, or leave the option out.")
    fields["cwd_given"] = "cwd" in fields
    fields["base_env"] = {} if clean else surroundings.environment(unset)
    fields["cwd"], fields["umask"] = surroundings.directory(fields.get("cwd")), surroundings.umask()
    from taskyard.system import process_state  # only now, since commands that submit nothing do without ctypes

    fields["process"] = process_state.current()
    if requirements := fields.pop("requirements", None):
        from taskyard.client.submission.requirements import read_environment

        python = fields["service"].python if "service" in fields else fields.get("python")
        version = python.version if python else ""
        fields["environment"] = read_environment(surroundings.directory(requirements), fields["cwd"], version)
    fields["setup"] = fields.get("setup") or None
    fields["command"] = [] if command is None else command
    # Lines that were read from a file are in pages, and stay there.
    paged = {name: fields.pop(name) for name in ("each", "commands") if _is_paged(fields.get(name))}
    for name in fields.keys() & {"command", "each", "commands"}:
        if isinstance(fields[name], str | bytes) or not isinstance(fields[name], Iterable):
            raise BadInput(f"{name} takes a list, not one value." + " Or use shell=STRING." * (name == "command"))
        fields[name] = list(map(_text, fields[name]))
    for name in fields.keys() & {"shell", "output", "error"}:
        fields[name] = _text(fields[name])
    for name in fields.keys() & {"output", "error"}:
        fields[name] = surroundings.output_path(fields[name])
    for name in fields.keys() & project.DEPENDENCIES:
        # An empty id is kept, to be refused: it comes from a submission that failed, as in --after "$id".
        ids = flatten(fields[name])
        fields[name] = (",".join(ids) if ids else None) if name == "after_each" else ids
    if "env" in fields:
        if not isinstance(fields["env"], Mapping):
            raise BadInput('env takes a dict. Write it like {"NAME": "value"}.')
        fields["env"] = {_text(name): _text(value) for name, value in fields["env"].items()}
        if (home := fields["env"].get("TASKYARD_HOME")) and home == os.environ.get("TASKYARD_HOME"):
            fields["base_env"][TASK_HOME_VARIABLE] = home  # as with env=os.environ: it is no home of the task's own
    if isinstance(array := fields.get("array"), range):
        array = array if array.step > 0 else array[::-1]
        fields["array"] = f"{array.start}-{array[-1]}:{array.step}" if array else "1-0"
    elif isinstance(array, Iterable) and not isinstance(array, str):
        fields["array"] = ",".join(map(str, array))
    if "table" in fields and not isinstance(fields["table"], msgspec.Struct):
        fields["table"] = _table(fields["table"])
    if "grid" in fields:
        with about("--grid"):
            fields["grid"] = _grid(fields["grid"])
    if fields.get("notify") or fields.get("notify_on"):
        from taskyard.client.submission import notifying

        with about("--notify"):
            fields["notify"] = notifying.checked(fields.get("notify", ()))
        fields["notify_on"] = notifying.events(fields.get("notify_on", ()))
    spec = msgspec.structs.replace(to_struct(fields, JobSpec), **paged)
    if spec.begin is not None or spec.every is not None:
        from taskyard.client.submission import timing

        timing.localize(spec)
    return spec


def changes_of(options: Mapping[str, Any], kind: type[U]) -> U:
    """Convert the options of `update` or `retry` to its request, and check it. `begin` is in this process's zone."""
    request = to_struct(options, kind)
    if request.begin is not None:
        from taskyard.model.timing.moments import pinned

        with about("--begin"):
            request.begin = pinned(request.begin, time.time())
    request.check()
    return request


def to_struct(options: Mapping[str, Any], kind: type[T]) -> T:
    """Convert keyword options to the API struct `kind`, leaving out None. Raise `BadInput` if one is wrong."""
    fields = {name: value for name, value in options.items() if value is not None}
    for name in fields.keys() & {"on", "avoid", "collect", "prefer_host", "prefer_rack"}:
        fields[name] = [fields[name]] if isinstance(fields[name], str) else list(fields[name])
    for name, value in fields.items():
        if hasattr(value, "total_seconds"):
            fields[name] = f"{value.total_seconds():f}s"
        elif name == "begin" and hasattr(value, "isoformat"):
            fields[name] = value.isoformat()
        elif name in ("mem", "gpu_mem", "time", "older_than"):
            fields[name] = str(value)
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"{error}. The options are those of `taskyard run --help`, with _ for -.") from None


def _is_paged(lines: object) -> bool:
    if lines is None:
        return False
    from taskyard.model.command.items import Listed

    return isinstance(lines, Listed)


def _text(value: object) -> str:
    return os_text(value) if isinstance(value, str | bytes | os.PathLike) else str(value)


def _grid(parameters: object) -> grid.Grid:
    """Convert a dict whose values are lists, ranges, or strings such as `"1-3,7"`."""
    if not isinstance(parameters, Mapping):
        raise BadInput('grid takes a dict. Write it like {"lr": [0.1, 0.01], "seed": range(3)}.')

    def convert(values: object) -> list[str | grid.Range]:
        if isinstance(values, str):
            return grid.parse_values(values)
        if isinstance(values, range) and values and values.step > 0:
            return [grid.Range(values.start, values[-1], values.step)]
        if isinstance(values, Iterable) and not isinstance(values, bytes):
            return list(map(_text, islice(values, MAX_GRID_VALUES + 1)))  # one too many is enough to be refused
        return [_text(values)]

    return {str(name): convert(values) for name, values in parameters.items()}


def _table(rows: Iterable[Mapping[str, object]]) -> dict[str, object]:
    """Convert a list of dicts, one for each task, to columns and rows."""
    rows = list(rows)
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise BadInput("table takes a list of dicts that all have the same keys, one dict for each task.")
    columns = list(rows[0]) if rows else []
    return {"columns": columns, "rows": [[_text(row[name]) for name in columns] for row in rows]}
