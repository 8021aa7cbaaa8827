"""Read a runner's file of results, and turn its records into the ends of attempts.

A call can write anything there, so reading stops at the first record that no runner would have made.
"""

import errno
import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress

from taskyard import pickling
from taskyard.model.messages.wire import STDERR, STDOUT, Ended, Key
from taskyard.model.states import Cause
from taskyard.pickling import NAME_BYTES, RECORD
from taskyard.pickling.results import STORED, STORED_RESULT_BYTES, segment_path
from taskyard.worker.disk.account_dirs import AccountDir
from taskyard.worker.disk.spool import path_of

_EMPTY_AT_BYTES = 256 * 1024
_MOST_VALUE_BYTES = pickling.LARGE_BYTES + 4096  # with an error's summary
_MOST_SECONDS, _MOST_OUTPUT_BYTES = 1e9, 2**50
_BLOB_KINDS = (pickling.RETURNED_BLOB, pickling.RAISED_BLOB)
_is_blob_name = re.compile(b"[0-9a-f]{%d}" % NAME_BYTES).fullmatch
LOAD: Key = (-1, -1)  # under this key a replica records why it could not load


class ResultsUnreadable(Exception):
    """The agent cannot tell which calls have run, so it must restart and recover rather than run them twice.

    It is no OSError, since the event loop takes one of those for a broken connection, and only closes that.
    """


def _results_path(account_dir: AccountDir, runner: Key) -> str:
    return f"{account_dir.spool}/{runner[0]}.{runner[1]}.results"


def _live_path(account_dir: AccountDir, runner: Key, stream: int) -> str:
    """Return the file to which a runner's present call writes this stream."""
    return f"{account_dir.spool}/{runner[0]}.{runner[1]}.live{stream}"


def keep_output(account_dir: AccountDir, runner: Key, call: Key) -> None:
    """Link what the runner has written for its present call into the spool, as that call's output."""
    for stream in (STDOUT, STDERR):
        with suppress(OSError):
            if os.lstat(live := _live_path(account_dir, runner, stream)).st_size:
                account_dir.link(live, path_of(account_dir.workers_spool, call, stream))


def delete_files(account_dir: AccountDir, runner: Key) -> None:
    """Delete the results, the segments and the live output of a runner that has exited."""
    for path in (
        *glob.iglob(glob.escape(segment_path(account_dir.folder, "{}.{}".format(*runner), "")) + "*"),
        _results_path(account_dir, runner),
        _live_path(account_dir, runner, STDOUT),
        _live_path(account_dir, runner, STDERR),
    ):
        with suppress(OSError):
            os.unlink(path)


class ResultsFile:
    """The agent's view of the file to which a runner appends results.

    It stays open, since opening it costs as much as a small call.
    """

    def __init__(self, account_dir: AccountDir, runner: Key) -> None:
        self._account_dir, self._path = account_dir, _results_path(account_dir, runner)
        self._descriptor: int | None = None
        self._runner = "{}.{}".format(*runner)
        self._collected: set[str] = set()  # the paths of the segments that `read_ends` has linked
        self.syncs = True  # whether the results of the present batch must survive a power cut

    def _opened(self) -> int:
        """Return the file's descriptor, opening it on first use."""
        if self._descriptor is None:
            with self._account_dir.opened(self._path, os.O_RDWR) as descriptor:
                self._descriptor = os.dup(descriptor)
        return self._descriptor

    def end(self) -> int:
        """Return the offset at which an idle runner's next result will be written.

        A file that has grown large is emptied first. That is too costly to do for every batch.
        """
        try:
            if (size := os.lseek(self._opened(), 0, os.SEEK_END)) < _EMPTY_AT_BYTES:
                return size
            os.ftruncate(self._opened(), 0)
        except OSError as error:
            self._raise_if_our_fault(error)
        return 0

    def read_ends(self, first: Key, count: int, times: tuple[float, float], offset: int = 0) -> list[Ended]:
        """Return the ends of those calls that have finished, of the `count` that begin at `first`.

        `times` are the start and end times to give them, and `offset` is where their records begin.
        """
        data = b""
        most_bytes = _EMPTY_AT_BYTES + count * (RECORD.size + _MOST_VALUE_BYTES)
        try:
            file = self._opened()
            size = os.lseek(file, 0, os.SEEK_END)
            data = os.pread(file, min(max(size - offset, 0), most_bytes), offset)
        except OSError as error:
            self._raise_if_our_fault(error)
        return _ends_in(data, self._account_dir, first, count, times, self._collect)

    def _collect(self, segment: bytes, first: Key) -> str:
        """Take one of the runner's segments for the end that begins at `first`, and return its name for the server."""
        self._collected.add(path := segment_path(self._account_dir.folder, self._runner, segment.decode()))
        return self._account_dir.collect_segment(path, first, sync=self.syncs)

    def release_segments(self) -> None:
        """Delete the runner's own links to its segments, once the batch is over and its ends are in the journal."""
        while self._collected:
            with suppress(OSError):
                os.unlink(self._collected.pop())

    def _raise_if_our_fault(self, error: OSError) -> None:
        """Raise ResultsUnreadable if the agent or its disk has failed. A missing or untrusted file has no results."""
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):
            raise ResultsUnreadable(f"cannot read {self._path}: {error.strerror}") from error

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _ends_in(
    data: bytes,
    account_dir: AccountDir,
    first: Key,
    count: int,
    times: tuple[float, float],
    collect: Callable[[bytes, Key], str],
) -> list[Ended]:
    """Parse records of results into ends.

    Consecutive calls that returned and printed nothing share one, as long as it needs at most one segment.
    """
    ends: list[Ended] = []
    at = 0  # in `data`
    position, stop = first[1], first[1] + count
    run = None  # the last end, while further calls can be merged into it
    segment = b""  # the runner's name for the segment of the last end
    while at + RECORD.size <= len(data) and position < stop:
        assignment, recorded, seconds, out, err, length = RECORD.unpack_from(data, at)
        at += RECORD.size + length
        if not (0 < length <= _MOST_VALUE_BYTES and at <= len(data) and 0 <= seconds < _MOST_SECONDS):
            break
        if (assignment, recorded) != (first[0], position):  # of an earlier batch
            continue
        value = data[at - length : at]
        if is_stored := value[:1] == STORED:
            if length < STORED_RESULT_BYTES or not _is_blob_name(name := value[1 : 1 + NAME_BYTES]):
                break
            if name != segment:
                run, segment = None, name
        plain = (is_stored or value[:1] == pickling.RETURNED) and not (out or err)
        if plain and run:
            run.count += 1
            run.values.append(value)
        elif end := _end(account_dir, (assignment, position), value, (out, err), times):
            ends.append(end)
            run = end if plain else None
        else:
            break
        if is_stored:
            last = ends[-1]
            last.blobs = last.blobs or [collect(segment, last.key)]
            last.values[-1] = STORED + last.blobs[0].encode() + value[1 + NAME_BYTES :]
        ends[-1].seconds += seconds
        position += 1
    return ends


def _end(
    account_dir: AccountDir, key: Key, value: bytes, output_bytes: tuple[int, int], times: tuple[float, float]
) -> Ended | None:
    """Make the end of one call and collect its files, or return None if its record is not valid."""
    raised = value[:1] in (pickling.RAISED, pickling.RAISED_BLOB)
    blobs = []
    if not all(0 <= size < _MOST_OUTPUT_BYTES for size in output_bytes):
        return None
    if value[:1] in _BLOB_KINDS:
        if not _is_blob_name(name := value[-NAME_BYTES:]):
            return None
        blobs = [account_dir.collect_value(name.decode())]
        value = value[:-NAME_BYTES] + blobs[0].encode()
    if output_bytes != (0, 0):
        account_dir.collect_output(key)
    detail = pickling.error_summary(value) if raised else ""
    return Ended(
        key, Cause.EXITED, *times, int(raised), detail=detail, output_bytes=output_bytes, values=[value], blobs=blobs
    )
