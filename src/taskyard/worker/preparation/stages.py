"""A stage is one step of a job's preparation. Its result is an entry in a cache, so it is done once on each machine."""

import os
from collections.abc import Callable

import msgspec

from taskyard.model.command.recipe import Recipe
from taskyard.model.errors import TaskyardError
from taskyard.worker.preparation.cache import Cache


class Stage(msgspec.Struct, frozen=True):
    """How to build one cache entry, and how a job's tasks then use it."""

    words: str  # what `why` says of it, such as "building its environment". Every user can read them.
    cache: Cache
    key: str  # names the entry; equal for stages that would build the same
    # Fills an empty folder. It runs in a child of the keeper, with the task's environment variables, and its output
    # goes to the log. It raises TaskyardError or OSError if it fails.
    build: Callable[[str], None]
    apply: Callable[[Recipe, str], None]  # changes the recipe to use the finished folder; it runs in the keeper


def set_variable(recipe: Recipe, name: bytes, value: bytes | None) -> None:
    """Set one of the tasks' environment variables, or with None unset it."""
    recipe.env = [pair for pair in recipe.env if pair[0] != name]
    if value is not None:
        recipe.env.append((name, value))


def prepend_to_variable(recipe: Recipe, name: bytes, folders: list[str], default: bytes = b"") -> None:
    """Put folders at the front of a search path in the tasks' environment. `default` is its value while it is unset."""
    if folders:
        rest = dict(recipe.env).get(name, default)
        set_variable(recipe, name, b":".join(filter(None, [*map(os.fsencode, folders), rest])))


def key_of(*parts: object) -> str:
    """Return a cache key that depends on all of these values."""
    import hashlib  # not before, since it would make every keeper larger

    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def run(name: str, command: list[str], directory: str | bytes, variables: dict[str, str] | None = None) -> None:
    """Run a program for a stage's `build`. Raise TaskyardError, which calls it `name`, unless it succeeds."""
    import subprocess

    status = subprocess.call(command, cwd=directory, env=os.environ | (variables or {}))
    if status:
        raise TaskyardError(f"{name} was killed by signal {-status}" if status < 0 else f"{name} exited with {status}")
