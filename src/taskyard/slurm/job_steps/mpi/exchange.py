"""Carry PMI's barriers between the nodes of a step, through a private folder that they share.

At barrier 2, node 1 writes what its ranks have published to `2.1`, and waits for the others' files. A node that gives
up on the world writes `failed.1`, and one whose tasks have ended writes `left.1`. The last to leave removes the folder.
The ranks' own messages never pass through here.
"""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from taskyard.model.errors import TaskyardError
from taskyard.slurm.job_steps.relay import FOLDERS_VARIABLE, Part, publish
from taskyard.slurm.options import tell

_BARRIER_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 60.0


class Broken(Exception):
    """The world cannot go on, so the step ends with this status. The text is empty if another node has said why."""

    def __init__(self, text: str, status: int = 1) -> None:
        super().__init__(text)
        self.status = status


class Exchange:
    """One node's access to the shared folder, through which it passes barriers and reports its end."""

    def __init__(self, part: Part) -> None:
        self._folder, self._position, self._nodes = Path(part.exchange), part.position, len(part.counts)
        # In a script's job the nodes are known to share files, so even one whose tasks never use MPI can say when it
        # leaves. In the job of an `srun` the folder is made only for MPI, since other programs need no shared files.
        if FOLDERS_VARIABLE in part.variables:
            self._folder.mkdir(0o700, exist_ok=True)
        self._barriers = 0  # how many this node has entered
        self._is_waiting = False  # whether it still waits in the last of them
        self._next_look = 0.0  # when to list the folder again, by the monotonic clock
        self._complain_at: float | None = None  # when to say that a node is late for the first barrier

    def enter(self, published: dict[str, str]) -> None:
        """Enter the next barrier, with the keys and values that this node's ranks have published since the last."""
        if not self._barriers:
            self._folder.mkdir(0o700, exist_ok=True)
            if not self._is_ours():
                raise TaskyardError(f"{self._folder} belongs to another account. Keep the job to workers of one.")
            self._complain_at = time.monotonic() + _PATIENCE_SECONDS
        self._barriers += 1
        self._is_waiting, self._next_look = True, 0.0
        publish(self._folder / f"{self._barriers}.{self._position}", json.dumps(published).encode())

    def poll(self) -> dict[str, str] | None:
        """Return what all nodes have published, once they are all in the barrier. Raise Broken if one never will be."""
        if not self._barriers or (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + (_BARRIER_POLL_SECONDS if self._is_waiting else _IDLE_POLL_SECONDS)
        names, nodes = set(os.listdir(self._folder)), range(self._nodes)
        for node in nodes:
            if f"failed.{node}" in names:
                raise Broken("", int((self._folder / f"failed.{node}").read_bytes()))
        if not self._is_waiting:
            return None
        if late := [node for node in nodes if f"{self._barriers}.{node}" not in names]:
            if gone := [node for node in late if f"left.{node}" in names]:
                raise Broken(f"the tasks on node {gone[0]} of the step have ended, and the others wait for them in MPI")
            if self._complain_at and now > self._complain_at:
                self._complain_at = None
                tell("srun", f"MPI still waits for node {late[0]} of the step, which must share {self._folder.parent}")
            return None
        self._is_waiting, self._complain_at = False, None
        files = (self._folder / f"{self._barriers}.{node}" for node in nodes)
        return {key: value for file in files for key, value in json.loads(file.read_bytes()).items()}

    def fail(self, status: int) -> None:
        """Have the other nodes stop their tasks, and end with this status."""
        with suppress(OSError):
            if self._is_ours():
                publish(self._folder / f"failed.{self._position}", b"%d" % status)

    def leave(self) -> None:
        """Say that this node's tasks have ended."""
        with suppress(OSError):  # there may be no folder, if no task has used MPI
            if self._is_ours():
                (self._folder / f"left.{self._position}").touch()
                if sum(name.startswith("left.") for name in os.listdir(self._folder)) == self._nodes:
                    shutil.rmtree(self._folder)

    def _is_ours(self) -> bool:
        """Return whether this account made the folder."""
        return self._folder.lstat().st_uid == os.geteuid()
