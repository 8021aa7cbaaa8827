"""A server and its automatic worker, with default settings, in a folder of their own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import taskyard
from benchmarks.measuring import expect, timed, until
from taskyard.system.home import Home, lock_holder

TASKYARD = str(Path(sys.executable).with_name("taskyard"))


class Server:
    def __init__(self, home: str) -> None:
        self.home = Home(home)
        self.env = os.environ | {"TASKYARD_HOME": home}
        self.client = taskyard.Client(home=home, start=False)

    def cli(self, *arguments: str) -> tuple[float, str]:
        return timed([TASKYARD, *arguments], self.env)

    def submit(self, command: list[str], **options: Any) -> taskyard.Job:
        """Submit from outside any git project, so that the state of the checkout adds no time."""
        return self.client.submit(command, cwd="/", **options)

    def seconds_to_run(self, *options: str) -> float:
        """Time `run -- true`, whose exit status shows that the job succeeded."""
        return self.cli("run", *options, "--", "true")[0]

    @contextmanager
    def workers(self, count: int, *options: str) -> Iterator[None]:
        """Attach this many workers to a server that has none, and stop them afterwards."""
        processes = []
        try:
            for number in range(count):
                command = [TASKYARD, "worker", "--name", f"w{number}", "--gpus", "none", *options]
                processes.append(subprocess.Popen(command, env=self.env, cwd="/", stderr=subprocess.DEVNULL))
            until(lambda: [each.state for each in self.client.workers()] == ["ready"] * count, "the workers")
            yield
        finally:
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()

    def expect_counts(self, ids: object, **counts: int) -> None:
        expect(self.client.wait(str(ids), timeout=0).counts, counts, f"the tasks of {ids}")

    def pid(self) -> int | None:
        """Also of one that is frozen."""
        return lock_holder(self.home.server_lock)

    def log(self) -> str:
        return Path(self.home.server_log).read_text()

    def process(self) -> psutil.Process:
        return psutil.Process(self.client.status().pid)

    def processes(self) -> list[psutil.Process]:
        (worker,) = self.client.workers()
        supervisor = psutil.Process(worker.pid)
        return [self.process(), supervisor, *supervisor.children(recursive=True)]


@contextmanager
def running(disk: Path, *options: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="taskyard-bench-", dir=disk) as home:
        server = Server(home)
        try:
            server.cli("server", "start", *options)
            yield server
        finally:
            server.cli("server", "stop", "--kill")
