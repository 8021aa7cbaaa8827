"""Delete finished jobs, in steps so small that they fit on a full disk and never hold the scheduler up.

Pruning has two phases. `mark` sets a job's `pruned` column to 1. `sweep` then deletes its rows and files, and sets it
to 2. The job's summary is kept.
"""

from collections.abc import Iterable, Sequence

from taskyard.store import code, notifications, output, values
from taskyard.store.database import Connection, Store

JOBS_IN_A_STEP = 500
_ROWS_IN_A_STEP = 1000
# Each table, with the column to delete by and the most rows in one step.
# Items come first and a few at a time: a row of them can be large.
_TABLES = (
    ("items", "page", 16),
    ("calls", "start", 16),
    ("results", "id", 16),
    ("resume_keys", "start", 16),
    ("call_causes", "position", _ROWS_IN_A_STEP),
    ("chunks", "id", _ROWS_IN_A_STEP),
    ("attempts", "position", _ROWS_IN_A_STEP),
    ("job_versions", "number", _ROWS_IN_A_STEP),
    ("tasks", "position", _ROWS_IN_A_STEP),
    ("needs", "parent", _ROWS_IN_A_STEP),
)
_MARK = "UPDATE jobs SET pruned = 1, request = NULL"
# The first run of a schedule is never pruned, since it holds the code that the later runs use.
_UNSCHEDULED = "NOT EXISTS (SELECT 1 FROM schedules WHERE schedules.id = jobs.id)"
_CAN_BE_PRUNED = f"id = ? AND pruned = 0 AND ended_at IS NOT NULL AND open = 0 AND {_UNSCHEDULED}"
_DUE = f"SELECT id FROM jobs INDEXED BY jobs_by_end WHERE pruned = 0 AND ended_at <= ? AND +open = 0 AND {_UNSCHEDULED}"


def has_work(db: Connection, ended_before: float | None) -> bool:
    """Return whether any job is due for pruning, or is still being deleted."""
    found = db.execute(f"{_DUE} UNION ALL SELECT id FROM jobs WHERE pruned = 1 LIMIT 1", (ended_before,))
    return found.fetchone() is not None


def due(db: Connection, ended_before: float) -> list[int]:
    """Return the jobs that `mark` would prune."""
    return sorted(job for (job,) in db.execute(_DUE, (ended_before,)))


def due_among(db: Connection, jobs: Iterable[int], ended_before: float | None) -> list[int]:
    """Return those of these jobs that can be pruned, and that ended before this time if one is given."""
    query = f"SELECT ended_at FROM jobs WHERE {_CAN_BE_PRUNED}"
    rows = ((job, db.execute(query, (job,)).fetchone()) for job in jobs)
    return [job for job, row in rows if row and (ended_before is None or row[0] <= ended_before)]


def mark(store: Store, ended_before: float) -> int:
    """Flag a batch of the jobs that ended before this time as pruned, and return how many.

    `sweep` deletes their data.
    """
    with store.writing() as db:
        query = f"{_MARK} WHERE id IN ({_DUE} LIMIT {JOBS_IN_A_STEP})"
        return db.execute(query, (ended_before,)).rowcount


def mark_jobs(store: Store, jobs: Sequence[int]) -> list[int]:
    """Flag those of these jobs that can be pruned, as `mark` does, and return them."""
    query = f"{_MARK} WHERE {_CAN_BE_PRUNED}"
    with store.writing() as db:
        return [job for job in jobs if db.execute(query, (job,)).rowcount]


def sweep(store: Store) -> bool:
    """Delete some of the rows and files of pruned jobs. Return whether there may be more to do."""
    with store.writing() as db:
        jobs = [job for (job,) in db.execute("SELECT id FROM jobs WHERE pruned = 1")]
        output.delete(store, set(jobs))
        for job in jobs:
            released = values.release_all(db, job) + values.release_for_futures(db, job, None)
            values.delete_blobs(store, values.unneeded(db, released))
        budget = float(_ROWS_IN_A_STEP)
        for job in jobs:
            if not code.discard(store, db, job) or (budget := _delete_rows(db, job, budget)) <= 0:
                break
    if store.shrink() or jobs:
        return True
    store.forget_deleted()
    return False


def _delete_rows(db: Connection, job: int, budget: float) -> float:
    """Delete some of a job's rows, and return what is left of the step's budget, which is counted in small rows."""
    for table, column, most in _TABLES:
        deleted = db.execute(
            f"DELETE FROM {table} WHERE job = ?1 AND {column} IN"
            f" (SELECT {column} FROM {table} WHERE job = ?1 ORDER BY {column} LIMIT {most})",
            (job,),
        ).rowcount
        budget -= deleted * _ROWS_IN_A_STEP / most
        if deleted >= most:
            return 0
    (digest,) = db.execute("SELECT environment FROM commands WHERE job = ?", (job,)).fetchone()
    db.execute("DELETE FROM commands WHERE job = ?", (job,))
    db.execute("DELETE FROM use_histories WHERE job = ?", (job,))
    db.execute("DELETE FROM plans WHERE job = ?", (job,))
    notifications.prune(db, job)
    is_unused = "NOT EXISTS (SELECT 1 FROM commands WHERE environment = ?1)"
    db.execute(f"DELETE FROM environments WHERE digest = ?1 AND {is_unused}", (digest,))
    db.execute("UPDATE jobs SET pruned = 2 WHERE id = ?", (job,))
    return budget - 4
