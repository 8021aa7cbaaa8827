"""Show what calls print in the client's own stdout and stderr, as a process pool does.

A runner also writes a call's traceback and log records to its stderr, for `taskyard logs`. The client gets both by
other means, so they are left out here. For that, stderr is held back briefly, in case the call's result follows.
"""

import codecs
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from taskyard import pickling
from taskyard.inheritance import logs
from taskyard.model.calls import Page, Results

_MOST_HELD_BYTES = 8 * 1024 * 1024
_HOLD_SECONDS = 0.5  # stderr waits at least this long for its call's result, and at most twice as long


class Echo:
    """Prints the output of one job's calls. A session's thread feeds it, and a timer prints what has waited enough.

    If `forwards_logs`, any line of stderr may be a log record, so each call's stderr waits for the call's end.
    """

    def __init__(self, *, forwards_logs: bool) -> None:
        self.cursor = ""  # where the server is to go on reading, on a new link
        self._forwards_logs = forwards_logs
        self._lock = threading.Lock()  # for all below
        self._held: dict[int, bytearray] = {}  # stderr, by the call's position
        self._held_bytes = 0
        self._due: dict[int, int] | None = None  # while the timer runs: how many bytes it will print, by position
        self._is_behind = False  # the server has more to send, which may be the results for what is held
        self._unfinished: dict[tuple[int, bool], bytes] = {}  # the start of a character that a call's next piece ends

    def take(self, page: Page) -> None:
        """Print the stdout that has come with a page of results, and hold its stderr. Call it before `end`."""
        self.cursor, self._is_behind = page.cursor or self.cursor, True
        with self._lock:
            for piece in page.printed:
                if piece.is_error:
                    self._held.setdefault(piece.position, bytearray()).extend(piece.data)
                    self._held_bytes += len(piece.data)
                else:
                    self.show(piece.position, piece.data, is_error=False)

    def end(self, results: Results) -> None:
        """Print the stderr of the calls that these results end, without what their runner wrote there."""
        if not self._held:
            return
        with self._lock:
            for at, position in enumerate(range(results.start, results.start + results.count)):
                if held := self._release(position):
                    value = results.value_at(at)
                    self.show(position, _without_runners_text(held, value), is_error=True)

    def after(self, page: Page) -> None:
        """Arrange to print the stderr of the calls that are still running. Call it after a page's results."""
        self._is_behind = page.has_more
        if self._held_bytes > _MOST_HELD_BYTES:
            self.flush()
        elif self._held and not self._forwards_logs:
            with self._lock:
                if self._due is None:
                    self._start_timer()

    def flush(self) -> None:
        """Print all the stderr that is being held back."""
        with self._lock:
            for position in list(self._held):
                self.show(position, self._release(position), is_error=True)

    def _start_timer(self) -> None:
        """Have what is now held printed a little later, unless its call has ended by then. Hold the lock."""
        timer = threading.Timer(_HOLD_SECONDS, self._print_due)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread can start late in the program's exit
            timer.start()
            self._due = {position: len(held) for position, held in self._held.items()}

    def _print_due(self) -> None:
        """Print what was held when the timer started, and start it again for the rest."""
        with self._lock:
            due, self._due = self._due or {}, None
            if self._is_behind:  # only once, since the server does not send a last page that turns out empty
                self._is_behind, due = False, {}
            for position, count in due.items():
                if held := self._release(position, count):
                    self.show(position, held, is_error=True)
            if self._held:
                self._start_timer()

    def _release(self, position: int, count: int | None = None) -> bytes:
        """Remove and return the first `count` bytes that are held for a call, or all of them. Hold the lock."""
        held = self._held.pop(position, bytearray())
        released = bytes(held[:count])
        if rest := held[len(released) :]:
            self._held[position] = rest
        self._held_bytes -= len(released)
        return released

    def show(self, position: int, data: bytes, *, is_error: bool) -> None:
        """Write a call's bytes to this process's stdout or stderr. Errors are ignored, so that no result is lost."""
        stream: TextIO = sys.stderr if is_error else sys.stdout
        with suppress(OSError, ValueError, AttributeError):  # it is closed, or there is none
            if buffer := getattr(stream, "buffer", None):
                stream.flush()
                buffer.write(data)
            else:  # as in a notebook
                data = self._unfinished.pop((position, is_error), b"") + data
                text, used = codecs.utf_8_decode(data, "replace", False)
                if used < len(data):
                    self._unfinished[position, is_error] = data[used:]
                stream.write(text)
            stream.flush()


def _without_runners_text(printed: bytes, result: bytes) -> bytes:
    """Remove the traceback and the log records of an encoded result from what its call wrote to stderr."""
    if result[:1] == pickling.RAISED:
        printed = printed.removesuffix(_encoded(pickling.traceback_of(result)))
    return _without(printed, map(_encoded, logs.printed_with(result)))


def _without(printed: bytes, texts: Iterable[bytes]) -> bytes:
    """Remove the next occurrence of each of these texts, in their order."""
    kept, at = [], 0
    for text in texts:
        if (found := printed.find(text, at)) >= 0:
            kept.append(printed[at:found])
            at = found + len(text)
    return b"".join([*kept, printed[at:]])


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
