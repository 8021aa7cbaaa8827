"""`scontrol`: hold, suspend and requeue jobs. `show` is in `showing.py`, and `update` in `updating.py`."""

import os
import signal
import sys
import time

from taskyard.client import BadInput, Client, NotFound, TaskyardError
from taskyard.model.api import ControlReply
from taskyard.model.states import STARTED, UNSTARTED, Rerun
from taskyard.model.text import printable, quoted
from taskyard.slurm import notation, rows
from taskyard.slurm.commands import reserving, showing, updating
from taskyard.slurm.fields import facts
from taskyard.slurm.options import CLUSTER, Grammar, completed, no_more, notify, tell, unsupported
from taskyard.slurm.outcomes import tell_pending, tell_problems

_JOB_ACTIONS = ("hold", "uhold", "release", "requeue", "requeuehold", "suspend", "resume")
_POLL_SECONDS = 0.5
_COMMANDS = (
    *("show", "update", "create", "delete", *_JOB_ACTIONS),
    *("write", "wait_job", "completing", "ping", "help", "version"),
)
GRAMMAR = Grammar(
    "scontrol",
    f"[OPTIONS] {'|'.join(_COMMANDS)} ...",
    summary="Show or change jobs, nodes, partitions and reservations.",
    supported="a,all M,clusters= d,details local o,oneliner Q,quiet",
    ignored="federation F,future hide sibling v,verbose",
    refused={"u,uid=": "Run it as that user.", "json? yaml?": "Use `taskyard show --json`."},
)


def scontrol(words: list[str]) -> int:
    """Run `scontrol` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    if not others:
        raise BadInput("no command was given, and there is no prompt. `scontrol --help` lists the commands.")
    client = Client(revive=False)
    match completed(others[0], _COMMANDS), others[1:]:
        case "show", [_, *_] as arguments:
            showing.show(client, arguments, given)
        case "update", arguments:
            return updating.update(client, arguments)
        case "create", arguments:
            reserving.create(client, updating.settings_of(arguments))
        case "delete", arguments:
            reserving.delete(client, updating.settings_of(arguments))
        case str(command), arguments if command in _JOB_ACTIONS:
            return _act_on_jobs(client, command, arguments)
        case "write", ["batch_script", job, *more]:
            _write_script(client, job, more)
        case "wait_job", [job]:
            _wait_until_started(client, job)
        case "completing", []:
            for row in rows.find(client, rows.Filter(states="COMPLETING"), since=None):
                print(printable(f"JobId={row.raw_id} Nodes(COMPLETING)={notation.host_list(row.hosts)}"))
        case "ping", []:
            client.status()
            print(f"Slurmctld(primary) at {CLUSTER} is UP")
        case "help" | "version" as command, []:
            GRAMMAR.parse([f"--{command}"])
        case _:
            raise unsupported(f"scontrol {quoted(' '.join(others[:2]))}", "`scontrol --help` lists its commands.")
    return 0


def _wait_until_started(client: Client, job: str) -> None:
    """Run `scontrol wait_job`, which returns once no part of the job is pending. It fails if the job has ended."""
    while True:
        states = {row.state for row in rows.find(client, rows.Filter(ids=job), since=None)}
        if not states:
            raise NotFound(f"job {quoted(job)} has ended, or does not exist.")
        if "PENDING" not in states:
            return
        time.sleep(_POLL_SECONDS)


def _act_on_jobs(client: Client, command: str, arguments: list[str]) -> int:
    """Apply one of the actions to each of the named jobs. Return 1 if that failed for any, or else 0."""
    ids: list[str] = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key.lower() in ("jobname", "name"):
            ids += updating.jobs_named(client, value)
        else:
            ids += notation.split(value if key.lower() in ("jobid", "job") else argument)
    if not ids:
        raise BadInput(f"{command} needs a job. Give its id.")
    if command.startswith("requeue") and "TASKYARD_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the TERM is for the job, to which our death would be a failure
    status = 0
    for each, tasks in [(each, notation.selectors(each)) for each in ids]:
        try:
            if command.startswith("requeue"):
                status |= _requeue(client, tasks, hold=command == "requeuehold")
            elif command in ("suspend", "resume"):
                status |= _set_suspended(client, tasks, suspended=command == "suspend")
            else:
                result = client.release(tasks, only="held") if command == "release" else client.hold(tasks)
                _report(result, each, command)
        except TaskyardError as error:
            tell("scontrol", f"error: {each}: {error}")
            status = 1
    return status


def _report(result: ControlReply, job: str, command: str) -> None:
    """Tell the user if a hold or a release has not taken full effect. Raise an error if the job had finished."""
    if result.finished and not result.changed:  # a short job may end between its release and the answer
        raise TaskyardError("Job has already finished")
    if command != "release" and not result.changed and not STARTED.isdisjoint(result.counts):
        tell("scontrol", f"{job} has already started. `scontrol requeuehold` stops and holds it.")
    tell_pending("scontrol", result)


def _set_suspended(client: Client, tasks: list[str], *, suspended: bool) -> bool:
    """Pause the tasks or let them go on, and return whether there was a problem."""
    result = client.pause(tasks) if suspended else client.release(tasks, only="paused")
    if not result.changed:
        if result.finished:
            raise TaskyardError("Job has already finished")
        if STARTED.isdisjoint(result.counts):
            raise TaskyardError("Job is pending execution")
        if not suspended:
            raise TaskyardError("Job is not suspended")
    notify("scontrol", *result.notices)
    return tell_problems("scontrol", result)


def _requeue(client: Client, tasks: list[str], *, hold: bool) -> bool:
    """Requeue the tasks, and return whether there was a problem."""
    view = client.show(tasks[0], tasks=0)
    if view.spec and view.spec.rerun is Rerun.NEVER:
        raise TaskyardError("it was submitted with --no-requeue, or by srun. Submit it again.")
    result = client.requeue(tasks, hold=hold)
    if not (result.changed or result.pending) and result.counts.keys() <= UNSTARTED:
        raise TaskyardError("Job is pending execution")
    tell_pending("scontrol", result)
    return tell_problems("scontrol", result)


def _write_script(client: Client, job: str, more: list[str]) -> None:
    """Run `scontrol write batch_script`, which saves a job's script to a file, or prints it for `-`."""
    no_more(more[1:])
    view = client.show(notation.job_id(job)[0], tasks=0)
    if (script := facts.script(view)) is None:
        raise TaskyardError(f"job {view.id} has no script that you may read.")
    if (path := more[0] if more else f"slurm-{view.id}.sh") == "-":
        sys.stdout.buffer.write(script)
        return
    with open(path, "wb") as file:
        file.write(script)
    print(f"batch script for job {view.id} written to {path}")
