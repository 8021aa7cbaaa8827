"""Put the reasons why a task waits into words: what holds for which workers, and what would lift it."""

from math import inf

from taskyard.core.explain import advice
from taskyard.core.lifecycle import membership
from taskyard.core.policy import filters, queues
from taskyard.core.policy.filters import FilterReason
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import CPUS, GPUS
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Use, Worker
from taskyard.model.configuration.settings import Settings
from taskyard.model.reasons import Code, Reason
from taskyard.model.reporting.worker_words import can_forget, explain_state, who_can
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import WorkerState
from taskyard.model.text import plural
from taskyard.model.units import WHOLE, amount, format_duration, format_size

_EXAMPLES = 3


def refusal_reason(
    cluster: ClusterState,
    refusal: FilterReason,
    workers: list[Worker],
    job: Job,
    request: ResourceRequest,
    reserved: Reservation | None,
) -> Reason:
    """Say that these workers were refused for this reason, with a few examples and a remedy."""
    settings, first = cluster.settings, workers[0].name
    reserver = reserved.claim.group.job if reserved else None
    labels = ", ".join(f"{key}={value}" for key, value in filters.wanted_labels(request, settings))
    missing = ", ".join(name for name, _ in request.resources if name not in workers[0].offer.resources)
    state, remedy = {
        filters.UPGRADING: ("upgrading", "A worker takes work again once its running tasks have ended."),
        filters.QUARANTINED: (
            "quarantined",
            f"Wait. Once the cause is fixed, {who_can(workers[0].manager)} run `taskyard resume {first}`.",
        ),
        filters.SETTLING: ("still attaching", ""),
        filters.EXCLUDED: (
            "in exclude_workers",
            "An admin can lift that with `taskyard config unset exclude_workers`.",
        ),
        filters.LABELS: (f"not labelled {labels}", "Start a worker with that --label"),
        filters.SMALL_TMP: (
            f"without {format_size(request.tmp_bytes)} of temporary disk",
            f"Drop that need with `taskyard update {job.id} --tmp 0B`, or start a worker whose TMPDIR is larger.",
        ),
        filters.OTHER_PYTHON: (
            f"without Python {request.python}, which its calls need",
            "Start a worker under that Python, or one that shares the submitter's files.",
        ),
        filters.NOT_NAMED: (f"not among --on {', '.join(request.on)}", "Attach that worker"),
        filters.NOT_THEIRS: (
            "only for another user's tasks",
            "Start one of your own with `taskyard worker`, or ask an admin for a --shared one.",
        ),
        filters.AVOIDED: ("in --avoid", "Attach another worker"),
        filters.UNKNOWN_RESOURCE: (f"without the resource {missing}", "Start a worker with --resource NAME=N."),
        filters.TOO_BIG: ("too small", "or attach a larger worker."),
        filters.OVER_SPLIT: (
            f"too small in the part that strict sharing gives queue {request.queue}",
            "ask an admin to raise the queue's weight, or submit with --preemptible.",
        ),
        filters.SPLIT_IN_USE: (
            f"at the quota of queue {request.queue}",
            "Wait for the queue's tasks to end, or submit with --preemptible to use idle capacity.",
        ),
        filters.TASK_LIMIT: (
            "at the task limit",
            "Wait for a task to end, or ask an admin to raise max_tasks_per_worker.",
        ),
        filters.MEMORY_PRESSURE: (
            f"at or over {settings.max_memory_percent}% of memory in use",
            "Free some memory there, or ask an admin to raise max_memory_percent.",
        ),
        filters.DISK_PRESSURE: (
            f"under {format_size(settings.min_free_disk)} of free disk",
            "Free some disk there. An admin can delete old output with `taskyard prune --older-than 7d`, or lower"
            " min_free_disk.",
        ),
        filters.BUSY: ("busy", "Wait for running tasks to end."),
        filters.GPU_IN_USE: (
            "short of GPUs that no outside program is using",
            "Stop that program (see `nvidia-smi`), or ask an admin to raise gpu_busy_above.",
        ),
        filters.GPU_LOST: (
            "short of working GPUs",
            "Check `nvidia-smi` there. A GPU is handed out again as soon as it answers.",
        ),
        filters.RESERVED: (
            f"reserved for job {reserver.id if reserver else ''}, which is ahead"
            + (" and has waited for over a day" if reserver and reserver.overdue else ""),
            "A --time short enough to end before that job starts would let it in, as would --preemptible."
            if settings.backfill
            else "Wait for that job to start, or submit with --preemptible.",
        ),
    }.get(refusal) or _out_of_service(cluster, workers)
    match refusal:
        case filters.TOO_BIG | filters.OVER_SPLIT:
            remedy = f"{advice.ask_for_less(job, request, workers, settings)}, {remedy}"
        case filters.LABELS:
            remedy += f", or {advice.other_labels(job, request, workers, settings)}."
        case filters.NOT_NAMED:
            remedy += f", or {advice.other_worker(job, request, workers)}."
        case filters.AVOIDED:
            remedy += f", or {advice.avoid_fewer(job, request, workers)}."
    if refusal is filters.BUSY and (silent := _silent_holder(cluster, workers)):
        steps = f"If it is dead, {can_forget(silent, cluster.ledger.workers[silent].manager)}"
        remedy = f"{silent} is silent and holds resources, until it is started again. {steps}."
    owners = (each.record.ownership.user for each in cluster.ledger.workers.values())
    if refusal is filters.NOT_THEIRS and job.user in owners:
        remedy = ""
    examples = [_example(refusal, worker, request, settings) for worker in workers[:_EXAMPLES]]
    if reserved and reserver is job and refusal is filters.BUSY:
        names = [worker.name for worker in reserved.claim.workers[:_EXAMPLES]]
        examples.append(f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} reserved for this job")
    more = "; ..." if len(workers) > _EXAMPLES else ""
    message = f"{plural(len(workers), 'worker')} {'is' if len(workers) == 1 else 'are'} {state}"
    return Reason(refusal.code, f"{message}: {'; '.join(examples)}{more}", len(workers), remedy)


def _out_of_service(cluster: ClusterState, workers: list[Worker]) -> tuple[str, str]:
    """Return the states of workers that are away or draining, and the first one's remedy, as `workers` gives them."""
    states = dict.fromkeys(each.state for each in workers if each.state is not WorkerState.READY)
    if not states:  # the automatic worker, which has yet to be told that there is a pool
        return WorkerState.DRAINING, ""
    first = next(each for each in workers if each.state in states)
    words = explain_state(
        first.state,
        first.name,
        membership.is_leaving(cluster, first),
        who_can(first.manager),
        first.drain,
        first.offer.host,
    )
    return " or ".join(states), f"Worker {first.name}: {words}"


def barred_reason(cluster: ClusterState, group: TaskGroup, workers: list[Worker]) -> Reason:
    """Say why these workers are avoided. The errors themselves are private to the job's owner, and so are left out."""
    examples = "; ".join(_why_barred(cluster, group, each.name) for each in workers[:_EXAMPLES])
    more = "; ..." if len(workers) > _EXAMPLES else ""
    message = f"{plural(len(workers), 'worker')} {'is' if len(workers) == 1 else 'are'} avoided: {examples}{more}"
    remedy = (
        f"`taskyard show {group.job.id}` has the failures."
        f" Wait for another worker. Once the cause is fixed, {who_can(workers[0].manager)} run"
        f" `taskyard resume {workers[0].name}`."
    )
    return Reason(filters.BARRED.code, message, len(workers), remedy)


def _why_barred(cluster: ClusterState, group: TaskGroup, name: str) -> str:
    """Say why the group's tasks avoid the worker with this name."""
    track = group.job.track
    if track and (until := track.barred.get(name)):
        pause = "" if until == inf else f", so it gets none for {format_duration(max(until - cluster.now, 1))}"
        return f"the job's tasks keep failing on {name} and not elsewhere{pause}"
    if name in group.task_config.failed_on:
        return f"an attempt failed on {name}, so the retry prefers another worker"
    return f"{name} could not launch it"


def _silent_holder(cluster: ClusterState, workers: list[Worker]) -> str | None:
    """Return the name of a disconnected worker whose tasks hold resources of these workers, if there is one."""
    ledger = cluster.ledger
    absent = [each for each in ledger.workers.values() if not each.connected]
    holders = {
        sharer: holder.name
        for holder in absent
        if holder.state is WorkerState.UNREACHABLE
        for allocation in holder.allocations.values()
        for sharer in ledger.sharers(allocation.capacity, (uuid for uuid, _ in allocation.gpus))
        if sharer is not holder
    }
    return next(filter(None, map(holders.get, workers)), None) if holders else None


def cap_reason(cluster: ClusterState, cap: str, job: Job, request: ResourceRequest) -> Reason:
    """Say that a cap of the job's queue is in the way, either for now or for good."""
    limit, shares = amount(getattr(cluster.settings.queues[request.queue], cap)), cluster.ledger.shares
    setting = f"queues.{request.queue}.{cap}"
    if queues.cap_never_met(cluster, request) == cap:
        message = f"it needs more than the {limit} of {setting}"
        less = advice.stay_under_cap(job, request, cpus=cap == "max_cpus", limit=round(limit * WHOLE))
        return Reason(Code.QUOTA, message, 0, f"{less}, or use another queue.")
    own = cap == "max_gpus_per_user"
    usage = shares.of_user(False, request.queue, job.user) if own else shares.of_queue(False, request.queue)
    held = plural(amount(usage.held[CPUS if cap == "max_cpus" else GPUS]), "CPU" if cap == "max_cpus" else "GPU")
    message = f"{job.user if own else f'queue {request.queue}'} holds {held}, and {setting} is {limit}"
    remedy = "Wait for those tasks to end, or submit with --preemptible to use idle capacity."
    return Reason(Code.QUOTA, message, 0, remedy)


def nomination_reason(cluster: ClusterState, group: TaskGroup) -> Reason:
    """Say that the group waits for the tasks that it has preempted to stop."""
    names = {place.worker.name for each in cluster.ledger.nominations if each.group is group for place in each.places}
    message = f"resources are held for it on {', '.join(sorted(names)[:3])}, while preemptible tasks stop"
    return Reason(Code.EVICTING, message, len(names), "That takes kill_grace at most.")


def no_free_replica(group: TaskGroup) -> Reason:
    """Say that the group's calls wait for a replica, and that no more may be loaded."""
    message = f"every replica of its context (job {group.request.context}) is busy, or is where it may not run"
    return Reason(Code.CONTEXT, message, 0, "Wait, or raise the context's max_replicas.")


def replica_elsewhere(request: ResourceRequest, others: list[Worker]) -> Reason:
    """Say that a call waits for the workers with an idle replica, and so does not use the `others`."""
    message = f"its context (job {request.context}) is idle only on {', '.join(request.on[:3])}"
    return Reason(Code.CONTEXT, message, len(others), "")


def _example(refusal: FilterReason, worker: Worker, request: ResourceRequest, settings: Settings) -> str:
    """Name one refused worker, with the figures that show why."""
    match refusal:
        case filters.TOO_BIG:
            problem = f" ({worker.offer.problem})" if request.gpu_count and worker.offer.problem else ""
            return f"{worker.name} has {' and '.join(total for _, total in _short(worker, Use({}), request))}{problem}"
        case filters.BUSY:
            parts = (f"{free} of {total}" for free, total in _short(worker, worker.capacity.use, request))
            return f"{worker.name} has {' and '.join(parts)} free"
        case filters.OVER_SPLIT:
            split = filters.split_cpus(worker, request, settings)
            return f"that is {plural(amount(split or 0), 'CPU')} on {worker.name}"
        case filters.SPLIT_IN_USE:
            held = worker.capacity.queue_cpus.get(request.queue, 0)
            split = filters.split_cpus(worker, request, settings)
            return f"it holds {amount(held)} of its {plural(amount(split or 0), 'CPU')} on {worker.name}"
        case filters.TASK_LIMIT:
            return f"{worker.name} runs {worker.slots} of {filters.max_tasks(worker, settings)}"
        case filters.MEMORY_PRESSURE if worker.load:
            return f"{worker.name} uses {worker.load.memory_percent:.0f}%"
        case filters.DISK_PRESSURE if worker.load:
            return f"{worker.name} has {format_size(worker.load.free_disk_bytes)}"
        case filters.GPU_IN_USE:
            outside = filters.gpus_used_outside(worker, settings)
            return f"{worker.name} has GPU {', '.join(g.id for g in worker.offer.gpus if g.uuid in outside)} in use"
        case filters.GPU_LOST:
            return f"on {worker.name}, {lost_gpus(worker)}"
        case filters.SMALL_TMP:
            return f"{worker.name} has {format_size(worker.offer.tmp_bytes)}"
        case filters.OTHER_PYTHON:
            return f"{worker.name} has Python {worker.offer.python}"
        case filters.QUARANTINED:
            return f"{worker.name}, as {worker.quarantine or f'it could not launch a job of {request.user}'}"
    return worker.name


def lost_gpus(worker: Worker) -> str:
    """Say which of the worker's GPUs are withdrawn, and why. It is empty if none is."""
    lost = filters.lost_gpus(worker)
    return ", ".join(f"GPU {gpu.id} is withdrawn ({lost[gpu.uuid]})" for gpu in worker.offer.gpus if gpu.uuid in lost)


def _short(worker: Worker, use: Use, request: ResourceRequest) -> list[tuple[str, str]]:
    """Return what is free and what there is in all, as text, for each resource of which too little is free."""
    offer, short = worker.offer, []
    if (cpus := offer.cpus - use.cpus) < request.cpus:
        short.append((f"{amount(max(cpus, 0))}", plural(amount(offer.cpus), "CPU")))
    if request.mem_bytes and (mem := offer.mem_bytes - use.mem_bytes) < request.mem_bytes:
        short.append((format_size(max(mem, 0)), f"{format_size(offer.mem_bytes)} of memory"))
    for name, count in request.resources:
        if (left := offer.resources[name] - use.resources.get(name, 0)) < count:
            short.append((f"{amount(max(left, 0))}", f"{amount(offer.resources[name])} {name}"))
    if filters.pick_gpus(worker, use, request) is None:
        usable = filters.usable_gpus(worker, request)
        free = [WHOLE - use.gpus.get(gpu.uuid, 0) for gpu in usable]
        total = plural(len(usable), "GPU" if len(usable) == len(offer.gpus) else "whole GPU")
        if request.gpu_mem_bytes and offer.gpus:
            largest = max(gpu.mem_bytes for gpu in offer.gpus)
            total += f" of up to {format_size(largest)}" if largest else " of unknown size"
        short.append((f"{free.count(WHOLE)}" if request.gpus >= WHOLE else f"{amount(max(free, default=0))}", total))
    return short
