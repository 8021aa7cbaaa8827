"""The program that each task of a multi-node script starts as.

The task on the first node becomes the script. The others wait for the script's steps, and run their parts of them.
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
from itertools import count
from pathlib import Path
from typing import NoReturn

from taskyard.client import Client
from taskyard.model.errors import Unavailable
from taskyard.model.states import State
from taskyard.slurm.job_steps import processes, relay, steps
from taskyard.slurm.options import tell
from taskyard.slurm.variables import FILES_TO_EMPTY
from taskyard.worker.keeper.script import ScriptFile

_OF_THIS_NODE = ("TASKYARD_", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURMD_NODENAME", "HOSTNAME", "PET_NODE_RANK")
_ASK_SECONDS = 2.0


def node(words: list[str]) -> int:
    """Run as one node of a job, given the script and its arguments. With no arguments, run one part of a step."""
    if not words:
        return _run_part()
    files = [os.environ.pop(name) for name in FILES_TO_EMPTY.values() if name in os.environ]
    job, attempt, rank = (os.environ[f"TASKYARD_{name}"] for name in ("JOB_ID", "ATTEMPT", "RANK"))
    folders = os.path.abspath(f".slurm-{job}-{attempt}-{os.environ['MASTER_PORT']}-")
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
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(running[step].pid, int(number))
                    os.unlink(name)
        for step in [step for step, process in running.items() if process.poll() is not None]:
            relay.publish(Path(f"{step}.status"), b"%d" % running.pop(step).returncode)


def _read_and_delete(name: str) -> bytes:
    content = Path(name).read_bytes()
    os.unlink(name)
    return content


def _feed(process: "subprocess.Popen[bytes]", step: str, part: bytes) -> None:
    """Write the part to its process as one line, followed by the step's input if the part has the first task."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin as pipe, _killing_on_error(process):
        data, has_input = part + b"\n", json.loads(part)["ranks"][0] == 0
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
            tell("srun", f"error: cannot pass on the input, so the step is killed: {error.strerror}")
            os.killpg(process.pid, signal.SIGKILL)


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
    return processes.run(part.command, steps.environments(part), part.given, [])
