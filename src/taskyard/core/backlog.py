"""Attempts that a worker holds beyond its slots, so that no slot idles for a round trip to the server.

Under the metric `wait` a backlog is sized in time, so only tasks that are known to be short enter one. Lanes drain
apart, so each is held to the limit by itself, and a worker's wait is that of its slowest lane.
"""

from functools import partial
from heapq import heapify, heappop, heapreplace

from taskyard.core import admission, assigning, demand, dispatch, lifetime, parts, queues
from taskyard.core.job import Lot
from taskyard.core.ledger import Lane, Worker
from taskyard.core.yard import Yard
from taskyard.model.spans import Spans
from taskyard.model.wire import Recall

_MOST_ATTEMPTS = 2048  # in one lane
_MOST_ATTEMPTS_IN_ALL = 100_000  # some seconds of the server's work; more would only queue up as results
_CHECK_SECONDS = 0.25
_SLACK = 2  # estimates jitter, so under `wait` a backlog is trimmed only once it is this many times the limit


def measure(yard: Yard, worker: Worker) -> int:
    lanes = [lane for lane in worker.lanes.values() if lane.backlog]
    if yard.settings.backlog.metric == "length":
        return sum(lane.backlog for lane in lanes)
    return max((round(lane.backlog * _cost(yard, lane)) for lane in lanes), default=0)


def _cost(yard: Yard, lane: Lane) -> float:
    """What one more attempt adds to the metric."""
    if yard.settings.backlog.metric == "length":
        return 1
    # When nothing has ended for a while, the tasks in hand are longer than the estimate said.
    return 1000 * max(lane.lot.job.estimate_seconds or 0, yard.now - lane.active_at, 1e-6) / lane.slots


def _room_left(yard: Yard, lane: Lane) -> int:
    """How many more attempts the limit lets the lane hold. Negative while it is over."""
    settings, worker = yard.settings.backlog, lane.worker
    limit = yard.backlog_limit.value(settings)
    if settings.metric == "length":
        return limit - measure(yard, worker)
    if lane.lot.job.estimate_seconds is None:
        return -lane.backlog
    lanes = max(len(yard.backlogged), len(lane.lot.job.lanes))
    most = min(_MOST_ATTEMPTS, max(_MOST_ATTEMPTS_IN_ALL // lanes, lane.slots))
    return min(int(max(limit, 2000 * worker.round_trip_seconds) / _cost(yard, lane)), most) - lane.backlog


def tend(yard: Yard, *, newcomers: bool, openings: bool) -> None:
    """After the pass: trim, recall and top up."""
    rivals: dict[Lot, list[Lot]] = {}
    for lane in [*yard.changed_lanes.values(), *(yard.backlogged.values() if newcomers else ())]:
        if lane.attempts and _is_for_backlogs(lane.lot):
            _trim(yard, lane, rivals)
    for lot in {lane.lot: None for lane in yard.changed_lanes.values() if lane.lot in yard.hungry}:
        if lot.ready and (lot.job.estimate_seconds is not None or yard.settings.backlog.metric == "length"):
            room = {lane: _room_left(yard, lane) for lane in yard.hungry.pop(lot).values() if lane.attempts}
            _top_up(yard, lot, {lane: n for lane, n in room.items() if n > 0 and _may_refill(yard, lane, rivals)})
    for lane in yard.changed_lanes.values():
        _account_for(yard, lane)
    if (openings or newcomers) and yard.ledger.open:  # what a recall brings back is a newcomer, and may leave room
        _recall_for_idle_room(yard)


def _is_for_backlogs(lot: Lot) -> bool:
    """An eviction must free a slot, and --max-fails must be able to stop the very next task."""
    plan, shape = lot.job.plan, lot.shape
    return not (
        shape.preemptible
        or shape.nodes
        or plan.total_cpus
        or plan.max_fails
        or plan.replicas
        or lot.job.tasks.size == 1
    )


def _trim(yard: Yard, lane: Lane, rivals: dict[Lot, list[Lot]]) -> None:
    excess = min(-_room_left(yard, lane), lane.backlog)
    if lane.backlog and not _may_refill(yard, lane, rivals):
        recall(yard, lane, lane.backlog)
    elif excess > 0 and (yard.settings.backlog.metric == "length" or lane.backlog > _SLACK * (lane.backlog - excess)):
        recall(yard, lane, excess)
    else:
        yard.hungry.setdefault(lane.lot, {})[lane.id] = lane


def _may_refill(yard: Yard, lane: Lane, rivals: dict[Lot, list[Lot]]) -> bool:
    """Whether the lane would be granted its slots again."""
    lot, worker, settings = lane.lot, lane.worker, yard.settings
    job, shape = lot.job, lot.shape
    if (
        job.is_in_doubt_on(worker.name)
        or admission.is_on_lost_gpu(yard.ledger, lane)
        or job.over_max_running
        or not lifetime.lasts(yard, worker, lot)
        or lane.unlent_cpus
        or lane in yard.lending
    ):
        return False
    if worker.slots > admission.max_tasks(worker, settings) or queues.cap_passed(yard, shape, job.plan.user, 0, 0):
        return False
    split = admission.split_cpus(worker, shape, settings)
    if split and lane.room.queue_cpus.get(shape.queue, 0) > split:
        return False
    if not admission.passes((*admission.SUITABILITY, *admission.PRESSURE), worker, shape, settings):
        return False
    sharers = yard.ledger.sharers(lane.room, (uuid for uuid, _ in lane.gpus))
    if yard.claim and yard.binds(yard.claim, lot) and yard.claim.touches(lane):
        return False
    if lot not in rivals:
        rivals[lot] = _rivals(yard, lane)
    return not any(_could_use(yard, rival, lane, each) for rival in rivals[lot] for each in sharers)


def _rivals(yard: Yard, lane: Lane) -> list[Lot]:
    """Higher-ranked work, less that which a cap holds back whatever this lane does."""
    shape = lane.lot.shape
    heads = yard.order.rivals(lane.lot, (shape.cpus, shape.mem_bytes, sum(share for _, share in lane.gpus)))
    return [
        head
        for head in heads
        if not queues.cap_in_the_way(yard, head.shape, head.job.plan.user) or _needs_its_cap(yard, head, lane)
    ]


def _needs_its_cap(yard: Yard, rival: Lot, lane: Lane) -> bool:
    """Whether the rival waits for a cap that the lane's slots count against, wherever it would then run."""
    shape, user = parts.next_shape(rival), rival.job.plan.user
    cap = queues.cap_in_the_way(yard, shape, user)
    if not cap or shape.queue != lane.lot.shape.queue or queues.cap_never_met(yard, shape):
        return False
    return cap == "max_cpus" or (bool(lane.gpus) and (cap == "max_gpus" or user == lane.lot.job.plan.user))


def _could_use(yard: Yard, rival: Lot, lane: Lane, worker: Worker) -> bool:
    suitable = yard.candidates(rival.shape).suitable()
    if worker.name not in suitable or not lifetime.lasts(yard, worker, rival):
        return bool(suitable) and _needs_its_cap(yard, rival, lane)
    return rival.shape.queue == lane.lot.shape.queue or not admission.split_in_use(worker, rival.shape, yard.settings)


def _top_up(yard: Yard, lot: Lot, room: dict[Lane, int]) -> None:
    """Each task goes to the nearest lane with the shortest backlog that is not full."""
    by_length = yard.settings.backlog.metric == "length"
    if sum(room.values()) > lot.ready.count:
        locality = yard.candidates(lot.shape).locality
        ranking = [
            (locality(lane.worker), float(measure(yard, lane.worker)), -lane.worker.report_number, lane.id, lane)
            for lane in room
        ]
        heapify(ranking)
        dealt = dict.fromkeys(room, 0)
        for _ in range(lot.ready.count):
            near, depth, report, _, lane = ranking[0]
            dealt[lane] += 1
            if dealt[lane] < room[lane]:
                heapreplace(ranking, (near, depth + _cost(yard, lane), report, lane.id, lane))
            else:
                heappop(ranking)
        yard.hungry[lot] = {lane.id: lane for lane in room if dealt[lane] < room[lane]}
        room = dealt
    for lane, count in room.items():
        # Under `length`, the lanes of one worker share its limit.
        if (count := min(count, _room_left(yard, lane)) if by_length else count) > 0:
            assigning.fill(yard, lane, count)


def _account_for(yard: Yard, lane: Lane) -> None:
    worker = lane.worker
    if lane.backlog:
        yard.backlogged[lane.id] = lane
    else:
        yard.backlogged.pop(lane.id, None)
    if not lane.attempts and (hungry := yard.hungry.get(lane.lot)) is not None:
        hungry.pop(lane.id, None)
        if not hungry:
            del yard.hungry[lane.lot]
    if (lane.backlog or worker.backlog) and (depth := measure(yard, worker)) != worker.backlog:
        worker.backlog = depth
        yard.rerank(worker)
    stale = yard.settings.backlog.metric == "wait" or worker.backlog > yard.settings.backlog.min
    if lane.backlog and stale and worker.connected and ("backlog", lane.id) not in yard.timers:
        yard.timers.set(("backlog", lane.id), yard.now + _CHECK_SECONDS, partial(_check, yard, lane))


def _check(yard: Yard, lane: Lane) -> None:
    """The limit, or what its tasks seem to take, may have changed with no word from its worker."""
    if lane.backlog and lane.worker.connected and lane.worker.has_unread:  # the word may have come
        yard.timers.set(("backlog", lane.id), yard.now + 4 * _CHECK_SECONDS, partial(_check, yard, lane))
    elif lane.backlog:
        yard.changed_lanes[lane.id] = lane


def _recall_for_idle_room(yard: Yard) -> None:
    deepest: dict[Lot, Lane] = {}
    for lane in yard.backlogged.values():
        if not lane.lot.ready and lane.worker.connected and lane.backlog > getattr(deepest.get(lane.lot), "backlog", 0):
            deepest[lane.lot] = lane
    for lot, lane in deepest.items():
        if (
            not lot.job.at_max_running
            and (shape := demand.next_shape(yard, lot))
            and not queues.cap_in_the_way(yard, shape, lot.job.plan.user)
        ):
            idle = yard.candidates(shape).admitted().first(1, partial(dispatch.Pass(yard).accepts, lot))
            recall(yard, lane, (lane.backlog + 1) // 2 if idle else 0)


def recall(yard: Yard, lane: Lane, count: int) -> None:
    """Ask for the newest attempts back. They stay the worker's until it confirms."""
    for assignment in reversed(lane.assignments.values()):
        wanted = Spans()
        for start, stop in reversed(list(assignment.positions)):
            wanted.add(max(start, stop - (count - wanted.count)), stop)
        if wanted:
            yard.send(lane.worker, Recall(assignment.id, list(wanted)))
            count -= wanted.count
