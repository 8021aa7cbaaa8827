"""Jobs that each wait for the one before."""

import time
from collections.abc import Iterator

from benchmarks.features.ratios import growth, two_sizes
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running

_STAGES = 3


def chains(plan: Plan) -> Iterator[Result]:
    """Long chains of `--after`, and wide ones of `--after-each`."""
    with running(plan.disk) as server:

        def chain(jobs: int, tasks: int, option: str) -> float:
            """Time the submissions and the run. The first job is held until the whole chain waits for it."""
            began = time.perf_counter()
            first = last = server.submit(["true"], array=range(tasks), hold=True)
            for _ in range(jobs - 1):
                last = server.submit(["true"], array=range(tasks), **{option: last})
            first.release()
            expect(last.wait(), "succeeded", "the last job")
            seconds = time.perf_counter() - began
            server.expect_counts(f"{first.id}-{last.id}", succeeded=jobs * tasks)
            return seconds

        yield growth(plan, "a chain of {} jobs with `--after`", two_sizes(plan, 100), lambda n: chain(n, 1, "after"))
        work = f"{_STAGES} arrays of {{}} tasks with `--after-each`"
        yield growth(plan, work, two_sizes(plan, 200), lambda n: chain(_STAGES, n, "after_each"))
