"""A project's defaults for the options of its jobs, from taskyard.toml or [tool.taskyard] in pyproject.toml."""

import os
import stat
from collections.abc import Collection, Mapping
from typing import Any

from taskyard.client.submission import surroundings
from taskyard.model.errors import BadInput
from taskyard.model.text import printable, quoted

_OWN_FILE, _PROJECT_FILE = "taskyard.toml", "pyproject.toml"
_MAX_FILE_BYTES = 1024 * 1024
DEPENDENCIES = ("after", "after_any", "after_fail", "after_start", "after_each")  # the options that name other jobs
# These say what one job runs or waits for, so they make no sense as defaults.
_PER_JOB = frozenset(
    {"shell", "script", "array", "each", "table", "commands", "grid", "batch", "placeholder", "key", "defaults"}
    | {"nodes", "total_cpus", "parts", "begin", "every", "timezone", "overlap"}
    | set(DEPENDENCIES)
)
_SPELLINGS = {"label": "labels", "resource": "resources"}  # of the command line
_PATHS = ("requirements", "cwd")  # relative to the file
# The defaults that a job drops when it is given the option that they would contradict.
_CONTRADICTED = {
    "pty": ("output", "error", "truncate"),
    "total_cpus": ("cpus", "prefer_host", "prefer_rack"),
    "nodes": ("max_running",),
    "gpus": ("gpu_mem",),
    "on": ("avoid",),
    "cwd": ("snapshot",),
}


def find_defaults(allowed: Collection[str]) -> tuple[str, dict[str, Any]]:
    """Return the file with the current project's defaults, and those by the names in `allowed`. Both may be empty.

    The search goes up from the current directory, and stops at the top of a git work tree.
    """
    try:
        folder = surroundings.directory()
    except BadInput:  # it has been deleted
        return "", {}
    while True:
        for name in (_OWN_FILE, _PROJECT_FILE):
            if (table := _read_table(path := os.path.join(folder, name))) is not None:
                return path, _options_of(table, path, allowed)
        if folder == os.path.dirname(folder) or os.path.lexists(os.path.join(folder, ".git")):
            return "", {}
        folder = os.path.dirname(folder)


def merge(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given options, with a default for each that is None or missing. Tables are merged by key."""
    given = {name: value for name, value in given.items() if value is not None}
    dropped = {name for option, names in _CONTRADICTED.items() if option in given for name in names}
    if not given.get("snapshot", "cwd" not in given):  # the job runs no snapshot, so no files come back
        dropped.add("collect")
    merged = {name: value for name, value in defaults.items() if name not in dropped} | given
    for name in defaults.keys() & given.keys():
        if isinstance(defaults[name], Mapping) and isinstance(given[name], Mapping):
            merged[name] = {**defaults[name], **given[name]}
    if "env" in defaults and (unset := given.get("unset_env")):
        merged["env"] = {k: v for k, v in merged["env"].items() if k not in unset or k in given.get("env", ())}
    return merged


def _read_table(path: str) -> Any:
    """Return the table of defaults in a file, or None if there is none.

    Defaults can run commands. So a file that another user has put in a folder that anyone can write to is ignored.
    """
    try:
        found = os.stat(path)
    except OSError:
        return None
    is_planted = found.st_uid not in (os.geteuid(), 0) and os.stat(os.path.dirname(path)).st_mode & stat.S_IWOTH
    if is_planted or not stat.S_ISREG(found.st_mode):
        return None
    is_own = path.endswith(_OWN_FILE)
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        bare = content.translate(None, b"\0\t \"'")
        if not (is_own or b"tool.taskyard" in bare or b"[tool]" in bare):  # most projects need no parsing
            return None
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError("it is past the limit of 1M")
        import tomllib

        table = tomllib.loads(content.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise BadInput(f"cannot read {printable(path)}: {cause}. Fix it, or add --no-defaults.") from None
    tools = table.get("tool")
    if isinstance(tools, dict) and "taskyard" in tools:
        return tools["taskyard"]
    return table if is_own else None


def _options_of(table: Any, path: str, allowed: Collection[str]) -> dict[str, Any]:
    """Convert a table of defaults into options, as `Client.submit` takes them."""
    if not isinstance(table, dict):
        raise BadInput(f"{printable(path)}: tool.taskyard is not a table. Write it like [tool.taskyard].")
    options = {}
    for key, value in table.items():
        name = _SPELLINGS.get(key, key.replace("-", "_"))
        if name not in allowed or name in _PER_JOB:
            raise BadInput(f"{printable(path)}: {_refusal(key, name, allowed)}")
        if name in _PATHS and isinstance(value, str) and value:
            value = os.path.join(os.path.dirname(path), os.path.expanduser(value))
        if name in ("env", "task_env", "labels") and isinstance(value, dict):
            value = {inner: _as_text(each, f"{printable(path)}: {key}.{inner}") for inner, each in value.items()}
        options[name] = value
    return options


def _as_text(value: object, where: str) -> str:
    """Return the text of a variable or a label, which may be written as a whole number."""
    if type(value) not in (str, int):
        raise BadInput(f"{where} is not text. Put it in quotes.")
    return str(value)


def _refusal(key: str, name: str, allowed: Collection[str]) -> str:
    """Say why a key cannot have a default."""
    from difflib import get_close_matches

    if name in _PER_JOB:
        return f"{quoted(key)} differs from job to job, so it has no default. Give it when you submit."
    close = get_close_matches(name, set(allowed) - _PER_JOB, n=1)
    remedy = f"Did you mean {close[0].replace('_', '-')}?" if close else "See `taskyard submit --help`."
    return f"{quoted(key)} is not an option. {remedy}"
