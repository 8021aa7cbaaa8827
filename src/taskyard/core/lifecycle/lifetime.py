"""Handle workers with a limited lifetime, such as Slurm allocations, and the tasks that its end cuts short."""

from math import ceil, inf, log2

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.messages.wire import END_OF_LIFE, Ended, Hello
from taskyard.model.records import Lifetime
from taskyard.model.task_status import TaskStatus

_LONGEST_YOUTH_SECONDS = 30.0


def lifetime_of(cluster: ClusterState, hello: Hello) -> Lifetime | None:
    """Return a joining worker's lifetime, or None if it has no limit. One that only reconnects keeps its own."""
    if hello.lifetime_seconds is None:
        return None
    known = cluster.ledger.workers.get(hello.offer.name)
    member = cluster.pools.members.get(hello.offer.name)
    if known and known.record.lifetime and known.offer.pid == hello.offer.pid:
        return known.record.lifetime
    return Lifetime((member and member.settings.time) or hello.lifetime_seconds, hello.life_left_seconds)


def _youth_seconds(lifetime: Lifetime) -> float:
    """Return for how long after it attaches a worker counts as new."""
    return min(lifetime.usable_seconds / 10, _LONGEST_YOUTH_SECONDS)


def needed_seconds(group: TaskGroup) -> float:
    """Return how long a task of the group is expected to need, or 0 while nothing is known."""
    config = group.task_config
    return config.time_limit_seconds or max(group.job.estimate_seconds or 0, config.outlasts_seconds)


def lasts(cluster: ClusterState, worker: Worker, group: TaskGroup) -> bool:
    """Whether the worker lives long enough for a task of the group that starts now."""
    return worker.ends_at is None or needed_seconds(group) <= seconds_left(cluster, worker)


def seconds_left(cluster: ClusterState, worker: Worker) -> float:
    """Return how long a task that starts on the worker now may need. It is negative once the worker's time is up.

    Starting up takes part of every lifetime, so a new worker counts as having all of it. Otherwise a task that asks for
    a whole lifetime would be neither too big nor ever placed.
    """
    lifetime = worker.record.lifetime
    if worker.ends_at is None or lifetime is None:
        return inf
    if (left := worker.ends_at - cluster.now) <= 0:
        return -inf
    is_young = left >= lifetime.usable_seconds - _youth_seconds(lifetime)
    return lifetime.whole_seconds if is_young else left


def cut_short_after(cluster: ClusterState, allocation: Allocation, death: Ended) -> float | None:
    """Return for how long a dead attempt had run if its worker's lifetime ran out under it, or else None."""
    ends_at = allocation.worker.ends_at
    if death.detail == END_OF_LIFE:
        return death.seconds
    if ends_at is not None and cluster.now >= ends_at:
        return max(ends_at - allocation.running.get(death.key, ends_at), 0)
    return None


def had_whole_lifetime(worker: Worker, seconds: float) -> bool:
    """Whether an attempt that ran this long had nearly all of its worker's lifetime."""
    lifetime = worker.record.lifetime
    return lifetime is None or seconds >= lifetime.usable_seconds - 2 * _youth_seconds(lifetime)


def needing_longer(allocation: Allocation, old: TaskStatus, seconds: float) -> TaskStatus:
    """Return the status of a task that was cut short, with a config that asks for a worker with more time left.

    Otherwise old workers could pass the task between them for ever.
    """
    job, lifetime = allocation.job, allocation.worker.record.lifetime
    task_config = job.config.task_configs[old.task_config_index]
    is_news = seconds > (job.estimate_seconds or 0) and not (task_config.time_limit_seconds or job.kind.is_long_running)
    if lifetime is None or not is_news:
        return old
    rounded = 2.0 ** ceil(log2(max(seconds, 1)))  # so that a job has few task configs
    longer = replace(task_config, outlasts_seconds=min(rounded, lifetime.whole_seconds))
    return replace(old, task_config_index=job.number_of(longer))
