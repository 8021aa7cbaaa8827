"""The retry rule: whether a task runs again after an attempt has ended, and how long it pauses first.

A failure uses up one of the job's --retries. A death with its worker uses up one of `MAX_RERUNS`, unless the job has
--rerun never. Preemption, `requeue` and a launch that fails on one worker use up neither. `rerouting.py` decides which
workers the next attempt avoids, and `task_control.py` has the `retry` command.
"""

from functools import partial

from taskyard.core.lifecycle import rerouting
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Assignment
from taskyard.model import task_status
from taskyard.model.back_off import BackOff
from taskyard.model.messages.wire import Ended
from taskyard.model.states import Cause, Rerun, State, attempt_state
from taskyard.model.task_status import Finished, TaskStatus

MAX_RERUNS = 3
_BACK_OFF = BackOff(first_seconds=1.0, longest_seconds=300.0)


def retry_or_finish(
    cluster: ClusterState, assignment: Assignment, old: TaskStatus, end: Ended, deaths: int = 1
) -> TaskStatus:
    """Return a task's status after this end of its attempt. `deaths` is how many reruns it uses up, if it died."""
    allocation, attempts, index = assignment.allocation, assignment.number, old.task_config_index
    job = allocation.job
    outcome = attempt_state(end.cause, end.exit_code)
    if old.cancel_requested:
        if outcome is not State.SUCCEEDED:
            outcome = State.CANCELLED
    elif end.cause is Cause.LAUNCH_FAILED and not old.pending.requeues:
        # Nothing has run and no input was read, so another worker may try whatever --retries says.
        elsewhere = rerouting.task_config_for_relaunch(cluster, allocation, index)
        if elsewhere is not None:
            return task_status.given_back(old, job.doomed, attempts, elsewhere)

    wants_another = outcome is not State.SUCCEEDED or old.pending.requeues
    if wants_another and not (old.cancel_requested or job.config.input_is_spent):
        if old.pending.requeues or end.cause in (Cause.EVICTED, Cause.PEER_ENDED):
            return task_status.queued_again(old, job.doomed, attempts)
        if outcome is State.LOST and job.config.rerun is not Rerun.NEVER and old.deaths + deaths <= MAX_RERUNS:
            return task_status.queued_again(old, job.doomed, attempts, deaths=deaths)
        has_failed = outcome in (State.FAILED, State.TIMED_OUT) and end.cause is not Cause.INTERNAL_ERROR
        if has_failed and old.failures < job.config.retries:
            elsewhere = rerouting.task_config_for_retry(cluster, allocation, index)
            return task_status.queued_for_retry(old, job.doomed, attempts, elsewhere)

    if job.has_detours:
        index = rerouting.usual_task_config(job, index)
    return Finished(index, attempts, state=outcome)  # type: ignore[arg-type]  # an attempt's outcome is always final


def start_back_off(cluster: ClusterState, job: Job, start: int, stop: int, failures: int) -> None:
    """Set a timer for the end of the pause that these tasks, which have equal statuses, take before a retry.

    The timer is for the pause after one attempt, so a later pause of some of the tasks neither replaces it nor is
    ended by it.
    """
    ends_at = cluster.now + _BACK_OFF.seconds(failures - 1)
    pause = job.id, start, stop, job.tasks.at(start).attempts
    cluster.timers.set(("back-off", *pause), ends_at, partial(_end_back_off, cluster, *pause))


def _end_back_off(cluster: ClusterState, job_id: int, start: int, stop: int, attempts: int) -> None:
    """End the pause of those of the tasks that have made no further attempt since it began."""

    def rule(old: TaskStatus) -> TaskStatus:
        return task_status.back_off_ended(old) if old.attempts == attempts else old

    if job := cluster.jobs.get(job_id):
        cluster.change(job, [(start, stop)], rule)
