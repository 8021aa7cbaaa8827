"""`slurm-path`: write the folder of Slurm's commands, and say where it is."""

import os
import sys
import zlib

import click

from taskyard.home import Home

COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol", "sacctmgr", "sshare")
_MARK = ".taskyard"  # by which a `slurm` pool knows that these are not the real ones
_LONGEST_FIRST_LINE = 127


@click.command("slurm-path")
def slurm_path() -> None:
    """Print the folder of sbatch, squeue and their siblings.

    \b
      export PATH="$(taskyard slurm-path):$PATH"
    """
    home, python = Home(), os.fsencode(sys.executable)
    home.create()
    # One folder for each installation, since a job that waits keeps the path.
    folder = home.file("slurm", f"{zlib.crc32(python):08x}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    _write(os.path.join(folder, _MARK), b"", 0o600)
    for name in COMMANDS:
        program = b'%s\nfrom taskyard.slurm.main import main\n\nmain("%s")\n' % (_head(python), name.encode())
        _write(os.path.join(folder, name), program, 0o700)
    click.echo(os.fsencode(folder))


def _head(python: bytes) -> bytes:
    """With -E, since the PYTHONPATH and PYTHONHOME of a job are meant for its own Python."""
    line = b"#!%s -E" % python
    if len(line) <= _LONGEST_FIRST_LINE and len(python.split()) == 1:
        return line
    # The kernel cannot take this path. To Python the second line is a string.
    return b"#!/bin/sh\n'''exec' '%s' -E \"$0\" \"$@\" #'''" % python.replace(b"'", b"'\"'\"'")


def _write(path: str, content: bytes, mode: int) -> None:
    """Another shell may be writing the same file, or running it."""
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read() == content:
                return
    new = f"{path}.{os.getpid()}"
    with open(new, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
    os.replace(new, path)
