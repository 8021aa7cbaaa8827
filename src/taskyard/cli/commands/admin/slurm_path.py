"""`slurm-path`: write the folder of Slurm's commands, and say where it is."""

import os
import sys
import zlib

import click

from taskyard.model.command import slurm_programs
from taskyard.system.home import Home, replace_unsynced


@click.command("slurm-path")
def slurm_path() -> None:
    """Print the folder of Taskyard's sbatch, squeue and the like.

    Put it on your PATH to run Slurm scripts on Taskyard:

    \b
      export PATH="$(taskyard slurm-path):$PATH"
    """
    home, python = Home(), os.fsencode(sys.executable)
    home.create()
    # One folder for each installation, since a job that waits keeps the path.
    folder = home.file("slurm", f"{zlib.crc32(python):08x}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    for name, content in slurm_programs.files().items():
        _write(os.path.join(folder, name), content, 0o700 if content else 0o600)
    click.echo(os.fsencode(folder))


def _write(path: str, content: bytes, mode: int) -> None:
    """Replace a file atomically if its content differs. Another shell may be writing or running the same file."""
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read() == content:
                return
    replace_unsynced(path, content, mode)
