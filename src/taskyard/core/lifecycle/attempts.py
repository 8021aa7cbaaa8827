"""What becomes of a task as its attempt starts, ends, is given back or is lost.

An attempt stays in its assignment, and its slot stays charged, until its worker accounts for it or is known to be dead.
The task's status may move on before that, but only as `--rerun always` or `retry --force` ask.
"""

from functools import partial

from taskyard.core.lifecycle import handbacks, lifetime, quarantine, rerouting, retries, time_limits
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Allocation, Assignment, Worker
from taskyard.model import task_status
from taskyard.model.addressing.spans import Span, positions
from taskyard.model.code.record import Source
from taskyard.model.messages.wire import Ended, Key, Recall, Started
from taskyard.model.records import Attempt, Charge
from taskyard.model.states import Cause, Rerun, attempt_state
from taskyard.model.task_status import TaskStatus

_ESTIMATE_DECAY = 0.8  # the share of their weight that earlier run times keep, each time that another comes


def find(cluster: ClusterState, worker: Worker, key: Key) -> Assignment | None:
    """Find the assignment of an attempt that a worker reports on. Return None if the report is late or repeated."""
    assignment = cluster.ledger.assignment_of(key)
    return assignment if assignment and assignment.allocation.worker is worker else None


def started(cluster: ClusterState, assignment: Assignment, report: Started) -> None:
    """Record that an attempt has started, and tell its worker to stop it if it is no longer wanted."""
    allocation, job, position = assignment.allocation, assignment.allocation.job, report.key[1]
    allocation.running[report.key] = cluster.now - report.age_seconds
    _add_to_history(cluster, assignment, report.key, report.at, None, report.source)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        cluster.put(job, position, position + 1, old, task_status.started(old, assignment.number))
    if old.assignment != assignment.id or old.cancel_requested:
        cluster.send(allocation.worker, Recall(assignment.id, [(position, position + 1)], stop=True))
    elif old.pending.requeues:
        cluster.send(allocation.worker, Recall(assignment.id, [(position, position + 1)], True, Cause.REQUEUED))
    elif job.kind.starts_together and not old.is_with_worker:
        cluster.stop_attempt(allocation, report.key, Cause.DIED, "its peers were stopped while its worker was silent")
    else:
        time_limits.send_if_changed(cluster, allocation, report.key)


def result_awaited(cluster: ClusterState, assignment: Assignment, key: Key) -> None:
    """Count an attempt as running while its result is on its way, so that its task is not placed again meanwhile."""
    job, position = assignment.allocation.job, key[1]
    assignment.allocation.running.setdefault(key, cluster.now)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        cluster.put(job, position, position + 1, old, task_status.started(old, assignment.number))


def ended(cluster: ClusterState, assignment: Assignment, end: Ended) -> None:
    """Record the end of an attempt, or of a batch of calls: free its slot, learn from it, and apply the retry rule."""
    allocation, job, position = assignment.allocation, assignment.allocation.job, end.key[1]
    _release(cluster, assignment, position, position + end.count)
    ran_seconds = lifetime.cut_short_after(cluster, allocation, end) if end.cause is Cause.DIED else None
    was_running = allocation.running.pop(end.key, None) is not None
    if allocation.running:
        for other in range(position + 1, position + end.count):
            allocation.running.pop((assignment.id, other), None)
    allocation.stopping.discard(end.key)
    if cluster.reservations.claim:
        cluster.reservations.claim.passed_by.discard(end.key)
    allocation.active_at = cluster.now
    _add_to_history(cluster, assignment, end.key, end.started_at, end)
    if end.cause is Cause.LAUNCH_FAILED:
        quarantine.launch_failed(cluster, job, allocation.worker)
    elif end.cause not in (Cause.DIED, Cause.INTERNAL_ERROR):
        quarantine.launched(cluster, job, allocation.worker)
    if end.cause in (Cause.EXITED, Cause.TIME_LIMIT) and not job.kind.is_long_running:
        _update_run_time_estimate(cluster, job, end.seconds, end.count)
    handbacks.forget(job, position)
    state = attempt_state(end.cause, end.exit_code)
    outcomes = cluster.effects.changes.outcomes
    known = len(outcomes)
    for start, stop, old in job.tasks.runs(position, position + end.count):
        if old.assignment != assignment.id:
            continue
        if ran_seconds is None:
            new = retries.retry_or_finish(cluster, assignment, old, end)
        else:
            # An attempt that its worker's end cut short uses up a rerun only if it started on a new worker.
            deaths = int(lifetime.had_whole_lifetime(allocation.worker, ran_seconds))
            longer = lifetime.needing_longer(allocation, old, ran_seconds)
            new = retries.retry_or_finish(cluster, assignment, longer, end, deaths)
        cluster.put(job, start, stop, old, new)
        rerouting.note_result(cluster, allocation, old, end, state, stop - start)
        if new.backing_off:
            retries.start_back_off(cluster, job, start, stop, new.failures)
    for outcome in outcomes[known:]:
        outcome.detail, outcome.blobs = end.detail, end.blobs
        outcome.values = end.values[outcome.start - position : outcome.stop - position]
    job.kind.on_attempt_end(end, was_running=was_running)


def _update_run_time_estimate(cluster: ClusterState, job: Job, seconds: float, count: int) -> None:
    """Add `count` attempts that took `seconds` in all to the job's moving average of run times."""
    if job.estimate_seconds is None:
        for group in job.groups.values():
            cluster.order.set_queued(group, False)  # with an estimate, it waits in a line of its own
    earlier = _ESTIMATE_DECAY * job.estimate_weight
    job.estimate_weight = earlier + count
    job.estimate_seconds = (earlier * (job.estimate_seconds or 0) + seconds) / job.estimate_weight
    cluster.order.learn(job, job.estimate_seconds)
    cluster.stats.has_learnt = True


def died(cluster: ClusterState, assignment: Assignment, position: int, detail: str, cause: Cause = Cause.DIED) -> None:
    """End an attempt that has no result: its processes are known to be gone, or a bug keeps it from starting."""
    ended(cluster, assignment, Ended((assignment.id, position), cause, None, None, detail=detail))


def returned(cluster: ClusterState, assignment: Assignment, spans: list[Span]) -> None:
    """Take back attempts that never started, and now never will. Their tasks use up no retry and no rerun."""
    allocation, job = assignment.allocation, assignment.allocation.job
    spans = [part for span in spans for part in assignment.positions.within(*span)]
    if job.kind.starts_together:
        _end_refused_gang_tasks(cluster, assignment, spans)
        spans = [part for span in spans for part in assignment.positions.within(*span)]
    if allocation.stopping:
        allocation.stopping.difference_update((assignment.id, position) for position in positions(spans))
    running = (key for key in allocation.running if key[0] == assignment.id)
    announced = [key for key in running if any(start <= key[1] < stop for start, stop in spans)]
    for key in announced:  # a call can be taken for started just before its runner turns it down
        del allocation.running[key]
    unstarted = [(assignment.id, position) for position in positions(spans)] if allocation.written_off else announced
    cluster.effects.changes.unstarted += [(job.id, key) for key in unstarted]
    for start, stop in spans:
        _release(cluster, assignment, start, stop)
    assignment.given_back += tuple(spans)

    def rule(old: TaskStatus) -> TaskStatus:
        if old.assignment != assignment.id:
            return old
        return task_status.given_back(old, job.doomed, assignment.number - 1, old.task_config_index)

    cluster.change(job, spans, rule)


def _end_refused_gang_tasks(cluster: ClusterState, assignment: Assignment, spans: list[Span]) -> None:
    """End as dead the tasks of a --nodes job that a worker hands back without having been asked to.

    Their peers may have begun, so starting over is a rerun and counts as one.
    """
    for position in positions(spans):
        if (assignment.id, position) not in assignment.allocation.stopping:
            died(cluster, assignment, position, "its worker could not start it with its peers")


def write_off(cluster: ClusterState, allocation: Allocation, detail: str) -> None:
    """Stop counting on the attempts of an allocation whose worker is silent.

    Its slots stay charged, since they may be in use.
    """
    job = allocation.job
    allocation.written_off = True
    cluster.changed_allocations[allocation.id] = allocation
    for assignment in allocation.assignments.values():
        for position in positions(assignment.positions):
            key = assignment.id, position
            _add_to_history(cluster, assignment, key, None, Ended(key, Cause.SILENT, None, None, detail=detail))
        cluster.change(job, assignment.positions, partial(_written_off, job, assignment))


def _written_off(job: Job, assignment: Assignment, old: TaskStatus) -> TaskStatus:
    """Return a task's status once this assignment is written off. A task that has moved on from it is unchanged."""
    if old.assignment != assignment.id or not old.is_with_worker:
        return old
    rerun_at_once = job.config.rerun is Rerun.ALWAYS and not job.config.input_is_spent
    return task_status.written_off(old, job.doomed, assignment.number, rerun_at_once=rerun_at_once)


def _release(cluster: ClusterState, assignment: Assignment, start: int, stop: int) -> None:
    """Take these positions out of their assignment, and free the slots that no remaining attempt can use."""
    allocation = assignment.allocation
    assignment.positions.remove(start, stop)
    allocation.attempts -= stop - start
    if not assignment.positions:
        del allocation.assignments[assignment.id], cluster.ledger.assignments[assignment.id]
    if allocation.slots > allocation.attempts:
        cluster.ledger.charge(allocation, allocation.attempts - allocation.slots)
    cluster.changed_allocations[allocation.id] = allocation
    cluster.touch(allocation.job)


def _add_to_history(
    cluster: ClusterState,
    assignment: Assignment,
    key: Key,
    started_at: float | None,
    end: Ended | None,
    source: Source | None = None,
) -> None:
    """Add the start or the end of an attempt to the changes that this step saves."""
    allocation = assignment.allocation
    worker, cpus = allocation.worker.name, allocation.group.task_config.request.cpus
    attempt = Attempt(allocation.job.id, key, assignment.number, worker, cpus, allocation.gpu_ids, started_at, end)
    attempt.source = end.source if end else source
    if end:
        attempt.charge = charge_of(allocation)
        attempt.charge.time_limit_seconds = time_limits.of_attempt(allocation, key)
    cluster.effects.changes.attempts.append(attempt)


def charge_of(allocation: Allocation) -> Charge:
    """Return what one attempt of the allocation holds, and whose usage that counts as."""
    group, config = allocation.group, allocation.job.config
    cpus = allocation.request.cpus
    gpus = sum(share for _, share in allocation.gpus) if allocation.gpus else 0
    limit = group.task_config.time_limit_seconds
    return Charge(config.user, config.queue, cpus, group.request.mem_bytes, gpus, limit, config.earlier_queues)
