"""`srun --jobid`, and `srun` under `salloc`: start a step in a job that runs elsewhere, through `taskyard exec`."""

import asyncio
import json
import os

from taskyard.cli.foreground import interactive, visiting
from taskyard.client import BadInput, Client, TaskyardError
from taskyard.client.submission import surroundings
from taskyard.model.command.slurm_programs import JOB_VARIABLE, NODE_PROGRAM
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import TooLarge
from taskyard.model.limits import MAX_ARGUMENT_BYTES, MAX_EXEC_BYTES
from taskyard.model.messages.guests import Exec
from taskyard.model.states import State
from taskyard.model.text import quoted, to_bytes
from taskyard.model.units import format_size
from taskyard.slurm import notation
from taskyard.slurm.job_steps.relay import VISIT_VARIABLE, Visit
from taskyard.slurm.options import Given, unsupported

# What a job that `taskyard submit` made can do without a step of its own.
_PLAIN_OPTIONS = {"jobid", "overlap", "pty", "quiet", "input", "unbuffered", "whole"}


def run(job_id: str, given: Given, command: list[str]) -> int:
    """Run the command as a step of this job, with this process's streams, and return its exit status."""
    client = Client(revive=False)
    job, task, spec = _find(client, job_id, given)
    if _is_slurms(spec):
        is_own = bool(client.tasks([job], mine=True))
        words, variables = [NODE_PROGRAM], _variables(job_id, given, command, is_own=is_own)
    else:
        for name in sorted(given.keys() - _PLAIN_OPTIONS - {"nodelist"}):
            if name not in ("nodes", "ntasks") or given[name] != "1":
                raise unsupported(f"--{name} in a job that Slurm's commands did not submit", "Drop it.")
        words, variables = command, {}
    window, term = (interactive.window(), os.environb.get(b"TERM", b"")) if "pty" in given else (None, b"")
    target = Exec(list(map(os.fsencode, words)), window, term, variables)
    return asyncio.run(visiting.visit(client.endpoint, task, target))


def _is_slurms(spec: JobSpec | None) -> bool:
    """Return whether one of Slurm's commands has submitted the job."""
    return spec is not None and JOB_VARIABLE in spec.task_env


def _find(client: Client, job_id: str, given: Given) -> tuple[int, str, JobSpec | None]:
    """Return the job's id, the task in which the step is to start, and the job's spec.

    The task is the array member that is named, or else the first node. The first node of a script can pass a step on
    to the other nodes, unless it needs a terminal. In any other case, the step starts on the node of --nodelist.
    """
    job, members = notation.job_id(job_id)
    index = members[0][0] if members else None
    listed = client.tasks([job], index=index)
    running = [group for each in listed for group in each.groups if group.state is State.RUNNING]
    if not running and any(group.state is State.PAUSED for each in listed for group in each.groups):
        raise TaskyardError(f"job {job_id} is suspended, so no step can start in it. Use `scontrol resume {job_id}`.")
    if not running:
        raise TaskyardError(f"job {job_id} is not running, so no step can start in it. See `squeue -j {job_id}`.")
    if listed[0].indexed and sum(map(len, members or ())) != 1:
        raise BadInput(f"--jobid: job {job} is an array. Name one member, such as {job}_{running[0].indexes[0][0]}.")
    spec = client.show(job, tasks=0).spec
    if "nodelist" in given and ("pty" in given or not (spec and spec.script is not None and _is_slurms(spec))):
        running = [group for group in running if [group.host] == notation.hosts(given["nodelist"])]
        if not running:
            raise BadInput(f"--nodelist: {quoted(given['nodelist'])} is not one node of job {job_id}. Name one.")
    return job, f"{job}.{running[0].indexes[0][0]}", spec


def _variables(job_id: str, given: Given, command: list[str], *, is_own: bool) -> dict[bytes, bytes]:
    """Return the variables to add to the job's, one of which says what the step is to do.

    In the caller's own job, the step gets the caller's environment and directory. Another user must not see those.
    """
    inherited = surroundings.environment(["PWD"]) if is_own else {}
    environment = {name: value for name, value in inherited.items() if not name.startswith("TASKYARD_")}
    # The job's own PATH has to find the program that starts the step, so the caller's comes into force after that.
    path, directory = environment.pop("PATH", ""), surroundings.directory() if is_own else ""
    visit = Visit(command, given, directory, path, has_jobs_tasks=os.environ.get("SLURM_JOB_ID") == job_id)
    environment[VISIT_VARIABLE] = json.dumps(visit)
    variables = {to_bytes(name): to_bytes(value) for name, value in environment.items()}
    sizes = [len(name) + len(value) + 8 for name, value in variables.items()]
    for what, size, most in (("command", max(sizes), MAX_ARGUMENT_BYTES), ("environment", sum(sizes), MAX_EXEC_BYTES)):
        if size > most:
            raise TooLarge(f"the {what} is past the limit of {format_size(most)}. Put the data in a file.")
    return variables
