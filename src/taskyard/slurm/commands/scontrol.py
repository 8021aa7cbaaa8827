"""`scontrol`: hold, release, requeue and update jobs. `scontrol show` is in `showing.py`."""

import os
import signal
import sys
from typing import Any

from taskyard.client import BadInput, Client, TaskyardError
from taskyard.model.api import ControlReply
from taskyard.model.command.slurm_programs import NODE_PROGRAM
from taskyard.model.states import UNFINISHED, Rerun, State
from taskyard.model.text import quoted, to_bytes
from taskyard.slurm import notation
from taskyard.slurm.commands import showing
from taskyard.slurm.options import CLUSTER, Grammar, no_more, tell, unsupported
from taskyard.slurm.outcomes import tell_pending, tell_problems

GRAMMAR = Grammar(
    "scontrol",
    "[OPTIONS] show|hold|release|requeue|requeuehold|update|write batch_script|ping ...",
    summary="Show jobs, nodes and partitions, or change a job.",
    supported="a,all M,clusters= local o,oneliner Q,quiet",
    ignored="d,details federation F,future hide sibling v,verbose",
    refused={"u,uid=": "Run it as that user.", "json yaml": "Use `taskyard show --json`."},
)
_JOB_ACTIONS = ("hold", "uhold", "release", "requeue", "requeuehold")


def scontrol(words: list[str]) -> int:
    """Run `scontrol` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    command, arguments = (others or [""])[0].lower(), others[1:]
    client = Client(revive=False)
    if not command:
        raise BadInput("no command was given, and there is no prompt. `scontrol --help` lists the commands.")
    if command == "show" and arguments:
        showing.show(client, arguments, one_line="oneliner" in given)
    elif command in _JOB_ACTIONS:
        return _act_on_jobs(client, command, arguments)
    elif command == "update":
        return _update(client, arguments)
    elif command == "write" and arguments[:1] == ["batch_script"] and arguments[1:]:
        _write_script(client, arguments[1], arguments[2:])
    elif command == "ping":
        client.status()
        print(f"Slurmctld(primary) at {CLUSTER} is UP")
    else:
        raise unsupported(f"scontrol {quoted(' '.join(others[:2]))}", "`scontrol --help` lists its commands.")
    return 0


def _act_on_jobs(client: Client, command: str, arguments: list[str]) -> int:
    """Hold, release or requeue each of the named jobs. Return 1 if that failed for any, or else 0."""
    ids = [each.lower().removeprefix("jobid=").removeprefix("job=") for each in notation.split(",".join(arguments))]
    if not ids:
        raise BadInput(f"{command} needs a job. Give its id.")
    if command.startswith("requeue") and "TASKYARD_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # that is for the job, which would take our death for a failure
    status = 0
    for each, tasks in [(each, notation.selectors(each)) for each in ids]:
        try:
            if command.startswith("requeue"):
                status |= _requeue(client, tasks, hold=command == "requeuehold")
            else:
                _report(client.release(tasks) if command == "release" else client.hold(tasks), each, command)
        except TaskyardError as error:
            tell("scontrol", f"error: {each}: {error}")
            status = 1
    return status


def _report(result: ControlReply, job: str, command: str) -> None:
    """Tell the user if a hold or a release has not taken full effect. Raise an error if the job had finished."""
    if result.finished and not result.changed:  # a short job may end between its release and the answer
        raise TaskyardError("Job has already finished")
    if command != "release" and not result.changed and State.RUNNING in result.counts:
        tell("scontrol", f"{job} goes on running. `scontrol requeuehold` stops and holds it.")
    tell_pending("scontrol", result)


def _requeue(client: Client, tasks: list[str], *, hold: bool) -> bool:
    """Requeue the tasks, and return whether there was a problem."""
    view = client.show(tasks[0], tasks=0)
    if view.spec and view.spec.rerun is Rerun.NEVER:
        raise TaskyardError("it was submitted with --no-requeue, or by srun. Submit it again.")
    result = client.requeue(tasks, hold=hold)
    if not (result.changed or result.pending) and result.counts.keys() <= UNFINISHED - {State.RUNNING}:
        raise TaskyardError("Job is pending execution")
    tell_pending("scontrol", result)
    return tell_problems("scontrol", result)


def _update(client: Client, arguments: list[str]) -> int:
    """Run `scontrol update JobId=ID KEY=VALUE...`, and return its exit status."""
    if arguments[:1] == ["job"] and arguments[1:]:
        arguments = [f"job={arguments[1]}", *arguments[2:]]
    pairs = {key.lower(): value for key, _, value in (each.partition("=") for each in arguments)}
    if (job := pairs.pop("jobid", None) or pairs.pop("job", None)) is None:
        raise unsupported("scontrol update without JobId=", "Use `taskyard config`, `drain` or `resume`.")
    changes: dict[str, Any] = {}
    for key, value in pairs.items():
        if key == "timelimit" and (minutes := notation.minutes(value)):
            changes["time"] = f"{minutes}m"
        elif key == "partition":
            changes["queue"] = value
        elif key == "arraytaskthrottle":
            changes["max_running"] = notation.count(value, "ArrayTaskThrottle", 0) or notation.MAX_ARRAY_SIZE
        elif key == "nice":
            changes["priority"] = -notation.count(value, "Nice", -(10**9))
        elif key == "minmemorynode":
            changes["mem"] = f"{notation.megabytes(value, 'MinMemoryNode')}M"
        else:
            known = "TimeLimit, Partition, ArrayTaskThrottle, Nice or MinMemoryNode"
            raise unsupported(f"the update {quoted(f'{key}={value}')}", f"Set a {known}.")
    if not changes:
        raise BadInput("nothing to change was given. Add a setting such as TimeLimit=1:00:00.")
    result = client.update(notation.selectors(job), **changes)
    for notice in result.notices:
        tell("scontrol", notice)
    return int(tell_problems("scontrol", result))


def _write_script(client: Client, job: str, more: list[str]) -> None:
    """Run `scontrol write batch_script`, which saves a job's script to a file, or prints it for `-`."""
    no_more(more[1:])
    view = client.show(notation.job_id(job)[0], tasks=0)
    if view.spec is None or view.spec.script is None:
        raise TaskyardError(f"job {view.id} has no script that you may read.")
    script = to_bytes(view.spec.script.removeprefix(f"#!{NODE_PROGRAM}\n"))
    if (path := more[0] if more else f"slurm-{view.id}.sh") == "-":
        sys.stdout.buffer.write(script)
        return
    with open(path, "wb") as file:
        file.write(script)
    print(f"batch script for job {view.id} written to {path}")
