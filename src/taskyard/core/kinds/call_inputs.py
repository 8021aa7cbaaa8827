"""Make calls wait for the calls whose futures they take, and pass results and failures on.

A linked call is an ordinary task whose gate is pending until all its sources have succeeded. If one of them ends in
any other way, the call ends likewise without running. As for a future, the first outcome of a source is the one that
counts. The values themselves only pass through here on their way to the store.
"""

from collections.abc import Container, Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from taskyard.core.kinds import locality
from taskyard.core.lifecycle import task_control
from taskyard.core.state.call_graph import LinkedCall, Source
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import task_status
from taskyard.model.addressing.spans import Spans
from taskyard.model.call_graph import Ending, GraphChanges, GraphRecord, Link, Task
from taskyard.model.calls import MOST_CALLS_IN_A_BATCH
from taskyard.model.records import Outcome
from taskyard.model.states import UNFINISHED, State
from taskyard.model.task_status import DependencyState, FinalState, Finished, TaskStatus

_MOST_NAMED = 3  # sources in one reason of `why`
_MOST_DETAIL_CHARACTERS = 400
_MOST_MERGED_BYTES = 1024  # of a result that shares an outcome with its neighbours


def _changes(cluster: ClusterState) -> GraphChanges:
    """Return this step's changes to the graph. A step that has none saves nothing for it."""
    changes = cluster.effects.changes
    if changes.graph is None:
        changes.graph = GraphChanges()
    return changes.graph


def may_yet_end(cluster: ClusterState, task: Task) -> bool:
    """Return whether a call is unfinished, or may still be sent by its client."""
    job = cluster.jobs.get(task[0])
    if job is None or job.kind.runs_as != "call":
        return False
    return job.tasks.at(task[1]).state in UNFINISHED if task[1] < job.tasks.size else job.config.accepting


def link(cluster: ClusterState, job: Job, links: list[Link], endings: Mapping[Task, Ending]) -> None:
    """Make these new calls wait for their sources. `endings` has those that ended before this step."""
    settle(cluster)
    endings = {**_endings_in_this_step(cluster, links), **endings}
    if job.config.calls and not job.config.calls.has_links:
        job.config.calls.has_links = True
        cluster.touch_config(job)
    gated, ended = Spans(), []
    for each in links:
        if isinstance(job.tasks.at(each.position), Finished):  # it was cancelled before it was sent
            continue
        call = LinkedCall(each)
        if ending := _attach(cluster, job, call, endings):
            _detach(cluster, call)
            if call.sources:  # it may have taken blobs
                _add_position(_changes(cluster).unlinked, job.id, each.position)
            ended.append((each, ending))
            continue
        cluster.graph.linked.setdefault(job.id, {})[each.position] = call
        _changes(cluster).links.append((job.id, each))
        if call.missing:
            gated.add(each.position, each.position + 1)
        elif call.workers:
            locality.note_ready(job, each.position, call.workers)
    cluster.change(job, gated, _gated)
    for each, ending in ended:
        _end_like(cluster, job, each, ending)


def _gated(old: TaskStatus) -> TaskStatus:
    """Return the status of a new call once it waits for its sources."""
    return replace(old, gate=DependencyState.PENDING)


def _endings_in_this_step(cluster: ClusterState, links: list[Link]) -> dict[Task, Ending]:
    """Return the endings of those sources of these links that have ended in this step, and so are not stored yet."""
    if not (outcomes := cluster.effects.changes.outcomes):
        return {}
    wanted: dict[int, set[int]] = {}
    for each in links:
        for _, job_id, position in each.inputs:
            wanted.setdefault(job_id, set()).add(position)
    return {
        (outcome.job, position): _ending_at(outcome, position)
        for outcome in outcomes
        for position in _among(outcome, wanted.get(outcome.job, ()))
    }


def _among(outcome: Outcome, positions: Container[int]) -> list[int]:
    """Return those of the outcome's positions that are in `positions`."""
    return [position for position in range(outcome.start, outcome.stop) if position in positions] if positions else []


def _ending_at(outcome: Outcome, position: int) -> Ending:
    """Return the part of an outcome that concerns one call."""
    values = outcome.values
    value = values[position - outcome.start if len(values) > 1 else 0] if values else b""
    return Ending(outcome.job, position, outcome.state, outcome.detail, value, outcome.blobs)


def _attach(cluster: ClusterState, job: Job, call: LinkedCall, endings: Mapping[Task, Ending]) -> Ending | None:
    """Make the call a user of each of its sources. Stop at an ending that ends the call too, and return that."""
    graph, own = cluster.graph, (job.id, call.link.position)
    for _, job_id, position in call.link.inputs:
        task = job_id, position
        ending, source = endings.get(task), graph.sources.get(job_id, {}).get(position)
        if ending and (call.link.joins or not _has_result(ending)):
            return ending
        if source is None and ending:
            source = graph.sources.setdefault(job_id, {})[position] = Source(None)
            _changes(cluster).values[task] = ending.value
        elif source is None and may_yet_end(cluster, task):
            source = _await(cluster, task)
        if source is None or (source.waiters is None and ending is None):
            return Ending(job_id, position, State.FAILED, "its result is no longer kept")
        source.users += 1
        call.sources.append(task)
        if source.waiters is not None:
            source.waiters.append(own)
            call.missing += 1
        elif ending and ending.blobs:
            _take_blobs(cluster, own, call, ending.blobs)
    return None


def _has_result(ending: Ending) -> bool:
    return ending.state is State.SUCCEEDED and bool(ending.value)


def _await(cluster: ClusterState, task: Task) -> Source:
    """Add a source that has yet to end."""
    job = cluster.jobs.get(task[0])
    if job and task[1] >= job.tasks.size:
        cluster.graph.awaiting_calls.add(job.id)
    source = cluster.graph.sources.setdefault(task[0], {})[task[1]] = Source([])
    return source


def _take_blobs(cluster: ClusterState, task: Task, call: LinkedCall, blobs: list[str]) -> None:
    """Have the store keep a large input for the call, and note where that input was made."""
    _changes(cluster).needed_blobs += [(task, blob) for blob in blobs]
    if worker := cluster.graph.made_on.get(blobs[0]):
        call.workers = (*call.workers[-locality.MOST_COUNTED :], worker)


def _detach(cluster: ClusterState, call: LinkedCall) -> None:
    """Stop counting the call as a user of its sources, and drop each source that has no other."""
    graph = cluster.graph
    for job_id, position in call.sources:
        sources = graph.sources[job_id]
        source = sources[position]
        source.users -= 1
        if not source.users:
            del sources[position]
            if not sources:
                del graph.sources[job_id]
            if source.waiters is None:
                _changes(cluster).values[job_id, position] = None


def _unlink(cluster: ClusterState, job_id: int, positions: Iterable[int]) -> None:
    """Forget the links of these calls, which will not run again."""
    linked, unlinked = cluster.graph.linked[job_id], _changes(cluster).unlinked
    for position in positions:
        _detach(cluster, linked.pop(position))
        _add_position(unlinked, job_id, position)
    if not linked:
        del cluster.graph.linked[job_id]


def _add_position(ranges: list[tuple[int, int, int]], job_id: int, position: int) -> None:
    """Add a task to a list of ranges, by extending the last one if it can."""
    if ranges and ranges[-1][0] == job_id and ranges[-1][2] == position:
        ranges[-1] = job_id, ranges[-1][1], position + 1
    else:
        ranges.append((job_id, position, position + 1))


def settle(cluster: ClusterState) -> None:
    """Take in this step's new outcomes. That may end more calls, whose outcomes are taken in too."""
    graph, outcomes = cluster.graph, cluster.effects.changes.outcomes
    if graph.outcomes is not outcomes:
        graph.outcomes, graph.outcomes_seen = outcomes, 0
    ready: dict[int, Spans] = {}
    while graph.outcomes_seen < len(outcomes):
        outcome = outcomes[graph.outcomes_seen]
        graph.outcomes_seen += 1
        if (job := cluster.jobs.get(outcome.job)) and (ended := _among(outcome, graph.linked.get(job.id, ()))):
            # A call that is lost, or skipped, may yet run. Its link is kept until its job closes.
            if any(not isinstance(status, Finished) for *_, status in job.tasks.runs(outcome.start, outcome.stop)):
                ended = [position for position in ended if isinstance(job.tasks.at(position), Finished)]
            _unlink(cluster, job.id, ended)
        for position in _among(outcome, graph.sources.get(outcome.job, ())):
            _pass_on(cluster, _ending_at(outcome, position), ready)
    for job_id, spans in ready.items():
        job = cluster.jobs[job_id]
        cluster.change(job, spans, partial(_opened, job))


def _opened(job: Job, old: TaskStatus) -> TaskStatus:
    """Return the status of a call once all its sources have succeeded."""
    return old if isinstance(old, Finished) else task_status.with_gate(old, job.doomed, DependencyState.MET)


def _pass_on(cluster: ClusterState, ending: Ending, ready: dict[int, Spans]) -> None:
    """Tell the calls that wait for a source how it has ended. Add those that can now run to `ready`, by job."""
    graph, task = cluster.graph, (ending.job, ending.position)
    source = graph.sources.get(ending.job, {}).get(ending.position)
    if source is None or (waiters := source.waiters) is None:
        return
    if has_result := _has_result(ending):
        source.waiters = None
        _changes(cluster).values[task] = ending.value
    for job_id, position in waiters:
        if (call := graph.linked.get(job_id, {}).get(position)) is None:
            continue
        job = cluster.jobs[job_id]
        if call.link.joins or not has_result:
            _unlink(cluster, job_id, [position])
            _end_like(cluster, job, call.link, ending)
            continue
        if ending.blobs:
            _take_blobs(cluster, (job_id, position), call, ending.blobs)
        call.missing -= 1
        if not call.missing:
            ready.setdefault(job_id, Spans()).add(position, position + 1)
            if call.workers:
                locality.note_ready(job, position, call.workers)


def _end_like(cluster: ClusterState, job: Job, call: Link, ending: Ending) -> None:
    """End a call that has not run in the way that its source ended, with the same result or exception."""
    position, outcomes = call.position, cluster.effects.changes.outcomes
    state: FinalState = State.CANCELLED if ending.state is State.CANCELLED else State.FAILED
    if _has_result(ending):
        state = State.SUCCEEDED
    if isinstance(old := job.tasks.at(position), Finished):
        return
    cluster.put(job, position, position + 1, old, Finished(old.task_config_index, old.attempts, state=state))
    if old.state not in UNFINISHED:  # it was skipped, and its client has heard that
        return
    outcome = outcomes[-1]
    outcome.values = [ending.value] if ending.value else []
    if state is not State.SUCCEEDED:
        outcome.detail = _cause(ending)
        _changes(cluster).causes.append((job.id, position, outcome.detail))
    if ending.blobs:
        outcome.blobs = ending.blobs
        hold_for_futures(cluster, job, outcome)
    elif state is State.SUCCEEDED and len(ending.value) <= _MOST_MERGED_BYTES:
        _merge_last(cluster, outcomes)


def _cause(ending: Ending) -> str:
    """Say why a call ends without running. Along a long chain of calls, the words keep both of its ends."""
    cause = f"it needs call {ending.job}.{ending.position} ({ending.state})"
    if len(detail := ending.detail) > _MOST_DETAIL_CHARACTERS:
        detail = "..." + detail[-_MOST_DETAIL_CHARACTERS:]
    return f"{cause}: {detail}" if detail else cause


def _merge_last(cluster: ClusterState, outcomes: list[Outcome]) -> None:
    """Merge the last outcome, a small result, into the one before it if they are alike and neighbours."""
    if len(outcomes) - 2 < cluster.graph.outcomes_seen:
        return
    before, last = outcomes[-2:]
    is_alike = before.state is State.SUCCEEDED and not before.blobs and len(before.values) == before.stop - before.start
    if is_alike and (before.job, before.stop) == (last.job, last.start) and len(before.values) < MOST_CALLS_IN_A_BATCH:
        before.stop, before.values = last.stop, before.values + last.values
        outcomes.pop()


def hold_for_futures(cluster: ClusterState, job: Job, outcome: Outcome) -> None:
    """Have the store keep an outcome's blobs until the client releases them, if the client has futures for it."""
    calls = job.config.calls
    if calls and calls.has_futures and not calls.detach and job.config.accepting:
        _changes(cluster).held += [(job.id, outcome.start, blob) for blob in outcome.blobs]


def give_up_on_unsent(cluster: ClusterState, job: Job) -> None:
    """Fail the calls that wait for calls of this closed job which its client never sent."""
    cluster.graph.awaiting_calls.discard(job.id)
    for position in [each for each in cluster.graph.sources.get(job.id, ()) if each >= job.tasks.size]:
        _pass_on(cluster, Ending(job.id, position, State.LOST, "its client ended before it had sent that call"), {})
    settle(cluster)


def forget_job(cluster: ClusterState, job_id: int) -> None:
    """Forget the links that a job still has as it leaves memory."""
    if linked := cluster.graph.linked.get(job_id):
        _unlink(cluster, job_id, sorted(linked))


def restore(cluster: ClusterState, record: GraphRecord) -> None:
    """Rebuild the graph from the store, once the jobs are in memory, and delete what closed jobs have left of it."""
    graph, stored = cluster.graph, set(record.values)
    for job_id, each in record.links:
        if job_id not in cluster.jobs:
            _add_position(_changes(cluster).unlinked, job_id, each.position)
            continue
        call = graph.linked.setdefault(job_id, {})[each.position] = LinkedCall(each)
        for _, source_job, position in each.inputs:
            task = source_job, position
            if (source := graph.sources.get(source_job, {}).get(position)) is None:
                source = _await(cluster, task)
                source.waiters = None if task in stored else []
            source.users += 1
            call.sources.append(task)
            if source.waiters is not None:
                source.waiters.append((job_id, each.position))
                call.missing += 1
    for task in stored:
        if task[1] not in graph.sources.get(task[0], ()):
            _changes(cluster).values[task] = None


def drop_unjoined(cluster: ClusterState, job: Job) -> None:
    """Cancel the waiting calls of a resumable job that no call of a later run has joined."""
    unjoined = Spans([(0, job.tasks.size)])
    for position, source in cluster.graph.sources.get(job.id, {}).items():
        waiters = (cluster.graph.linked.get(job_id, {}).get(at) for job_id, at in source.waiters or ())
        if any(call and call.link.joins for call in waiters):
            unjoined.remove(position, position + 1)
    task_control.cancel(cluster, job, list(unjoined), only_waiting=True)
    settle(cluster)


def awaited(cluster: ClusterState, job: Job, position: int | None) -> str:
    """Say which calls a call waits for. Without a position, speak for any number of the job's calls."""
    call = None if position is None else cluster.graph.linked.get(job.id, {}).get(position)
    if call is None:
        return "the results of other calls"
    missing = [task for task in call.sources if cluster.graph.sources[task[0]][task[1]].waiters is not None]
    names = ", ".join(f"{job_id}.{at}" for job_id, at in missing[:_MOST_NAMED])
    if call.link.joins:
        return f"call {names} of an earlier run, which it has joined"
    if len(missing) == 1:
        return f"the result of call {names}, which is an argument"
    more = f" and {len(missing) - _MOST_NAMED} more" if len(missing) > _MOST_NAMED else ""
    return f"the results of calls {names}{more}, which are arguments"
