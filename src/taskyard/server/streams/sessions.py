"""The server's end of an executor's WebSocket."""

import asyncio
from functools import partial

from msgspec import DecodeError, msgpack
from starlette.websockets import WebSocket, WebSocketDisconnect

from taskyard.core.scheduler import JobInfo, events
from taskyard.model import calls as wire
from taskyard.model.access import Caller
from taskyard.model.blob_names import is_argument_segment
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.protocol import PROTOCOL, PROTOCOL_HEADER
from taskyard.server.auth.blob_access import BlobAccess
from taskyard.server.auth.visibility import not_yours
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http.tls_listener import accepted
from taskyard.server.streams import call_sources, leftovers
from taskyard.server.streams.delivery import Delivery
from taskyard.server.streams.leases import Leases
from taskyard.store import loading, values
from taskyard.store.views import queries
from taskyard.system import presence

_decode = msgpack.Decoder(wire.FromClient).decode


class Session:
    """Takes one client's calls, delivers their results, and holds its leases while it is connected."""

    def __init__(self, loop: CommitLoop, leases: Leases, blobs: BlobAccess, socket: WebSocket, caller: Caller) -> None:
        self._blobs, self._caller = blobs, caller
        self._loop, self._leases, self._socket = loop, leases, socket
        self._is_local: bool = socket.state.visit.is_local  # it has come through the Unix socket
        self._deliveries: dict[int, asyncio.Task[None] | None] = {}  # by attached job; None if it has no results
        self._pinned: set[int] = set()  # the contexts whose deployment this client holds
        self._client = ""  # its name, by which the server can tell whether it is alive

    async def serve(self) -> None:
        """Serve the connection until it closes, and then give up its leases."""
        if self._socket.headers.get(PROTOCOL_HEADER) != str(PROTOCOL):
            await self._socket.close()  # the client then asks over HTTP, and is told both versions
            return
        try:
            async with (
                await accepted(self._socket, lambda data: self._on_message(_decode(data))) as self._channel,
                asyncio.TaskGroup() as self._tasks,
            ):
                await self._channel.ended
                raise WebSocketDisconnect  # which ends the deliveries
        except* (WebSocketDisconnect, OSError, Unavailable, DecodeError):
            pass
        finally:
            if self._deliveries:  # it may have died between sending a segment and naming it
                leftovers.delete_segments_of(self._loop, self._client)
            for job in list(self._deliveries):
                self._let_go(job)

    def _on_message(self, message: wire.FromClient) -> None:
        """Act on one message from the client, if the job that it names is the client's own."""
        loop, job = self._loop, self._loop.scheduler.jobs.info(message.job)
        if not (self._caller.is_admin or (job and job.user == self._caller.user)):
            self._turn_away(message, job)
            return
        match message:
            case wire.Attach():
                self._attach(message, job)
            case wire.Append():
                loop.ask(partial(self._add_calls, message)).add_done_callback(partial(self._answer, message))
            case wire.Delivered() if job and job.is_calls and not job.is_detached:
                loop.post_without_waking(partial(self._note_delivered, message))
            case wire.Close():
                self._tasks.create_task(self._close(message.job))

    def _attach(self, attach: wire.Attach, job: JobInfo | None) -> None:
        """Take the leases on a job for this client, and begin to deliver its results."""
        self._client = attach.client
        if attach.pins and attach.job not in self._pinned:
            self._pinned.add(attach.job)
            self._leases.take(attach.job, pins=True)
        if attach.job in self._deliveries:
            return
        self._leases.take(attach.job)
        self._deliveries[attach.job] = None
        if not (job and job.is_accepting):
            self._channel.put(wire.Closed(attach.job, self._ended_message(attach.job)))
        elif job.is_calls:
            if job.reruns_if_dead and not job.is_detached and presence.is_alive(attach.client):
                self._loop.local.jobs.add(job.id)
            delivery = Delivery(self._loop, self._channel, job.id, attach.echo_from)
            self._deliveries[attach.job] = self._tasks.create_task(delivery.run())

    def _turn_away(self, message: wire.FromClient, job: JobInfo | None) -> None:
        """Refuse a message about another user's job, or about one that is not in memory.

        The latter has ended, or its id may yet become someone else's.
        """
        if job is None and isinstance(message, wire.Close):
            self._let_go(message.job)
            self._channel.put(wire.Closed(message.job))
        elif job or not isinstance(message, wire.Delivered):
            error = str(not_yours(job.id, job.user)) if job else self._ended_message(message.job)
            self._channel.put(wire.Closed(message.job, error))

    def _answer(self, append: wire.Append, size: asyncio.Future[int]) -> None:
        """Tell the client that its calls are saved, or why they are not."""
        if isinstance(error := size.exception(), Unavailable):
            self._channel.close()  # the client comes again, and resends
        elif error:
            leftovers.offer(self._loop, append.blobs)
            self._channel.put(wire.Closed(append.job, str(error)))
        else:
            self._channel.put(wire.Appended(append.job, size.result()), may_wait=len(append.items) == 1)

    def _add_calls(self, append: wire.Append) -> int:
        """Add calls to their job during a turn, and return the job's new size."""
        loop = self._loop
        if not loop.scheduler.jobs.accepts(append):
            raise TaskyardError(self._internal_error(append.job) or self._ended_message(append.job))
        if not values.has_blobs(loop.store, append.blobs):
            raise Unavailable("a value was freed just as it was named again")
        # Whoever can open the socket owns the store, and adds segments to it without an upload.
        uploaded = [name for name in append.blobs if not (self._is_local and is_argument_segment(name))]
        if uploaded and not self._blobs.may_name(self._caller, uploaded):
            raise Unavailable("a value is named that this user has not sent")
        append.lasting = [name for name in append.lasting if name in append.blobs]
        if append.keys:
            append.keys = append.keys[: len(append.items)]
            append.resume = loop.scheduler.jobs.call_rules(append.job).resume
        endings = call_sources.endings_for(loop, self._blobs, self._caller, append) if append.links else None
        size = loop.scheduler.handle(events.AddCalls(append, endings))
        if append.items:
            loop.batch.values.appended.append(append)
        else:  # they were sent again, and may be over
            leftovers.offer(loop, append.blobs)
        return size

    def _internal_error(self, job: int) -> str:
        """Return the error if a bug has failed this job, as the very calls that are being added may have caused."""
        with self._loop.store.reading() as db:
            is_stored = any(not each.pruned for each in queries.summaries(db, "WHERE id = ?", [job]))
            return loading.config(db, job).internal_error if is_stored else ""

    def _note_delivered(self, delivered: wire.Delivered) -> None:
        """Record during a turn that the client has these results, so that the store can delete them."""
        if delivered.up_to:
            self._loop.batch.values.delivered[delivered.job] = delivered.up_to
        if delivered.released:
            self._loop.batch.values.released.append((delivered.job, delivered.released))

    def _let_go(self, job: int) -> None:
        """Give up this client's leases on a job, and stop delivering its results."""
        if job in self._pinned:
            self._pinned.remove(job)
            self._leases.give_up(job, self._client, pins=True)
        if job in self._deliveries:
            self._loop.local.jobs.discard(job)
            self._leases.give_up(job, self._client)
            if delivery := self._deliveries.pop(job):
                delivery.cancel()

    async def _close(self, job: int) -> None:
        """Close a job that the client has finished with, and confirm that."""
        self._let_go(job)
        await self._leases.end(job)
        self._channel.put(wire.Closed(job))

    def _ended_message(self, job: int) -> str:
        """Word the error for a job that takes no more calls, after checking that this server still leads."""
        self._loop.confirm_leading()
        return (
            f"job {job} has ended and takes no more calls. Either its client was out of touch for too long, "
            f"or it failed, and `taskyard show {job}` says why."
        )
