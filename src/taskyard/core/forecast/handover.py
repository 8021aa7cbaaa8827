"""Hand the real workers over to a forecast. This passes over every attempt, so the runs of one forecast share it."""

from collections.abc import Hashable, Iterator
from itertools import groupby, islice
from math import inf

from msgspec.structs import replace

from taskyard.core.lifecycle import attempts, time_limits
from taskyard.core.scheduling import stepping
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Allocation
from taskyard.model.addressing.spans import Spans
from taskyard.model.messages.wire import Key

# The attempts that have slots, in groups that a forecast does not tell apart. Each has the allocation of its first.
Handover = list[tuple[Allocation, list[Key]]]
_TOGETHER_SECONDS = 0.05  # attempts that have started within one such period count as equally old


def take_over(cluster: ClusterState) -> Handover:
    """Leave the connected workers with only the attempts that have slots, and never let them fall silent."""
    cluster.stats.use_saved_at = cluster.stats.learned_saved_at = inf
    no_backlogs = replace(cluster.settings.backlog, metric="length", min=0, max=0)  # there is no round trip to hide
    cluster.settings = replace(cluster.settings, backlog=no_backlogs)
    stepping.advance(cluster, cluster.now)
    groups: dict[Hashable, tuple[Allocation, list[Key]]] = {}
    for worker in list(cluster.ledger.workers.values()):
        if worker.connected:
            worker.heard_at = inf
            cluster.timers.cancel(("silence", worker.name))
            for allocation in list(worker.allocations.values()):
                for likeness, keys in _neighbours(allocation, _give_back_backlog(cluster, allocation)):
                    groups.setdefault(likeness, (allocation, []))[1].extend(keys)
    return list(groups.values())


def _give_back_backlog(cluster: ClusterState, allocation: Allocation) -> list[Key]:
    """Return the allocation's attempts that have slots, after giving the others back."""
    kept = list(allocation.running)
    if (free_slots := allocation.slots - len(kept)) > 0:
        kept += islice((key for key in allocation.attempt_keys() if key not in allocation.running), free_slots)
    if allocation.backlog:
        for assignment in list(allocation.assignments.values()):
            backlog = Spans(assignment.positions)
            for position in (position for each, position in kept if each == assignment.id):
                backlog.remove(position, position + 1)
            attempts.returned(cluster, assignment, list(backlog))
    return kept


def _neighbours(allocation: Allocation, keys: list[Key]) -> Iterator[tuple[Hashable, list[Key]]]:
    """Yield attempts that end alike, with all that decides when. One in an unusual state comes alone, with its key."""
    job, starts, status_at = allocation.job, allocation.running, allocation.job.tasks.at
    is_unusual = job.kind.is_long_running or bool(allocation.stopping)
    for (_, started_at, status), run in groupby(keys, lambda key: (key[0], starts.get(key), status_at(key[1]))):
        alike = list(run)
        if is_unusual or started_at is None or status.paused or status.cancel_requested or status.pending.requeues:
            yield from ((key, [key]) for key in alike)
        else:
            limit = time_limits.of_attempt(allocation, alike[0])
            yield (allocation.group, limit, started_at // _TOGETHER_SECONDS), alike
