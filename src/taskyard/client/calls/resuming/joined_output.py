"""Echo what the calls of an earlier run print, from the moment when this run joins them."""

import threading
from contextlib import suppress

from msgspec.structs import replace

from taskyard.client.calls.echo import Echo
from taskyard.client.requests.streams import StreamRequests
from taskyard.model.api import OutputQuery
from taskyard.model.errors import TaskyardError

_WAIT_SECONDS = 30.0


class JoinedOutput:
    """Follows the output of one job of an earlier run. It stops silently if the output cannot be read."""

    def __init__(self, client: StreamRequests, job: int) -> None:
        """Skip what the job has printed so far, and begin to follow it on a thread."""
        self.positions: set[int] = set()  # of the calls that this run has joined
        self._client, self._job, self._echo = client, job, Echo(forwards_logs=False)
        self._lock = threading.Lock()  # for the query's cursor, and for printing
        self._query = OutputQuery(order="written", attempt="all", tail=0)
        self._is_over = False
        self.catch_up()
        threading.Thread(target=self._follow, name="taskyard-joined", daemon=True).start()

    def catch_up(self, *, last_time: bool = False) -> None:
        """Print all the new output that the server has. With `last_time`, stop following afterwards."""
        with self._lock:
            if self._is_over:
                return
            try:
                for page in self._client.output(self._job, self._query):
                    self._query.cursor, self._is_over = page.cursor, page.progress.finished
                    for piece in page.pieces:
                        if piece.index in self.positions:
                            self._echo.show(piece.index, piece.data, is_error=piece.stream == "stderr")
            except TaskyardError:
                self._is_over = True
            self._is_over |= last_time

    def _follow(self) -> None:
        """Wait for output without the lock, so that `catch_up` never has to wait for long."""
        with suppress(TaskyardError):
            while not self._is_over:
                next(self._client.output(self._job, replace(self._query, wait=_WAIT_SECONDS, pages=1)))
                self.catch_up()
