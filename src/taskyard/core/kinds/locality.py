"""Prefer to run a call on the worker that made its large inputs.

This is only a preference among the places and the calls that the ordinary rules allow. A call never waits for that
worker while another is free. None of it is saved, so a restart forgets it.
"""

from collections import Counter, deque
from itertools import islice

from taskyard.core.scheduling.decision import Decision
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Worker

MOST_COUNTED = 64  # of a call's large inputs, to choose its worker by
_MOST_BLOBS = 50_000  # whose workers are remembered
_MOST_TRIED = 16  # workers, for one placement


def note_made(cluster: ClusterState, blobs: list[str], worker: str) -> None:
    """Remember which worker has made these blobs."""
    made_on = cluster.graph.made_on
    made_on.update(dict.fromkeys(blobs, worker))
    if len(made_on) > _MOST_BLOBS:
        cluster.graph.made_on = dict(islice(made_on.items(), _MOST_BLOBS // 2, None))


def note_ready(job: Job, position: int, workers: tuple[str, ...]) -> None:
    """Record that a call is ready, and prefers the one of these workers that is named most often."""
    worker = workers[0] if len(workers) == 1 else Counter(workers).most_common(1)[0][0]
    near = job.kind.near = job.kind.near or {}
    near[worker] = calls = near.pop(worker, None) or deque()  # the latest worker goes last
    calls.append(position)


def nearest_worker(decision: Decision, group: TaskGroup) -> Worker | None:
    """Return a worker that takes one of the group's calls now, and has that call's inputs.

    The likeliest are those where a source has just ended. Hosts or racks that the user prefers come before this.
    """
    cluster, kind = decision.cluster, group.job.kind
    if not kind.near or group.request.prefer_hosts or group.request.prefer_racks:
        return None
    candidates = cluster.candidates(group.request)
    for name in list(islice(reversed(kind.near), _MOST_TRIED)):
        worker = cluster.ledger.workers.get(name)
        has_call = group.next_near(name) is not None
        if has_call and worker and candidates.admits(worker) and decision.accepts(group, worker):
            return worker
    return None
