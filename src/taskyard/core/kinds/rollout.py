"""Decide how many replicas each job of a service has: scale with the load, replace old jobs, and empty workers.

A replica that is no longer wanted is drained. It gets no new requests, and stops once the server has reported that it
has none in flight. A new job takes over from the old one when its first replica is ready. If that fails, the old stays.
"""

from collections.abc import Collection, Mapping
from math import ceil

from taskyard.core.kinds.services import ServiceKind, ServiceReplica, kind_of, settle_at
from taskyard.core.policy import queues
from taskyard.core.scheduling import preemption
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.services import Drain, Service, ServiceName
from taskyard.model.messages.wire import Key
from taskyard.model.states import Cause, WorkerState
from taskyard.model.units import WHOLE

_LOAD_LASTS_SECONDS = 2.0  # a report of the load holds for this long, however short --keep is
_REVIEW_SECONDS = 1.0  # between looks at a service that is waiting for something
_BLOCKED_SECONDS = 1.0  # how long a new replica waits for free resources before an old one gives up its own
_MOVE_SECONDS = 600.0  # how long a worker that is being emptied keeps a replica whose successor is starting
# How long a replica that must go may take to drain: with requests, and with only open-ended connections.
_DRAIN_SECONDS = {True: 600.0, False: 10.0}


def note_ready(cluster: ClusterState, worker: str, keys: Collection[Key]) -> None:
    """Take a worker's list of the replicas that answer."""
    state = cluster.services
    if state.by_name and state.ready.get(worker, frozenset()) != (ready := frozenset(keys)):
        state.ready[worker] = ready
        state.is_due = True


def note_load(cluster: ClusterState, demand: Mapping[ServiceName, float], busy: dict[Key, bool]) -> None:
    """Take the server's report of the requests in flight for each service, and of the replicas that have any."""
    state = cluster.services
    state.busy, state.is_due = busy, True
    for name, service in state.by_name.items():
        for drain in service.draining.values():
            drain.is_known = True
        if demand.get(name):
            rules = kind_of(service.jobs[-1]).rules
            needed = ceil(min(demand[name] / rules.per_replica, rules.max_replicas))
            service.needed_until[needed] = cluster.now + max(rules.keep_seconds, _LOAD_LASTS_SECONDS)


def stop(cluster: ClusterState, service: Service) -> list[int]:
    """Stop a service at once, and return the ids of its jobs."""
    for job in service.jobs:
        kind_of(job).stop()
    return [job.id for job in service.jobs]


def settle(cluster: ClusterState) -> None:
    """Bring every service into line with its rules, if anything that concerns one has happened."""
    state = cluster.services
    if not state.is_due and state.roster_seen == cluster.ledger.roster.version:
        return
    for name, service in list(state.by_name.items()):
        _close_ended_jobs(service)
        if service.jobs:
            _Rollout(cluster, name, service).settle()
        else:
            del state.by_name[name]
    known = cluster.ledger.workers if state.by_name else ()
    state.ready = {worker: keys for worker, keys in state.ready.items() if keys and worker in known}
    state.is_due, state.roster_seen = False, cluster.ledger.roster.version


def _close_ended_jobs(service: Service) -> None:
    """Drop the jobs that were cancelled or skipped, that were replaced before they took over, or that failed to."""
    for job in service.jobs:
        if job.config.accepting and job.doomed:
            kind_of(job).queue_replicas(0)  # so that it has a task that shows as skipped
            kind_of(job).stop()
    kinds = [kind_of(job) for job in service.jobs if job.config.accepting]
    for kind in kinds[:-1]:
        if not kind.rules.has_taken_over:
            kind.stop()
    can_fall_back = any(kind.rules.has_taken_over for kind in kinds) and not kinds[-1].rules.has_taken_over
    if can_fall_back and kinds[-1].failed_starts:
        service.notice = f"job {kinds[-1].job.id} did not replace it, since {kinds[-1].problem}"
        kinds[-1].stop()
    service.jobs = [job for job in service.jobs if job.config.accepting]


class _Rollout:
    """Decides which of one service's replicas start, take requests, drain and stop in this step."""

    def __init__(self, cluster: ClusterState, name: ServiceName, service: Service) -> None:
        self._cluster, self._name, self._service = cluster, name, service
        *self._older, self._newest = map(kind_of, service.jobs)
        self._live = {kind: kind.live_replicas() for kind in (*self._older, self._newest)}
        self._was_draining, self._was_moving = service.draining, service.moving_since
        self._needs_review = False  # time alone may change what it decides

    def settle(self) -> None:
        """Start, drain and stop replicas, and work out which of them take requests."""
        cluster, service, newest = self._cluster, self._service, self._newest
        service.routable, service.draining, service.moving_since = [], {}, {}
        service.needed_until = {count: until for count, until in service.needed_until.items() if until > cluster.now}
        service.wanted = self._wanted(newest)
        if any(each.is_ready for each in self._live[newest]) or not (service.wanted or newest.is_deferred):
            newest.take_over()
        missing = service.wanted - self._keep(newest, service.wanted, may_start=True)
        self._choose_who_makes_way()
        for kind in reversed(self._older):
            if kind is self._older[-1] and not newest.rules.has_taken_over:  # it carries on as if there were no other
                missing = (wanted := self._wanted(kind)) - self._keep(kind, wanted, may_start=not service.has_made_way)
            elif self._live[kind]:
                missing -= self._keep(kind, max(missing, 0), may_start=False)
            else:
                kind.finish()
        service.jobs = [job for job in service.jobs if job.config.accepting]
        if self._needs_review:
            settle_at(cluster, self._name, cluster.now + _REVIEW_SECONDS)
        elif service.needed_until:
            settle_at(cluster, self._name, service.needed_until[max(service.needed_until)])

    def _wanted(self, kind: ServiceKind) -> int:
        """Return how many replicas the recent load calls for, within this job's range."""
        needed = max(self._service.needed_until, default=0)
        return min(max(needed, kind.rules.min_replicas), kind.rules.max_replicas)

    def _keep(self, kind: ServiceKind, count: int, *, may_start: bool) -> int:
        """Keep the best `count` of a job's replicas, and drain the rest. Return how many of the kept are ready."""
        service, live, busy = self._service, self._live[kind], self._cluster.services.busy
        for replica in live:
            self._needs_review |= replica.allocation.worker.state is not WorkerState.READY or replica.is_booked_out
            if replica.is_ready:
                kind.note_ready(replica)
        staying = [each for each in live if not each.must_move and each.key != service.making_way]
        staying.sort(
            key=lambda each: (not each.is_ready, each.key in self._was_draining, each.key not in busy, each.key)
        )
        kept = staying[:count]
        kind.queue_replicas(count - len(kept) if may_start else 0)
        ready = [each.key for each in kept if each.is_ready]
        has_successor = any(not each.is_ready for replicas in self._live.values() for each in replicas)
        for replica in live:
            if replica in kept:
                continue
            if replica.key == service.making_way:
                self._drain(replica, f"job {self._newest.job.id} needed its resources")
            elif not replica.must_move:
                is_surplus = may_start and replica.key not in self._was_moving
                self._drain(replica, "the load fell" if is_surplus else "it was replaced", is_urgent=not is_surplus)
            elif len(ready) < count and self._may_stay(replica, has_successor):
                ready.append(replica.key)
            else:
                self._drain(replica, "a booking began" if replica.is_booked_out else "its worker was drained")
        service.routable += ready
        return len(ready)

    def _may_stay(self, replica: ServiceReplica, has_successor: bool) -> bool:
        """Whether a replica on a worker that is being emptied may still take requests, while another starts."""
        now = self._cluster.now
        since = self._service.moving_since[replica.key] = self._was_moving.get(replica.key, now)
        return replica.is_ready and now < since + (_MOVE_SECONDS if has_successor else _BLOCKED_SECONDS)

    def _drain(self, replica: ServiceReplica, detail: str, *, is_urgent: bool = True) -> None:
        """Let a replica finish its requests, and then stop it. Only an urgent drain has a time limit."""
        cluster, service, key = self._cluster, self._service, replica.key
        drain = service.draining[key] = self._was_draining.get(key) or Drain(cluster.now)
        has_requests = cluster.services.busy.get(key) if drain.is_known else True
        self._needs_review = True
        is_over = has_requests is None or (is_urgent and cluster.now >= drain.since + _DRAIN_SECONDS[has_requests])
        if is_over and replica.allocation.worker.connected:  # one that is away is told when it returns
            cluster.stop_attempt(replica.allocation, key, Cause.RETIRED, detail)
            if key == service.making_way:
                self._hand_over(replica)

    def _blocked_group(self) -> TaskGroup | None:
        """Return the newest job's group that waits for nothing but resources, if it has one."""
        groups = self._newest.job.groups.values()
        return next((group for group in groups if self._cluster.wants_slot(group)), None)

    def _choose_who_makes_way(self) -> None:
        """If the new job cannot start a replica beside the old ones, choose one of those to go first."""
        cluster, service = self._cluster, self._service
        old = [each for kind in self._older for each in self._live[kind]]
        if not (old and (group := self._blocked_group())):
            service.blocked_since = service.making_way = None
            service.has_made_way &= bool(self._older)
            return
        self._needs_review = True
        allocations = cluster.ledger.allocations_of_all(service.jobs)
        is_changing = any(each.stopping for each in allocations) or any(
            not each.is_ready for each in self._live[self._newest]
        )
        if service.blocked_since is None or is_changing:
            service.blocked_since = cluster.now
        if service.making_way not in [each.key for each in old]:
            is_due = cluster.now >= service.blocked_since + _BLOCKED_SECONDS
            service.making_way = _in_the_way(cluster, group, old) if is_due else None
            service.has_made_way |= service.making_way is not None

    def _hand_over(self, replica: ServiceReplica) -> None:
        """Keep a stopping replica's resources for its replacement, if that asks for the same, so no job cuts in.

        A nominated task starts as soon as it fits, whatever its queue's limits say. So where those could be in the way,
        the two must need the same whole GPU, which makes the new one wait for the old.
        """
        cluster, group, old = self._cluster, self._blocked_group(), replica.allocation
        if group is None or group.request != old.request or group.request.preemptible:
            return
        is_limited = cluster.settings.sharing == "strict" or queues.cap_in_the_way(cluster, old.request, old.job.user)
        if not is_limited or any(share == WHOLE for _, share in old.gpus):
            preemption.nominate(cluster, group, [old.place])


def _in_the_way(cluster: ClusterState, group: TaskGroup, old: list[ServiceReplica]) -> Key | None:
    """Return one of the old replicas, if the group's next task could start without them and cannot with them."""
    request, user = group.request, group.job.user
    suitable = cluster.candidates(request).suitable()
    old = [each for each in old if each.allocation.worker.connected]
    for replica in old:
        if replica.allocation.request == request and replica.allocation.worker.name in suitable:
            return replica.key
    in_queue = [each for each in old if each.allocation.request.queue == request.queue]
    cpus = request.cpus - sum(each.allocation.request.cpus for each in in_queue)
    gpus = queues.least_gpus(cluster, request) - sum(share for each in in_queue for _, share in each.allocation.gpus)
    if queues.cap_passed(cluster, request, user, cpus, gpus):
        return None
    with_them, without = (LedgerOverlay(cluster.ledger, cluster.settings) for _ in range(2))
    for replica in old:
        without.charge(replica.allocation.request, replica.allocation, -1)
    fitting = [worker for worker in map(cluster.ledger.workers.__getitem__, suitable) if without.place(worker, request)]
    if fitting and in_queue and queues.cap_in_the_way(cluster, request, user):
        return in_queue[0].key
    if any(with_them.place(worker, request) for worker in fitting):
        return None
    holders = {allocation for worker in fitting for allocation in cluster.ledger.allocations_in_the_way(worker)}
    return next((each.key for each in old if each.allocation in holders), None)
