"""What only the core knows, as the API shows it: workers, and the reasons that jobs wait."""

import time
from collections import Counter

from msgspec.structs import asdict

from taskyard.core.explain import wording
from taskyard.core.explain.explainer import Explainer, Explanation
from taskyard.core.kinds import contexts
from taskyard.core.policy import filters
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.fair_share import Usage
from taskyard.core.state.job import Job
from taskyard.core.state.ledger import Worker
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.resources import Gpu
from taskyard.model.spans import Span
from taskyard.model.states import UNSTARTED, State
from taskyard.model.units import amount
from taskyard.server.monitoring.job_counts import JobCounts


def why(cluster: ClusterState, summary: api.JobSummary, span: Span | None) -> api.Why:
    job = cluster.jobs.get(summary.id)
    found = Explainer(cluster).explain(job, [span or _unstarted(job)]) if job else Explanation()
    now = time.time()
    return api.Why(
        id=summary.id,
        state=job.tasks.at(span[0]).state if job and span else summary.state,
        waiting=found.waiting,
        waited=max(now - summary.submitted_at, 0),
        needs=found.request.describe() if found.request else "",
        reasons=found.reasons,
        expected_start=None if found.expected_in_seconds is None else now + found.expected_in_seconds,
        expected_because=found.expected_because,
        can_fit=found.can_fit,
    )


def _unstarted(job: Job) -> Span:
    """Holds all that wait or are held, and not the runs that have ended before them, which may be very many."""
    return job.tasks.start_of_last(sum(job.counts.get(state, 0) for state in UNSTARTED), UNSTARTED), job.tasks.size


def add_reasons(cluster: ClusterState, summaries: list[api.JobSummary]) -> None:
    waiting = [each for each in summaries if not UNSTARTED.isdisjoint(each.counts)]
    if not waiting:
        return
    explainer = Explainer(cluster)
    for summary in waiting:
        if job := cluster.jobs.get(summary.id):
            reasons = explainer.explain(job, [_unstarted(job)]).reasons
            summary.reason = reasons[0].code if reasons else None


def queues(job_counts: JobCounts) -> list[api.QueueView]:
    cluster = job_counts.cluster
    waiting: dict[str, Counter[str]] = {name: Counter() for name in cluster.settings.queues}
    for queue, user in job_counts.jobs:
        if queue in waiting:  # or else it is being deleted in this commit
            waiting[queue][user] = job_counts.tasks.get((queue, user, State.WAITING), 0)
    return [_queue_view(cluster, name, by_user) for name, by_user in waiting.items()]


def _queue_view(cluster: ClusterState, name: str, waiting: Counter[str]) -> api.QueueView:
    queue, shares = cluster.settings.queues[name], cluster.ledger.shares
    guaranteed = shares.of_queue(False, name)
    return api.QueueView(
        **asdict(_use_view(name, guaranteed, shares.of_queue(True, name), waiting.total())),
        weight=amount(queue.weight),
        share=queue.weight / cluster.settings.total_weight,
        used=max(
            (held / total for held, total in zip(guaranteed.held, cluster.ledger.totals(), strict=True) if total),
            default=0,
        ),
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


def context_view(cluster: ClusterState, context: Job, caller: Caller) -> api.ContextView:
    rules, request = contexts.rules(context), context.config.task_configs[0].request
    return api.ContextView(
        id=context.id,
        name=rules.call if rules.call and caller.owns(context.config.user) else rules.name,
        user=context.config.user,
        mem=request.mem_bytes or None,
        gpus=amount(request.gpus),
        max_replicas=rules.max_replicas,
        deployed=rules.pinned,
        replicas=[
            api.ReplicaView(
                worker=each.allocation.worker.name,
                state="loading" if not each.is_loaded else "idle" if each.is_idle else "busy",
                gpus=list(each.allocation.gpu_ids),
                deployed=each.is_pinned,
            )
            for each in contexts.replicas(cluster, context)
        ],
    )


def workers(cluster: ClusterState) -> list[api.WorkerView]:
    return [worker_view(cluster, worker) for _, worker in sorted(cluster.ledger.workers.items())]


def worker_view(cluster: ClusterState, worker: Worker) -> api.WorkerView:
    offer, use, ownership = worker.offer, worker.capacity.use, worker.record.ownership
    outside = filters.gpus_used_outside(worker, cluster.settings)
    problems = worker.quarantine and f"quarantined, as {worker.quarantine}", wording.lost_gpus(worker), offer.problem
    return api.WorkerView(
        name=worker.name,
        user=worker.record.ownership.user,
        serves_all=worker.record.ownership.serves_all,
        state=worker.state,
        host=offer.host,
        rack=offer.rack or None,
        pool=worker.record.ownership.pool or None,
        takes="own" if not ownership.serves_all else "accounts" if ownership.switches else "shared",
        pid=offer.pid,
        cpus=amount(offer.cpus),
        cpus_used=amount(use.cpus),
        mem=offer.mem_bytes,
        mem_used=use.mem_bytes,
        memory_percent=worker.load.memory_percent if worker.load else None,
        gpus=[_gpu_view(cluster, worker, gpu, gpu.uuid in outside) for gpu in offer.gpus],
        resources={name: amount(count) for name, count in offer.resources.items()},
        resources_used={name: amount(use.resources.get(name, 0)) for name in offer.resources},
        labels=offer.labels,
        running=sum(
            allocation.slots for allocation in worker.allocations.values() if not allocation.group.request.replica
        ),
        replicas=sum(
            allocation.slots for allocation in worker.allocations.values() if allocation.group.request.replica
        ),
        backlog=sum(allocation.backlog for allocation in worker.allocations.values()),
        problem="; ".join(filter(None, problems)) or None,
    )


def _gpu_view(cluster: ClusterState, worker: Worker, gpu: Gpu, outside_use: bool) -> api.GpuView:
    holders = [
        api.GpuHolder(
            allocation.group.job.id,
            allocation.group.job.config.user,
            amount(dict(allocation.gpus)[gpu.uuid] * allocation.slots),
        )
        for allocation in cluster.ledger.gpu_allocations.get(gpu.uuid, {}).values()
        if allocation.slots
    ]
    return api.GpuView(
        id=gpu.id,
        uuid=gpu.uuid,
        model=gpu.model,
        mem=gpu.mem_bytes or None,
        mem_used=worker.load.gpu_used_bytes.get(gpu.uuid) if worker.load else None,
        holders=holders,
        outside_use=outside_use,
        fault=filters.lost_gpus(worker).get(gpu.uuid),
    )
