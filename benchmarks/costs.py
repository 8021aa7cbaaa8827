"""Where the time of a short task goes, on a server with default settings: `make costs`."""

import mmap
import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit

import psutil
import xxhash

import taskyard
from benchmarks.measuring import timed, until
from benchmarks.peers import values
from benchmarks.peers.ways import Calls, square
from benchmarks.servers import TASKYARD, Server, running

_DISK = Path("/var/tmp")
_COMMANDS, _CALLS, _SLOTS, _ROUNDS = 20_000, 10_000, 64, 100
_LARGE_BYTES = 20_000_000
_OUTPUT_MEGABYTES = 1000
# The works of the races with values: a title, the work, and how many values are in one round.
_VALUE_WORKS = (
    ("an array of 10 KB, sent and returned", "echo:array:10000", 2000),
    ("an array of 100 KB, sent and returned", "echo:array:100000", 1000),
    ("an argument of 20 MB", f"arguments:array:{_LARGE_BYTES}", 20),
    ("a result of 20 MB", f"results:array:{_LARGE_BYTES}", 20),
    ("a pipeline of 20 MB", f"pipeline:array:{_LARGE_BYTES}", 16),
)
_VALUE_ROUNDS = 10


def _role(process: psutil.Process) -> str:
    """A keeper is a fork of its supervisor, which itself does next to nothing."""
    words = " ".join(process.cmdline())
    return next((role for role in ("runner", "agent") if f"worker.{role}" in words), "keepers")


def _cpu_seconds(server: Server) -> Counter[str]:
    first, *others = server.processes()
    seconds = Counter({"client": time.process_time(), "server": sum(first.cpu_times()[:2])})
    for process in others:
        user, system, *of_children, _ = process.cpu_times()
        seconds.update({_role(process): user + system, "the command itself": sum(of_children)})
    return seconds


def _report(server: Server, title: str, count: int, work: Callable[[int], object]) -> None:
    work(count // 10)
    _print_costs(title, count, *_measure(server, partial(work, count)))


def _measure(server: Server, work: Callable[[], object]) -> tuple[float, Counter[str]]:
    """Return the seconds that some work takes, and the CPU time of each role."""
    before, began = _cpu_seconds(server), time.perf_counter()
    work()
    return time.perf_counter() - began, _cpu_seconds(server) - before


def _print_costs(title: str, count: int, seconds: float, spent: Counter[str]) -> None:
    parts = ", ".join(f"{role} {each:.0f}" for role, cpu in spent.most_common() if (each := 1e6 * cpu / count) >= 1)
    print(f"{title}: {1e6 * seconds / count:.0f} µs pass. CPU time in µs: {parts}.")


def _report_values(server: Server, calls: Calls) -> None:
    for title, work, count in _VALUE_WORKS:
        rounds = [_measure(server, values.round_of(calls, work, count)[0]) for _ in range(1 + _VALUE_ROUNDS)][1:]
        spent = sum((spent for _, spent in rounds), Counter[str]())
        _print_costs(f"For {title}", count * _VALUE_ROUNDS, sum(seconds for seconds, _ in rounds), spent)


def _report_steps_of_a_value() -> None:
    """Time what is done to a large array, each step alone in one process. There are too many for the CPU's cache."""
    arrays = [values.make("array", _LARGE_BYTES, serial) for serial in range(20)]
    with tempfile.TemporaryFile(dir=_DISK) as file, mmap.mmap(-1, _LARGE_BYTES * len(arrays)) as memory:

        def copy(at: int) -> None:
            memory[at * _LARGE_BYTES : (at + 1) * _LARGE_BYTES] = arrays[at].data.cast("B")

        def map_and_check(at: int) -> None:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
                xxhash.xxh3_128_digest(memoryview(mapped)[at * _LARGE_BYTES : (at + 1) * _LARGE_BYTES])

        steps: dict[str, Callable[[int], object]] = {
            "making it": partial(values.make, "array", _LARGE_BYTES),
            "summing it": lambda at: values.read(arrays[at]),
            "copying it into shared memory that stays mapped": copy,
            "its checksum": lambda at: xxhash.xxh3_128_digest(arrays[at].data),
            "writing it over a file": lambda at: os.pwrite(file.fileno(), arrays[at].data, at * _LARGE_BYTES),
            "mapping the file and checking it": map_and_check,
        }
        for name, step in steps.items():
            samples = [timeit(partial(step, at), number=1) for at in [*range(len(arrays))] * 2][len(arrays) :]
            print(f"For an array of 20 MB, {name} takes {1e3 * statistics.median(samples):.1f} ms.")


def _sync_seconds() -> float:
    with tempfile.TemporaryFile(dir=_DISK) as file:
        samples = []
        for _ in range(500):
            began = time.perf_counter()
            os.pwrite(file.fileno(), bytes(16384), 0)
            os.fdatasync(file.fileno())
            samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def _report_sleeps(server: Server) -> None:
    server.cli("server", "restart", "--no-worker")
    with subprocess.Popen(
        [TASKYARD, "worker", "--name=wide", f"--cpus={_SLOTS}"], env=server.env, stderr=subprocess.DEVNULL
    ) as worker:
        try:
            until(lambda: [each.name for each in server.client.workers()] == ["wide"], "the worker")
            began = time.time()
            seconds, _ = server.cli("run", "--array", f"1-{_SLOTS * _ROUNDS}", "--", "sleep", "0.1")
        finally:
            worker.terminate()
    attempts = [task.attempts[0] for task in server.client.show("last", tasks=None).tasks]
    starts, ends = sorted(each.started_at for each in attempts), sorted(each.ended_at for each in attempts)
    held, gaps = sum(ends) - sum(starts), [start - end for end, start in zip(ends, starts[_SLOTS:], strict=False)]
    print(
        f"`sleep 0.1` on {_SLOTS} slots: the first starts after {1e3 * (starts[0] - began):.0f} ms, each holds its slot"
        f" for {1e3 * held / len(attempts):.1f} ms, and the next follows after {1e3 * statistics.median(gaps):.2f} ms."
        f" Slots hold a task for {held / _SLOTS / seconds:.1%} of the whole command."
    )


def _report_output(server: Server) -> None:
    """Report on a gigabyte of output. The client's share includes that of the `wc` which it writes to."""
    script = f'"$0" run -- head -c {_OUTPUT_MEGABYTES}MB /dev/zero | wc -c'
    for _ in range(2):  # the first round warms up
        server.cli("prune", "--older-than", "0s")
        before = sum(os.times()[2:4])
        seconds, spent = _measure(server, partial(timed, ["sh", "-c", script, TASKYARD], server.env))
        spent.update({"client": sum(os.times()[2:4]) - before})
    _print_costs("For each MB of output through `run`", _OUTPUT_MEGABYTES, seconds, spent)


def _report_plain_copies() -> None:
    """Report on the copies that output needs, made by `dd` alone: to a spool, to the server's file, and to a reader."""
    source, copy = f"head -c {_OUTPUT_MEGABYTES}MB /dev/zero", "dd bs=256K status=none"
    scripts = {
        "by `dd` alone": f"{source} | {copy} of=spool; {copy} if=spool | {copy} of=stored conv=fsync;"
        f" {copy} if=stored | {copy} | wc -c",
        "only written and synced": f"{copy} if=spool of=copy conv=fsync",
    }
    with tempfile.TemporaryDirectory(dir=_DISK) as folder:
        for title, script in scripts.items():
            os.sync()
            before = sum(os.times()[2:4])
            seconds, _ = timed(["sh", "-ec", f'cd "$0"; {script}', folder], dict(os.environ))
            spent = Counter({"all of it": sum(os.times()[2:4]) - before})
            _print_costs(f"For each MB of output, {title}", _OUTPUT_MEGABYTES, seconds, spent)


def _run(server: Server, command: list[str], count: int) -> None:
    server.cli("run", "--array", f"1-{count}", "--", *command)


def main() -> None:
    with running(_DISK) as server:
        _report(server, "For each `true`", _COMMANDS, partial(_run, server, ["true"]))
        _report(server, "For each `echo`", _COMMANDS, partial(_run, server, ["echo", "{}"]))
        _report_output(server)
    _report_plain_copies()
    with running(_DISK) as server:
        with taskyard.Executor(client=server.client) as pool:
            _report(server, "For a lone call", _CALLS, lambda n: [pool.submit(square, i).result() for i in range(n)])
            _report_values(server, Calls(pool.submit))
        _report_steps_of_a_value()
        print(f"A synced write of 16K takes {1e6 * _sync_seconds():.0f} µs.")
        _report_sleeps(server)


if __name__ == "__main__":
    main()
