"""Jobs that repeat with `--every`."""

import time
from collections.abc import Iterator

from benchmarks.features.ratios import growth, two_sizes
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running


def schedules(plan: Plan) -> Iterator[Result]:
    """Making and listing as many schedules as one user may have."""
    sizes = two_sizes(plan, 100)
    with running(plan.disk) as server:

        def make(count: int) -> float:
            for schedule in server.client.schedules():
                server.client.remove_schedule(schedule.id)
            began = time.perf_counter()
            for number in range(count):
                server.submit(["true"], name="yearly", every=f"{number % 60} 2 1 1 *")
            seconds = time.perf_counter() - began
            expect(len(server.client.schedules()), count, "the schedules")
            return seconds

        def show(count: int) -> float:
            make(count)
            seconds, table = server.cli("schedules")
            expect(table.count("yearly"), count, "the listed schedules")
            return seconds

        yield growth(plan, "{} submissions with `--every`", sizes, make)
        yield growth(plan, "`schedules` with {} of them", sizes, show)
