"""Backlogs: attempts that a worker holds beyond its slots, so that no slot idles for a round trip to the server.

Under the metric `wait` a backlog is sized in time, so only tasks that are known to be short enter one. Allocations
drain separately, so each is held to the limit by itself, and a worker's wait is that of its slowest allocation.
"""

from functools import partial
from heapq import heapify, heappop, heapreplace

from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import assigning, bookings, cycle
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.addressing.spans import Spans
from taskyard.model.messages.wire import Recall
from taskyard.model.states import State

_MOST_ATTEMPTS = 2048  # in one allocation
_MOST_ATTEMPTS_IN_ALL = 200_000  # some seconds of the server's work; more would only queue up as results
_CHECK_SECONDS = 0.25
_CHECKS_A_SECOND = 1000  # of the backlogs whose reports wait for a busy server
_SLACK = 2  # estimates jitter, so under `wait` a backlog is trimmed only once it is this many times the limit


def measure(cluster: ClusterState, worker: Worker) -> int:
    """Return the worker's backlog in the unit of `backlog.metric`: a number of attempts, or milliseconds of waiting."""
    depth, by_length = 0, cluster.settings.backlog.metric == "length"
    for allocation in worker.allocations.values():
        if backlog := allocation.attempts - allocation.slots:
            depth = depth + backlog if by_length else max(depth, round(backlog * _cost(cluster, allocation)))
    return depth


def _cost(cluster: ClusterState, allocation: Allocation) -> float:
    """Return what one more attempt adds to this allocation's backlog: 1 under `length`, or else milliseconds."""
    if cluster.settings.backlog.metric == "length":
        return 1
    # When nothing has ended for a while, the tasks in hand are longer than the estimate said.
    seconds = max(allocation.job.estimate_seconds or 0, cluster.now - allocation.active_at, 1e-6)
    return 1000 * seconds / allocation.slots


def _capacity_left(cluster: ClusterState, allocation: Allocation) -> int:
    """Return how many more attempts the limit lets the allocation hold. It is negative while that is over."""
    settings, worker = cluster.settings.backlog, allocation.worker
    limit = cluster.backlogs.limit.value(settings)
    if settings.metric == "length":
        return limit - measure(cluster, worker)
    if allocation.job.estimate_seconds is None:
        return -allocation.backlog
    allocations = max(len(cluster.backlogs.allocations), len(cluster.ledger.allocations_of(allocation.job)))
    most = min(_MOST_ATTEMPTS, max(_MOST_ATTEMPTS_IN_ALL // allocations, allocation.slots))
    milliseconds = max(limit, 2000 * worker.round_trip_seconds)  # at least two round trips
    return min(int(milliseconds / _cost(cluster, allocation)), most) - allocation.backlog


def adjust(cluster: ClusterState, *, newcomers: bool, openings: bool) -> None:
    """Trim, top up and recall backlogs, after the scheduling cycle.

    `newcomers` says that groups have come to the head of a line in this step, and `openings` that resources came free.
    """
    rivals: dict[TaskGroup, list[TaskGroup]] = {}
    state, to_trim = cluster.backlogs, list(cluster.changed_allocations.values())
    if newcomers:  # they may outrank any backlog
        to_trim += state.allocations.values()
    for allocation in to_trim:
        if allocation.attempts and _is_for_backlogs(allocation.group):
            _trim(cluster, allocation, rivals)
    for group in {each.group: None for each in cluster.changed_allocations.values() if each.group in state.refillable}:
        if group in cluster.cycle.making_way.values():
            continue  # its next call has to be waiting when the victims have gone
        if group.ready and (group.job.estimate_seconds is not None or cluster.settings.backlog.metric == "length"):
            allocations = state.refillable.pop(group).values()
            left = {each: _capacity_left(cluster, each) for each in allocations if each.attempts}
            space = {each: count for each, count in left.items() if count > 0 and _may_refill(cluster, each, rivals)}
            _top_up(cluster, group, space)
    for allocation in cluster.changed_allocations.values():
        _account_for(cluster, allocation)
    # What a recall brings back counts as a newcomer.
    if (openings or newcomers) and cluster.ledger.open and state.allocations:
        _recall_for_idle_capacity(cluster)


def _is_for_backlogs(group: TaskGroup) -> bool:
    """Return whether the group's tasks may wait in a backlog at all.

    A runner goes through a whole batch of calls, which neither a preemption nor --max-fails could stop at the next one.
    """
    job = group.job
    if job.kind.runs_as == "call" and (group.request.preemptible or job.config.max_fails):
        return False
    return job.kind.allows_backlog and job.tasks.size != 1


def _trim(cluster: ClusterState, allocation: Allocation, rivals: dict[TaskGroup, list[TaskGroup]]) -> None:
    """Recall what the allocation should no longer hold in its backlog, or else mark it as one that may take more."""
    backlog = allocation.backlog
    excess = min(-_capacity_left(cluster, allocation), backlog)
    is_worth_trimming = cluster.settings.backlog.metric == "length" or backlog > _SLACK * (backlog - excess)
    if backlog and not _may_refill(cluster, allocation, rivals):
        recall(cluster, allocation, backlog)
    elif excess > 0 and is_worth_trimming:
        recall(cluster, allocation, excess)
    else:
        cluster.backlogs.refillable.setdefault(allocation.group, {})[allocation.id] = allocation


def _may_refill(cluster: ClusterState, allocation: Allocation, rivals: dict[TaskGroup, list[TaskGroup]]) -> bool:
    """Return whether the allocation would be granted its slots again, which a backlog takes for granted.

    `rivals` caches `_rivals` for the present step.
    """
    group, worker, settings = allocation.group, allocation.worker, cluster.settings
    job, request = group.job, group.request
    if job.is_in_doubt_on(worker.name) or filters.is_on_lost_gpu(cluster.ledger, allocation) or job.over_max_running:
        return False
    if allocation.replica and not cluster.ledger.assignment_of(allocation.replica):
        return False
    if not lifetime.lasts(cluster, worker, group) or allocation.unlent_cpus or allocation in cluster.loans.lending:
        return False
    if allocation.stopping or job.doomed:
        return False
    if State.PAUSED in job.counts or not bookings.allows_backlog(cluster, allocation):
        return False
    if worker.slots > filters.max_tasks(worker, settings) or queues.cap_passed(cluster, request, job.user, 0, 0):
        return False
    split = filters.split_cpus(worker, request, settings)
    if split and allocation.capacity.queue_cpus.get(request.queue, 0) > split:
        return False
    if not filters.passes((*filters.SUITABILITY, *filters.PRESSURE), worker, request, settings):
        return False
    sharers = cluster.ledger.sharers(allocation.capacity, (uuid for uuid, _ in allocation.gpus))
    if (claim := cluster.reservations.claim) and cluster.binds(claim, group) and claim.touches(allocation):
        return False
    if group not in rivals:
        rivals[group] = _rivals(cluster, allocation)
    return not any(_could_use(cluster, rival, allocation, each) for rival in rivals[group] for each in sharers)


def _rivals(cluster: ClusterState, allocation: Allocation) -> list[TaskGroup]:
    """Return the waiting groups that rank above this allocation's, less those that a cap holds back regardless."""
    request = allocation.group.request
    one_slot = request.cpus, request.mem_bytes, sum(share for _, share in allocation.gpus)
    return [
        head
        for head in cluster.order.rivals(allocation.group, one_slot)
        if not queues.cap_in_the_way(cluster, head.request, head.job.user) or _needs_its_cap(cluster, head, allocation)
    ]


def _needs_its_cap(cluster: ClusterState, rival: TaskGroup, allocation: Allocation) -> bool:
    """Return whether the rival waits for a cap that this allocation counts against, wherever it would run."""
    request, user = rival.job.kind.task_request(rival.request), rival.job.user
    cap = queues.cap_in_the_way(cluster, request, user)
    if not cap or request.queue != allocation.group.request.queue or queues.cap_never_met(cluster, request):
        return False
    return cap == "max_cpus" or (bool(allocation.gpus) and (cap == "max_gpus" or user == allocation.job.user))


def _could_use(cluster: ClusterState, rival: TaskGroup, allocation: Allocation, worker: Worker) -> bool:
    """Return whether the rival would gain if the allocation gave up a slot on this worker."""
    suitable = cluster.candidates(rival.request).suitable()
    if (
        worker.name not in suitable
        or not lifetime.lasts(cluster, worker, rival)
        or bookings.closes(cluster, worker, rival)
    ):
        return bool(suitable) and _needs_its_cap(cluster, rival, allocation)
    is_same_queue = rival.request.queue == allocation.group.request.queue
    return is_same_queue or not filters.split_in_use(worker, rival.request, cluster.settings)


def _top_up(cluster: ClusterState, group: TaskGroup, space: dict[Allocation, int]) -> None:
    """Add the group's ready tasks to the backlogs of these allocations, each of which has space for so many.

    If there are too few tasks for all, each goes to the nearest allocation with the shortest backlog.
    """
    by_length = cluster.settings.backlog.metric == "length"
    if sum(space.values()) > group.ready.count:
        locality = cluster.candidates(group.request).locality
        ranking = [
            (locality(each.worker), float(measure(cluster, each.worker)), -each.worker.report_number, each.id, each)
            for each in space
        ]
        heapify(ranking)
        dealt = dict.fromkeys(space, 0)
        for _ in range(group.ready.count):
            near, depth, report, _, allocation = ranking[0]
            dealt[allocation] += 1
            if dealt[allocation] < space[allocation]:
                heapreplace(ranking, (near, depth + _cost(cluster, allocation), report, allocation.id, allocation))
            else:
                heappop(ranking)
        cluster.backlogs.refillable[group] = {each.id: each for each in space if dealt[each] < space[each]}
        space = dealt
    for allocation, count in space.items():
        # Under `length`, the allocations of one worker share its limit.
        allowed = min(count, _capacity_left(cluster, allocation)) if by_length else count
        if allowed > 0:
            assigning.fill(cluster, allocation, allowed)


def _account_for(cluster: ClusterState, allocation: Allocation) -> None:
    """Update the records of an allocation's backlog after it has changed, and set a timer to check it again."""
    worker = allocation.worker
    if allocation.backlog:
        cluster.backlogs.allocations[allocation.id] = allocation
    else:
        cluster.backlogs.allocations.pop(allocation.id, None)
    if not allocation.attempts and (refillable := cluster.backlogs.refillable.get(allocation.group)) is not None:
        refillable.pop(allocation.id, None)
        if not refillable:
            del cluster.backlogs.refillable[allocation.group]
    if (allocation.backlog or worker.backlog) and (depth := measure(cluster, worker)) != worker.backlog:
        worker.backlog = depth
        cluster.indexes.rerank(worker)
    stale = cluster.settings.backlog.metric == "wait" or worker.backlog > cluster.settings.backlog.min
    timer = "backlog", allocation.id
    if allocation.backlog and stale and worker.connected and timer not in cluster.timers:
        cluster.timers.set(timer, cluster.now + _CHECK_SECONDS, partial(_check, cluster, allocation))


def _check(cluster: ClusterState, allocation: Allocation) -> None:
    """Have a backlog looked at again. The limit, or what its tasks take, may change with no word from its worker."""
    if allocation.backlog and allocation.worker.connected and allocation.worker.has_unread:  # the word may have come
        due = cluster.now + max(4 * _CHECK_SECONDS, len(cluster.backlogs.allocations) / _CHECKS_A_SECOND)
        cluster.timers.set(("backlog", allocation.id), due, partial(_check, cluster, allocation))
    elif allocation.backlog:
        cluster.changed_allocations[allocation.id] = allocation


def _recall_for_idle_capacity(cluster: ClusterState) -> None:
    """Recall half of a group's longest backlog, if a worker is free and no other task of it waits."""
    deepest: dict[TaskGroup, Allocation] = {}
    for allocation in cluster.backlogs.allocations.values():
        group = allocation.group
        most = deepest[group].backlog if group in deepest else 0
        if not group.ready and allocation.worker.connected and allocation.backlog > most:
            deepest[group] = allocation
    for group, allocation in deepest.items():
        request = None if group.job.at_max_running else group.job.kind.next_request(group.request)
        if request is None or queues.cap_in_the_way(cluster, request, group.job.user):
            continue
        if cluster.candidates(request).admitted().first(1, partial(cycle.SchedulingCycle(cluster).accepts, group)):
            recall(cluster, allocation, (allocation.backlog + 1) // 2)


def recall(cluster: ClusterState, allocation: Allocation, count: int) -> None:
    """Ask the worker to give back its newest `count` attempts. They stay the worker's until it confirms."""
    for assignment in reversed(allocation.assignments.values()):
        wanted = Spans()
        for start, stop in reversed(list(assignment.positions)):
            wanted.add(max(start, stop - (count - wanted.count)), stop)
        if wanted:
            cluster.send(allocation.worker, Recall(assignment.id, list(wanted)))
            count -= wanted.count
