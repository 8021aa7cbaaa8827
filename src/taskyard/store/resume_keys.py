"""Store the keys by which a later run of a program recognises the calls of `Executor(resume=NAME)`."""

from contextlib import closing

from msgspec import msgpack

from taskyard.model.call_graph import ResumeKeys, ResumeQuery
from taskyard.model.calls import Append
from taskyard.model.states import UNFINISHED, State
from taskyard.store.database import Connection

_PAGE_KEYS, _PAGE_ROWS = 50_000, 5000
_decode_keys = msgpack.Decoder(list[bytes]).decode


def save(db: Connection, append: Append) -> None:
    """Write the keys of new calls. A call that joins another has none."""
    if any(append.keys):
        row = append.job, append.start, append.resume, msgpack.encode(append.keys)
        db.execute("INSERT INTO resume_keys VALUES (?, ?, ?, ?)", row)


def page(db: Connection, user: str, query: ResumeQuery) -> list[ResumeKeys]:
    """Return one page of a user's keys under a name, oldest first. Those of calls that did not succeed are empty."""
    rows = db.scan(
        "SELECT job, start, keys FROM resume_keys INDEXED BY resume_keys_by_name JOIN jobs ON id = job"
        " WHERE resume_keys.name = ? AND (job, start) >= (?, ?) AND user = ? AND pruned = 0 ORDER BY job, start",
        (query.name, query.job, query.position, user),
    )
    found, count = [], 0
    with closing(rows):
        for job, start, packed in rows:
            found.append(ResumeKeys(job, start, _decode_keys(packed)))
            if (count := count + len(found[-1].keys)) >= _PAGE_KEYS or len(found) >= _PAGE_ROWS:
                break
    for each in found:
        _apply_states(db, each)
    return found


def _apply_states(db: Connection, calls: ResumeKeys) -> None:
    """Empty the keys of the calls that have ended without success, and note whether any has yet to end."""
    stop = calls.start + len(calls.keys)
    runs = db.execute(
        "SELECT position, state FROM tasks WHERE job = ?1 AND position < ?3 AND position >="
        " (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2) ORDER BY position",
        (calls.job, calls.start, stop),
    ).fetchall()
    for (first, state), (last, _) in zip(runs, [*runs[1:], (stop, "")], strict=True):
        if State(state) in UNFINISHED:
            calls.is_finished = False
        elif State(state) is not State.SUCCEEDED:
            first = max(first, calls.start)
            calls.keys[first - calls.start : last - calls.start] = [b""] * (last - first)
