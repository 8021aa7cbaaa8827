"""Send one job's results to one client: straight from the commit while it keeps up, and otherwise from the store."""

import asyncio
from functools import partial

from taskyard.model.calls import Page, Results
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import values
from taskyard.transport.channel import Channel


class Delivery:
    """Sends a job's results on a client's channel. It holds none itself, so a slow client costs no memory."""

    def __init__(self, loop: CommitLoop, channel: Channel, job: int) -> None:
        self._loop, self._channel, self._job = loop, channel, job
        self._last_sent = 0  # the id of the last results that were sent
        self._has_gap = asyncio.Event()  # some results can be had only from the store
        self._is_reading = True  # `run` is catching up from the store

    async def run(self) -> None:
        """Send the stored results until the client has caught up, and again whenever it falls behind."""
        with self._loop.notifier.listening(self._job, self._on_results):
            while True:
                await self._channel.writable.wait()
                self._has_gap.clear()
                page = await self._loop.query(partial(values.results_after, job=self._job, after=self._last_sent))
                self._send(page)
                if not (values.is_full(page) or self._has_gap.is_set()):
                    self._is_reading = False
                    await self._has_gap.wait()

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
