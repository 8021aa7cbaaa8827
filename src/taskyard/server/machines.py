"""A page of machines for the overview, which must stay cheap with thousands. Workers that share a room are one."""

from taskyard.core import admission
from taskyard.core.ledger import Worker
from taskyard.core.yard import Yard
from taskyard.model.reports import MachinePage, MachinesQuery
from taskyard.model.states import WorkerState
from taskyard.server import views


def page(yard: Yard, query: MachinesQuery) -> MachinePage:
    workers = sorted(yard.ledger.workers.values(), key=_rank)
    rooms = list(dict.fromkeys(worker.room for worker in workers))
    free_gpus: set[str] = set()
    for worker in workers:
        unheld = {gpu.uuid for gpu in worker.offer.gpus if gpu.uuid not in yard.ledger.gpu_use}
        if unheld and worker.state is WorkerState.READY:
            free_gpus |= unheld.difference(admission.unavailable_gpus(worker, yard.settings))
    listed = [
        [views.worker_view(yard, worker) for _, worker in sorted(room.workers.items())]
        for room in rooms[query.skip : query.skip + query.limit]
    ]
    return MachinePage(listed, len(rooms), len(free_gpus))


def _rank(worker: Worker) -> tuple[bool, bool, str]:
    is_sound = worker.state is WorkerState.READY and not worker.offer.problem and not admission.lost_gpus(worker)
    return is_sound, not worker.offer.gpus, worker.name
