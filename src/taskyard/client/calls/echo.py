"""Show what calls print in the client's own stdout and stderr, as a process pool does.

A runner also writes a call's traceback and log records to its stderr, for `taskyard logs`. The client gets both by
other means, so they are left out here. For that, stderr is held back until the results that came with it are known.
"""

import codecs
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from taskyard import pickling
from taskyard.inheritance import logs
from taskyard.model.calls import Page, Results

_MOST_HELD_BYTES = 8 * 1024 * 1024


class Echo:
    """Prints the output of one job's calls. Only a session's thread uses it.

    If `forwards_logs`, any line of stderr may be a log record, so each call's stderr waits for the call's end.
    """

    def __init__(self, *, forwards_logs: bool) -> None:
        self.cursor = ""  # where the server is to go on reading, on a new link
        self._forwards_logs = forwards_logs
        self._held: dict[int, bytearray] = {}  # stderr, by the call's position
        self._held_bytes = 0
        self._unfinished: dict[tuple[int, bool], bytes] = {}  # the start of a character that a call's next piece ends

    def take(self, page: Page) -> None:
        """Print the stdout that has come with a page of results, and hold its stderr. Call it before `end`."""
        self.cursor = page.cursor or self.cursor
        for piece in page.printed:
            if piece.is_error:
                self._held.setdefault(piece.position, bytearray()).extend(piece.data)
                self._held_bytes += len(piece.data)
            else:
                self._print(piece.position, piece.data, is_error=False)

    def end(self, results: Results) -> None:
        """Print the stderr of the calls that these results end, without what their runner wrote there."""
        if not self._held:
            return
        for at, position in enumerate(range(results.start, results.start + results.count)):
            if held := self._held.pop(position, None):
                self._held_bytes -= len(held)
                value = results.values[at if len(results.values) > 1 else 0] if results.values else b""
                self._print(position, _without_runners_text(bytes(held), value), is_error=True)

    def after(self, page: Page) -> None:
        """Print the stderr of the calls that are still running, once a page's results have been taken in."""
        if self._held and (self._held_bytes > _MOST_HELD_BYTES or not (page.has_more or self._forwards_logs)):
            self.flush()

    def flush(self) -> None:
        """Print all that is held."""
        held, self._held, self._held_bytes = self._held, {}, 0
        for position, data in held.items():
            self._print(position, bytes(data), is_error=True)

    def _print(self, position: int, data: bytes, *, is_error: bool) -> None:
        """Write a call's bytes to one of this process's streams. Output that cannot be written costs no result."""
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
