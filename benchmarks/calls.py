"""Python calls, against `ProcessPoolExecutor` and Ray."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import taskyard
from benchmarks.measuring import Plan, Result, WrongOutcome, expect, medians, ms
from benchmarks.servers import running

_CHUNK_SIZES = (64, 256, 1024, 4096)


def square(number: int) -> int:
    return number * number


def _by_map(pool: Executor, count: int, chunksize: int = 1) -> list[int]:
    return list(pool.map(square, range(count), chunksize=chunksize))


def _by_submit(pool: Executor, count: int) -> list[int]:
    return [future.result() for future in [pool.submit(square, number) for number in range(count)]]


def _rate(way: Callable[[Executor, int], list[int]], pool: Executor, count: int) -> float:
    began = time.perf_counter()
    results = way(pool, count)
    seconds = time.perf_counter() - began
    expect(results == [number * number for number in range(count)], True, "the results are the squares, in order")
    return count / seconds


def calls(plan: Plan) -> Iterator[Result]:
    """Tiny Python calls by `map` and by `submit`, against ProcessPoolExecutor."""
    count = plan.size(15_000)
    with running(plan.disk) as server, ProcessPoolExecutor(2) as standard:
        _by_map(standard, 2)  # it forks here, before the other executor has threads
        with taskyard.Executor(client=server.client) as pool:
            ways = [(way, each) for each in (pool, standard) for way in (_by_map, _by_submit)]
            ways += [(partial(_by_map, chunksize=size), standard) for size in _CHUNK_SIZES]
            rates = medians(plan.repeats, *(partial(_rate, way, each, count) for way, each in ways))
    our_map, our_submit, their_map, their_submit, *chunked = rates
    best, size = max(zip(chunked, _CHUNK_SIZES, strict=True))
    limit = f"with its best `chunksize`, {size}, it does {best:,.0f}"
    work = f"`map` of {count:,} tiny calls: rate over `ProcessPoolExecutor(2).map`"
    yield Result(
        work, our_map / their_map, "at least", 3, "x", f"{our_map:,.0f} and {their_map:,.0f} a second; {limit}"
    )
    theirs = max(their_map, their_submit)
    work = f"{count:,} `submit` calls, then all results: rate over the quicker of that pool's `submit` and `map`"
    yield Result(work, our_submit / theirs, "at least", 1.5, "x", f"{our_submit:,.0f} and {theirs:,.0f} a second")


def round_trip(plan: Plan) -> Iterator[Result]:
    """One Python call and its result, against Ray."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise WrongOutcome("Ray was not started: it runs only in a network namespace. Install util-linux and iproute2.")
    if (tried := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        raise WrongOutcome(
            f"Ray was not started: no network namespace could be made ({tried.stderr.strip()})."
            " Run this as root, or allow user namespaces."
        )
    arguments = map(str, (plan.size(200), plan.repeats, plan.disk))
    done = subprocess.run(
        [*unshare, sys.executable, "-m", "benchmarks.beside_ray", *arguments],
        cwd=Path(__file__).parent.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    expect(done.returncode, 0, f"the exit status of the run beside Ray ({done.stderr.strip()[-500:]})")
    ours, ray, standard = map(float, done.stdout.splitlines()[-1].split())
    behind = f"{ms(ours)} and {ms(ray)}; `ProcessPoolExecutor` takes {ms(standard)}"
    yield Result("one call and its result: median time over Ray's", ours / ray, "at most", 1, "x", behind)


def _servers_peak_mib(plan: Plan, count: int) -> float:
    with running(plan.disk) as server, taskyard.Executor(client=server.client) as pool:
        _rate(_by_map, pool, count)
        status = Path(f"/proc/{server.process().pid}/status").read_text()
    return int(re.findall(r"^VmHWM:\s+(\d+)", status, re.MULTILINE)[0]) / 1024


def map_memory(plan: Plan) -> Iterator[Result]:
    """The server's memory under a huge `map`, against one a tenth as long."""
    few, many = plan.size(100_000), plan.size(1_000_000)
    small, large = _servers_peak_mib(plan, few), _servers_peak_mib(plan, many)
    work = f"`map` of {many:,} calls over {few:,}: the server's peak memory"
    yield Result(work, large / small, "at most", 1.5, "x", f"{large:.1f} MiB and {small:.1f} MiB")
