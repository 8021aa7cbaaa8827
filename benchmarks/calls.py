"""Python calls: the rate of single submissions, and the server's memory."""

import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import taskyard
from benchmarks.measuring import Plan, Result, expect, medians
from benchmarks.peers.ways import square
from benchmarks.servers import running


def _by_map(pool: Executor, count: int) -> list[int]:
    return list(pool.map(square, range(count)))


def _by_submit(pool: Executor, count: int) -> list[int]:
    return [future.result() for future in [pool.submit(square, number) for number in range(count)]]


def _rate(way: Callable[[Executor, int], list[int]], pool: Executor, count: int) -> float:
    began = time.perf_counter()
    results = way(pool, count)
    seconds = time.perf_counter() - began
    expect(results == [number * number for number in range(count)], True, "the results are the squares, in order")
    return count / seconds


def submit_rate(plan: Plan) -> Iterator[Result]:
    """Tiny Python calls by `submit`, against ProcessPoolExecutor."""
    count = plan.size(15_000)
    with running(plan.disk) as server, ProcessPoolExecutor(2) as standard:
        _by_map(standard, 2)  # it forks here, before the other executor has threads
        with taskyard.Executor(client=server.client) as pool:
            ways = (_by_submit, pool), (_by_submit, standard), (_by_map, standard)
            ours, *both = medians(plan.repeats, *(partial(_rate, way, each, count) for way, each in ways))
    work = f"{count:,} `submit` calls, then all results: over the quicker of ProcessPool's `submit` and `map`"
    yield Result(work, ours / max(both), "at least", 1.5, "x", f"{ours:,.0f} and {max(both):,.0f} a second")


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
