"""The metrics for Prometheus. A label's values are states, queues or pools.

They are never users, jobs or workers, since those have no bound.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from taskyard import __version__
from taskyard.core.scheduler import Scheduler
from taskyard.model.reporting.use import UseSum
from taskyard.model.states import STATES, UNFINISHED, State, WorkerState
from taskyard.model.units import WHOLE
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring.monitor import Histogram, Monitor
from taskyard.server.streams.live_use import LiveUse, count_idle_gpus

_RESOURCES = (("cpus", "CPUs", WHOLE), ("memory_bytes", "Memory", 1), ("gpus", "GPUs", WHOLE))
_OUTCOMES = [state for state in STATES if state not in (*UNFINISHED, State.SKIPPED)]
_USED = (
    ("used_cpus", "cpus", "CPUs that tasks keep busy."),
    ("used_memory_bytes", "mem_bytes", "Memory that tasks use."),
    ("used_gpu_memory_bytes", "gpu_mem_bytes", "Memory in use on the GPUs that tasks hold."),
)
Samples = Iterable[tuple[tuple[str, ...], float]]


class _Cluster(Collector):
    """Collects Taskyard's own metrics for one scrape."""

    def __init__(self, loop: CommitLoop, monitor: Monitor) -> None:
        self._loop, self._monitor = loop, monitor

    def collect(self) -> Iterator[Metric]:
        yield from _capacity(self._loop.scheduler)
        yield from _work(self._loop.scheduler, self._monitor)
        yield from _use(self._loop.scheduler, self._monitor.use)
        yield _histogram("commit_seconds", "Time that each commit took.", self._monitor.commit_seconds)
        yield _gauge("store_failing", "1 while the server cannot save anything.", [], [((), bool(self._loop.problem))])
        yield _gauge("build_info", "The server's release.", ["version"], [((__version__,), 1)])


def exposition(loop: CommitLoop, monitor: Monitor) -> bytes:
    """Return all metrics in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Cluster(loop, monitor))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _capacity(scheduler: Scheduler) -> Iterator[Metric]:
    """Yield the metrics on workers, on what they offer, and on what each queue holds."""
    usage, queues = scheduler.usage, scheduler.settings.queues
    states = scheduler.workers.count_by_state()
    yield _gauge("workers", "Workers that are known.", ["state"], (((each,), states[each]) for each in WorkerState))
    for at, (name, words, unit) in enumerate(_RESOURCES):
        yield _gauge(f"offered_{name}", f"{words} that the workers offer.", [], [((), usage.offered()[at] / unit)])
        held = (((queue,), usage.held(queue)[at] / unit) for queue in queues)
        yield _gauge(f"held_{name}", f"{words} that tasks hold.", ["queue"], held)
    members = scheduler.workers.count_by_pool()
    pools = (((pool,), members[pool]) for pool in scheduler.settings.pools)
    yield _gauge("pool_workers", "A pool's workers that are attached.", ["pool"], pools)
    shares = (((name,), queue.weight / scheduler.settings.total_weight) for name, queue in queues.items())
    yield _gauge("queue_share_ratio", "The part of the cluster that a queue's weight gives it.", ["queue"], shares)


def _work(scheduler: Scheduler, monitor: Monitor) -> Iterator[Metric]:
    """Yield the metrics on jobs, tasks and attempts."""
    queues = scheduler.settings.queues
    jobs: Counter[str] = Counter()
    tasks: Counter[tuple[str, State]] = Counter()
    for (queue, _), count in monitor.job_counts.jobs.items():
        jobs[queue] += count
    for (queue, _, state), count in monitor.job_counts.tasks.items():
        tasks[queue, state] += count
    yield _gauge("jobs", "Jobs that have not finished.", ["queue"], (((queue,), jobs[queue]) for queue in queues))
    unfinished = (((queue, state), tasks[queue, state]) for queue in queues for state in sorted(UNFINISHED))
    yield _gauge("tasks", "Tasks that have not finished.", ["queue", "state"], unfinished)
    submitted = (((queue,), monitor.submitted[queue]) for queue in queues)
    yield _counter("jobs_submitted", "Jobs that were submitted.", ["queue"], submitted)
    ended = (((queue, state), monitor.ended[queue, state]) for queue in queues for state in _OUTCOMES)
    yield _counter("attempts_ended", "Attempts that ended.", ["queue", "state"], ended)
    yield _histogram("job_wait_seconds", "Time from a job's submission to its first placement.", monitor.wait_seconds)


def _use(scheduler: Scheduler, live: LiveUse) -> Iterator[Metric]:
    """Yield the metrics on what each queue's tasks really use."""
    totals = {queue: UseSum() for queue in scheduler.settings.queues}
    for worker in live.measured_workers():
        for holding, samples in live.samples_on(worker):
            if total := totals.get(holding.queue):
                total.add((sample.now for sample in samples), holding.asked)
    uses = {(queue,): total.use() for queue, total in totals.items()}
    for name, field, meaning in _USED:
        yield _gauge(name, meaning, ["queue"], ((queue, getattr(use, field) or 0) for queue, use in uses.items()))
    busy = (((queue,), total.busy_gpus) for queue, total in totals.items())
    yield _gauge("used_gpus", "GPUs that tasks hold, each times its load.", ["queue"], busy)
    tasks = list(live.with_idle_gpus())
    idle = (((queue,), count_idle_gpus(task for task in tasks if task.holding.queue == queue)) for queue in totals)
    yield _gauge("idle_gpus", "GPUs that are flagged as held but idle.", ["queue"], idle)


def _gauge(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"taskyard_{name}", meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"taskyard_{name}", meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    """Add the samples to a metric, and return it."""
    for labels, value in samples:
        family.add_metric(labels, value)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    """Convert one of the monitor's histograms into Prometheus's cumulative form."""
    bounds = map(floatToGoString, [*histogram.bounds, float("inf")])
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"taskyard_{name}", meaning, buckets, histogram.sum)
