"""What a job inherits from its submitter: directory, environment and umask."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from taskyard.model.command import launch_placeholders
from taskyard.model.errors import BadInput
from taskyard.model.resources import SPARE_PORT_VARIABLE
from taskyard.model.text import from_bytes
from taskyard.system.home import TASK_HOME_VARIABLE

# These describe where the submitter runs, and would mislead a task that runs elsewhere.
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "PMI_", "PMIX_", "OMPI_COMM_", "PBS_", "LSB_", "TASKYARD_VALUE_")
_ALLOCATION = frozenset(
    {
        *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "HABANA_VISIBLE_DEVICES"),
        *("NEURON_RT_VISIBLE_CORES", "TPU_VISIBLE_CHIPS"),
        *("TASKYARD_SCRIPT", "TASKYARD_SCRIPT_SOURCE", "TASKYARD_SCRIPT_NODES", TASK_HOME_VARIABLE),
        "TASKYARD_SCHEDULED_AT",
        *("HOSTNAME", "HOST", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "XDG_SESSION_ID"),
        *(
            f"TASKYARD_{name}"
            for name in ("JOB_ID", "INDEX", "ITEM", "ATTEMPT", "ATTEMPT_ID", "WORKER", "CPUS", "THREADS", "MARKED")
        ),
    }
)
_TOKENS = frozenset({"TASKYARD_SERVER", "TASKYARD_JOIN"})  # a task gets a credential of its own
_CONFIGURATION = frozenset({"SLURM_CONF"})
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def os_text(value: "str | bytes | os.PathLike[str]") -> str:
    """Convert a path or argument to the API's text form, which stands for the same bytes in any locale."""
    try:
        return from_bytes(os.fsencode(value))
    except UnicodeEncodeError:
        return str(value)


def environment(unset: Iterable[str] = ()) -> dict[str, str]:
    """Return the variables that a job inherits from this process.

    It leaves out `unset`, credentials, and variables that describe where this process runs.
    """
    variables = {from_bytes(name): from_bytes(value) for name, value in os.environb.items()}
    if variables.get("LC_CTYPE") in _COERCED_LOCALES and sys.flags.utf8_mode:
        _undo_locale_coercion(variables)
    dropped = {*_ALLOCATION, *_TOKENS, *unset}
    if "TASKYARD_RANK" in variables:
        dropped |= {"TASKYARD_RANK", "TASKYARD_NODES", "TASKYARD_HOSTS", "MASTER_ADDR", "MASTER_PORT"}
        dropped |= {name for name in variables if name.startswith("PET_")}
    if variables.pop(SPARE_PORT_VARIABLE, None) == variables.get("MASTER_PORT"):
        dropped.add("MASTER_PORT")
    if variables.get("TASKYARD_THREADS") == variables.get("OMP_NUM_THREADS"):
        dropped.add("OMP_NUM_THREADS")
    if variables.pop("TASKYARD_UNBUFFERED", None) == variables.get("PYTHONUNBUFFERED"):
        dropped.add("PYTHONUNBUFFERED")
    if variables.get("TASKYARD_HOME"):
        variables["TASKYARD_HOME"] = directory(variables["TASKYARD_HOME"])
    dropped |= {name for name in variables if name.startswith(_ALLOCATION_PREFIXES) and name not in _CONFIGURATION}
    return {name: value for name, value in variables.items() if name and name not in dropped}


def _undo_locale_coercion(variables: dict[str, str]) -> None:
    """Put back the LC_CTYPE that this process was started with.

    Under the C locale, Python sets that variable for itself. It would change what `wc`, `tr` or `grep` do in a task.
    """
    with suppress(PermissionError), open("/proc/self/environ", "rb") as file:  # refused after a change of user id
        at_start = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        if b"LC_CTYPE" in at_start:
            variables["LC_CTYPE"] = from_bytes(at_start[b"LC_CTYPE"])
        else:
            del variables["LC_CTYPE"]


def output_path(pattern: str) -> str:
    """Expand a leading ~ or ~USER in the path of `--output` or `--error`."""
    first, slash, rest = pattern.partition("/")
    if first.startswith("~") and "\0" not in first and (home := os.path.expanduser(first)) != first:
        return launch_placeholders.literal(os_text(home)) + slash + rest
    return pattern


def directory(chosen: "str | os.PathLike[str] | None" = None) -> str:
    """Return the full path of `chosen`, or of the current directory, in the form that a shell would put in PWD."""
    path = os.path.expanduser(chosen or "")
    if not os.path.isabs(path):
        path = os.path.join(_current_directory(), path) if path else _current_directory()
    tidy = os.path.normpath(path)
    with suppress(OSError, ValueError):  # after a link, .. may lead elsewhere than the text suggests
        if tidy != path and (".." not in path.split("/") or os.path.samefile(tidy, path)):
            path = tidy
    return os_text(path)


def _current_directory() -> str:
    """Return the current directory, by the name in PWD if that is still right."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise BadInput("the current directory has been deleted. Change to another, or give --cwd.") from None
    with suppress(OSError):  # the shell's name for it keeps the links that other hosts may rely on
        if os.path.isabs(named := os.environ.get("PWD", "")) and os.path.samefile(named, here):
            here = named
    return here


def umask() -> int:
    """Return this process's umask. It is read from /proc where that has it, since setting it races with threads."""
    from taskyard.system import process_state

    if listed := process_state.status_field("Umask"):
        return int(listed, 8)
    mask = os.umask(0o077)  # a file that another thread makes meanwhile is too private, and never too open
    os.umask(mask)
    return mask
