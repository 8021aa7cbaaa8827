"""Jobs that wait for other jobs.

Skipping is derived, not recorded: a task is skipped exactly while a dependency is broken or `--max-fails` is reached.
So a retry or a late success upstream restores it with no further bookkeeping. For that to work, a job that has not
succeeded stays in memory while any of its parents does.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from taskyard.core import gangs
from taskyard.core.job import Job, Watchers, tally, task_verdict
from taskyard.core.yard import Yard
from taskyard.model.records import Need, Standing, Verdict
from taskyard.model.spans import Span, Spans, positions
from taskyard.model.states import UNSTARTED, State

_MET_BY_ANY_END = ("after-any", "after-start")


def watch(parent: Job, need: Need) -> None:
    if parent.watchers is None:
        parent.watchers = Watchers(parent.verdict)
    parent.watchers.table_for(need)[need.job, need.kind] = need


def unwatch(yard: Yard, job: Job) -> None:
    for need in job.needs:
        if (parent := yard.jobs.get(need.parent)) and parent.watchers:
            parent.watchers.table_for(need).pop((need.job, need.kind), None)


def children(job: Job) -> Iterator[int]:
    if watchers := job.watchers:
        for table in (watchers.of_job, watchers.of_start, watchers.each, *watchers.of_task.values()):
            yield from (child for child, _ in table)


def judge(yard: Yard, child: Job, need: Need, parent: Job, spans: Iterable[Span]) -> None:
    """Bring one need up to date with these tasks of its parent. A need that was met stays met."""
    if need.kind == "after-each":
        for span in spans:
            for start, stop, standing in parent.tasks.runs(*span):
                yard.change(child, _same_indexes(parent, child, start, stop), partial(_gated, child, standing))
        return
    verdict = parent.verdict if need.position < 0 else task_verdict(parent.tasks.at(need.position))
    if need.kind == "after-start":
        states = parent.counts if need.position < 0 else [parent.tasks.at(need.position).state]
        begun = verdict is not Verdict.PENDING or (states and UNSTARTED.isdisjoint(states))
        verdict = Verdict.MET if begun else Verdict.PENDING
    elif verdict is not Verdict.PENDING:
        verdict = verdict_after_end(need.kind, succeeded=verdict is Verdict.MET)
    _set_verdict(yard, child, need, verdict)


def _set_verdict(yard: Yard, child: Job, need: Need, verdict: Verdict) -> None:
    if need.verdict is Verdict.BROKEN and not can_be_restored(yard, child):
        return
    if need.verdict not in (verdict, Verdict.MET):
        tally(child.unmet, need.verdict, -1)
        tally(child.unmet, verdict, +1)
        need.verdict = verdict
        yard.effects.changes.needs.append(need)
        yard.touch(child)


def catch_up(yard: Yard, job: Job, load: Callable[[int], Job | None]) -> None:
    """Judge again the needs of a job that left memory before its parents, as one that an internal error fails does.

    `load` reads a parent that is not in memory. It returns None for one that was pruned, whose outcome is unknown.
    """
    for need in job.needs:
        if parent := yard.jobs.get(need.parent) or load(need.parent):
            judge(yard, job, need, parent, [(0, parent.tasks.size)])
        elif need.kind == "after-each":
            yard.change(job, [(0, job.tasks.size)], partial(_gated, job, Standing(State.FAILED)))
        elif need.verdict is Verdict.PENDING:
            _set_verdict(yard, job, need, Verdict.MET if need.kind in _MET_BY_ANY_END else Verdict.BROKEN)


def can_be_restored(yard: Yard, job: Job) -> bool:
    """Whether the job's skipped tasks could still run.

    Calls cannot once their context has been closed or, unless they are detached, once their client has gone.
    """
    if (calls := job.plan.calls) is None:
        return True
    return (job.plan.accepting or calls.detach) and (calls.context is None or calls.context in yard.contexts)


def verdict_after_end(kind: str, *, succeeded: bool) -> Verdict:
    met = kind in _MET_BY_ANY_END or succeeded != (kind == "after-fail")
    return Verdict.MET if met else Verdict.BROKEN


def _gated(child: Job, parent_task: Standing, standing: Standing) -> Standing:
    if standing.gate is Verdict.MET:
        return standing
    return child.reconsidered(replace(standing, gate=task_verdict(parent_task)))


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


def settle(yard: Yard) -> None:
    """Carry the changes of jobs on to their own unstarted tasks, their dependents, and the order."""
    while yard.unsettled_jobs:
        _, job = yard.unsettled_jobs.popitem()
        if job.doomed != job.is_doomed():
            job.doomed = not job.doomed
            yard.change(job, [(0, job.tasks.size)], job.reconsidered)
        if job.nodes:
            gangs.settle(yard, job)
        if job.watchers:
            _tell_dependents(yard, job, job.watchers)
        yard.requeue(job)


def _tell_dependents(yard: Yard, job: Job, watchers: Watchers) -> None:
    spans, watchers.changed = watchers.changed, []
    needs = [*(watchers.each.values() if spans else ()), *watchers.of_start.values()]
    if watchers.verdict is not job.verdict:
        watchers.verdict = job.verdict
        needs += watchers.of_job.values()
    few = sum(stop - start for start, stop in spans) < len(watchers.of_task)
    for position in positions(spans) if few else watchers.of_task:
        needs += watchers.of_task.get(position, {}).values()
    for need in needs:
        judge(yard, yard.jobs[need.job], need, job, spans)
