"""`srun`: inside a job, start a step on the job's resources. Outside one, act like `taskyard run`."""

import os

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm import job_options
from taskyard.slurm.options import CLUSTER, Given, Grammar, unsupported

GRAMMAR = Grammar(
    "srun",
    "[OPTIONS] COMMAND [ARGUMENTS]",
    summary="Run a command and wait for it: as a step inside a job, or else as a new job.",
    supported=job_options.SUPPORTED
    + """exact i,input= jobid= K,kill-on-bad-exit? l,label mpi= multi-prog overlap pty r,relative= u,unbuffered
    W,wait= whole""",
    ignored=job_options.IGNORED
    + """accel-bind= cpu-bind= cpu_bind= compress? X,disable-status msg-timeout= E,preserve-env quit-on-interrupt
    mail-type= mail-user= slurmd-debug= T,threads=""",
    refused={
        **job_options.REFUSED,
        "bcast? bcast-exclude= send-libs?": "Put the program where the workers see it.",
        "epilog= prolog= task-epilog= task-prolog=": "Run a script that does it.",
        "het-group= I,immediate? Z,no-allocate resv-ports? x11?": "Drop the option.",
    },
)
_MPI_TYPES = ("none", "pmi2")
_IN_THE_ENVIRONMENT = "account constraint gpus gres partition qos time"


def srun(words: list[str]) -> int:
    """Run `srun` with these arguments, and return its exit status."""
    typed, command = GRAMMAR.parse(words)
    if ("mpi", "list") in typed:
        print("MPI plugin types are...", *_MPI_TYPES, sep="\n\t")
        return 0
    if not command:
        raise BadInput("no command was given. Name one, as in `srun hostname`.")
    if ":" in command:
        raise unsupported("jobs of several components (the : between commands)", "Run each by itself.")
    inside = "TASKYARD_JOB_ID" in os.environ
    defaults = job_options.from_environment(GRAMMAR, "SRUN_", "cpus-per-task")
    if mpi := os.environ.get("SLURM_MPI_TYPE"):
        defaults.append(("mpi", mpi))
    other_job = _other_job(dict(typed).get("jobid"), inside=inside)
    if not inside and other_job is None:
        defaults += job_options.from_environment(GRAMMAR, "SLURM_", _IN_THE_ENVIRONMENT)
    given: Given = job_options.merged(defaults, typed)
    if given.get("mpi", "none") not in _MPI_TYPES:
        raise unsupported(f"--mpi={quoted(given['mpi'])}", "Start the program with mpirun, or give pmi2 for MPICH.")
    if "input" in given:
        _read_from(given["input"])
    if other_job is not None:
        from taskyard.slurm.commands import joining

        GRAMMAR.note_ignored(given)
        return joining.run(other_job, given, command)
    if inside:
        from taskyard.slurm.job_steps import steps

        GRAMMAR.note_ignored(given)
        return steps.run(given, command)
    from taskyard.slurm.commands import running

    return running.run(given, command, GRAMMAR.notices(given))


def _other_job(named: str | None, *, inside: bool) -> str | None:
    """Return the id of the job that the step is for, unless this process runs in that job or a new one is needed.

    Outside a job, SLURM_JOB_ID names one as --jobid does, except where a real Slurm has set it.
    """
    ours = os.environ.get("SLURM_JOB_ID")
    if inside:
        return None if named == (ours or os.environ["TASKYARD_JOB_ID"]) else named
    if named is None and os.environ.get("SLURM_CLUSTER_NAME", CLUSTER) == CLUSTER:
        return ours or None
    return named


def _read_from(name: str) -> None:
    """Replace this process's standard input with the file that --input names."""
    if name == "all" or name.isdecimal() or "%" in name:
        raise unsupported(f"--input={quoted(name)}", "Give one file, or none.")
    os.dup2(os.open(os.devnull if name == "none" else name, os.O_RDONLY), 0)
