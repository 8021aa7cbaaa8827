"""What a worker has started and what has ended, one JSON line each, for the agent that comes after a crash.

A start is written before the launch, so an attempt that the journal lacks never began. Appends are not synced, so that
holds only within one boot, and only while no line before the last is damaged: `whole` says whether it holds.
"""

import os
from collections.abc import Callable
from contextlib import suppress

import msgspec

from taskyard.model.messages.wire import Ended, Key
from taskyard.system.home import private, replace_file
from taskyard.worker.disk.brief_output import Brief

MARKER_VARIABLE = b"TASKYARD_ATTEMPT_ID"  # in a task's environment: its journal's id and its key
_COMPACT_AT_BYTES = 1024 * 1024
_ANNEX = ".annex"  # unlike the journal it is never replaced, so a keeper can open it before it gives up root


class Header(msgspec.Struct, tag="journal"):
    """The journal's first line."""

    id: str  # random; the server knows the worker by it
    boot_id: str  # of the boot in which it was written
    whole: bool  # whether an attempt that the journal lacks certainly never began
    store_id: str | None = None  # of the store that its attempts belong to


class Start(msgspec.Struct, tag="start", omit_defaults=True):
    """A line that says that an attempt, a batch of calls or a runner is about to start."""

    key: Key
    at: float  # Unix seconds
    pid: int | None = None  # in a second line, once the task has run for a moment
    start_ticks: int | None = None  # that process's start time, which tells it from a later one with its id
    count: int = 1  # of a batch of calls; 0 takes back a start of which none began
    runner: Key | None = None  # whose file of results tells how far the batch came
    uid: int | None = None  # of its keeper, if that is not the worker's own


class End(msgspec.Struct, tag="end", omit_defaults=True):
    """A line that says how an attempt ended."""

    end: Ended
    brief: Brief | None = None  # all of its output, if that is not in the spool


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Header | Start | End).decode


class Journal:
    """The journal's content in memory, and its file. Changes reach the file at the next `write`."""

    def __init__(self, path: str, boot_id: str) -> None:
        self._path = path
        self._descriptor: int | None = None  # None while the file needs rewriting
        self._size = self._compacted_size = 0  # of the file in bytes: now, and after the last rewrite
        self._unwritten: list[bytes] = []  # lines for the next `write`
        self.problem = ""  # why the last write failed, if one has
        self.starts: dict[Key, Start] = {}  # of the attempts whose result the server has not committed
        self.ends: dict[Key, Ended] = {}  # of those among them that have ended
        self.briefs: dict[Key, Brief] = {}  # the output of those that have no spool files
        self._expected: set[Key] = set()  # the starts that are in no file unless a keeper has written them
        self.header = Header(os.urandom(16).hex(), boot_id, whole=True)
        self._read()
        self.same_boot = self.header.boot_id == boot_id  # whether the earlier agent's processes may still exist
        self.header.whole &= self.same_boot
        self.header.boot_id = boot_id

    def _read(self) -> None:
        """Load the journal, and then what keepers have added in the annex."""
        self._read_file(self._path, self._enter)
        self._read_file(self._path + _ANNEX, self.expect)

    def _read_file(self, path: str, enter: Callable[[Start], None]) -> None:
        """Load one file's lines, passing each start to `enter`. A damaged line clears `whole`."""
        lines: list[bytes] = []
        with suppress(FileNotFoundError), open(path, "rb") as file:
            lines = file.read().split(b"\n")[:-1]  # less a torn end
        damaged = False
        for line in lines:
            try:
                record = _decode(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                damaged = True
                continue
            if isinstance(record, Header):
                self.header = record
            elif isinstance(record, Start):
                enter(record)
            elif record.end.key in self.starts and record.end.key not in self.ends:
                self._enter_end(record)
        self.header.whole &= not damaged

    def _enter(self, start: Start) -> None:
        """Apply a start in memory. One with a count of 0 removes the attempt."""
        self.starts[start.key] = start
        self._expected.discard(start.key)
        if not start.count:
            del self.starts[start.key]

    def _enter_end(self, record: End) -> None:
        """Apply an end in memory."""
        self.ends[record.end.key] = record.end
        if record.brief:
            self.briefs[record.end.key] = record.brief

    def expect(self, start: Start) -> None:
        """Remember a start that a keeper will write to the annex itself, if the attempt does begin.

        A rewrite empties the annex, and so must include this start. The attempt would then count as begun even if it
        never does, so a rewrite is put off while any start is expected.
        """
        self.starts.setdefault(start.key, start)
        self._expected.add(start.key)

    @property
    def is_overgrown(self) -> bool:
        """Whether the file is to be rewritten as soon as no start is expected."""
        return self._size > _COMPACT_AT_BYTES + 2 * self._compacted_size

    def note_start(self, start: Start) -> None:
        """Record a start, to be written by the next `write`."""
        self._enter(start)
        self._unwritten.append(_encode(start))

    def note_end(self, end: Ended, brief: Brief | None = None) -> None:
        """Record an end, with any output that is not in the spool, to be written by the next `write`."""
        self._enter_end(record := End(end, brief))
        self._unwritten.append(_encode(record))

    def drop(self, key: Key) -> None:
        """Forget an attempt.

        Its lines stay until the next rewrite, which is safe since the server ignores a repeated result.
        """
        self.starts.pop(key, None)
        self.ends.pop(key, None)
        self.briefs.pop(key, None)
        self._expected.discard(key)

    def set_header(self, *, store_id: str, whole: bool) -> None:
        """Change the header, and rewrite the file if it differs."""
        if (store_id, whole) != (self.header.store_id, self.header.whole):
            self.header.store_id, self.header.whole = store_id, whole
            self.close()
            self.write()

    def write(self) -> bool:
        """Append the new lines, or rewrite the file if that is due. Return False if the disk refused.

        After a refusal nothing may be launched, and the next call tries again.
        """
        data = b"\n".join([*self._unwritten, b""])
        self._unwritten.clear()
        try:
            if self._descriptor is None or self._is_rewrite_due():
                self._rewrite()
            elif data and os.write(self._descriptor, data) < len(data):
                raise OSError("the disk is full")
            else:
                self._size += len(data)
        except OSError as error:
            self.close()
            self.problem = error.strerror or str(error)
            return False
        return True

    def _is_rewrite_due(self) -> bool:
        """Whether to rewrite the file now. It does not wait for ever, since a keeper may be frozen."""
        has_waited_enough = self._size > 2 * _COMPACT_AT_BYTES + 2 * self._compacted_size
        return self.is_overgrown and (has_waited_enough or not self._expected)

    def _rewrite(self) -> None:
        """Replace the file with only what is still needed, and empty the annex."""
        ends = (End(end, self.briefs.get(key)) for key, end in self.ends.items())
        records = [self.header, *self.starts.values(), *ends]
        content = b"".join(_encode(record) + b"\n" for record in records)
        self.close()
        replace_file(self._path, content)
        with suppress(FileNotFoundError):
            os.truncate(self._path + _ANNEX, 0)
        self._descriptor = private(self._path, os.O_WRONLY | os.O_APPEND)
        self._size = self._compacted_size = len(content)
        self._expected.clear()

    def close(self) -> None:
        """Close the file, which makes the next `write` rewrite it."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Annex:
    """The file beside the journal to which keepers append: successors' starts, and ends that the agent may lack."""

    def __init__(self, journal_path: str) -> None:
        self._path = journal_path + _ANNEX
        self._descriptor: int | None = None

    def open(self) -> int:
        """Return the file's descriptor, opening it on first use."""
        if self._descriptor is None:
            self._descriptor = private(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        return self._descriptor

    def add(self, *records: Start | End) -> bool:
        """Append these records. Return False if the disk refused."""
        data = b"".join([_encode(record) + b"\n" for record in records])
        try:
            return os.write(self.open(), data) == len(data)
        except OSError:
            return False
