"""One run's cluster, settings and seed, and the scheduler that starts from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from taskyard.core.scheduler import Scheduler, events
from taskyard.model.command.spec import JobSpec
from taskyard.model.configuration.settings import Value
from taskyard.model.job_config import DEFAULT_QUEUE, JobConfig
from taskyard.model.limits import MAX_SIZE_BYTES
from taskyard.model.messages import wire
from taskyard.model.records import Dependency, Snapshot
from taskyard.model.resources import Load, TaskConfig
from taskyard.simulate.cluster import Cluster
from taskyard.simulate.workload import Arrival

Progress = Callable[[int, int], None]  # tasks done, and tasks in all
_IDLE_LOAD = Load(memory_percent=0, free_disk_bytes=MAX_SIZE_BYTES)
_PLAIN_SPEC = JobSpec()  # no simulated job is held, or is a Python call


@dataclass(frozen=True, slots=True)
class Scenario:
    """The conditions of one run."""

    label: str  # what sets it apart from the others that it is compared with
    cluster: Cluster
    settings: dict[str, Value]
    seed: int


def start(scenario: Scenario) -> Scheduler:
    """Return a scheduler at time 0, with every worker of the scenario attached."""
    scheduler = Scheduler(Snapshot(settings=scenario.settings), 0.0, seed=scenario.seed, saves_statistics=False)
    for offer, ownership in scenario.cluster.workers:
        hello = wire.Hello(
            offer=offer,
            load=_IDLE_LOAD,
            journal_id=offer.name,
            journal_whole=True,
            boot_id="",
            store_id=None,
            running=[],
            ended=[],
        )
        scheduler.handle(events.WorkerHello(hello, wire.Welcome(""), ownership))
        scheduler.handle(events.WorkerReport(offer.name, wire.Report(0), sends_heartbeats=False))
    scheduler.step()
    return scheduler


def submit(
    scheduler: Scheduler, arrival: Arrival, task_config: TaskConfig, tasks: int, depends_on: Sequence[Dependency] = ()
) -> int:
    """Submit a job of the trace without its run times, and return its id. An unknown queue counts as the default."""
    config = JobConfig(
        id=0,
        user=arrival.user,
        queue=arrival.queue if arrival.queue in scheduler.settings.queues else DEFAULT_QUEUE,
        indexes=f"0-{tasks - 1}",
        task_configs=[task_config],
        max_running=arrival.max_running,
        total_cpus=arrival.total_cpus,
    )
    return scheduler.handle(events.Submit(_PLAIN_SPEC, config, depends_on)).job
