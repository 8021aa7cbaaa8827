"""Read jobs, tasks and attempts from the store, in the form in which the API shows them."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice, pairwise
from typing import Any

import msgspec

from taskyard.model import api
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.selectors import Filters, parse_selection
from taskyard.model.addressing.spans import Span
from taskyard.model.calls import MOST_CALLS_IN_A_BATCH
from taskyard.model.command.placeholders import command_line
from taskyard.model.job_config import JobConfig
from taskyard.model.reporting import advice
from taskyard.model.reporting.use import Use
from taskyard.model.resources import TaskConfig
from taskyard.model.states import UNFINISHED, UNSUCCESSFUL, Cause, State, attempt_state, in_order
from taskyard.model.task_status import TaskStatus
from taskyard.model.text import from_bytes
from taskyard.model.units import amount
from taskyard.store import call_links, commands, loading, notifications, serials, task_rows
from taskyard.store.database import Connection
from taskyard.store.views import matching
from taskyard.store.views.code import code_view
from taskyard.store.views.job_use import job_use
from taskyard.store.views.selection import Selection, resolve

_RECENT_JOBS = 20
_SUMMARY = "SELECT id, name, user, queue, state, counts, submitted_at, started_at, ended_at, pruned FROM jobs"


def _summary(row: tuple[Any, ...]) -> api.JobSummary:
    """Build a job's summary from a row of the `_SUMMARY` query."""
    job, name, user, queue, state, counts, submitted_at, started_at, ended_at, pruned = row
    return api.JobSummary(
        id=job,
        name=name,
        user=user,
        queue=queue,
        state=State(state),
        counts=in_order(msgspec.json.decode(counts)),
        submitted_at=submitted_at,
        started_at=started_at,
        ended_at=ended_at,
        pruned=bool(pruned),
    )


def summary(db: Connection, job: int) -> api.JobSummary:
    """Read the summary of one job."""
    return _summary(db.execute(f"{_SUMMARY} WHERE id = ?", (job,)).fetchone())


def summaries(db: Connection, clauses: str, values: list[Any]) -> list[api.JobSummary]:
    """Read the summaries of the jobs that these SQL clauses select."""
    return list(map(_summary, db.execute(f"{_SUMMARY} {clauses}", values)))


def jobs(db: Connection, query: api.ListQuery, user: str = "") -> list[api.JobSummary]:
    """List one page of the jobs that match. By default those are the unfinished ones and the latest to end.

    Ids, names and states list every job that they match. `user` is whose jobs `all` and `last` mean.
    """
    selectors, filters = ([], Filters()) if query.select is None else parse_selection(query.select)
    single = {"user": query.user, "queue": query.queue, "state": query.state}
    filters = Filters(filters.name, **{k: getattr(filters, k) + (() if v is None else (v,)) for k, v in single.items()})
    if selectors or filters.name or len(filters.state) > 1:
        if selectors:
            ids = list(resolve(db, ",".join([query.select or "", *filters.selectors()]), user))
        else:
            ids = matching.jobs(db, None, filters)
        return [summary(db, job) for job in islice((job for job in ids if job > query.after), query.limit)]
    state = State(filters.state[0]) if filters.state else None
    where, values = matching.conditions(filters)
    values |= {"after": query.after, "limit": query.limit}
    page = "AND id > :after ORDER BY id LIMIT :limit"
    if (query.all or state) and state not in UNFINISHED:
        return list(map(_summary, db.execute(f"{_SUMMARY} WHERE {where} {page}", values)))
    by_end = f"{_SUMMARY} INDEXED BY jobs_by_end WHERE {where}"
    unfinished = db.execute(f"{by_end} AND ended_at IS NULL {page}", values).fetchall()
    if state:
        return list(map(_summary, unfinished))
    latest_first = f"ORDER BY ended_at DESC, id DESC LIMIT {_RECENT_JOBS}"
    recent = db.execute(f"{by_end} AND ended_at IS NOT NULL {latest_first}", values)
    rows = sorted(unfinished + [row for row in recent if row[0] > query.after])
    return list(map(_summary, rows[: query.limit]))


def with_requests(db: Connection, summaries: list[api.JobSummary]) -> list[api.ListedJob]:
    """Add to each summary the GPUs and the time limit that the job's tasks ask for."""
    listed = [api.ListedJob(**msgspec.structs.asdict(each)) for each in summaries]
    for job in listed:
        if not job.pruned:
            config = loading.config(db, job.id)
            shown = config.task_configs[config.shown_config_index]
            job.gpus_per_task, job.time_limit = amount(shown.request.gpus), shown.time_limit_seconds
    return listed


def progress(db: Connection, selection: Selection) -> api.Progress:
    """Count the selected tasks by state, and say whether all have finished."""
    counts: Counter[State] = Counter()
    for job, spans in selection.items():
        counts.update(_counts(db, job, spans))
    finished = UNFINISHED.isdisjoint(counts) and not any(_takes_more(db, *each) for each in selection.items())
    return api.Progress(jobs=list(selection), counts=in_order(counts), finished=finished)


def first_unfinished(db: Connection, selection: Selection) -> int | None:
    """Return the id of the first selected job whose selected tasks have not all finished, if any."""
    for job, spans in selection.items():
        if not UNFINISHED.isdisjoint(_counts(db, job, spans)) or _takes_more(db, job, spans):
            return job
    return None


def _takes_more(db: Connection, job: int, spans: list[Span] | None) -> bool:
    """Whether a job that is selected whole has yet to end, as an executor's has while more calls may come."""
    query = "SELECT 1 FROM jobs WHERE id = ? AND ended_at IS NULL"
    return spans is None and db.execute(query, (job,)).fetchone() is not None


def _counts(db: Connection, job: int, spans: list[Span] | None) -> dict[State, int]:
    """Count by state the tasks in these spans, or in the whole job if `spans` is None."""
    if spans is None:
        (counts,) = db.execute("SELECT counts FROM jobs WHERE id = ?", (job,)).fetchone()
        return msgspec.json.decode(counts, type=dict[State, int])
    tally: Counter[State] = Counter()
    for start, stop, status in chain.from_iterable(task_runs(db, job, span) for span in spans):
        tally[status.state] += stop - start
    return tally


def task_runs(db: Connection, job: int, span: Span) -> Iterator[tuple[int, int, TaskStatus]]:
    """Yield the stored runs of tasks that cover a span, each cut to fit it, with its status."""
    rows = db.scan(
        "SELECT position, standing FROM tasks WHERE job = ?1 AND position < ?3 AND position >="
        " (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2) ORDER BY position",
        (job, *span),
    )
    with closing(rows):
        for (start, status), (stop, _) in pairwise(chain(rows, [(span[1], "")])):
            if (first := max(start, span[0])) < stop:
                yield first, stop, task_rows.decode(status)


def job_view(db: Connection, job: int, span: Span | None, query: api.ShowQuery) -> api.JobView:
    """Read a job with one page of its tasks, as `taskyard show` prints it."""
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
    if (code := view.spec.code) and code.project:
        view.code = code_view(db, config, code.project, has_started=view.started_at is not None)
    view.spec.code = None
    view.internal_error = config.internal_error or None
    view.asks = task_config_view(config.task_configs[config.shown_config_index])
    view.max_running = config.max_running
    view.serials = serials.of_job(db, config)
    view.begin_at = config.begin_at or None
    view.notifications = list(notifications.of_job(db, job)) if config.notifies else []
    view.dependencies = list(dependencies(db, job))
    start, stop = span or (0, parse_indexes(config.indexes).size)
    wanted = UNSUCCESSFUL if query.failed else frozenset(State)
    if query.state:
        wanted &= {query.state}
    rest = max(start, query.start), stop
    counts = _counts(db, job, [span] if span else None)
    total = sum(count for state, count in counts.items() if state in wanted)
    runs = (run for run in task_runs(db, job, rest) if run[2].state in wanted)
    tasks = ((position, status) for first, last, status in runs for position in range(first, last))
    listed = list(islice(tasks, min(query.limit, total)))
    view.more_tasks = total - len(listed)
    view.next_position = next(tasks, (None,))[0] if view.more_tasks else None
    view.tasks = task_views(db, config, listed)
    if span and not (view.spec.python or view.spec.service):
        item = next(iter(commands.items_at(db, job, [start])), None)
        index = parse_indexes(config.indexes).index(start)
        view.task_command = command_line(view.spec, commands.recipe_of_job(db, job), index, item)
    ran_seconds = view.ended_at - view.started_at if view.ended_at and view.started_at else 0
    if ran_seconds >= advice.LEAST_SECONDS and not (query.start or config.total_cpus) and (used := job_use(db, job)):
        view.usage_notes = list(advice.advice(view, used))
    if query.env:
        view.env = {from_bytes(name): from_bytes(value) for name, value in commands.recipe_of_job(db, job).env}
    return view


def task_views(db: Connection, config: JobConfig, listed: list[tuple[int, TaskStatus]]) -> list[api.TaskView]:
    """Build the views of the tasks at these positions, each with its attempts and its item."""
    tasks = [_task_view(db, config, position, status) for position, status in listed]
    if items := commands.items_at(db, config.id, (position for position, _ in listed)):
        recipe = commands.recipe_of_job(db, config.id)
        for task, item in zip(tasks, items, strict=True):
            task.item, task.parameters = recipe.item_text(task.index, item), recipe.parameters(item)
    elif tasks and commands.spec_of_job(db, config.id).array:
        for task in tasks:
            task.item = str(task.index)
    return tasks


def dependencies(db: Connection, job: int) -> Iterator[api.DependencyView]:
    """Yield a job's dependencies, each with the present state of its parent."""
    for dependency in loading.depends_on(db, job):
        parent = summary(db, dependency.parent)
        named = dependency.position >= 0 and not parent.pruned
        index = parse_indexes(loading.config(db, parent.id).indexes).index(dependency.position) if named else None
        yield api.DependencyView(parent.id, index, dependency.kind, parent.state, parent.pruned)


def task_config_view(task_config: TaskConfig) -> api.TermsView:
    """Return what a task asks for, in the units and names of the API."""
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
        tmp=request.tmp_bytes or None,
        on=list(request.on),
        avoid=list(request.avoid),
        prefer_host=list(request.prefer_hosts),
        prefer_rack=list(request.prefer_racks),
        preemptible=request.preemptible,
    )


def differing_request(config: JobConfig, status: TaskStatus) -> api.TermsView | None:
    """Return what a task with this status asks for, or None if that is what is shown for its whole job."""
    if status.task_config_index == config.shown_config_index:
        return None
    return task_config_view(config.task_configs[status.task_config_index])


def attempts_of_task(db: Connection, config: JobConfig, position: int) -> list[api.AttemptView]:
    """Read a task's attempts, oldest first. A call's attempt may be stored in one row with its batch."""
    rows = db.execute(
        "SELECT number, worker, cpus, gpus, started_at, ended_at, cause, exit_code, signal, detail, cpu_seconds,"
        " peak_mem_bytes, gpu_percent, peak_gpu_mem_bytes FROM attempts"
        " WHERE job = ?1 AND position BETWEEN ?3 AND ?2 AND position + count > ?2 ORDER BY assignment",
        (config.id, position, position - (MOST_CALLS_IN_A_BATCH if config.calls else 0)),
    )
    return list(map(_attempt_view, rows))


def _task_view(db: Connection, config: JobConfig, position: int, status: TaskStatus) -> api.TaskView:
    """Build the view of one task with its attempts, but without its item."""
    attempts = attempts_of_task(db, config, position)
    never_ran = config.calls and not attempts and status.state in UNSUCCESSFUL
    if attempts and status.state is State.PAUSED:
        attempts[-1].state = State.PAUSED
    return api.TaskView(
        detail=call_links.cause_of(db, (config.id, position)) if never_ran else "",
        index=parse_indexes(config.indexes).index(position),
        item=None,
        state=status.state,
        exit_code=attempts[-1].exit_code if attempts and status.state not in (*UNFINISHED, State.SKIPPED) else None,
        attempts=attempts,
        asks=differing_request(config, status),
    )


def _attempt_view(row: tuple[Any, ...]) -> api.AttemptView:
    """Build the view of an attempt from its stored row."""
    number, worker, cpus, gpus, started_at, ended_at, cause, exit_code, signalled, detail, *used = row
    cpu_seconds, peak, gpu_percent, gpu_peak = used
    seconds = ended_at - started_at if started_at and ended_at else 0
    mean_cpus = round(cpu_seconds / seconds, 3) if cpu_seconds is not None and seconds > 0 else None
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
        usage=Use(mean_cpus, peak, gpu_percent, gpu_peak) if used != [None] * 4 else None,
    )


_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


def earlier_submission(db: Connection, user: str, column: str, value: str) -> tuple[int, bytes | None] | None:
    """Find the id and fingerprint of the user's job that has this value in the column `key` or `request`."""
    row = db.execute(f"SELECT id, fingerprint FROM jobs WHERE user = ? AND {column} = ?", (user, value)).fetchone()
    return (row[0], row[1]) if row else None
