"""What a job inherits from its submitter: directory, environment and umask."""

import os
from collections.abc import Iterable
from contextlib import suppress

from taskyard.model.errors import BadInput
from taskyard.model.text import from_bytes

# These describe where the submitter runs, and would mislead a task that runs elsewhere.
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "PMI_", "PMIX_", "OMPI_COMM_", "PBS_", "LSB_", "TASKYARD_VALUE_")
_ALLOCATION = frozenset(
    {
        *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        *("TASKYARD_SCRIPT", "TASKYARD_SCRIPT_SOURCE", "TASKYARD_SCRIPT_NODES"),
        *("HOSTNAME", "HOST", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "XDG_SESSION_ID"),
        *(
            f"TASKYARD_{name}"
            for name in ("JOB_ID", "INDEX", "ITEM", "ATTEMPT", "ATTEMPT_ID", "WORKER", "CPUS", "THREADS", "MARKED")
        ),
    }
)
_TOKENS = frozenset({"TASKYARD_SERVER", "TASKYARD_JOIN"})  # a task gets a credential of its own
_CONFIGURATION = frozenset({"SLURM_CONF"})


def os_text(value: "str | bytes | os.PathLike[str]") -> str:
    """The same bytes whatever this process's locale, in the form that the API takes."""
    try:
        return from_bytes(os.fsencode(value))
    except UnicodeEncodeError:
        return str(value)


def environment(unset: Iterable[str] = ()) -> dict[str, str]:
    variables = {from_bytes(name): from_bytes(value) for name, value in os.environb.items()}
    dropped = {*_ALLOCATION, *_TOKENS, *unset}
    if "TASKYARD_RANK" in variables:
        dropped |= {"TASKYARD_RANK", "TASKYARD_NODES", "TASKYARD_HOSTS", "MASTER_ADDR", "MASTER_PORT"}
        dropped |= {name for name in variables if name.startswith("PET_")}
    if variables.get("TASKYARD_THREADS") == variables.get("OMP_NUM_THREADS"):
        dropped.add("OMP_NUM_THREADS")
    if variables.get("TASKYARD_HOME"):
        variables["TASKYARD_HOME"] = directory(variables["TASKYARD_HOME"])
    return {
        name: value
        for name, value in variables.items()
        if name and name not in dropped and (name in _CONFIGURATION or not name.startswith(_ALLOCATION_PREFIXES))
    }


def directory(chosen: "str | os.PathLike[str] | None" = None) -> str:
    path = os.path.expanduser(chosen or "")
    if os.path.isabs(path):
        return os_text(path)
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise BadInput("the current directory has been deleted. Change to another, or give --cwd.") from None
    with suppress(OSError):  # the shell's name for it keeps the links that other hosts may rely on
        if os.path.isabs(named := os.environ.get("PWD", "")) and os.path.samefile(named, here):
            here = named
    return os_text(os.path.join(here, path) if path not in ("", ".") else here)


def umask() -> int:
    """Read without setting it, which would race with other threads."""
    with open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"\nUmask:")[2].split()[0], 8)
