"""What becomes of a task as its attempt starts, ends, is given back or is lost.

An attempt stays in its assignment, and its slot stays charged, until its worker accounts for it or is known to be dead.
The task's standing may move on before that, but only as `--rerun always` or `retry --force` ask.
"""

from functools import partial

from msgspec.structs import replace

from taskyard.core.lifecycle import handbacks, lifetime, quarantine, rerouting, time_limits
from taskyard.core.lifecycle.submission import back_off
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.ledger import Allocation, Assignment, Worker
from taskyard.model.records import Attempt, Charge, TaskStatus
from taskyard.model.spans import Span, positions
from taskyard.model.states import UNSTARTED, Cause, Rerun, State, attempt_state
from taskyard.model.wire import Ended, Key, Recall, Started

MAX_RERUNS = 3
_MEMORY = 0.8  # of the weight of earlier results, each time that another comes


def find(cluster: ClusterState, worker: Worker, key: Key) -> Assignment | None:
    """None for a late or repeated message."""
    assignment = cluster.ledger.assignments.get(key[0])
    return (
        assignment if assignment and assignment.allocation.worker is worker and key[1] in assignment.positions else None
    )


def started(cluster: ClusterState, assignment: Assignment, news: Started) -> None:
    allocation, position = assignment.allocation, news.key[1]
    job = allocation.group.job
    allocation.running[news.key] = cluster.now - news.age_seconds
    _record(cluster, assignment, news.key, news.at, None)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        cluster.put(job, position, position + 1, old, _running(old, assignment))
    if old.assignment != assignment.id or old.cancel:
        cluster.send(allocation.worker, Recall(assignment.id, [(position, position + 1)], stop=True))
    elif old.requeue:
        cluster.send(allocation.worker, Recall(assignment.id, [(position, position + 1)], True, Cause.REQUEUED))
    elif job.nodes and not old.out:
        allocation.stopping.add(news.key)
        detail = "its peers were stopped while its worker was silent"
        cluster.send(allocation.worker, Recall(assignment.id, [(position, position + 1)], True, Cause.DIED, detail))
    else:
        time_limits.send_if_changed(cluster, allocation, news.key)


def awaited(cluster: ClusterState, assignment: Assignment, key: Key) -> None:
    """The attempt has ended and its result is on its way, so the task must not be placed again meanwhile."""
    job, position = assignment.allocation.group.job, key[1]
    assignment.allocation.running.setdefault(key, cluster.now)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        cluster.put(job, position, position + 1, old, _running(old, assignment))


def _running(old: TaskStatus, assignment: Assignment) -> TaskStatus:
    held = old.held and old.requeue
    return replace(old, state=State.RUNNING, attempts=assignment.number, out=True, held=held, cancel_unstarted=False)


def ended(cluster: ClusterState, assignment: Assignment, end: Ended) -> None:
    allocation, position = assignment.allocation, end.key[1]
    job = allocation.group.job
    _release(cluster, assignment, position, position + end.count)
    ran_seconds = lifetime.cut_short_after(cluster, allocation, end) if end.cause is Cause.DIED else None
    was_running = allocation.running.pop(end.key, None) is not None
    for other in range(position + 1, position + end.count) if allocation.running else ():
        allocation.running.pop((assignment.id, other), None)
    allocation.stopping.discard(end.key)
    if cluster.claim:
        cluster.claim.passed_by.discard(end.key)
    allocation.active_at = cluster.now
    _record(cluster, assignment, end.key, end.started_at, end)
    if end.cause is Cause.LAUNCH_FAILED:
        quarantine.launch_failed(cluster, job, allocation.worker)
    elif end.cause not in (Cause.DIED, Cause.INTERNAL_ERROR):
        quarantine.launched(cluster, job, allocation.worker)
    if end.cause in (Cause.EXITED, Cause.TIME_LIMIT) and not job.config.replicas:
        _learn(cluster, job, end.seconds, end.count)
    handbacks.forget(job, position)
    outcomes, known = cluster.effects.changes.outcomes, len(cluster.effects.changes.outcomes)
    for start, stop, old in job.tasks.runs(position, position + end.count):
        if old.assignment == assignment.id:
            if ran_seconds is None:
                new = _after(cluster, allocation, old, assignment.number, end)
            else:
                deaths = int(lifetime.had_whole_life(allocation.worker, ran_seconds))
                longer = lifetime.needing_longer(allocation, old, ran_seconds)
                new = _after(cluster, allocation, longer, assignment.number, end, deaths)
            cluster.put(job, start, stop, old, new)
            rerouting.note_result(cluster, allocation, old, end, attempt_state(end.cause, end.exit_code), stop - start)
            if new.backing_off:
                back_off(cluster, job, start, stop, new.failures)
    for outcome in outcomes[known:]:
        outcome.detail, outcome.blobs = end.detail, end.blobs
        outcome.values = end.values[outcome.start - position : outcome.stop - position]
    if job.config.replicas and not was_running and attempt_state(end.cause, end.exit_code) is State.FAILED:
        is_tried_elsewhere = end.cause is Cause.LAUNCH_FAILED and job.tasks.at(position).state in UNSTARTED
        job.failed_load = job.failed_load if is_tried_elsewhere else end


def _learn(cluster: ClusterState, job: Job, seconds: float, count: int) -> None:
    if job.estimate_seconds is None:
        for group in job.groups.values():
            cluster.order.set_queued(group, False)  # with an estimate, it stands in a line of its own
    earlier = _MEMORY * job.estimate_weight
    job.estimate_weight = earlier + count
    job.estimate_seconds = (earlier * (job.estimate_seconds or 0) + seconds) / job.estimate_weight
    cluster.order.learn(job, job.estimate_seconds)
    cluster.has_learnt = True


def _after(
    cluster: ClusterState, allocation: Allocation, old: TaskStatus, number: int, end: Ended, deaths: int = 1
) -> TaskStatus:
    """Return the task's standing after this attempt. `deaths` is how many reruns it uses up, if it died."""
    job = allocation.group.job
    config, outcome = job.config, attempt_state(end.cause, end.exit_code)
    if old.cancel and outcome is not State.SUCCEEDED:
        outcome = State.CANCELLED
    # After a failed launch nothing has run and no input was read, so another worker may try whatever --retries says.
    is_unlaunched = end.cause is Cause.LAUNCH_FAILED and not (old.cancel or old.requeue)
    if (
        is_unlaunched
        and (task_config := rerouting.task_config_for_relaunch(cluster, allocation, old.task_config_index)) is not None
    ):
        return _given_back(job, old, number, task_config)
    if (outcome is not State.SUCCEEDED or old.requeue) and not config.input_is_spent:
        again = replace(old, attempts=number, assignment=0, cancel_unstarted=False, requeue=False)
        if (old.requeue or end.cause in (Cause.EVICTED, Cause.PEER_ENDED)) and not old.cancel:
            return job.at_rest(again)
        if outcome is State.LOST and config.rerun is not Rerun.NEVER and old.deaths + deaths <= MAX_RERUNS:
            return job.at_rest(replace(again, deaths=old.deaths + deaths))
        may_retry = old.failures < config.retries and end.cause is not Cause.INTERNAL_ERROR
        if outcome in (State.FAILED, State.TIMED_OUT) and may_retry:
            task_config = rerouting.task_config_for_retry(cluster, allocation, old.task_config_index)
            return job.at_rest(
                replace(again, task_config_index=task_config, failures=old.failures + 1, backing_off=True)
            )
    return TaskStatus(
        outcome,
        rerouting.usual_task_config(job, old.task_config_index) if job.has_detours else old.task_config_index,
        number,
    )


def died(cluster: ClusterState, assignment: Assignment, position: int, detail: str) -> None:
    ended(cluster, assignment, Ended((assignment.id, position), Cause.DIED, None, None, detail=detail))


def give_up(cluster: ClusterState, assignment: Assignment, position: int, detail: str) -> None:
    """Fail a task that a bug keeps from starting."""
    ended(cluster, assignment, Ended((assignment.id, position), Cause.INTERNAL_ERROR, None, None, detail=detail))


def returned(cluster: ClusterState, assignment: Assignment, spans: list[Span]) -> None:
    """These attempts never started, and now never will. Their tasks lose nothing."""
    allocation = assignment.allocation
    job = allocation.group.job
    spans = [part for span in spans for part in assignment.positions.within(*span)]
    if job.nodes:
        _return_rank(cluster, assignment, spans)
        spans = [part for span in spans for part in assignment.positions.within(*span)]
    allocation.stopping.difference_update(
        (assignment.id, position) for position in positions(spans if allocation.stopping else [])
    )
    announced = [
        key for key in allocation.running if key[0] == assignment.id and any(a <= key[1] < b for a, b in spans)
    ]
    for key in announced:  # a call can be taken for started just before its runner turns it down
        del allocation.running[key]
    if not allocation.written_off:
        cluster.effects.changes.unstarted += [(job.id, key) for key in announced]
    else:
        cluster.effects.changes.unstarted += [(job.id, (assignment.id, position)) for position in positions(spans)]
    for start, stop in spans:
        _release(cluster, assignment, start, stop)
    assignment.given_back += tuple(spans)
    cluster.change(job, spans, partial(_returned, job, assignment))


def _return_rank(cluster: ClusterState, assignment: Assignment, spans: list[Span]) -> None:
    """Its peers may have begun, so unless it was asked back, starting over is a rerun and counts as one."""
    for position in positions(spans):
        if (assignment.id, position) not in assignment.allocation.stopping:
            died(cluster, assignment, position, "its worker could not start it with its peers")


def _returned(job: Job, assignment: Assignment, old: TaskStatus) -> TaskStatus:
    return (
        _given_back(job, old, assignment.number - 1, old.task_config_index) if old.assignment == assignment.id else old
    )


def _given_back(job: Job, old: TaskStatus, attempts: int, task_config: int) -> TaskStatus:
    """Return the standing of a task whose latest attempt never ran."""
    if old.cancel or old.cancel_unstarted:
        return TaskStatus(State.CANCELLED, old.task_config_index, attempts)
    return job.at_rest(replace(old, task_config_index=task_config, attempts=attempts, assignment=0, requeue=False))


def write_off(cluster: ClusterState, allocation: Allocation, detail: str) -> None:
    """Nothing is known of the lane's attempts. Its slots stay charged, since they may be in use."""
    job = allocation.group.job
    allocation.written_off = True
    cluster.changed_allocations[allocation.id] = allocation
    for assignment in allocation.assignments.values():
        for position in positions(assignment.positions):
            key = assignment.id, position
            _record(cluster, assignment, key, None, Ended(key, Cause.SILENT, None, None, detail=detail))
        cluster.change(job, assignment.positions, partial(_written_off, job, assignment))


def _written_off(job: Job, assignment: Assignment, old: TaskStatus) -> TaskStatus:
    if old.assignment != assignment.id or not old.out:
        return old
    new = replace(old, attempts=assignment.number, out=False)
    if old.cancel:
        return replace(new, state=State.CANCELLED)
    if job.config.rerun is Rerun.ALWAYS and not job.config.input_is_spent and not old.cancel_unstarted:
        return job.at_rest(replace(new, requeue=False))
    return replace(new, state=State.LOST)


def _release(cluster: ClusterState, assignment: Assignment, start: int, stop: int) -> None:
    allocation = assignment.allocation
    assignment.positions.remove(start, stop)
    allocation.attempts -= stop - start
    if not assignment.positions:
        del allocation.assignments[assignment.id], cluster.ledger.assignments[assignment.id]
    if allocation.slots > allocation.attempts:
        cluster.ledger.charge(allocation, allocation.attempts - allocation.slots)
    cluster.changed_allocations[allocation.id] = allocation
    cluster.touch(allocation.group.job)


def _record(
    cluster: ClusterState, assignment: Assignment, key: Key, started_at: float | None, end: Ended | None
) -> None:
    allocation = assignment.allocation
    cpus = allocation.group.task_config.request.cpus
    attempt = Attempt(
        allocation.group.job.id,
        key,
        assignment.number,
        allocation.worker.name,
        cpus,
        allocation.gpu_ids,
        started_at,
        end,
    )
    if end:
        attempt.charge = charge_of(allocation)
        attempt.charge.time_limit_seconds = time_limits.of_attempt(allocation, key)
    cluster.effects.changes.attempts.append(attempt)


def charge_of(allocation: Allocation) -> Charge:
    group, config = allocation.group, allocation.group.job.config
    cpus, gpus = allocation.request.cpus, sum(share for _, share in allocation.gpus) if allocation.gpus else 0
    return Charge(config.user, config.queue, cpus, group.request.mem_bytes, gpus, group.task_config.time_limit_seconds)
