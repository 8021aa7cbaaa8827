"""Store each job's use over time. The server encodes it, and the store does not look inside."""

from collections.abc import Iterable, Mapping

from taskyard.store.database import Connection

_SAVE = (
    "INSERT INTO use_histories SELECT id, ? FROM jobs WHERE id = ? AND pruned = 0"
    " ON CONFLICT (job) DO UPDATE SET series = excluded.series"
)


def save(db: Connection, histories: Mapping[int, bytes]) -> None:
    """Replace the histories of these jobs, except for any that has been pruned meanwhile."""
    if histories:
        db.executemany(_SAVE, [(series, job) for job, series in histories.items()])


def load(db: Connection, jobs: Iterable[int]) -> dict[int, bytes]:
    """Return the histories of those of these jobs that have one."""
    rows = (db.execute("SELECT job, series FROM use_histories WHERE job = ?", (job,)).fetchone() for job in jobs)
    return {row[0]: bytes(row[1]) for row in rows if row}
