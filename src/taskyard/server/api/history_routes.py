"""The API behind `taskyard export`."""

from taskyard.core.state.ledger import Worker
from taskyard.model.reporting.history import HistoryPage, HistoryQuery, Setup, WorkerKind
from taskyard.model.units import amount, exact_size
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.store.views import history

operations = Operations()


@operations.add("GET", "/history", Rule.USER)
async def read_history(call: Call, query: HistoryQuery) -> HistoryPage:
    """What the tasks that have run asked for, and how long they waited and ran.

    For the next page, pass the fields of `next`.
    """
    return await call.loop.query(lambda db: history.page(db, query))


@operations.add("GET", "/history/setup", Rule.USER)
async def read_setup(call: Call) -> Setup:
    """The workers and, for an admin, the settings, as a simulation takes them."""
    cluster = call.loop.cluster
    settings = {key: value for key, value in cluster.chosen_settings.items() if not key.startswith("pools.")}
    workers = [_kind_of(worker) for _, worker in sorted(cluster.ledger.workers.items())]
    return Setup(taskyard_history=1, workers=workers, settings=settings if call.caller.is_admin else None)


def _kind_of(worker: Worker) -> WorkerKind:
    offer, ownership = worker.offer, worker.record.ownership
    return WorkerKind(
        name=offer.name,
        cpus=amount(offer.cpus),
        mem=exact_size(offer.mem_bytes),
        gpus=len(offer.gpus),
        gpu_mem=[exact_size(gpu.mem_bytes) for gpu in offer.gpus] or None,
        gpu_ids=[gpu.uuid for gpu in offer.gpus],
        resources={name: amount(count) for name, count in offer.resources.items()},
        labels=offer.labels,
        host=offer.host,
        rack=offer.rack,
        user="" if ownership.serves_all else ownership.user,
        capacity=min(worker.capacity.workers) if len(worker.capacity.workers) > 1 else "",
    )
