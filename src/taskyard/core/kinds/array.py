"""The plain kind of job: one command or an array of them, whose tasks are placed one at a time."""

from functools import partial

from taskyard.core.kinds import replica_eviction
from taskyard.core.scheduling import assigning, bulk, preemption, reservation
from taskyard.core.scheduling.decision import Decision, place_on
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.kind import Kind
from taskyard.core.state.workers import Place
from taskyard.model.job_config import JobConfig
from taskyard.model.resources import ResourceRequest


class ArrayKind(Kind):
    """A job of independent tasks. Every other kind extends this one, and overrides what is different about it.

    It is also the `decision.Placer` that they inherit.
    """

    def __init__(self, cluster: ClusterState, job: Job) -> None:
        self.cluster = cluster
        self.job = job

    @staticmethod
    def prepare(cluster: ClusterState, config: JobConfig) -> None:
        """Check and complete the configuration of a job that is being submitted, before it gets an id."""

    @staticmethod
    def server_of(config: JobConfig) -> int | None:
        """Return what `served_by` would be for a stored job that is not in memory."""
        return None

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Start one task, or several in `bulk`, on the best worker that takes it. If none does, preempt for it."""
        cluster, request = self.cluster, group.request
        candidates = cluster.candidates(request)
        if worker := candidates.best(partial(decision.accepts, group), cluster.random):
            places = [place_on(cluster, worker, request)]
            assigning.start(cluster, group, places)
            if bulk.applies(cluster, group):
                places *= 1 + bulk.fill_worker(decision, group, places[0])
            return places
        if not (candidates.evictable().entries or decision.may_preempt_beside_bookings(request)):
            return []
        return preemption.start_or_evict(cluster, group, decision.cheapest_preemption(group, request))

    def on_blocked(self, decision: Decision, group: TaskGroup) -> None:
        """Retire idle replicas whose memory or GPUs the group's next task needs."""
        self._make_space(decision, group, self.task_request(group.request))

    def _make_space(self, decision: Decision, group: TaskGroup, request: ResourceRequest) -> None:
        """Retire the replicas that are in the request's way, and keep new ones off that worker in this cycle."""
        cluster = self.cluster
        if worker := replica_eviction.make_space(cluster, group, request):
            decision.cleared.add(worker)
            # If the group is cancelled, nothing opens for those that it kept out.
            cluster.wake_at("cleared", cluster.now + reservation.review_seconds(cluster))

    def on_capped(self, group: TaskGroup, request: ResourceRequest) -> None:
        """Retire idle replicas whose GPUs keep this request past a cap of its queue."""
        replica_eviction.free_cap(self.cluster, group, request)
