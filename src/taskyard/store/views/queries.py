"""Jobs, tasks and attempts as the API shows them."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice, pairwise
from typing import Any

import msgspec

from taskyard.model import api
from taskyard.model.calls import MOST_CALLS_IN_A_BATCH
from taskyard.model.indexes import parse_indexes
from taskyard.model.records import JobConfig, TaskStatus
from taskyard.model.resources import TaskConfig
from taskyard.model.spans import Span
from taskyard.model.states import STATES, UNFINISHED, UNSUCCESSFUL, Cause, State, attempt_state
from taskyard.model.text import from_bytes
from taskyard.model.units import amount
from taskyard.store import commands, loading
from taskyard.store.database import Connection
from taskyard.store.views.selection import Selection

_RECENT_JOBS = 20
_decode_status = msgspec.json.Decoder(TaskStatus).decode
_SUMMARY = "SELECT id, name, user, queue, state, counts, submitted_at, started_at, ended_at, pruned FROM jobs"


def _summary(row: tuple[Any, ...]) -> api.JobSummary:
    job, name, user, queue, state, counts, submitted_at, started_at, ended_at, pruned = row
    return api.JobSummary(
        id=job,
        name=name,
        user=user,
        queue=queue,
        state=State(state),
        counts=_in_order(msgspec.json.decode(counts)),
        submitted_at=submitted_at,
        started_at=started_at,
        ended_at=ended_at,
        pruned=bool(pruned),
    )


def _in_order(counts: dict[State, int]) -> dict[State, int]:
    return {state: counts[state] for state in STATES if state in counts}


def summary(db: Connection, job: int) -> api.JobSummary:
    return _summary(db.execute(f"{_SUMMARY} WHERE id = ?", (job,)).fetchone())


def summaries(db: Connection, clauses: str, values: list[Any]) -> list[api.JobSummary]:
    return list(map(_summary, db.execute(f"{_SUMMARY} {clauses}", values)))


def jobs(db: Connection, query: api.ListQuery) -> list[api.JobSummary]:
    values = {
        "after": query.after,
        "limit": query.limit,
        "user": query.user,
        "queue": query.queue,
        "state": query.state,
    }
    matching = "pruned = 0" + "".join(
        f" AND {name} = :{name}" for name in ("user", "queue", "state") if values[name] is not None
    )
    page = "AND id > :after ORDER BY id LIMIT :limit"
    if (query.all or query.state) and query.state not in UNFINISHED:
        return list(map(_summary, db.execute(f"{_SUMMARY} WHERE {matching} {page}", values)))
    by_end = f"{_SUMMARY} INDEXED BY jobs_by_end WHERE {matching}"
    unfinished = db.execute(f"{by_end} AND ended_at IS NULL {page}", values).fetchall()
    if query.state:
        return list(map(_summary, unfinished))
    recent = db.execute(
        f"{by_end} AND ended_at IS NOT NULL ORDER BY ended_at DESC, id DESC LIMIT {_RECENT_JOBS}", values
    )
    rows = sorted(unfinished + [row for row in recent if row[0] > query.after])
    return list(map(_summary, rows[: query.limit]))


def progress(db: Connection, selection: Selection) -> api.Progress:
    counts: Counter[State] = Counter()
    for job, spans in selection.items():
        counts.update(_counts(db, job, spans))
    finished = UNFINISHED.isdisjoint(counts) and not any(_takes_more(db, *each) for each in selection.items())
    return api.Progress(jobs=list(selection), counts=_in_order(counts), finished=finished)


def first_unfinished(db: Connection, selection: Selection) -> int | None:
    for job, spans in selection.items():
        if not UNFINISHED.isdisjoint(_counts(db, job, spans)) or _takes_more(db, job, spans):
            return job
    return None


def _takes_more(db: Connection, job: int, spans: list[Span] | None) -> bool:
    """An executor's job has not ended while more calls may come, even if all so far have."""
    query = "SELECT 1 FROM jobs WHERE id = ? AND ended_at IS NULL"
    return spans is None and db.execute(query, (job,)).fetchone() is not None


def _counts(db: Connection, job: int, spans: list[Span] | None) -> dict[State, int]:
    if spans is None:
        (counts,) = db.execute("SELECT counts FROM jobs WHERE id = ?", (job,)).fetchone()
        return msgspec.json.decode(counts, type=dict[State, int])
    tally: Counter[State] = Counter()
    for start, stop, status in chain.from_iterable(task_runs(db, job, span) for span in spans):
        tally[status.state] += stop - start
    return tally


def task_runs(db: Connection, job: int, span: Span) -> Iterator[tuple[int, int, TaskStatus]]:
    rows = db.scan(
        "SELECT position, standing FROM tasks WHERE job = ?1 AND position < ?3 AND position >="
        " (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2) ORDER BY position",
        (job, *span),
    )
    with closing(rows):
        for (start, status), (stop, _) in pairwise(chain(rows, [(span[1], "")])):
            if (first := max(start, span[0])) < stop:
                yield first, stop, _decode_status(status)


def job_view(db: Connection, job: int, span: Span | None, query: api.ShowQuery) -> api.JobView:
    view = api.JobView(
        **msgspec.structs.asdict(summary(db, job)),
        spec=None,
        asks=None,
        max_running=None,
        dependencies=[],
        env=None,
        tasks=[],
        more_tasks=0,
        next_position=None,
    )
    if view.pruned:
        return view
    config = loading.config(db, job)
    view.spec = commands.spec_of_job(db, job)
    view.internal_error = config.internal_error or None
    view.asks, view.max_running = task_config_view(config.task_configs[config.shown_config_index]), config.max_running
    view.dependencies = list(_dependencies(db, job))
    start, stop = span or (0, parse_indexes(config.indexes).size)
    wanted = (UNSUCCESSFUL if query.failed else frozenset(State)) & ({query.state} if query.state else set(State))
    rest = max(start, query.start), stop
    counts = _counts(db, job, [span] if span else None)
    matching = sum(count for state, count in counts.items() if state in wanted)
    runs = (run for run in task_runs(db, job, rest) if run[2].state in wanted)
    tasks = ((position, status) for first, last, status in runs for position in range(first, last))
    listed = list(islice(tasks, min(query.limit, matching)))
    view.more_tasks = matching - len(listed)
    view.next_position = next(tasks, (None,))[0] if view.more_tasks else None
    view.tasks = task_views(db, config, listed)
    if query.env:
        view.env = {from_bytes(name): from_bytes(value) for name, value in commands.recipe_of_job(db, job).env}
    return view


def task_views(db: Connection, config: JobConfig, listed: list[tuple[int, TaskStatus]]) -> list[api.TaskView]:
    """Of the tasks at these positions."""
    tasks = [_task_view(db, config, position, status) for position, status in listed]
    if items := commands.items_at(db, config.id, (position for position, _ in listed)):
        recipe = commands.recipe_of_job(db, config.id)
        for task, item in zip(tasks, items, strict=True):
            task.item = recipe.item_text(task.index, item)
    elif tasks and commands.spec_of_job(db, config.id).array:
        for task in tasks:
            task.item = str(task.index)
    return tasks


def _dependencies(db: Connection, job: int) -> Iterator[api.DependencyView]:
    for need in loading.depends_on(db, job):
        parent = summary(db, need.parent)
        named = need.position >= 0 and not parent.pruned
        index = parse_indexes(loading.config(db, parent.id).indexes).index(need.position) if named else None
        yield api.DependencyView(parent.id, index, need.kind, parent.state, parent.pruned)


def task_config_view(task_config: TaskConfig) -> api.TermsView:
    request = task_config.request
    return api.TermsView(
        cpus=amount(request.cpus),
        mem=request.mem_bytes or None,
        gpus=amount(request.gpus),
        gpu_mem=request.gpu_mem_bytes or None,
        resources={name: amount(count) for name, count in request.resources},
        time=task_config.time_limit_seconds,
        priority=task_config.priority,
        labels=dict(request.labels),
        on=list(request.on),
        avoid=list(request.avoid),
        prefer_host=list(request.prefer_hosts),
        prefer_rack=list(request.prefer_racks),
        preemptible=request.preemptible,
    )


def attempts_of_task(db: Connection, config: JobConfig, position: int) -> list[api.AttemptView]:
    rows = db.execute(
        "SELECT number, worker, cpus, gpus, started_at, ended_at, cause, exit_code, signal, detail, cpu_seconds,"
        " peak_mem_bytes FROM attempts WHERE job = ?1 AND position BETWEEN ?3 AND ?2 AND position + count > ?2"
        " ORDER BY assignment",
        (config.id, position, position - (MOST_CALLS_IN_A_BATCH if config.calls else 0)),
    )
    return list(map(_attempt_view, rows))


def _task_view(db: Connection, config: JobConfig, position: int, status: TaskStatus) -> api.TaskView:
    attempts = attempts_of_task(db, config, position)
    return api.TaskView(
        index=parse_indexes(config.indexes).index(position),
        item=None,
        state=status.state,
        exit_code=attempts[-1].exit_code if attempts and status.state not in (*UNFINISHED, State.SKIPPED) else None,
        attempts=attempts,
        asks=None
        if status.task_config_index == config.shown_config_index
        else task_config_view(config.task_configs[status.task_config_index]),
    )


def _attempt_view(row: tuple[Any, ...]) -> api.AttemptView:
    number, worker, cpus, gpus, started_at, ended_at, cause, exit_code, signalled, detail, cpu_seconds, peak = row
    return api.AttemptView(
        number=number,
        worker=worker,
        state=attempt_state(Cause(cause), exit_code) if cause else State.RUNNING,
        cpus=amount(cpus),
        gpus=gpus.split(",") if gpus else [],
        started_at=started_at,
        ended_at=ended_at,
        cause=cause and Cause(cause),
        exit_code=exit_code,
        signal=signalled and _SIGNAL_NAMES.get(signalled, f"signal {signalled}"),
        detail=detail or "",
        cpu_seconds=cpu_seconds,
        peak_memory=peak,
    )


_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


def earlier_submission(db: Connection, user: str, column: str, value: str) -> tuple[int, bytes | None] | None:
    """The id and fingerprint of the user's job with this `key` or `request`."""
    row = db.execute(f"SELECT id, fingerprint FROM jobs WHERE user = ? AND {column} = ?", (user, value)).fetchone()
    return (row[0], row[1]) if row else None
