"""Print a job's output as it comes, such that stdout ends up with only the latest attempt of each task.

A task may run again after some of its output has been printed. A file is then truncated and written again. In a pipe,
a new attempt that repeats the same bytes carries on where the old one stopped. Otherwise the caller is told, and fails.
"""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from math import inf
from typing import Literal

from msgspec.structs import replace

from taskyard.cli.foreground.pacing import Pacer
from taskyard.cli.foreground.progress import Display
from taskyard.client import Job
from taskyard.model.api import OutputPage, OutputQuery, Piece

_STDOUT, _STDERR = 1, 2
_EXPLAIN_HOLDING_AFTER_SECONDS = 5.0

Stream = Literal["both", "stdout", "stderr"]


class Transcript:
    """Prints the output of `job` that `query` selects. For a query of stderr alone, that stream is printed on stdout.

    With `expects_reruns`, output for a pipe is held back until the job has finished, since it cannot be taken back.
    """

    def __init__(
        self, job: Job, query: OutputQuery, display: Display, *, single: bool, expects_reruns: bool = False
    ) -> None:
        self._job, self._query, self._display, self._single = job, query, display, single
        self._stdout = _Stdout(display)
        # The streams whose pieces end up in stdout.
        self._stream: Stream = "stderr" if query.stream == "stderr" else "both" if self._stdout.has_stderr else "stdout"
        self._is_holding = expects_reruns and self._stdout.is_pipe
        self._explain_holding_at = time.monotonic() + _EXPLAIN_HOLDING_AFTER_SECONDS

        # Each of these maps a task's index to the number of an attempt.
        self._printed: dict[int, int] = {}  # the earliest that has output in stdout
        self._reruns_seen: dict[int, int] = {}  # the latest that has come, where that is not the first
        self._withheld: dict[int, int] = {}  # one that was not printed, since it might not be the last

        # For a single task.
        self._has_begun = False
        self._length = 0  # how many bytes of its output stdout holds
        self._repeat: _Repeat | None = None

        self.mixed: list[int] = []  # at the end: the tasks of which stdout holds an earlier attempt's output

    def follow(self, pacer: Pacer | None = None) -> Iterator[OutputPage]:
        """Print each page and then yield it, until the job has finished.

        With a `pacer`, also yield an empty page whenever that is woken, or the display is due for an update.
        """
        pages = self._job.client.output(self._job, self._query, follow=True)
        for page in pacer.follow(pages, self._due_at) if pacer else pages:
            unfinished = set(page.unfinished)
            for piece in page.pieces:
                self._take(piece, piece.index in unfinished)
            if page.progress.finished and not page.more:
                self._finish(dict(page.reruns))
                self._end_lines()
                yield page
                return
            self._explain_holding()
            yield page

    def _due_at(self) -> float:
        """Return the monotonic time at which there is something to show, even if the server has no news."""
        return min(self._display.due_at(), self._explain_holding_at if self._is_holding and self._withheld else inf)

    def complaint(self) -> str:
        """Say what is wrong with the output, when `mixed` is not empty."""
        job = self._job.id
        more = f" and {len(self.mixed) - 1:,} more" if len(self.mixed) > 1 else ""
        return (
            f"task {job}.{self.mixed[0]}{more} ran again, and the output of an earlier attempt could not be taken back."
            f"\nDiscard this output. `taskyard logs {self._job}` prints that of the last attempt alone."
        )

    def _take(self, piece: Piece, is_unfinished: bool) -> None:
        """Print a piece, or withhold it if its attempt might not be the task's last."""
        index, seen = piece.index, self._reruns_seen.get(piece.index, 1)
        if piece.attempt < seen:  # it comes late, from a worker that was taken for lost
            return
        if piece.attempt > seen:
            self._reruns_seen[index] = piece.attempt
            self._withheld.pop(index, None)
            if self._single:
                self._start_over(piece)
        self._has_begun = True
        is_for_stdout = self._stream in ("both", piece.stream)
        if is_for_stdout if self._is_holding else (is_unfinished or index in self._withheld):
            self._withheld[index] = piece.attempt
        elif is_for_stdout:
            self._print(self._without_repeat(piece))
        else:
            self._display.write([piece])

    def _print(self, piece: Piece) -> None:
        """Write a piece to stdout, and record which attempt it came from."""
        self._printed.setdefault(piece.index, piece.attempt)
        self._length += len(piece.data)
        self._display.write([piece], all_to_stdout=self._stream == "stderr")

    def _start_over(self, piece: Piece) -> None:
        """Prepare for the output of a single task's next attempt."""
        if self._has_begun and (self._stdout.is_terminal_or_null or not self._stdout.has_stderr):
            self._display.tell(f"taskyard: job {self._job} runs again, as attempt {piece.attempt}")
        if self._printed and not self._stdout.is_terminal_or_null and not self._rewind():
            earlier = OutputQuery(stream=self._stream, attempt=self._printed[piece.index])
            self._repeat = _Repeat(self._pieces(self._job, earlier), self._length)

    def _without_repeat(self, piece: Piece) -> Piece:
        """Drop the bytes at the start of a new attempt that stdout has already had from an earlier one."""
        if self._repeat is None:
            return piece
        rest = self._repeat.after_match(piece.data)
        if rest is None:
            self._repeat = None
            return piece
        if self._repeat.is_complete:
            self._repeat, self._printed[piece.index] = None, piece.attempt
        return replace(piece, data=rest)

    def _end_lines(self) -> None:
        self._display.end_lines(all_to_stdout=self._stream == "stderr")

    def _rewind(self) -> bool:
        """Take back all that was printed to stdout, and return whether that was possible."""
        if not self._stdout.is_pipe:  # in a pipe, the next attempt may go on with an unfinished line
            self._end_lines()
        if not self._stdout.rewind():
            return False
        self._printed.clear()
        self._length = 0
        return True

    def _finish(self, reruns: dict[int, int]) -> None:
        """Correct stdout once the job has ended, or record in `mixed` where it cannot be corrected.

        `reruns` has the number of the last attempt of each task that ran more than once.
        """
        mixed = sorted(index for index, latest in reruns.items() if self._printed.get(index, latest) < latest)
        if self._is_holding or (mixed and self._rewind()):
            for piece in self._pieces(self._job, OutputQuery(stream=self._stream)):
                self._print(piece)
            return
        self.mixed = [] if self._stdout.is_terminal_or_null else mixed
        if self._query.whole:
            # A task may be cancelled while it waits to run again, or be retried by hand after its turn in the order.
            missing = {index for index, attempt in self._withheld.items() if attempt == reruns.get(index, 1)}
            missing |= {index for index, latest in reruns.items() if self._reruns_seen.get(index) != latest}
            for index in sorted(missing):
                for piece in self._pieces(self._job.task(index), OutputQuery()):
                    self._display.write([piece])

    def _explain_holding(self) -> None:
        """Tell the user, once, why no output has reached the pipe yet."""
        if self._is_holding and self._withheld and time.monotonic() >= self._explain_holding_at:
            self._explain_holding_at = inf
            self._display.tell(
                "taskyard: with --retries, a pipe gets the output once the last attempt has ended;"
                f" `taskyard logs -f {self._job}` shows it now"
            )

    def _pieces(self, job: Job, query: OutputQuery) -> Iterator[Piece]:
        pages = job.client.output(job, replace(query, items=self._query.items))
        return (piece for page in pages for piece in page.pieces)


class _Repeat:
    """Compares a new attempt's output with the first `length` bytes of an earlier attempt's."""

    def __init__(self, earlier: Iterator[Piece], length: int) -> None:
        self._earlier, self._left = earlier, length
        self._expected = bytearray()

    @property
    def is_complete(self) -> bool:
        return self._left == 0

    def after_match(self, data: bytes) -> bytes | None:
        """Return the part of `data` that lies beyond those bytes, or None if it differs from them."""
        count = min(len(data), self._left)
        while len(self._expected) < count and (piece := next(self._earlier, None)):
            self._expected += piece.data
        if self._expected[:count] != data[:count]:
            return None
        del self._expected[:count]
        self._left -= count
        return data[count:]


class _Stdout:
    """What kind of file stdout is, and how to take back what was written to it."""

    def __init__(self, display: Display) -> None:
        self._display = display
        status = _status(_STDOUT)
        kind = stat.S_IFMT(status.st_mode) if status else stat.S_IFCHR
        self.is_terminal_or_null = kind == stat.S_IFCHR  # so no program takes the output for a result
        self.is_pipe = kind in (stat.S_IFIFO, stat.S_IFSOCK)
        self.has_stderr = bool(status and (other := _status(_STDERR)) and os.path.samestat(status, other))
        self._start = status.st_size if status and kind == stat.S_IFREG else None
        self._discounted = self._written_bytes()

    def _written_bytes(self) -> int:
        written = self._display.written_bytes
        return written[_STDOUT] + (written[_STDERR] if self.has_stderr else 0)

    def rewind(self) -> bool:
        """Truncate the file to its first size. Return False if it is no file, or if others have written to it too."""
        if self._start is None:
            return False
        end = self._start + self._written_bytes() - self._discounted
        appends = fcntl.fcntl(_STDOUT, fcntl.F_GETFL) & os.O_APPEND
        if os.fstat(_STDOUT).st_size != end or not (appends or os.lseek(_STDOUT, 0, os.SEEK_CUR) == end):
            return False
        try:
            os.ftruncate(_STDOUT, self._start)
        except PermissionError:  # the file is append-only
            return False
        os.lseek(_STDOUT, self._start, os.SEEK_SET)
        self._discounted = self._written_bytes()
        return True


def _status(descriptor: int) -> os.stat_result | None:
    """Return the descriptor's `fstat`, or None if it is closed."""
    try:
        return os.fstat(descriptor)
    except OSError:
        return None
