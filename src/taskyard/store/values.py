"""Store the arguments and results of Python calls: small ones in the database, large ones in files called blobs.

The table `blob_holders` records what needs each blob, and a blob is deleted once nothing does.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec
from msgspec import msgpack

from taskyard.model.addressing.spans import Span
from taskyard.model.blob_names import result_name
from taskyard.model.call_graph import Task
from taskyard.model.calls import Append, Results
from taskyard.model.records import Changes
from taskyard.model.states import State
from taskyard.store import resume_keys
from taskyard.store.database import Connection, Store, make_folder

_PAGE_BYTES = 2 * 1024 * 1024
_ROW_BYTES = 64 * 1024  # of calls, so that an assignment reads little more than it needs
_ROW_CALLS = 512
_ORPHAN_SECONDS = 3600
# In `blob_holders`, the column `holder` is a number that says which part of the job needs the blob:
#   a row of calls                     the position of its first call
#   a result                           -id - 1
#   the job itself, until it ends      _LASTING
#   a call that takes another's result _INPUTS plus the call's position
#   the futures of an outcome          _FUTURES minus the outcome's first position
# A hold for futures outlasts its job, so it is recorded under the job's id negated.
_LASTING = -1
_INPUTS = 2**40
_FUTURES = -2
_decode_items = msgpack.Decoder(list[bytes]).decode


class ValueChanges(msgspec.Struct):
    """The changes to calls' arguments and results that go into one commit."""

    appended: list[Append] = []  # new calls
    lasting: list[tuple[int, str]] = []  # a job, and a blob that it keeps to its end
    delivered: dict[int, int] = {}  # by job, the id of the last result that its client has received
    # A job, and the outcomes whose futures are gone, by their first positions. None stands for all.
    released: list[tuple[int, list[int] | None]] = []
    offered: list[str] = []  # blobs to delete if nothing holds them
    results: dict[int, list[Results]] = {}  # by job; `save` fills in those that it wrote


def blob_path(store: Store, name: str) -> Path:
    """Return the path of the file that holds a blob."""
    return store.folder / "blobs" / name


def has_blobs(store: Store, names: Iterable[str]) -> bool:
    """Return whether all of these blobs exist."""
    return all(os.path.exists(f"{store.folder}/blobs/{name}") for name in names)  # pathlib is too slow for this


def save(db: Connection, changes: ValueChanges, core: Changes, unlinked: Iterable[str] = ()) -> list[str]:
    """Write new calls and results, and delete the delivered ones.

    Return the blobs that nothing needs any more, which the caller deletes once this is committed. `unlinked` are more
    blobs that have lost a holder in this commit.
    """
    for append in changes.appended:
        if append.keys:
            resume_keys.save(db, append)
        for start, items in _rows(append):
            row = append.job, start, len(items), msgpack.encode(items), ",".join(append.blobs)
            db.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", row)
            _hold(db, append.job, start, set(append.blobs) - set(append.lasting))
        _hold(db, append.job, _LASTING, append.lasting)
    for job, name in changes.lasting:
        _hold(db, job, _LASTING, [name])
    held = {(job, start) for job, start, _ in core.graph.held} if core.graph else ()
    for each in core.outcomes:
        count = each.stop - each.start
        result = each.job, each.start, count, each.state.value, each.detail, msgpack.encode(each.values)
        insert = "INSERT INTO results (job, start, count, state, detail, value) VALUES (?, ?, ?, ?, ?, ?)"
        result_id = db.insert(insert, result)
        if each.blobs and (each.job, each.start) not in held:  # a client releases only what it has received
            _hold(db, each.job, -result_id - 1, each.blobs)
        saved = Results(result_id, each.start, count, each.state, each.detail, each.values)
        changes.results.setdefault(each.job, []).append(saved)
    released = [name for job, up_to in changes.delivered.items() for name in _free_delivered(db, job, up_to)]
    released += [name for job in core.jobs if job.discard_values for name in discard(db, job.id)]
    released += [name for job, starts in changes.released for name in release_for_futures(db, job, starts)]
    released += [*changes.offered, *unlinked]
    return unneeded(db, released) if released else []


def _rows(append: Append) -> Iterable[tuple[int, list[bytes]]]:
    """Split new calls into rows of bounded size. Yield each row's first position and its calls."""
    first = base = 0
    for at, size in enumerate(accumulate(map(len, append.items)), 1):
        if size - base >= _ROW_BYTES or at - first == _ROW_CALLS or at == len(append.items):
            yield append.start + first, append.items[first:at]
            first, base = at, size


def _hold(db: Connection, job: int, holder: int, names: Iterable[str]) -> None:
    """Record that this holder needs these blobs."""
    for name in names:
        db.execute("INSERT INTO blob_holders VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (job, holder, name))


def _release(db: Connection, job: int, first: int, last: int) -> list[str]:
    """Drop the job's holders from `first` to `last` inclusive, and return the names of their blobs."""
    rows = db.delete("name", "blob_holders WHERE job = ? AND holder BETWEEN ? AND ?", (job, first, last))
    return [name for (name,) in rows]


def hold_input(db: Connection, task: Task, name: str) -> None:
    """Keep a blob for a call that takes another call's result."""
    _hold(db, task[0], _INPUTS + task[1], [name])


def release_inputs(db: Connection, calls: Iterable[tuple[int, int, int]]) -> list[str]:
    """Undo `hold_input` for these ranges of calls, each after its job, and return the names of the blobs."""
    return [name for job, start, stop in calls for name in _release(db, job, _INPUTS + start, _INPUTS + stop - 1)]


def hold_for_futures(db: Connection, job: int, start: int, name: str) -> None:
    """Keep a blob of the outcome that begins at `start` until its client releases it, even after the job has ended."""
    _hold(db, -job, _FUTURES - start, [name])


def release_for_futures(db: Connection, job: int, starts: list[int] | None) -> list[str]:
    """Undo `hold_for_futures` for these outcomes or, with None, for all of the job's. Return the blobs' names."""
    if starts is None:
        return release_all(db, -job)
    return [name for start in starts for name in _release(db, -job, _FUTURES - start, _FUTURES - start)]


def jobs_with_held_results(db: Connection) -> list[int]:
    """List the jobs with results that are kept for futures. It reads one row for each."""
    jobs = [0]
    following = "SELECT job FROM blob_holders WHERE job < ? ORDER BY job DESC LIMIT 1"
    while row := db.execute(following, (-jobs[-1],)).fetchone():
        jobs.append(-row[0])
    return jobs[1:]


class Spill:
    """Makes blobs of results that are too many for one message. `save` must follow, outside any other transaction."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._made: list[tuple[Task, str]] = []  # each blob, after the call that needs it

    def add(self, task: Task, content: bytes) -> str:
        """Write a blob for a call, and return its name. It can be made again, so it is not synced."""
        path = blob_path(self._store, name := result_name(content))
        make_folder(path.parent)
        try:
            path.write_bytes(content)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._made.append((task, name))
        return name

    def save(self) -> None:
        """Record that the calls hold their blobs."""
        if self._made:
            with self._store.writing() as db:
                for task, name in self._made:
                    hold_input(db, task, name)


def _free_delivered(db: Connection, job: int, up_to: int) -> list[str]:
    """Delete the delivered results, and each row of their calls in which nothing is left to run.

    Return the names of the blobs that they held.
    """
    if not (delivered := db.delete("start, start + count", "results WHERE job = ? AND id <= ?", (job, up_to))):
        return []
    released = _release(db, job, -up_to - 1, -2)
    first, last = min(start for start, _ in delivered), max(stop for _, stop in delivered)
    done = db.delete(
        "start, blobs",
        "calls WHERE job = ?1 AND start < ?3 AND start >="
        " coalesce((SELECT max(start) FROM calls WHERE job = ?1 AND start <= ?2), 0)"
        " AND NOT EXISTS (SELECT 1 FROM tasks WHERE job = ?1 AND position < calls.start + calls.count"
        " AND position >= (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= calls.start)"
        " AND state IN ('running', 'paused', 'waiting', 'held', 'lost', 'skipped'))",
        (job, first, last),
    )
    return released + [name for start, blobs in done if blobs for name in _release(db, job, start, start)]


def discard(db: Connection, job: int) -> list[str]:
    """Delete all of a job's calls and results, and return the names of the blobs that they held."""
    db.execute("DELETE FROM calls WHERE job = ?", (job,))
    db.execute("DELETE FROM results WHERE job = ?", (job,))
    return release_all(db, job)


def release_all(db: Connection, job: int) -> list[str]:
    """Drop all of a job's holds on blobs, and return the blobs' names."""
    return _release(db, job, -(2**62), 2**62)


def unneeded(db: Connection, names: Iterable[str]) -> list[str]:
    """Return those of these blobs that nothing holds."""
    return [
        name for name in set(names) if not db.execute("SELECT 1 FROM blob_holders WHERE name = ?", (name,)).fetchone()
    ]


def delete_blobs(store: Store, names: Iterable[str]) -> None:
    for name in names:
        store.delete_file(blob_path(store, name))


def delete_orphans(store: Store) -> None:
    """Delete old blobs that nothing holds, such as those whose sender went away before it used them."""
    old = []
    for path in store.folder.glob("blobs/*"):
        with suppress(FileNotFoundError):  # the temporary file of an upload that has just ended
            if path.stat().st_mtime < time.time() - _ORPHAN_SECONDS:
                old.append(path.name)
    with store.reading() as db:
        delete_blobs(store, unneeded(db, old))


def calls_at(db: Connection, job: int, spans: list[Span]) -> tuple[list[bytes], list[str]]:
    """Return the pickled calls at these positions, and the names of the blobs that they need."""
    items: list[bytes] = []
    blobs: dict[str, None] = {}
    for first, last in spans:
        rows = db.execute(
            "SELECT start, items, blobs FROM calls WHERE job = ?1 AND start < ?3 AND start >="
            " (SELECT max(start) FROM calls WHERE job = ?1 AND start <= ?2) ORDER BY start",
            (job, first, last),
        )
        for start, packed, names in rows.fetchall():
            items += _decode_items(packed)[max(first - start, 0) : last - start]
            blobs.update(dict.fromkeys(filter(None, names.split(","))))
    return items, list(blobs)


def lasting(db: Connection, job: int) -> list[str]:
    """Return the names of the blobs that a job keeps to its end."""
    rows = db.execute("SELECT name FROM blob_holders WHERE job = ? AND holder = ?", (job, _LASTING))
    return [name for (name,) in rows]


def results_after(db: Connection, job: int, after: int) -> list[Results]:
    """Return one page of a job's results whose ids are above `after`."""
    page, size = [], 0
    newer = "SELECT id, start, count, state, detail, value FROM results WHERE job = ? AND id > ? ORDER BY id"
    rows = db.scan(newer, (job, after))
    for result_id, start, count, state, detail, packed in rows:
        page.append(Results(result_id, start, count, State(state), detail, _decode_items(packed)))
        if (size := size + _size(page[-1])) >= _PAGE_BYTES:
            break
    rows.close()
    return page


def is_full(page: list[Results]) -> bool:
    """Return whether a page of results reached the size limit. If it did not, it held all that there were."""
    return sum(map(_size, page)) >= _PAGE_BYTES


def _size(results: Results) -> int:
    """Estimate the bytes that these results add to a page."""
    return sum(map(len, results.values)) + 100
