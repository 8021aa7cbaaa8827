"""Build a job's environment and file names: the variables of --export, the SLURM_ ones, and patterns such as %j."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from itertools import groupby

from taskyard.client.submission import surroundings
from taskyard.model.command.launch_placeholders import literal
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm.notation import megabytes
from taskyard.slurm.options import CLUSTER, Given
from taskyard.slurm.sizes import Size, spread
from taskyard.system.home import account_name

_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL")
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_AS_GIVEN = {
    "account": "JOB_ACCOUNT",
    "qos": "JOB_QOS",
    "dependency": "JOB_DEPENDENCY",
    "constraint": "JOB_CONSTRAINTS",
    **{
        name: name.upper().replace("-", "_")
        for name in (
            *("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks-per-gpu", "hint", "gpu-bind"),
            *("gpus", "gpus-per-node", "gpus-per-task"),
        )
    },
}
SOURCE_VARIABLE = "TASKYARD_SCRIPT_SOURCE"  # scripts find their own folder through the Command= of `scontrol`
FILES_TO_EMPTY = {"output": "TASKYARD_SCRIPT_OUTPUT", "error": "TASKYARD_SCRIPT_ERROR"}  # for `node.py`


def own_folder() -> str:
    """Return the folder of the launcher that started this process."""
    return os.path.dirname(os.path.realpath(sys.argv[0]))


def exported(export: str, environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Apply --export to an environment. Return the variables that are inherited, and those that the option names.

    The launchers' folder is put first on the PATH, so that `srun` in the job is never the real Slurm's.
    """
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export or "ALL")
    named = {}
    for part in parts:
        name, equals, value = part.partition("=")
        if not name:
            raise BadInput(f"--export: {quoted(part)} names no variable. Write it like ALL,NAME=VALUE.")
        if equals or (name in environment and name.upper() not in ("ALL", "NONE", "NIL")):
            named[name] = value if equals else environment[name]
    if "ALL" in map(str.upper, parts):
        inherited = dict(environment)
    else:
        inherited = {name: environment[name] for name in _OF_A_LOGIN if name in environment}
    holder = named if "PATH" in named else inherited
    folder = own_folder()
    if (path := holder.get("PATH", _LOGIN_PATH)).partition(":")[0] != folder:
        holder["PATH"] = f"{folder}:{path}"
    return inherited, named


def of_job(given: Given, size: Size, name: str, queue: str) -> dict[str, str]:
    """Return the SLURM_ variables of a job, for `task_env`. Values that only the worker knows are placeholders."""
    plain: dict[str, object] = {
        "CLUSTER_NAME": CLUSTER,
        "JOB_NAME": name,
        "JOB_PARTITION": queue,
        "JOB_USER": account_name(),
        "JOB_UID": os.geteuid(),
        "JOB_GID": os.getegid(),
        "SUBMIT_DIR": surroundings.directory(),
        "SUBMIT_HOST": socket.gethostname(),
        "JOB_NUM_NODES": size.nodes,
        "NNODES": size.nodes,
        "JOB_CPUS_PER_NODE": _per_node([size.cpus] * size.nodes),
        "TASKS_PER_NODE": _per_node(spread(size.total_tasks, size.nodes)),
        "GPUS_ON_NODE": size.gpus or "",
        "OPEN_MODE": given.get("open-mode", "")[:1],
        "OVERCOMMIT": "1" * ("overcommit" in given),
        **dict.fromkeys(("NODEID", "PROCID", "LOCALID", "GTIDS"), 0),
        **{variable: given[option] for option, variable in _AS_GIVEN.items() if option in given},
    }
    if given.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        plain["NTASKS"] = plain["NPROCS"] = size.total_tasks
    elif size.nodes == 1:
        plain["TASKS_PER_NODE"] = size.cpus // int(given.get("cpus-per-task", 1))
    for option, variable in (("mem", "MEM_PER_NODE"), ("mem-per-cpu", "MEM_PER_CPU"), ("mem-per-gpu", "MEM_PER_GPU")):
        plain[variable] = megabytes(given.get(option, "0"), option) or ""
    at_launch = {
        **dict.fromkeys(("JOB_ID", "JOBID"), "{job}"),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "{hosts}"),
        "CPUS_ON_NODE": "{cpus}",
        "JOB_GPUS": "{gpus}",
        "RESTART_COUNT": "{restarts}",
    }
    every = {key: literal(str(value)) for key, value in plain.items() if value != ""} | at_launch
    return {f"SLURM_{key}": value for key, value in every.items()} | {"SLURMD_NODENAME": "{host}"}


def _per_node(numbers: list[int]) -> str:
    """Format a number for each node as Slurm does, such as `4(x2),3`."""
    runs = ((number, len(list(alike))) for number, alike in groupby(numbers))
    return ",".join(f"{number}(x{nodes})" if nodes > 1 else str(number) for number, nodes in runs)


def of_array(ranges: list[range]) -> dict[str, str]:
    """Return the further variables of an array's members, with placeholders for the job and the index."""
    return {
        "SLURM_JOB_ID": "{serial}",
        "SLURM_JOBID": "{serial}",
        "SLURM_ARRAY_JOB_ID": "{job}",
        "SLURM_ARRAY_TASK_ID": "{index}",
        "SLURM_ARRAY_TASK_COUNT": str(sum(map(len, ranges))),
        "SLURM_ARRAY_TASK_MIN": str(ranges[0][0]),
        "SLURM_ARRAY_TASK_MAX": str(ranges[-1][-1]),
        "SLURM_ARRAY_TASK_STEP": str(ranges[0].step if len(ranges) == 1 else 1),
    }


def of_step(step: int, counts: list[int], node_list: str) -> dict[str, str]:
    """Return the SLURM_ variables of a step. `counts` has the number of tasks on each node."""
    values = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), _per_node(counts)),
        **dict.fromkeys(("STEP_NUM_NODES", "NNODES"), len(counts)),
        "STEP_NODELIST": node_list,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def file_name(pattern: str, variables: Mapping[str, str], *, placeholders: bool) -> str:
    """Fill in a file name's patterns, such as %j, from a job's variables.

    With `placeholders`, the variables may hold launch-time placeholders, and the result keeps them.
    """
    text = literal if placeholders else str
    if "\\" in pattern:
        return text(pattern.replace("\\", ""))
    job, step = variables.get("SLURM_JOB_ID", ""), variables.get("SLURM_STEP_ID")
    numbers = {
        "j": job,
        "J": job,
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", "4294967294"),
        "n": variables.get("SLURM_NODEID", "0"),
        "t": variables.get("SLURM_PROCID", "0"),
    } | ({} if step is None else {"s": step})
    words = {
        "N": variables.get("SLURMD_NODENAME", ""),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
        "s": "batch",
        "%": "%",
    }

    def filled(match: re.Match[str]) -> str:
        if match[2] not in numbers:
            return words.get(match[2], text(match[0]))
        number, width = numbers[match[2]], min(int(match[1] or 0), 10)
        if not number.startswith("{"):
            number = number.zfill(width)
        elif width:
            number = f"{number[:-1]}:{width}}}"
        return f"{number}.{step}" if match[2] == "J" and step is not None else number

    return re.sub(r"%([0-9]{0,9})(.)|\{", filled, pattern)


def appends(mode: str | None) -> bool:
    """Return whether --open-mode asks to append to the output files. The default is to truncate them."""
    if mode is not None and mode[:1].lower() not in ("a", "t"):
        raise BadInput(f"--open-mode: {quoted(mode)} is not a mode. Give append or truncate.")
    return mode is not None and mode[:1].lower() == "a"
