"""Build a virtual environment with uv. This runs in a child of a keeper, whose output goes to the stage's log."""

import fcntl
import json
import os
import shutil
import subprocess
import tomllib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from taskyard.model.command.environment import ABOUT, MAX_UNPACKED_BYTES, About, Environment
from taskyard.model.errors import TaskyardError
from taskyard.worker.preparation import cache
from taskyard.worker.preparation.stages import run

_MAX_DOWNLOADS_BYTES = 20 * 1024**3
_DESCRIBE = "import json, sys; print(json.dumps(['%d.%d' % sys.version_info[:2], sys.path]))"
_LOCATE = (
    "import json, sys; sys.path[:] = sys.argv[1:] or sys.path; from taskyard.system import installation; "
    "print(json.dumps(installation.top_level()))"
)


def build_environment(wanted: Environment, folder: str, project: str, python: str, interpreter: str) -> None:
    """Make `folder`/venv with this version of Python, which is looked for first beside `interpreter`.

    `project` is where the requirements file would be on this machine. Only the build of a local package writes there.
    """
    files, venv, uv = _unpack(wanted), os.path.join(folder, "venv"), _find_uv()
    source = _source_folder(files, project, os.path.join(folder, "source"))
    with _download_cache(folder) as downloads:
        variables = {
            "UV_PYTHON_PREFERENCE": os.environ.get("UV_PYTHON_PREFERENCE", "system"),
            "UV_CACHE_DIR": downloads,
            "UV_PROJECT_ENVIRONMENT": venv,
            "UV_NO_PROGRESS": "1",
            "VIRTUAL_ENV": venv,
            "NO_COLOR": "1",
            "PATH": f"{os.path.dirname(os.path.realpath(interpreter))}:{os.environ.get('PATH', os.defpath)}",
        }
        run("uv", [uv, "venv", "--quiet", f"--python={python}", venv], source, variables)
        in_venv = f"--python={venv}/bin/python"
        anew = ["--reinstall"] * bool(wanted.local)  # or else uv reuses its wheel of a folder whose code has changed
        if wanted.kind == "list":
            run("uv", [uv, "pip", "install", in_venv, *anew, f"--requirement=./{wanted.file}"], source, variables)
            sources = _editable_installs(venv, source) + ["."] * _is_package(files, wanted.file)
        else:
            editable = _editable_in_lock(files.get("uv.lock", b""))
            check = "--frozen" if wanted.kind == "lock" else "--locked"
            skipped = [f"--no-install-package={name}" for name in editable]
            run("uv", [uv, "sync", check, in_venv, *anew, *skipped], source, variables)
            sources = list(editable.values())
    version, path = json.loads(_ask([f"{venv}/bin/python", "-I", "-c", _DESCRIBE]))
    Path(folder, ABOUT).write_bytes(msgspec.json.encode(About(version, path, sources)))


def _find_uv() -> str:
    """Return the uv that was installed with Taskyard, or one on the task's PATH if the account cannot reach that."""
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    return "uv"


def _unpack(wanted: Environment) -> dict[str, bytes]:
    """Return the content of each of an environment's files, by its relative path."""
    try:
        packed = zlib.decompressobj().decompress(wanted.files, MAX_UNPACKED_BYTES)
        return msgspec.msgpack.decode(packed, type=dict[str, bytes])
    except (zlib.error, msgspec.DecodeError):
        raise TaskyardError("its files are damaged") from None


def _source_folder(files: dict[str, bytes], project: str, copy: str) -> str:
    """Return the folder in which to run uv. It has these files as they were submitted.

    That is `project` itself while it still has them, so that relative paths to wheels work. Otherwise they are written
    under `copy`, among links to everything else that is in and above `project`.
    """
    with suppress(OSError):
        if all(Path(project, name).read_bytes() == content for name, content in files.items()):
            return project
    paths = {os.path.normpath(os.path.join(project, name)): content for name, content in files.items()}
    parents = {Path(project), *Path(project).parents, *(parent for path in paths for parent in Path(path).parents)}
    for parent in parents:
        os.makedirs(copy + str(parent), exist_ok=True)
    for path, content in paths.items():
        Path(copy + path).write_bytes(content)
    for parent in parents:
        with suppress(OSError):
            for entry in parent.iterdir():
                if not os.path.lexists(link := copy + str(entry)):
                    os.symlink(entry, link)
    return copy + project


@contextmanager
def _download_cache(folder: str) -> Iterator[str]:
    """Yield the folder for uv's cache: the user's UV_CACHE_DIR, or else our own, which is emptied when it is large."""
    if chosen := os.environ.get("UV_CACHE_DIR"):
        yield chosen
        return
    downloads = str(Path(folder).parents[1] / "downloads")
    with open(downloads + ".lock", "a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield downloads
        finally:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if cache.size_of(downloads) > _MAX_DOWNLOADS_BYTES:
                    shutil.rmtree(downloads, ignore_errors=True)


def _editable_in_lock(lock: bytes) -> dict[str, str]:
    """Return the folder of each package that a uv.lock installs as editable, by its name.

    An environment serves many versions of a project's code, so it must contain none of them.
    """
    try:
        packages = tomllib.loads(lock.decode()).get("package", [])
        return {each["name"]: each["source"]["editable"] for each in packages if "editable" in each["source"]}
    except (ValueError, KeyError, TypeError) as error:
        raise TaskyardError(f"uv.lock cannot be read: {error}") from None


def _editable_installs(venv: str, source: str) -> list[str]:
    """Return the folders that were installed with `-e`, and those that they add to the path, relative to `source`."""
    records = [json.loads(path.read_bytes()) for path in Path(venv).glob("lib/*/site-packages/*/direct_url.json")]
    urls = [record["url"] for record in records if record.get("dir_info", {}).get("editable")]
    folders = [unquote(urlsplit(url).path) for url in urls]
    lines = (os.fsdecode(path.read_bytes()).splitlines() for path in Path(venv).glob("lib/*/site-packages/*.pth"))
    added = [line for some in lines for line in some if line.startswith(tuple(f"{each}/" for each in folders))]
    return [os.path.relpath(each, os.path.realpath(source)) for each in [*added, *folders]]


def _is_package(files: dict[str, bytes], name: str) -> bool:
    """Return whether the requirements come from the pyproject.toml of a project that is itself installable."""
    return name == "pyproject.toml" and "build-system" in tomllib.loads(files[name].decode("utf-8-sig"))


def link_runtime(folder: str, interpreter: str, path: list[str]) -> None:
    """Link to the Taskyard that an interpreter has in `folder`/first, and to its dependencies in `folder`/last."""
    for part in ("first", "last"):
        os.mkdir(os.path.join(folder, part))
    for target in json.loads(_ask([interpreter, "-P", "-c", _LOCATE, *path])):
        name = os.path.basename(target)
        os.symlink(target, os.path.join(folder, "first" if name == "taskyard" else "last", name))


def _ask(command: list[str]) -> bytes:
    """Run a Python interpreter, and return the last line that it prints."""
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise TaskyardError(f"{command[0]} exited with {done.returncode}")
    return done.stdout.splitlines()[-1]
