"""Bookings of a machine, up to the most that a server accepts."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.features.ratios import growth, overhead, two_sizes
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import Server, running


def bookings(plan: Plan) -> Iterator[Result]:
    """Making and listing bookings, and running tasks before they begin."""
    sizes, tasks = two_sizes(plan, 100), plan.size(1000)
    with running(plan.disk) as first, running(plan.disk) as second:
        servers = dict(zip(sizes, (first, second), strict=True))

        def clear(server: Server) -> None:
            for booking in server.client.bookings():
                server.client.cancel_booking(booking.id)

        def make(count: int) -> float:
            clear(servers[count])
            client = servers[count].client
            machine, began = client.workers()[0].host, time.perf_counter()
            for hour in range(48, 48 + 2 * count, 2):
                client.reserve(machine, start=f"{hour}h", until=f"{hour + 1}h", reason="repairs")
            seconds = time.perf_counter() - began
            expect(len(client.bookings()), count, "the bookings")
            return seconds

        def show(count: int) -> float:
            seconds, table = servers[count].cli("bookings")
            expect(table.count("repairs"), count, "the listed bookings")
            return seconds

        def array(server: Server) -> float:
            began = time.perf_counter()
            expect(server.submit(["true"], array=range(tasks), time="1h").wait(), "succeeded", "the array")
            return time.perf_counter() - began

        yield growth(plan, "making {} bookings", sizes, make)
        yield growth(plan, "`bookings` with {} of them", sizes, show)
        clear(first)
        work = f"{tasks:,} tasks on a machine with {sizes[1]:,} later bookings: time over none"
        yield overhead(plan, work, 1.5, partial(array, second), partial(array, first), short=False)
