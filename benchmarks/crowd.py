"""One real server with thousands of workers, against one with twenty. The workers are the stand-ins of standins.py."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measuring import Plan, Result, WrongOutcome, expect, medians, ms, until
from benchmarks.servers import Server

_JOBS = 5  # of a million tasks each
_SETTLE_SECONDS, _SAMPLE_SECONDS = 1.0, 3.0
_LOST_AFTER_SECONDS = 60


class Cluster:
    def __init__(self, server: Server, standins: subprocess.Popen[bytes], size: int, plan: Plan) -> None:
        self.server, self.size, self._standins = server, size, standins
        self._depth, self._pace = plan.size(1_000_000), min(max(plan.scale, 0.1), 1)
        self.ls_seconds: list[float] = []
        self._jobs = ""
        self.await_workers()

    def await_workers(self) -> None:
        deadline = time.monotonic() + 2 * _LOST_AFTER_SECONDS
        while sum(worker.state == "ready" for worker in self.server.client.workers()) < self.size:
            if time.monotonic() > deadline or self._standins.poll() is not None:
                raise WrongOutcome(f"not all of {self.size} workers attached")
            time.sleep(0.5)

    def fill(self, *, backlogs: bool) -> None:
        """A job with --max-fails is never given a backlog, so the scheduler places each of its tasks."""
        client = self.server.client
        if self._jobs:
            client.cancel(self._jobs)
        submit = partial(client.submit, array=range(1_000_000), rerun="never", max_fails=None if backlogs else 1)
        with ThreadPoolExecutor(_JOBS) as threads:
            ids = [job.id for job in threads.map(submit, [["true"]] * _JOBS)]
        self._jobs = f"{min(ids)}-{max(ids)}"

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter(self.server.client.wait(self._jobs, timeout=0).counts)
        expect(counts["waiting"] >= self._depth, True, f"{self._depth} tasks still wait")
        expect(counts["lost"] + counts["failed"], 0, "the tasks that were lost or failed")
        return counts

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Otherwise it is frozen, so that it takes no CPU from the other."""
        processes = [psutil.Process(self._standins.pid), psutil.Process(self.server.pid())]
        for process in processes:
            process.resume()
        yield
        for process in [processes[0], psutil.Process(self.server.pid())]:
            process.suspend()

    def _succeeded_since(self, before: Counter[str]) -> int:
        """Waits until there are any."""
        until(lambda: self.counts()["succeeded"] > before["succeeded"], "more tasks to succeed")
        return self.counts()["succeeded"] - before["succeeded"]

    def tasks_a_second(self) -> float:
        with self.awake():
            time.sleep(_SETTLE_SECONDS * self._pace)
            before, began = self.counts(), time.perf_counter()
            time.sleep(_SAMPLE_SECONDS * self._pace)
            rate = self._succeeded_since(before) / (time.perf_counter() - began)
            seconds, table = self.server.cli("ls")
        expect("true" in table, True, "`ls` lists the jobs")
        self.ls_seconds.append(seconds)
        return rate

    def seconds_to_come_back(self) -> float:
        with self.awake():
            began = time.perf_counter()
            self.server.cli("server", "restart")
            self.await_workers()
            seconds, before = time.perf_counter() - began, self.counts()
            time.sleep(_SAMPLE_SECONDS * self._pace)
            self._succeeded_since(before)
        expect("fallen silent" in self.server.log(), False, "a worker was taken for unreachable")
        return seconds


@contextmanager
def _cluster(plan: Plan, size: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="taskyard-bench-", dir=plan.disk) as home:
        server = Server(home)
        server.cli("server", "start", "--no-worker", "--listen", "127.0.0.1:0")
        try:
            server.client.config(lost_after=f"{_LOST_AFTER_SECONDS}s")
            env = server.env | {"TASKYARD_JOIN": server.client.create_token("crowd", role="worker").join}
            command = [sys.executable, "-m", "benchmarks.standins", str(size)]
            with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[1]) as standins:
                try:
                    yield Cluster(server, standins, size, plan)
                finally:
                    standins.kill()
        finally:
            server.cli("server", "stop")


def crowd(plan: Plan) -> Iterator[Result]:
    """A server with 2,000 workers over TLS, against one with 20."""
    with _cluster(plan, 20) as few, _cluster(plan, max(plan.size(2000), 20)) as many:
        work = f"{many.size:,} workers and {plan.size(1_000_000):,} waiting tasks"
        for backlogs, how in ((False, "each placed by itself"), (True, "with backlogs")):
            for cluster in (few, many):
                with cluster.awake():
                    cluster.fill(backlogs=backlogs)
            small, large = medians(plan.repeats, few.tasks_a_second, many.tasks_a_second)
            behind = f"{large:,.0f} and {small:,.0f} a second"
            yield Result(f"{work}: task rate over 20 workers, {how}", large / small, "at least", 0.5, "x", behind)
        behind = f"the slowest of {len(many.ls_seconds)}; with 20 workers, {ms(max(few.ls_seconds))}"
        yield Result(f"{work}: `ls`", max(many.ls_seconds), "under", 1, " s", behind)
        seconds, behind = many.seconds_to_come_back(), "none was lost, and no task"
        yield Result(
            f"{work}: from `server restart` until all are back", seconds, "under", _LOST_AFTER_SECONDS, " s", behind
        )
