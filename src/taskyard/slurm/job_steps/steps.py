"""`srun` inside a job. It starts a step, which uses part of the job's resources and asks the server nothing."""

import os
import resource

from taskyard.model.command.recipe import SCRIPT_VARIABLE
from taskyard.model.errors import BadInput
from taskyard.model.signals import MARK_VARIABLE
from taskyard.model.text import plural, quoted
from taskyard.slurm import notation, variables
from taskyard.slurm.job_steps import multi_prog, processes, relay, step_resources
from taskyard.slurm.job_steps.relay import Part
from taskyard.slurm.job_steps.step_resources import Amounts
from taskyard.slurm.options import Given, notify, unsupported
from taskyard.slurm.sizes import gpu_binding, size_of, spread, typed_count

_OF_THE_JOB = {"begin", "constraint", "hold", "nice", "partition", "priority", "mem", "mem-per-cpu", "mem-per-gpu"}
_LIMIT_NAMES = "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK"
_LIMITS = [getattr(resource, f"RLIMIT_{name}") for name in _LIMIT_NAMES]
_OF_AN_OUTER_WORLD = ("PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_JOBID", "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_URI")
_ALWAYS_EXPORTED = ("SLURM", "TASKYARD_", "CUDA_", "OMP_NUM_THREADS")


def run(given: Given, command: list[str]) -> int:
    """Wait for the step's share of the job's resources, run the command on its nodes, and return its exit status."""
    job_env = _job_variables()
    hosts = notation.hosts(job_env["SLURM_JOB_NODELIST"])
    _check(given, job_env, hosts)
    programs = multi_prog.Programs(command[0]) if "multi-prog" in given else None
    if programs and "SLURM_NTASKS" not in job_env:
        given = programs.with_count(given, sum(_layout(given, job_env, hosts)[1]))
    candidates, counts = _layout(given, job_env, hosts)
    node_capacity = Amounts(max(int(float(job_env.get("TASKYARD_CPUS", 1))), 1), len(_listed_gpus(job_env)))
    wanted, gpus_each = _amounts(given, job_env, counts, node_capacity)
    commands = programs.commands(command[1:], sum(counts)) if programs else [command] * sum(counts)
    step = 0
    granted = {node: list(range(wanted.gpus)) for node in candidates[: len(counts)]}
    if SCRIPT_VARIABLE in job_env:
        locks = step_resources.open_locks(job_env[SCRIPT_VARIABLE])
        if "overlap" not in given and MARK_VARIABLE not in job_env:  # inside a step, it would wait for that step
            granted = step_resources.take(locks, candidates, len(counts), wanted, node_capacity)
        step = step_resources.next_step(locks)
    here, folders = int(job_env["SLURM_NODEID"]), job_env.get(relay.FOLDERS_VARIABLE)
    exchange = ""
    if counts[1:]:  # the folder of any node but the script's lasts as long as the job, and is then removed
        exchange = f"{folders}{max(granted)}/mpi{step}" if folders else f"{relay.folders_of_job()}mpi"
    if "chdir" in given:
        os.chdir(given["chdir"])
        job_env["PWD"] = os.getcwd()
    sees_all_gpus = not wanted.gpus and given.get("gres", "").lower() != "none"
    os.umask(umask := os.umask(0o077))
    parts = {
        node: Part(
            commands=commands[sum(counts[:position]) : sum(counts[: position + 1])],
            given=given,
            variables=job_env
            | variables.of_step(step, counts, notation.host_list(hosts[at] for at in sorted(granted))),
            directory=os.getcwd(),
            position=position,
            counts=counts,
            exchange=exchange,
            threads=max(wanted.cpus // counts[0], 1),
            gpus=None if sees_all_gpus else granted[node],
            gpus_each=gpus_each,
            umask=umask,
            limits=[(kind, resource.getrlimit(kind)[0]) for kind in _LIMITS],
        )
        for position, node in enumerate(sorted(granted))
    }
    local = parts.pop(here, None)
    # In the job of an `srun --nodes`, every node runs this same command, and so starts its own part.
    remotes = [relay.Remote(f"{folders}{node}", hosts[node], part) for node, part in parts.items() if folders]
    return processes.run(local, environments(local) if local else [], given, remotes)


def environments(part: Part) -> list[dict[str, str]]:
    """Return the environment of each process in a node's part of a step."""
    given, job_env, ranks = part.given, part.variables, part.ranks
    gpus = _listed_gpus(job_env)
    gpus = gpus if part.gpus is None else [gpus[at] for at in part.gpus]
    inherited, named = variables.exported(given.get("export", job_env.get("SLURM_EXPORT_ENV", "ALL")), job_env)
    common = inherited | {name: job_env[name] for name in job_env if name.startswith(_ALWAYS_EXPORTED)} | named
    common = {name: value for name, value in common.items() if not name.startswith(_OF_AN_OUTER_WORLD)}
    common |= {MARK_VARIABLE: "1", "SLURM_GTIDS": ",".join(map(str, ranks)), "SLURM_NODEID": str(part.position)}
    for option in given.keys() & {"job-name", "cpus-per-task"}:
        common["SLURM_" + option.upper().replace("-", "_")] = given[option]
    if gpus:
        common["SLURM_STEP_GPUS"] = ",".join(gpus)
    if "chdir" in given:
        common["PWD"] = part.directory
    if common.get("TASKYARD_THREADS") == common.get("OMP_NUM_THREADS", ""):  # not the user's own choice
        common["OMP_NUM_THREADS"] = common["TASKYARD_THREADS"] = str(part.threads)
    bound = gpu_binding(_binding(given, job_env, part.gpus_each))
    found = []
    started = ranks[:1] if "pty" in given else ranks
    for local, rank in enumerate(started):
        own = ",".join([gpus[at % len(gpus)] for at in bound(local)] if bound and gpus else gpus)
        ids = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local)}
        found.append(common | ids | ({"CUDA_VISIBLE_DEVICES": own} if own != _visible(job_env) else {}))
    return found


def _binding(given: Given, job_env: dict[str, str], gpus_each: int) -> str:
    """Return the value of --gpu-bind that applies. As in Slurm, --gpus-per-task and --ntasks-per-gpu each imply one."""
    sharers = given.get("ntasks-per-gpu", job_env.get("SLURM_NTASKS_PER_GPU"))
    implied = f"per_task:{gpus_each}" if gpus_each else f"single:{sharers}" if sharers else "none"
    return given.get("gpu-bind", job_env.get("SLURM_GPU_BIND", implied))


def _job_variables() -> dict[str, str]:
    """Return this process's environment, with defaults for the SLURM_ variables that a step needs.

    A task that `sbatch` did not submit, or that has cleared those variables, is still in a job.
    """
    host = os.uname().nodename
    known = {"SLURM_JOB_ID": os.environ["TASKYARD_JOB_ID"], "SLURM_JOB_NODELIST": host, "SLURMD_NODENAME": host}
    return known | {"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "1"} | dict(os.environ)


def _visible(job_env: dict[str, str]) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES."""
    return job_env.get("CUDA_VISIBLE_DEVICES", "")


def _listed_gpus(job_env: dict[str, str]) -> list[str]:
    """Return the ids of the GPUs in CUDA_VISIBLE_DEVICES."""
    return [gpu for gpu in _visible(job_env).split(",") if gpu]


def _check(given: Given, job_env: dict[str, str], hosts: list[str]) -> None:
    """Refuse the options that a step cannot have, and give notice of those that it ignores."""
    if hosts[1:] and MARK_VARIABLE in job_env:
        raise unsupported("a further `srun` in a step, in a job of several nodes", "Run the command without it.")
    if refused := given.keys() & {"test-only", "dependency", "signal"}:
        raise unsupported(f"--{min(refused)} inside a job", "Drop it.")
    if (ignored := [f"--{name}" for name in given if name in _OF_THE_JOB]) and "quiet" not in given:
        notify("srun", f"ignoring {', '.join(ignored)}, since a step has those of its job")


def _layout(given: Given, job_env: dict[str, str], hosts: list[str]) -> tuple[list[int], list[int]]:
    """Return the positions of the job's nodes that the step may use, and its number of tasks on each that it uses."""
    named, excluded = (set(notation.hosts(given.get(option, ""))) for option in ("nodelist", "exclude"))
    if others := named - set(hosts):
        raise BadInput(f"--nodelist: {quoted(min(others))} is not a node of this job. Drop the option.")
    first = notation.count(given.get("relative", "0"), "relative", 0)
    candidates = [
        at for at, host in enumerate(hosts) if at >= first and host in (named or hosts) and host not in excluded
    ]
    total, per_node = (
        notation.count(given[name], name) if name in given else 0 for name in ("ntasks", "ntasks-per-node")
    )
    needed = -(-total // per_node) if per_node else 0
    asked = notation.count(given["nodes"].partition("-")[0], "nodes") if "nodes" in given else 0
    nodes = max(asked, needed) or len(candidates)
    if not 0 < (nodes := min(nodes, total or nodes)) <= len(candidates):
        raise BadInput(
            f"the step asks for {plural(nodes or 1, 'node')}, and can have {len(candidates)}. Ask for fewer."
        )
    of_job = spread(max(int(job_env.get("SLURM_NTASKS", 1)), len(hosts)), len(hosts))
    counts = spread(total or nodes * per_node or sum(of_job[at] for at in candidates[:nodes]), nodes)
    return candidates[:nodes] if "relative" in given else candidates, counts


def _amounts(given: Given, job_env: dict[str, str], counts: list[int], node_capacity: Amounts) -> tuple[Amounts, int]:
    """Return the CPUs and GPUs that the step needs on each node, and the GPUs of each task (0 if not given)."""
    settled = {"nodes": str(len(counts)), "ntasks": str(counts[0] * len(counts))}
    names_gpus = any(name.startswith(("gpus", "gres")) for name in given)
    if any(name.endswith("-per-gpu") for name in given) and not names_gpus:
        settled["gpus"] = str(node_capacity.gpus * len(counts))
    size = size_of(given | settled)
    if "overcommit" in given or "SLURM_OVERCOMMIT" in job_env:
        size.cpus = min(notation.count(given.get("cpus-per-task", "1"), "cpus-per-task"), node_capacity.cpus)
    elif "cpus-per-task" not in given:
        inherited = notation.count(job_env.get("SLURM_CPUS_PER_TASK", "1"), "cpus-per-task") * size.tasks
        size.cpus = max(size.cpus, node_capacity.cpus if "whole" in given else min(inherited, node_capacity.cpus))
    per_task = given.get("gpus-per-task") or ("" if size.gpus else job_env.get("SLURM_GPUS_PER_TASK"))
    gpus_each = typed_count(per_task, "gpus-per-task")[1] if per_task else 0
    wanted = Amounts(size.cpus, max(size.gpus, gpus_each * size.tasks))
    for noun, asked, held in zip(("CPU", "GPU"), wanted, node_capacity, strict=True):
        if asked > held:
            raise BadInput(f"the step asks for {plural(asked, noun)}, and its job has {held}. Ask for more in the job.")
    return wanted, gpus_each
