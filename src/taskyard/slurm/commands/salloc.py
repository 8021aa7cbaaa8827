"""`salloc`: hold resources while a command runs here. Each `srun` of that command starts a step on them."""

import asyncio
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType

from taskyard.cli.foreground import visiting
from taskyard.client import Client, Job, TaskyardError
from taskyard.model.api import OutputQuery
from taskyard.model.command import launch_placeholders
from taskyard.model.command.recipe import SCRIPT_VARIABLE
from taskyard.model.command.slurm_programs import NODE_PROGRAM
from taskyard.model.command.spec import JobSpec
from taskyard.model.messages.guests import Exec
from taskyard.model.signals import MARK_VARIABLE, exit_status, signal_number
from taskyard.model.states import Rerun, State
from taskyard.model.text import from_bytes, printable, quoted, to_bytes
from taskyard.slurm import job_options, notation, submitting, variables
from taskyard.slurm.options import Given, Grammar, no_more, tell
from taskyard.slurm.sizes import size_of

_OF_FILES = ("e,error=", "export=", "open-mode=", "o,output=", "test-only")  # the command's streams are this process's
GRAMMAR = Grammar(
    "salloc",
    "[OPTIONS] [COMMAND [ARGUMENTS]]",
    summary="Hold resources while a command, by default your shell, runs on this machine. Use them with srun.",
    supported=" ".join(option for option in job_options.SUPPORTED.split() if option not in _OF_FILES)
    + " I,immediate? K,kill-command? no-shell",
    ignored=job_options.IGNORED + "bell mail-type= mail-user= no-bell wait-all-nodes=",
    refused={**job_options.REFUSED, "x11?": "Drop the option."},
)
_IN_THE_ENVIRONMENT = "account constraint exclusive gpus gpus-per-node gpus-per-task gres mem partition qos time"
# The job's script. It says that it is ready, and ends with the status that `_release` writes to its pipe.
_HOLDER = """#!/bin/sh
trap "exit 0" TERM
mkfifo "$0.end" || exit
echo These resources are held for salloc.
read status < "$0.end"
exit $status
"""
# Slurm sets these only on a node.
_OF_A_NODE = "CPUS_ON_NODE GPUS_ON_NODE GTIDS JOB_GID JOB_GPUS JOB_UID JOB_USER LOCALID NODEID PROCID RESTART_COUNT"
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
_RELEASE_SECONDS = 30.0  # how long the job has to end by itself, before it is cancelled


def salloc(words: list[str]) -> int:
    """Run `salloc` with these arguments, and return its exit status."""
    typed, command = GRAMMAR.parse(words)
    given = job_options.merged(job_options.from_environment(GRAMMAR, "SALLOC_", _IN_THE_ENVIRONMENT), typed)
    if "no-shell" in given:
        no_more(command)
    kill_signal = (
        signal_number(given["kill-command"] or ("TERM" if command else "HUP")) if "kill-command" in given else 0
    )
    patience_seconds = notation.count(given["immediate"] or "1", "immediate") if "immediate" in given else None
    client = Client(revive=False)
    spec = _spec(client, given, command)
    caught: list[int] = []
    _handle(_ENDING_SIGNALS, lambda number, _: caught.append(number))
    job = submitting.submit(client, spec, "salloc", given, GRAMMAR.notices(given))
    try:
        hosts = _await_grant(job, given, patience_seconds, caught)
        _say(given, f"Granted job allocation {job.id}")
        if "no-shell" in given:
            return 0
        shell = [os.environ.get("SHELL") or "/bin/sh"]
        status = _run(job, command or shell, _environment(spec, job, hosts), given, kill_signal)
        _handle(_ENDING_SIGNALS, signal.default_int_handler)
        _say(given, f"Relinquishing job allocation {job.id}")  # this fails if the terminal has been closed
        _release(job, status)
    except BaseException:
        _handle(_ENDING_SIGNALS, signal.SIG_IGN)
        job.cancel()
        raise
    return status


def _handle(numbers: Iterable[int], handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> None:
    """Set the handler of each of these signals, unless it is ignored, as under `nohup`."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _say(given: Given, text: str) -> None:
    """Report progress in Slurm's words, from which scripts read the job's id."""
    if "quiet" not in given:
        tell("salloc", text)


def _spec(client: Client, given: Given, command: list[str]) -> JobSpec:
    """Build the job that holds the resources."""
    default = os.path.basename(command[0]) if command else "no-shell" if "no-shell" in given else "interactive"
    size = size_of(given)
    spec = submitting.spec_of(client, given, size, given.get("job-name") or printable(default) or "salloc", [])
    spec.script = _HOLDER if size.nodes == 1 else f"#!{NODE_PROGRAM}\n{_HOLDER}"
    spec.rerun = Rerun.NEVER
    return spec


def _await_grant(job: Job, given: Given, patience_seconds: int | None, caught: list[int]) -> list[str]:
    """Wait until the job is ready for steps, and return its hosts. Raise an error if it ends, or the user gives up."""
    began, has_told, is_ready = time.monotonic(), False, False
    for page in job.client.output(job, OutputQuery(order="written", wait=0.25), follow=True):
        is_ready = is_ready or bool(page.pieces)
        if caught:
            raise TaskyardError(f"Job allocation {job.id} has been revoked, since salloc was interrupted.")
        groups = [group for each in job.client.tasks([job.id]) for group in each.groups] if is_ready else []
        if groups and all(group.host for group in groups):
            return [group.host for group in groups]
        waited_seconds = time.monotonic() - began
        if waited_seconds >= 1 and State.RUNNING not in page.progress.counts and not page.progress.finished:
            if patience_seconds and waited_seconds >= patience_seconds:
                raise TaskyardError("Unable to allocate resources: Requested nodes are busy. Try without --immediate.")
            if not has_told:
                _say(given, f"Pending job allocation {job.id}")
                has_told = True
    raise TaskyardError(f"job {job.id} has ended as {job.state} before it could be used. See `taskyard show {job.id}`.")


def _environment(spec: JobSpec, job: Job, hosts: list[str]) -> dict[str, str]:
    """Return the command's environment: this process's, with the job's SLURM_ variables in place of any others."""
    environment, _ = variables.exported("ALL", os.environ)
    outer = ("SLURM_", "SLURMD_", "TASKYARD_JOB_ID", MARK_VARIABLE)  # of a job in which this process may run
    environment = {
        name: text for name, text in environment.items() if name == "SLURM_CONF" or not name.startswith(outer)
    }
    values = {b"job": b"%d" % job.id, b"hosts": ",".join(hosts).encode(), b"brace": b"{"}
    for name, text in spec.task_env.items():
        if name.startswith("SLURM_") and name.removeprefix("SLURM_") not in _OF_A_NODE.split():
            environment[name] = from_bytes(launch_placeholders.filled(to_bytes(text), values))
    return environment


def _run(job: Job, command: list[str], environment: dict[str, str], given: Given, kill_signal: int) -> int:
    """Run the command to its end, and return its exit status. Tell the user if the job ends before it does."""
    try:
        process = subprocess.Popen(command, env=environment, cwd=given.get("chdir"))
    except OSError as error:
        raise TaskyardError(f"cannot run {quoted(command[0])}: {error.strerror}. Name another command.") from None
    # Ctrl-C reaches the command from its terminal.
    _handle((signal.SIGHUP, signal.SIGTERM), lambda number, _: process.send_signal(number))
    signal.signal(signal.SIGQUIT, lambda *_: None)

    def watch() -> None:
        with suppress(TaskyardError):
            state = Client(revive=False).job(job.id).wait()
            if process.returncode is None:
                tell("salloc", f"Job allocation {job.id} has been revoked: the job has ended as {state}.")
                if kill_signal:
                    process.send_signal(kill_signal)

    threading.Thread(target=watch, daemon=True).start()
    code = process.wait()
    return exit_status(code)


def _release(job: Job, status: int) -> None:
    """End the job with the command's exit status, so that it is recorded as completed or failed.

    If that does not work, the job is cancelled.
    """
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    target = Exec([b"/bin/sh", b"-c", f'echo {status} > "${SCRIPT_VARIABLE}.end"'.encode()])
    with suppress(TaskyardError):
        job.client.release(job, only="paused")  # or its script would never read the status
        if asyncio.run(visiting.visit(job.client.endpoint, f"{job.id}.0", target)) == 0:
            job.client.wait(job, timeout=_RELEASE_SECONDS)
    job.cancel()
