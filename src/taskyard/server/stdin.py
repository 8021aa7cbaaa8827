"""Carry a submitter's piped input to its task. The task's keeper asks for each piece once it has room for it."""

import asyncio
from functools import partial

from taskyard.core import steering
from taskyard.model import api, wire
from taskyard.model.errors import BadInput
from taskyard.server.loop import CommitLoop, Peer
from taskyard.server.news import Topic, deadline_in
from taskyard.store.inputs import InputFiles

SENDER_GONE_SECONDS = 30.0  # a sender with nothing to send says so more often than this
_MOST_HELD_BYTES = 32 * 1024 * 1024


class StdinRelay:
    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._files = InputFiles(loop.store)
        self._heard_at: dict[int, float] = dict.fromkeys(self._files.jobs(), 0.0)
        self._wants: dict[int, tuple[wire.WantInput, Peer]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def expect(self, job: int) -> None:
        self._heard_at[job] = self._loop.clock.now()

    async def receive(self, job: int, chunk: api.InputChunk) -> api.InputReceipt:
        loop = self._loop
        if not self._loop.is_unfinished(job):
            return api.InputReceipt(chunk.offset, wanted=False)
        self.expect(job)
        if chunk.data and not loop.yard.jobs[job].plan.sent_input:
            await loop.apply(partial(self._note_input, job))
        with loop.news.watching(job, Topic.INPUT | Topic.FINISHED) as taken:
            offset = await loop.between_turns(partial(self._save, job, chunk))
            await self._answer(job)
            if offset < chunk.offset + len(chunk.data):
                await loop.news.wait(taken, deadline_in(5))
        return api.InputReceipt(offset, self._loop.is_unfinished(job))

    def _note_input(self, job_id: int) -> None:
        if job := self._loop.yard.jobs.get(job_id):
            steering.note_input(self._loop.yard, job)

    def _save(self, job: int, chunk: api.InputChunk) -> int:
        first, last = self._files.extent(job)
        if self._files.ends_at(job, last):
            if chunk.offset + len(chunk.data) > last:
                raise BadInput(f"the input of job {job} ended after {last:,} bytes. Submit another job to send more.")
            return last
        if chunk.data and chunk.offset == last and last - first < _MOST_HELD_BYTES:
            self._files.add(job, last, chunk.data)
            last += len(chunk.data)
        if chunk.end and chunk.offset + len(chunk.data) == last:
            self._files.add(job, last, b"")
        return last

    def want(self, job: int, want: wire.WantInput, link: Peer) -> None:
        self._wants[job] = want, link
        task = asyncio.create_task(self._answer(job))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, job: int) -> None:
        if (asked := self._wants.get(job)) is None:
            return
        want, link = asked
        data = await self._loop.between_turns(partial(self._files.take, job, want.offset))
        self._loop.news.publish(job, Topic.INPUT)
        sender_gone = self._loop.clock.now() - self._heard_at.get(job, 0.0) > SENDER_GONE_SECONDS
        if self._wants.get(job) is asked and (data is not None or sender_gone):
            del self._wants[job]
            link.send(wire.Input(want.key, want.offset, data or b"", cut=data is None and want.offset > 0))

    async def tend(self) -> None:
        for job in list(self._wants.keys() | self._heard_at.keys()):
            if self._loop.is_unfinished(job):
                await self._answer(job)
            else:
                self._wants.pop(job, None)
                self._heard_at.pop(job, None)
                await self._loop.between_turns(partial(self._files.delete, job))
