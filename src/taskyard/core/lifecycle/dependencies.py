"""Jobs that wait for other jobs.

Skipping is derived, not recorded: a task is skipped exactly while a dependency is broken or `--max-fails` is reached.
So a retry or a late success upstream restores it with no further bookkeeping. For that to work, a job that has not
succeeded stays in memory while any of its parents does.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from taskyard.core.kinds import gangs
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, Watchers, dependency_state_of, tally
from taskyard.model.records import Dependency, DependencyState, TaskStatus
from taskyard.model.spans import Span, Spans, positions
from taskyard.model.states import UNSTARTED, State

_MET_BY_ANY_END = ("after-any", "after-start")


def watch(parent: Job, dependency: Dependency) -> None:
    if parent.watchers is None:
        parent.watchers = Watchers(parent.dependency_state)
    parent.watchers.table_for(dependency)[dependency.job, dependency.kind] = dependency


def unwatch(cluster: ClusterState, job: Job) -> None:
    for dependency in job.depends_on:
        if (parent := cluster.jobs.get(dependency.parent)) and parent.watchers:
            parent.watchers.table_for(dependency).pop((dependency.job, dependency.kind), None)


def children(job: Job) -> Iterator[int]:
    if watchers := job.watchers:
        for table in (watchers.of_job, watchers.of_start, watchers.each, *watchers.of_task.values()):
            yield from (child for child, _ in table)


def judge(cluster: ClusterState, child: Job, dependency: Dependency, parent: Job, spans: Iterable[Span]) -> None:
    """Bring one need up to date with these tasks of its parent. A need that was met stays met."""
    if dependency.kind == "after-each":
        for span in spans:
            for start, stop, status in parent.tasks.runs(*span):
                cluster.change(child, _same_indexes(parent, child, start, stop), partial(_gated, child, status))
        return
    dependency_state = (
        parent.dependency_state
        if dependency.position < 0
        else dependency_state_of(parent.tasks.at(dependency.position))
    )
    if dependency.kind == "after-start":
        states = parent.counts if dependency.position < 0 else [parent.tasks.at(dependency.position).state]
        begun = dependency_state is not DependencyState.PENDING or (states and UNSTARTED.isdisjoint(states))
        dependency_state = DependencyState.MET if begun else DependencyState.PENDING
    elif dependency_state is not DependencyState.PENDING:
        dependency_state = dependency_state_after_end(
            dependency.kind, succeeded=dependency_state is DependencyState.MET
        )
    _set_dependency_state(cluster, child, dependency, dependency_state)


def _set_dependency_state(
    cluster: ClusterState, child: Job, dependency: Dependency, dependency_state: DependencyState
) -> None:
    if dependency.dependency_state is DependencyState.BROKEN and not can_be_restored(cluster, child):
        return
    if dependency.dependency_state not in (dependency_state, DependencyState.MET):
        tally(child.unmet, dependency.dependency_state, -1)
        tally(child.unmet, dependency_state, +1)
        dependency.dependency_state = dependency_state
        cluster.effects.changes.depends_on.append(dependency)
        cluster.touch(child)


def catch_up(cluster: ClusterState, job: Job, load: Callable[[int], Job | None]) -> None:
    """Judge again the needs of a job that left memory before its parents, as one that an internal error fails does.

    `load` reads a parent that is not in memory. It returns None for one that was pruned, whose outcome is unknown.
    """
    for dependency in job.depends_on:
        if parent := cluster.jobs.get(dependency.parent) or load(dependency.parent):
            judge(cluster, job, dependency, parent, [(0, parent.tasks.size)])
        elif dependency.kind == "after-each":
            cluster.change(job, [(0, job.tasks.size)], partial(_gated, job, TaskStatus(State.FAILED)))
        elif dependency.dependency_state is DependencyState.PENDING:
            _set_dependency_state(
                cluster,
                job,
                dependency,
                DependencyState.MET if dependency.kind in _MET_BY_ANY_END else DependencyState.BROKEN,
            )


def can_be_restored(cluster: ClusterState, job: Job) -> bool:
    """Whether the job's skipped tasks could still run.

    Calls cannot once their context has been closed or, unless they are detached, once their client has gone.
    """
    if (calls := job.config.calls) is None:
        return True
    return (job.config.accepting or calls.detach) and (calls.context is None or calls.context in cluster.contexts)


def dependency_state_after_end(kind: str, *, succeeded: bool) -> DependencyState:
    met = kind in _MET_BY_ANY_END or succeeded != (kind == "after-fail")
    return DependencyState.MET if met else DependencyState.BROKEN


def _gated(child: Job, parent_task: TaskStatus, status: TaskStatus) -> TaskStatus:
    if status.gate is DependencyState.MET:
        return status
    return child.reconsidered(replace(status, gate=dependency_state_of(parent_task)))


def _same_indexes(parent: Job, child: Job, start: int, stop: int) -> list[Span]:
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
        if job.nodes:
            gangs.settle(cluster, job)
        if job.watchers:
            _tell_dependents(cluster, job, job.watchers)
        cluster.requeue(job)


def _tell_dependents(cluster: ClusterState, job: Job, watchers: Watchers) -> None:
    spans, watchers.changed = watchers.changed, []
    depends_on = [*(watchers.each.values() if spans else ()), *watchers.of_start.values()]
    if watchers.dependency_state is not job.dependency_state:
        watchers.dependency_state = job.dependency_state
        depends_on += watchers.of_job.values()
    few = sum(stop - start for start, stop in spans) < len(watchers.of_task)
    for position in positions(spans) if few else watchers.of_task:
        depends_on += watchers.of_task.get(position, {}).values()
    for dependency in depends_on:
        judge(cluster, cluster.jobs[dependency.job], dependency, job, spans)
