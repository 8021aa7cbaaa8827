"""Find what is worth telling about a finished job: leftover processes, and workers on which it only failed."""

from itertools import islice

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.api import Progress
from taskyard.model.states import Cause
from taskyard.store import loading
from taskyard.store.database import Connection
from taskyard.store.views import code, queries
from taskyard.store.views.selection import Selection

_MOST_TASKS = 6


def progress(db: Connection, selection: Selection, *, has_waited: bool) -> Progress:
    """Count the selected tasks by state. After a wait that has seen them finish, add what is worth telling of them."""
    found = queries.progress(db, selection)
    if has_waited and found.finished:
        found.remarked = remarked_tasks(db, selection)
        found.failing_workers = failing_workers(db, selection)
        found.mixed_code = code.jobs_with_mixed_code(db, selection)
        found.with_files = code.jobs_with_files(db, selection)
    return found


def remarked_tasks(db: Connection, selection: Selection) -> list[tuple[int, int]]:
    """Return the job and index of the first few tasks that have an attempt with status 0 and a detail."""
    found = (
        (job, position)
        for job, spans in selection.items()
        for span in spans or [(0, 2**62)]
        for (position,) in db.execute(
            "SELECT position FROM attempts WHERE job = ? AND position >= ? AND position < ?"
            " AND cause = ? AND exit_code = 0 AND detail != '' ORDER BY position LIMIT ?",
            (job, *span, Cause.EXITED.value, _MOST_TASKS),
        ).fetchall()
    )
    first = dict.fromkeys(islice(found, _MOST_TASKS))
    return [(job, parse_indexes(loading.config(db, job).indexes).index(position)) for job, position in first]


def failing_workers(db: Connection, selection: Selection) -> dict[str, int]:
    """For one whole job that succeeded on some worker, count its failed attempts on each worker where it never did.

    A single failure says nothing about a worker, and so is left out.
    """
    if list(selection.values()) != [None]:
        return {}
    (job,) = selection
    failed = db.execute(
        "SELECT worker, count(*) FROM attempts WHERE job = ? AND cause IN (?, ?) AND exit_code != 0 GROUP BY worker",
        (job, Cause.EXITED.value, Cause.LAUNCH_FAILED.value),
    ).fetchall()
    if not failed:
        return {}
    query = "SELECT DISTINCT worker FROM attempts WHERE job = ? AND cause = ? AND exit_code = 0"
    good = {worker for (worker,) in db.execute(query, (job, Cause.EXITED.value))}
    return {worker: count for worker, count in failed if count > 1 and good and worker not in good}
