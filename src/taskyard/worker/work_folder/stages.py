"""The stages that bring a job's code to a worker, and point its recipe to that code."""

import os
import re
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from taskyard.model.code.record import MODULES_VARIABLE, WORK_FOLDER_VARIABLE, Code, Project
from taskyard.model.command import launch_placeholders
from taskyard.model.command.recipe import Recipe
from taskyard.model.text import from_bytes, to_bytes
from taskyard.worker.preparation.cache import Cache
from taskyard.worker.preparation.stages import Stage, key_of, prepend_to_variable, set_variable
from taskyard.worker.work_folder import layout

_MODULES = Cache("modules", max_bytes=256 * 1024**2, max_entries=50)
_SET_UP = Cache("snapshots", max_bytes=20 * 1024**3, max_entries=10)  # those in which --setup runs
_WORDS = "fetching its code"
_PATH_END = rb"[^\s'\"`:;,&|<>()$]*"


def first_stages(recipe: Recipe, *, shared_files: bool) -> Iterator[Stage]:
    """Yield the stages that come before a job's environment is built: its modules, and its snapshot."""
    if (code := recipe.code) is None:
        return
    if code.modules:
        build = partial(_build_modules, code.modules)
        yield Stage(_WORDS, _MODULES, code.modules, build, partial(_use_modules, code, shared_files))
    if recipe.work_folder and (project := code.project):
        build = partial(_build_tree, code, project, shared_files=shared_files)
        enter = partial(_enter, project, shared_files)
        if recipe.setup is None:
            yield Stage(_WORDS, layout.WORK_FOLDERS, recipe.work_folder, build, enter)
        else:
            yield Stage(_WORDS, _SET_UP, _set_up_key(recipe, project, shared_files), build, enter)


def last_stages(recipe: Recipe, *, shared_files: bool) -> Iterator[Stage]:
    """Yield the stage that comes after --setup: the job's own copy of the snapshot in which that has run."""
    if recipe.setup is not None and recipe.work_folder and (code := recipe.code) and (project := code.project):
        base = _SET_UP.path(_set_up_key(recipe, project, shared_files))
        build = partial(_build_tree, code, project, base=base, shared_files=shared_files)
        yield Stage(_WORDS, layout.WORK_FOLDERS, recipe.work_folder, build, partial(_move, base))


def _set_up_key(recipe: Recipe, project: Project, shared_files: bool) -> str:
    return key_of(project.snapshot, project.root, project.subfolder, shared_files, recipe.setup, recipe.environment)


def _build_modules(snapshot: str, folder: str) -> None:
    from taskyard.worker.work_folder import unpacking  # only the keeper's child needs it

    unpacking.build_modules(snapshot, folder)


def _build_tree(code: Code, project: Project, folder: str, *, shared_files: bool, base: str | None = None) -> None:
    """Fill a work folder from the snapshot itself, or from the folder `base` in which --setup has run."""
    from taskyard.worker.work_folder import unpacking

    if base:
        unpacking.copy_tree(code, project, base, folder, shared_files=shared_files)
    else:
        unpacking.build_tree(code, project, folder, shared_files=shared_files)


def _use_modules(code: Code, shared_files: bool, recipe: Recipe, folder: str) -> None:
    """Make a runner import the stored modules. Without the submitter's files it must also be told their folders."""
    parts = [os.fsencode(folder), b"%r" % code.taken_at, *([] if shared_files else code.module_path)]
    set_variable(recipe, MODULES_VARIABLE.encode(), b"\n".join(parts))


def _enter(project: Project, shared_files: bool, recipe: Recipe, folder: str) -> None:
    """Make a recipe run in a work folder, and find there the files of the project that it names by their full paths."""
    tree = layout.tree_of(folder)

    def moved(path: bytes) -> bytes:
        for root in (project.root, os.path.realpath(project.root)):
            if (path + b"/").startswith(root + b"/"):
                copy = tree + project.root + path[len(root) :]
                is_own = os.path.exists(copy) and os.path.realpath(copy).startswith(os.path.realpath(tree))
                return copy if is_own or not shared_files else path
        return path

    if shared_files:  # so that the output can be followed in the real directory
        recipe.output, recipe.error = (_anchored(path, recipe.cwd) for path in (recipe.output, recipe.error))
        if os.path.islink(tree + project.root + b"/.venv"):  # `uv run` would point its editable install to the copy
            set_variable(recipe, b"UV_NO_SYNC", b"1")
    else:
        recipe.output, recipe.error = (path and moved(path) for path in (recipe.output, recipe.error))
    if re.fullmatch(_PATH_END, tree):  # or else it would need quoting inside a shell command
        in_words = partial(
            re.compile(rb"(?<![\w./~-])" + re.escape(project.root) + _PATH_END).sub, lambda m: moved(m[0])
        )
        recipe.words = [[in_words(part) if isinstance(part, bytes) else part for part in word] for word in recipe.words]
    for name, value in dict(recipe.env).items():
        if name in (b"PATH", b"PYTHONPATH"):
            set_variable(recipe, name, b":".join(map(moved, value.split(b":"))))
    if python := recipe.python:
        recipe.python = replace(python, path=[os.fsdecode(moved(os.fsencode(each))) for each in python.path])
    recipe.cwd = os.path.join(tree + project.root, project.subfolder).rstrip(b"/")
    prepend_to_variable(recipe, b"PYTHONPATH", [f"{folder}/site"])
    set_variable(recipe, b"TASKYARD_PROJECT", tree + project.root)
    set_variable(recipe, WORK_FOLDER_VARIABLE.encode(), os.fsencode(folder))


def _anchored(path: bytes | None, cwd: bytes) -> bytes | None:
    """Return the pattern of an output file as a full path."""
    return path and os.path.join(to_bytes(launch_placeholders.literal(from_bytes(cwd))), path)


def _move(base: str, recipe: Recipe, folder: str) -> None:
    """Make a recipe that runs in one work folder run in another."""
    old, new = os.fsencode(base), os.fsencode(folder)
    recipe.cwd = recipe.cwd.replace(old, new)
    recipe.output, recipe.error = (path and path.replace(old, new) for path in (recipe.output, recipe.error))
    recipe.env = [(name, value.replace(old, new)) for name, value in recipe.env]
    recipe.words = [[part.replace(old, new) if isinstance(part, bytes) else part for part in w] for w in recipe.words]
    if python := recipe.python:
        recipe.python = replace(python, path=[each.replace(base, folder) for each in python.path])
