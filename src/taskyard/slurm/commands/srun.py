"""`srun`: inside a job, start a step on the job's resources. Outside one, act like `taskyard run`."""

import os

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm import job_options
from taskyard.slurm.options import Given, Grammar, unsupported

GRAMMAR = Grammar(
    "srun",
    "[OPTIONS] COMMAND [ARGUMENTS]",
    summary="Run a command and wait for it: as a step inside a job, or else as a new job.",
    supported=job_options.SUPPORTED
    + "exact i,input= K,kill-on-bad-exit? l,label mpi= overlap pty r,relative= u,unbuffered W,wait= whole",
    ignored=job_options.IGNORED
    + """accel-bind= cpu-bind= cpu_bind= compress? X,disable-status msg-timeout= E,preserve-env quit-on-interrupt
    mail-type= mail-user= slurmd-debug= T,threads=""",
    refused={
        **job_options.REFUSED,
        "bcast? bcast-exclude= send-libs?": "Put the program where the workers see it.",
        "epilog= prolog= task-epilog= task-prolog= multi-prog": "Run a script that does it.",
        "het-group= I,immediate? Z,no-allocate resv-ports? x11?": "Drop the option.",
        "jobid=": "Use `taskyard exec`.",
    },
)
_IN_THE_ENVIRONMENT = "account constraint gpus gres partition qos time"


def srun(words: list[str]) -> int:
    """Run `srun` with these arguments, and return its exit status."""
    typed, command = GRAMMAR.parse(words)
    if not command:
        raise BadInput("no command was given. Name one, as in `srun hostname`.")
    if ":" in command:
        raise unsupported("jobs of several components (the : between commands)", "Run each by itself.")
    inside = "TASKYARD_JOB_ID" in os.environ
    defaults = job_options.from_environment(GRAMMAR, "SRUN_", "cpus-per-task")
    if not inside:
        defaults += job_options.from_environment(GRAMMAR, "SLURM_", _IN_THE_ENVIRONMENT)
    given: Given = job_options.merged(defaults, typed)
    if given.get("mpi", "none") != "none":
        raise unsupported(f"--mpi={quoted(given['mpi'])}", "Start the program with mpirun.")
    if "input" in given:
        _read_from(given["input"])
    GRAMMAR.note_ignored(given)
    if inside:
        from taskyard.slurm.job_steps import steps

        return steps.run(given, command)
    from taskyard.slurm.commands import running

    return running.run(given, command)


def _read_from(name: str) -> None:
    """Replace this process's standard input with the file that --input names."""
    if name == "all" or name.isdecimal() or "%" in name:
        raise unsupported(f"--input={quoted(name)}", "Give one file, or none.")
    os.dup2(os.open(os.devnull if name == "none" else name, os.O_RDONLY), 0)
