"""Store the links between Python calls, and the results that linked calls take as arguments.

A result is stored once, however many calls take it. It is put before a call only when that call is sent to a worker.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import msgpack

from taskyard.model.addressing.spans import positions
from taskyard.model.call_graph import Ending, GraphChanges, GraphRecord, Input, Link, Task
from taskyard.model.calls import MOST_CALLS_IN_A_BATCH
from taskyard.model.messages.wire import Assign
from taskyard.model.states import State
from taskyard.pickling import inputs
from taskyard.pickling.results import blob_of
from taskyard.store import values
from taskyard.store.database import Connection

_TASKS_IN_A_QUERY = 256
_decode_link = msgpack.Decoder(Link).decode
_decode_values = msgpack.Decoder(list[bytes]).decode
_encode = msgpack.Encoder().encode


def save(db: Connection, changes: GraphChanges) -> list[str]:
    """Write one step's changes to the links, and return the blobs that have lost a holder."""
    links = [(job, link.position, _encode(link)) for job, link in changes.links]
    stored = [(*task, value) for task, value in changes.values.items() if value is not None]
    dropped = [task for task, value in changes.values.items() if value is None]
    for statement, rows in (
        ("INSERT INTO call_links VALUES (?, ?, ?)", links),
        ("INSERT INTO passed_values VALUES (?, ?, ?) ON CONFLICT DO NOTHING", stored),
        ("DELETE FROM passed_values WHERE job = ? AND position = ?", dropped),
        ("DELETE FROM call_links WHERE job = ? AND position >= ? AND position < ?", changes.unlinked),
        ("INSERT INTO call_causes VALUES (?, ?, ?) ON CONFLICT DO NOTHING", changes.causes),
    ):
        if rows:
            db.executemany(statement, rows)
    for task, name in changes.needed_blobs:
        values.hold_input(db, task, name)
    for job, start, name in changes.held:
        values.hold_for_futures(db, job, start, name)
    return values.release_inputs(db, changes.unlinked)


def cause_of(db: Connection, task: Task) -> str:
    """Return why a call ended without running, if one whose future it takes is to blame."""
    row = db.execute("SELECT detail FROM call_causes WHERE job = ? AND position = ?", task).fetchone()
    return row[0] if row else ""


def load(db: Connection) -> GraphRecord:
    """Read all links, for the core's start-up."""
    rows = db.scan("SELECT job, link FROM call_links ORDER BY job, position")
    links = [(job, _decode_link(link)) for job, link in rows]
    stored = db.scan("SELECT job, position FROM passed_values ORDER BY job, position")
    return GraphRecord(links, [(job, position) for job, position in stored])


def endings(db: Connection, tasks: Iterable[Task]) -> Iterator[Ending]:
    """Yield the latest stored ending of each of these calls that has one."""
    by_job: dict[int, list[int]] = {}
    for job, position in sorted(tasks):
        by_job.setdefault(job, []).append(position)
    for job, wanted in by_job.items():
        for first, last in _stretches(wanted):
            yield from _endings_between(db, job, first, last)


def _stretches(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the first and the last of each stretch of consecutive numbers in a sorted list."""
    first = numbers[0]
    for number, following in zip(numbers, [*numbers[1:], -1], strict=True):
        if following != number + 1:
            yield first, number
            first = following


def _endings_between(db: Connection, job: int, first: int, last: int) -> Iterable[Ending]:
    """Return the latest endings of a job's calls from `first` to `last` inclusive.

    A row that begins earlier can reach into that range. Only one with results matters, and those are short.
    """
    rows = db.execute(
        "SELECT start, count, state, detail, value FROM results INDEXED BY results_by_position"
        " WHERE job = ?1 AND start BETWEEN ?4 AND ?3 AND start + count > ?2 ORDER BY id",
        (job, first, last, first - MOST_CALLS_IN_A_BATCH),
    )
    found = {}
    for start, count, state, detail, packed in rows.fetchall():
        results = _decode_values(packed) or [b""]
        for position in range(max(start, first), min(start + count, last + 1)):
            value = results[position - start if len(results) > 1 else 0]
            found[position] = Ending(job, position, State(state), detail, value)
    return found.values()


def add_inputs(db: Connection, assign: Assign, spill: values.Spill) -> None:
    """Put the results that an assignment's calls take before those calls, and add the blobs that hold them."""
    query = "SELECT link FROM call_links WHERE job = ? AND position >= ? AND position < ?"
    rows = [row for span in assign.spans for row in db.execute(query, (assign.job, *span)).fetchall()]
    if not (links := [_decode_link(link) for (link,) in rows]):
        return
    rank = {position: at for at, position in enumerate(positions(assign.spans))}
    results = _results(db, [each for link in links for each in link.inputs])
    blobs, headers = dict.fromkeys(assign.blobs), inputs.Headers()

    def take(count: int) -> Iterator[tuple[int, bytes]]:
        for _ in range(count):
            key, result = next(results)
            if name := blob_of(result):
                blobs[name] = None
            yield key, result

    def store(task: Task, content: bytes) -> str:
        blobs[name := spill.add(task, content)] = None
        return name

    assign.items = list(assign.items)
    for link in links:
        header = headers.make(take(len(link.inputs)), partial(store, (assign.job, link.position)))
        assign.items[rank[link.position]] = header + assign.items[rank[link.position]]
    assign.blobs = list(blobs)


def _results(db: Connection, wanted: list[Input]) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the stored result of each of these inputs, in order. Only a few are in memory at a time."""
    for first in range(0, len(wanted), _TASKS_IN_A_QUERY):
        part = wanted[first : first + _TASKS_IN_A_QUERY]
        found: dict[int, dict[int, bytes]] = {}
        for job in {job for _, job, _ in part}:
            listed = [position for _, each, position in part if each == job]
            listed += listed[:1] * ((1 << len(listed).bit_length()) - len(listed))  # few lengths, so few statements
            marks = ", ".join("?" * len(listed))
            query = f"SELECT position, value FROM passed_values WHERE job = ? AND position IN ({marks})"
            found[job] = dict(db.execute(query, (job, *listed)).fetchall())
        for key, job, position in part:
            yield key, found[job][position]
