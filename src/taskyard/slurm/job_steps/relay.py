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

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.slurm.options import Given, tell

FOLDERS_VARIABLE = "TASKYARD_SCRIPT_NODES"  # with a node's rank added, the path of its folder
POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 60.0
_READ_BYTES = 1024 * 1024
_MOST_PIECES = 32  # of input that the node has yet to take


class Part(msgspec.Struct, kw_only=True):
    """The processes of a step on one node."""

    command: list[str]
    given: Given
    variables: dict[str, str]  # those of `srun`, and of the step
    directory: str
    position: int  # among the step's nodes
    ranks: tuple[int, int]  # the first, and the one after the last
    threads: int
    gpus: list[int] | None  # which of those that the job has there; None for all
    gpus_each: int
    umask: int
    limits: list[tuple[int, int]]  # each resource's number, and its soft limit


def publish(path: Path, content: bytes) -> None:
    """Whole, or not at all. Unlike `home.replace_file` it does not sync: no file here outlasts its step."""
    (new := path.with_name(path.name + ".new")).write_bytes(content)
    new.replace(path)


class Remote:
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
        self._targets, self._copied = (1, 2), [0, 0]
        self._looked_at = 0.0
        self.returncode: int | None = None

    def await_node(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._folder.name not in os.listdir(self._folder.parent):
            if time.monotonic() > deadline:
                raise TaskyardError(f"node {self._host} does not see {self._folder.parent}. Use a shared directory.")
            time.sleep(POLL_SECONDS)
        if self._folder.lstat().st_uid != os.geteuid():
            raise TaskyardError(f"node {self._host} runs this job under another account. Keep it to workers of one.")

    def start(self, targets: tuple[int, int]) -> None:
        self._targets = targets
        given = {name: value for name, value in self._part.given.items() if name not in self.shared_files}
        if "error" in self.shared_files and "output" in given:
            given["error"] = "/dev/stderr"
        # The standard library's JSON keeps bytes that are not UTF-8.
        publish(self._file("part"), json.dumps(msgspec.structs.asdict(self._part) | {"given": given}).encode())
        if self._part.ranks[0] == 0:
            threading.Thread(target=self._pass_input, daemon=True).start()

    def _pass_input(self) -> None:
        """An empty piece is the end. The node deletes each piece as it takes it."""
        try:
            for number in count():
                while f"{self._step}.in.{number - _MOST_PIECES}" in os.listdir(self._folder):
                    time.sleep(POLL_SECONDS)
                publish(self._file(f"in.{number}"), data := _read_input())
                if not data or self.returncode is not None:
                    return
        except OSError as error:
            if self.returncode is None:  # or else the step would wait for ever, or take part of its input for all
                tell("srun", f"error: cannot pass on the input, so the step is killed: {error.strerror}")
                self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        with suppress(FileNotFoundError):
            self._file(f"signal.{number}").touch()

    def poll(self) -> int | None:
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
        with path.open("rb") as source, open(self._targets[stream], "wb", closefd=False) as target:
            source.seek(self._copied[stream])
            while data := source.read(_READ_BYTES):
                target.write(data)
            self._copied[stream] = source.tell()

    def _file(self, kind: str) -> Path:
        return self._folder / f"{self._step}.{kind}"


def _read_input() -> bytes:
    """The next piece of standard input. One that is closed, or a terminal that has gone, counts as ended."""
    try:
        select.select([0], [], [])  # another program may have made it non-blocking
        return os.read(0, _READ_BYTES)
    except OSError as error:
        if error.errno in (errno.EBADF, errno.EIO):
            return b""
        raise
