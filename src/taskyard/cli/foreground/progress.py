"""Show a progress bar on the terminal, and keep it out of the way of the job's output."""

import os
import select
import stat
import sys
import time
from collections import Counter
from itertools import groupby
from math import inf
from operator import attrgetter

from taskyard.cli import terminal
from taskyard.cli.describing import why_lines
from taskyard.cli.foreground.tagging import Tagger
from taskyard.client import Client
from taskyard.model.api import Piece, Progress
from taskyard.model.reasons import Code
from taskyard.model.reporting import describing
from taskyard.model.states import State
from taskyard.model.units import format_duration
from taskyard.system import pipes

_FIRST_DRAW_SECONDS = 0.2
_REDRAW_SECONDS = 0.1
_EXPLAIN_AFTER_SECONDS = 1.0
# The pause before the server is asked again why a job waits. It is twice as long as the job had waited by then.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 600.0
_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.25, 1.0  # of the bar, which shows whole seconds
_JOINED_BYTES = 64 * 1024  # smaller pieces are written together
_LARGE_PIPE_BYTES = 1024 * 1024  # for a flood, so that its reader is woken less often
_IN_THE_BAR = frozenset({State.SUCCEEDED, State.WAITING})


class Display:
    """Writes a job's output, a progress bar, and the reasons why the job waits."""

    def __init__(self, client: Client, *, bar: bool, tagger: Tagger | None = None) -> None:
        self._client, self._tagger = client, tagger
        self._bar = bar and terminal.can_redraw()
        self._began = self._changed_at = self._drawn_at = time.monotonic()
        self._drawn = False  # the bar is on the screen
        self._mid_line = False  # the output so far does not end in a newline
        self._counts: dict[State, int] = {}
        self._first_done: tuple[float, int] | None = None  # when work was first seen, and how many tasks were done then
        self._asked_at = 0.0  # when the server was last asked why the job waits
        self.written_bytes: Counter[int] = Counter()  # of output and messages, by descriptor
        self.told: set[Code] | None = None  # the reasons that the user has been given

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Erase the progress bar."""
        if self._drawn:
            self._drawn = False
            write_all(b"\r\x1b[K")

    def pass_echo(self) -> None:
        """Move to a clean line, after the terminal has echoed ^C."""
        if self._drawn:
            self.clear()
        elif os.isatty(2):
            write_all(b"\n")

    def write(self, pieces: list[Piece], *, all_to_stdout: bool = False) -> None:
        """Write pieces of output, each to the stream that the task wrote it to."""
        if tagger := self._tagger:
            pieces = [lines for piece in pieces for lines in tagger.lines(piece)]
        self._write_pieces(pieces, all_to_stdout)

    def end_lines(self, *, all_to_stdout: bool = False) -> None:
        """Write the unfinished lines that were held back for their tags."""
        if self._tagger:
            self._write_pieces(self._tagger.rest(), all_to_stdout)

    def _write_pieces(self, pieces: list[Piece], all_to_stdout: bool) -> None:
        for name, group in groupby(pieces, key=attrgetter("stream")):
            stream = sys.stdout if name == "stdout" or all_to_stdout else sys.stderr
            parts = [piece.data for piece in group]
            for data in [b"".join(parts)] if sum(map(len, parts)) < _JOINED_BYTES * len(parts) else parts:
                if data and self._bar and stream.isatty():
                    self.clear()
                    self._mid_line = not data.endswith(b"\n")
                write_all(data, stream.fileno())
                self.written_bytes[stream.fileno()] += len(data)

    def tell(self, text: str) -> None:
        """Write sentences to stderr, in place of the bar."""
        self.clear()
        lines = "".join(f"{terminal.folded(line, 2)}\n" for line in text.split("\n"))
        data = lines.encode(sys.stderr.encoding, "backslashreplace")
        write_all(data, sys.stderr.fileno())
        self.written_bytes[sys.stderr.fileno()] += len(data)

    def update(self, progress: Progress) -> None:
        """Redraw the bar if that is due, and explain the wait if nothing has run for a while."""
        now = time.monotonic()
        if progress.counts != self._counts:
            self._counts, self._changed_at = progress.counts, now
        if progress.finished:
            return
        if now >= self._explain_at():
            self._asked_at = now
            self._explain(progress.jobs)
        due = not self._drawn or now - self._drawn_at > _REDRAW_SECONDS
        if self._bar and due and now - self._began > _FIRST_DRAW_SECONDS and not _in_background():
            line = terminal.fit(self._line(now), (terminal.columns_of(2) or 80) - 1)
            write_all(b"\n" * self._mid_line + b"\r" + line.encode(sys.stderr.encoding, "replace") + b"\x1b[K")
            self._drawn, self._mid_line, self._drawn_at = True, False, now

    def due_at(self) -> float:
        """Return the monotonic time at which to call `update` again, if the progress has not changed by then."""
        if not self._bar:
            return self._explain_at()
        now = time.monotonic()
        return now + (_BUSY_TICK_SECONDS if now - self._changed_at < _IDLE_TICK_SECONDS else _IDLE_TICK_SECONDS)

    def _explain_at(self) -> float:
        """Return when to ask next why the job waits."""
        if State.RUNNING in self._counts:
            return inf
        pause = min(max(2 * (self._asked_at - self._changed_at), _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return max(self._changed_at + _EXPLAIN_AFTER_SECONDS, self._asked_at + pause)

    def _explain(self, jobs: list[int]) -> None:
        """Print why the first waiting job waits, unless the user has been given the same reasons."""
        answers = (self._client.why(job, forecast=False) for job in jobs[:20])
        why = next((why for why in answers if why.waiting), None)
        codes = {reason.code for reason in why.reasons} - {Code.STARTING} if why else set()
        if why and codes and codes != self.told:
            self.told = codes
            if (with_forecast := self._client.why(why.id)).waiting:
                self.tell("\n".join(why_lines(with_forecast)))

    def _line(self, now: float) -> str:
        """Return the bar with its counts, the elapsed time and an estimate of the time left."""
        done, total = describing.done(self._counts), sum(self._counts.values())
        line = f"{terminal.bar(done, total)} {done:,}/{total:,}  {_whole_seconds(now - self._began)}"
        self._first_done = self._first_done or ((now, done) if done or State.RUNNING in self._counts else None)
        if self._first_done and done > self._first_done[1] and now - self._first_done[0] > 1:
            seconds_each = (now - self._first_done[0]) / (done - self._first_done[1])
            line += f", {_whole_seconds((total - done) * seconds_each)} left"
        others = {state: n for state, n in self._counts.items() if state not in _IN_THE_BAR}
        return f"{line}  {describing.describe_counts(others)}".rstrip()


def _whole_seconds(seconds: float) -> str:
    return format_duration(round(seconds))


def _in_background() -> bool:
    """Return whether the shell is running this command as a background job."""
    try:
        return os.tcgetpgrp(2) != os.getpgrp()
    except OSError:  # it is not this session's terminal
        return False


def write_all(data: bytes, descriptor: int = 2) -> None:
    """Write all of the data. Ctrl-Z cuts a write short, and another program may have made the file non-blocking."""
    if len(data) >= _LARGE_PIPE_BYTES and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        pipes.enlarge(descriptor, _LARGE_PIPE_BYTES)
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
