"""The entry point of the launchers in the folder of `taskyard slurm-path`."""

import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from taskyard.model.command.slurm_programs import NODE_PROGRAM
from taskyard.model.errors import TaskyardError
from taskyard.slurm.options import Answered, tell


def main(command: str) -> NoReturn:
    """Run the named Slurm command with this process's arguments, report any error, and exit with its status."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115 - it was closed, as by >&-
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
    try:
        status = _run(command)
        sys.stdout.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except TaskyardError as error:
        tell(command, f"error: {error}")
        status = 1
    except OSError as error:
        tell(command, f"error: {error.filename or 'cannot go on'}: {error.strerror}. Fix that, and try again.")
        status = 1
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        status = 128 + signal.SIGINT
    os._exit(status)  # tearing the interpreter down would take a tenth of the whole command


def _run(command: str) -> int:
    """Import the command's module, and call the function of the same name."""
    names = {NODE_PROGRAM: "node", "sacctmgr": "commands.accounts", "sshare": "commands.accounts"}
    module = import_module(f"taskyard.slurm.{names.get(command, f'commands.{command}')}")
    command = "node" if command == NODE_PROGRAM else command
    try:
        status: int = getattr(module, command)(sys.argv[1:])
    except Answered:
        return 0
    return status
