"""Queries about what running tasks hold, which the server sets beside what they use."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Allocation
from taskyard.model.messages.wire import Key
from taskyard.model.reporting.use import Asked
from taskyard.model.states import State
from taskyard.model.units import WHOLE, amount


class Holding(msgspec.Struct, kw_only=True, gc=False):
    """The equal slots that one job has on one worker."""

    job: int
    user: str
    queue: str
    worker: str
    kind: Literal["command", "call", "replica"]
    indexes: str  # the numbers by which users know the job's tasks
    asked: Asked  # for each slot
    slots: int
    gpus: tuple[str, ...]  # the ids of its devices
    running: dict[Key, float]  # the attempts that are known to have started, and when, on the scheduler's clock
    now: float  # on that clock
    paused: frozenset[Key] = frozenset()  # those of them that are paused
    idle_gpu_after: float | None  # its queue's setting


class HoldingViews:
    """Lists what jobs hold, except on workers that have been given up as lost."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def all(self) -> Iterator[Holding]:
        """Yield every holding in the cluster."""
        for name in self._cluster.ledger.workers:
            yield from self.on_worker(name)

    def on_worker(self, name: str) -> list[Holding]:
        """Return the holdings on one worker, of which there are none if it is unknown."""
        worker = self._cluster.ledger.workers.get(name)
        return [self._holding(each) for each in worker.allocations.values() if _is_live(each)] if worker else []

    def of_job(self, job_id: int) -> Iterator[Holding]:
        """Yield the holdings of one job, of which there are none once it has finished."""
        if job := self._cluster.jobs.get(job_id):
            yield from (
                self._holding(each) for each in self._cluster.ledger.allocations_of(job).values() if _is_live(each)
            )

    def _holding(self, allocation: Allocation) -> Holding:
        """Describe one allocation."""
        config = allocation.job.config
        queue = self._cluster.settings.queues.get(config.queue)  # it may be being deleted in this turn
        return Holding(
            job=config.id,
            user=config.user,
            queue=config.queue,
            worker=allocation.worker.name,
            kind=allocation.job.kind.runs_as,
            indexes=config.indexes,
            asked=_asked(allocation),
            slots=allocation.slots,
            gpus=allocation.gpu_ids,
            running=allocation.running.copy(),
            now=self._cluster.now,
            paused=_paused(allocation),
            idle_gpu_after=queue.idle_gpu_after if queue else None,
        )


def _asked(allocation: Allocation) -> Asked:
    """Return what each slot of the allocation has."""
    request = allocation.group.request
    if not allocation.gpus:
        return Asked(amount(request.cpus), request.mem_bytes)
    shares = dict(allocation.gpus)
    gpu_mem_bytes = sum(gpu.mem_bytes * shares.get(gpu.uuid, 0) // WHOLE for gpu in allocation.worker.offer.gpus)
    return Asked(amount(request.cpus), request.mem_bytes, amount(sum(shares.values())), gpu_mem_bytes)


def _paused(allocation: Allocation) -> frozenset[Key]:
    """Return the allocation's attempts that are paused."""
    job = allocation.job
    if State.PAUSED not in job.counts:
        return frozenset()
    return frozenset(key for key in allocation.running if job.tasks.at(key[1]).paused)


def _is_live(allocation: Allocation) -> bool:
    return allocation.slots > 0 and not allocation.written_off
