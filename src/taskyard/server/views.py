"""What only the core knows, as the API shows it: workers, and the reasons that jobs wait."""

import time
from collections import Counter

from msgspec.structs import asdict

from taskyard.core import admission, contexts, wording
from taskyard.core.explain import Explainer, Explanation
from taskyard.core.job import Job
from taskyard.core.ledger import Worker
from taskyard.core.shares import Usage
from taskyard.core.yard import Yard
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.resources import Gpu
from taskyard.model.spans import Span
from taskyard.model.states import UNSTARTED, State
from taskyard.model.units import amount
from taskyard.server.census import Census


def why(yard: Yard, summary: api.JobSummary, span: Span | None) -> api.Why:
    job = yard.jobs.get(summary.id)
    found = Explainer(yard).explain(job, [span or _unstarted(job)]) if job else Explanation()
    now = time.time()
    return api.Why(
        id=summary.id,
        state=job.tasks.at(span[0]).state if job and span else summary.state,
        waiting=found.waiting,
        waited=max(now - summary.submitted_at, 0),
        needs=found.shape.describe() if found.shape else "",
        reasons=found.reasons,
        expected_start=None if found.expected_in_seconds is None else now + found.expected_in_seconds,
        expected_because=found.expected_because,
        can_fit=found.can_fit,
    )


def _unstarted(job: Job) -> Span:
    """Holds all that wait or are held, and not the runs that have ended before them, which may be very many."""
    return job.tasks.start_of_last(sum(job.counts.get(state, 0) for state in UNSTARTED), UNSTARTED), job.tasks.size


def add_reasons(yard: Yard, summaries: list[api.JobSummary]) -> None:
    waiting = [each for each in summaries if not UNSTARTED.isdisjoint(each.counts)]
    if not waiting:
        return
    explainer = Explainer(yard)
    for summary in waiting:
        if job := yard.jobs.get(summary.id):
            reasons = explainer.explain(job, [_unstarted(job)]).reasons
            summary.reason = reasons[0].code if reasons else None


def queues(census: Census) -> list[api.QueueView]:
    yard = census.yard
    waiting: dict[str, Counter[str]] = {name: Counter() for name in yard.settings.queues}
    for queue, user in census.jobs:
        if queue in waiting:  # or else it is being deleted in this commit
            waiting[queue][user] = census.tasks.get((queue, user, State.WAITING), 0)
    return [_queue_view(yard, name, by_user) for name, by_user in waiting.items()]


def _queue_view(yard: Yard, name: str, waiting: Counter[str]) -> api.QueueView:
    queue, shares = yard.settings.queues[name], yard.ledger.shares
    firm = shares.of_queue(False, name)
    return api.QueueView(
        **asdict(_use_view(name, firm, shares.of_queue(True, name), waiting.total())),
        weight=amount(queue.weight),
        share=queue.weight / yard.settings.total_weight,
        used=max(
            (held / total for held, total in zip(firm.held, yard.ledger.totals(), strict=True) if total), default=0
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


def _use_view(name: str, firm: Usage, preemptible: Usage, waiting: int) -> api.UseView:
    cpus, mem_bytes, gpus = firm.held
    return api.UseView(
        name=name,
        cpus=amount(cpus),
        mem=mem_bytes,
        gpus=amount(gpus),
        running=firm.slots,
        preemptible=preemptible.slots,
        waiting=waiting,
    )


def context_view(yard: Yard, context: Job, caller: Caller) -> api.ContextView:
    rules, shape = contexts.rules(context), context.plan.terms[0].shape
    return api.ContextView(
        id=context.id,
        name=rules.call if rules.call and caller.owns(context.plan.user) else rules.name,
        user=context.plan.user,
        mem=shape.mem_bytes or None,
        gpus=amount(shape.gpus),
        max_replicas=rules.max_replicas,
        deployed=rules.pinned,
        replicas=[
            api.ReplicaView(
                worker=each.lane.worker.name,
                state="loading" if not each.is_loaded else "idle" if each.is_idle else "busy",
                gpus=list(each.lane.gpu_ids),
                deployed=each.is_pinned,
            )
            for each in contexts.replicas(yard, context)
        ],
    )


def workers(yard: Yard) -> list[api.WorkerView]:
    return [worker_view(yard, worker) for _, worker in sorted(yard.ledger.workers.items())]


def worker_view(yard: Yard, worker: Worker) -> api.WorkerView:
    offer, use, belonging = worker.offer, worker.room.use, worker.record.belonging
    outside = admission.gpus_used_outside(worker, yard.settings)
    problems = worker.quarantine and f"quarantined, as {worker.quarantine}", wording.lost_gpus(worker), offer.problem
    return api.WorkerView(
        name=worker.name,
        user=worker.record.belonging.user,
        serves_all=worker.record.belonging.serves_all,
        state=worker.state,
        host=offer.host,
        rack=offer.rack or None,
        pool=worker.record.belonging.pool or None,
        takes="own" if not belonging.serves_all else "accounts" if belonging.switches else "shared",
        pid=offer.pid,
        cpus=amount(offer.cpus),
        cpus_used=amount(use.cpus),
        mem=offer.mem_bytes,
        mem_used=use.mem_bytes,
        memory_percent=worker.load.memory_percent if worker.load else None,
        gpus=[_gpu_view(yard, worker, gpu, gpu.uuid in outside) for gpu in offer.gpus],
        resources={name: amount(count) for name, count in offer.resources.items()},
        resources_used={name: amount(use.resources.get(name, 0)) for name in offer.resources},
        labels=offer.labels,
        running=sum(lane.slots for lane in worker.lanes.values() if not lane.lot.shape.replica),
        replicas=sum(lane.slots for lane in worker.lanes.values() if lane.lot.shape.replica),
        backlog=sum(lane.backlog for lane in worker.lanes.values()),
        problem="; ".join(filter(None, problems)) or None,
    )


def _gpu_view(yard: Yard, worker: Worker, gpu: Gpu, outside_use: bool) -> api.GpuView:
    holders = [
        api.GpuHolder(lane.lot.job.id, lane.lot.job.plan.user, amount(dict(lane.gpus)[gpu.uuid] * lane.slots))
        for lane in yard.ledger.gpu_lanes.get(gpu.uuid, {}).values()
        if lane.slots
    ]
    return api.GpuView(
        id=gpu.id,
        uuid=gpu.uuid,
        model=gpu.model,
        mem=gpu.mem_bytes or None,
        mem_used=worker.load.gpu_used_bytes.get(gpu.uuid) if worker.load else None,
        holders=holders,
        outside_use=outside_use,
        fault=admission.lost_gpus(worker).get(gpu.uuid),
    )
