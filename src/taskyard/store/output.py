"""Store and read tasks' output. It is appended to one file for each job, and indexed by the `chunks` table.

Each leader has files of its own, so one that has been replaced cannot write into its successor's.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import msgspec

from taskyard.model.addressing.indexes import Indexes
from taskyard.model.addressing.spans import Span
from taskyard.model.api import OutputQuery, Piece
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import STDERR, STDOUT, Key, Output
from taskyard.store.database import Connection, Overflow, Store, make_folder, sync_path

_PAGE_BYTES = 2 * 1024 * 1024
_PAGE_CHUNKS = 2000
_FLOOD_BYTES = 1024 * 1024  # a job that sends less in one commit is not blamed for a quota that has run out
_NOWHERE = 2**62  # an offset past the end of any file
_SORT_COLUMN = {"task": "position", "ended": "sealed"}

Cursor = tuple[int, int, int]  # the value of the sort column, the next chunk's least id, and how much of it to skip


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
                for arrival in group:
                    (assignment, position), stream = arrival.output.key, arrival.output.stream
                    have = _stream_length(db, job, arrival.output.key, stream)
                    offset = max(have, arrival.output.offset)
                    if data := arrival.output.data[offset - arrival.output.offset :]:  # a repeat adds nothing
                        db.execute(
                            "INSERT INTO chunks (job, position, assignment, number, stream, stream_offset, epoch,"
                            " file_offset, length) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                            (job, position, assignment, arrival.number, stream, offset, epoch, file.tell(), len(data)),
                        )
                        file.write(data)

    def sync(self) -> None:
        """Flush the appended bytes, and the names of any new files, to disk."""
        for path in [*self._unsynced, *{path.parent for path, size in self._unsynced.items() if size == 0}]:
            sync_path(path)
        self._unsynced = {}  # a commit that fails may yet have reached the disk, so from here the bytes stay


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


def seal(db: Connection, job: int, key: Key) -> None:
    """Record the order in which attempts end on their chunks, so that output can be read in that order."""
    (last,) = db.execute("SELECT max(sealed) FROM chunks WHERE job = ? AND sealed IS NOT NULL", (job,)).fetchone()
    db.execute(
        "UPDATE chunks INDEXED BY chunks_by_task SET sealed = ?"
        " WHERE job = ? AND assignment = ? AND position = ? AND sealed IS NULL",
        ((last or 0) + 1, job, *key),
    )


class _Chunk(msgspec.Struct):
    """A row of `chunks`: where one piece of output lies in its job's file."""

    sort_value: int  # of the column that the query is ordered by
    id: int
    position: int  # of the task
    number: int  # of the attempt
    stream: int
    epoch: int  # of the leader that wrote it, which selects the file
    file_offset: int
    length: int


class Reader:
    """Reads the output of a range of a job's tasks, a page at a time. Its cursors stay valid across restarts."""

    def __init__(self, store: Store, db: Connection, job: int, span: Span, query: OutputQuery) -> None:
        self._db, self._job, self._span, self._query = db, job, span, query
        self._path_in = cache(partial(path_of, store, job))
        self.skipped = False  # the last page was a tail, and does not begin at the beginning
        self._one_task = span[1] - span[0] == 1
        # What chunks are sorted by before their id, if anything.
        self._column = None if self._one_task and query.order == "task" else _SORT_COLUMN.get(query.order)

    def page(self, indexes: Indexes) -> tuple[list[Piece], str, bool]:
        """Return the next pieces of output, the cursor after them, and whether more is ready."""
        query = self._query
        if query.cursor:
            sort_value, least_id, skip = map(int, query.cursor.split("."))
            cursor = sort_value, least_id, skip
        else:
            cursor = (0, 0, 0) if query.tail is None else self._before_last_lines(query.tail)
            self.skipped = cursor != (0, 0, 0)
        pieces: list[Piece] = []
        size = 0
        more = False
        for chunk in self._chunks_from(cursor):
            if more := size >= _PAGE_BYTES or len(pieces) >= _PAGE_CHUNKS:
                break
            data = self._read(chunk)[cursor[2] if chunk.id == cursor[1] else 0 :]
            stream = "stdout" if chunk.stream == STDOUT else "stderr"
            pieces.append(Piece(indexes.index(chunk.position), chunk.number, stream, data))  # type: ignore[arg-type]
            size += len(data)
            cursor = chunk.sort_value, chunk.id + 1, 0
        return pieces, "{}.{}.{}".format(*cursor), more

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

    def _chunks_from(self, cursor: Cursor) -> Iterator[_Chunk]:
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

    def _before_last_lines(self, lines: int) -> Cursor:
        """Return the cursor from which only this many lines remain, or at most the query's `tail_bytes`."""
        column = self._column
        bytes_left = self._query.tail_bytes
        at_end = True
        for chunk in self._select(f"{column or 'id'} >= 0", [], f"{column} DESC, id DESC" if column else "id DESC"):
            if lines == 0:
                return chunk.sort_value, chunk.id + 1, 0
            data = self._read(chunk)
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
        return 0, 0, 0

    def _select(self, condition: str, values: list[int], order: str) -> Iterator[_Chunk]:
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
            yield from (_Chunk(*row) for row in rows)

    def _read(self, chunk: _Chunk) -> bytes:
        """Read a chunk's bytes, or raise TaskyardError if its file is missing or too short."""
        path = self._path_in(chunk.epoch)
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            if len(data := os.pread(file.fileno(), chunk.length, chunk.file_offset)) == chunk.length:
                return data
        remedy = "Copy that file from the server that led then" if chunk.epoch else "Restore that file"
        raise TaskyardError(f"the output of job {self._job} is missing from {path}. {remedy}, or run the job again.")
