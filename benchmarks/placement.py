"""The core alone, with made-up workers: no store, no sockets and no processes."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import count, product
from random import Random

from benchmarks.measuring import Plan, Result, expect, medians
from taskyard.core.scheduler import PLACEMENT_POLICIES, Scheduler, events
from taskyard.model.addressing.spans import positions
from taskyard.model.command.spec import JobSpec, job_config_of
from taskyard.model.messages import wire
from taskyard.model.records import Snapshot
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause, State

_ASKS = [
    {"cpus": cpus, "mem": f"{mem}G", "gpus": gpus}
    for gpus, mem, cpus in product((0, 0.25, 0.5, 1), (1, 2, 4, 8, 16), (1, 2, 3, 4, 8))
]
_TASKS_IN_A_JOB = 100
_ENDS_IN_A_STEP = 50
_STEPS_IN_A_SAMPLE = 40


class _Cluster:
    """A full cluster whose queue keeps its depth.

    Three users' jobs with 100 different requests wait in random order.
    """

    def __init__(self, policy: str, workers: int, waiting: int) -> None:
        settings = {"placement": policy, "gpu_placement": policy, "unreachable_after": "1000d", "lost_after": "1000d"}
        self._scheduler = Scheduler(Snapshot(settings=dict(settings)), 0.0)
        self._random, self._numbers = Random(1), count()
        self._asks = self._random.sample(_ASKS, len(_ASKS))
        self._out: list[tuple[str, wire.Key]] = []
        self._waiting, self._depth = 0, waiting
        for name in map("w{}".format, range(workers)):
            gpus = tuple(Gpu(str(n), f"GPU-{name}-{n}", 2**34) for n in range(4))
            offer = Offer(name=name, host=name, capacity=name, cpus=16_000, mem_bytes=2**36, gpus=gpus, max_tasks=1000)
            load = Load(self._random.uniform(10, 60), 2**40)
            hello = wire.Hello(
                offer=offer,
                load=load,
                journal_id=name,
                journal_whole=True,
                boot_id="",
                store_id=None,
                running=[],
                ended=[],
            )
            self._scheduler.handle(events.WorkerHello(hello, wire.Welcome("")))
        self._top_up()
        began, placed = time.process_time(), 0
        while more := self._step():
            placed += more
        self.filling_rate = placed / (time.process_time() - began)

    def _top_up(self) -> None:
        while self._waiting < self._depth:
            number = next(self._numbers)
            spec = JobSpec(command=["true"], array=f"1-{_TASKS_IN_A_JOB}", **self._asks[number % len(_ASKS)])
            self._scheduler.handle(events.Submit(spec, job_config_of(spec, f"user{number % 3}")))
            self._waiting += _TASKS_IN_A_JOB

    def _step(self) -> int:
        before = len(self._out)
        for name, message in self._scheduler.step().messages:
            if isinstance(message, wire.Assign):
                self._out += [(name, (message.id, position)) for position in positions(message.spans)]
        self._scheduler.advance(self._scheduler.now + 0.1)
        self._waiting -= len(self._out) - before
        return len(self._out) - before

    def rate(self, steps: int) -> float:
        """Placements for each second of CPU, which includes taking in the results that free the resources."""
        seconds, placed = 0.0, 0
        for _ in range(steps):
            self._top_up()
            began = time.process_time()
            for _ in range(min(_ENDS_IN_A_STEP, len(self._out))):
                at = self._random.randrange(len(self._out))
                self._out[at], self._out[-1] = self._out[-1], self._out[at]
                name, key = self._out.pop()
                report = wire.Report(1, ended=[wire.Ended(key, Cause.EXITED, 0.0, 0.0, 0, seconds=600)])
                self._scheduler.handle(events.WorkerReport(name, report))
            placed += self._step()
            seconds += time.process_time() - began
        self._check()
        return placed / seconds

    def _check(self) -> None:
        workers = self._scheduler.workers.views("user0")
        expect(sum(worker.running for worker in workers), len(self._out), "the slots")
        expect(all(worker.cpus_used <= worker.cpus for worker in workers), True, "no worker is overfull")
        unfinished = self._scheduler.usage.count_jobs().tasks_in(State.WAITING)
        expect(unfinished, self._waiting + len(self._out), "the tasks that have not ended")


def placement(plan: Plan) -> Iterator[Result]:
    """The core alone on a huge cluster, against a small one, under every policy."""
    workers, tasks = max(plan.size(10_000), 100), max(plan.size(1_000_000), 10_000)
    steps = min(plan.size(_STEPS_IN_A_SAMPLE), _STEPS_IN_A_SAMPLE)
    for policy in PLACEMENT_POLICIES:
        small, large = _Cluster(policy, 100, 10_000), _Cluster(policy, workers, tasks)
        few, many = medians(plan.repeats, partial(small.rate, steps), partial(large.rate, steps))
        work = f"`{policy}`: placements a second with {workers:,} workers and {tasks:,} tasks, over 100 and 10,000"
        behind = f"{many:,.0f} and {few:,.0f}; from empty, {large.filling_rate:,.0f} and {small.filling_rate:,.0f}"
        yield Result(work, many / few, "at least", 0.5, "x", behind)
