"""Many different requests: the server's CPU time for a job when each has its own --mem or --time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random

from benchmarks.forecasts import store_waiting
from benchmarks.measuring import Plan, Result, expect, medians, ms, until
from benchmarks.servers import Server, running
from taskyard.model.command.spec import JobSpec

_VARIED = ((), ("mem",), ("time",), ("mem", "time"))


class _Queue:
    """Separate jobs that wait for a drained worker. A round adds a batch and runs a batch, so the depth holds.

    Memory is what runs short, so there is always a blocked job with a reservation, and CPUs to backfill.
    """

    def __init__(self, server: Server, varied: tuple[str, ...], depth: int, batch: int) -> None:
        self._server, self._client, self._varied, self._batch = server, server.client, varied, batch
        (self._worker,) = self._client.workers()
        self._random = Random(1)
        self._marks = Path(server.home.path, "marks")  # each job adds a byte, so that counting asks the server nothing
        self._marks.touch()
        self._command = ["sh", "-c", f'echo >> "{self._marks}"']
        self._client.drain(self._worker.name)
        store_waiting(server, (JobSpec(command=self._command, cwd="/", **self._ask()) for _ in range(depth)))
        until(lambda: self._client.workers()[0].state.is_attached, "the worker")
        server.expect_counts(f"1-{depth}", waiting=depth)
        self._process = server.process()

    def _ask(self) -> dict[str, float | str]:
        part = self._random.uniform(0.15, 0.75) if "mem" in self._varied else 0.45
        seconds = self._random.randrange(3600, 86400) if "time" in self._varied else 45_000
        return {"cpus": 0.1, "mem": f"{int(part * self._worker.mem)}B", "time": f"{seconds}s"}

    def _cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def seconds_for_a_job(self) -> float:
        """The server's CPU time to take in one job, and to run one."""
        began, ran_before = self._cpu_seconds(), self._marks.stat().st_size
        for _ in range(self._batch):
            self._client.submit(self._command, cwd="/", **self._ask())
        submitted = self._cpu_seconds()
        self._client.resume(self._worker.name)
        until(lambda: self._marks.stat().st_size >= ran_before + self._batch, "a batch to run")
        self._client.drain(self._worker.name)
        until(lambda: not self._client.workers()[0].running, "the worker to drain")
        ran = self._marks.stat().st_size - ran_before
        return (submitted - began) / self._batch + (self._cpu_seconds() - submitted) / ran

    def check(self) -> None:
        counts = self._client.wait(f"1-{self._client.show('last').id}", timeout=0).counts
        expect(counts["succeeded"], self._marks.stat().st_size, "the jobs that succeeded")


def variety(plan: Plan) -> Iterator[Result]:
    """A deep queue of jobs that all ask for something different, against one of jobs that are alike."""
    depth, batch = plan.size(20_000), max(plan.size(300), 20)
    with ExitStack() as stack:
        queues = [_Queue(stack.enter_context(running(plan.disk)), varied, depth, batch) for varied in _VARIED]
        alike, *others = medians(plan.repeats, *(queue.seconds_for_a_job for queue in queues))
        for queue in queues:
            queue.check()
    for varied, seconds in zip(_VARIED[1:], others, strict=True):
        options = " and ".join(f"`--{each}`" for each in varied)
        work = f"{depth:,} waiting jobs, each with its own {options}: server CPU time for a job, over alike jobs"
        yield Result(work, seconds / alike, "at most", 3, "x", f"{ms(seconds)} and {ms(alike)}")
