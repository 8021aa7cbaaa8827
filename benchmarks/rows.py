"""The benchmarks. To add one, write a function that yields results, and put it into `ROWS`."""

import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.calls import map_memory, submit_rate
from benchmarks.crowd import crowd
from benchmarks.features.bookings import bookings
from benchmarks.features.chains import chains
from benchmarks.features.fetch import fetch
from benchmarks.features.history import history
from benchmarks.features.interactive import interactive
from benchmarks.features.joblib_backend import joblib_backend
from benchmarks.features.nodes import nodes
from benchmarks.features.postgresql import postgresql
from benchmarks.features.requirements import requirements
from benchmarks.features.resume import resume
from benchmarks.features.schedules import schedules
from benchmarks.features.srun import srun
from benchmarks.features.webhooks import webhooks
from benchmarks.forecasts import forecasts
from benchmarks.graphs import graph_size
from benchmarks.items import items
from benchmarks.measuring import Plan, Race, Result, expect, medians, ms, timed, until
from benchmarks.pages import open_pages, pages, task_map
from benchmarks.peers.races import cold_start, map_rate, printing, round_trip, sleeps, throughput
from benchmarks.peers.value_races import arrays, byte_strings, frames, futures, remote, sizes, tensors
from benchmarks.placement import placement
from benchmarks.projects import code, first_result
from benchmarks.servers import TASKYARD, Server, running
from benchmarks.serving import serve
from benchmarks.simulation import ordering, simulation
from benchmarks.slurm import slurm
from benchmarks.streams import failed_logs, idle_clients, large_input, large_output
from benchmarks.use import known_load, neighbours, watching
from benchmarks.variety import variety

MIB = 1024 * 1024
_COMMAND_REPEATS = 8  # times the plan's, since one command is short and noisy

# A child's peak is never reported as less than its parent's size, so a bare interpreter stands in between.
_PRINT_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * 1024)
sys.exit(status != 0)
"""


def commands(plan: Plan) -> Iterator[Result]:
    """`submit` and `ls` beside a long history, against a bare interpreter."""
    jobs, tasks_each = plan.size(1000), 100
    with running(plan.disk) as server:
        for _ in range(jobs):
            server.client.submit(["true"], array=range(tasks_each))
        server.client.wait(f"1-{jobs}")
        server.expect_counts(f"1-{jobs}", succeeded=jobs * tasks_each)

        def submit() -> float:
            seconds, job = server.cli("submit", "--", "true")
            expect(server.client.job(int(job)).wait(), "succeeded", "the submitted job")
            return seconds

        def ls() -> float:
            seconds, table = server.cli("ls")
            expect("succeeded" in table, True, "`ls` lists a finished job")
            return seconds

        def python() -> float:
            return timed([sys.executable, "-c", "pass"], server.env)[0]

        *ours, bare = medians(plan.repeats * _COMMAND_REPEATS, submit, ls, python)
    for command, seconds in zip(("submit -- true", "ls"), ours, strict=True):
        work = f"`{command}` with {jobs * tasks_each:,} finished tasks: time over `python -c pass`"
        yield Result(work, seconds / bare, "at most", 6, "x", f"{ms(seconds)} and {ms(bare)}")


def array(plan: Plan) -> Iterator[Result]:
    """A huge held array, against one held task."""
    count = plan.size(1_000_000)
    one, many = ["submit", "--hold", "--", "true"], ["submit", "--hold", "--array", f"1-{count}", "--", "true"]
    with running(plan.disk) as server:

        def seconds_of(arguments: list[str], tasks: int) -> float:
            seconds, job = server.cli(*arguments)
            server.expect_counts(int(job), held=tasks)
            return seconds

        def peak_of(arguments: list[str]) -> float:
            _, output = timed([sys.executable, "-S", "-c", _PRINT_PEAK, TASKYARD, *arguments], server.env)
            return int(output.split()[-1])

        for _ in range(3):
            seconds_of(one, 1)
        before = _memory(server)
        repeats = plan.repeats * _COMMAND_REPEATS
        small, large = medians(repeats, lambda: seconds_of(one, 1), lambda: seconds_of(many, count))
        in_server = max(after - earlier for after, earlier in zip(_memory(server), before, strict=True)) / MIB
        small_peak, large_peak = medians(plan.repeats, lambda: peak_of(one), lambda: peak_of(many))
    in_client = max(large_peak - small_peak, 0) / MIB
    work = f"`submit --hold --array 1-{count}`"
    yield Result(f"{work}: time over one task", large / small, "at most", 2, "x", f"{ms(large)} and {ms(small)}")
    behind = f"server {in_server:.1f} MiB, command {in_client:.1f} MiB"
    yield Result(f"{work}: more memory", in_server + in_client, "under", 10, " MiB", behind)


def _memory(server: Server) -> list[int]:
    """The server's resident bytes, at its peak and at present."""
    status = Path(f"/proc/{server.process().pid}/status").read_text()
    return [int(size) * 1024 for size in re.findall(r"^Vm(?:HWM|RSS):\s+(\d+)", status, re.MULTILINE)]


class _Queue:
    """Separate jobs that wait for a drained worker. A round adds a batch and runs a batch, so the depth holds."""

    def __init__(self, server: Server, depth: int, batch: int) -> None:
        self._server, self._client, self._batch = server, server.client, batch
        self._worker = self._client.workers()[0].name
        self._client.drain(self._worker)
        with ThreadPoolExecutor(16) as threads:
            self._last = max(threads.map(lambda _: self._client.submit(["true"]).id, range(depth)))
        server.expect_counts(f"1-{self._last}", waiting=depth)
        self._first = 1

    def seconds_to_submit(self) -> float:
        began = time.perf_counter()
        ids = [self._client.submit(["true"]).id for _ in range(self._batch)]
        seconds = time.perf_counter() - began
        self._server.expect_counts(f"{ids[0]}-{ids[-1]}", waiting=self._batch)
        self._last = ids[-1]
        return seconds / self._batch

    def seconds_to_run(self) -> float:
        began = time.perf_counter()
        self._client.resume(self._worker)
        self._client.wait(self._first + self._batch - 1)
        self._client.drain(self._worker)
        until(lambda: not self._client.workers()[0].running, "the worker to drain")
        seconds = time.perf_counter() - began
        ran = self._client.wait(f"{self._first}-{self._last}", timeout=0).counts.get("succeeded", 0)
        self._server.expect_counts(f"{self._first}-{self._first + max(ran, self._batch) - 1}", succeeded=ran)
        self._first += ran
        return seconds / ran


def waiting(plan: Plan) -> Iterator[Result]:
    """A deep queue of separate jobs, against one a tenth as deep."""
    few, many, batch = plan.size(10_000), plan.size(100_000), plan.size(500)
    with running(plan.disk) as first, running(plan.disk) as second:
        shallow, deep = _Queue(first, few, batch), _Queue(second, many, batch)
        seconds = medians(
            plan.repeats, shallow.seconds_to_submit, deep.seconds_to_submit, shallow.seconds_to_run, deep.seconds_to_run
        )
    for what, (before, after) in (("submission", seconds[:2]), ("task run", seconds[2:])):
        work = f"{many:,} waiting jobs over {few:,}: time for each {what}"
        yield Result(work, after / before, "at most", 1.5, "x", f"{ms(after)} and {ms(before)}")


def idle(plan: Plan) -> Iterator[Result]:
    """A server and a worker with nothing to do."""
    with running(plan.disk) as server:
        at_rest = len(server.processes())
        expect(server.cli("run", "--", "echo", "hello")[1], "hello\n", "the output")
        until(lambda: len(server.processes()) == at_rest, "the keeper to retire")
        processes = server.processes()
        sizes, shares = [], []
        for _ in range(plan.repeats):
            began, used = time.monotonic(), sum(sum(each.cpu_times()[:2]) for each in processes)
            time.sleep(plan.size(10))
            used = sum(sum(each.cpu_times()[:2]) for each in processes) - used
            shares.append(100 * used / (time.monotonic() - began))
            sizes.append(sum(each.memory_full_info().pss for each in processes) / MIB)
        expect([worker.state for worker in server.client.workers()], ["ready"], "the worker")
    work = "idle server and worker"
    yield Result(f"{work}: memory (PSS)", statistics.median(sizes), "at most", 75, " MiB", f"{at_rest} processes")
    behind = f"spells of {plan.size(10)} s"
    yield Result(f"{work}: share of a core", statistics.median(shares), "under", 1, "%", behind)


ROWS: dict[str, Callable[[Plan], Iterator[Race | Result]]] = {
    row.__name__: row
    for row in (
        throughput,
        printing,
        map_rate,
        round_trip,
        arrays,
        sizes,
        byte_strings,
        frames,
        tensors,
        futures,
        remote,
        cold_start,
        sleeps,
        large_output,
        large_input,
        failed_logs,
        idle_clients,
        commands,
        slurm,
        array,
        items,
        waiting,
        variety,
        forecasts,
        idle,
        neighbours,
        known_load,
        watching,
        placement,
        simulation,
        ordering,
        crowd,
        submit_rate,
        map_memory,
        graph_size,
        pages,
        task_map,
        open_pages,
        code,
        first_result,
        serve,
        postgresql,
        interactive,
        history,
        fetch,
        chains,
        nodes,
        schedules,
        bookings,
        webhooks,
        requirements,
        resume,
        joblib_backend,
        srun,
    )
}
