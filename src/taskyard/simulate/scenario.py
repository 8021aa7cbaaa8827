"""One run's cluster, settings and seed, and the core that starts from them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from taskyard.core.lifecycle import membership
from taskyard.core.scheduling import stepping
from taskyard.core.state.cluster import ClusterState
from taskyard.model import wire
from taskyard.model.configuration.settings import DEFAULT_QUEUE, Value
from taskyard.model.limits import MAX_SIZE_BYTES
from taskyard.model.records import JobConfig, Snapshot
from taskyard.model.resources import Load, TaskConfig
from taskyard.simulate.cluster import Cluster
from taskyard.simulate.workload import Arrival

Progress = Callable[[int, int], None]  # tasks done, and tasks in all
_AT_EASE = Load(memory_percent=0, free_disk_bytes=MAX_SIZE_BYTES)


@dataclass(frozen=True, slots=True)
class Scenario:
    label: str  # what sets it apart from the others that it is compared with
    cluster: Cluster
    settings: dict[str, Value]
    seed: int


def start(scenario: Scenario) -> ClusterState:
    """At time 0, with every worker attached."""
    cluster = stepping.restore(Snapshot(settings=scenario.settings), 0.0, scenario.seed)
    cluster.use_saved_at = cluster.learned_stats_saved_at = inf  # there is no store, so spare the work of saving
    for offer, ownership in scenario.cluster.workers:
        hello = wire.Hello(
            offer=offer,
            load=_AT_EASE,
            journal_id=offer.name,
            journal_whole=True,
            boot_id="",
            store_id=None,
            running=[],
            ended=[],
        )
        membership.join(cluster, hello, wire.Welcome(""), ownership)
        tell(cluster, offer.name, wire.Report(0))
    stepping.step(cluster)
    return cluster


def tell(cluster: ClusterState, name: str, report: wire.Report) -> None:
    worker = cluster.ledger.workers[name]
    membership.report(cluster, worker, report)
    worker.heard_at = inf  # in place of a heartbeat every two seconds


def plan_for(cluster: ClusterState, arrival: Arrival, task_config: TaskConfig, tasks: int) -> JobConfig:
    """All that the core is told of a job. A queue that the settings lack is taken for the default one."""
    return JobConfig(
        id=0,
        user=arrival.user,
        queue=arrival.queue if arrival.queue in cluster.settings.queues else DEFAULT_QUEUE,
        indexes=f"0-{tasks - 1}",
        task_configs=[task_config],
        max_running=arrival.max_running,
        total_cpus=arrival.total_cpus,
    )
