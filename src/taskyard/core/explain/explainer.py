"""Answer `why`: say what a job's tasks are waiting for. Nothing here changes state.

Which workers would take a task is decided by `scheduling.decision`, as it is for the scheduling cycle. This module adds
what the task itself waits for, and chooses which of the reasons to tell.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from taskyard.core.explain import booking_reasons, pool_reasons, wording
from taskyard.core.explain.root_causes import RootCauses
from taskyard.core.kinds import catalog
from taskyard.core.policy import filters, queues
from taskyard.core.policy.alike import AlikeWorkers
from taskyard.core.policy.filters import FilterReason
from taskyard.core.scheduling import headroom, reservation
from taskyard.core.scheduling.decision import Decision, Survey
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Capacity, Use, Worker
from taskyard.model.addressing.spans import Span
from taskyard.model.reasons import Code, Reason
from taskyard.model.reporting.worker_words import can_forget
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import UNSTARTED
from taskyard.model.task_status import DependencyState, TaskStatus
from taskyard.model.text import plural

_Cause = tuple[Code, str, str]  # a reason's code, message and remedy
_Refused = dict[FilterReason, list[Worker]]
_NO_WORKERS = Reason(Code.NO_WORKERS, "no worker is attached", 0, "Start one: `taskyard worker`.")

# The order in which refusals are told. What will pass comes first, since that is what the task is really waiting for.
_PASSING = [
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
]
_LASTING = [
    filters.OVER_SPLIT,
    filters.TOO_BIG,
    filters.SMALL_TMP,
    filters.UNKNOWN_RESOURCE,
    filters.OTHER_PYTHON,
    filters.LABELS,
    filters.NOT_NAMED,
    filters.AVOIDED,
    filters.NOT_THEIRS,
]
_PASSING_FIRST = _PASSING + _LASTING


@dataclass(slots=True)
class Explanation:
    """Why some tasks of one job have not started."""

    waiting: int = 0  # how many have not
    request: ResourceRequest | None = None  # what the next of them needs
    reasons: list[Reason] = field(default_factory=list)
    can_fit: bool = True  # False if no present worker or pool could ever run one of them


class Explainer:
    """Explains waiting jobs, and is valid until the cluster changes.

    It remembers what it has worked out, so that many jobs cost little more than one.
    """

    def __init__(self, cluster: ClusterState, *, codes_only: bool = False) -> None:
        """Make an explainer for the cluster as it is now.

        With `codes_only`, one worker stands for all that are like it. That is quicker, but the reasons then count too
        few workers.
        """
        self.cluster, self._codes_only = cluster, codes_only
        self._surveys: dict[ResourceRequest, tuple[Survey, int]] = {}  # each with its `_could_ever_take`
        self._root_causes = RootCauses(cluster, self._never_fits)

    def _heads(self) -> Iterable[TaskGroup]:
        """Return the groups that are first in their lines. As in a cycle, one stands for a crowded family."""
        return self.cluster.order.heads(lambda _: headroom.nothing)

    @cached_property
    def reserved(self) -> reservation.Reservation | None:
        """The reservation. Working it out passes over running tasks, so that is put off until it is needed."""
        return reservation.current(self.cluster) or reservation.first_of(self.cluster, self._heads())

    @cached_property
    def _decision(self) -> Decision:
        return Decision(self.cluster, self.reserved)

    def _decision_for(self, job: Job, survey: Survey) -> Decision:
        """Return the checks for a job, without the reservation if that can neither be its own nor be in its way."""
        if survey.admitting or survey.evictable or job in self._possible_reservers:
            return self._decision
        return Decision(self.cluster)

    @cached_property
    def _possible_reservers(self) -> set[Job]:
        claim = self.cluster.reservations.claim
        return {group.job for group in self._heads()} | ({claim.group.job} if claim else set())

    def explain(self, job: Job, spans: list[Span]) -> Explanation:
        """Return why those of these tasks that have not started are waiting."""
        found = Explanation()
        own: dict[_Cause, int] = {}  # how many tasks each holds back
        groups: dict[int, bool] = {}  # whether any task of each group waits only for a worker
        is_one = sum(stop - start for start, stop in spans) == 1
        for start, stop, status in job.tasks.runs_in(spans):
            if status.state in UNSTARTED:
                found.waiting += stop - start
                causes = self._own_causes(job, status, start if is_one else None)
                groups[status.task_config_index] = groups.get(status.task_config_index, False) or not causes
                for cause in causes:
                    own[cause] = own.get(cause, 0) + stop - start
        for number, is_ready in groups.items():
            if job.kind.lineage and (reason := self._deadlocked.get(job.group(number))):
                found.reasons.append(reason)
            self._explain_group(found, job.group(number), is_ready)
        for (code, message, remedy), count in own.items():
            subject = f"{plural(count, 'task')}: " if job.tasks.size > 1 and count < found.waiting else ""
            found.reasons.append(Reason(code, subject + message, 0, remedy))
        return found

    @cached_property
    def _deadlocked(self) -> dict[TaskGroup, Reason]:
        return catalog.deadlocked_groups(self.cluster)

    def _own_causes(self, job: Job, status: TaskStatus, position: int | None) -> list[_Cause]:
        """Return what keeps a task with this status from being offered to any worker, or from starting on its own.

        `position` is given if only that task is asked about.
        """
        if status.is_with_worker:
            return [self._cause_on_worker(self.cluster.ledger.assignments[status.assignment].allocation)]
        causes, group = [], job.group(status.task_config_index)
        if status.held:
            causes.append((Code.HELD, "it is held until it is released", f"Run `taskyard release {job.id}`."))
        if job.config.awaits_begin:
            causes.append((Code.BEGIN_TIME, "its time to begin has not come", ""))
        is_gated = status.gate is DependencyState.PENDING
        if is_gated and (awaited := job.kind.explain_gate(position)):
            causes.append((Code.DEPENDENCY, f"waiting for {awaited}", ""))
            is_gated = False
        if job.awaits_others or is_gated:
            causes.append(self._dependency_cause(job, status))
        if status.backing_off:
            causes.append((*job.kind.explain_pause(), ""))
        if job.kind.starts_together and not causes and group.ready.count < job.kind.tasks_at_once:
            causes.append((Code.STARTING, "waiting to start together with the job's other tasks", ""))
        if job.at_max_running and not group.nominations:
            remedy = (
                f"Run `taskyard update {job.id} --max-running {2 * (job.config.max_running or 1)}` to let more run."
            )
            causes.append((Code.MAX_RUNNING, f"the job is at its --max-running of {job.config.max_running}", remedy))
        return causes

    def _cause_on_worker(self, allocation: Allocation) -> _Cause:
        """Return why a task that has been assigned to this allocation has not started."""
        worker = allocation.worker
        if worker.awaited:
            return Code.STARTING, f"sent to {worker.name}, which is reconnecting", ""
        if not worker.connected:
            remedy = f"Wait for that worker to return. If it is dead, {can_forget(worker.name, worker.manager)}."
            return Code.STARTING, f"sent to {worker.name}, which has fallen silent", remedy
        stages = worker.load.preparing if worker.load else {}
        if stage := stages.get(allocation.job.id) or stages.get(allocation.group.request.context):
            return Code.PREPARING, f"{worker.name} is {stage}", ""
        loading = self.cluster.ledger.assignments.get(allocation.replica[0]) if allocation.replica else None
        if loading and allocation.replica not in loading.allocation.running:
            return Code.CONTEXT, f"its context (job {allocation.group.request.context}) is loading on {worker.name}", ""
        if allocation.backlog and len(allocation.running) >= allocation.slots:
            return Code.STARTING, f"in the backlog of {worker.name}, behind others of its job", ""
        return Code.STARTING, f"sent to {worker.name}, and about to start", ""

    def _dependency_cause(self, job: Job, status: TaskStatus) -> _Cause:
        """Return which dependencies a task waits for and, if waiting will never meet them, what would."""
        awaited = self._awaited(job, status)
        if (root := self._root_causes.upstream_of(job)) is None:
            return Code.DEPENDENCY, awaited, ""
        owner = (
            "" if root.job.user == job.user else f"Job {root.job.id} is {root.job.user}'s, so ask them or an admin. "
        )
        return Code.DEPENDENCY, f"{awaited}, but {root.message}", owner + root.remedy

    def _never_fits(self, job: Job, span: Span) -> Reason | None:
        """Return why some waiting task in this span could never be placed, or None if each could."""
        statuses = (status for *_, status in job.tasks.runs_in([span]) if status.state in UNSTARTED)
        for number in dict.fromkeys(status.task_config_index for status in statuses):
            if reason := _misfit_reason(self.cluster, job.group(number)):
                return reason
        return None

    def _awaited(self, job: Job, status: TaskStatus) -> str:
        """Say which dependencies a task with this status is waiting for."""
        awaited = []
        for dependency in job.depends_on:
            if dependency.kind == "after-each":
                if status.gate is DependencyState.PENDING:
                    awaited.append(f"the same index of job {dependency.parent} to succeed")
            elif dependency.dependency_state is DependencyState.PENDING:
                parent = self.cluster.jobs[dependency.parent]
                subject = f"job {parent.id}"
                if dependency.position >= 0:
                    subject = f"task {parent.id}.{parent.indexes.index(dependency.position)}"
                event = "end" if dependency.kind == "after-any" else dependency.kind.partition("-")[2] or "succeed"
                awaited.append(f"{subject} to {event}")
        more = f", and {len(awaited) - 3} more" if len(awaited) > 3 else ""
        return f"waiting for {', '.join(awaited[:3])}{more}"

    def _survey(self, request: ResourceRequest) -> tuple[Survey, int]:
        """Return what the filters say of each worker now, and how many workers could ever take the request at once."""
        if request not in self._surveys:
            survey = Survey(self.cluster, request, self._alike, 1 if self._codes_only else None)
            self._surveys[request] = survey, _could_ever_take(self.cluster, request)
        return self._surveys[request]

    @cached_property
    def _alike(self) -> AlikeWorkers:
        """The workers, grouped so that the filters give the same answer for all in a group.

        With `codes_only`, the vetoes too are checked on one worker of each group, so a worker that a veto may single
        out is kept apart.
        """

        def stands_out(worker: Worker) -> bool:
            return self._codes_only and self._decision.may_single_out(worker)

        return AlikeWorkers(self.cluster.ledger, self.cluster.settings, stands_out)

    def _explain_group(self, found: Explanation, group: TaskGroup, is_ready: bool) -> None:
        """Add why no worker takes the group's next task. One that is not ready is told only if it could never fit."""
        cluster, job = self.cluster, group.job
        request = job.kind.next_request(group.request)
        found.request = request or group.request
        if request is None:
            if is_ready:
                found.reasons.append(wording.no_free_replica(group))
            return
        survey, ever = self._survey(request)
        workers_can_fit, pools = ever >= job.kind.tasks_at_once, pool_reasons.of_pools(cluster, group)
        can_fit = (workers_can_fit or pools.can_fit) and not queues.cap_never_met(cluster, request)
        found.can_fit &= can_fit
        if can_fit and not is_ready:
            return
        cap = queues.cap_in_the_way(cluster, request, job.user)
        refused = dict(survey.refused)
        # Pools matter if they would add a worker for it, or if nothing else could ever run it.
        if pools.reasons and (not cap if pools.can_fit else not workers_can_fit):
            found.reasons += pools.reasons
            refused = _without_pool_workers(cluster, refused, request)
        if not cluster.ledger.workers:
            if cap and pools.can_fit:
                found.reasons.append(wording.cap_reason(cluster, cap, job, request))
            elif not cluster.settings.pools:
                found.reasons.append(_NO_WORKERS)
            return
        if group.nominations:
            found.reasons.append(wording.nomination_reason(cluster, group))
            if not group.queued:
                return
        self._explain_workers(found, group, request, refused, is_ready)

    def _explain_workers(
        self, found: Explanation, group: TaskGroup, request: ResourceRequest, refused: _Refused, is_ready: bool
    ) -> None:
        """Add the verdict on the workers that pass the filters, and then the reasons of those that are `refused`."""
        cluster, job = self.cluster, group.job
        survey, ever = self._survey(request)
        decision = self._decision_for(job, survey)
        verdict, reserved = decision.judge(group, request, survey), decision.reservation()
        if verdict.booked:
            found.reasons.append(booking_reasons.booked(cluster, group, verdict.booked))
        if verdict.ending:
            found.reasons.append(pool_reasons.too_old(cluster, group, verdict.ending))
        if request.on != group.request.on and (others := refused.pop(filters.NOT_NAMED, None)):
            found.reasons.append(wording.replica_elsewhere(request, others))
        if verdict.cap:
            found.reasons.append(wording.cap_reason(cluster, verdict.cap, job, request))
        elif is_ready and verdict.reserved:
            refused[filters.RESERVED] = verdict.reserved
        # A gang is always told how many workers it lacks, unless a cap is all that holds it back.
        if job.kind.starts_together:
            tells_of_free = not verdict.cap or ever < job.kind.tasks_at_once
        else:
            tells_of_free = is_ready and bool(verdict.free) and not verdict.cap
        if tells_of_free:
            found.reasons.append(job.kind.explain_free_workers(group.request, len(verdict.free), ever))
        for refusal in sorted(refused, key=_PASSING_FIRST.index):
            if refusal is filters.BARRED:
                reason = wording.barred_reason(cluster, group, refused[refusal])
            else:
                reason = wording.refusal_reason(cluster, refusal, refused[refusal], job, request, reserved)
            found.reasons.append(reason)


def _without_pool_workers(cluster: ClusterState, refused: _Refused, request: ResourceRequest) -> _Refused:
    """Leave out what the pools' own reasons say better: that their workers do not suit, or are on their way out."""
    kept = dict(refused)
    for refusal in refused.keys() & {filters.DRAINING, *_LASTING}:
        kept[refusal] = [each for each in refused[refusal] if not _is_left_to_pools(cluster, each, request)]
    return {refusal: workers for refusal, workers in kept.items() if workers}


def _could_ever_take(cluster: ClusterState, request: ResourceRequest) -> int:
    """Count the workers that could each take one task at the same time if all were idle, up to as many as it needs."""
    uses: dict[Capacity, Use] = {}
    gpus: dict[str, int] = {}
    count, settings = 0, cluster.settings
    refused_profiles: set[int] = set()
    for worker in cluster.ledger.workers.values():
        is_named = worker.name in request.on or worker.name in request.avoid
        if (worker.profile in refused_profiles and not is_named) or _is_left_to_pools(cluster, worker, request):
            continue
        if not filters.passes(filters.PERMANENT, worker, request, settings):
            if worker.profile and not is_named:
                refused_profiles.add(worker.profile)
            continue
        use = uses.setdefault(worker.capacity, Use(gpus))
        split = filters.split_cpus(worker, request, settings)
        if filters.fits(worker, use, request) and (split is None or use.cpus + request.cpus <= split):
            use.charge(request, filters.pick_gpus(worker, use, request) or (), +1)
            count += 1
            if count >= request.nodes:
                break
    return count


def _is_left_to_pools(cluster: ClusterState, worker: Worker, request: ResourceRequest) -> bool:
    """Return whether a pool speaks for this worker. A pool's workers come and go, so it says what they could take."""
    if worker.offer.automatic:
        return bool(cluster.settings.pools)
    return worker.record.ownership.pool in cluster.settings.pools and not (request.on or request.nodes)


def misfit(cluster: ClusterState, job: Job) -> str | None:
    """Return a warning if there are workers or pools, and the job could never start on them."""
    if (reason := _misfit_reason(cluster, job.group(job.config.shown_config_index))) is None:
        return None
    return f"job {job.id} will wait, since no worker can ever fit it: {reason.message}.\n{reason.remedy}"


def _misfit_reason(cluster: ClusterState, group: TaskGroup) -> Reason | None:
    """Return why the group's tasks could never start on the workers and pools that there are, if there are any."""
    if not (cluster.ledger.workers or cluster.settings.pools):
        return None
    job = group.job
    request, pools = job.kind.request_on_new_worker(group.request), pool_reasons.of_pools(cluster, group)
    ever = job.kind.tasks_at_once if pools.can_fit else _could_ever_take(cluster, request)
    if ever == 0 and pools.reasons:
        reason = pools.reasons[0]
    elif ever == 0:
        refused: _Refused = {}
        for worker in cluster.ledger.workers.values():
            first, *_ = filters.refusals(filters.PERMANENT, worker, request, cluster.settings)
            refused.setdefault(first, []).append(worker)
        refusal = min(refused, key=_PASSING_FIRST.index)
        reason = wording.refusal_reason(cluster, refusal, refused[refusal], job, request, None)
    elif ever < job.kind.tasks_at_once:
        reason = job.kind.explain_free_workers(request, 0, ever)
    elif cap := queues.cap_never_met(cluster, request):
        reason = wording.cap_reason(cluster, cap, job, request)
    else:
        return None
    return reason
