"""The stages of `--requirements`: a virtual environment, and for Python calls what a runner needs beside it.

Keepers import this module, so the work of building is in `installing.py`.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial

import msgspec

from taskyard.model.command.environment import ABOUT, About, Environment
from taskyard.model.command.recipe import Recipe
from taskyard.model.errors import TaskyardError
from taskyard.worker.preparation.cache import Cache
from taskyard.worker.preparation.stages import Stage, key_of, prepend_to_variable, set_variable

ENVIRONMENTS = Cache("environments", max_bytes=40 * 1024**3, max_entries=20)
_RUNTIMES = Cache("runtimes", max_bytes=1024**2, max_entries=50)  # they hold only links
_WORDS = "building its environment"
_OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"


def stages(recipe: Recipe, wanted: Environment) -> Iterator[Stage]:
    """Yield the stages that give a job this environment."""
    python, project = _python_for(wanted), os.path.normpath(os.path.join(os.fsdecode(recipe.cwd), wanted.folder))
    known = recipe.python  # a runner's interpreter without this environment, which has Taskyard
    interpreter = known.executable if known else sys.executable

    def build(folder: str) -> None:
        from taskyard.worker.preparation import installing

        installing.build_environment(wanted, folder, project, python, interpreter)

    def link(folder: str) -> None:
        from taskyard.worker.preparation import installing

        installing.link_runtime(folder, interpreter, known.path if known else [])

    key = key_of(wanted.files, wanted.kind == "list" and wanted.file, wanted.local, python, os.uname().machine)
    yield Stage(_WORDS, ENVIRONMENTS, key, build, partial(_activate, project))
    if known:
        yield Stage(_WORDS, _RUNTIMES, key_of(interpreter, known.path, __file__), link, _add_runtime)


def _python_for(wanted: Environment) -> str:
    """Return the version of Python to ask uv for. It is the worker's own where the project leaves the choice open."""
    if wanted.python or not wanted.requires_python:
        return wanted.python or _OWN_PYTHON
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        suits = SpecifierSet(wanted.requires_python).contains(f"{_OWN_PYTHON}.{sys.version_info.micro}")
    except InvalidSpecifier:
        suits = False  # and uv says what is wrong with it
    return _OWN_PYTHON if suits else wanted.requires_python


def _activate(project: str, recipe: Recipe, folder: str) -> None:
    """Make a job's tasks use the environment in `folder`, and import the packages in `project` from there."""
    with open(os.path.join(folder, ABOUT), "rb") as file:
        about = msgspec.json.decode(file.read(), type=About)
    venv = os.path.join(folder, "venv")
    roots = [os.path.normpath(os.path.join(project, source)) for source in about.sources]
    sources = list(dict.fromkeys(f"{root}/src" if os.path.isdir(f"{root}/src") else root for root in roots))
    if python := recipe.python:
        if about.python != python.version:
            raise TaskyardError(f"it has Python {about.python}, and the calls need {python.version}")
        own = [entry for entry in python.path if not _belongs_to_interpreter(entry)]
        path = list(dict.fromkeys([*own, *sources, *about.path]))
        recipe.python = msgspec.structs.replace(python, executable=f"{venv}/bin/python", path=path)
    prepend_to_variable(recipe, b"PATH", [f"{venv}/bin"], _DEFAULT_PATH)
    prepend_to_variable(recipe, b"PYTHONPATH", sources)
    set_variable(recipe, b"PYTHONHOME", None)
    set_variable(recipe, b"VIRTUAL_ENV", os.fsencode(venv))
    # With these two, `uv run` in a task uses this environment as it is.
    set_variable(recipe, b"UV_PROJECT_ENVIRONMENT", os.fsencode(venv))
    set_variable(recipe, b"UV_NO_SYNC", b"1")


def _belongs_to_interpreter(entry: str) -> bool:
    """Return whether an entry of sys.path holds the standard library or installed packages, and not a project."""
    import re

    return bool(re.search(r"/((site|dist)-packages(/.*)?|lib-dynload|python[0-9]+(\.[0-9]+t?|t?\.zip))$", entry))


def _add_runtime(recipe: Recipe, folder: str) -> None:
    """Let a runner import Taskyard, and those of its dependencies that the environment lacks."""
    assert recipe.python is not None
    path = [f"{folder}/first", *recipe.python.path, f"{folder}/last"]
    recipe.python = msgspec.structs.replace(recipe.python, path=path)
