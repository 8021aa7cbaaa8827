"""Write all that one turn of the server has changed, in one transaction."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from taskyard.model.code.record import Code
from taskyard.model.command.environment import Environment
from taskyard.model.messages.wire import Key
from taskyard.model.notifications.messages import Subscription
from taskyard.model.records import Attempt, Changes, JobChange
from taskyard.model.reporting.reports import Level
from taskyard.model.states import Cause, State, job_state
from taskyard.store import (
    call_links,
    code,
    commands,
    notifications,
    output,
    schedules,
    serials,
    task_rows,
    values,
    versions,
)
from taskyard.store.accounting import levels, usage, use_histories
from taskyard.store.database import Connection, Store, set_fact, to_json
from taskyard.store.output import Arrival
from taskyard.store.schedules import ScheduleChanges
from taskyard.store.values import ValueChanges

log = logging.getLogger("taskyard")

# The ends of attempts that the server declares itself, without knowing how much output they had.
_UNREPORTED = (Cause.DIED, Cause.SILENT, Cause.INTERNAL_ERROR)
_RUNS_AT_ONCE = 12
_DELETE_RUNS = f"DELETE FROM tasks WHERE job = ? AND position IN ({', '.join('?' * _RUNS_AT_ONCE)})"


class NewJob(msgspec.Struct, kw_only=True):
    """What is stored once for a job when it is submitted, apart from what the core knows of it."""

    id: int
    user: str
    name: str
    queue: str
    command: commands.Command
    key: str | None  # the user's --key, under which a second submission returns this job
    fingerprint: bytes | None  # a hash of what was submitted, to notice a key that is reused for other work
    request: str | None  # the id of the request, so that a client can safely send it again
    serial_count: int = 0  # how many serial numbers its tasks need


class NewCode(msgspec.Struct):
    """A job's code, whose pieces are known to be stored."""

    code: Code
    holds: dict[str, list[str]]  # the packs of each snapshot that no job has yet
    replaces: bool = False  # the job had other code before
    environment: Environment | None = None  # to replace that of its --requirements


class Batch(msgspec.Struct):
    """Everything that one transaction writes."""

    changes: Changes = msgspec.field(default_factory=Changes)  # from the core
    new_jobs: list[NewJob] = []
    new_code: dict[int, NewCode] = {}  # by job
    output: list[Arrival] = []  # pieces of tasks' output
    facts: dict[str, object] = {}  # rows of the table `facts` to set
    levels: dict[int, Level] = {}  # how busy the cluster was, by minute
    use_histories: dict[int, bytes] = {}  # encoded, by job
    values: ValueChanges = msgspec.field(default_factory=ValueChanges)  # arguments and results of Python calls
    schedules: ScheduleChanges = msgspec.field(default_factory=ScheduleChanges)
    subscriptions: dict[int, Subscription] = {}  # of the new jobs that notify
    has_messages: bool = False  # set by the commit if it has stored notifications to deliver


class _Rehearsed(Exception):
    """Raised to roll a transaction back."""


def commit(store: Store, batch: Batch, wall_time: float, *, may_skip_sync: bool = False) -> None:
    """Write the batch and sync it to disk, then delete the blobs that it has made unneeded."""
    writing = store.writing_unsynced() if may_skip_sync else store.writing(is_routine=not batch.new_jobs)
    with output.Appender(store) as appender, writing as db:
        unneeded = _write(db, appender, batch, wall_time)
        appender.sync()
    try:
        if store.recycler and not store.before_deleting:  # a backup may still need them as they are
            unneeded = store.recycler.keep(unneeded)
        values.delete_blobs(store, unneeded)
    except OSError as error:  # the batch is committed all the same, and `delete_orphans` tries again
        log.warning("cannot delete a large value that is no longer needed: %s", error)


def rehearse(store: Store, batch: Batch, wall_time: float) -> None:
    """Raise whatever writing this batch would raise, but leave the database and the output files as they are."""
    with suppress(_Rehearsed), output.Appender(store) as appender, store.writing() as db:
        _write(db, appender, batch, wall_time)
        raise _Rehearsed


def _write(db: Connection, appender: output.Appender, batch: Batch, wall_time: float) -> list[str]:
    """Write the batch, and return the blobs that nothing needs once it is committed."""
    changes = batch.changes
    for job in batch.new_jobs:
        db.execute(
            "INSERT INTO jobs (id, user, name, queue, state, counts, open, submitted_at, key, fingerprint, request)"
            " VALUES (?, ?, ?, ?, '', '', 1, ?, ?, ?, ?)",
            (job.id, job.user, job.name, job.queue, wall_time, job.key, job.fingerprint, job.request),
        )
        commands.save(db, job.id, job.command)
        if job.serial_count:
            serials.allocate(db, job.id, job.serial_count)
    for job_id, new in batch.new_code.items():
        code.save(db, job_id, new.code, new.holds)
        if new.replaces:
            code.replace_in_command(db, job_id, new.code, new.environment)
    versions.save(db, changes.attempts)
    appender.append(db, batch.output)
    _save_attempts(db, changes, wall_time)
    _save_jobs(db, changes, wall_time)
    schedules.save(db, batch.schedules)
    batch.has_messages = notifications.record_events(db, batch.subscriptions, changes, wall_time)
    usage.add(db, changes.attempts, wall_time)
    levels.save(db, batch.levels)
    use_histories.save(db, batch.use_histories)
    for table, key, records in (
        ("lanes", "id", changes.allocations),
        ("workers", "name", changes.workers),
        ("members", "name", changes.members),
    ):
        if records:
            removed = [(name,) for name, record in records.items() if record is None]
            _for_each(db, f"DELETE FROM {table} WHERE {key} = ?", removed)
            rows = [(name, to_json(record)) for name, record in records.items() if record is not None]
            db.insert_rows(table, rows, f"({key}) DO UPDATE SET record = excluded.record")
    facts = {
        "settings": changes.settings,
        "counters": changes.counters,
        "recent use": changes.recent_use,
        "lessons": changes.learned_stats,
        "calendar": changes.calendar,
    }
    for fact, value in (facts | batch.facts).items():
        if value is not None:
            set_fact(db, fact, value)
    unlinked = call_links.save(db, changes.graph) if changes.graph else ()
    return values.save(db, batch.values, changes, unlinked)


def _for_each(db: Connection, statement: str, rows: Sequence[Sequence[object]]) -> None:
    """Run a statement for each row. Skip it if there are none, as is usual, since it would still cost time."""
    if rows:
        db.executemany(statement, rows)


def _save_jobs(db: Connection, changes: Changes, wall_time: float) -> None:
    """Write the changed jobs' summaries, configs, task statuses and dependencies."""
    started: dict[int, float] = {}
    for attempt in reversed(changes.attempts):
        if attempt.started_at is not None:
            started[attempt.job] = attempt.started_at
    _for_each(
        db,
        "UPDATE jobs SET state = ?, counts = ?, queue = coalesce(?, queue), started_at = coalesce(started_at, ?)"
        " WHERE id = ?",
        [_job_row(job, started.get(job.id)) for job in changes.jobs],
    )
    _for_each(  # apart, since setting a column rewrites the pages of its indexes even where it stays the same
        db,
        "UPDATE jobs SET open = ?1, ended_at = CASE WHEN ?2 = 1 THEN coalesce(ended_at, ?3) END"
        " WHERE id = ?4 AND (open != ?1 OR (ended_at IS NULL) = (?2 = 1))",
        [(job.open, job.finished, wall_time, job.id) for job in changes.jobs],
    )
    _for_each(
        db,
        "INSERT INTO plans VALUES (?, ?) ON CONFLICT (job) DO UPDATE SET plan = excluded.plan",
        [(job.id, to_json(job.config)) for job in changes.jobs if job.config],
    )
    runs = [(job.id, *run) for job in changes.jobs for run in job.runs]
    for changed in changes.jobs:
        if merged := [position for position, status in changed.runs if status is None]:
            _delete_runs(db, changed.id, merged)
    db.insert_rows(
        "tasks",
        [(job, position, status.state.value, task_rows.encode(status)) for job, position, status in runs if status],
        "(job, position) DO UPDATE SET state = excluded.state, standing = excluded.standing",
    )
    _for_each(
        db,
        "INSERT INTO needs VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (job, parent, kind, position) DO UPDATE SET verdict = excluded.verdict",
        [(each.job, each.parent, each.kind, each.position, each.dependency_state.value) for each in changes.depends_on],
    )


def _delete_runs(db: Connection, job: int, positions: list[int]) -> None:
    """Delete the rows of a job's runs of tasks that begin at these positions, many with each statement."""
    whole = len(positions) - len(positions) % _RUNS_AT_ONCE
    many = [(job, *positions[at : at + _RUNS_AT_ONCE]) for at in range(0, whole, _RUNS_AT_ONCE)]
    _for_each(db, _DELETE_RUNS, many)
    _for_each(db, "DELETE FROM tasks WHERE job = ? AND position = ?", [(job, each) for each in positions[whole:]])


def _job_row(job: JobChange, started_at: float | None) -> tuple[object, ...]:
    """Return the parameters that update a job's summary."""
    state = job_state(job.counts) if job.counts or job.finished else State.WAITING
    return state.value, to_json(job.counts), job.config and job.config.queue, started_at, job.id


def _save_attempts(db: Connection, changes: Changes, wall_time: float) -> None:
    """Write the starts and ends of attempts to the history, and seal the output of those that have ended."""
    db.insert_rows(
        "attempts",
        [_attempt_row(attempt, wall_time) for attempt in changes.attempts],
        "(job, position, assignment)"
        " DO UPDATE SET started_at = coalesce(excluded.started_at, attempts.started_at), ended_at = excluded.ended_at,"
        " cause = excluded.cause, exit_code = excluded.exit_code, signal = excluded.signal, detail = excluded.detail,"
        " cpu_seconds = excluded.cpu_seconds, peak_mem_bytes = excluded.peak_mem_bytes, count = excluded.count,"
        " gpu_percent = excluded.gpu_percent, peak_gpu_mem_bytes = excluded.peak_gpu_mem_bytes",
    )
    unstarted = [(job, *key) for job, key in changes.unstarted]
    _for_each(db, "DELETE FROM attempts WHERE job = ? AND assignment = ? AND position = ?", unstarted)
    with_output: dict[int, list[Key]] = {}  # by job
    for attempt in changes.attempts:
        if attempt.end and attempt.end.count > 1:  # they may each have been recorded as lost
            assignment, position = attempt.key
            db.execute(
                "DELETE FROM attempts WHERE job = ? AND position > ? AND position < ? AND assignment = ?",
                (attempt.job, position, position + attempt.end.count, assignment),
            )
        if (end := attempt.end) and (end.output_bytes != (0, 0) or end.cause in _UNREPORTED):
            with_output.setdefault(attempt.job, []).append(attempt.key)
    for job, keys in with_output.items():
        output.seal(db, job, keys)


def _attempt_row(attempt: Attempt, wall_time: float) -> tuple[object, ...]:
    """Return an attempt's row of the table `attempts`."""
    assignment, position = attempt.key
    start = attempt.job, position, assignment, attempt.number, attempt.worker, attempt.cpus, ",".join(attempt.gpus)
    if (end := attempt.end) is None:
        return *start, attempt.started_at, *[None] * 7, 1, None, None
    outcome = end.cause.value, end.exit_code, end.signal, end.detail, end.cpu_seconds, end.peak_mem_bytes
    gpu_use = end.gpu_percent, end.peak_gpu_mem_bytes
    return *start, attempt.started_at, end.ended_at or wall_time, *outcome, end.count, *gpu_use
