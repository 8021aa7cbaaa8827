"""One run's cluster, settings and seed, and the core that starts from them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from taskyard.core import membership, stepping
from taskyard.core.yard import Yard
from taskyard.model import wire
from taskyard.model.limits import MAX_SIZE_BYTES
from taskyard.model.records import Plan, Snapshot
from taskyard.model.resources import Load, Terms
from taskyard.model.settings import DEFAULT_QUEUE, Value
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


def start(scenario: Scenario) -> Yard:
    """At time 0, with every worker attached."""
    yard = stepping.restore(Snapshot(settings=scenario.settings), 0.0, scenario.seed)
    yard.use_saved_at = yard.lessons_saved_at = inf  # there is no store, so spare the work of saving
    for offer, belonging in scenario.cluster.workers:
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
        membership.join(yard, hello, wire.Welcome(""), belonging)
        tell(yard, offer.name, wire.Report(0))
    stepping.step(yard)
    return yard


def tell(yard: Yard, name: str, report: wire.Report) -> None:
    worker = yard.ledger.workers[name]
    membership.report(yard, worker, report)
    worker.heard_at = inf  # in place of a heartbeat every two seconds


def plan_for(yard: Yard, arrival: Arrival, terms: Terms, tasks: int) -> Plan:
    """All that the core is told of a job. A queue that the settings lack is taken for the default one."""
    return Plan(
        id=0,
        user=arrival.user,
        queue=arrival.queue if arrival.queue in yard.settings.queues else DEFAULT_QUEUE,
        indexes=f"0-{tasks - 1}",
        terms=[terms],
        max_running=arrival.max_running,
        total_cpus=arrival.total_cpus,
    )
