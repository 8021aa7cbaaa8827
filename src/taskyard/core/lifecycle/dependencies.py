"""Keep track of the jobs that wait for other jobs, which are called children and parents here.

Skipping is derived, not recorded: a task is skipped exactly while a dependency is broken or `--max-fails` is reached.
So a retry or a late success upstream restores it with no further bookkeeping. For that to work, a job that has not
succeeded stays in memory while any of its parents does.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from taskyard.core.scheduling import assigning
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, Watchers, tally
from taskyard.model import task_status
from taskyard.model.addressing.spans import Span, Spans, positions
from taskyard.model.messages.wire import Ack
from taskyard.model.records import Dependency
from taskyard.model.states import UNFINISHED, UNSTARTED, State
from taskyard.model.task_status import DependencyState, TaskStatus

_MET_BY_ANY_END = ("after-any", "after-start")


def watch(parent: Job, dependency: Dependency) -> None:
    """Register a dependency with its parent, so that it is evaluated again when the parent changes."""
    if parent.watchers is None:
        parent.watchers = Watchers(parent.dependency_state)
    parent.watchers.table_for(dependency)[dependency.job, dependency.kind] = dependency


def unwatch(cluster: ClusterState, job: Job) -> None:
    """Remove the job's dependencies from those of its parents that are in memory."""
    for dependency in job.depends_on:
        if (parent := cluster.jobs.get(dependency.parent)) and parent.watchers:
            parent.watchers.table_for(dependency).pop((dependency.job, dependency.kind), None)


def children(job: Job) -> Iterator[int]:
    """Yield the ids of the jobs in memory that depend on this one."""
    if watchers := job.watchers:
        for table in (watchers.of_job, watchers.of_start, watchers.each, *watchers.of_task.values()):
            yield from (child for child, _ in table)


def evaluate(cluster: ClusterState, child: Job, dependency: Dependency, parent: Job, spans: Iterable[Span]) -> None:
    """Bring one dependency of `child` up to date with these tasks of its parent. One that was met stays met."""
    if dependency.kind == "after-each":
        for start, stop, status in parent.tasks.runs_in(spans):
            _set_gates(cluster, child, _same_indexes(parent, child, start, stop), _outcome_of(status))
        return
    task = parent.tasks.at(dependency.position) if dependency.position >= 0 else None
    state = _outcome_of(task) if task else parent.dependency_state
    if dependency.kind == "after-start":
        task_states = [task.state] if task else parent.counts
        has_begun = state is not DependencyState.PENDING or (task_states and UNSTARTED.isdisjoint(task_states))
        state = DependencyState.MET if has_begun else DependencyState.PENDING
    elif state is not DependencyState.PENDING:
        state = dependency_state_after_end(dependency.kind, succeeded=state is DependencyState.MET)
    _set_state(cluster, child, dependency, state)


def _outcome_of(parent_task: TaskStatus) -> DependencyState:
    """Return the state of a dependency on this task's success."""
    if parent_task.state in UNFINISHED:
        return DependencyState.PENDING
    return DependencyState.MET if parent_task.state is State.SUCCEEDED else DependencyState.BROKEN


def _set_state(cluster: ClusterState, child: Job, dependency: Dependency, new: DependencyState) -> None:
    """Change and save the state of a dependency, unless it is met, or is broken and its job cannot be restored."""
    old = dependency.dependency_state
    if old in (new, DependencyState.MET) or (old is DependencyState.BROKEN and not child.kind.can_be_restored()):
        return
    tally(child.unmet, old, -1)
    tally(child.unmet, new, +1)
    dependency.dependency_state = new
    cluster.effects.changes.depends_on.append(dependency)
    cluster.touch(child)


def any_pending(job: Job) -> bool:
    """Return whether the job, or one of its tasks, has yet to hear the outcome of a dependency."""
    states = [each.dependency_state for each in job.depends_on if each.kind != "after-each"]
    if len(states) < len(job.depends_on):
        states += (status.gate for *_, status in job.tasks.runs(0, job.tasks.size))
    return DependencyState.PENDING in states


def catch_up(cluster: ClusterState, job: Job, load: Callable[[int], Job | None]) -> None:
    """Evaluate again the dependencies of a job that left memory before its parents, as after an internal error.

    `load` reads a parent that is not in memory. It returns None for one that was pruned, whose outcome is unknown.
    """
    for dependency in job.depends_on:
        if parent := cluster.jobs.get(dependency.parent) or load(dependency.parent):
            evaluate(cluster, job, dependency, parent, [(0, parent.tasks.size)])
        elif dependency.kind == "after-each":
            _set_gates(cluster, job, [(0, job.tasks.size)], DependencyState.BROKEN)
        elif dependency.dependency_state is DependencyState.PENDING:
            state = DependencyState.MET if dependency.kind in _MET_BY_ANY_END else DependencyState.BROKEN
            _set_state(cluster, job, dependency, state)


def dependency_state_after_end(kind: str, *, succeeded: bool) -> DependencyState:
    """Return the state of a dependency of this kind once its parent has ended."""
    met = kind in _MET_BY_ANY_END or succeeded != (kind == "after-fail")
    return DependencyState.MET if met else DependencyState.BROKEN


def _set_gates(cluster: ClusterState, child: Job, spans: list[Span], gate: DependencyState) -> None:
    """Set the state of the --after-each dependency of these tasks."""
    cluster.change(child, spans, partial(task_status.with_gate, doomed=child.doomed, gate=gate))


def _same_indexes(parent: Job, child: Job, start: int, stop: int) -> list[Span]:
    """Return the positions of the child's tasks that have the same indexes as these positions of the parent."""
    if parent.indexes.same_as(child.indexes):
        return [(start, stop)]
    if stop - start > child.indexes.size:
        theirs = ((at, parent.indexes.position(index)) for at, index in enumerate(child.indexes))
        ours = [at for at, position in theirs if position is not None and start <= position < stop]
    else:
        found = (child.indexes.position(parent.indexes.index(position)) for position in range(start, stop))
        ours = [position for position in found if position is not None]
    return list(Spans((position, position + 1) for position in ours))


def settle(cluster: ClusterState) -> None:
    """Carry the changes of jobs on to their own unstarted tasks, their dependents, and the order."""
    while cluster.unsettled_jobs:
        _, job = cluster.unsettled_jobs.popitem()
        if job.doomed != job.is_doomed():
            job.doomed = not job.doomed
            cluster.change(job, [(0, job.tasks.size)], job.reconsidered)
            if job.doomed and assigning.halts_on_failure(job):
                _recall_unstarted(cluster, job)
        job.kind.on_change()
        if job.watchers:
            _tell_dependents(cluster, job, job.watchers)
        cluster.requeue(job)


def _recall_unstarted(cluster: ClusterState, job: Job) -> None:
    """Take back the tasks that wait on workers, once a job has reached `--max-fails`.

    The worker of a failed task starts no more of its job until that failure is acknowledged, so the recalls go first.
    """
    for allocation in cluster.ledger.allocations_of(job).values():
        cluster.recall_unstarted(allocation)
    cluster.effects.messages.sort(key=lambda each: isinstance(each[1], Ack))


def _tell_dependents(cluster: ClusterState, job: Job, watchers: Watchers) -> None:
    """Evaluate again the dependencies on this job that its latest changes may affect."""
    spans = watchers.changed
    watchers.changed = []
    depends_on = [*(watchers.each.values() if spans else ()), *watchers.of_start.values()]
    if watchers.dependency_state is not job.dependency_state:
        watchers.dependency_state = job.dependency_state
        depends_on += watchers.of_job.values()
    changed = sum(stop - start for start, stop in spans)
    to_check = positions(spans) if changed < len(watchers.of_task) else watchers.of_task  # whichever is shorter
    for position in to_check:
        depends_on += watchers.of_task.get(position, {}).values()
    for dependency in depends_on:
        evaluate(cluster, cluster.jobs[dependency.job], dependency, job, spans)
