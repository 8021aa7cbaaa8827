"""Send one job's results to one client: straight from the commit while it keeps up, and otherwise from the store."""

import asyncio
from contextlib import suppress

from taskyard.model.addressing.indexes import Indexes
from taskyard.model.api import OutputQuery
from taskyard.model.calls import Page, Printed, Results
from taskyard.model.errors import TaskyardError
from taskyard.model.limits import MAX_TASKS
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import output, values
from taskyard.store.database import Connection
from taskyard.transport.channel import Channel

_POSITIONS = Indexes([range(MAX_TASKS)])  # a call's index is its position


class Delivery:
    """Sends a job's results and output on a client's channel. It holds none, so a slow client costs no memory."""

    def __init__(self, loop: CommitLoop, channel: Channel, job: int, echo_from: str | None) -> None:
        self._loop, self._channel, self._job = loop, channel, job
        self._cursor = echo_from  # where the output that was sent ends; None if the client wants none
        self._last_sent = 0  # the id of the last results that were sent
        self._has_gap = asyncio.Event()  # some results can be had only from the store
        self._is_reading = True  # `run` is catching up from the store

    async def run(self) -> None:
        """Send the stored results until the client has caught up, and again whenever it falls behind."""
        with self._loop.notifier.listening(self._job, self._on_results):
            while True:
                await self._channel.writable.wait()
                self._has_gap.clear()
                page = await self._loop.query(self._read)
                if page.results or page.printed:
                    self._cursor = page.cursor or self._cursor
                    self._last_sent = page.results[-1].id if page.results else self._last_sent
                    self._channel.put(page)
                if not (page.has_more or self._has_gap.is_set()):
                    self._is_reading = False
                    await self._has_gap.wait()

    def _read(self, db: Connection) -> Page:
        """Read the next page from the store. It has results only once all output before them has been read."""
        page = Page(self._job, [])
        if self._cursor is not None:
            query = OutputQuery(order="written", attempt="all", cursor=self._cursor)
            with suppress(TaskyardError):  # a file of output is missing, which must not cost the results
                reader = output.Reader(self._loop.store, db, self._job, (0, MAX_TASKS), query)
                pieces, page.cursor, page.has_more = reader.page(_POSITIONS)
                page.printed = [Printed(each.index, each.stream == "stderr", each.data) for each in pieces]
        if not page.has_more:
            page.results = values.results_after(db, self._job, self._last_sent)
            page.has_more = values.is_full(page.results)
        return page

    def _on_results(self, results: list[Results]) -> None:
        """Send newly committed results at once, or leave them to `run` if the client is behind."""
        if self._is_reading or not results or not self._channel.writable.is_set():
            self._is_reading = True
            self._has_gap.set()
        else:
            self._send([each for each in results if each.id > self._last_sent])

    def _send(self, page: list[Results]) -> None:
        """Send a page of results unless it is empty, and remember where it ends."""
        if page:
            self._last_sent = page[-1].id
            self._channel.put(Page(self._job, page))
