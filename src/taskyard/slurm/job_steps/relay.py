"""The part of a step that runs on another node, as `srun` sees it. The other end is `node.py`.

They meet in a private folder in the job's directory, which Slurm's scripts expect all nodes to share. For step 3,
`srun` writes `3.part`, `3.signal.N` and the pieces of its input, `3.in.N`, and the node `3.out`, `3.err` and at last
`3.status`. Files are found by listing and opened for each read, which is when NFS looks at them afresh.
"""

import errno
import json
import os
import re
import select
import signal
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.slurm.options import Given, tell

FOLDERS_VARIABLE = "TASKYARD_SCRIPT_NODES"  # with a node's rank added, the path of its folder
VISIT_VARIABLE = "TASKYARD_SCRIPT_VISIT"  # a `Visit` in JSON
POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 60.0
_READ_BYTES = 1024 * 1024
_MOST_PIECES = 32  # of input that the node has yet to take


class Part(msgspec.Struct, kw_only=True):
    """Everything that a node needs to start its share of a step's processes."""

    commands: list[list[str]]  # one for each of its tasks
    given: Given  # the options of `srun`
    variables: dict[str, str]  # the environment of `srun`, with the step's SLURM_ variables
    directory: str
    position: int  # of this node among the step's nodes
    counts: list[int]  # of the tasks on each of those nodes
    exchange: str  # the folder in which the nodes meet for MPI
    threads: int  # for OMP_NUM_THREADS
    gpus: list[int] | None  # positions among the GPUs that the job has on the node; None for all
    gpus_each: int  # for each process; 0 if --gpus-per-task is not given
    umask: int
    limits: list[tuple[int, int]]  # each resource's number, and its soft limit

    @property
    def ranks(self) -> range:
        """The ranks of this node's tasks."""
        return range(sum(self.counts[: self.position]), sum(self.counts[: self.position + 1]))


class Visit(NamedTuple):
    """A step that an `srun` outside the job asks for. The directory and the PATH are empty to keep the job's."""

    command: list[str]
    given: Given
    directory: str
    path: str
    has_jobs_tasks: bool  # its default is the job's number of tasks, as under `salloc`, and not one per node


def folders_of_job() -> str:
    """Return what FOLDERS_VARIABLE holds in this attempt of a multi-node job. Call it in the job's directory."""
    job, attempt, port = (os.environ.get(name) for name in ("TASKYARD_JOB_ID", "TASKYARD_ATTEMPT", "PET_MASTER_PORT"))
    return os.path.abspath(f".slurm-{job}-{attempt}-{port}-")


def publish(path: Path, content: bytes) -> None:
    """Write a file atomically. Unlike `home.replace_file` it does not sync, since no file here outlasts its step."""
    (new := path.with_name(path.name + ".new")).write_bytes(content)
    new.replace(path)


def tell_input_is_lost(error: OSError) -> None:
    """Tell the user that a step is killed because its input cannot be passed on."""
    tell("srun", f"error: cannot pass on the input, so the step is killed: {error.strerror}")


class Remote:
    """A handle on a step's part on another node. Like `subprocess.Popen`, it has `poll` and `returncode`."""

    def __init__(self, folder: str, host: str, part: Part) -> None:
        self._folder, self._host, self._part = Path(folder), host, part
        self._step = part.variables["SLURM_STEP_ID"]
        self.variables = part.variables
        # Where the tasks of several nodes have one file, `srun` alone writes it.
        self.shared_files = {
            option: pattern
            for option in ("output", "error")
            if (pattern := part.given.get(option)) is not None and not re.search(r"%[0-9]*[tnN]", pattern)
        }
        self._targets = (1, 2)  # the descriptors that its stdout and stderr are copied to
        self._copied = [0, 0]  # how many bytes of each have been copied
        self._looked_at = 0.0  # the last poll, by the monotonic clock
        self.returncode: int | None = None

    def await_node(self) -> None:
        """Wait until the node has made its folder, and check that this account owns the folder."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._folder.name not in os.listdir(self._folder.parent):
            if time.monotonic() > deadline:
                raise TaskyardError(f"node {self._host} does not see {self._folder.parent}. Use a shared directory.")
            time.sleep(POLL_SECONDS)
        if self._folder.lstat().st_uid != os.geteuid():
            raise TaskyardError(f"node {self._host} runs this job under another account. Keep it to workers of one.")

    def start(self, targets: tuple[int, int]) -> None:
        """Ask the node to start the part, whose stdout and stderr will be copied to these descriptors."""
        self._targets = targets
        given = {name: value for name, value in self._part.given.items() if name not in self.shared_files}
        if "error" in self.shared_files and "output" in given:
            given["error"] = "/dev/stderr"
        # The standard library's JSON keeps bytes that are not UTF-8.
        publish(self._file("part"), json.dumps(msgspec.structs.asdict(self._part) | {"given": given}).encode())
        if self._part.position == 0:
            threading.Thread(target=self._pass_input, daemon=True).start()

    def _pass_input(self) -> None:
        """Relay standard input to the node, in numbered files. An empty one is the end, and the node deletes each."""
        try:
            for number in count():
                while f"{self._step}.in.{number - _MOST_PIECES}" in os.listdir(self._folder):
                    time.sleep(POLL_SECONDS)
                publish(self._file(f"in.{number}"), data := _read_input())
                if not data or self.returncode is not None:
                    return
        except OSError as error:
            if self.returncode is None:  # or else the step would wait for ever, or take part of its input for all
                tell_input_is_lost(error)
                self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        """Ask the node to send this signal to the part."""
        with suppress(FileNotFoundError):
            self._file(f"signal.{number}").touch()

    def poll(self) -> int | None:
        """Copy any new output, and return the part's exit status, or None while it runs."""
        if time.monotonic() < self._looked_at + POLL_SECONDS:
            return None
        self._looked_at = time.monotonic()
        files = [path for path in self._folder.iterdir() if path.name.startswith(f"{self._step}.")]
        ended = self._file("status") in files
        for stream, path in enumerate(map(self._file, ("out", "err"))):
            if path in files:
                self._copy(path, stream)
        if ended:
            self.returncode = int(self._file("status").read_text("ascii"))
            for path in files:
                path.unlink(missing_ok=True)
        return self.returncode

    def _copy(self, path: Path, stream: int) -> None:
        """Copy what has been added to an output file since the last call."""
        with path.open("rb") as source, open(self._targets[stream], "wb", closefd=False) as target:
            source.seek(self._copied[stream])
            while data := source.read(_READ_BYTES):
                target.write(data)
            self._copied[stream] = source.tell()

    def _file(self, kind: str) -> Path:
        """Return the path of this step's file of one kind, such as `out`, in the node's folder."""
        return self._folder / f"{self._step}.{kind}"


def _read_input() -> bytes:
    """Read the next piece of standard input. One that is closed, or a terminal that has gone, counts as ended."""
    try:
        select.select([0], [], [])  # another program may have made it non-blocking
        return os.read(0, _READ_BYTES)
    except OSError as error:
        if error.errno in (errno.EBADF, errno.EIO):
            return b""
        raise
