"""Keep tasks away from the workers on which they, or their job, have failed.

A single task takes a detour: it gets a task config that names the workers to avoid, and so waits in a group of its own.
A whole job is barred from a worker by its track record. Either way `settle` puts the names into
`ResourceRequest.barred`, where the filters, and so `why` as well, find them. No bar ever leaves a task without a worker
that could take it.
"""

from functools import partial
from itertools import islice
from math import inf

from msgspec.structs import replace

from taskyard.core.lifecycle import lifetime, quarantine
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.track_record import TrackRecord
from taskyard.core.state.workers import Allocation, Worker
from taskyard.model.messages.wire import Ended
from taskyard.model.resources import TaskConfig
from taskyard.model.states import Cause, Rerun, State, WorkerState
from taskyard.model.task_status import TaskStatus

_PATIENCE_SECONDS = 10.0  # for which a retry waits for another worker
_LONG_PATIENCE_SECONDS = 30.0  # if the job runs or succeeds elsewhere, and has never succeeded where the task failed
_FEW_WORKERS = 5  # a task that this many could not launch waits for no busy one, unless that has launched its job
_MOST_WORKERS = 32  # that are tried for one task
# A job's task configs are never deleted, and a placement looks at each of its groups.
_MOST_CONFIGS_FOR_RETRIES = 64
_MOST_CONFIGS = 256
_MAY_BE_THE_WORKERS_FAULT = (Cause.EXITED, Cause.TIME_LIMIT, Cause.DISK_FULL)


def note_result(
    cluster: ClusterState, allocation: Allocation, old: TaskStatus, end: Ended, outcome: State, count: int
) -> None:
    """Enter the end of `count` attempts into their job's track record."""
    job, name = allocation.job, allocation.worker.name
    if job.kind.starts_together or job.kind.is_long_running or (job.tasks.size == 1 and not job.config.accepting):
        return
    track = _track_of(job)
    if name not in track.workers:
        track.forget(cluster.ledger.departed(track.workers))
    if outcome is State.SUCCEEDED:
        track.succeeded(name, count)
    elif end.cause in _MAY_BE_THE_WORKERS_FAULT and not old.cancel_requested:
        if job.kind.served_by and cluster.jobs[job.kind.served_by].kind.is_kept_running():
            return  # a deployed replica would not move for its calls
        if not old.failures:  # one task that fails again and again says nothing about the worker
            track.failed(name)
        elif old.failures == 1 and track.has_succeeded_on(name):
            for first in allocation.group.task_config.failed_on:
                track.excuse(first)


def _moves_as_one(job: Job) -> bool:
    """Whether the job's tasks all share one config, as in a gang or a context, so that none can take a detour."""
    return job.kind.starts_together or job.kind.is_long_running


def _track_of(job: Job) -> TrackRecord:
    """Return the job's track record, which is made when it is first needed."""
    job.track = job.track or TrackRecord()
    return job.track


def task_config_for_retry(cluster: ClusterState, allocation: Allocation, index: int) -> int:
    """Return the index of the config with which a failed task waits for its retry.

    That config avoids all the workers on which it has failed or, if there are no others, the last of those.
    """
    job, name = allocation.job, allocation.worker.name
    earlier = job.config.task_configs[index].failed_on
    group = job.group(usual_task_config(job, index))
    if _moves_as_one(job) or job.kind.served_by:
        return group.number
    for names in ({*earlier, name}, {name}):
        if _other_workers(cluster, group, names):
            task_config = replace(group.task_config, failed_on=tuple(sorted(names)))
            if (detour := _index_within_limit(job, task_config, _MOST_CONFIGS_FOR_RETRIES)) is not None:
                return detour
    return group.number


def task_config_for_relaunch(cluster: ClusterState, allocation: Allocation, index: int) -> int | None:
    """Return the index of the config with which an unlaunched task tries another worker, or None if it must fail."""
    job, name = allocation.job, allocation.worker.name
    if _moves_as_one(job):
        return index if _bar_from_launching(cluster, job, name) else None
    if job.kind.served_by and allocation.replica:  # a call follows its replica, if that is to be loaded elsewhere
        cannot_load = name in _track_of(cluster.jobs[job.kind.served_by]).cannot_launch
        is_moving = cannot_load and allocation.replica[0] not in cluster.ledger.assignments
        return index if is_moving else None
    tried = job.config.task_configs[index].not_launched_on
    if name in tried or len(tried) >= _MOST_WORKERS:
        return None
    group = job.group(usual_task_config(job, index))
    names = {*tried, name, *quarantine.failing_to_launch(job)}
    others = _other_workers(cluster, group, names)
    if not others:
        return None
    if len(names) >= _FEW_WORKERS:
        admits = cluster.candidates(replace(group.request, barred=())).admits
        if not any(admits(each) or each.name in job.launched_on for each in others):
            return None
    return _index_within_limit(job, replace(group.task_config, not_launched_on=tuple(sorted(names))), _MOST_CONFIGS)


def _bar_from_launching(cluster: ClusterState, job: Job, name: str) -> bool:
    """Bar the worker from a whole job whose tasks share a config. Return False if too few workers would be left.

    A replica is loaded where a call needs it, so the worker is barred from the jobs of those calls too.
    """
    known = _track_of(job).cannot_launch
    may_start_over = not (job.kind.starts_together and job.config.rerun is Rerun.NEVER)
    may_try_another = may_start_over and name not in known and len(known) < _MOST_WORKERS
    names = {*known, name}
    jobs = [job, *(cluster.jobs[each] for each in job.kind.serves if not cluster.jobs[each].finished)]
    groups = (each.group(each.config.shown_config_index) for each in jobs)
    leaves_enough = (len(_other_workers(cluster, group, names)) >= job.kind.tasks_at_once for group in groups)
    if not (may_try_another and all(leaves_enough)):
        known.clear()
        return False
    for each in jobs:
        _track_of(each).cannot_launch.update(names)
        cluster.touch(each)
    return True


def usual_task_config(job: Job, index: int) -> int:
    """Return the index of the config that equals this one but avoids no worker."""
    task_config = job.config.task_configs[index]
    return job.number_of(replace(task_config, failed_on=(), not_launched_on=())) if task_config.avoided else index


def _index_within_limit(job: Job, task_config: TaskConfig, most: int) -> int | None:
    """Return the index of this config in the job, adding it if new. Return None if that would exceed `most`."""
    configs = job.config.task_configs
    return job.number_of(task_config) if len(configs) < most or task_config in configs else None


def _other_workers(cluster: ClusterState, group: TaskGroup, names: set[str]) -> list[Worker]:
    """List some workers, other than those named, that would take a task of the group if they were idle."""
    request = replace(group.job.kind.request_on_new_worker(group.request), barred=())
    suitable = cluster.candidates(request).suitable().items()
    others = (worker for name, worker in suitable if name not in names and lifetime.lasts(cluster, worker, group))
    return list(islice(others, max(_MOST_WORKERS, request.nodes)))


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
    """Before a scheduling cycle, bring the bars of each job up to date if it has changed, or if the workers have."""
    changed = cluster.changed_jobs.values()
    due = {job.id: job for job in changed if job.has_detours or (job.track and job.track.needs_review)}
    if cluster.rerouted and cluster.cycle.roster_seen != cluster.ledger.roster.version:
        due |= cluster.rerouted
    elif cluster.rerouted:
        due |= {job.id: job for job in changed if job.id in cluster.rerouted}
    for job in due.values():
        _update_bars(cluster, job)


def _update_bars(cluster: ClusterState, job: Job) -> None:
    """Work out which workers each of the job's groups must avoid, end expired detours, and time the next check."""
    barred: set[str] = set()
    wake_at = inf
    if track := job.track:
        allocations = cluster.ledger.allocations_of(job).values()
        track.review(cluster.now, partial(_is_worker_ready, cluster), (each.worker.name for each in allocations))
        barred = {*track.barred, *track.cannot_launch}
        wake_at = min(track.barred.values(), default=inf)
    for group in [group for group in job.groups.values() if group.task_config.avoided]:
        names = barred.union(group.task_config.avoided)
        if group.task_config.not_launched_on and group.ready and not _other_workers(cluster, group, names):
            # A worker on which it may fail is better than one on which it cannot start.
            names = set(group.task_config.avoided)
        if (ends_at := _detour_ends_at(cluster, group, names)) <= cluster.now:
            _end_detour(cluster, group)
        else:
            wake_at = min(wake_at, ends_at)
        if group.ready or not group.request.barred:
            _set_barred(cluster, group, names)
    for group in job.groups.values():
        if not group.task_config.avoided:
            leaves_enough = barred and len(_other_workers(cluster, group, barred)) >= job.kind.tasks_at_once
            _set_barred(cluster, group, barred if leaves_enough else set())
    cluster.requeue(job)
    is_avoiding = any(group.ready and group.task_config.avoided for group in job.groups.values())
    if (is_avoiding or (job.track and job.track.needs_review)) and not job.finished:
        cluster.rerouted[job.id] = job
    else:
        cluster.rerouted.pop(job.id, None)
    if wake_at < inf and wake_at != job.review_at:
        job.review_at = wake_at
        cluster.timers.set(("rerouting", job.id), wake_at, partial(_wake, cluster, job.id))


def _wake(cluster: ClusterState, job_id: int) -> None:
    """Have the job's bars looked at in this step, since a detour or a bar has run out."""
    if job := cluster.jobs.get(job_id):
        job.review_at = inf
        cluster.touch(job)


def _is_worker_ready(cluster: ClusterState, name: str) -> bool:
    return name in cluster.ledger.workers and cluster.ledger.workers[name].state is WorkerState.READY


def _detour_ends_at(cluster: ClusterState, group: TaskGroup, names: set[str]) -> float:
    """Work out when the group's tasks stop waiting for a worker that is not among these.

    A retry waits a short while, unless the job keeps failing where it did and does better elsewhere. A task that could
    not be launched waits as long as there is another worker, and then a little more, in case that is reconnecting.
    """
    job, failed_on = group.job, group.task_config.failed_on
    has_others = bool(group.ready and _other_workers(cluster, group, names))
    if not group.ready or (has_others and not failed_on):
        group.patient_since = None
        return inf
    if group.patient_since is None:
        group.patient_since = cluster.now
    if not failed_on:
        return group.patient_since + _PATIENCE_SECONDS
    if not has_others:
        return cluster.now
    allocations = cluster.ledger.allocations_of(job).values()
    runs_elsewhere = any(each.attempts and each.worker.name not in names for each in allocations)
    track = _track_of(job)
    if any(map(track.has_succeeded_on, failed_on)) or not (runs_elsewhere or State.SUCCEEDED in job.counts):
        return group.patient_since + _PATIENCE_SECONDS
    return inf if all(map(track.is_suspect, failed_on)) else group.patient_since + _LONG_PATIENCE_SECONDS


def _end_detour(cluster: ClusterState, group: TaskGroup) -> None:
    """Move the group's ready tasks back to their usual config."""
    group.patient_since = None
    usual = usual_task_config(group.job, group.number)
    cluster.change(group.job, list(group.ready), partial(replace, task_config_index=usual))


def _set_barred(cluster: ClusterState, group: TaskGroup, names: set[str]) -> None:
    """Set the workers that the group may not use, and have its backlogs and its placement looked at again."""
    if (barred := tuple(sorted(names))) == group.request.barred:
        return
    cluster.order.set_queued(group, False)  # its request decides in which line it waits
    group.request = replace(group.request, barred=barred)
    for allocation in cluster.ledger.allocations_of(group.job).values():
        if allocation.backlog and allocation.group is group:
            cluster.changed_allocations[allocation.id] = allocation
    cluster.ask_for_pass()
