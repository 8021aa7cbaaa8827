"""Gangs, which `--nodes` makes: tasks that start together, and stop together when one of them does not last."""

from functools import partial

from taskyard.core.kinds.array import ArrayKind
from taskyard.core.policy import filters
from taskyard.core.scheduling import preemption
from taskyard.core.scheduling.decision import Decision
from taskyard.core.scheduling.preemption import Clearing
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Place, Worker
from taskyard.model import task_status
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import Cause, Rerun, State
from taskyard.model.text import plural


class GangKind(ArrayKind):
    """A job whose tasks all run at once, each on another worker."""

    starts_together = True
    allows_backlog = False

    def __init__(self, cluster: ClusterState, job: Job) -> None:
        super().__init__(cluster, job)
        self.tasks_at_once = job.config.task_configs[0].request.nodes

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Find places for all of the tasks or for none, and preempt where free workers are too few."""
        cluster, request = self.cluster, group.request
        candidates = cluster.candidates(request)
        if not candidates.has_any():
            return []
        planner = preemption.Planner(cluster, request, self.job).avoiding_bookings(group)
        found: list[Clearing] = []

        def accept(worker: Worker) -> bool:
            clearing = planner.clear(worker)
            if not clearing or not decision.allows(group, request, [*(each.place for each in found), clearing.place]):
                return False
            if not filters.within_splits([*(each.place.worker for each in found), worker], request, cluster.settings):
                return False
            planner.adopt(clearing)
            found.append(clearing)
            return True

        takers = len(candidates.admitted().entries) or len(candidates.idle_under_pressure())
        if takers + len(candidates.evictable().entries) >= request.nodes:
            candidates.first(request.nodes, accept)
            candidates.evictable().first(request.nodes - len(found), accept)
        return preemption.start_or_evict(cluster, group, found) if len(found) == request.nodes else []

    def on_change(self) -> None:
        """Make the other tasks follow one that has ended without success, or that must run again."""
        cluster, job = self.cluster, self.job
        whole, runs = [(0, job.tasks.size)], job.tasks.runs(0, job.tasks.size)
        fallen = [start for start, _, each in runs if not each.is_with_worker and each.state is not State.SUCCEEDED]
        if not fallen:
            return
        statuses = [each for _, _, each in runs]
        if any(each.is_with_worker for each in statuses):
            self._stop_the_rest(fallen[0])
        elif any(task_status.ends_gang(each) for each in statuses):
            restorable = job.config.rerun is not Rerun.NEVER
            cluster.change(job, whole, partial(task_status.cancelled_with_gang, restorable=restorable))
        elif not job.doomed:
            failures, deaths = max(each.failures for each in statuses), max(each.deaths for each in statuses)
            index = job.config.shown_config_index
            cluster.change(job, whole, lambda each: task_status.restarted_with_gang(each, index, failures, deaths))

    def _stop_the_rest(self, fallen: int) -> None:
        """Stop every task that is still with a worker, because the task at this position is not."""
        cluster, job = self.cluster, self.job
        detail = f"it was stopped with task {job.id}.{fallen}"
        for start, stop, status in job.tasks.runs(0, job.tasks.size):
            if not status.is_with_worker:
                continue
            allocation = cluster.ledger.assignments[status.assignment].allocation
            for position in range(start, stop):
                if (status.assignment, position) not in allocation.stopping:
                    cluster.stop_attempt(allocation, (status.assignment, position), Cause.PEER_ENDED, detail)

    def cancel_notice(self, *, has_cancelled: bool) -> str | None:
        return f"job {self.job.id} is a --nodes job, so its other tasks end too" if has_cancelled else None

    def explain_free_workers(self, request: ResourceRequest, free: int, ever: int) -> Reason:
        """Say how many workers the gang needs at once, and how many it has now or could ever have."""
        need = f"it needs {plural(request.nodes, 'worker')} at once"
        if ever < request.nodes:
            remedy = "Attach more workers, or submit it again with fewer --nodes."
            return Reason(Code.TOO_FEW_WORKERS, f"{need}, and only {ever} could ever take a task of it", ever, remedy)
        if free < request.nodes:
            return Reason(Code.TOO_FEW_WORKERS, f"{need}, and {free} could take a task now", free, "")
        return Reason(Code.TOO_FEW_WORKERS, f"{need}, and those that could take a task share their resources", free, "")
