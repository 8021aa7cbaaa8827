"""A queue's rules: who may submit what, its defaults, and its caps."""

from msgspec.structs import replace

from taskyard.core.job import in_queue
from taskyard.core.shares import CPUS, GPUS
from taskyard.core.yard import Yard
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.resources import Shape, Terms
from taskyard.model.settings import DEFAULT_QUEUE, Queue
from taskyard.model.text import quoted
from taskyard.model.units import WHOLE, format_duration


def admit(yard: Yard, name: str, user: str) -> Queue:
    queue = yard.settings.queues.get(name)
    if queue is None:
        raise BadInput(f"no queue named {quoted(name)}. The queues are: {', '.join(yard.settings.queues)}.")
    if queue.users and user not in queue.users:
        open_to_user = [each for each, other in yard.settings.queues.items() if user in (other.users or [user])]
        remedy = f"You may use: {', '.join(open_to_user)}." if open_to_user else "Ask to be added to its users."
        raise TaskyardError(f"queue {name} is only for {', '.join(queue.users[:10])}. {remedy}")
    return queue


def under_rules(yard: Yard, name: str, terms: Terms) -> Terms:
    """`terms` with the queue's defaults filled in."""
    queue = yard.settings.queues[name]
    limit = terms.time_limit_seconds or queue.default_time or queue.max_time
    if limit and queue.max_time and limit > queue.max_time:
        raise BadInput(
            f"--time {format_duration(limit)} is past the max_time of queue {name}, {format_duration(queue.max_time)}."
            " Ask for less, or use another --queue."
        )
    shape = replace(terms.shape, mem_bytes=terms.shape.mem_bytes or queue.default_mem or 0)
    return replace(terms, shape=shape, time_limit_seconds=limit)


def cap_passed(yard: Yard, shape: Shape, user: str, cpus: int, gpus: int) -> str | None:
    """The setting that holding this much more would break."""
    return cpu_cap_passed(yard, shape, cpus) or gpu_cap_passed(yard, shape, user, gpus)


def cpu_cap_passed(yard: Yard, shape: Shape, cpus: int) -> str | None:
    """CPUs that the queue's calls have borrowed from other queues count too, since it is charged when a lender ends."""
    cap = yard.settings.queues[shape.queue].max_cpus
    if cap is None or shape.preemptible:
        return None
    held = yard.ledger.shares.of_queue(False, shape.queue).held[CPUS] + yard.guest_cpus.get(shape.queue, 0)
    return "max_cpus" if held + cpus > cap else None


def gpu_cap_passed(yard: Yard, shape: Shape, user: str, gpus: int) -> str | None:
    if shape.preemptible or not shape.gpu_count:
        return None
    queue, shares = yard.settings.queues[shape.queue], yard.ledger.shares
    if queue.max_gpus is not None and shares.of_queue(False, shape.queue).held[GPUS] + gpus > queue.max_gpus:
        return "max_gpus"
    per_user = queue.max_gpus_per_user
    if per_user is not None and shares.of_user(False, shape.queue, user).held[GPUS] + gpus > per_user:
        return "max_gpus_per_user"
    return None


def cap_in_the_way(yard: Yard, shape: Shape, user: str) -> str | None:
    """The cap that keeps a task of this shape, or a whole --nodes job, from starting anywhere."""
    tasks = shape.nodes or 1
    return cap_passed(yard, shape, user, shape.cpus * tasks, least_gpus(yard, shape) * tasks)


def cap_never_met(yard: Yard, shape: Shape) -> str | None:
    """The cap that the shape breaks all by itself."""
    queue, tasks = yard.settings.queues[shape.queue], shape.nodes or 1
    gpus = least_gpus(yard, shape) * tasks
    asked = {"max_cpus": shape.cpus * tasks, "max_gpus": gpus, "max_gpus_per_user": gpus}
    broken = (cap for cap, count in asked.items() if getattr(queue, cap) is not None and count > getattr(queue, cap))
    return None if shape.preemptible else next(broken, None)


def least_gpus(yard: Yard, shape: Shape) -> int:
    """What --gpu-mem costs depends on the device, and is least on the largest."""
    if shape.gpus >= WHOLE or not shape.gpu_mem_bytes:
        return shape.gpus
    return yard.candidates(shape).least_gpu_share()


def move(yard: Yard, job_id: int, name: str) -> None:
    """Its running tasks are charged to the new queue as well."""
    job, ledger = yard.jobs[job_id], yard.ledger
    for hold in [hold for hold in ledger.holds if hold.lot.job is job]:
        yard.drop_hold(hold)
    slots = {lane: lane.slots for lane in job.lanes.values()}
    for lane, count in slots.items():
        ledger.charge(lane, -count)
    job.plan.queue = name
    for lot in job.lots.values():
        yard.order.set_queued(lot, False)
        lot.shape = in_queue(lot.terms.shape, name)
    for lane, count in slots.items():
        ledger.charge(lane, count)
    yard.touch_plan(job)
    yard.requeue(job)


def move_from_removed(yard: Yard, job_ids: list[int]) -> None:
    for job_id in job_ids:
        if yard.jobs[job_id].plan.queue not in yard.settings.queues:
            move(yard, job_id, DEFAULT_QUEUE)
