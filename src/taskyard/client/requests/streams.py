"""The client's methods for the output and the input of tasks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from taskyard.client.requests.base import POLL_SECONDS, BaseClient
from taskyard.client.submission.specs import Id
from taskyard.model import api
from taskyard.model.errors import TaskyardError
from taskyard.transport.http_client import NoAnswer


class StreamRequests(BaseClient):
    """The part of `Client` that reads tasks' output, and sends them input."""

    def output(self, id: Id, query: api.OutputQuery, *, follow: bool = False) -> Iterator[api.OutputPage]:
        """Yield pages of output, up to its present end or, with `follow`, until the job has finished.

        With `follow`, it raises `TaskyardError` after the last page if a task ran again after some of its output had
        been returned. A query with `attempt="all"` returns every attempt instead, and each piece names its attempt.
        """
        path, query = self._fixed_path(id, "/output/frames"), msgspec.structs.replace(query)
        if follow and not query.wait:
            query.wait, query.seen = POLL_SECONDS, ""
        query.finished_first |= follow
        first_attempts: dict[int, int] = {}
        for page in self._pages(path, query):
            yield page
            if follow and query.attempt == "latest":
                for piece in page.pieces:
                    first_attempts.setdefault(piece.index, piece.attempt)
            if not page.more and (page.progress.finished or not follow):
                break
        for index, latest in page.reruns:
            if first_attempts.get(index, latest) < latest:
                raise TaskyardError(
                    f"task {page.progress.jobs[0]}.{index} ran again, so these pages hold an earlier attempt's output."
                    " `Job.logs()` returns only the latest."
                )

    def _pages(self, path: str, query: api.OutputQuery) -> Iterator[api.OutputPage]:
        """Yield pages without end. An answer that breaks off is asked for again, from its last whole page on."""
        from taskyard.model.messages import output_frames

        while True:
            with self._connection.begin(path, query) as answer, suppress(NoAnswer):
                while answer.unread_bytes:
                    page = output_frames.read_page(answer.read)
                    query.cursor = page.cursor
                    if query.seen is not None:
                        query.seen = page.progress.summary()
                    yield page

    def send_input(self, id: Id, chunk: api.InputChunk) -> api.InputReceipt:
        """Send a chunk of standard input to a job's task, as `taskyard run` does. The receipt says how much it read."""
        return self._call("POST", self._fixed_path(id, "/input"), api.InputReceipt, chunk, waiting=True)
