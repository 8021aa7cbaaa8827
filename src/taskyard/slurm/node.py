"""The program that each task of a multi-node script starts as.

The task on the first node becomes the script. The others wait for the script's steps, and run their parts of them.
`srun --jobid` also runs this program, in a job of any size, to start a step there.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import NoReturn

from taskyard.client import Client
from taskyard.model.command.recipe import SCRIPT_VARIABLE
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.signals import MARK_VARIABLE
from taskyard.model.states import State
from taskyard.model.text import quoted
from taskyard.slurm.job_steps import processes, relay, steps
from taskyard.slurm.options import tell, unsupported
from taskyard.slurm.variables import FILES_TO_EMPTY
from taskyard.worker.host import tree
from taskyard.worker.keeper.script import ScriptFile

_OF_THIS_NODE = ("TASKYARD_", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURMD_NODENAME", "HOSTNAME", "PET_NODE_RANK")
_ASK_SECONDS = 2.0


def node(words: list[str]) -> int:
    """Run as one node of a job, given the script and its arguments. With no arguments, run one part of a step."""
    if visit := os.environ.pop(relay.VISIT_VARIABLE, None):
        try:
            return _run_visit(relay.Visit(*json.loads(visit)))
        except TaskyardError as error:  # the user typed `srun`, and does not know this program
            tell("srun", f"error: {error}")
            return 1
    if not words:
        return _run_part()
    files = [os.environ.pop(name) for name in FILES_TO_EMPTY.values() if name in os.environ]
    job, rank, folders = os.environ["TASKYARD_JOB_ID"], os.environ["TASKYARD_RANK"], relay.folders_of_job()
    if rank == "0":
        for path in filter(os.path.isfile, files):  # here, or a node that starts late would erase the script's output
            os.truncate(path, 0)
        _become_script(words[0], words[1:], folders)
    (folder := Path(folders + rank)).mkdir(0o700)
    try:
        os.chdir(folder)  # so that it stays this folder, whatever others may do to the directory around it
        _serve(_watch_for_end(f"{job}.0"))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _become_script(path: str, arguments: list[str], folders: str) -> NoReturn:
    """Remove the line that `sbatch` put in front of the script, and replace this process with the script."""
    text = Path(path).read_bytes().partition(b"\n")[2]
    Path(path).write_bytes(text)
    script = ScriptFile()
    script.path = os.fsencode(path)
    command = [*map(os.fsdecode, script.command(text)), *arguments]
    processes.restore_signals()
    os.execvpe(command[0], command, os.environ | {relay.FOLDERS_VARIABLE: folders})


def _watch_for_end(script_task: str) -> threading.Event:
    """Return an event that is set once the script's task has ended.

    Signals are meant for the script and its steps, so from here on this process survives them.
    """
    caught: set[int] = set()
    for number in processes.PASSED_ON:
        signal.signal(number, lambda number, _: caught.add(number))
    ended, client = threading.Event(), Client(revive=False)

    def has_ended() -> bool:
        try:
            progress = client.wait(script_task, _ASK_SECONDS)
        except Unavailable:  # the script runs on, however long the server is away
            return False
        return progress.finished or (signal.SIGTERM in caught and State.RUNNING not in progress.counts)  # to run again

    def watch() -> None:
        try:
            while not has_ended():
                pass
        finally:
            ended.set()

    threading.Thread(target=watch, daemon=True).start()
    return ended


def _serve(ended: threading.Event) -> None:
    """Until the script ends, start the parts that appear in this folder, pass on signals, and report exits."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    while not ended.wait(relay.POLL_SECONDS):
        for name in sorted(os.listdir()):
            match name.split("."):
                case [step, "part"]:
                    with open(f"{step}.out", "ab") as out, open(f"{step}.err", "ab") as err:
                        running[step] = subprocess.Popen(
                            [sys.argv[0]], stdin=subprocess.PIPE, stdout=out, stderr=err, process_group=0
                        )
                    arguments = running[step], step, _read_and_delete(name)
                    threading.Thread(target=_feed, args=arguments, daemon=True).start()
                case [step, "signal", number] if step in running:
                    _signal_part(running[step].pid, int(number))
                    os.unlink(name)
        for step in [step for step, process in running.items() if process.poll() is not None]:
            relay.publish(Path(f"{step}.status"), b"%d" % running.pop(step).returncode)


def _signal_part(pid: int, number: int) -> None:
    """Send a signal to the process group of a step's part on this node.

    A part passes signals on to its tasks, which have sessions of their own. It cannot do so with KILL, so that goes to
    its whole tree. The tree is stopped first, or a task could take the death of another for the end of its input.
    """
    if number == signal.SIGKILL:
        find = partial(tree.with_descendants, [pid])
        tree.freeze(find)
        tree.send(find(), number)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _read_and_delete(name: str) -> bytes:
    content = Path(name).read_bytes()
    os.unlink(name)
    return content


def _feed(process: "subprocess.Popen[bytes]", step: str, part: bytes) -> None:
    """Write the part to its process as one line, followed by the step's input if the part has the first task."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin as pipe, _killing_on_error(process):
        data, has_input = part + b"\n", json.loads(part)["position"] == 0
        for number in count():
            pipe.write(data)
            pipe.flush()
            while has_input and process.returncode is None and f"{step}.in.{number}" not in os.listdir():
                time.sleep(relay.POLL_SECONDS)
            if not (has_input and (data := _read_and_delete(f"{step}.in.{number}"))):
                return


@contextmanager
def _killing_on_error(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Kill a step whose input cannot be read, since it would take what it has got so far for all of it."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and process.returncode is None:
            relay.tell_input_is_lost(error)
            _signal_part(process.pid, signal.SIGKILL)


def _run_part() -> int:
    """Read a part from standard input, take on the directory and limits of its `srun`, and run its processes."""
    with open(0, "rb", buffering=0, closefd=False) as unbuffered:  # what follows the line is the task's to read
        part = relay.Part(**json.loads(unbuffered.readline()))
    os.chdir(part.directory)
    os.umask(part.umask)
    for kind, soft in part.limits:
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (soft if hard == resource.RLIM_INFINITY or 0 <= soft < hard else hard, hard))
    part.variables |= {name: value for name, value in os.environ.items() if name.startswith(_OF_THIS_NODE)}
    return processes.run(part, steps.environments(part), part.given, [])


def _run_visit(visit: relay.Visit) -> int:
    """Start a step for an `srun` that is outside the job, as the job's script would."""
    given = visit.given
    os.environ.pop(MARK_VARIABLE, None)  # the job of an `srun` has it
    if not visit.has_jobs_tasks:
        os.environ.pop("SLURM_NTASKS", None)
    if rank := os.environ.get("TASKYARD_RANK"):
        os.environ["SLURM_NODEID"] = rank
        if SCRIPT_VARIABLE in os.environ and "pty" not in given:
            os.environ[relay.FOLDERS_VARIABLE] = relay.folders_of_job()
        elif given.get("nodes", "1") != "1" and "pty" not in given:
            raise unsupported("a further step on several nodes, in the job of an `srun`", "Use salloc or sbatch.")
        else:
            given |= {"nodes": "1", "relative": rank}
    if visit.path:
        os.environ["PATH"] = visit.path
    if os.path.isdir(visit.directory):
        os.chdir(visit.directory)
        os.environ["PWD"] = visit.directory
    elif visit.directory and "quiet" not in given:
        tell("srun", f"the job's node has no {quoted(visit.directory)}, so the step runs in {quoted(os.getcwd())}")
    return steps.run(given, visit.command)
