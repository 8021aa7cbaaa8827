"""Keep a job out of the order until the time of its `--begin`.

That time is on the wall clock, which the core does not have. Its driver asks for the next such time, and reports the
wall clock once it has come. Until then the job wants no slot, so it holds no resources, no reservation and no pool.
"""

from taskyard.core.policy import ageing
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.errors import BadInput


def check_movable(job: Job) -> None:
    """Refuse to give a new time to a job that cannot wait for one."""
    if job.config.accepting:
        raise BadInput(f"job {job.id} is a service or takes Python calls, so --begin cannot change. Drop the option.")


def move(cluster: ClusterState, job: Job, begin_at: float, wall_now: float) -> bool:
    """Give a job a new time, and return whether that changes anything. The job gives up what was kept for it."""
    config, is_ahead = job.config, begin_at > wall_now
    if not (is_ahead or config.awaits_begin) or (config.awaits_begin and begin_at == config.begin_at):
        return False
    unwatch(cluster, job)
    config.begin_at, config.awaits_begin = begin_at, is_ahead
    watch(cluster, job)
    for nomination in [each for each in cluster.ledger.nominations if each.group.job is job]:
        cluster.drop_nomination(nomination)
    ageing.begin_day(cluster, job)
    cluster.touch_config(job)
    return True


def watch(cluster: ClusterState, job: Job) -> None:
    """Register a job that enters memory, if it has yet to reach its time."""
    if job.config.awaits_begin:
        cluster.begin_times.add((job.config.begin_at, job.id))


def unwatch(cluster: ClusterState, job: Job) -> None:
    """Forget a job that leaves memory."""
    if job.config.awaits_begin:
        cluster.begin_times.discard((job.config.begin_at, job.id))


def release(cluster: ClusterState, unix_seconds: float) -> None:
    """Let the jobs whose time has come start. That is saved, so a clock that is set back stops none of them again."""
    while cluster.begin_times and cluster.begin_times[0][0] <= unix_seconds:
        job = cluster.jobs[cluster.begin_times.pop(0)[1]]
        job.config.awaits_begin = False
        ageing.begin_day(cluster, job)
        cluster.touch_config(job)
