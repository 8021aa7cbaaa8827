"""What becomes of a task as its attempt starts, ends, is given back or is lost.

An attempt stays in its assignment, and its slot stays charged, until its worker accounts for it or is known to be dead.
The task's standing may move on before that, but only as `--rerun always` or `retry --force` ask.
"""

from functools import partial

from msgspec.structs import replace

from taskyard.core import handbacks, lifetime, quarantine, rerouting, time_limits
from taskyard.core.job import Job
from taskyard.core.ledger import Assignment, Lane, Worker
from taskyard.core.submission import back_off
from taskyard.core.yard import Yard
from taskyard.model.records import Attempt, Charge, Standing
from taskyard.model.spans import Span, positions
from taskyard.model.states import UNSTARTED, Cause, Rerun, State, attempt_state
from taskyard.model.wire import Ended, Key, Recall, Started

MAX_RERUNS = 3
_MEMORY = 0.8  # of the weight of earlier results, each time that another comes


def find(yard: Yard, worker: Worker, key: Key) -> Assignment | None:
    """None for a late or repeated message."""
    assignment = yard.ledger.assignments.get(key[0])
    return assignment if assignment and assignment.lane.worker is worker and key[1] in assignment.positions else None


def started(yard: Yard, assignment: Assignment, news: Started) -> None:
    lane, position = assignment.lane, news.key[1]
    job = lane.lot.job
    lane.running[news.key] = yard.now - news.age_seconds
    _record(yard, assignment, news.key, news.at, None)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        yard.put(job, position, position + 1, old, _running(old, assignment))
    if old.assignment != assignment.id or old.cancel:
        yard.send(lane.worker, Recall(assignment.id, [(position, position + 1)], stop=True))
    elif old.requeue:
        yard.send(lane.worker, Recall(assignment.id, [(position, position + 1)], True, Cause.REQUEUED))
    elif job.nodes and not old.out:
        lane.stopping.add(news.key)
        detail = "its peers were stopped while its worker was silent"
        yard.send(lane.worker, Recall(assignment.id, [(position, position + 1)], True, Cause.DIED, detail))
    else:
        time_limits.send_if_changed(yard, lane, news.key)


def awaited(yard: Yard, assignment: Assignment, key: Key) -> None:
    """The attempt has ended and its result is on its way, so the task must not be placed again meanwhile."""
    job, position = assignment.lane.lot.job, key[1]
    assignment.lane.running.setdefault(key, yard.now)
    old = job.tasks.at(position)
    if old.assignment == assignment.id:
        yard.put(job, position, position + 1, old, _running(old, assignment))


def _running(old: Standing, assignment: Assignment) -> Standing:
    held = old.held and old.requeue
    return replace(old, state=State.RUNNING, attempts=assignment.number, out=True, held=held, cancel_unstarted=False)


def ended(yard: Yard, assignment: Assignment, end: Ended) -> None:
    lane, position = assignment.lane, end.key[1]
    job = lane.lot.job
    _release(yard, assignment, position, position + end.count)
    ran_seconds = lifetime.cut_short_after(yard, lane, end) if end.cause is Cause.DIED else None
    was_running = lane.running.pop(end.key, None) is not None
    for other in range(position + 1, position + end.count) if lane.running else ():
        lane.running.pop((assignment.id, other), None)
    lane.stopping.discard(end.key)
    if yard.claim:
        yard.claim.passed_by.discard(end.key)
    lane.active_at = yard.now
    _record(yard, assignment, end.key, end.started_at, end)
    if end.cause is Cause.LAUNCH_FAILED:
        quarantine.launch_failed(yard, job, lane.worker)
    elif end.cause not in (Cause.DIED, Cause.INTERNAL_ERROR):
        quarantine.launched(yard, job, lane.worker)
    if end.cause in (Cause.EXITED, Cause.TIME_LIMIT) and not job.plan.replicas:
        _learn(yard, job, end.seconds, end.count)
    handbacks.forget(job, position)
    outcomes, known = yard.effects.changes.outcomes, len(yard.effects.changes.outcomes)
    for start, stop, old in job.tasks.runs(position, position + end.count):
        if old.assignment == assignment.id:
            if ran_seconds is None:
                new = _after(yard, lane, old, assignment.number, end)
            else:
                deaths = int(lifetime.had_whole_life(lane.worker, ran_seconds))
                longer = lifetime.needing_longer(lane, old, ran_seconds)
                new = _after(yard, lane, longer, assignment.number, end, deaths)
            yard.put(job, start, stop, old, new)
            rerouting.note_result(yard, lane, old, end, attempt_state(end.cause, end.exit_code), stop - start)
            if new.backing_off:
                back_off(yard, job, start, stop, new.failures)
    for outcome in outcomes[known:]:
        outcome.detail, outcome.blobs = end.detail, end.blobs
        outcome.values = end.values[outcome.start - position : outcome.stop - position]
    if job.plan.replicas and not was_running and attempt_state(end.cause, end.exit_code) is State.FAILED:
        is_tried_elsewhere = end.cause is Cause.LAUNCH_FAILED and job.tasks.at(position).state in UNSTARTED
        job.failed_load = job.failed_load if is_tried_elsewhere else end


def _learn(yard: Yard, job: Job, seconds: float, count: int) -> None:
    if job.estimate_seconds is None:
        for lot in job.lots.values():
            yard.order.set_queued(lot, False)  # with an estimate, it stands in a line of its own
    earlier = _MEMORY * job.estimate_weight
    job.estimate_weight = earlier + count
    job.estimate_seconds = (earlier * (job.estimate_seconds or 0) + seconds) / job.estimate_weight
    yard.order.learn(job, job.estimate_seconds)
    yard.has_learnt = True


def _after(yard: Yard, lane: Lane, old: Standing, number: int, end: Ended, deaths: int = 1) -> Standing:
    """Return the task's standing after this attempt. `deaths` is how many reruns it uses up, if it died."""
    job = lane.lot.job
    plan, outcome = job.plan, attempt_state(end.cause, end.exit_code)
    if old.cancel and outcome is not State.SUCCEEDED:
        outcome = State.CANCELLED
    # After a failed launch nothing has run and no input was read, so another worker may try whatever --retries says.
    is_unlaunched = end.cause is Cause.LAUNCH_FAILED and not (old.cancel or old.requeue)
    if is_unlaunched and (terms := rerouting.terms_for_relaunch(yard, lane, old.terms)) is not None:
        return _given_back(job, old, number, terms)
    if (outcome is not State.SUCCEEDED or old.requeue) and not plan.input_is_spent:
        again = replace(old, attempts=number, assignment=0, cancel_unstarted=False, requeue=False)
        if (old.requeue or end.cause in (Cause.EVICTED, Cause.PEER_ENDED)) and not old.cancel:
            return job.at_rest(again)
        if outcome is State.LOST and plan.rerun is not Rerun.NEVER and old.deaths + deaths <= MAX_RERUNS:
            return job.at_rest(replace(again, deaths=old.deaths + deaths))
        may_retry = old.failures < plan.retries and end.cause is not Cause.INTERNAL_ERROR
        if outcome in (State.FAILED, State.TIMED_OUT) and may_retry:
            terms = rerouting.terms_for_retry(yard, lane, old.terms)
            return job.at_rest(replace(again, terms=terms, failures=old.failures + 1, backing_off=True))
    return Standing(outcome, rerouting.usual_terms(job, old.terms) if job.has_detours else old.terms, number)


def died(yard: Yard, assignment: Assignment, position: int, detail: str) -> None:
    ended(yard, assignment, Ended((assignment.id, position), Cause.DIED, None, None, detail=detail))


def give_up(yard: Yard, assignment: Assignment, position: int, detail: str) -> None:
    """Fail a task that a bug keeps from starting."""
    ended(yard, assignment, Ended((assignment.id, position), Cause.INTERNAL_ERROR, None, None, detail=detail))


def returned(yard: Yard, assignment: Assignment, spans: list[Span]) -> None:
    """These attempts never started, and now never will. Their tasks lose nothing."""
    lane = assignment.lane
    job = lane.lot.job
    spans = [part for span in spans for part in assignment.positions.within(*span)]
    if job.nodes:
        _return_rank(yard, assignment, spans)
        spans = [part for span in spans for part in assignment.positions.within(*span)]
    lane.stopping.difference_update((assignment.id, position) for position in positions(spans if lane.stopping else []))
    announced = [key for key in lane.running if key[0] == assignment.id and any(a <= key[1] < b for a, b in spans)]
    for key in announced:  # a call can be taken for started just before its runner turns it down
        del lane.running[key]
    if not lane.written_off:
        yard.effects.changes.unstarted += [(job.id, key) for key in announced]
    else:
        yard.effects.changes.unstarted += [(job.id, (assignment.id, position)) for position in positions(spans)]
    for start, stop in spans:
        _release(yard, assignment, start, stop)
    assignment.given_back += tuple(spans)
    yard.change(job, spans, partial(_returned, job, assignment))


def _return_rank(yard: Yard, assignment: Assignment, spans: list[Span]) -> None:
    """Its peers may have begun, so unless it was asked back, starting over is a rerun and counts as one."""
    for position in positions(spans):
        if (assignment.id, position) not in assignment.lane.stopping:
            died(yard, assignment, position, "its worker could not start it with its peers")


def _returned(job: Job, assignment: Assignment, old: Standing) -> Standing:
    return _given_back(job, old, assignment.number - 1, old.terms) if old.assignment == assignment.id else old


def _given_back(job: Job, old: Standing, attempts: int, terms: int) -> Standing:
    """Return the standing of a task whose latest attempt never ran."""
    if old.cancel or old.cancel_unstarted:
        return Standing(State.CANCELLED, old.terms, attempts)
    return job.at_rest(replace(old, terms=terms, attempts=attempts, assignment=0, requeue=False))


def write_off(yard: Yard, lane: Lane, detail: str) -> None:
    """Nothing is known of the lane's attempts. Its slots stay charged, since they may be in use."""
    job = lane.lot.job
    lane.written_off = True
    yard.changed_lanes[lane.id] = lane
    for assignment in lane.assignments.values():
        for position in positions(assignment.positions):
            key = assignment.id, position
            _record(yard, assignment, key, None, Ended(key, Cause.SILENT, None, None, detail=detail))
        yard.change(job, assignment.positions, partial(_written_off, job, assignment))


def _written_off(job: Job, assignment: Assignment, old: Standing) -> Standing:
    if old.assignment != assignment.id or not old.out:
        return old
    new = replace(old, attempts=assignment.number, out=False)
    if old.cancel:
        return replace(new, state=State.CANCELLED)
    if job.plan.rerun is Rerun.ALWAYS and not job.plan.input_is_spent and not old.cancel_unstarted:
        return job.at_rest(replace(new, requeue=False))
    return replace(new, state=State.LOST)


def _release(yard: Yard, assignment: Assignment, start: int, stop: int) -> None:
    lane = assignment.lane
    assignment.positions.remove(start, stop)
    lane.attempts -= stop - start
    if not assignment.positions:
        del lane.assignments[assignment.id], yard.ledger.assignments[assignment.id]
    if lane.slots > lane.attempts:
        yard.ledger.charge(lane, lane.attempts - lane.slots)
    yard.changed_lanes[lane.id] = lane
    yard.touch(lane.lot.job)


def _record(yard: Yard, assignment: Assignment, key: Key, started_at: float | None, end: Ended | None) -> None:
    lane = assignment.lane
    cpus = lane.lot.terms.shape.cpus
    attempt = Attempt(lane.lot.job.id, key, assignment.number, lane.worker.name, cpus, lane.gpu_ids, started_at, end)
    if end:
        attempt.charge = charge_of(lane)
        attempt.charge.time_limit_seconds = time_limits.of_attempt(lane, key)
    yard.effects.changes.attempts.append(attempt)


def charge_of(lane: Lane) -> Charge:
    lot, plan = lane.lot, lane.lot.job.plan
    cpus, gpus = lane.shape.cpus, sum(share for _, share in lane.gpus) if lane.gpus else 0
    return Charge(plan.user, plan.queue, cpus, lot.shape.mem_bytes, gpus, lot.terms.time_limit_seconds)
