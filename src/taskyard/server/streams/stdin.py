"""Carry a submitter's piped input to its task. The keeper asks for each piece once the task has read the last."""

import asyncio
import re
from collections import defaultdict
from functools import partial

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.errors import BadInput
from taskyard.model.messages import wire
from taskyard.server.commit.inbox import Peer
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.store import loading, space
from taskyard.store.inputs import InputFiles

_GAP_SECONDS = 5.0
_PLAIN_ID = re.compile(r"[1-9][0-9]{0,17}")
SENDER_GONE_SECONDS = 30.0  # a sender with nothing to send says so more often than this


class StdinRelay:
    """Keeps piped input in files until the task's keeper asks for it."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._files = InputFiles(loop.store)
        self._heard_at: dict[int, float] = dict.fromkeys(self._files.jobs(), 0.0)  # from each job's sender
        self._piped: dict[int, None] = {}  # the jobs for which `receive` was called, which therefore take piped input
        self._wants: dict[int, tuple[wire.WantInput, Peer]] = {}  # each job's unanswered request, and its link
        self._latest: dict[int, wire.WantInput] = {}  # each job's last request, which says how much has been read
        self._starved: dict[int, wire.WantInput] = {}  # the latest request for which the job's files had nothing
        self._waiting: defaultdict[int, list[asyncio.Transport]] = defaultdict(list)  # the senders' open requests
        self._answering: set[asyncio.Task[None]] = set()  # kept so that they are not collected

    def expect(self, job: int) -> None:
        """Record that a job's sender is there, so that its input does not count as cut off."""
        self._heard_at[job] = self._loop.clock.now()

    def has_sender(self, job: int) -> bool:
        """Whether a program has lately been piping input to this job."""
        return job in self._heard_at and not self._is_sender_gone(job)

    def open_job(self, selector: str) -> int | None:
        """Return the job whose plain id this is, if it is unfinished and is known to take piped input."""
        job = int(selector) if _PLAIN_ID.fullmatch(selector) else 0
        return job if job in self._piped and self._loop.scheduler.jobs.is_unfinished(job) else None

    def _is_sender_gone(self, job: int) -> bool:
        """Whether a job's sender has had no request open for too long. One that is open counts as word from it."""
        if any(not connection.is_closing() for connection in self._waiting.get(job, ())):
            self.expect(job)
        return self._loop.clock.now() - self._heard_at.get(job, 0.0) > SENDER_GONE_SECONDS

    async def receive(self, job: int, chunk: api.InputChunk, connection: asyncio.Transport) -> api.InputReceipt:
        """Save a piece of input, and tell the sender how much the server has and how much the task has read.

        It waits if there is no space for the piece, or if the sender asks to hear of more reading. Meanwhile the sender
        counts as present, unless its `connection` closes.
        """
        loop = self._loop
        if not loop.is_unfinished(job):
            return await self._last_receipt(job, chunk.offset)
        self.expect(job)
        self._piped[job] = None
        if chunk.data and not self._was_sent_input(job):
            await loop.handle(events.InputSent(job))
        self._waiting[job].append(connection)
        try:
            offset = await self._save_and_wait(job, chunk)
        finally:
            if not connection.is_closing():
                self.expect(job)
            self._waiting[job].remove(connection)
            if not self._waiting[job]:
                del self._waiting[job]
        if not loop.is_unfinished(job):
            return await self._last_receipt(job, offset)
        shortcut = self._latest[job].shortcut if job in self._latest else ""
        return api.InputReceipt(offset, wanted=True, read=self._read_bytes(job), shortcut=shortcut)

    def _was_sent_input(self, job: int) -> bool:
        """Whether any bytes have come for an unfinished job."""
        return self._loop.scheduler.jobs[job].sent_input

    def _read_bytes(self, job: int) -> int:
        """Return how much a running task is known to have read. The job's config has the final count."""
        return self._latest[job].offset if job in self._latest else 0

    async def _save_and_wait(self, job: int, chunk: api.InputChunk) -> int:
        """Save a piece, wait as the sender asks, and return the offset at which the stored input ends."""
        loop = self._loop
        with loop.notifier.watching(job, Topic.INPUT | Topic.FINISHED) as taken:
            offset = 0
            if chunk.data or chunk.end or chunk.offset or self._was_sent_input(job):  # or else it has no files
                offset = await loop.between_turns(partial(self._save, job, chunk))
            if chunk.data or chunk.end:
                self._starved.pop(job, None)
                await self._answer(job)
            has_gap = offset < chunk.offset  # the sender must soon hear that it has to go back
            deadline = deadline_in(min(chunk.wait, _GAP_SECONDS) if has_gap else chunk.wait)
            if offset < chunk.offset + len(chunk.data):
                await loop.notifier.wait(taken, deadline)
            while chunk.read is not None and self._read_bytes(job) <= chunk.read and loop.is_unfinished(job):
                if not await loop.notifier.wait(taken, deadline):
                    break
        return offset

    async def _last_receipt(self, job: int, offset: int) -> api.InputReceipt:
        """Return the receipt for a job that has finished, with the final count of what its task read."""
        config = await self._loop.query(partial(loading.config, job=job))
        return api.InputReceipt(offset, wanted=False, read=config.input_read_bytes or 0)

    def _save(self, job: int, chunk: api.InputChunk) -> int:
        """Write a piece of input if it comes next and there is space, and return the offset at which the input ends."""
        first, last = self._files.extent(job)
        if self._files.ends_at(job, last):
            if chunk.offset + len(chunk.data) > last:
                raise BadInput(f"the input of job {job} ended after {last:,} bytes. Submit another job to send more.")
            return last
        if chunk.data and chunk.offset == last and self._has_space(job, first, last):
            self._files.add(job, last, chunk.data)
            last += len(chunk.data)
        if chunk.end and chunk.offset + len(chunk.data) == last:
            self._files.add(job, last, b"")
        return last

    def _has_space(self, job: int, first: int, last: int) -> bool:
        """Whether more input may be saved. On a low disk it passes one piece at a time, as the task asks for it."""
        asked = self._wants.get(job)
        is_awaited = asked is not None and asked[0].offset == last
        return is_awaited or space.may_hold_input(self._loop.store.folder, last - first)

    def want(self, job: int, want: wire.WantInput, link: Peer) -> None:
        """Take a keeper's request for the next piece. This runs in the loop's turn."""
        self._wants[job], self._latest[job] = (want, link), want
        if not self._loop.scheduler.jobs[job].input_is_spent:  # saving every count would cost a commit for each piece
            self._loop.scheduler.handle(events.InputRead(job, want.offset))
        task = asyncio.create_task(self._answer(job))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, job: int) -> None:
        """Answer a keeper's open request with the next piece, or with the end of the input if the sender has gone."""
        asked = self._wants.get(job)
        if asked is None:
            return
        want, link = asked
        data = await self._loop.between_turns(partial(self._files.take, job, want.offset))
        self._loop.notifier.publish(job, Topic.INPUT)
        if data is None:
            self._starved[job] = want
        if self._wants.get(job) is asked and (data is not None or self._is_sender_gone(job)):
            del self._wants[job]
            link.send(wire.Input(want.key, want.offset, data or b"", cut=data is None and want.offset > 0))

    async def tend(self) -> None:
        """Answer the open requests that can be answered by now, and delete the input of finished jobs."""
        # A job that finishes ends its sender's request, so one with an open request needs no look unless it is owed.
        present = [job for job, connections in self._waiting.items() if not connections[0].is_closing()]
        self._heard_at.update(dict.fromkeys(present, self._loop.clock.now()))
        owed = {job for job, (want, _) in self._wants.items() if want is not self._starved.get(job)}
        for job in (self._wants.keys() | self._heard_at.keys()).difference(present) | owed:
            if not self._loop.is_unfinished(job):
                for by_job in (self._wants, self._heard_at, self._piped, self._latest, self._starved):
                    by_job.pop(job, None)
                await self._loop.between_turns(partial(self._files.delete, job))
                continue
            if self._is_sender_gone(job) or job in owed:
                await self._answer(job)
