"""Attempts that a worker holds beyond its slots, so that no slot idles for a round trip to the server.

A backlog is sized in time: what the lane's slots would work through in `_DEPTH_SECONDS`. So only tasks that are known
to be short enter one, and whoever wants the room never waits long for it.
"""

from functools import partial

from taskyard.core import admission, assigning
from taskyard.core.ledger import Lane
from taskyard.core.yard import Yard
from taskyard.model.spans import Spans
from taskyard.model.wire import Recall

_DEPTH_SECONDS = 0.05
_MOST_ATTEMPTS = 1024
_STALL_CHECK_SECONDS = 0.25


def tend(yard: Yard, lane: Lane) -> None:
    """Top the lane's backlog up, or trim it."""
    limit = _limit(yard, lane)
    if lane.backlog > 2 * limit:
        recall(yard, lane, lane.backlog - limit)
    elif lane.backlog < limit and lane.lot.ready and _may_refill(yard, lane):
        assigning.fill(yard, lane, limit - lane.backlog)
    if lane.backlog > 0 and lane.worker.connected and ("backlog", lane.id) not in yard.timers:
        yard.timers.set(("backlog", lane.id), yard.now + _STALL_CHECK_SECONDS, partial(_check, yard, lane))


def _check(yard: Yard, lane: Lane) -> None:
    if lane.backlog > 0:
        yard.changed_lanes[lane.id] = lane


def _limit(yard: Yard, lane: Lane) -> int:
    estimate = lane.lot.job.estimate_seconds
    if estimate is None:
        return 0
    # When nothing has ended for a while, the tasks in hand are longer than the estimate said.
    seconds = max(estimate, yard.now - lane.active_at, 1e-6)
    return min(int(lane.slots * _DEPTH_SECONDS / seconds), _MOST_ATTEMPTS)


def _may_refill(yard: Yard, lane: Lane) -> bool:
    job, worker, shape = lane.lot.job, lane.worker, lane.lot.terms.shape
    if job.plan.max_fails is not None or job.launch_failures.get(worker.name) != 0:
        return False
    if job.slots > (job.plan.max_running or job.slots) or worker.slots > admission.max_tasks(worker, yard.settings):
        return False
    if not admission.passes((*admission.SUITABILITY, *admission.PRESSURE), worker, shape, yard.settings):
        return False
    return not _contested(yard, lane)


def _contested(yard: Yard, lane: Lane) -> bool:
    """Whether higher-ranked work could use the lane's room."""
    sharers = yard.ledger.sharers(lane.room, (uuid for uuid, _ in lane.gpus))
    for head in yard.order.heads_before(lane.lot.rank):
        suitable = yard.candidates(head.terms.shape).suitable()
        if any(worker.name in suitable for worker in sharers):
            return True
    return False


def recall(yard: Yard, lane: Lane, count: int) -> None:
    """Ask for the newest attempts back. They stay the worker's until it confirms."""
    for assignment in reversed(lane.assignments.values()):
        wanted = Spans()
        for start, stop in reversed(list(assignment.positions)):
            wanted.add(max(start, stop - (count - wanted.count)), stop)
        if wanted:
            yard.send(lane.worker, Recall(assignment.id, list(wanted)))
            count -= wanted.count
