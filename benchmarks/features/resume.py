"""Executors that keep their results, so that a program can pick up where it stopped."""

import time
import uuid
from collections.abc import Iterator

import taskyard
from benchmarks.features.ratios import growth, overhead, two_sizes
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running


def resume(plan: Plan) -> Iterator[Result]:
    """`Executor(resume=)` on its first run, and when it finds every result."""
    sizes = two_sizes(plan, 1000)

    def draw(number: int) -> tuple[int, str]:
        """Return a value that shows whether the call ran again."""
        return number, uuid.uuid4().hex

    with running(plan.disk) as server:

        def run(calls: int, name: str | None) -> tuple[float, list[tuple[int, str]]]:
            began = time.perf_counter()
            with taskyard.Executor(client=server.client, resume=name) as pool:
                results = list(pool.map(draw, range(calls)))
            seconds = time.perf_counter() - began
            expect([number for number, _ in results] == list(range(calls)), True, "the results are right")
            return seconds, results

        def first(calls: int) -> float:
            return run(calls, uuid.uuid4().hex)[0]

        def again(calls: int) -> float:
            seconds, results = run(calls, f"kept-{calls}")
            expect(results == kept[calls], True, "no call ran again")
            return seconds

        kept = {calls: run(calls, f"kept-{calls}")[1] for calls in sizes}
        yield growth(plan, "resuming {} finished calls", sizes, again)
        work = f"a first run of {sizes[1]:,} calls with `resume=`: time over a plain executor"
        yield overhead(plan, work, 2, lambda: first(sizes[1]), lambda: run(sizes[1], None)[0], short=False)
