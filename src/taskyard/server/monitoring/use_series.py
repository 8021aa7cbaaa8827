"""One job's use over time, in a fixed amount of memory however long the job runs."""

from array import array

import msgspec
from msgspec.structs import astuple

from taskyard.model.reporting.use import Asked, Use, UseHistory, UsePoint

FIRST_STEP_SECONDS = 4.0
MOST_STEPS = 240
_UNKNOWN = -1.0
# A step is a row of numbers: how many measurements it holds, the fields of `Use`, and those of `Asked`.
_WIDTH = 9
_PEAKS = (2, 4)  # the columns of used memory; all others are means
_EMPTY = (0.0, *[_UNKNOWN] * (_WIDTH - 1))


class _Stored(msgspec.Struct, array_like=True):
    """The saved form of a `Series`."""

    start: float
    step_seconds: float
    rows: list[float]


class Series:
    """Measurements in equal steps of time. When there are too many, each two neighbours become one."""

    def __init__(self, start: float) -> None:
        self._start = start  # when the first step begins, in Unix seconds
        self.step_seconds = FIRST_STEP_SECONDS
        self._rows = array("f")  # one after another

    def __len__(self) -> int:
        return len(self._rows) // _WIDTH

    def add(self, at: float, use: Use, asked: Asked) -> None:
        """Add a measurement. One from before the last step, as after a change of the clock, goes into that step."""
        while at - self._start >= MOST_STEPS * self.step_seconds:
            self._double_step()
        step = max(int((at - self._start) // self.step_seconds), len(self) - 1, 0)
        self._rows.extend(_EMPTY * (step + 1 - len(self)))
        row = [1, *(_UNKNOWN if value is None else value for value in astuple(use)), *astuple(asked)]
        self._rows[-_WIDTH:] = array("f", _merged(self._row(step), row))

    def _row(self, step: int) -> list[float]:
        return list(self._rows[step * _WIDTH : (step + 1) * _WIDTH] or _EMPTY)

    def _double_step(self) -> None:
        pairs = (_merged(self._row(step), self._row(step + 1)) for step in range(0, len(self), 2))
        self._rows = array("f", [value for row in pairs for value in row])
        self.step_seconds *= 2

    def history(self) -> UseHistory:
        """Return the steps that have a measurement, as the API gives them."""
        points = []
        for step in range(len(self)):
            count, *used, cpus, mem_bytes, gpus, gpu_mem_bytes = self._row(step)
            if count:
                known = [None if value < 0 else round(value, 3) for value in used]
                use = Use(known[0], _whole(known[1]), known[2], _whole(known[3]))
                asked = Asked(round(cpus, 3), int(mem_bytes), round(gpus, 3), int(gpu_mem_bytes))
                points.append(UsePoint(at=self._start + step * self.step_seconds, usage=use, asked=asked))
        return UseHistory(self.step_seconds, points)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(_Stored(self._start, self.step_seconds, self._rows.tolist()))

    @classmethod
    def decode(cls, data: bytes) -> "Series":
        """Return the series that `encode` has saved."""
        stored = msgspec.msgpack.decode(data, type=_Stored)
        series = cls(stored.start)
        series.step_seconds, series._rows = stored.step_seconds, array("f", stored.rows)
        return series


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def _merged(first: list[float], second: list[float]) -> list[float]:
    """Return the row that stands for the measurements of two rows."""
    row = [first[0] + second[0]]
    for column in range(1, _WIDTH):
        one, other = first[column], second[column]
        if column in _PEAKS or min(one, other) < 0:
            row.append(max(one, other))
        else:
            row.append((one * first[0] + other * second[0]) / row[0])
    return row
