"""Why a task waits: the admission rules asked again, with their answers put into words. Nothing here changes state."""

from dataclasses import dataclass, field
from functools import cached_property

from taskyard.core.explain import pool_reasons, wording
from taskyard.core.kinds import deadlocks, demand, total_cpus
from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters, queues
from taskyard.core.policy.filters import FilterReason
from taskyard.core.scheduling import cycle, preemption, reservation
from taskyard.core.scheduling.reservation import Reservation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Capacity, Use, Worker
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest
from taskyard.model.spans import Span
from taskyard.model.states import UNSTARTED
from taskyard.model.task_status import DependencyState, TaskStatus
from taskyard.model.text import plural
from taskyard.model.wire import Key


@dataclass(slots=True)
class Explanation:
    waiting: int = 0
    request: ResourceRequest | None = None
    reasons: list[Reason] = field(default_factory=list)
    expected_in_seconds: float | None = None
    expected_because: str = ""
    can_fit: bool = True


class Explainer:
    """Good until the yard changes. It remembers what it has worked out, so that many jobs cost little more than one."""

    def __init__(self, cluster: ClusterState) -> None:
        self.cluster = cluster
        self.reserved = reservation.current(cluster) or reservation.first_of(cluster, cluster.order.heads())
        self._surveys: dict[ResourceRequest, _Survey] = {}
        self._near_the_claim = {
            sharer
            for worker in (self.reserved.claim.workers if self.reserved else ())
            for sharer in cluster.ledger.sharers(worker.capacity, (gpu.uuid for gpu in worker.offer.gpus))
        }

    def explain(self, job: Job, spans: list[Span]) -> Explanation:
        found = Explanation()
        own: dict[tuple[Code, str, str], int] = {}
        groups: dict[int, bool] = {}  # and whether any of its tasks waits only for a worker
        for span in spans:
            for start, stop, status in job.tasks.runs(*span):
                if status.state in UNSTARTED:
                    found.waiting += stop - start
                    causes = self._own_causes(job, status)
                    groups[status.task_config_index] = groups.get(status.task_config_index, False) or not causes
                    for cause in causes:
                        own[cause] = own.get(cause, 0) + stop - start
        for number, ready in groups.items():
            if job.id in self.cluster.loans.borrowers and (reason := self._deadlocks.get(job.group(number))):
                found.reasons.append(reason)
            self._add_refusals(found, job.group(number), ready)
        for (code, message, remedy), count in own.items():
            subject = f"{plural(count, 'task')}: " if job.tasks.size > 1 and count < found.waiting else ""
            found.reasons.append(Reason(code, subject + message, 0, remedy))
        return found

    @cached_property
    def _deadlocks(self) -> dict[TaskGroup, Reason]:
        return deadlocks.reasons(self.cluster)

    def _own_causes(self, job: Job, status: TaskStatus) -> list[tuple[Code, str, str]]:
        if status.is_with_worker:
            allocation = self.cluster.ledger.assignments[status.assignment].allocation
            worker = allocation.worker
            if worker.connected and allocation.replica and self._is_loading(allocation.replica):
                return [
                    (
                        Code.CONTEXT,
                        f"its context (job {allocation.group.request.context}) is loading on {worker.name}",
                        "",
                    )
                ]
            if worker.connected and allocation.backlog and len(allocation.running) >= allocation.slots:
                return [(Code.STARTING, f"in the backlog of {worker.name}, behind others of its job", "")]
            if worker.connected:
                return [(Code.STARTING, f"sent to {worker.name}, and about to start", "")]
            remedy = f"Start that worker again or, if it is dead, run `taskyard forget {worker.name}`."
            return [(Code.STARTING, f"sent to {worker.name}, which has fallen silent", remedy)]
        causes = []
        if status.held:
            causes.append((Code.HELD, "it is held until it is released", f"Run `taskyard release {job.id}`."))
        if job.awaits_others or status.gate is DependencyState.PENDING:
            causes.append((Code.DEPENDENCY, self._awaited(job, status), ""))
        if status.backing_off:
            causes.append((Code.BACK_OFF, "pausing after a failure, before the next retry", ""))
        if job.nodes and not causes and job.group(status.task_config_index).ready.count < job.nodes:
            causes.append((Code.STARTING, "waiting to start together with the job's other tasks", ""))
        if job.at_max_running and not job.group(status.task_config_index).nominations:
            remedy = f"Run `taskyard update {job.id} --max-running N` to let more run."
            causes.append((Code.MAX_RUNNING, f"the job is at its --max-running of {job.config.max_running}", remedy))
        return causes

    def _is_loading(self, replica: Key) -> bool:
        assignment = self.cluster.ledger.assignments.get(replica[0])
        return assignment is not None and replica not in assignment.allocation.running

    def _awaited(self, job: Job, status: TaskStatus) -> str:
        awaited = []
        for dependency in job.depends_on:
            if dependency.kind == "after-each":
                if status.gate is DependencyState.PENDING:
                    awaited.append(f"the same index of job {dependency.parent} to succeed")
            elif dependency.dependency_state is DependencyState.PENDING:
                parent = self.cluster.jobs[dependency.parent]
                task = (
                    f"task {parent.id}.{parent.indexes.index(dependency.position)}" if dependency.position >= 0 else ""
                )
                event = "end" if dependency.kind == "after-any" else dependency.kind.partition("-")[2] or "succeed"
                awaited.append(f"{task or f'job {parent.id}'} to {event}")
        more = f", and {len(awaited) - 3} more" if len(awaited) > 3 else ""
        return f"waiting for {', '.join(awaited[:3])}{more}"

    def _add_refusals(self, found: Explanation, group: TaskGroup, ready: bool) -> None:
        """A task that waits for something else is still told that it could never fit."""
        cluster, job = self.cluster, group.job
        if (request := demand.next_request(cluster, group)) is None:
            found.request = group.request
            message = f"every replica of its context (job {group.request.context}) is busy, or is where it may not run"
            if ready:
                found.reasons.append(Reason(Code.CONTEXT, message, 0, "Wait, or raise the context's max_replicas."))
            return
        found.request = request
        if request not in self._surveys:
            self._surveys[request] = _Survey(cluster, request)
        survey = self._surveys[request]
        pools = pool_reasons.of_pools(cluster, group)
        can_fit = (survey.can_fit or pools.can_fit) and not queues.cap_never_met(cluster, request)
        found.can_fit &= can_fit
        if not ready and can_fit:
            return
        cap = queues.cap_in_the_way(cluster, request, job.config.user)
        pools_answer = (pools.can_fit and not cap) or not (pools.can_fit or survey.can_fit)
        if pools_answer:
            found.reasons += pools.reasons
        if not cluster.ledger.workers:
            if cap and pools.can_fit:
                found.reasons.append(wording.cap_reason(cluster, cap, job, request))
            elif not cluster.settings.pools:
                found.reasons.append(_NO_WORKERS)
            return
        if group.nominations:
            names = {
                place.worker.name for hold in cluster.ledger.nominations if hold.group is group for place in hold.places
            }
            message = f"room is held for it on {', '.join(sorted(names)[:3])}, while preemptible tasks stop"
            found.reasons.append(Reason(Code.EVICTING, message, len(names), "That takes kill_grace at most."))
            if not group.queued:
                return
        refused = (
            _beside_pools(cluster, survey.refused, request) if pools_answer and pools.reasons else dict(survey.refused)
        )
        free = [each for each in survey.admitting if lifetime.lasts(cluster, each, group)]
        if old := [each for each in (*survey.admitting, *survey.evictable) if not lifetime.lasts(cluster, each, group)]:
            found.reasons.append(pool_reasons.too_old(cluster, group, old))
        if job.context and request.on != group.request.on and (others := refused.pop(filters.NOT_NAMED, None)):
            message = f"its context (job {group.request.context}) is idle only on {', '.join(request.on[:3])}"
            found.reasons.append(Reason(Code.CONTEXT, message, len(others), ""))
        if cap := self._cap(group, request, free):
            found.reasons.append(wording.cap_reason(cluster, cap, job, request))
        elif ready and self.reserved and cluster.binds(self.reserved.claim, group):
            takers = [worker for worker in (*free, *survey.evictable) if worker in self._near_the_claim]
            if reserved := [worker for worker in takers if self._is_reserved(self.reserved, group, request, worker)]:
                refused[filters.RESERVED] = reserved
            free = [worker for worker in free if worker not in reserved] if reserved else free
        if request.nodes and (not cap or not survey.can_fit):
            found.reasons.append(wording.nodes_reason(job, request, survey.ever, len(free)))
        elif ready and free and not cap:
            found.reasons.append(wording.round_reason(*total_cpus.left(job), free) if group.request.undealt else _NEXT)
        if ready and self.reserved and self.reserved.claim.group is group:
            found.expected_in_seconds = self.reserved.start - cluster.now
            found.expected_because = wording.basis(self.reserved)
        # What will pass comes first, since that is what the task is really waiting for.
        for refusal in sorted(refused, key=_PASSING_FIRST.index):
            if refusal is filters.BARRED:
                found.reasons.append(wording.barred_reason(cluster, group, refused[refusal]))
            else:
                found.reasons.append(
                    wording.refusal_reason(cluster, refusal, refused[refusal], job, request, self.reserved)
                )

    def _cap(self, group: TaskGroup, request: ResourceRequest, admitting: list[Worker]) -> str | None:
        cluster, user = self.cluster, group.job.config.user
        if (cap := queues.cap_in_the_way(cluster, request, user)) or not (request.gpu_mem_bytes and admitting):
            return cap
        least = min(sum(share for _, share in cycle.place_on(cluster, each, request).gpus) for each in admitting)
        return queues.cap_passed(cluster, request, user, request.cpus, least)

    def _is_reserved(self, reserved: Reservation, group: TaskGroup, request: ResourceRequest, worker: Worker) -> bool:
        cluster = self.cluster
        if filters.passes(filters.CAPACITY, worker, request, cluster.settings):
            return not reservation.allows(cluster, reserved, group, request, [cycle.place_on(cluster, worker, request)])
        clearing = preemption.Planner(cluster, request).clear(worker)
        return clearing is not None and not reservation.allows(cluster, reserved, group, request, [clearing.place])


class _Survey:
    """Every worker's answer to one shape."""

    def __init__(self, cluster: ClusterState, request: ResourceRequest) -> None:
        self.refused: dict[FilterReason, list[Worker]] = {}
        self.admitting: list[Worker] = []
        self.evictable: list[Worker] = []
        for _, worker in sorted(cluster.ledger.workers.items()):
            answers = filters.refusals(filters.SUITABILITY, worker, request, cluster.settings)[:1]
            for refusal in (answers := answers or self._lack_of_capacity(cluster, worker, request)):
                self.refused.setdefault(refusal, []).append(worker)
            if not answers:
                self.admitting.append(worker)
        self.ever = _could_ever_take(cluster, request)
        self.can_fit = self.ever >= (request.nodes or 1)

    def _lack_of_capacity(self, cluster: ClusterState, worker: Worker, request: ResourceRequest) -> list[FilterReason]:
        """Tasks that it could evict are no reason, where something else stands in the way."""
        answers = filters.refusals(filters.CAPACITY, worker, request, cluster.settings)
        if not answers or request.preemptible or not cluster.ledger.preemptible_slots:
            return answers
        if guaranteed := filters.refusals(filters.CAPACITY_AFTER_EVICTION, worker, request, cluster.settings):
            return [each for each in answers if each in guaranteed or each in (filters.GPU_IN_USE, filters.GPU_LOST)]
        self.evictable.append(worker)
        return answers


def _beside_pools(
    cluster: ClusterState, refused: dict[FilterReason, list[Worker]], request: ResourceRequest
) -> dict[FilterReason, list[Worker]]:
    """Less what the pools' own reasons say better: that their workers do not suit, or are on their way out."""
    lasting = _PASSING_FIRST[_PASSING_FIRST.index(filters.OVER_SPLIT) :]
    kept = dict(refused)
    for refusal in refused.keys() & {filters.DRAINING, *lasting}:
        kept[refusal] = [each for each in refused[refusal] if not _is_left_to_pools(cluster, each, request)]
    return {refusal: workers for refusal, workers in kept.items() if workers}


def _could_ever_take(cluster: ClusterState, request: ResourceRequest) -> int:
    """How many workers could each take one at the same time if all were idle, counted up to as many as it needs."""
    uses: dict[Capacity, Use] = {}
    gpus: dict[str, int] = {}
    count = 0
    for worker in cluster.ledger.workers.values():
        if not _is_left_to_pools(cluster, worker, request) and filters.passes(
            filters.PERMANENT, worker, request, cluster.settings
        ):
            use = uses.setdefault(worker.capacity, Use(gpus))
            split = filters.split_cpus(worker, request, cluster.settings)
            if filters.fits(worker, use, request) and (split is None or use.cpus + request.cpus <= split):
                use.charge(request, filters.pick_gpus(worker, use, request) or (), +1)
                if (count := count + 1) >= request.nodes:
                    break
    return count


def _is_left_to_pools(cluster: ClusterState, worker: Worker, request: ResourceRequest) -> bool:
    """A pool's workers come and go, so it is the pool that says what they could ever take."""
    if worker.offer.automatic:
        return bool(cluster.settings.pools)
    return worker.record.ownership.pool in cluster.settings.pools and not (request.on or request.nodes)


def misfit(cluster: ClusterState, job: Job) -> str | None:
    """A warning, if there are workers and the job could never start on them."""
    group = job.group(job.config.shown_config_index)
    request = demand.request_on_a_new_worker(group)
    pools, ever = pool_reasons.of_pools(cluster, group), _could_ever_take(cluster, request)
    if not (cluster.ledger.workers or cluster.settings.pools):
        return None
    if pools.can_fit:
        ever = request.nodes or 1
    if ever == 0 and pools.reasons:
        reason = pools.reasons[0]
    elif ever == 0:
        refused: dict[FilterReason, list[Worker]] = {}
        for worker in cluster.ledger.workers.values():
            refused.setdefault(filters.refusals(filters.PERMANENT, worker, request, cluster.settings)[0], []).append(
                worker
            )
        refusal = min(refused, key=_PASSING_FIRST.index)
        reason = wording.refusal_reason(cluster, refusal, refused[refusal], job, request, None)
    elif ever < request.nodes:
        reason = wording.nodes_reason(job, request, ever, 0)
    elif cap := queues.cap_never_met(cluster, request):
        reason = wording.cap_reason(cluster, cap, job, request)
    else:
        return None
    return f"job {job.id} will wait, since no worker can ever fit it: {reason.message}.\n{reason.remedy}"


_NO_WORKERS = Reason(Code.NO_WORKERS, "no worker is attached", 0, "Start one: `taskyard worker`.")
_NEXT = Reason(Code.STARTING, "next in line for room that is free", 0, "")
_PASSING_FIRST = [
    filters.RESERVED,
    filters.SPLIT_IN_USE,
    filters.BUSY,
    filters.GPU_IN_USE,
    filters.GPU_LOST,
    filters.TASK_LIMIT,
    filters.MEMORY_PRESSURE,
    filters.DISK_PRESSURE,
    filters.SETTLING,
    filters.UPGRADING,
    filters.QUARANTINED,
    filters.BARRED,
    filters.DRAINING,
    filters.UNREACHABLE,
    filters.EXCLUDED,
    filters.OVER_SPLIT,
    filters.TOO_BIG,
    filters.UNKNOWN_RESOURCE,
    filters.OTHER_PYTHON,
    filters.LABELS,
    filters.NOT_NAMED,
    filters.AVOIDED,
    filters.NOT_THEIRS,
]
