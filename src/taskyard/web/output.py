"""The end of a job's output as a terminal would show it, for the job's page and for `top`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from taskyard.model.api import AttemptView, JobView, OutputPage, OutputQuery, Piece, TaskView, WorkerView
from taskyard.model.reporting.output_files import describe_files
from taskyard.web.calling import Api

if TYPE_CHECKING:
    from taskyard.web.emulator import Emulator

MOST_LINES = 200
CUT = "Earlier output is not shown."
_MOST_CHARACTERS = 40_000
# How many lines and bytes to read from the end, tried in turn. A progress bar takes many of both to show one line.
_DEPTHS = [(MOST_LINES, 2**16), (16 * MOST_LINES, 2**19), (256 * MOST_LINES, 2**22)]
_MOST_NEW_BYTES = 2**16  # if more have come since the last look, it is quicker to begin at the end again
_EMULATION_SECONDS = 2.0  # of CPU time for each depth, whatever a task has printed
_SLICE_BYTES = 1024
_MOST_KEPT_CHARACTERS = 3 * _MOST_CHARACTERS  # between two looks, since an emulator needs many bytes for each

Fetch = Callable[[OutputQuery], Awaitable[OutputPage]]


class Line(NamedTuple):
    """One line that the task with this index wrote to stdout or stderr."""

    task: int
    stream: str
    text: str


class Shown(NamedTuple):
    """The last lines of some output."""

    lines: list[Line]
    is_cut: bool  # there is earlier output


class _Terminals:
    """A terminal for each stream of each task, so that no progress bar draws over another stream's lines."""

    def __init__(self, *, is_cut: bool) -> None:
        self._emulators: dict[tuple[int, int, str], Emulator] = {}  # by task, attempt and stream; the latest last
        self._pieces = 0  # how many it has been fed, which orders the lines of different terminals
        self._is_cut = is_cut
        self.shown = Shown([], is_cut)
        self.is_full = False  # earlier output could add nothing to `shown`
        self.characters = 0  # how many the terminals hold

    def feed(self, pieces: list[Piece]) -> bool:
        """Write pieces to their terminals, and update `shown`. Return False if that takes too long to finish."""
        from taskyard.web.emulator import Emulator

        deadline = time.thread_time() + _EMULATION_SECONDS
        for piece in pieces:
            key = piece.index, piece.attempt, piece.stream
            known = self._emulators.pop(key, None)
            emulator = self._emulators[key] = known or Emulator(MOST_LINES)
            self._pieces += 1
            for start in range(0, len(piece.data), _SLICE_BYTES):
                if time.thread_time() > deadline:
                    return False
                emulator.feed(piece.data[start : start + _SLICE_BYTES], self._pieces)
            if len(self._emulators) > MOST_LINES:
                del self._emulators[next(iter(self._emulators))]
                self._is_cut = True
        self._show()
        return True

    def _show(self) -> None:
        """Merge the terminals' lines by when they were last written, and keep as many of the last as may be shown."""
        stamped = [
            (stamp, Line(task, stream, text))
            for (task, _, stream), emulator in self._emulators.items()
            for stamp, text in emulator.lines()
        ]
        self.characters = sum(len(line.text) + 1 for _, line in stamped)
        lines = [line for _, line in sorted(stamped, key=lambda each: each[0])][-MOST_LINES:]
        characters = sum(len(line.text) for line in lines)
        while characters > _MOST_CHARACTERS:
            characters -= len(lines.pop(0).text)
        self.is_full = len(lines) < len(stamped) or len(lines) == MOST_LINES
        has_dropped = len(lines) < len(stamped) or any(each.has_dropped for each in self._emulators.values())
        self.shown = Shown(lines, self._is_cut or has_dropped)

    def is_rerun(self, piece: Piece) -> bool:
        """Whether a piece comes from a later attempt of a task than one whose lines are here."""
        return any(task == piece.index and attempt < piece.attempt for task, attempt, _ in self._emulators)


class Tail:
    """Follows the end of some output. After the first look, it reads only what is new."""

    def __init__(self, query: OutputQuery) -> None:
        self._query = replace(query, order="written")
        self._terminals: _Terminals | None = None
        self._cursor = ""  # after what the terminals have been fed
        self._lock = asyncio.Lock()

    async def look(self, fetch: Fetch) -> Shown:
        """Return the last lines as they are now."""
        async with self._lock:
            terminals, self._terminals = self._terminals, None  # so that a look which fails halfway is not built on
            if terminals is None or not await self._catch_up(fetch, terminals):
                terminals = await self._begin(fetch)
            self._terminals = terminals if terminals.characters <= _MOST_KEPT_CHARACTERS else None
            return terminals.shown

    async def _catch_up(self, fetch: Fetch, terminals: _Terminals) -> bool:
        """Feed the terminals what is new. Return False if it is better to begin again."""
        page = await fetch(replace(self._query, cursor=self._cursor))
        if page.more or sum(len(each.data) for each in page.pieces) > _MOST_NEW_BYTES:
            return False
        if any(map(terminals.is_rerun, page.pieces)):
            return False
        self._cursor = page.cursor
        return not page.pieces or await asyncio.to_thread(terminals.feed, page.pieces)

    async def _begin(self, fetch: Fetch) -> _Terminals:
        """Read ever further back from the end, until there are enough lines, or no more can be afforded."""
        best = _Terminals(is_cut=True)
        for depth, (lines, most_bytes) in enumerate(_DEPTHS):
            page = await fetch(replace(self._query, tail=lines, tail_bytes=most_bytes))
            terminals, pieces, is_cut = _Terminals(is_cut=page.skipped), page.pieces, page.skipped
            while page.more and sum(len(each.data) for each in pieces) < most_bytes:
                page = await fetch(replace(self._query, cursor=page.cursor))
                pieces += page.pieces
            is_fed = await asyncio.to_thread(terminals.feed, pieces)
            if is_fed:
                best = terminals
            if is_fed or not depth:
                self._cursor = page.cursor
            if not (is_fed and is_cut) or terminals.is_full:
                break
        return best


async def files(api: Api, job: JobView, task: TaskView | None, attempt: AttemptView | None = None) -> list[str]:
    """Say which files the output of a job or task goes to, if any. By default they are those of the latest attempt."""
    if not (job.spec and (job.spec.output or job.spec.error)):
        return []
    attempt = attempt or (task.attempts[-1] if task and task.attempts else None)
    workers = await api.get("/workers", list[WorkerView]) if attempt else []
    return describe_files(job, task.index if task else None, attempt, workers)
