"""Store and read tasks' output. It is appended to one file for each job, and indexed by the `chunks` table.

Each leader has files of its own, so one that has been replaced cannot write into its successor's.
"""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, islice, starmap
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from taskyard.model.addressing.indexes import Indexes
from taskyard.model.addressing.spans import Span
from taskyard.model.api import OutputQuery, Piece
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import STDERR, STDOUT, Key, Output
from taskyard.model.states import UNSUCCESSFUL, State
from taskyard.store.database import Connection, Overflow, Store, make_folder, sync_path

_PAGE_BYTES = 2 * 1024 * 1024
_PAGE_CHUNKS = 2000
_FLOOD_BYTES = 1024 * 1024  # a job that sends less in one commit is not blamed for a quota that has run out
_NOWHERE = 2**62  # an offset past the end of any file
_CHUNK_COLUMNS = "chunks (job, position, assignment, number, stream, stream_offset, epoch, file_offset, length)"
_SORT_COLUMN = {"task": "position", "ended": "sealed"}
_STREAM_NAMES: dict[int, Literal["stdout", "stderr"]] = {STDOUT: "stdout", STDERR: "stderr"}
_UNSUCCESSFUL = ", ".join(f"'{state}'" for state in sorted(UNSUCCESSFUL))

Cursor = tuple[int, int, int]  # the value of the sort column, the next chunk's least id, and how much of it to skip
_START: Cursor = 0, 0, 0


class Arrival(msgspec.Struct):
    """Output that a worker has sent, with the job and the attempt that it belongs to."""

    job: int
    number: int  # of the attempt
    output: Output


def path_of(store: Store, job: int, epoch: int | None = None) -> Path:
    """Return the path of a job's output file under the leader of this epoch, by default the present one."""
    epoch = store.epoch if epoch is None else epoch
    return store.folder / "output" / str(job // 1000) / (f"{job}.{epoch}" if epoch else str(job))


def delete(store: Store, jobs: set[int]) -> None:
    """Delete the output files of these jobs, from every epoch."""
    names = set(map(str, jobs))
    for folder in {path_of(store, job).parent for job in jobs}:
        if not folder.exists():
            continue
        for name in os.listdir(folder):
            if name.partition(".")[0] in names:
                store.delete_file(folder / name)


class Appender:
    """Writes the output of one commit. Use it as a context manager around the transaction.

    `sync` puts the bytes on disk before the commit that refers to them. If the block ends before that, the files are
    cut back to what they were.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsynced: dict[Path, int] = {}  # the files written to, each with its earlier length
        self._bytes_by_job: dict[int, int] = {}  # to find the job to blame if a quota runs out

    def __enter__(self) -> "Appender":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno in (errno.EDQUOT, errno.EFBIG):
            size, job = max(((size, job) for job, size in self._bytes_by_job.items()), default=(0, 0))
            if size >= _FLOOD_BYTES or (size and error.errno == errno.EFBIG):
                self._store.overflow = Overflow(job, os.strerror(error.errno), time.monotonic())
        for path, size in self._unsynced.items():
            with suppress(OSError):
                os.truncate(path, size)

    def append(self, db: Connection, arrivals: list[Arrival]) -> None:
        """Append the output to its jobs' files, and index it. Bytes that are already stored are skipped."""
        by_job, epoch = attrgetter("job"), self._store.epoch
        for arrival in arrivals:
            self._bytes_by_job[arrival.job] = self._bytes_by_job.get(arrival.job, 0) + len(arrival.output.data)
        for job, group in groupby(sorted(arrivals, key=by_job), key=by_job):
            path = path_of(self._store, job)
            make_folder(path.parent)
            with open(path, "ab") as file:
                self._unsynced[path] = file.tell()
                _invalidate_lost_chunks(db, job, epoch, file.tell())
                db.insert_rows(_CHUNK_COLUMNS, _write_new_bytes(db, file, epoch, group))

    def sync(self) -> None:
        """Flush the appended bytes, and the names of any new files, to disk."""
        for path in [*self._unsynced, *{path.parent for path, size in self._unsynced.items() if size == 0}]:
            sync_path(path)
        self._unsynced = {}  # a commit that fails may yet have reached the disk, so from here the bytes stay


def _write_new_bytes(db: Connection, file: BinaryIO, epoch: int, arrivals: Iterable[Arrival]) -> list[tuple[int, ...]]:
    """Append to a job's file what it lacks of these arrivals, and return the rows that index those bytes."""
    rows: list[tuple[int, ...]] = []
    lengths: dict[tuple[Key, int], int] = {}  # of the streams that have grown here
    file_offset = file.tell()
    for arrival in arrivals:
        job, key, stream = arrival.job, arrival.output.key, arrival.output.stream
        offset = max(lengths.get((key, stream)) or _stream_length(db, job, key, stream), arrival.output.offset)
        if data := arrival.output.data[offset - arrival.output.offset :]:  # a repeat adds nothing
            rows.append((job, key[1], key[0], arrival.number, stream, offset, epoch, file_offset, len(data)))
            lengths[key, stream] = offset + len(data)
            file_offset += file.write(data)
    return rows


def _invalidate_lost_chunks(db: Connection, job: int, epoch: int, file_bytes: int) -> None:
    """Invalidate the chunks that lie past the end of a job's file, if the file was lost or cut short.

    The file is about to grow again, and its new bytes must not be taken for the old ones.
    """
    latest = "SELECT epoch, file_offset + length FROM chunks WHERE job = ? ORDER BY id DESC LIMIT 1"
    last = db.execute(latest, (job,)).fetchone()
    if last and last[0] == epoch and last[1] > file_bytes:
        disown = "UPDATE chunks SET file_offset = ? WHERE job = ? AND epoch = ? AND file_offset + length > ?"
        db.execute(disown, (_NOWHERE, job, epoch, file_bytes))


def _stream_length(db: Connection, job: int, key: Key, stream: int) -> int:
    """Return how many bytes of one stream of an attempt have been received."""
    row = db.execute(
        "SELECT stream_offset + length FROM chunks INDEXED BY chunks_by_task"
        " WHERE job = ? AND assignment = ? AND position = ? AND stream = ? ORDER BY id DESC LIMIT 1",
        (job, *key, stream),
    ).fetchone()
    return int(row[0]) if row else 0


def seal(db: Connection, job: int, keys: Iterable[Key]) -> None:
    """Record the order in which these attempts have ended on their chunks, so that output can be read in that order."""
    (last,) = db.execute("SELECT max(sealed) FROM chunks WHERE job = ? AND sealed IS NOT NULL", (job,)).fetchone()
    db.executemany(
        "UPDATE chunks INDEXED BY chunks_by_task SET sealed = ?"
        " WHERE job = ? AND assignment = ? AND position = ? AND sealed IS NULL",
        [(rank, job, *key) for rank, key in enumerate(keys, (last or 0) + 1)],
    )


class Chunk(msgspec.Struct, gc=False):
    """A row of `chunks`: where one piece of output lies in its job's file."""

    sort_value: int  # of the column that the query is ordered by
    id: int
    position: int  # of the task
    number: int  # of the attempt
    stream: int
    epoch: int  # of the leader that wrote it, which selects the file
    file_offset: int
    length: int

    def skip(self, count: int) -> None:
        """Leave out the first bytes."""
        count = min(count, self.length)
        self.file_offset += count
        self.length -= count


class Located(NamedTuple):
    """Where the output of one page lies."""

    chunks: list[Chunk]
    cursor: str  # after them
    more: bool  # another page is ready
    skipped: bool  # it is a tail, and does not begin at the beginning
    failed: dict[int, State]  # if the query is for failed tasks: those that this page reaches first, by position


def read(store: Store, job: int, chunks: list[Chunk]) -> list[bytes]:
    """Read the bytes of some of a job's chunks, or raise TaskyardError if their file is missing or too short."""
    found: list[bytes] = []
    for epoch, group in groupby(chunks, key=attrgetter("epoch")):
        path, wanted, data = path_of(store, job, epoch), list(group), None
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            data = [os.pread(descriptor, chunk.length, chunk.file_offset) for chunk in wanted]
        if data is None or sum(map(len, data)) != sum(chunk.length for chunk in wanted):
            remedy = "Copy that file from the server that led then" if epoch else "Restore that file"
            raise TaskyardError(f"the output of job {job} is missing from {path}. {remedy}, or run the job again.")
        found += data
    return found


def empty_pieces(chunks: list[Chunk], indexes: Indexes) -> list[Piece]:
    """Return a piece for each chunk, without its data."""
    return [Piece(indexes.index(chunk.position), chunk.number, _STREAM_NAMES[chunk.stream], b"") for chunk in chunks]


def among(positions: list[int]) -> str:
    """Return the SQL condition for the rows of the tasks at these rising positions."""
    if positions[-1] - positions[0] < len(positions):
        return f"position BETWEEN {positions[0]} AND {positions[-1]}"
    return f"position IN ({', '.join(map(str, positions))})"


class Reader:
    """Reads the output of a range of a job's tasks, a page at a time. Its cursors stay valid across restarts."""

    def __init__(self, store: Store, db: Connection, job: int, span: Span, query: OutputQuery) -> None:
        self._db, self._job, self._span, self._query = db, job, span, query
        self._read = partial(read, store, job)
        self._one_task = span[1] - span[0] == 1
        # What chunks are sorted by before their id, if anything.
        is_sorted_by_id = self._one_task and query.order == "task" and not (query.failed or query.each_task)
        self._column = None if is_sorted_by_id else _SORT_COLUMN.get(query.order)
        self._cursor: Cursor | None = None  # where the next page begins
        if query.cursor:
            sort_value, least_id, skip = map(int, query.cursor.split("."))
            self._cursor = sort_value, least_id, skip

    def page(self, indexes: Indexes) -> tuple[list[Piece], str, bool]:
        """Return the next pieces of output, the cursor after them, and whether more is ready."""
        found = self.locate()
        pieces = empty_pieces(found.chunks, indexes)
        for piece, data in zip(pieces, self._read(found.chunks), strict=True):
            piece.data = data
        return pieces, found.cursor, found.more

    def locate(self) -> Located:
        """Find the next page, without reading its bytes."""
        query = self._query
        start = self._cursor or self._first_cursor()
        skipped = self._cursor is None and start != _START
        failed = self._failed_from(start[0]) if query.failed else {}
        rows = self._chunks_of(list(failed), start) if query.failed else self._chunks_from(start)
        if query.each_task and query.tail is not None:
            rows = self._tail_of_each(rows, start, query.tail)
        chunks: list[Chunk] = []
        size, more = 0, False
        for chunk in rows:
            if more := size >= _PAGE_BYTES or len(chunks) >= _PAGE_CHUNKS:
                break
            if chunk.id == start[1]:
                chunk.skip(start[2])
            chunks.append(chunk)
            size += chunk.length
        cursor = (chunks[-1].sort_value, chunks[-1].id + 1, 0) if chunks else start
        if failed:
            if not more:
                cursor, more = (max(failed) + 1, 0, 0), len(failed) == _PAGE_CHUNKS
            first = start[0] + (start[1] > 0)  # an earlier page has reached the task in which this one begins
            failed = {position: state for position, state in failed.items() if first <= position <= cursor[0]}
        self._cursor = cursor
        return Located(chunks, "{}.{}.{}".format(*cursor), more, skipped, failed)

    def _first_cursor(self) -> Cursor:
        """Return where the first page begins."""
        query, column = self._query, self._column
        if query.tail is None or query.each_task:
            return _START
        order = f"{column} DESC, id DESC" if column else "id DESC"
        return self._before_last_lines(self._select(f"{column or 'id'} >= 0", [], order), query.tail)

    def _failed_from(self, position: int) -> dict[int, State]:
        """Return the states of the next tasks that have finished without succeeding, by position."""
        start, stop = max(position, self._span[0]), self._span[1]
        rows = self._db.scan(
            "SELECT position,"
            " coalesce((SELECT min(position) FROM tasks n WHERE n.job = ?1 AND n.position > t.position), ?3), state"
            f" FROM tasks t WHERE job = ?1 AND state IN ({_UNSUCCESSFUL}) AND position < ?3"
            " AND position >= (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2) ORDER BY position",
            (self._job, start, stop),
        )
        with closing(rows):
            runs = ((range(max(first, start), min(last, stop)), State(state)) for first, last, state in rows)
            return dict(islice(((position, state) for run, state in runs for position in run), _PAGE_CHUNKS))

    def _chunks_of(self, positions: list[int], cursor: Cursor) -> Iterator[Chunk]:
        """Yield the chunks of the tasks at these rising positions, from the cursor on."""
        if positions and positions[0] == cursor[0]:
            yield from self._select("position = ? AND id >= ?", [cursor[0], cursor[1]], "id")
            positions = positions[1:]
        if positions:
            yield from self._select(among(positions), [], "position, id")

    def _tail_of_each(self, chunks: Iterator[Chunk], cursor: Cursor, lines: int) -> Iterator[Chunk]:
        """Yield what holds the last lines of each task, but all the rest of the task in which the cursor lies."""
        for position, group in groupby(chunks, key=attrgetter("position")):
            if position == cursor[0] and cursor[1]:
                yield from group
                continue
            own = list(group)
            _, first_id, skip = self._before_last_lines(reversed(own), lines)
            for chunk in own:
                if chunk.id == first_id:
                    chunk.skip(skip)
                if chunk.id >= first_id:
                    yield chunk

    def unfinished(self, indexes: Indexes, pieces: list[Piece]) -> list[int]:
        """Return the indexes of those of these pieces' tasks that have not finished, if the query asks for that."""
        if not (self._query.whole and pieces):
            return []
        positions = ", ".join({str(indexes.position(piece.index)) for piece in pieces})
        rows = self._db.execute(
            f"SELECT DISTINCT position FROM attempts a WHERE job = ? AND position IN ({positions}) AND (SELECT state"
            " FROM tasks t WHERE t.job = a.job AND t.position <= a.position ORDER BY t.position DESC LIMIT 1)"
            " IN ('running', 'paused', 'waiting', 'held')",
            (self._job,),
        )
        return [indexes.index(position) for (position,) in rows]

    def reruns(self, indexes: Indexes) -> list[tuple[int, int]]:
        """Return the index and latest attempt of each task that has run more than once, and has written anything."""
        rows = self._db.execute(
            "SELECT position, max(number) FROM attempts a WHERE job = ? AND position >= ? AND position < ?"
            " AND number > 1 AND EXISTS (SELECT 1 FROM chunks c WHERE c.job = a.job AND c.position = a.position)"
            " GROUP BY position",
            (self._job, *self._span),
        )
        return [(indexes.index(position), number) for position, number in rows]

    def _chunks_from(self, cursor: Cursor) -> Iterator[Chunk]:
        """Yield the chunks from the cursor on, in the query's order. Stop at an unfinished task if it asks for that."""
        if (column := self._column) is None:
            yield from self._select("id >= ?", [cursor[1]], "id")
            return
        query = self._query
        stop = 2**62
        if column == "position" and (query.finished_first or query.whole):
            stop = self._first_unfinished(cursor[0]) - query.whole
            if query.whole and stop < cursor[0]:
                return
        yield from self._select(f"{column} = ? AND id >= ?", [cursor[0], cursor[1]], "id")
        yield from self._select(f"{column} > ? AND {column} <= ?", [cursor[0], stop], f"{column}, id")

    def _first_unfinished(self, position: int) -> int:
        """Return where the first run of unfinished tasks at or after `position` begins, or 2**62 if none does."""
        row = self._db.execute(
            "SELECT position FROM tasks WHERE job = ?1 AND state IN ('running', 'paused', 'waiting', 'held')"
            " AND position >="
            " (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2) ORDER BY position LIMIT 1",
            (self._job, position),
        ).fetchone()
        return int(row[0]) if row else 2**62

    def _before_last_lines(self, backwards: Iterator[Chunk], lines: int) -> Cursor:
        """Return the cursor from which only this many lines of some chunks remain, or at most `tail_bytes`."""
        bytes_left = self._query.tail_bytes
        at_end = True
        for chunk in backwards:
            if lines == 0:
                return chunk.sort_value, chunk.id + 1, 0
            (data,) = self._read([chunk])
            cut = len(data) - (at_end and data.endswith(b"\n"))
            at_end = False
            earliest = max(len(data) - bytes_left, 0)
            while (cut := data.rfind(b"\n", earliest, cut)) >= 0:
                lines -= 1
                if lines == 0:
                    return chunk.sort_value, chunk.id, cut + 1
            bytes_left -= len(data)
            if bytes_left <= 0:
                return chunk.sort_value, chunk.id, earliest
        return _START

    def _select(self, condition: str, values: list[int], order: str) -> Iterator[Chunk]:
        """Yield the job's chunks that meet this SQL condition and the query's filters."""
        query, table = self._query, "chunks"
        if self._one_task:
            table += " INDEXED BY chunks_by_task"
            condition, values = f"{condition} AND position = ?", [*values, self._span[0]]
        if query.stream != "both":
            condition += f" AND stream = {STDOUT if query.stream == 'stdout' else STDERR}"
        if query.attempt == "latest":
            condition += (
                " AND NOT EXISTS (SELECT 1 FROM attempts a"
                " WHERE a.job = chunks.job AND a.position = chunks.position AND a.number > chunks.number)"
            )
        elif query.attempt != "all":
            condition, values = f"{condition} AND number = ?", [*values, query.attempt]
        rows = self._db.scan(
            f"SELECT {self._column or 0}, id, position, number, stream, epoch, file_offset, length"
            f" FROM {table} WHERE job = ? AND {condition} ORDER BY {order}",
            [self._job, *values],
        )
        with closing(rows):
            yield from starmap(Chunk, rows)
