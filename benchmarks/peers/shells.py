"""The peers that are used from a shell. Each is given its slots, and a folder of its own."""

import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.measuring import timed
from benchmarks.peers.ways import Ways, succeeds


def _through(pipe: str, command: list[str], count: int) -> int:
    """Both exit with 0 only if every command did."""
    return count * succeeds(["sh", "-c", f"seq {count} | {pipe} {shlex.join(command)}"])


@contextmanager
def xargs(slots: int, folder: str) -> Iterator[Ways]:
    pipe = f"xargs -P{slots} -I{{}}"
    yield Ways(
        commands=partial(_through, pipe),
        lines=lambda count, _: timed(["sh", "-c", f"seq {count} | {pipe} echo {{}}"], dict(os.environ))[1],
    )


@contextmanager
def parallel(slots: int, folder: str) -> Iterator[Ways]:
    """With --ungroup, which its manual advises for speed, and with the quickest shell."""
    os.environ.update(PARALLEL_HOME=folder, PARALLEL_SHELL="/bin/sh")
    yield Ways(commands=partial(_through, f"parallel --ungroup -j{slots} -N0"))


@contextmanager
def task_spooler(slots: int, folder: str) -> Iterator[Ways]:
    def jobs() -> list[list[str]]:
        return [line.split() for line in subprocess.check_output(["tsp", "-l"], text=True).splitlines()[1:]]

    def commands(command: list[str], count: int) -> int:
        succeeds(["sh", "-c", f"for _ in $(seq {count}); do tsp -n {shlex.join(command)}; done >/dev/null; tsp -w"])
        while any(job[1] != "finished" for job in jobs()):
            time.sleep(0.005)
        succeeded = sum(job[3] == "0" for job in jobs())
        succeeds(["tsp", "-C"])
        return succeeded

    os.environ.update(TS_SOCKET=f"{folder}/socket", TS_SLOTS=str(slots), TS_MAXFINISHED="1000000", TMPDIR=folder)
    try:
        yield Ways(commands=commands)
    finally:
        succeeds(["tsp", "-K"])  # the server at that socket, and no other
