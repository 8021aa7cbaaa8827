"""--nodes: tasks that start together, and stop together when one of them does not last."""

from functools import partial

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import task_status
from taskyard.model.spans import positions
from taskyard.model.states import Cause, Rerun, State
from taskyard.model.wire import Recall


def settle(cluster: ClusterState, job: Job) -> None:
    """Bring all the tasks into line with whichever has ended without success, or must run again."""
    whole = [(0, job.tasks.size)]
    runs = job.tasks.runs(*whole[0])
    fallen = [start for start, _, each in runs if not each.is_with_worker and each.state is not State.SUCCEEDED]
    if not fallen:
        return
    ranks = [each for _, _, each in runs]
    if any(each.is_with_worker for each in ranks):
        _stop_the_rest(cluster, job, fallen[0])
    elif any(task_status.ends_gang(each) for each in ranks):
        restorable = job.config.rerun is not Rerun.NEVER
        cluster.change(job, whole, partial(task_status.cancelled_with_gang, restorable=restorable))
    elif not job.doomed:
        failures, deaths = max(each.failures for each in ranks), max(each.deaths for each in ranks)
        task_config = job.config.shown_config_index
        cluster.change(job, whole, lambda each: task_status.restarted_with_gang(each, task_config, failures, deaths))


def _stop_the_rest(cluster: ClusterState, job: Job, fallen: int) -> None:
    detail = f"it was stopped with task {job.id}.{fallen}"
    for start, stop, status in job.tasks.runs(0, job.tasks.size):
        for position in positions([(start, stop)] if status.is_with_worker else []):
            allocation, key = cluster.ledger.assignments[status.assignment].allocation, (status.assignment, position)
            if key not in allocation.stopping:
                allocation.stopping.add(key)
                cluster.send(
                    allocation.worker, Recall(key[0], [(position, position + 1)], True, Cause.PEER_ENDED, detail)
                )
