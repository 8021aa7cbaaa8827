"""Calls that carry real values, as every contestant runs them. Each result is read in full, and checked."""

import re
import time
from collections.abc import Callable
from itertools import count as counter
from pathlib import Path
from typing import Any

import numpy

from benchmarks.measuring import expect
from benchmarks.peers.ways import Calls

_COLUMNS = 10
_serials = counter(1)  # no two values of a run are equal, so that no contestant can take one for another
_Round = tuple[Callable[[], list[float]], list[float]]  # the work to time, and what it must return


def make(kind: str, size: int, serial: int) -> Any:
    """Return a value of this kind and size in bytes, for which `read` returns `serial`."""
    if kind == "bytes":
        return serial.to_bytes(8).ljust(size, b"\1")
    array = numpy.full(size // 8, float(serial))
    if kind == "frame":
        import pandas

        return pandas.DataFrame(array.reshape(_COLUMNS, -1).T, columns=list("abcdefghij"), copy=False)
    if kind == "tensor":
        import torch

        return torch.from_numpy(array)
    return array


def read(value: Any) -> float:
    """Go through all of a value, and return the number that it was made from."""
    if isinstance(value, bytes):
        return int.from_bytes(value[:8]) if value.find(b"\0", 8) < 0 else -1
    array = numpy.asarray(value)
    return float(array.sum()) / array.size


def echo(value: Any) -> Any:
    return value


def double(array: Any) -> Any:
    return 2 * array


def add(left: int, right: int) -> int:
    return left + right


def _read_all(calls: Calls, futures: list[Any]) -> list[float]:
    """Read each result in turn, and let go of it."""
    futures.reverse()
    return [read(calls.result(futures.pop())) for _ in range(len(futures))]


def _echoes(calls: Calls, serials: list[int], kind: str, size: int) -> _Round:
    values = [make(kind, size, serial) for serial in serials]
    return lambda: _read_all(calls, [calls.submit(echo, value) for value in values]), [*serials]


def _arguments(calls: Calls, serials: list[int], kind: str, size: int) -> _Round:
    values = [make(kind, size, serial) for serial in serials]
    return lambda: list(map(calls.result, [calls.submit(read, value) for value in values])), [*serials]


def _results(calls: Calls, serials: list[int], kind: str, size: int) -> _Round:
    return lambda: _read_all(calls, [calls.submit(make, kind, size, serial) for serial in serials]), [*serials]


def _passed(calls: Calls, future: Any) -> Any:
    """Return what a later call gets as its argument: the future, or its value where futures cannot be passed."""
    return future if calls.takes_futures else calls.result(future)


def _pipelines(calls: Calls, serials: list[int], kind: str, size: int) -> _Round:
    def work() -> list[float]:
        submit = calls.submit
        if calls.takes_futures:
            futures = [submit(read, submit(double, submit(make, kind, size, serial))) for serial in serials]
        else:  # stage by stage, since waiting for each value in turn would leave a slot idle
            futures = [submit(make, kind, size, serial) for serial in serials]
            for stage in (double, read):
                futures = [submit(stage, calls.result(future)) for future in futures]
        return list(map(calls.result, futures))

    return work, [2 * serial for serial in serials]


def _tree(calls: Calls, serials: list[int], kind: str, size: int) -> _Round:
    def work() -> list[float]:
        level = [calls.submit(add, *serials[at : at + 2]) for at in range(0, len(serials), 2)]
        while len(level) > 1:
            inputs = [_passed(calls, future) for future in level]
            level = [calls.submit(add, *inputs[at : at + 2]) for at in range(0, len(inputs), 2)]
        return [calls.result(level[0])]

    return work, [sum(serials)]


_SHAPES = {"echo": _echoes, "arguments": _arguments, "results": _results, "pipeline": _pipelines, "tree": _tree}


def round_of(calls: Calls, work: str, count: int) -> _Round:
    """Prepare a work that is named as `SHAPE:KIND:BYTES`, with this many values. A tree's count is a power of two."""
    shape, kind, size = work.split(":")
    return _SHAPES[shape](calls, [next(_serials) for _ in range(count)], kind, int(size))


def seconds_of(calls: Calls, work: str, count: int) -> float:
    """Time one round of a work, and check its results."""
    run, wanted = round_of(calls, work, count)
    began = time.perf_counter()
    found = run()
    seconds = time.perf_counter() - began
    expect(found == wanted, True, f"the values are right ({str(found)[:80]})")
    return seconds


def peak_megabytes() -> float:
    """Return the most memory that this process has had resident, mapped files included."""
    return int(re.findall(r"^VmHWM:\s+(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)[0]) * 1024 / 1e6
