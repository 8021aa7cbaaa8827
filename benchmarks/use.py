"""What watching tasks costs, how true its figures are, and how well a task is kept from a greedy neighbour."""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import Plan, Result, expect, medians, until
from benchmarks.servers import Server, running
from taskyard import Job
from taskyard.model.reporting.use import RunningQuery

MIB = 2**20
_SPIN = "while :; do :; done"
# Each loop has a session of its own, or the kernel's autogroups would share the cores between the two tasks.
_GREEDY = f"for n in 1 2 3 4 5 6; do setsid sh -c '{_SPIN}' & echo $!; done; wait"
_HALF_A_CORE = """
import os, time
data = b'x' * (300 << 20)
if not os.fork(): time.sleep(9999)
began, used = time.monotonic(), time.process_time()
while True:
    if time.process_time() - used > (time.monotonic() - began) / 2: time.sleep(0.005)
"""
_SETTLING_SECONDS, _SAMPLE_SECONDS = 2.5, 1.5


def _loops(job: Job, count: int) -> list[psutil.Process]:
    """Return the processes whose ids a task prints."""
    until(lambda: len(job.logs().split()) == count, "the loops to start")
    return [psutil.Process(int(pid)) for pid in job.logs().split()]


def _cores(processes: list[psutil.Process], seconds: float) -> float:
    """Measure how many cores these processes keep busy, by the scheduler's own count of nanoseconds."""

    def used() -> float:
        threads = (f"/proc/{each.pid}/task/{thread.id}/schedstat" for each in processes for thread in each.threads())
        return sum(int(Path(path).read_text().split()[0]) for path in threads) / 1e9

    before, began = used(), time.monotonic()
    time.sleep(seconds)
    seconds = time.monotonic() - began
    return (used() - before) / seconds


def neighbours(plan: Plan) -> Iterator[Result]:
    """A busy loop beside a task that asked for 1 CPU and runs six."""
    with running(plan.disk) as server:
        greedy = _loops(server.client.submit(shell=_GREEDY), 6)
        time.sleep(_SETTLING_SECONDS)
        alone = statistics.median(_cores(greedy, _SAMPLE_SECONDS) for _ in range(plan.repeats))
        calm = _loops(server.client.submit(shell=f"echo $$; {_SPIN}"), 1)
        beside = _cores(calm, _SAMPLE_SECONDS * plan.repeats)
        how = f"by {server.client.workers()[0].cpu_control}"
    behind = f"{how}, over its first {_SAMPLE_SECONDS * plan.repeats:g} s"
    yield Result("a 1-CPU task beside a greedy one: what it gets", beside, "at least", 0.85, " cores", behind)
    yield Result("the greedy task alone: what it gets", alone, "at least", 1.8, " cores", how)


def known_load(plan: Plan) -> Iterator[Result]:
    """The reported use of a task that takes half a core, and shares 300 MiB between two processes."""
    with running(plan.disk) as server:
        job = server.client.submit([sys.executable, "-S", "-c", _HALF_A_CORE])
        time.sleep(2 * _SETTLING_SECONDS)
        cpus, sizes = [], []
        for _ in range(plan.repeats):
            (task,) = server.client.running(RunningQuery(job=job.id)).tasks
            assert task.usage is not None
            cpus.append(task.usage.cpus or 0)
            sizes.append((task.usage.mem_bytes or 0) / MIB)
            time.sleep(2)
    for what, values, known, unit in (("CPUs", cpus, 0.5, ""), ("memory", sizes, 300, " MiB")):
        error = 100 * max(abs(value / known - 1) for value in values)
        behind = f"{min(values):.4g} to {max(values):.4g}{unit}, for {known}{unit}"
        yield Result(f"reported {what} of a known load: the largest error", error, "at most", 10, "%", behind)


def watching(plan: Plan) -> Iterator[Result]:
    """A server and a worker with 200 running tasks, half of them with --mem, against a pair with none."""
    count, commands = plan.size(200), plan.size(1500)
    with running(plan.disk) as watched, running(plan.disk) as empty:
        for mem in ("10M", None):
            watched.client.submit(["sleep", "9999"], array=range(-(-count // 2)), cpus=0.001, mem=mem)
        until(lambda: sum(bool(task.usage) for task in watched.client.running().tasks) >= count, "all to be measured")
        time.sleep(3 * _SETTLING_SECONDS)
        processes = watched.processes()
        share = 100 * _cores(processes, 4 * plan.repeats)
        (agent,) = [each for each in processes if "taskyard.worker.agent" in each.cmdline()]

        def rate(server: Server) -> float:
            began = time.perf_counter()
            job = server.client.submit(["true"], array=range(commands), cpus=0.8)
            expect(job.wait(), "succeeded", "the commands")
            return commands / (time.perf_counter() - began)

        def rate_with_nobody_watching() -> float:
            agent.suspend()
            try:
                return rate(empty)
            finally:
                agent.resume()

        beside, without = medians(2 * plan.repeats, lambda: rate(watched), rate_with_nobody_watching)
    behind = "the server, the agent and all keepers"
    yield Result(f"watching {count} running tasks: share of a core", share, "under", 2, "%", behind)
    work = f"tiny commands beside {count} watched tasks: rate over that beside none"
    yield Result(work, beside / without, "at least", 0.95, "x", f"{beside:,.0f} and {without:,.0f} a second")
