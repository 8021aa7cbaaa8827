"""Keep tasks away from the workers on which they, or their job, have failed.

A single task takes a detour: it gets terms that name the workers to avoid, and so waits in a lot of its own. A whole
job is barred from a worker by its track record. Either way `settle` puts the names into `Shape.barred`, where the
admission rules, and so `why` as well, find them. No bar ever leaves a task without a worker that could take it.
"""

from functools import partial
from math import inf

from msgspec.structs import replace

from taskyard.core.kinds import contexts, demand
from taskyard.core.lifecycle import lifetime, quarantine
from taskyard.core.lifecycle.track_record import TrackRecord
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Allocation, Worker
from taskyard.model.records import TaskStatus
from taskyard.model.resources import TaskConfig
from taskyard.model.states import Cause, Rerun, State, WorkerState
from taskyard.model.wire import Ended

_PATIENCE_SECONDS = 10.0  # for which a retry waits for another worker
_LONG_PATIENCE_SECONDS = 30.0  # if the job runs or succeeds elsewhere, and has never succeeded where the task failed
_FEW_WORKERS = 5  # a task that this many could not launch waits for no busy one, unless that has launched its job
_MOST_WORKERS = 32  # that are tried for one task
# A job's terms are never deleted, and a placement looks at each of its lots.
_MOST_TASK_CONFIG_FOR_RETRIES, _MOST_TASK_CONFIG = 64, 256
_MAY_BE_THE_WORKERS_FAULT = (Cause.EXITED, Cause.TIME_LIMIT, Cause.DISK_FULL)


def note_result(
    cluster: ClusterState, allocation: Allocation, old: TaskStatus, end: Ended, outcome: State, count: int
) -> None:
    """Enter the end of `count` attempts into their job's track record."""
    job, name = allocation.group.job, allocation.worker.name
    if job.nodes or job.config.replicas or (job.tasks.size == 1 and not job.config.accepting):
        return
    track = _track_of(job)
    if name not in track.workers:
        track.forget(cluster.ledger.departed(track.workers))
    if outcome is State.SUCCEEDED:
        track.succeeded(name, count)
    elif end.cause in _MAY_BE_THE_WORKERS_FAULT and not old.cancel:
        if job.context and contexts.rules(job.context).pinned:  # a deployed replica would not move for its calls
            return
        if not old.failures:  # one task that fails again and again says nothing about the worker
            track.failed(name)
        elif old.failures == 1 and track.has_succeeded_on(name):
            for first in allocation.group.task_config.failed_on:
                track.excuse(first)


def _track_of(job: Job) -> TrackRecord:
    job.track = job.track or TrackRecord()
    return job.track


def task_config_for_retry(cluster: ClusterState, allocation: Allocation, number: int) -> int:
    """Return the terms under which a failed task waits for its retry.

    They avoid all the workers on which it has failed or, if there are no others, the last of those.
    """
    job, name = allocation.group.job, allocation.worker.name
    earlier, group = job.config.task_configs[number].failed_on, job.group(usual_task_config(job, number))
    if job.nodes or job.context or job.config.replicas:
        return group.number
    for names in ({*earlier, name}, {name}):
        task_config = replace(group.task_config, failed_on=tuple(sorted(names)))
        if (
            _others(cluster, group, names)
            and (detour := _number_of(job, task_config, _MOST_TASK_CONFIG_FOR_RETRIES)) is not None
        ):
            return detour
    return group.number


def task_config_for_relaunch(cluster: ClusterState, allocation: Allocation, number: int) -> int | None:
    """Return the terms under which a task that could not be launched tries another worker. None if it is to fail."""
    job, name = allocation.group.job, allocation.worker.name
    if job.nodes or job.config.replicas:
        return number if _bar_from_launching(cluster, job, name) else None
    if job.context and allocation.replica:  # a call follows its replica, if that is to be loaded elsewhere
        is_moving = (
            name in _track_of(job.context).cannot_launch and allocation.replica[0] not in cluster.ledger.assignments
        )
        return number if is_moving else None
    tried = job.config.task_configs[number].not_launched_on
    if name in tried or len(tried) >= _MOST_WORKERS:
        return None
    group, names = job.group(usual_task_config(job, number)), {*tried, name, *quarantine.failing_to_launch(job)}
    if not (others := _others(cluster, group, names)):
        return None
    if len(names) >= _FEW_WORKERS:
        admits = cluster.candidates(replace(group.request, barred=())).admits
        if not any(admits(each) or quarantine.has_launched(job, each) for each in others):
            return None
    return _number_of(job, replace(group.task_config, not_launched_on=tuple(sorted(names))), _MOST_TASK_CONFIG)


def _bar_from_launching(cluster: ClusterState, job: Job, name: str) -> bool:
    """Bar the worker from a whole job whose tasks share their terms. False if too few workers would be left.

    A replica is loaded where a call needs it, so the worker is barred from the jobs of those calls too.
    """
    known = _track_of(job).cannot_launch
    if name in known or len(known) >= _MOST_WORKERS or (job.nodes and job.config.rerun is Rerun.NEVER):
        known.clear()
        return False
    names, jobs = {*known, name}, [job, *(each for each in job.users.values() if not each.finished)]
    if any(
        len(_others(cluster, each.group(each.config.shown_config_index), names)) < (job.nodes or 1) for each in jobs
    ):
        known.clear()
        return False
    for each in jobs:
        _track_of(each).cannot_launch.update(names)
        cluster.touch(each)
    return True


def usual_task_config(job: Job, number: int) -> int:
    """Return these terms without their detour."""
    task_config = job.config.task_configs[number]
    return job.number_of(replace(task_config, failed_on=(), not_launched_on=())) if task_config.avoided else number


def _number_of(job: Job, task_config: TaskConfig, most: int) -> int | None:
    return (
        job.number_of(task_config)
        if len(job.config.task_configs) < most or task_config in job.config.task_configs
        else None
    )


def _others(cluster: ClusterState, group: TaskGroup, names: set[str]) -> list[Worker]:
    """List workers, other than those named, that would take a task of the lot if they were idle. It stops early."""
    request = replace(demand.request_on_a_new_worker(group), barred=())
    others = []
    for name, worker in cluster.candidates(request).suitable().items():
        if name not in names and lifetime.lasts(cluster, worker, group):
            others.append(worker)
            if len(others) >= max(_MOST_WORKERS, request.nodes):
                break
    return others


def pardon(cluster: ClusterState, worker: Worker) -> None:
    """Let the worker take the jobs that it is barred from, as `resume` asks."""
    for job in cluster.rerouted.values():
        if job.track:
            job.track.forget([worker.name])
        for group in list(job.groups.values()):
            if worker.name in group.task_config.avoided:
                _end_detour(cluster, group)
        cluster.touch(job)


def settle(cluster: ClusterState) -> None:
    """Before the pass, bring the bars of each job up to date if it has changed, or if the workers have."""
    due = {
        job.id: job
        for job in cluster.changed_jobs.values()
        if job.has_detours or (job.track and job.track.needs_review)
    }
    if cluster.rerouted:
        has_roster_changed = cluster.roster_seen != cluster.ledger.roster.version
        due |= (
            cluster.rerouted
            if has_roster_changed
            else {i: j for i, j in cluster.changed_jobs.items() if i in cluster.rerouted}
        )
    for job in due.values():
        _review(cluster, job)


def _review(cluster: ClusterState, job: Job) -> None:
    barred, wake_at = set[str](), inf
    if track := job.track:
        track.review(
            cluster.now,
            partial(_is_ready, cluster),
            lambda: [allocation.worker.name for allocation in job.allocations.values()],
        )
        barred, wake_at = {*track.barred, *track.cannot_launch}, min(track.barred.values(), default=inf)
    for group in [group for group in job.groups.values() if group.task_config.avoided]:
        names = barred.union(group.task_config.avoided)
        if group.task_config.not_launched_on and group.ready and not _others(cluster, group, names):
            names = set(
                group.task_config.avoided
            )  # a worker on which it may fail is better than one on which it cannot start
        if (ends_at := _detour_ends_at(cluster, group, names)) <= cluster.now:
            _end_detour(cluster, group)
        else:
            wake_at = min(wake_at, ends_at)
        if group.ready or not group.request.barred:
            _set_barred(cluster, group, names)
    for group in job.groups.values():
        if not group.task_config.avoided:
            _set_barred(
                cluster, group, barred if barred and len(_others(cluster, group, barred)) >= (job.nodes or 1) else set()
            )
    cluster.requeue(job)
    is_watched = (job.track and job.track.needs_review) or any(
        group.ready and group.task_config.avoided for group in job.groups.values()
    )
    if is_watched and not job.finished:
        cluster.rerouted[job.id] = job
    else:
        cluster.rerouted.pop(job.id, None)
    if wake_at < inf and wake_at != job.review_at:
        job.review_at = wake_at
        cluster.timers.set(("rerouting", job.id), wake_at, partial(_wake, cluster, job.id))


def _wake(cluster: ClusterState, job_id: int) -> None:
    if job := cluster.jobs.get(job_id):
        job.review_at = inf
        cluster.touch(job)


def _is_ready(cluster: ClusterState, name: str) -> bool:
    return name in cluster.ledger.workers and cluster.ledger.workers[name].state is WorkerState.READY


def _detour_ends_at(cluster: ClusterState, group: TaskGroup, names: set[str]) -> float:
    """Work out when the lot's tasks stop waiting for a worker that is not among these.

    A retry waits a short while, unless the job keeps failing where it did and does better elsewhere. A task that could
    not be launched waits as long as there is another worker, and then a little more, in case that is reconnecting.
    """
    job, failed_on = group.job, group.task_config.failed_on
    has_others = bool(group.ready and _others(cluster, group, names))
    if not group.ready or (has_others and not failed_on):
        group.patient_since = None
        return inf
    if group.patient_since is None:
        group.patient_since = cluster.now
    if not failed_on:
        return group.patient_since + _PATIENCE_SECONDS
    if not has_others:
        return cluster.now
    runs_elsewhere = any(
        allocation.attempts and allocation.worker.name not in names for allocation in job.allocations.values()
    )
    track = _track_of(job)
    if any(map(track.has_succeeded_on, failed_on)) or not (runs_elsewhere or State.SUCCEEDED in job.counts):
        return group.patient_since + _PATIENCE_SECONDS
    return inf if all(map(track.is_suspect, failed_on)) else group.patient_since + _LONG_PATIENCE_SECONDS


def _end_detour(cluster: ClusterState, group: TaskGroup) -> None:
    group.patient_since = None
    cluster.change(
        group.job, list(group.ready), partial(replace, task_config_index=usual_task_config(group.job, group.number))
    )


def _set_barred(cluster: ClusterState, group: TaskGroup, names: set[str]) -> None:
    if (barred := tuple(sorted(names))) == group.request.barred:
        return
    cluster.order.set_queued(group, False)  # its shape says in which line it stands
    group.request = replace(group.request, barred=barred)
    cluster.changed_allocations |= {
        allocation.id: allocation
        for allocation in group.job.allocations.values()
        if allocation.backlog and allocation.group is group
    }
    cluster.ask_for_pass()
