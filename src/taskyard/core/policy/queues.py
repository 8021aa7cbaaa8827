"""A queue's rules: who may submit what, its defaults, and its caps, which are the quotas on CPUs and GPUs."""

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import CPUS, GPUS
from taskyard.core.state.job import in_queue
from taskyard.model.configuration.settings import Queue
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.text import quoted
from taskyard.model.units import WHOLE, format_duration


def admit(cluster: ClusterState, name: str, user: str) -> Queue:
    """Return the queue with this name, or raise an error if there is none or the user may not use it."""
    queue = cluster.settings.queues.get(name)
    if queue is None:
        raise BadInput(f"no queue named {quoted(name)}. The queues are: {', '.join(cluster.settings.queues)}.")
    if queue.users and user not in queue.users:
        open_to_user = [each for each, other in cluster.settings.queues.items() if user in (other.users or [user])]
        remedy = f"You may use: {', '.join(open_to_user)}." if open_to_user else "Ask to be added to its users."
        raise TaskyardError(f"queue {name} is only for {', '.join(queue.users[:10])}. {remedy}")
    return queue


def under_rules(cluster: ClusterState, name: str, task_config: TaskConfig) -> TaskConfig:
    """Return the task configuration with the queue's defaults filled in. Raise an error if it is past `max_time`."""
    queue = cluster.settings.queues[name]
    limit = task_config.time_limit_seconds or queue.default_time or queue.max_time
    if limit and queue.max_time and limit > queue.max_time:
        raise BadInput(
            f"--time {format_duration(limit)} is past the max_time of queue {name}, {format_duration(queue.max_time)}."
            " Ask for less, or use another --queue."
        )
    request = replace(task_config.request, mem_bytes=task_config.request.mem_bytes or queue.default_mem or 0)
    return replace(task_config, request=request, time_limit_seconds=limit)


def cap_passed(cluster: ClusterState, request: ResourceRequest, user: str, cpus: int, gpus: int) -> str | None:
    """Return the name of the cap that holding this many more CPUs and GPUs would break, if any."""
    return cpu_cap_passed(cluster, request, cpus) or gpu_cap_passed(cluster, request, user, gpus)


def cpu_cap_passed(cluster: ClusterState, request: ResourceRequest, cpus: int) -> str | None:
    """Return "max_cpus" if holding this many more CPUs would break that cap.

    CPUs that the queue's calls have borrowed from other queues count too, since it is charged when a lender ends.
    """
    cap = cluster.settings.queues[request.queue].max_cpus
    if cap is None or request.preemptible:
        return None
    borrowed = cluster.loans.guest_cpus.get(request.queue, 0)
    held = cluster.ledger.shares.of_queue(False, request.queue).held[CPUS] + borrowed
    return "max_cpus" if held + cpus > cap else None


def gpu_cap_passed(cluster: ClusterState, request: ResourceRequest, user: str, gpus: int) -> str | None:
    """Return the name of the cap that holding this many more GPUs would break, if any."""
    if request.preemptible or not request.gpu_count:
        return None
    queue, shares = cluster.settings.queues[request.queue], cluster.ledger.shares
    if queue.max_gpus is not None and shares.of_queue(False, request.queue).held[GPUS] + gpus > queue.max_gpus:
        return "max_gpus"
    per_user = queue.max_gpus_per_user
    if per_user is not None and shares.of_user(False, request.queue, user).held[GPUS] + gpus > per_user:
        return "max_gpus_per_user"
    return None


def cap_in_the_way(cluster: ClusterState, request: ResourceRequest, user: str) -> str | None:
    """Return the cap that now keeps a task with this request, or its whole gang, from starting anywhere."""
    tasks = request.nodes or 1
    return cap_passed(cluster, request, user, request.cpus * tasks, least_gpus(cluster, request) * tasks)


def cap_never_met(cluster: ClusterState, request: ResourceRequest) -> str | None:
    """Return the cap that the request would break even if its queue held nothing."""
    tasks = request.nodes or 1
    gpus = least_gpus(cluster, request) * tasks
    return cap_below(cluster, request, max_cpus=request.cpus * tasks, max_gpus=gpus, max_gpus_per_user=gpus)


def cap_below(cluster: ClusterState, request: ResourceRequest, **totals: int) -> str | None:
    """Return the first of the named caps that binds the request, and is less than the total given for it."""
    queue = cluster.settings.queues[request.queue]
    broken = (cap for cap, total in totals.items() if getattr(queue, cap) is not None and total > getattr(queue, cap))
    return None if request.preemptible else next(broken, None)


def least_gpus(cluster: ClusterState, request: ResourceRequest) -> int:
    """Return the least GPU share that the request could be charged. For --gpu-mem, that is on the largest GPU."""
    if request.gpus >= WHOLE or not request.gpu_mem_bytes:
        return request.gpus
    return cluster.candidates(request).least_gpu_share()


def move(cluster: ClusterState, job_id: int, name: str, wall_now: float) -> None:
    """Move a job to another queue, which is charged for its running tasks from this Unix time on."""
    job, ledger = cluster.jobs[job_id], cluster.ledger
    for nomination in [nomination for nomination in ledger.nominations if nomination.group.job is job]:
        cluster.drop_nomination(nomination)
    slots = {allocation: allocation.slots for allocation in cluster.ledger.allocations_of(job).values()}
    for allocation, count in slots.items():
        ledger.charge(allocation, -count)
    if slots:
        job.config.earlier_queues += ((job.config.queue, wall_now),)
    job.config.queue = name
    for group in job.groups.values():
        cluster.order.set_queued(group, False)
        group.request = in_queue(group.task_config.request, name)
    for allocation, count in slots.items():
        ledger.charge(allocation, count)
    cluster.touch_config(job)
    cluster.requeue(job)


def move_from_removed(cluster: ClusterState, job_ids: list[int], wall_now: float = 0.0) -> None:
    """Move those of these jobs whose queue no longer exists to the default queue."""
    for job_id in job_ids:
        if cluster.jobs[job_id].config.queue not in cluster.settings.queues:
            move(cluster, job_id, DEFAULT_QUEUE, wall_now)
