"""Work out how much of the server's disk would be freed by pruning some jobs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from taskyard.store import code, values
from taskyard.store.database import Connection, Store

_JOBS_IN_A_QUERY = 500
# Each table that can be large, with the size of what one row stores. A row of `chunks` stands for bytes in a file.
_SIZES = {
    "chunks": "length",
    "items": "length(items)",
    "calls": "length(items)",
    "results": "length(value)",
    "commands": "length(spec) + length(recipe)",
}


def freed_bytes(store: Store, db: Connection, jobs: Sequence[int]) -> int:
    """Return the size of these jobs' output, commands, values, code and files, without what other jobs also need."""
    stored = 0
    for ids in _lists(jobs):
        for table, size in _SIZES.items():
            stored += int(db.execute(f"SELECT sum({size}) FROM {table} WHERE job IN ({ids})").fetchone()[0] or 0)
    return stored + sum(map(_size, _own_blobs(store, db, jobs))) + sum(map(_size, _own_pieces(store, db, jobs)))


def _lists(jobs: Sequence[int]) -> Iterator[str]:
    """Yield the ids as lists for SQL's IN."""
    for first in range(0, len(jobs), _JOBS_IN_A_QUERY):
        yield ", ".join(str(int(job)) for job in jobs[first : first + _JOBS_IN_A_QUERY])


def _own_blobs(store: Store, db: Connection, jobs: Sequence[int]) -> Iterator[Path]:
    """Yield the files of the large values that only these jobs hold."""
    holding = [*jobs, *(-job for job in jobs)]  # a hold for futures is recorded under the job's id negated
    held = (db.execute(f"SELECT name FROM blob_holders WHERE job IN ({ids})").fetchall() for ids in _lists(holding))
    pruned = set(holding)
    for name in {name for rows in held for (name,) in rows}:
        holders = db.execute("SELECT DISTINCT job FROM blob_holders WHERE name = ?", (name,)).fetchall()
        if pruned.issuperset(job for (job,) in holders):
            yield values.blob_path(store, name)


def _own_pieces(store: Store, db: Connection, jobs: Sequence[int]) -> Iterator[Path]:
    """Yield the pieces of code and of returned files that only these jobs hold, directly or through a snapshot."""
    holders: dict[str, set[str]] = {}  # by user
    for ids in _lists(jobs):
        joined = f"jobs LEFT JOIN job_files ON job = id AND record IS NOT NULL WHERE id IN ({ids})"
        for user, job, number in db.execute(f"SELECT user, id, number FROM {joined}").fetchall():
            holders.setdefault(user, set()).update([str(job)] if number is None else [str(job), f"{job}/{number}"])
    held_by = "SELECT name FROM piece_holders WHERE user = ? AND holder = ?"
    holding = "SELECT holder FROM piece_holders INDEXED BY piece_holders_by_name WHERE user = ? AND name = ?"
    for user, dropped in holders.items():
        latest = set(dropped)
        while latest:
            names = {name for holder in latest for (name,) in db.execute(held_by, (user, holder)).fetchall()} - dropped
            latest = {name for name in names if all(each in dropped for (each,) in db.execute(holding, (user, name)))}
            dropped |= latest
            yield from (code.folder_of(store, user) / name for name in latest)


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
