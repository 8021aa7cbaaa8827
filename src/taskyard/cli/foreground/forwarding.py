"""Forward the standard input of `run` to its task, and consume only as much of it as the task reads."""

import select
import threading

from taskyard.cli.foreground.peeking import Source
from taskyard.client import Job, TaskyardError
from taskyard.model.api import InputChunk

STILL_HERE_SECONDS = 5.0  # between requests with no input, or the server would take the sender for gone


class Forwarder:
    """Sends the standard input to a task, from a thread of its own.

    It sends copies, and consumes the input only when the server's receipts say that the task has read it.
    """

    def __init__(self, job: Job, source: Source) -> None:
        self._job, self._source = job, source
        self._lock = threading.Lock()  # for the source and the two counts
        self._offered_bytes = self._consumed_bytes = 0
        self.problem: str | None = None  # why it gave up; the task must then not go on with part of its input
        threading.Thread(target=self._run, daemon=True).start()

    def settle(self) -> None:
        """Consume the last of what the task read. Call this once the task has ended."""
        if self._offered_bytes > self._consumed_bytes:
            self._consume_up_to(self._job.client.send_input(self._job, InputChunk(offset=self._consumed_bytes)).read)

    def _run(self) -> None:
        try:
            self._forward()
        except OSError as error:
            self.problem = f"cannot read the standard input: {error.strerror}."
        except TaskyardError as error:
            self.problem = f"cannot pass on the standard input: {error}"

    def _forward(self) -> None:
        """Send input until it ends or the task wants no more."""
        sent = 0
        while True:
            with self._lock:
                consumed = self._consumed_bytes
                sent = max(sent, consumed)
                data, end = self._source.peek(sent - consumed)
                self._offered_bytes = max(self._offered_bytes, sent + len(data))
            chunk = InputChunk(offset=sent, data=data, end=end)
            if not data and not end:
                if sent > consumed:
                    chunk.read = consumed
                elif select.select([0], [], [], STILL_HERE_SECONDS)[0]:
                    continue
            receipt = self._job.client.send_input(self._job, chunk)
            self._consume_up_to(receipt.read)
            if not receipt.wanted or (end and receipt.offset >= sent + len(data)):
                return
            sent = receipt.offset

    def _consume_up_to(self, offset: int) -> None:
        with self._lock:
            if offset > self._consumed_bytes:
                self._source.consume(offset - self._consumed_bytes)
                self._consumed_bytes = offset
