"""Hold the latest use that each worker has reported, outside the commit loop, and join it with what tasks hold."""

import time
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from operator import itemgetter

import msgspec
from msgspec.structs import astuple

from taskyard.core.scheduler import Holding, events
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.messages.wire import Key
from taskyard.model.messages.wire_use import Sample, UseReport
from taskyard.model.reporting.use import Use, UseSum
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.streams.neighbours import NeighbourRelay

FLAG_IDLE_SECONDS = 60.0  # or the queue's `idle_gpu_after`, if that is shorter
_FRESH_SECONDS = 30.0
# A holding, its job's samples on that worker, and those of them that stand for calls which are not known to run.
_Matched = tuple[Holding, dict[Key, Sample], list[Sample]]


class LiveTask(msgspec.Struct, frozen=True, gc=False):
    """A running command, replica or batch of calls, with its latest sample if it has one."""

    holding: Holding
    key: Key
    seconds: float  # how long it has run
    sample: Sample | None

    @property
    def index(self) -> int:
        """The number by which users know its task."""
        holding = self.holding
        return parse_indexes(holding.indexes).index(self.key[1]) if holding.kind == "command" else self.key[1]

    @property
    def usage(self) -> Use | None:
        return Use(*astuple(self.sample.now)) if self.sample else None

    @property
    def so_far(self) -> Use | None:
        """Its means and peaks since its attempt began."""
        return Use(*astuple(self.sample.so_far)) if self.sample else None

    @property
    def idle_gpus(self) -> dict[str, float]:
        """The ids of its GPUs that are flagged as idle, each with the seconds for which it has been."""
        idle = self.sample.idle_seconds if self.sample else {}
        least = min(self.holding.idle_gpu_after or FLAG_IDLE_SECONDS, FLAG_IDLE_SECONDS)
        return {gpu: idle[gpu] for gpu in self.holding.gpus if idle.get(gpu, 0) >= least}

    @property
    def all_idle_seconds(self) -> float:
        """For how long all of its GPUs have been idle."""
        idle = self.sample.idle_seconds if self.sample else {}
        return min((idle.get(gpu, 0) for gpu in self.holding.gpus), default=0)


def sum_of(tasks: Iterable[LiveTask]) -> UseSum | None:
    """Add up those of these tasks that have been measured. Return None if there is none."""
    total = None
    for task in tasks:
        if task.sample:
            total = total or UseSum()
            total.add([task.sample.now], task.holding.asked)
    return total


def total_use(tasks: Iterable[LiveTask]) -> Use | None:
    """Return what these tasks use together, or None if none of them has been measured."""
    return total.use() if (total := sum_of(tasks)) else None


def count_idle_gpus(tasks: Iterable[LiveTask]) -> int:
    """Count the devices that these tasks hold and that are flagged as idle."""
    return len({(task.holding.worker, gpu) for task in tasks for gpu in task.idle_gpus})


class _Latest(msgspec.Struct, gc=False):
    """A worker's latest samples."""

    at: float  # when they came, by the monotonic clock
    by_job: dict[int, dict[Key, Sample]]


class LiveUse:
    """The latest samples of every worker. A sample counts only for a job that holds a slot on its worker."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._latest: dict[str, _Latest] = {}  # by worker; only those with samples
        self._with_idle_gpus: set[str] = set()  # the workers whose samples name any
        self._overdue: set[str] = set()  # the workers of which the scheduler last heard that they have idle tasks
        self._neighbours = NeighbourRelay(loop)

    def take(self, worker: str, report: UseReport) -> None:
        """Keep a worker's report. The scheduler hears of it only if a task is past its queue's `idle_gpu_after`."""
        self._drop(worker)
        by_job: dict[int, dict[Key, Sample]] = {}
        names_idle_gpus = False
        for sample in report.samples:
            by_job.setdefault(sample.job, {})[sample.key] = sample
            if sample.idle_seconds:
                names_idle_gpus = True
        if by_job:
            self._latest[worker] = _Latest(time.monotonic(), by_job)
        overdue = {}
        if names_idle_gpus:
            self._with_idle_gpus.add(worker)
            for task in self.on_worker(worker):
                if (limit := task.holding.idle_gpu_after) and task.all_idle_seconds >= limit:
                    overdue[task.key] = task.all_idle_seconds
        if overdue or worker in self._overdue:
            event = events.GpusIdle(worker, overdue)
            self._loop.post_without_waking(lambda: self._loop.scheduler.handle(event))
            self._overdue = self._overdue | {worker} if overdue else self._overdue - {worker}
        self._neighbours.take(worker, report)

    def forget(self, worker: str) -> None:
        """Drop all that a worker has reported, since its link has ended or been replaced."""
        self._drop(worker)
        self._overdue.discard(worker)
        self._neighbours.forget(worker)

    def _drop(self, worker: str) -> None:
        self._latest.pop(worker, None)
        self._with_idle_gpus.discard(worker)

    def on_worker(self, name: str) -> Iterator[LiveTask]:
        """Yield the running tasks of one worker."""
        return self._join(self._loop.scheduler.holdings.on_worker(name))

    def of_job(self, job: int) -> Iterator[LiveTask]:
        """Yield the running tasks of one job."""
        return self._join(self._loop.scheduler.holdings.of_job(job))

    def measured(self) -> Iterator[LiveTask]:
        """Yield the running tasks of the workers that have sent samples. It costs nothing while none has."""
        return (task for name in self._latest for task in self.on_worker(name))

    def with_idle_gpus(self) -> Iterator[LiveTask]:
        """Yield the running tasks that have a GPU which is flagged as idle."""
        return (task for name in self._with_idle_gpus for task in self.on_worker(name) if task.idle_gpus)

    def measured_workers(self) -> list[str]:
        """Name the workers that have sent samples."""
        return list(self._latest)

    def samples_on(self, worker: str) -> Iterator[tuple[Holding, list[Sample]]]:
        """Yield each of a worker's holdings that has samples, with those. It is quicker than a `LiveTask` for each."""
        for holding, samples, spare in self._match(self._loop.scheduler.holdings.on_worker(worker)):
            if found := [samples[key] for key in holding.running if key in samples] + spare:
                yield holding, found

    def first(self, count: int, job: int | None, worker: str | None, user: str | None) -> tuple[list[LiveTask], int]:
        """Return the first running tasks that match, and how many there are.

        Those with idle GPUs come first, and then all go by job and position.
        """
        views = self._loop.scheduler.holdings
        holdings = views.on_worker(worker) if worker is not None else views.all() if job is None else views.of_job(job)
        matched = list(self._match(each for each in holdings if job in (None, each.job) and user in (None, each.user)))
        matched = [each for each in matched if each[0].running or each[2]]
        idle = [each for each in matched if each[0].worker in self._with_idle_gpus]
        # Every holding has a task, so the first `count` tasks are in the holdings whose own first tasks come first.
        others = nsmallest(count, (each for each in matched if each[0].worker not in self._with_idle_gpus), _first_task)
        tasks = sorted(_tasks_of(idle + others), key=lambda task: (not task.idle_gpus, task.holding.job, task.key[1]))
        return tasks[:count], sum(len(holding.running) + len(spare) for holding, _, spare in matched)

    def _join(self, holdings: Iterable[Holding]) -> Iterator[LiveTask]:
        """Yield the tasks of these holdings, each with its sample."""
        return _tasks_of(self._match(holdings))

    def _match(self, holdings: Iterable[Holding]) -> Iterator[_Matched]:
        """Yield each holding with the samples that count for it."""
        oldest = time.monotonic() - _FRESH_SECONDS
        taken: set[Key] = set()
        for holding in holdings:
            latest, spare = self._latest.get(holding.worker), []
            samples = latest.by_job.get(holding.job, {}) if latest and latest.at > oldest else {}
            # Quick calls come and go between two reports, so a runner's sample stands for whichever it runs now.
            if holding.kind == "call":
                others = sorted(samples.keys() - holding.running.keys() - taken)
                spare = [samples[key] for key in others[: max(holding.slots - len(holding.running), 0)]]
                taken.update(sample.key for sample in spare)
            yield holding, samples, spare


def _tasks_of(matched: Iterable[_Matched]) -> Iterator[LiveTask]:
    """Yield the tasks of these holdings."""
    for holding, samples, spare in matched:
        for key, started_at in holding.running.items():
            yield LiveTask(holding, key, max(holding.now - started_at, 0), samples.get(key))
        for sample in spare:
            yield LiveTask(holding, sample.key, 0.0, sample)


def _first_task(matched: _Matched) -> tuple[int, int]:
    """Return the job of a holding, and the lowest position among its tasks."""
    holding, _, spare = matched
    return holding.job, min(map(itemgetter(1), [*holding.running, *(sample.key for sample in spare)]))
