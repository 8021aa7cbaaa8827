"""List and retire the replicas of a context. A replica is a runner process that has the context loaded."""

from dataclasses import dataclass
from math import inf

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.job_config import Replicas
from taskyard.model.messages.wire import Key
from taskyard.model.states import Cause, WorkerState


@dataclass(slots=True)
class Replica:
    """One replica, as it is at this moment."""

    allocation: Allocation  # in which it has its slot
    key: Key  # of its attempt
    is_pinned: bool  # `deploy` keeps it loaded
    is_idle: bool  # no call has a slot that goes to it

    @property
    def is_loaded(self) -> bool:
        """Whether its worker has reported that the context is loaded."""
        return self.key in self.allocation.running


def rules(context: Job) -> Replicas:
    """Return the part of a context's configuration that is about its replicas."""
    assert context.config.replicas is not None
    return context.config.replicas


def live(cluster: ClusterState, context: Job) -> list[Replica]:
    """Return the replicas that are not lost or stopping, oldest first. The oldest are the ones that `deploy` pins."""
    held = (each for each in cluster.ledger.allocations_of(context).values() if not each.written_off)
    counted = (each for each in held if cluster.now < given_up_at(cluster, each.worker))
    found = [(key, each) for each in counted for key in each.attempt_keys() if key not in each.stopping]
    found.sort(key=lambda each: (each[1].worker.state is not WorkerState.READY, each[0]))
    in_use, pinned = cluster.ledger.replica_slots, rules(context).pinned
    return [Replica(allocation, key, rank < pinned, key not in in_use) for rank, (key, allocation) in enumerate(found)]


def given_up_at(cluster: ClusterState, worker: Worker) -> float:
    """Return when the worker's replicas stop counting. That is once it is unreachable, long before it is lost."""
    return inf if worker.connected else worker.heard_at + cluster.settings.unreachable_after


def retire(cluster: ClusterState, replica: Replica, detail: str) -> None:
    """Ask the replica's worker to stop it. `detail` is the reason that the history will show."""
    cluster.stop_attempt(replica.allocation, replica.key, Cause.RETIRED, detail)
