"""Runs one contestant in a new network namespace. For each line `WORK COUNT` on stdin, it prints the seconds."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module

from benchmarks.measuring import WrongOutcome, expect
from benchmarks.peers import engines, shells
from benchmarks.peers.ways import Ways, square

SLEEP_SECONDS = 0.1
SET_UPS: dict[str, Callable[[int, str], AbstractContextManager[Ways]]] = {
    "Taskyard": engines.taskyard,
    "xargs": shells.xargs,
    "parallel": shells.parallel,
    "task-spooler": shells.task_spooler,
    "HyperQueue": engines.hyperqueue,
    "Ray": engines.ray,
    "Dask": engines.dask,
    "ProcessPool": engines.process_pool,
    "ProcessPool-chunked": engines.chunked_pool,
}
_VARIANTS = {"Taskyard-remote": engines.remote_taskyard}


def _seconds(work: Callable[[], object], wanted: object, what: str) -> float:
    began = time.perf_counter()
    found = work()
    seconds = time.perf_counter() - began
    expect(found == wanted, True, f"{what} are right ({str(found)[:80]})")
    return seconds


def measure(ways: Ways, work: str, count: int) -> float:
    commands, map_squares, call = ways.commands, ways.map, ways.call
    if work == "map" and map_squares:
        return _seconds(lambda: list(map_squares(count)), list(map(square, range(count))), "the squares")
    if work in ("call", "first") and call:
        return statistics.median(_seconds(lambda n=n: call(n), square(n), "the squares") for n in range(2, count + 2))
    if work in ("true", "sleep", "first") and commands:
        command = ["sleep", str(SLEEP_SECONDS)] if work == "sleep" else ["true"]
        return _seconds(lambda: commands(command, count), count, "the commands that succeeded")
    if work.startswith("print") and (lines := ways.lines):
        options, numbers = work.split(",")[1:], sorted(map(str, range(1, count + 1)))
        return _seconds(lambda: sorted(lines(count, options).splitlines()), numbers, "the lines")
    if ways.calls and (work == "peak" or ":" in work):
        from benchmarks.peers import values  # not before, since numpy would count towards the first result

        return values.peak_megabytes() if work == "peak" else values.seconds_of(ways.calls, work, count)
    raise WrongOutcome(f"it cannot do {work}")


def _bring_up_loopback() -> None:
    """In a new namespace nothing is up, not even loopback."""
    up = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    expect(up.split(), [], "nothing was started, since this is no new network namespace. The interfaces that are up")
    subprocess.check_call(["ip", "link", "set", "lo", "up"])


def main(name: str, slots: int, folder: str) -> None:
    _bring_up_loopback()
    set_ups = SET_UPS | _VARIANTS
    if name not in set_ups:  # what this imports must not be there before a cold start
        set_ups = import_module("benchmarks.serving").SET_UPS
    # The contestant and its children get neither of the two pipes.
    with open(os.dup(0)) as orders, open(os.dup(1), "w", buffering=1) as answers, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        began = time.perf_counter()
        with set_ups[name](slots, folder) as ways:
            for work, count in map(str.split, orders):
                seconds = measure(ways, work, int(count))
                since_start = time.perf_counter() - began - ways.uncounted_seconds
                print(since_start if work == "first" else seconds, file=answers)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
