"""Read the files that `--requirements` names, so that a job keeps them as they were at submission."""

import os
import re
import tomllib
import zlib
from typing import Any

from msgspec import msgpack

from taskyard.client.submission.local_packages import local_digest
from taskyard.model.command.environment import MAX_UNPACKED_BYTES, Environment
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_ENVIRONMENT_BYTES
from taskyard.model.text import printable, quoted
from taskyard.model.units import format_size

_LOCK, _PROJECT, _VERSION = "uv.lock", "pyproject.toml", ".python-version"
_INCLUDE = r"""(?m)^[ \t]*(?:-[rc][ \t]*|--(?:requirement|constraint)[ \t=]+)["']?([^\s"'#]+)"""


def read_environment(path: str, directory: str, python: str = "") -> Environment:
    """Describe the environment of a requirements file, for a job that runs in `directory`.

    `python` is the version that the job's Python calls need, if it has any.
    """
    folder, name = os.path.split(path)
    files = {name: _read(path)}
    if name == _LOCK:
        files[_PROJECT] = _read(os.path.join(folder, _PROJECT))
    elif name.endswith(".lock") or (name.endswith((".toml", ".yml", ".yaml")) and name != _PROJECT):
        raise BadInput(
            f"--requirements: uv cannot install {quoted(name)}. Give {_LOCK}, {_PROJECT} or requirements.txt."
        )
    elif name != _PROJECT:
        _add_included(files, folder, name)
    for other in ("uv.toml", _VERSION, *[_LOCK] * (name == _PROJECT)):
        if os.path.isfile(beside := os.path.join(folder, other)):
            files[other] = _read(beside)
    texts = {each: _decoded(content) for each, content in files.items()}
    pinned = _pinned_version(texts.get(_VERSION, ""))
    packed = zlib.compress(msgpack.encode(dict(sorted(files.items()))))
    if len(packed) > MAX_ENVIRONMENT_BYTES or sum(map(len, files.values())) > MAX_UNPACKED_BYTES // 2:
        raise _too_large(path)
    return Environment(
        kind="list" if _LOCK not in files else "lock" if name == _LOCK else "checked-lock",
        file=name,
        folder=os.path.relpath(folder, directory),
        files=packed,
        python=pinned if not python or f"{pinned}.".startswith(f"{python}.") else python,
        requires_python=str(_project_table(files, folder).get("requires-python", "")),
        local=local_digest(folder, texts),
    )


def _read(path: str) -> bytes:
    """Return the content of one of an environment's files."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_UNPACKED_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadInput(f"--requirements: cannot read {printable(path[:300])}: {cause}. Check the path.") from None
    if len(content) == MAX_UNPACKED_BYTES:
        raise _too_large(path)
    if b"\0" in content:
        raise BadInput(
            f"--requirements: {printable(path)} holds NUL bytes: it is UTF-16, or not text. Save it as UTF-8."
        )
    return content


def _too_large(path: str) -> TooLarge:
    limit = format_size(MAX_ENVIRONMENT_BYTES)
    return TooLarge(
        f"--requirements: {printable(path)} is past the limit of {limit} when compressed. Give a smaller file."
    )


def _add_included(files: dict[str, bytes], folder: str, name: str) -> None:
    """Add the local files that a requirements file includes with -r or -c, and those that they include."""
    for included in re.findall(_INCLUDE, _decoded(files[name])):
        path = os.path.normpath(os.path.join(os.path.dirname(name), included))
        if "://" not in included and "$" not in included and path not in files:
            files[path] = _read(os.path.join(folder, path))
            _add_included(files, folder, path)


def _decoded(content: bytes) -> str:
    """Decode a file as UTF-8. Other bytes are most often in a comment, and uv judges them."""
    return content.decode("utf-8-sig", errors="replace")


def _pinned_version(text: str) -> str:
    """Return the first version that a .python-version file names, or nothing."""
    lines = (line.strip() for line in text.splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def _project_table(files: dict[str, bytes], folder: str) -> dict[str, Any]:
    """Return the [project] table of an environment's pyproject.toml. It is empty if there is none."""
    try:
        table = tomllib.loads(files.get(_PROJECT, b"").decode("utf-8-sig")).get("project")
    except ValueError as error:
        path = printable(os.path.join(folder, _PROJECT))
        raise BadInput(f"--requirements: {path} is not TOML: {error}. Fix that file.") from None
    return table if isinstance(table, dict) else {}
