"""`srun` outside a job, where it submits one and follows it."""

import os
import signal

from taskyard.cli.foreground import following, interactive
from taskyard.client import Client, Job
from taskyard.client.submission import surroundings
from taskyard.model.command.spec import JobSpec
from taskyard.model.command.spec_checks import check
from taskyard.model.signals import MARK_VARIABLE
from taskyard.model.states import Rerun
from taskyard.model.text import printable
from taskyard.slurm import submitting, variables
from taskyard.slurm.job_steps import multi_prog
from taskyard.slurm.job_steps.processes import needs_world
from taskyard.slurm.options import Given, tell, unsupported
from taskyard.slurm.sizes import size_of, spread

_FOR_THE_STEP = (
    "cpus-per-task",
    "gpus-per-task",
    "overcommit",
    "label",
    "kill-on-bad-exit",
    "wait",
    "mpi",
    "multi-prog",
)


def run(given: Given, command: list[str], notices: list[str]) -> int:
    """Submit the command as a job, show its output until it ends, and return its exit status."""
    client = Client(revive=False)
    if "multi-prog" in given:
        programs = multi_prog.Programs(command[0])
        given = programs.with_count(given, size_of(given).total_tasks)
        programs.check(size_of(given).total_tasks)
    size = size_of(given)
    if "relative" in given:
        raise unsupported("--relative outside a job", "Use --nodelist.")
    if size.nodes > 1 and ("pty" in given or given.get("input", "none") != "none"):
        raise unsupported("--pty or --input on several nodes", "Ask for one node.")
    if "pty" in given and "multi-prog" in given:
        raise unsupported("--pty with --multi-prog", "Drop one of the two.")
    name = given.get("job-name") or printable(os.path.basename(command[0].rstrip("/"))) or "srun"
    spec = submitting.spec_of(client, given, size, name, command)
    spec.rerun = Rerun.NEVER
    if size.nodes > 1:
        spec.task_env["SLURM_NODEID"] = "{index}"
    if "multi-prog" in given:
        spec.command[0] = surroundings.directory(command[0])
    passed_on = [*_FOR_THE_STEP]
    if "pty" in given or (size.tasks == 1 and not given.keys() & {"label", "gpu-bind"}):
        counts = spread(size.total_tasks, size.nodes)
        spec.task_env |= variables.of_step(0, counts, spec.task_env["SLURM_JOB_NODELIST"])
        spec.task_env |= dict.fromkeys(("SLURM_PROCID", "SLURM_GTIDS"), spec.task_env["SLURM_NODEID"])
        submitting.send_to_files(spec, given, None)
        needs_step = "multi-prog" in given or needs_world(given, size.total_tasks)
    else:
        passed_on, needs_step = [*passed_on, "output", "error"], True
    if needs_step:
        # Taskyard starts one process on each node. That is an inner `srun`, which starts the node's share of
        # Slurm's tasks and serves their MPI.
        options = [f"--{each}={given[each]}" if given[each] else f"--{each}" for each in passed_on if each in given]
        spec.command = ["srun", f"--ntasks={size.total_tasks}", "--export=ALL", *options, "--", *spec.command]
    else:
        spec.task_env[MARK_VARIABLE] = "1"
    if "test-only" in given:
        return submitting.only_test(client, spec, "srun")

    def submit(spec: JobSpec) -> Job:
        return submitting.submit(client, spec, "srun", given, notices)

    if "pty" in given:
        spec.pty, spec.stdin = interactive.window(), True
        check(spec)
        return interactive.submit_and_attach(spec, submit)
    spec.stdin = following.has_input_for(spec)
    if size.nodes > 1 and following.has_input_for(JobSpec(command=command)):
        tell("srun", "its input reaches no task on several nodes. Have them read a file.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # the job of an `srun` does not outlive it
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    return following.submit_and_follow(spec, submit, keep_order=False)
