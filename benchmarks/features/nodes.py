"""Jobs whose tasks start together on several workers."""

from collections.abc import Iterator

from benchmarks.features.ratios import overhead
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running


def nodes(plan: Plan) -> Iterator[Result]:
    """`run --nodes`, against an array of as many tasks."""
    count = max(plan.size(4), 2)
    with running(plan.disk, "--no-worker") as server, server.workers(count, "--cpus", "1", "--host", "localhost"):

        def sample(variable: str, *options: str) -> float:
            seconds, output = server.cli("run", *options, "--", "printenv", variable)
            expect(sorted(map(int, output.split())), list(range(count)), f"the values of {variable}")
            return seconds

        yield overhead(
            plan,
            f"`run --nodes {count}`: time over an array of {count} tasks",
            1.5,
            lambda: sample("TASKYARD_RANK", "--nodes", str(count)),
            lambda: sample("TASKYARD_INDEX", "--array", f"0-{count - 1}"),
        )
