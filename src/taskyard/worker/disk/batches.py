"""A runner's file of results, read as the ends of attempts.

A call can write anything there, so reading stops at the first record that no runner would have made.
"""

import os
import re
from contextlib import suppress

from taskyard import pickling
from taskyard.model.states import Cause
from taskyard.model.wire import STDERR, STDOUT, Ended, Key
from taskyard.pickling import NAME_BYTES, RECORD
from taskyard.worker.disk.account_dirs import AccountDir
from taskyard.worker.disk.spool import path_of

_EMPTY_AT_BYTES = 256 * 1024
_MOST_VALUE_BYTES = pickling.LARGE_BYTES + 4096  # with an error's summary
_MOST_SECONDS, _MOST_OUTPUT_BYTES = 1e9, 2**50
_BLOB_KINDS = (pickling.RETURNED_BLOB, pickling.RAISED_BLOB)
LOAD: Key = (-1, -1)  # under this key a replica records why it could not load


def _results_path(account_dir: AccountDir, runner: Key) -> str:
    return f"{account_dir.spool}/{runner[0]}.{runner[1]}.results"


def _live_path(account_dir: AccountDir, runner: Key, stream: int) -> str:
    return f"{account_dir.spool}/{runner[0]}.{runner[1]}.live{stream}"


def keep_output(account_dir: AccountDir, runner: Key, call: Key) -> None:
    """What the runner has written for its present call becomes that call's spool file."""
    for stream in (STDOUT, STDERR):
        with suppress(OSError):
            if os.lstat(live := _live_path(account_dir, runner, stream)).st_size:
                account_dir.link(live, path_of(account_dir.workers_spool, call, stream))


def delete_files(account_dir: AccountDir, runner: Key) -> None:
    for path in (
        _results_path(account_dir, runner),
        _live_path(account_dir, runner, STDOUT),
        _live_path(account_dir, runner, STDERR),
    ):
        with suppress(OSError):
            os.unlink(path)


class ResultsFile:
    """It stays open, since opening it costs as much as a small call."""

    def __init__(self, account_dir: AccountDir, runner: Key) -> None:
        self._account_dir, self._path = account_dir, _results_path(account_dir, runner)
        self._descriptor: int | None = None

    def _opened(self) -> int:
        if self._descriptor is None:
            with self._account_dir.opened(self._path, os.O_RDWR) as descriptor:
                self._descriptor = os.dup(descriptor)
        return self._descriptor

    def end(self) -> int:
        """Of a free runner's. It is emptied only now and then, which is costly too."""
        with suppress(OSError):
            if (size := os.lseek(self._opened(), 0, os.SEEK_END)) < _EMPTY_AT_BYTES:
                return size
            os.ftruncate(self._opened(), 0)
        return 0

    def read_ends(self, first: Key, count: int, times: tuple[float, float], offset: int = 0) -> list[Ended]:
        """Of `count` calls, those that have finished."""
        data, most_bytes = b"", _EMPTY_AT_BYTES + count * (RECORD.size + _MOST_VALUE_BYTES)
        with suppress(OSError):
            size = os.lseek(file := self._opened(), 0, os.SEEK_END)
            data = os.pread(file, min(max(size - offset, 0), most_bytes), offset)
        return _ends_in(data, self._account_dir, first, count, times)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _ends_in(data: bytes, account_dir: AccountDir, first: Key, count: int, times: tuple[float, float]) -> list[Ended]:
    """Neighbours that returned a small value in silence share one."""
    ends: list[Ended] = []
    at, position, stop, run = 0, first[1], first[1] + count, None
    while at + RECORD.size <= len(data) and position < stop:
        assignment, recorded, seconds, out, err, length = RECORD.unpack_from(data, at)
        at += RECORD.size + length
        if not (0 < length <= _MOST_VALUE_BYTES and at <= len(data) and 0 <= seconds < _MOST_SECONDS):
            break
        if (assignment, recorded) != (first[0], position):  # of an earlier batch
            continue
        value = data[at - length : at]
        plain = value[:1] == pickling.RETURNED and not (out or err)
        if plain and run:
            run.count += 1
            run.values.append(value)
        elif end := _end(account_dir, (assignment, position), value, (out, err), times):
            ends.append(end)
            run = end if plain else None
        else:
            break
        ends[-1].seconds += seconds
        position += 1
    return ends


def _end(
    account_dir: AccountDir, key: Key, value: bytes, output_bytes: tuple[int, int], times: tuple[float, float]
) -> Ended | None:
    raised, blobs = value[:1] in (pickling.RAISED, pickling.RAISED_BLOB), []
    if not all(0 <= size < _MOST_OUTPUT_BYTES for size in output_bytes):
        return None
    if value[:1] in _BLOB_KINDS:
        if not re.fullmatch(b"[0-9a-f]{%d}" % NAME_BYTES, name := value[-NAME_BYTES:]):
            return None
        blobs = [account_dir.collect_value(name.decode())]
        value = value[:-NAME_BYTES] + blobs[0].encode()
    if output_bytes != (0, 0):
        account_dir.collect_output(key)
    detail = pickling.error_summary(value) if raised else ""
    return Ended(
        key, Cause.EXITED, *times, int(raised), detail=detail, output_bytes=output_bytes, values=[value], blobs=blobs
    )
