"""The server's end of an executor's WebSocket, and what happens to its jobs when that stays away."""

import asyncio
from functools import partial

from msgspec import DecodeError, msgpack
from starlette.websockets import WebSocket, WebSocketDisconnect

from taskyard.core import calls, contexts, steering
from taskyard.core.job import Job
from taskyard.model import calls as wire
from taskyard.model.access import Caller
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.protocol import PROTOCOL, PROTOCOL_HEADER
from taskyard.server.blob_access import BlobAccess
from taskyard.server.delivery import Delivery
from taskyard.server.listening import accepted
from taskyard.server.loop import CommitLoop
from taskyard.server.visibility import not_yours
from taskyard.store import values

_decode = msgpack.Decoder(wire.FromClient).decode


class Leases:
    """Which jobs have a client. Time counts only while the server is up."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self.holders: dict[int, int] = {}
        self._alone_since = {job.id: 0.0 for job in loop.yard.jobs.values() if job.plan.accepting}

    def expect(self, job: int) -> None:
        self._alone_since[job] = self._loop.clock.now()

    def take(self, job: int) -> None:
        self.holders[job] = self.holders.get(job, 0) + 1

    def give_up(self, job: int) -> None:
        self.holders[job] -= 1
        if not self.holders[job]:
            del self.holders[job]
            self.expect(job)

    async def tend(self) -> None:
        deadline = self._loop.clock.now() - wire.CLIENT_GONE_SECONDS
        for job in [job for job, since in self._alone_since.items() if since < deadline]:
            await self._loop.apply(partial(self._expire, job, deadline))
            if self._alone_since[job] < deadline:
                del self._alone_since[job]

    def _expire(self, job: int, deadline: float) -> None:
        """A link that has broken since `tend` looked has started the time anew."""
        if job not in self.holders and self._alone_since[job] < deadline:
            release(self._loop, job)


def release(loop: CommitLoop, job_id: int) -> None:
    """In the loop's turn."""
    job = loop.yard.jobs.get(job_id)
    if job and job.plan.calls:
        calls.close(loop.yard, job)
    elif job and job.plan.replicas and job.plan.replicas.pinned and not job.plan.replicas.pin_lasts:
        contexts.deploy(loop.yard, job, 0, detach=False)


class Session:
    def __init__(self, loop: CommitLoop, leases: Leases, blobs: BlobAccess, socket: WebSocket, caller: Caller) -> None:
        self._blobs, self._caller = blobs, caller
        self._loop, self._leases, self._socket = loop, leases, socket
        self._deliveries: dict[int, asyncio.Task[None] | None] = {}

    async def serve(self) -> None:
        if self._socket.headers.get(PROTOCOL_HEADER) != str(PROTOCOL):
            await self._socket.close()  # the client then asks over HTTP, and is told both versions
            return
        try:
            async with (
                await accepted(self._socket, lambda data: self._take(_decode(data))) as self._channel,
                asyncio.TaskGroup() as self._tasks,
            ):
                await self._channel.ended
                raise WebSocketDisconnect  # which ends the deliveries
        except* (WebSocketDisconnect, OSError, Unavailable, DecodeError):
            pass
        finally:
            for job in self._deliveries:
                self._leases.give_up(job)

    def _take(self, message: wire.FromClient) -> None:
        loop, job = self._loop, self._loop.yard.jobs.get(message.job)
        if not (self._caller.is_admin or (job and job.plan.user == self._caller.user)):
            self._turn_away(message, job)
            return
        match message:
            case wire.Attach() if message.job not in self._deliveries:
                self._leases.take(message.job)
                self._deliveries[message.job] = None
                if not (job and job.plan.accepting):
                    self._channel.put(wire.Closed(message.job, self._given_up(message.job)))
                elif job.plan.calls:
                    self._deliveries[message.job] = self._tasks.create_task(Delivery(loop, self._channel, job.id).run())
            case wire.Append():
                loop.ask(partial(self._add_calls, message)).add_done_callback(partial(self._answer, message))
            case wire.Delivered() if job and job.plan.calls and not job.plan.calls.detach:
                loop.post_idly(partial(self._note_delivered, message))
            case wire.Close():
                self._tasks.create_task(self._close(message.job))

    def _turn_away(self, message: wire.FromClient, job: Job | None) -> None:
        """A job that is not in memory has ended, or may yet become someone else's."""
        if job is None and isinstance(message, wire.Close):
            self._let_go(message.job)
            self._channel.put(wire.Closed(message.job))
        elif job or not isinstance(message, wire.Delivered):
            error = str(not_yours(job.id, job.plan.user)) if job else self._given_up(message.job)
            self._channel.put(wire.Closed(message.job, error))

    def _answer(self, append: wire.Append, size: asyncio.Future[int]) -> None:
        if isinstance(error := size.exception(), Unavailable):
            self._channel.close()  # the client comes again, and resends
        elif error:
            self._channel.put(wire.Closed(append.job, str(error)))
        else:
            self._channel.put(wire.Appended(append.job, size.result()), may_wait=len(append.items) == 1)

    def _add_calls(self, append: wire.Append) -> int:
        loop, job = self._loop, self._loop.yard.jobs.get(append.job)
        if not (job and job.plan.calls and job.plan.accepting) or append.start > job.tasks.size:
            raise TaskyardError(self._given_up(append.job))
        if not values.has_blobs(loop.store, append.blobs):
            raise Unavailable("a value was freed just as it was named again")
        if append.blobs and not self._blobs.may_name(self._caller, append.blobs):
            raise Unavailable("a value is named that this user has not sent")
        append.lasting = [name for name in append.lasting if name in append.blobs]
        append.items, append.start = append.items[job.tasks.size - append.start :], job.tasks.size
        if append.items:
            calls.grow(loop.yard, job, len(append.items))
            loop.batch.values.appended.append(append)
            self._cancel_empty(job, append)
        return job.tasks.size

    def _cancel_empty(self, job: Job, append: wire.Append) -> None:
        if b"" in append.items:
            empty = [(at, at + 1) for at, item in enumerate(append.items, append.start) if not item]
            steering.cancel(self._loop.yard, job, empty)

    def _note_delivered(self, delivered: wire.Delivered) -> None:
        self._loop.batch.values.delivered[delivered.job] = delivered.up_to

    def _let_go(self, job: int) -> None:
        if job in self._deliveries:
            self._leases.give_up(job)
            if delivery := self._deliveries.pop(job):
                delivery.cancel()

    async def _close(self, job: int) -> None:
        self._let_go(job)
        if job not in self._leases.holders:
            await self._loop.apply(partial(release, self._loop, job))
        self._channel.put(wire.Closed(job))

    def _given_up(self, job: int) -> str:
        self._loop.confirm_leading()
        return f"job {job} was given up, since its client was out of touch for {wire.CLIENT_GONE_SECONDS:g} seconds."
