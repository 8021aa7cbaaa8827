"""Forward the standard input of `run` to its task, and consume only as much of it as the task reads."""

import select
import socket
import threading
from collections.abc import Callable

from taskyard.cli.foreground.peeking import Source
from taskyard.client import Job, TaskyardError
from taskyard.model.api import IDLE_SECONDS, InputChunk
from taskyard.transport import input_shortcut

_STAY_AFTER_SECONDS = 1.0  # after this long without input, a request is kept open
_NEVER_READ = 2**62  # a request that waits for this many bytes stays open for as long as it may


class Forwarder:
    """Sends the standard input to a task, from a thread of its own.

    It sends copies, and consumes the input only when the server's receipts say that the task has read it.
    """

    def __init__(
        self, job: Job, source: Source, on_problem: Callable[[], None], is_interrupted: Callable[[], bool]
    ) -> None:
        """Begin to forward. Once `is_interrupted`, the end is withheld, since Ctrl-C also ends the input's writer."""
        self._job, self._source, self._on_problem = job, source, on_problem
        self._is_interrupted = is_interrupted
        self._lock = threading.Lock()  # for the source and the two counts
        self._offered_bytes = self._consumed_bytes = 0
        self.problem: str | None = None  # why it gave up; the task must then not go on with part of its input
        self._is_staying = False  # a second thread keeps a request open, which shows that the sender is alive
        self._is_done = False  # the server needs to hear from it no more
        self._start(self._forward)

    def settle(self) -> None:
        """Consume the last of what the task read. Call this once the task has ended."""
        if self._offered_bytes > self._consumed_bytes:
            self._consume_up_to(self._job.client.send_input(self._job, InputChunk(offset=self._consumed_bytes)).read)

    def _start(self, work: Callable[[], None]) -> None:
        """Do some work on a new thread, and report its failure as the `problem`."""

        def run() -> None:
            try:
                work()
            except OSError as error:
                self.problem = f"cannot read the standard input: {error.strerror}."
            except TaskyardError as error:
                if not self._is_done:
                    self.problem = f"cannot pass on the standard input: {error}"
            if self.problem:
                self._on_problem()

        threading.Thread(target=run, daemon=True).start()

    def _forward(self) -> None:
        """Send input until it ends or the task wants no more."""
        sent = 0
        while True:
            with self._lock:
                consumed = self._consumed_bytes
                sent = max(sent, consumed)
                data, end = self._source.peek(sent - consumed)
                self._offered_bytes = max(self._offered_bytes, sent + len(data))
            if end and self._is_interrupted():
                return
            chunk = InputChunk(offset=sent, data=data, end=end, wait=IDLE_SECONDS)
            if not data and not end:
                if sent == consumed:
                    self._await_input()
                    continue
                chunk.read = consumed
            receipt = self._job.client.send_input(self._job, chunk)
            self._consume_up_to(receipt.read)
            if not receipt.wanted or (end and receipt.offset >= sent + len(data)):
                self._is_done = True
                return
            if receipt.shortcut and (link := input_shortcut.connect(receipt.shortcut)):
                with link:
                    self._is_done = self._forward_directly(link)
                if self._is_done:
                    return
            sent = receipt.offset

    def _forward_directly(self, link: socket.socket) -> bool:
        """Answer the requests of a keeper on this machine until it hangs up, and return whether it made any."""
        self._begin_to_stay()
        was_asked = False
        while (offset := input_shortcut.await_request(link)) is not None:
            self._consume_up_to(offset)
            piece, was_asked = self._next_piece(), True
            if piece is None and self._is_interrupted():
                break
            input_shortcut.answer(link, piece)
        return was_asked

    def _next_piece(self) -> input_shortcut.Piece | None:
        """Wait for input after what has been consumed, and return a copy of it, or None if the input has ended."""
        while True:
            with self._lock:
                if piece := self._source.lend():
                    self._offered_bytes = max(self._offered_bytes, self._consumed_bytes + piece.size)
                    return piece
                if self._source.peek(0) == (b"", True):
                    return None
            self._await_input()

    def _await_input(self) -> None:
        """Wait until there is more input or it ends. If that takes long, keep a request to the server open."""
        if not select.select([0], [], [], _STAY_AFTER_SECONDS)[0]:
            self._begin_to_stay()
        select.select([0], [], [])

    def _begin_to_stay(self) -> None:
        """Start the thread that keeps a request open, unless it runs already."""
        if not self._is_staying:
            self._is_staying = True
            self._start(self._stay_in_touch)

    def _stay_in_touch(self) -> None:
        """Keep a request open, which costs the server far less than a heartbeat every few seconds."""
        nothing = InputChunk(offset=0, read=_NEVER_READ, wait=IDLE_SECONDS)
        while not self._is_done and self._job.client.send_input(self._job, nothing).wanted:
            pass

    def _consume_up_to(self, offset: int) -> None:
        with self._lock:
            if offset > self._consumed_bytes:
                self._source.consume(offset - self._consumed_bytes)
                self._consumed_bytes = offset
