"""`srun` inside a job: a step, which takes part of the job's room and asks the server nothing."""

import fcntl
import os
import time
from contextlib import suppress

from taskyard.model.errors import BadInput
from taskyard.model.recipe import SCRIPT_VARIABLE
from taskyard.model.signals import MARK_VARIABLE
from taskyard.model.text import plural, quoted
from taskyard.slurm import notation, processes, variables
from taskyard.slurm.options import Given, tell, unsupported
from taskyard.slurm.sizes import size_of, typed_count

_OF_THE_JOB = {"constraint", "exclude", "hold", "nice", "partition", "priority", "mem", "mem-per-cpu", "mem-per-gpu"}
_ALWAYS_EXPORTED = ("SLURM", "TASKYARD_", "CUDA_", "OMP_NUM_THREADS")
_GATE, _FIRST_GPU, _FIRST_CPU = 0, 1, 1024  # bytes of the file that steps lock
_POLL_SECONDS = 0.05


def run(given: Given, command: list[str]) -> int:
    here = _job_variables()
    nodes, node = int(here.get("SLURM_NNODES", 1)), int(here.get("SLURM_NODEID", 0))
    _check(given, here, nodes)
    defaults = {"nodes": str(nodes)}
    if not given.keys() & {"ntasks", "ntasks-per-node"}:
        defaults["ntasks"] = here.get("SLURM_NTASKS", "1")
    room, gpus = max(int(float(here.get("TASKYARD_CPUS", 1))), 1), _listed_gpus(here)
    if any(name.endswith("-per-gpu") for name in given) and not any(
        name.startswith(("gpus", "gres")) for name in given
    ):
        defaults["gpus"] = str(len(gpus) * nodes)
    size = size_of(given | defaults)
    if "overcommit" in given or "SLURM_OVERCOMMIT" in here:
        size.cpus = min(notation.count(given.get("cpus-per-task", "1"), "cpus-per-task"), room)
    elif "cpus-per-task" not in given:
        inherited = notation.count(here.get("SLURM_CPUS_PER_TASK", "1"), "cpus-per-task") * size.tasks
        size.cpus = max(size.cpus, room if "whole" in given else min(inherited, room))
    per_task = given.get("gpus-per-task") or ("" if size.gpus else here.get("SLURM_GPUS_PER_TASK"))
    gpus_each = typed_count(per_task, "gpus-per-task")[1] if per_task else 0
    size.gpus = max(size.gpus, gpus_each * size.tasks)
    for noun, asked, held in (("CPU", size.cpus, room), ("GPU", size.gpus, len(gpus))):
        if asked > held:
            raise BadInput(f"the step asks for {plural(asked, noun)}, and its job has {held}. Ask for more in the job.")

    step, granted = _take_room(given, here, size.cpus, room, size.gpus, len(gpus))
    if size.gpus or given.get("gres", "").lower() == "none":
        gpus = [gpus[at] for at in granted]
    inherited_variables, named = variables.exported(given.get("export", here.get("SLURM_EXPORT_ENV", "ALL")), here)
    common = inherited_variables | {name: here[name] for name in here if name.startswith(_ALWAYS_EXPORTED)} | named
    common |= variables.of_step(step, size.tasks, nodes, here["SLURM_JOB_NODELIST"])
    ranks = range(node * size.tasks, (node + 1) * size.tasks)
    common |= {MARK_VARIABLE: "1", "SLURM_GTIDS": ",".join(map(str, ranks))}
    for option in given.keys() & {"job-name", "cpus-per-task"}:
        common["SLURM_" + option.upper().replace("-", "_")] = given[option]
    if common.get("TASKYARD_THREADS") == common.get("OMP_NUM_THREADS", ""):  # not the user's own choice
        common["OMP_NUM_THREADS"] = common["TASKYARD_THREADS"] = str(max(size.cpus // size.tasks, 1))
    environments = []
    for local, rank in enumerate(ranks[:1] if "pty" in given else ranks):
        own = ",".join(gpus[local * gpus_each : (local + 1) * gpus_each] if gpus_each else gpus)
        ids = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local)}
        environments.append(common | ids | ({"CUDA_VISIBLE_DEVICES": own} if own != _visible(here) else {}))
    return processes.run(command, environments, given, given.get("open-mode", here.get("SLURM_OPEN_MODE")))


def _job_variables() -> dict[str, str]:
    """A task that `sbatch` did not submit, or that has cleared its SLURM_ variables, is still a job."""
    host = os.uname().nodename
    known = {"SLURM_JOB_ID": os.environ["TASKYARD_JOB_ID"], "SLURM_JOB_NODELIST": host, "SLURMD_NODENAME": host}
    return known | {"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "1"} | dict(os.environ)


def _visible(here: dict[str, str]) -> str:
    return here.get("CUDA_VISIBLE_DEVICES", "")


def _listed_gpus(here: dict[str, str]) -> list[str]:
    return [gpu for gpu in _visible(here).split(",") if gpu]


def _check(given: Given, here: dict[str, str], nodes: int) -> None:
    if nodes > 1 and MARK_VARIABLE in here:
        raise unsupported("a further `srun` in a job of several nodes", "Run the command without it.")
    if (asked := notation.count(given.get("nodes", "1").partition("-")[0], "nodes")) > nodes:
        raise BadInput(f"--nodes: the step asks for {asked}, and its job has {nodes}. Drop the option.")
    for name in sorted(given.keys() & {"test-only", "dependency", "signal"}):
        raise unsupported(f"--{name} inside a job", "Drop it.")
    if others := set(notation.hosts(given.get("nodelist", ""))) - {here["SLURMD_NODENAME"]}:
        raise BadInput(f"--nodelist: {quoted(min(others))} is not this job's node. Drop the option.")
    if (ignored := [f"--{name}" for name in given if name in _OF_THE_JOB]) and "quiet" not in given:
        tell("srun", f"ignoring {', '.join(ignored)}, since a step has those of its job")


def _take_room(
    given: Given, here: dict[str, str], cpus: int, room: int, gpus: int, devices: int
) -> tuple[int, list[int]]:
    """The step's number, and which of the job's GPUs it gets. Waits until other steps leave enough.

    Each CPU and GPU is a locked byte of a file beside the job's script. The locks last through exec, and until this
    process ends.
    """
    if SCRIPT_VARIABLE not in here:
        return 0, list(range(gpus))
    file = os.open(os.path.join(os.path.dirname(here[SCRIPT_VARIABLE]), "steps"), os.O_RDWR | os.O_CREAT, 0o600)
    os.set_inheritable(file, True)
    granted = list(range(gpus))
    if "overlap" not in given and MARK_VARIABLE not in here:  # inside a step, it would wait for that step
        fcntl.lockf(file, fcntl.LOCK_EX, 1, _GATE)  # one at a time, or two could each get half of what they need
        _lock(file, _FIRST_CPU, room, cpus)
        granted = _lock(file, _FIRST_GPU, devices, gpus)
        fcntl.lockf(file, fcntl.LOCK_UN, 1, _GATE)
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    os.write(file, b".")
    return os.lseek(file, 0, os.SEEK_CUR) - 1, granted


def _lock(file: int, first: int, size: int, wanted: int) -> list[int]:
    held: set[int] = set()
    while True:
        for at in range(size):
            if len(held) < wanted:
                with suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + at)
                    held.add(at)
        if len(held) == wanted:
            return sorted(held)
        time.sleep(_POLL_SECONDS)
