"""The frame around the handlers: start-up, the passing of time, and the end of a step."""

from taskyard.core import (
    ageing,
    assigning,
    backlog,
    contexts,
    deadlocks,
    dependencies,
    dispatch,
    eviction,
    loans,
    membership,
    rerouting,
    scaling,
    submission,
)
from taskyard.core.ledger import Assignment, Lane
from taskyard.core.yard import Effects, Yard
from taskyard.model.records import Changes, Counters, JobChange, LaneRecord, Lessons, Snapshot
from taskyard.model.spans import Spans, positions

_SAVE_USE_SECONDS = 60.0  # a crash forgets at most this much of the shares
_SAVE_LESSONS_SECONDS = 5.0


def restore(snapshot: Snapshot, now: float, seed: int = 0) -> Yard:
    """The core as the last commit left it, with every worker away."""
    yard = Yard(now, snapshot, seed)
    jobs = submission.reopen(yard, snapshot.jobs)
    for record in snapshot.workers:
        yard.ledger.add_worker(membership.enrol(yard, record))
    for lane in snapshot.lanes:
        _restore_lane(yard, lane)
    for worker in yard.ledger.workers.values():
        membership.watch_silence(yard, worker)
    for job in jobs:
        yard.requeue(job)
    yard.rerouted = {job.id: job for job in jobs if job.has_detours}
    ageing.resume(yard, snapshot.waited_seconds)
    scaling.follow_settings(yard)
    return yard


def _restore_lane(yard: Yard, record: LaneRecord) -> None:
    ledger, job = yard.ledger, yard.jobs[record.job]
    lane = Lane(
        record.id, job.lot(record.terms), ledger.workers[record.worker], ledger.room(record.room), record.gpus, yard.now
    )
    lane.written_off, lane.replica, lane.borrowed = record.written_off, record.replica, record.borrowed
    ledger.add_lane(lane)
    ledger.charge(lane, record.slots)
    for assignment_id, number, spans in record.assignments:
        assignment = Assignment(assignment_id, lane, number, Spans(spans))
        lane.assignments[assignment_id] = ledger.assignments[assignment_id] = assignment
        lane.attempts += assignment.positions.count
        for position in positions(spans):
            standing = job.tasks.at(position)
            if standing.assignment == assignment_id and standing.out and standing.attempts == number:
                lane.running[assignment_id, position] = yard.now
    if lane.backlog:
        yard.backlogged[lane.id] = lane


def advance(yard: Yard, now: float) -> None:
    """Begin a step. The effects of the last one must be on disk."""
    for job in yard.closed_jobs:
        submission.close(yard, job)
    yard.closed_jobs = []
    yard.now = yard.ledger.shares.now = now
    yard.timers.run_until(now)


def step(yard: Yard) -> Effects:
    """Place what can be placed, and hand over all that has happened since the last step."""
    if yard.deadlock_check_due:
        deadlocks.check(yard)
    if yard.contexts:
        contexts.settle(yard)
    dependencies.settle(yard)
    lent = loans.settle(yard)
    rerouting.settle(yard)
    ageing.watch(yard)
    newcomers, openings = bool(yard.order.fresh), yard.pass_due or yard.openings_seen != yard.ledger.openings.version
    dispatch.place(yard)
    claim = yard.claim
    loans.lend(yard, lent)
    deadlocks.watch(yard)
    eviction.end_making_way(yard)
    backlog.tend(yard, newcomers=newcomers, openings=openings)
    changes = yard.effects.changes
    for lane in yard.changed_lanes.values():
        if lane.attempts:
            changes.lanes[lane.id] = lane.record()
        else:
            yard.ledger.remove_lane(lane)
            yard.touch(lane.lot.job)
            changes.lanes[lane.id] = None
    assigning.send_new(yard)
    dependencies.settle(yard)
    scaling.step(yard, due=openings)
    yard.drop_departed()
    if yard.early_recalls:
        yard.effects.messages += yard.early_recalls
        yard.early_recalls = []

    closing = submission.closable(yard)
    for job in (yard.changed_jobs | closing).values():
        plan = None if job.plan_saved else job.plan
        change = JobChange(
            job.id, dict(job.counts), job.id not in closing, plan, job.tasks.take_changes(), job.finished
        )
        change.discard_values = job.id in closing and bool(
            job.plan.replicas or (job.plan.calls and not job.plan.calls.detach)
        )
        changes.jobs.append(change)
        job.plan_saved = True
    if (counters := Counters(yard.last_job, yard.last_assignment, yard.last_member)) != yard.saved_counters:
        yard.saved_counters = changes.counters = counters
    if changes.lanes and yard.now >= yard.use_saved_at + _SAVE_USE_SECONDS:
        yard.use_saved_at, changes.recent_use = yard.now, yard.ledger.shares.records()
    if yard.has_learnt and "lessons" not in yard.timers:
        _save_lessons(yard)
    # A backlog or a loan may have taken the last tasks of a lot that stood before others, or that kept them out.
    if yard.order.fresh or (claim and not claim.lot.queued):
        yard.timers.set("pass", yard.now, yard.ask_for_pass)
    yard.closed_jobs = list(closing.values())
    yard.changed_jobs, yard.changed_lanes = {}, {}
    effects, yard.effects = yard.effects, Effects(Changes(), [], [])
    return effects


def _save_lessons(yard: Yard) -> None:
    if yard.now < (due := yard.lessons_saved_at + _SAVE_LESSONS_SECONDS):
        yard.timers.set("lessons", due, lambda: None)  # it only brings on a step
        return
    run_times = {user: dict(jobs) for user, jobs in yard.order.run_times.recent.items()}
    yard.effects.changes.lessons = Lessons(run_times, list(yard.gpu_shapes.counts.items()))
    yard.has_learnt, yard.lessons_saved_at = False, yard.now
