"""Keep tasks away from the workers on which they, or their job, have failed.

A single task takes a detour: it gets terms that name the workers to avoid, and so waits in a lot of its own. A whole
job is barred from a worker by its track record. Either way `settle` puts the names into `Shape.barred`, where the
admission rules, and so `why` as well, find them. No bar ever leaves a task without a worker that could take it.
"""

from functools import partial
from math import inf

from msgspec.structs import replace

from taskyard.core import contexts, demand, lifetime, quarantine
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Lane, Worker
from taskyard.core.track_record import TrackRecord
from taskyard.core.yard import Yard
from taskyard.model.records import Standing
from taskyard.model.resources import Terms
from taskyard.model.states import Cause, Rerun, State, WorkerState
from taskyard.model.wire import Ended

_PATIENCE_SECONDS = 10.0  # for which a retry waits for another worker
_LONG_PATIENCE_SECONDS = 30.0  # if the job runs or succeeds elsewhere, and has never succeeded where the task failed
_FEW_WORKERS = 5  # a task that this many could not launch waits for no busy one, unless that has launched its job
_MOST_WORKERS = 32  # that are tried for one task
# A job's terms are never deleted, and a placement looks at each of its lots.
_MOST_TERMS_FOR_RETRIES, _MOST_TERMS = 64, 256
_MAY_BE_THE_WORKERS_FAULT = (Cause.EXITED, Cause.TIME_LIMIT, Cause.DISK_FULL)


def note_result(yard: Yard, lane: Lane, old: Standing, end: Ended, outcome: State, count: int) -> None:
    """Enter the end of `count` attempts into their job's track record."""
    job, name = lane.lot.job, lane.worker.name
    if job.nodes or job.plan.replicas or (job.tasks.size == 1 and not job.plan.accepting):
        return
    track = _track_of(job)
    if name not in track.workers:
        track.forget(yard.ledger.departed(track.workers))
    if outcome is State.SUCCEEDED:
        track.succeeded(name, count)
    elif end.cause in _MAY_BE_THE_WORKERS_FAULT and not old.cancel:
        if job.context and contexts.rules(job.context).pinned:  # a deployed replica would not move for its calls
            return
        if not old.failures:  # one task that fails again and again says nothing about the worker
            track.failed(name)
        elif old.failures == 1 and track.has_succeeded_on(name):
            for first in lane.lot.terms.failed_on:
                track.excuse(first)


def _track_of(job: Job) -> TrackRecord:
    job.track = job.track or TrackRecord()
    return job.track


def terms_for_retry(yard: Yard, lane: Lane, number: int) -> int:
    """Return the terms under which a failed task waits for its retry.

    They avoid all the workers on which it has failed or, if there are no others, the last of those.
    """
    job, name = lane.lot.job, lane.worker.name
    earlier, lot = job.plan.terms[number].failed_on, job.lot(usual_terms(job, number))
    if job.nodes or job.context or job.plan.replicas:
        return lot.number
    for names in ({*earlier, name}, {name}):
        terms = replace(lot.terms, failed_on=tuple(sorted(names)))
        if _others(yard, lot, names) and (detour := _number_of(job, terms, _MOST_TERMS_FOR_RETRIES)) is not None:
            return detour
    return lot.number


def terms_for_relaunch(yard: Yard, lane: Lane, number: int) -> int | None:
    """Return the terms under which a task that could not be launched tries another worker. None if it is to fail."""
    job, name = lane.lot.job, lane.worker.name
    if job.nodes or job.plan.replicas:
        return number if _bar_from_launching(yard, job, name) else None
    if job.context and lane.replica:  # a call follows its replica, if that is to be loaded elsewhere
        is_moving = name in _track_of(job.context).cannot_launch and lane.replica[0] not in yard.ledger.assignments
        return number if is_moving else None
    tried = job.plan.terms[number].not_launched_on
    if name in tried or len(tried) >= _MOST_WORKERS:
        return None
    lot, names = job.lot(usual_terms(job, number)), {*tried, name, *quarantine.failing_to_launch(job)}
    if not (others := _others(yard, lot, names)):
        return None
    if len(names) >= _FEW_WORKERS:
        admits = yard.candidates(replace(lot.shape, barred=())).admits
        if not any(admits(each) or quarantine.has_launched(job, each) for each in others):
            return None
    return _number_of(job, replace(lot.terms, not_launched_on=tuple(sorted(names))), _MOST_TERMS)


def _bar_from_launching(yard: Yard, job: Job, name: str) -> bool:
    """Bar the worker from a whole job whose tasks share their terms. False if too few workers would be left.

    A replica is loaded where a call needs it, so the worker is barred from the jobs of those calls too.
    """
    known = _track_of(job).cannot_launch
    if name in known or len(known) >= _MOST_WORKERS or (job.nodes and job.plan.rerun is Rerun.NEVER):
        known.clear()
        return False
    names, jobs = {*known, name}, [job, *(each for each in job.users.values() if not each.finished)]
    if any(len(_others(yard, each.lot(each.plan.shown_terms), names)) < (job.nodes or 1) for each in jobs):
        known.clear()
        return False
    for each in jobs:
        _track_of(each).cannot_launch.update(names)
        yard.touch(each)
    return True


def usual_terms(job: Job, number: int) -> int:
    """Return these terms without their detour."""
    terms = job.plan.terms[number]
    return job.number_of(replace(terms, failed_on=(), not_launched_on=())) if terms.avoided else number


def _number_of(job: Job, terms: Terms, most: int) -> int | None:
    return job.number_of(terms) if len(job.plan.terms) < most or terms in job.plan.terms else None


def _others(yard: Yard, lot: Lot, names: set[str]) -> list[Worker]:
    """List workers, other than those named, that would take a task of the lot if they were idle. It stops early."""
    shape = replace(demand.shape_on_a_new_worker(lot), barred=())
    others = []
    for name, worker in yard.candidates(shape).suitable().items():
        if name not in names and lifetime.lasts(yard, worker, lot):
            others.append(worker)
            if len(others) >= max(_MOST_WORKERS, shape.nodes):
                break
    return others


def pardon(yard: Yard, worker: Worker) -> None:
    """Let the worker take the jobs that it is barred from, as `resume` asks."""
    for job in yard.rerouted.values():
        if job.track:
            job.track.forget([worker.name])
        for lot in list(job.lots.values()):
            if worker.name in lot.terms.avoided:
                _end_detour(yard, lot)
        yard.touch(job)


def settle(yard: Yard) -> None:
    """Before the pass, bring the bars of each job up to date if it has changed, or if the workers have."""
    due = {
        job.id: job for job in yard.changed_jobs.values() if job.has_detours or (job.track and job.track.needs_review)
    }
    if yard.rerouted:
        has_roster_changed = yard.roster_seen != yard.ledger.roster.version
        due |= (
            yard.rerouted if has_roster_changed else {i: j for i, j in yard.changed_jobs.items() if i in yard.rerouted}
        )
    for job in due.values():
        _review(yard, job)


def _review(yard: Yard, job: Job) -> None:
    barred, wake_at = set[str](), inf
    if track := job.track:
        track.review(yard.now, partial(_is_ready, yard), lambda: [lane.worker.name for lane in job.lanes.values()])
        barred, wake_at = {*track.barred, *track.cannot_launch}, min(track.barred.values(), default=inf)
    for lot in [lot for lot in job.lots.values() if lot.terms.avoided]:
        names = barred.union(lot.terms.avoided)
        if lot.terms.not_launched_on and lot.ready and not _others(yard, lot, names):
            names = set(lot.terms.avoided)  # a worker on which it may fail is better than one on which it cannot start
        if (ends_at := _detour_ends_at(yard, lot, names)) <= yard.now:
            _end_detour(yard, lot)
        else:
            wake_at = min(wake_at, ends_at)
        if lot.ready or not lot.shape.barred:
            _set_barred(yard, lot, names)
    for lot in job.lots.values():
        if not lot.terms.avoided:
            _set_barred(yard, lot, barred if barred and len(_others(yard, lot, barred)) >= (job.nodes or 1) else set())
    yard.requeue(job)
    is_watched = (job.track and job.track.needs_review) or any(
        lot.ready and lot.terms.avoided for lot in job.lots.values()
    )
    if is_watched and not job.finished:
        yard.rerouted[job.id] = job
    else:
        yard.rerouted.pop(job.id, None)
    if wake_at < inf and wake_at != job.review_at:
        job.review_at = wake_at
        yard.timers.set(("rerouting", job.id), wake_at, partial(_wake, yard, job.id))


def _wake(yard: Yard, job_id: int) -> None:
    if job := yard.jobs.get(job_id):
        job.review_at = inf
        yard.touch(job)


def _is_ready(yard: Yard, name: str) -> bool:
    return name in yard.ledger.workers and yard.ledger.workers[name].state is WorkerState.READY


def _detour_ends_at(yard: Yard, lot: Lot, names: set[str]) -> float:
    """Work out when the lot's tasks stop waiting for a worker that is not among these.

    A retry waits a short while, unless the job keeps failing where it did and does better elsewhere. A task that could
    not be launched waits as long as there is another worker, and then a little more, in case that is reconnecting.
    """
    job, failed_on = lot.job, lot.terms.failed_on
    has_others = bool(lot.ready and _others(yard, lot, names))
    if not lot.ready or (has_others and not failed_on):
        lot.patient_since = None
        return inf
    if lot.patient_since is None:
        lot.patient_since = yard.now
    if not failed_on:
        return lot.patient_since + _PATIENCE_SECONDS
    if not has_others:
        return yard.now
    runs_elsewhere = any(lane.attempts and lane.worker.name not in names for lane in job.lanes.values())
    track = _track_of(job)
    if any(map(track.has_succeeded_on, failed_on)) or not (runs_elsewhere or State.SUCCEEDED in job.counts):
        return lot.patient_since + _PATIENCE_SECONDS
    return inf if all(map(track.is_suspect, failed_on)) else lot.patient_since + _LONG_PATIENCE_SECONDS


def _end_detour(yard: Yard, lot: Lot) -> None:
    lot.patient_since = None
    yard.change(lot.job, list(lot.ready), partial(replace, terms=usual_terms(lot.job, lot.number)))


def _set_barred(yard: Yard, lot: Lot, names: set[str]) -> None:
    if (barred := tuple(sorted(names))) == lot.shape.barred:
        return
    yard.order.set_queued(lot, False)  # its shape says in which line it stands
    lot.shape = replace(lot.shape, barred=barred)
    yard.changed_lanes |= {lane.id: lane for lane in lot.job.lanes.values() if lane.backlog and lane.lot is lot}
    yard.ask_for_pass()
