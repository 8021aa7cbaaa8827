"""Graphs of Python calls that pass futures: how their cost grows with their size."""

import operator
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import taskyard
from benchmarks.measuring import Plan, Result, expect, medians, ms
from benchmarks.servers import running

_WIDTH = 1000  # of the layers of a mesh


def _tree(pool: Any, count: int) -> None:
    """Sum numbers in pairs, with about `count` calls."""
    leaves = max(count // 2, 1)
    level: list[Future[int]] = [pool.submit(abs, number) for number in range(leaves)]
    while len(level) > 1:
        odd = level[-1:] * (len(level) % 2)
        level = [pool.submit(operator.add, *level[at : at + 2]) for at in range(0, len(level) - 1, 2)] + odd
    expect(level[0].result(), sum(range(leaves)), "the sum")


def _mesh(pool: Any, count: int) -> None:
    """Make layers in which each call takes two neighbours of the layer before, and then gather the last layer."""
    width = min(_WIDTH, count)
    level: list[Future[int]] = [pool.submit(abs, number) for number in range(width)]
    wanted = list(range(width))
    for _ in range(count // width - 1):
        level = [pool.submit(max, level[at - 1], level[at]) for at in range(width)]
        wanted = [max(wanted[at - 1], wanted[at]) for at in range(width)]
    expect(pool.submit(list, level).result(), wanted, "the last layer")


def graph_size(plan: Plan) -> Iterator[Result]:
    """A graph of calls that take each other's futures, against one a tenth as large."""
    few, many = plan.size(10_000), plan.size(100_000)
    with running(plan.disk) as server, taskyard.Executor(client=server.client) as pool:

        def seconds_of(shape: Callable[[Any, int], None], count: int) -> float:
            began = time.perf_counter()
            shape(pool, count)
            return time.perf_counter() - began

        for name, shape in (("tree", _tree), ("mesh", _mesh)):
            repeats = min(plan.repeats, 3)
            small, large = medians(repeats, partial(seconds_of, shape, few), partial(seconds_of, shape, many))
            work = f"a {name} of {many:,} calls that pass futures over one of {few:,}: time"
            yield Result(work, large / small, "at most", 15, "x", f"{ms(large)} and {ms(small)}")
