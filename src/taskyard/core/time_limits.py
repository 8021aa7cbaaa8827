"""Keep the time limit of a running attempt equal to the one in its task's terms.

An attempt starts with the limit of its lane. `update --time` changes the terms of the task, which are saved like any
other change. The worker is told at once, and again whenever it may have missed the message.
"""

from taskyard.core.ledger import Lane, Worker
from taskyard.core.yard import Yard
from taskyard.model.wire import Key, SetTimeLimit


def of_attempt(lane: Lane, key: Key) -> float | None:
    """The time limit of one of the lane's attempts, in seconds from its start."""
    job = lane.lot.job
    if len(job.plan.terms) > 1 and (standing := job.tasks.at(key[1])).assignment == key[0]:
        return job.plan.terms[standing.terms].time_limit_seconds
    return lane.lot.terms.time_limit_seconds


def send(yard: Yard, lane: Lane, key: Key) -> None:
    """Tell the worker the attempt's limit, and have the forecasts for that worker made again."""
    yard.send(lane.worker, SetTimeLimit(key, of_attempt(lane, key)))
    if not lane.worker.connected:
        lane.worker.unsent_limits.add(key)
    yard.ledger.touch(lane.worker, opening=True)


def send_if_changed(yard: Yard, lane: Lane, key: Key) -> None:
    """Correct the limit of an attempt that has just started, if its task was updated after it was assigned."""
    if of_attempt(lane, key) != lane.lot.terms.time_limit_seconds:
        send(yard, lane, key)


def send_all(yard: Yard, worker: Worker) -> None:
    """Repeat the limits that may have changed while the worker was away.

    A limit may have been changed and then changed back, so this includes those that equal their lane's.
    """
    worker.unsent_limits.clear()
    for lane in worker.lanes.values():
        if len({terms.time_limit_seconds for terms in lane.lot.job.plan.terms}) > 1:
            for key in lane.running:
                send(yard, lane, key)
