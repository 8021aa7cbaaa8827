"""Workers with an end of life, and the tasks that it cuts short."""

from math import ceil, log2

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.ledger import Allocation, Worker
from taskyard.model.records import Lifetime, TaskStatus
from taskyard.model.wire import END_OF_LIFE, Ended, Hello

_LONGEST_YOUTH_SECONDS = 30.0


def life_of(cluster: ClusterState, hello: Hello) -> Lifetime | None:
    if hello.lifetime_seconds is None:
        return None
    known, member = cluster.ledger.workers.get(hello.offer.name), cluster.pools.members.get(hello.offer.name)
    if known and known.record.life and known.offer.pid == hello.offer.pid:
        return known.record.life
    return Lifetime((member and member.settings.time) or hello.lifetime_seconds, hello.life_left_seconds)


def _youth(life: Lifetime) -> float:
    return min(life.usable_seconds / 10, _LONGEST_YOUTH_SECONDS)


def needed_seconds(group: TaskGroup) -> float:
    """0 while nothing is known."""
    return group.task_config.time_limit_seconds or max(
        group.job.estimate_seconds or 0, group.task_config.outlasts_seconds
    )


def lasts(cluster: ClusterState, worker: Worker, group: TaskGroup) -> bool:
    """Whether the worker lives long enough for a task of the lot that starts now.

    Starting up takes part of every life, so a young worker counts as having all of it. Else a task that asks for a
    whole life would be neither too big nor ever placed.
    """
    if worker.ends_at is None or (life := worker.record.life) is None:
        return True
    left, needed = worker.ends_at - cluster.now, needed_seconds(group)
    return left > 0 and needed <= (life.whole_seconds if left >= life.usable_seconds - _youth(life) else left)


def cut_short_after(cluster: ClusterState, allocation: Allocation, death: Ended) -> float | None:
    """For how long the attempt had run, if it died of its worker's end of life."""
    ends_at = allocation.worker.ends_at
    if death.detail == END_OF_LIFE:
        return death.seconds
    if ends_at is not None and cluster.now >= ends_at:
        return max(ends_at - allocation.running.get(death.key, ends_at), 0)
    return None


def had_whole_life(worker: Worker, seconds: float) -> bool:
    life = worker.record.life
    return life is None or seconds >= life.usable_seconds - 2 * _youth(life)


def needing_longer(allocation: Allocation, old: TaskStatus, seconds: float) -> TaskStatus:
    """Its next try waits for a worker with more time left, or old workers could pass it between them for ever."""
    job, life = allocation.group.job, allocation.worker.record.life
    task_config = job.config.task_configs[old.task_config_index]
    if life is None or task_config.time_limit_seconds or job.config.replicas or seconds <= (job.estimate_seconds or 0):
        return old
    rounded = 2.0 ** ceil(log2(max(seconds, 1)))  # so that a job has few terms
    return replace(
        old, task_config_index=job.number_of(replace(task_config, outlasts_seconds=min(rounded, life.whole_seconds)))
    )
