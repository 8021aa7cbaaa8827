"""A runner's file of results, read as the ends of attempts."""

import os
from contextlib import suppress

from taskyard import pickling
from taskyard.model.states import Cause
from taskyard.model.wire import STDERR, STDOUT, Ended, Key
from taskyard.pickling import RECORD
from taskyard.worker.spool import path_of

_EMPTY_AT_BYTES = 256 * 1024
LOAD: Key = (-1, -1)  # under this key a replica records why it could not load


def results_path(spool: str, runner: Key) -> str:
    return f"{spool}/{runner[0]}.{runner[1]}.results"


def _live_path(spool: str, runner: Key, stream: int) -> str:
    return f"{spool}/{runner[0]}.{runner[1]}.live{stream}"


def keep_output(spool: str, runner: Key, call: Key) -> None:
    """What the runner has written for its present call becomes that call's spool file."""
    for stream in (STDOUT, STDERR):
        with suppress(OSError):
            if os.stat(_live_path(spool, runner, stream)).st_size:
                os.link(_live_path(spool, runner, stream), path_of(spool, call, stream))


def delete_files(spool: str, runner: Key) -> None:
    for path in (results_path(spool, runner), _live_path(spool, runner, STDOUT), _live_path(spool, runner, STDERR)):
        with suppress(FileNotFoundError):
            os.unlink(path)


def end_of_results(path: str) -> int:
    """Of a free runner. The file is emptied only now and then, since that costs more than a small call."""
    with suppress(FileNotFoundError):
        if (size := os.stat(path).st_size) < _EMPTY_AT_BYTES:
            return size
        os.truncate(path, 0)
    return 0


def read_ends(path: str, first: Key, started_at: float, ended_at: float, offset: int = 0) -> list[Ended]:
    """Of the calls from `first` on that have finished. Neighbours that returned a small value in silence share one."""
    data = b""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        data = file.readall()
    ends: list[Ended] = []
    at, position, run = 0, first[1], None
    while at + RECORD.size <= len(data):
        assignment, recorded, seconds, out, err, length = RECORD.unpack_from(data, at)
        at += RECORD.size + length
        if not 0 < length <= at <= len(data):
            break
        if (assignment, recorded) != (first[0], position):  # of an earlier batch
            continue
        value = data[at - length : at]
        plain = value[:1] == pickling.RETURNED and not (out or err)
        if plain and run:
            run.count += 1
            run.values.append(value)
        else:
            ends.append(_end((assignment, position), value, (out, err), started_at, ended_at))
            run = ends[-1] if plain else None
        ends[-1].seconds += seconds
        position += 1
    return ends


def _end(key: Key, value: bytes, output_bytes: tuple[int, int], started_at: float, ended_at: float) -> Ended:
    raised = value[:1] in (pickling.RAISED, pickling.RAISED_BLOB)
    large = value[:1] in (pickling.RETURNED_BLOB, pickling.RAISED_BLOB)
    return Ended(
        key,
        Cause.EXITED,
        started_at,
        ended_at,
        exit_code=int(raised),
        detail=pickling.error_summary(value) if raised else "",
        output_bytes=output_bytes,
        values=[value],
        blobs=[value[-pickling.NAME_BYTES :].decode()] if large else [],
    )
