"""Find tasks that succeeded with something to tell, such as processes that they left running."""

from itertools import islice

from taskyard.model.indexes import parse_indexes
from taskyard.model.states import Cause
from taskyard.store import loading
from taskyard.store.database import Connection
from taskyard.store.selection import Selection

_MOST_TASKS = 6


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
    return [(job, parse_indexes(loading.plan(db, job).indexes).index(position)) for job, position in first]
