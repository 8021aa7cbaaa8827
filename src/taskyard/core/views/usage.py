"""Queries about what the cluster has, and how much of it queues and users hold."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from taskyard.core.lifecycle.attempts import charge_of
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import Usage
from taskyard.core.views.job_counts import JobCounts
from taskyard.model import api
from taskyard.model.records import Charge
from taskyard.model.states import State
from taskyard.model.units import amount


class UsageViews:
    """Answers questions about resources. Amounts are CPUs in thousandths, memory in bytes and GPUs in thousandths."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def offered(self) -> tuple[int, ...]:
        """Return the CPUs, memory and GPUs of the whole cluster."""
        return self._cluster.ledger.totals()

    def held(self, queue: str | None = None) -> tuple[int, ...]:
        """Return the CPUs, memory and GPUs that the tasks of one queue hold, or those of all queues."""
        shares = self._cluster.ledger.shares
        uses = [shares.of_queue(False, queue), shares.of_queue(True, queue)] if queue else shares.queues.values()
        return tuple(sum(use.held[resource] for use in uses) for resource in range(3))

    def gpus_in_use(self) -> int:
        """Count the GPUs of which any part is allocated."""
        return len(self._cluster.ledger.gpu_use)

    def running(self, period_seconds: float, wall_now: float) -> Iterator[tuple[Charge, int, float]]:
        """Yield groups of running attempts: what each holds, their number, and their total run time in the period."""
        for worker in self._cluster.ledger.workers.values():
            for allocation in worker.allocations.values():
                if allocation.running and not allocation.written_off:
                    charge = charge_of(allocation)
                    ages = [min(self._cluster.now - start, period_seconds) for start in allocation.running.values()]
                    seconds: defaultdict[str, float] = defaultdict(float, {charge.queue: 0})
                    for age in ages:
                        for queue, since, until in charge.by_queue(wall_now - age, wall_now):
                            seconds[queue] += until - since
                    for queue, total in seconds.items():  # an attempt itself counts in the queue that it is in now
                        yield replace(charge, queue=queue), len(ages) * (queue == charge.queue), total

    def count_jobs(self) -> JobCounts:
        """Count the unfinished jobs and tasks. This passes over every open job, so keep the result and update it."""
        return JobCounts(self._cluster)

    def queue_views(self, job_counts: JobCounts) -> list[api.QueueView]:
        """Describe every queue and its users for the API."""
        waiting: dict[str, Counter[str]] = {name: Counter() for name in self._cluster.settings.queues}
        for queue, user in job_counts.jobs:
            if queue in waiting:  # or else it is being deleted in this commit
                waiting[queue][user] = job_counts.tasks.get((queue, user, State.WAITING), 0)
        return [self._queue_view(name, by_user) for name, by_user in waiting.items()]

    def _queue_view(self, name: str, waiting: Counter[str]) -> api.QueueView:
        """Describe one queue. `waiting` counts the waiting tasks of each of its users."""
        settings, shares = self._cluster.settings, self._cluster.ledger.shares
        queue, guaranteed = settings.queues[name], shares.of_queue(False, name)
        parts = (held / total for held, total in zip(guaranteed.held, self.offered(), strict=True) if total)
        return api.QueueView(
            **asdict(_use_view(name, guaranteed, shares.of_queue(True, name), waiting.total())),
            weight=amount(queue.weight),
            share=queue.weight / settings.total_weight,
            used=max(parts, default=0),
            max_cpus=queue.max_cpus and amount(queue.max_cpus),
            max_gpus=queue.max_gpus and amount(queue.max_gpus),
            max_gpus_per_user=queue.max_gpus_per_user and amount(queue.max_gpus_per_user),
            labels=dict(queue.labels),
            default_mem=queue.default_mem,
            default_time=queue.default_time,
            max_time=queue.max_time,
            users=[
                _use_view(user, shares.of_user(False, name, user), shares.of_user(True, name, user), count)
                for user, count in sorted(waiting.items())
            ],
        )


def _use_view(name: str, guaranteed: Usage, preemptible: Usage, waiting: int) -> api.UseView:
    """Describe what one queue or user holds, and how many of its tasks wait."""
    cpus, mem_bytes, gpus = guaranteed.held
    return api.UseView(
        name=name,
        cpus=amount(cpus),
        mem=mem_bytes,
        gpus=amount(gpus),
        running=guaranteed.slots,
        preemptible=preemptible.slots,
        waiting=waiting,
    )
