"""Take GPUs back from tasks that leave them idle, in the queues that have `idle_gpu_after`.

Such a task is warned first. Some time later it may be preempted, but only if a waiting task can then start. All of this
happens as a worker's measurements come in, so nothing is ever decided on old ones.
"""

from collections.abc import Mapping

from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import preemption
from taskyard.core.scheduling.decision import Decision
from taskyard.core.scheduling.preemption import Clearing
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.messages.wire import Key
from taskyard.model.messages.wire_use import WarnTask
from taskyard.model.states import Cause, Rerun
from taskyard.model.units import format_duration

_LONGEST_NOTICE_SECONDS = 300.0
_FRESH_SECONDS = 15.0  # for which a worker's word on an idle GPU counts
_RULES = (*filters.SUITABILITY, *filters.PRESSURE, filters.split_in_use)


def note(cluster: ClusterState, worker: Worker, idle_seconds: Mapping[Key, float]) -> None:
    """Take in for how long all GPUs of some attempts have been idle, and warn those that are newly past their limit.

    Any other attempt on the worker is busy, and would be warned anew.
    """
    state = cluster.idle_gpus
    earlier, warned = state.warned_at.pop(worker.name, {}), {}
    for key, seconds in idle_seconds.items():
        assignment = cluster.ledger.assignment_of(key)
        if assignment is None or (allocation := assignment.allocation).worker is not worker or not allocation.gpus:
            continue
        limit = _limit(cluster, allocation.job)
        if limit and seconds >= limit and allocation.job.kind.runs_as != "replica":
            warned[key] = earlier.get(key, cluster.now)
            if key not in earlier:
                cluster.send(worker, WarnTask(key, _warning(allocation, limit)))
    if warned:
        state.warned_at[worker.name] = warned
        state.heard_at[worker.name] = cluster.now
        state.is_due = True


def _limit(cluster: ClusterState, job: Job) -> float | None:
    return cluster.settings.queues[job.config.queue].idle_gpu_after


def _warning(allocation: Allocation, limit: float) -> str:
    """Return the line that warns a task."""
    gpus = "GPU has" if len(allocation.gpus) == 1 else "GPUs have"
    notice = format_duration(min(limit, _LONGEST_NOTICE_SECONDS))
    return (
        f"this task's {gpus} been idle for {format_duration(limit)}. If that goes on for another {notice}, the task"
        " is stopped as soon as another one waits for a GPU."
    )


def reclaim(cluster: ClusterState) -> None:
    """After a cycle, preempt the tasks whose notice has run out, for the waiting tasks that could then start."""
    state = cluster.idle_gpus
    state.is_due = False
    for name in list(state.heard_at):
        if name not in state.warned_at or cluster.now - state.heard_at[name] > _FRESH_SECONDS:
            state.warned_at.pop(name, None)
            del state.heard_at[name]
    state.offenders &= cluster.jobs.keys()
    if not (overdue := _overdue(cluster)):
        return
    holders = {allocation.worker for allocation in overdue.values()}
    workers = {each.name: each for holder in holders for each in cluster.ledger.sharers_of(holder)}
    for group in list(cluster.order.heads()):
        if not _may_reclaim(cluster, group):
            continue
        clearings = _clearings(cluster, group, overdue, [workers[name] for name in sorted(workers)])
        victims = [(allocation, key) for each in clearings for allocation, key in each.victims if key in overdue]
        for allocation, key in victims:
            state.offenders.add(allocation.job.id)
            cause = Cause.CANCELLED if allocation.job.config.rerun == Rerun.NEVER else Cause.EVICTED
            detail = f"it left its GPU idle, and was stopped for job {group.job.id}"
            cluster.stop_attempt(allocation, key, cause, detail)
        if victims:
            preemption.start_or_evict(cluster, group, clearings)
            cluster.ask_for_next_pass()


def _overdue(cluster: ClusterState) -> dict[Key, Allocation]:
    """Return the idle attempts whose notice has run out. Those of a --nodes job count only if all of them are.

    One with a backlog does not count, since its slot would only go to the next attempt.
    """
    found = {}
    for warned in cluster.idle_gpus.warned_at.values():
        for key, warned_at in warned.items():
            assignment = cluster.ledger.assignment_of(key)
            limit = assignment and _limit(cluster, assignment.allocation.job)
            if assignment and limit and cluster.now >= warned_at + min(limit, _LONGEST_NOTICE_SECONDS):
                found[key] = assignment.allocation

    def has_busy_peer(job: Job) -> bool:
        peers = cluster.ledger.allocations_of(job).values() if job.kind.starts_together else ()
        return any(key not in found for allocation in peers for key in allocation.attempt_keys())

    return {
        key: allocation
        for key, allocation in found.items()
        if not (allocation.backlog or has_busy_peer(allocation.job))
    }


def _may_reclaim(cluster: ClusterState, group: TaskGroup) -> bool:
    """Return whether a waiting group may have idle tasks preempted.

    A job that has lost a GPU this way may not, or two jobs that are slow to begin would stop each other for ever.
    """
    request, job = group.request, group.job
    if not request.gpu_count or request.preemptible or request.replica or request.is_unsized:
        return False
    is_offender = job.id in cluster.idle_gpus.offenders
    return cluster.wants_slot(group) and not is_offender and not queues.cap_in_the_way(cluster, request, job.user)


def _clearings(
    cluster: ClusterState, group: TaskGroup, overdue: Mapping[Key, Allocation], near: list[Worker]
) -> list[Clearing]:
    """Find a place for each task that must start at once, beginning with the workers `near` the idle GPUs."""
    request, wanted = group.request, group.job.kind.tasks_at_once
    planner, decision = _Planner(cluster, group, overdue).avoiding_bookings(group), Decision(cluster)
    found: list[Clearing] = []
    others = cluster.ledger.workers.values() if wanted > 1 else ()
    for worker in dict.fromkeys([*near, *others]):
        if not filters.passes(_RULES, worker, request, cluster.settings) or not (clearing := planner.clear(worker)):
            continue
        places = [*(each.place for each in found), clearing.place]
        workers = [place.worker for place in places]
        if decision.allows(group, request, places) and filters.within_splits(workers, request, cluster.settings):
            planner.adopt(clearing)
            found.append(clearing)
            if len(found) == wanted:
                return found
    return []


class _Planner(preemption.Planner):
    """Chooses victims among the overdue attempts of other jobs, as well as among preemptible ones."""

    def __init__(self, cluster: ClusterState, group: TaskGroup, overdue: Mapping[Key, Allocation]) -> None:
        super().__init__(cluster, group.request, group.job)
        spared = {group.job.id, *(job for job, _ in group.job.kind.lineage)}
        self._overdue = {key: allocation for key, allocation in overdue.items() if allocation.job.id not in spared}
        self._holders = set(self._overdue.values())

    def _may_have_victims(self, allocation: Allocation) -> bool:
        return allocation in self._holders or super()._may_have_victims(allocation)

    def _may_evict(self, allocation: Allocation, key: Key) -> bool:
        return (key in self._overdue or allocation.group.request.preemptible) and super()._may_evict(allocation, key)
