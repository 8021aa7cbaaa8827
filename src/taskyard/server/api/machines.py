"""A page of machines for the overview, which must stay cheap with thousands. Workers that share a room are one."""

from taskyard.core.policy import filters
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.ledger import Worker
from taskyard.model.reporting.reports import MachinePage, MachinesQuery
from taskyard.model.states import WorkerState
from taskyard.server.api import views


def page(cluster: ClusterState, query: MachinesQuery) -> MachinePage:
    workers = sorted(cluster.ledger.workers.values(), key=_rank)
    capacities = list(dict.fromkeys(worker.capacity for worker in workers))
    free_gpus: set[str] = set()
    for worker in workers:
        unheld = {gpu.uuid for gpu in worker.offer.gpus if gpu.uuid not in cluster.ledger.gpu_use}
        if unheld and worker.state is WorkerState.READY:
            free_gpus |= unheld.difference(filters.unavailable_gpus(worker, cluster.settings))
    listed = [
        [views.worker_view(cluster, worker) for _, worker in sorted(capacity.workers.items())]
        for capacity in capacities[query.skip : query.skip + query.limit]
    ]
    return MachinePage(listed, len(capacities), len(free_gpus))


def _rank(worker: Worker) -> tuple[bool, bool, str]:
    is_sound = worker.state is WorkerState.READY and not worker.offer.problem and not filters.lost_gpus(worker)
    return is_sound, not worker.offer.gpus, worker.name
