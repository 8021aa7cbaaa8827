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
from benchmarks.pages import browser_of
from benchmarks.servers import Server
from benchmarks.standins import CPUS, MEM_BYTES, TASK_BYTES
from taskyard.transport import http_client

_JOBS = 5  # of a million tasks each
_SETTLE_SECONDS, _SAMPLE_SECONDS = 1.0, 5.0  # a sample spans one heartbeat of every worker
_LOST_AFTER_SECONDS = 60
_DIFFERENT_JOBS = 100  # that wait in a full cluster, each with a request of its own
_NO_BACKLOGS = {"backlog.metric": "length", "backlog.min": 0, "backlog.max": 0}


class Cluster:
    """A server whose workers each run one long task and report its use, and have eight more CPUs."""

    def __init__(self, server: Server, standins: subprocess.Popen[bytes], size: int, plan: Plan) -> None:
        self.server, self.size, self._standins = server, size, standins
        self._depth, self._pace = plan.size(1_000_000), min(max(plan.scale, 0.1), 1)
        self.ls_seconds: list[float] = []
        self._jobs = ""
        self.await_workers()
        self._sleep(size, size, mem=f"{MEM_BYTES * 2 // 3}B")

    def metric(self, name: str) -> float:
        text = http_client.request(self.server.client.endpoint, "GET", "/metrics").decode()
        return sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith(f"taskyard_{name}"))

    def _await_metric(self, name: str, least: float, what: str) -> None:
        deadline = time.monotonic() + 2 * _LOST_AFTER_SECONDS
        while self.metric(name) < least:
            if time.monotonic() > deadline or self._standins.poll() is not None:
                raise WrongOutcome(f"gave up waiting for {what}")
            time.sleep(self._pace)

    def await_workers(self) -> None:
        self._await_metric('workers{state="ready"}', self.size, f"all of {self.size} workers")

    def _sleep(self, tasks: int, running: int, **options: str) -> int:
        """Submit long tasks, and wait until so many run in all."""
        job = self.server.client.submit(["sleep", "1d"], array=range(tasks), rerun="never", **options)
        self._await_metric('tasks{queue="default",state="running"}', running, f"{running} tasks to run")
        return job.id

    def fill(self, *, backlogs: bool) -> None:
        """Without backlogs, the scheduler places each task by itself."""
        client = self.server.client
        if self._jobs:
            client.cancel(self._jobs)
        client.config(**{key: None if backlogs else off for key, off in _NO_BACKLOGS.items()})
        submit = partial(client.submit, array=range(1_000_000), rerun="never")
        with ThreadPoolExecutor(_JOBS) as threads:
            ids = [job.id for job in threads.map(submit, [["true"]] * _JOBS)]
        self._jobs = f"{min(ids)}-{max(ids)}"

    def fill_with_long_tasks(self, jobs: int) -> int:
        """Have a long task on every CPU, and so many different jobs behind them. Return the last of those."""
        client = self.server.client
        client.cancel(self._jobs)
        self._sleep((CPUS - 1) * self.size, CPUS * self.size)
        self._await_metric("used_memory_bytes", CPUS * self.size * TASK_BYTES, "the use of every task")
        with ThreadPoolExecutor(_JOBS) as threads:
            waiting = threads.map(lambda mem: client.submit(["true"], mem=f"{mem}M").id, range(1, jobs + 1))
            return max(waiting)

    def seconds_for(self, *arguments: str, words: str) -> float:
        seconds, printed = self.server.cli(*arguments)
        expect(words in printed, True, f"`{' '.join(arguments)}` prints {words!r}")
        return seconds

    def seconds_for_metrics(self) -> float:
        began = time.perf_counter()
        expect(self.metric("held_cpus"), CPUS * self.size, "the CPUs that tasks hold")
        return time.perf_counter() - began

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
            self.ls_seconds.append(self.seconds_for("ls", words="true"))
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
            if pid := server.pid():
                psutil.Process(pid).resume()
            server.cli("server", "stop")


def crowd(plan: Plan) -> Iterator[Result]:
    """A server with 10,000 workers over TLS, against one with 20."""
    with _cluster(plan, 20) as few, _cluster(plan, max(plan.size(10_000), 20)) as many:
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
        with many.awake():
            yield from _views(many, plan)


def _views(cluster: Cluster, plan: Plan) -> Iterator[Result]:
    """Time what people look at, while every CPU has a task whose use is measured."""
    jobs, size = plan.size(_DIFFERENT_JOBS), cluster.size
    job = cluster.fill_with_long_tasks(jobs)
    work = f"{size:,} workers, {CPUS * size:,} running tasks and {jobs} different waiting jobs"
    with browser_of(cluster.server) as browser:
        browser.load("/usage")  # the first page loads the templates
        views = {
            "`ls`": (1, partial(cluster.seconds_for, "ls", words="busy")),
            "the metrics": (1, cluster.seconds_for_metrics),
            "the overview page": (2, partial(browser.seconds_for, "/", "s0")),
            "`workers`": (2, partial(cluster.seconds_for, "workers", words=f"s{size - 1} ")),
            "`top --once`": (2, partial(cluster.seconds_for, "top", "--once", words=f"{CPUS * size:,} running")),
            "`why`": (2, partial(cluster.seconds_for, "why", str(job), words=f"{size:,} workers are busy")),
        }
        for name, (most_seconds, look) in views.items():
            slowest = max(look() for _ in range(plan.repeats))
            yield Result(f"{work}: {name}", slowest, "under", most_seconds, " s", f"the slowest of {plan.repeats}")
