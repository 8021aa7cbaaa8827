"""The stage of `--setup`: a shell command that runs once on each machine."""

import socket

from taskyard.model.command.recipe import Recipe
from taskyard.model.text import from_bytes
from taskyard.worker.preparation.cache import Cache
from taskyard.worker.preparation.stages import Stage, key_of, run

_DONE = Cache("setups", max_bytes=2**20, max_entries=1000)  # its entries are empty, and only record that it has run


def stage(recipe: Recipe, command: bytes, version: str, builds: list[float]) -> Stage:
    """Return the stage that runs the command in the tasks' directory.

    It runs again for another `version` of the code, and after an earlier stage was built anew, since what it wrote
    there is then gone. `builds` has the time of each earlier stage's build.
    """

    def build(folder: str) -> None:
        import shutil

        run("--setup", [shutil.which("bash") or "/bin/sh", "-c", from_bytes(command)], recipe.cwd)

    key = key_of(command, recipe.cwd, version, builds, socket.gethostname())
    return Stage("running its --setup command", _DONE, key, build, lambda recipe, folder: None)
