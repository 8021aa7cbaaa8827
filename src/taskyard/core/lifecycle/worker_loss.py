"""What happens when a worker dies or falls silent.

Silence does not prove death, so there are three stages:

1. After `unreachable_after` the worker is disconnected, and gets no new tasks.
2. After `lost_after` its attempts are written off. Their tasks show as lost but do not run again, unless the job has
   --rerun always, because they may still be running.
3. Once the attempts are known to be over, `settle_attempts` ends them, and `retries.py` decides whether their tasks run
   again. That is known when the worker returns without them, when its host has restarted, or from `taskyard forget`.
"""

from collections.abc import Container
from functools import partial

from taskyard.core.lifecycle import attempts
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Worker
from taskyard.model.addressing.spans import positions
from taskyard.model.messages.wire import Key
from taskyard.model.units import format_duration


def disconnect(cluster: ClusterState, worker: Worker) -> None:
    """Note that the link to a worker is gone. It keeps its attempts, and gets no more until it joins again."""
    worker.connected, worker.disconnected_at = False, cluster.now
    cluster.backlogs.limit.note(worker, None)
    cluster.ledger.reconsider(worker)


def watch_silence(cluster: ClusterState, worker: Worker) -> None:
    """Disconnect a worker or write off its attempts if it has been silent that long, or else set a timer to check."""
    if cluster.ledger.workers.get(worker.name) is not worker:
        return
    if worker.connected and worker.has_unread:
        worker.heard_at = cluster.now
    lost_at = worker.heard_at + cluster.settings.lost_after
    unreachable_at = min(worker.heard_at + cluster.settings.unreachable_after, lost_at)
    if worker.connected and cluster.now >= unreachable_at:
        disconnect(cluster, worker)  # whatever it has to say, it now says by joining again
        cluster.effects.hang_ups.append(worker.name)
    worker.awaited &= cluster.now < unreachable_at
    if cluster.now < lost_at:
        due = unreachable_at if worker.connected or worker.awaited else lost_at
        cluster.timers.set(("silence", worker.name), due, partial(watch_silence, cluster, worker))
        return
    detail = f"its worker was silent for {format_duration(cluster.settings.lost_after)}"
    for allocation in worker.allocations.values():
        if not allocation.written_off:
            attempts.write_off(cluster, allocation, detail)


def settle_attempts(
    cluster: ClusterState, worker: Worker, detail: str, *, kept: Container[Key] = (), knows_all_starts: bool = False
) -> None:
    """End every attempt of the worker that is not in `kept` as dead, with `detail` as the reason.

    With `knows_all_starts`, an attempt whose start was not reported never began, so its task loses nothing.
    """
    assignments = [each for allocation in worker.allocations.values() for each in allocation.assignments.values()]
    for assignment in assignments:
        for position in positions(assignment.positions):
            key = assignment.id, position
            if key in kept:
                continue
            if knows_all_starts and key not in assignment.allocation.running:
                attempts.returned(cluster, assignment, [(position, position + 1)])
            else:
                attempts.died(cluster, assignment, position, detail)


def settle_after_reboot(cluster: ClusterState, witness: Worker) -> None:
    """End the attempts of the other workers that ran under the same boot as `witness`, which has seen that boot end.

    Another boot id alone proves nothing, since different machines can have the same host name.
    """
    others = (each for each in cluster.ledger.workers_on(witness.offer.host) if each is not witness)
    neighbours = [each for each in others if each.record.boot_id == witness.record.boot_id]
    if any(each.connected for each in neighbours):  # it may be the journal that has moved
        return
    ownership = witness.record.ownership
    for each in neighbours:
        theirs = each.record.ownership
        if ownership.serves_all or ownership.trusted or (theirs.user == ownership.user and not theirs.serves_all):
            settle_attempts(cluster, each, "its host was restarted")
