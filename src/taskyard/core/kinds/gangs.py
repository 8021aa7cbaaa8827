"""--nodes: tasks that start together, and stop together when one of them does not last."""

from msgspec.structs import replace

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.records import TaskStatus
from taskyard.model.spans import positions
from taskyard.model.states import UNSTARTED, UNSUCCESSFUL, Cause, Rerun, State
from taskyard.model.wire import Recall


def settle(cluster: ClusterState, job: Job) -> None:
    """Bring all the tasks into line with whichever has ended without success, or must run again."""
    whole = [(0, job.tasks.size)]
    runs = job.tasks.runs(*whole[0])
    fallen = [start for start, _, each in runs if not each.out and each.state is not State.SUCCEEDED]
    if not fallen:
        return
    ranks = [each for _, _, each in runs]
    if any(each.out for each in ranks):
        _stop_the_rest(cluster, job, fallen[0])
    elif any(_is_final(each) for each in ranks):
        restorable = job.config.rerun is not Rerun.NEVER
        cluster.change(job, whole, lambda each: _cancelled(each, restorable) if each.state in UNSTARTED else each)
    elif not job.doomed:
        failures, deaths = max(each.failures for each in ranks), max(each.deaths for each in ranks)
        task_config = job.config.shown_config_index
        cluster.change(
            job,
            whole,
            lambda each: job.at_rest(
                replace(each, task_config_index=task_config, failures=failures, deaths=deaths, with_peers=False)
            ),
        )


def _is_final(status: TaskStatus) -> bool:
    return status.state in UNSUCCESSFUL and status.state is not State.SKIPPED and not status.with_peers


def _cancelled(status: TaskStatus, restorable: bool) -> TaskStatus:
    """If the task that was lost turns out to be dead, and so may run again, its peers must come back too."""
    return replace(status, state=State.CANCELLED, backing_off=False, with_peers=restorable)


def _stop_the_rest(cluster: ClusterState, job: Job, fallen: int) -> None:
    detail = f"it was stopped with task {job.id}.{fallen}"
    for start, stop, status in job.tasks.runs(0, job.tasks.size):
        for position in positions([(start, stop)] if status.out else []):
            allocation, key = cluster.ledger.assignments[status.assignment].allocation, (status.assignment, position)
            if key not in allocation.stopping:
                allocation.stopping.add(key)
                cluster.send(
                    allocation.worker, Recall(key[0], [(position, position + 1)], True, Cause.PEER_ENDED, detail)
                )
