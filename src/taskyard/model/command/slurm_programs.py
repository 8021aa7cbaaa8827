"""The launchers of Slurm's commands, which `slurm-path` and workers write into a folder for the PATH."""

import os
import sys

COMMANDS = (
    *("sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "sinfo", "scontrol"),
    *("sstat", "seff", "sacctmgr", "sshare"),
)
NODE_PROGRAM = "taskyard-node"  # the program that each task of a multi-node script starts as
MARK = ".taskyard"  # an empty file that tells this folder from one with the real Slurm
JOB_VARIABLE = "SLURM_CLUSTER_NAME"  # a job that has it in `task_env` needs such a folder first on its PATH
_LONGEST_FIRST_LINE = 127


def files() -> dict[str, bytes]:
    """Return the name and content of each file in the folder, made for this Python interpreter.

    On Ray the package is found only through PYTHONPATH, so the launchers are told where it is.
    """
    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    head = b"%s\nimport sys\n\nsys.path.append(%a)\n" % (_head(os.fsencode(sys.executable)), packages)
    programs = (*COMMANDS, NODE_PROGRAM)
    return {MARK: b""} | {
        name: head + b"from taskyard.slurm.main import main\n\nmain(%a)\n" % name for name in programs
    }


def _head(python: bytes) -> bytes:
    """Return the lines that make a launcher run under this interpreter.

    They pass -E, since the PYTHONPATH and PYTHONHOME of a job are meant for its own Python.
    """
    line = b"#!%s -E" % python
    if len(line) <= _LONGEST_FIRST_LINE and len(python.split()) == 1:
        return line
    # The kernel cannot take this path. To Python the second line is a string.
    return b"#!/bin/sh\n'''exec' '%s' -E \"$0\" \"$@\" #'''" % python.replace(b"'", b"'\"'\"'")
