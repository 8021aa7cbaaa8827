"""Share a job's CPUs and GPUs among its steps.

Each CPU and GPU is one byte of a file beside the job's script, which a step locks to use it. The locks last through
exec, and until the process ends.
"""

import fcntl
import os
import time
from contextlib import suppress
from typing import NamedTuple

_GATE, _FIRST_GPU, _FIRST_CPU, _BYTES_OF_A_NODE = 0, 1, 1024, 2**32  # byte offsets in the lock file
_POLL_SECONDS = 0.05


class Amounts(NamedTuple):
    """A number of whole CPUs and GPUs on one node."""

    cpus: int
    gpus: int


def open_locks(script: str) -> int:
    """Open the lock file beside the job's script, and return a descriptor that survives exec."""
    file = os.open(os.path.join(os.path.dirname(script), "steps"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    os.set_inheritable(file, True)
    return file


def next_step(file: int) -> int:
    """Return a new step id, counted from 0, by appending a byte to the lock file."""
    os.write(file, b".")
    return os.lseek(file, 0, os.SEEK_CUR) - 1


def take(file: int, nodes: list[int], count: int, wanted: Amounts, per_node: Amounts) -> dict[int, list[int]]:
    """Wait until `count` of these nodes have the wanted resources free, and lock them.

    Return the positions of the GPUs that the step gets, by node.
    """
    granted: dict[int, list[int]] = {}
    fcntl.lockf(file, fcntl.LOCK_EX, 1, _GATE)  # one at a time, or two could each get half of what they need
    while True:
        for node in (node for node in nodes if node not in granted):
            start = node * _BYTES_OF_A_NODE
            cpus = _lock(file, start + _FIRST_CPU, per_node.cpus, wanted.cpus)
            gpus = _lock(file, start + _FIRST_GPU, per_node.gpus, wanted.gpus)
            if (len(cpus), len(gpus)) == wanted:
                granted[node] = gpus
            else:
                fcntl.lockf(file, fcntl.LOCK_UN, _BYTES_OF_A_NODE - _FIRST_GPU, start + _FIRST_GPU)
            if len(granted) == count:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, _GATE)
                return granted
        time.sleep(_POLL_SECONDS)


def _lock(file: int, first: int, size: int, wanted: int) -> list[int]:
    """Lock up to `wanted` of the `size` bytes from `first` on, without waiting. Return their offsets from `first`."""
    held: list[int] = []
    for at in range(size):
        if len(held) < wanted:
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + at)
                held.append(at)
    return held
