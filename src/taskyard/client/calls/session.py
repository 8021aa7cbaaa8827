"""One process's WebSocket to the server. It sends calls, takes in results, and comes back after a restart."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import msgpack
from websockets.exceptions import WebSocketException

from taskyard.client.calls import linking, packing
from taskyard.client.calls.held_results import HeldResults
from taskyard.client.calls.segments import ArgumentWriter, Segment
from taskyard.client.calls.streams import Stream
from taskyard.client.calls.websocket import WebSocket
from taskyard.client.requests.calls import CallRequests
from taskyard.internals.futures import Condition
from taskyard.model import calls as wire
from taskyard.model.errors import NotFound, TaskyardError, Unavailable
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.protocol import SESSION_PATH
from taskyard.pickling.results import stored_bytes
from taskyard.system import presence
from taskyard.transport import blobs

T = TypeVar("T")

_SMALL_BYTES = 16 * 1024
_BROKEN = (OSError, WebSocketException, Unavailable)
_decode = msgpack.Decoder(wire.ToClient).decode


class SessionThread(threading.Thread):
    """A thread that sends or receives for a session. All executors depend on it, so it runs no user's callback."""


class Session:
    """Carries all of a process's streams over one WebSocket, the link, and reconnects when that breaks.

    One thread sends and another receives. `changed` is the lock for all its state, and wakes the sending thread.
    """

    def __init__(self, client: CallRequests) -> None:
        self.client, self.pid = client, os.getpid()
        self.name = presence.new_name()
        self.held = HeldResults(client, self._release_on_link)
        self.changed = Condition(threading.Lock())
        self._streams: dict[Stream, None] = {}
        self._by_job: dict[int, Stream] = {}
        self._link: WebSocket | None = None
        self._is_running = False
        # Goes into the names of segments. It changes when a link breaks, as a power cut may have damaged the old ones.
        self._secret = os.urandom(16).hex()

    def argument_writer(self, *, sync: bool) -> ArgumentWriter:
        """Return a new writer for an executor's large arguments. With `sync`, they survive a power cut."""
        return ArgumentWriter(self.name, lambda: self.client.endpoint, lambda: self._secret, sync=sync)

    def open(self, stream: Stream) -> None:
        """Add a stream, and start the sending thread if it is not running."""
        with self.changed:
            if stream.is_over:
                return
            self._streams[stream] = None
            if not self._is_running:
                SessionThread(target=self._run, name="taskyard-send", daemon=True).start()
            self.changed.notify_all()

    def close(self, stream: Stream) -> None:
        """Close a stream once its calls are saved. It ends even if an interrupt kept it from being opened."""
        stream.wants_close = True
        self.open(stream)

    def forget_in_child(self) -> None:
        """Drop the parent's link in a forked child, or the server would never see the parent die."""
        if self._link:
            with suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self._link.socket.fileno(), inheritable=False)

    def _run(self) -> None:
        """Keep a link to the server for as long as there are streams. This is the sending thread."""
        with self.changed:  # the thread claims the role itself, since whoever starts it may be interrupted
            if self._is_running:
                return
            self._is_running = True
        while True:
            with self.changed:
                if not self._streams:
                    self._is_running = False
                    return
            try:
                self.client.reach()
                try:
                    self._converse()
                except _BROKEN:
                    time.sleep(0.05)
            except Exception as error:
                for stream in list(self._streams):
                    self._end(stream, error)

    def _converse(self) -> None:
        """Open a link, resend what was not acknowledged, and serve the streams until it breaks or none is left."""
        link = WebSocket(self.client.endpoint, SESSION_PATH)
        receiver = SessionThread(target=self._receive, args=[link], name="taskyard-receive", daemon=True)
        with link.socket:
            with self.changed:
                self._link = link
                for stream in self._streams:
                    stream.is_attached = stream.close_sent = False
                    if stream.in_flight:
                        stream.in_flight.was_sent = True
                        stream.unsent.appendleft(stream.in_flight)
                    stream.in_flight, stream.delivered = None, 0
                    stream.kept_by_server = set()  # this may be a standby that lacks the leader's files
            receiver.start()
            try:
                while streams := self._await_work(link):
                    for stream in streams:
                        self._on_behalf_of(stream, self._serve, link)
            finally:
                link.hang_up()
                with self.changed:
                    self._link, self._secret = None, os.urandom(16).hex()
                receiver.join()

    def _on_behalf_of(self, stream: Stream, act: Callable[[Stream, T], None], argument: T) -> None:
        """Call `act` for a stream. An error ends only that stream, unless it means that the link is broken."""
        try:
            act(stream, argument)
        except _BROKEN:
            raise
        except Exception as error:  # or its futures would wait for ever
            self._end(stream, error)

    def is_quiet(self, stream: Stream) -> bool:
        """Return whether nothing is being sent, so that a small message cannot block its sender. Hold the lock."""
        return self._link is not None and stream.is_attached and all(each.is_saved for each in self._streams)

    def send_now(self, stream: Stream) -> None:
        """Send the one call that was added while all was quiet, without waking a thread. Hold the lock."""
        chunk, link = stream.unsent[0], self._link
        is_simple = chunk.size_bytes < _SMALL_BYTES and chunk.needs.blobs.keys() <= stream.kept_by_server
        if not (link and stream.job and is_simple) or chunk.linked:
            self.changed.notify_all()
            return
        stream.in_flight = chunk  # before it leaves `unsent`: after an interrupt in between, it is merely sent twice
        stream.take_chunk()
        try:
            link.send(chunk.encode(stream.job))
        except OSError:
            self.start_over()

    def _release_on_link(self, job: int, starts: list[int]) -> bool:
        """Have the release of these results go out on the link, and return False if their job no longer uses it.

        A release that is lost with the link only keeps a result until this process ends.
        """
        with self.changed:
            stream = self._by_job.get(job)
            if stream is None or stream.wants_close or self._link is None:
                return False
            stream.released += starts
            self.changed.notify_all()
            return True

    def start_over(self) -> None:
        """Break the link, so that a new one resends all that was not acknowledged. Hold the lock."""
        if self._link:
            self._link.hang_up()

    def _await_work(self, link: WebSocket) -> list[Stream]:
        """Wait for streams that have something to send, and return them. Return none once the link is done with.

        Acknowledgements wait a moment, so that they share a commit with more calls.
        """
        with self.changed:
            waited = False
            while self._link is link and self._streams:
                if due := [each for each in self._streams if each.has_work or (waited and each.delivered)]:
                    return due
                owing = (each.acknowledge_seconds for each in self._streams if each.delivered)
                waited = not self.changed.wait(min(owing, default=None))
        return []

    def _serve(self, stream: Stream, link: WebSocket) -> None:
        """Submit the stream's job if that is still to do, and send its pending messages."""
        if stream.job is None:
            try:
                stream.job = self._created(stream)
            except Exception as error:
                self._end(stream, error)
                return
        elif stream.resend_code and not stream.is_attached:  # this may be a standby that lacks the leader's files
            stream.resend_code()
        job = stream.job
        stream.let_chunk_fill()
        with self.changed:
            self._by_job[job] = stream
            attach, stream.is_attached = not stream.is_attached, True
            is_due = time.monotonic() > stream.acknowledged_at + stream.acknowledge_seconds
            delivered = stream.delivered if is_due else 0
            if delivered:
                stream.delivered, stream.acknowledged_at = 0, time.monotonic()
            released, stream.released = stream.released, []
            may_send = stream.unsent and stream.in_flight is None and linking.jobs_are_known(stream.unsent[0].linked)
            chunk = stream.take_chunk() if may_send else None
            stream.in_flight = stream.in_flight or chunk
            close = stream.wants_close and stream.is_saved and not stream.close_sent
            stream.close_sent |= close
        if attach:
            link.send(
                msgpack.encode(wire.Attach(job, self.name, stream.pins, stream.echo.cursor if stream.echo else None))
            )
        if delivered or released:
            link.send(msgpack.encode(wire.Delivered(job, delivered, released)))
        if chunk:
            message = chunk.encode(job)  # this may add blobs
            for name in chunk.needs.blobs.keys() - stream.kept_by_server:
                if isinstance(blob := chunk.needs.blobs[name], Segment):
                    stream.note_segment()
                    blob.send(self.client.endpoint, was_sent=chunk.was_sent)
                else:
                    blobs.upload(self.client.endpoint, name, blob)
            link.send(message)
        if close:
            link.send(msgpack.encode(wire.Close(job)))

    def _created(self, stream: Stream) -> int:
        """Submit a stream's job, and return its id. Try twice, as the server may have gone before the link shows it."""
        with suppress(Unavailable):
            return stream.create()
        self.client.reach()
        return stream.create()

    def _receive(self, link: WebSocket) -> None:
        """Pass each message to its stream, until the link breaks. This is the receiving thread."""
        try:
            with suppress(*_BROKEN):
                for message in map(_decode, link.messages()):
                    if stream := self._by_job.get(message.job):
                        self._on_behalf_of(stream, self._take, message)
        finally:
            link.hang_up()
            with self.changed:
                self._link = None
                self.changed.notify_all()

    def _take(self, stream: Stream, message: wire.ToClient) -> None:
        """Handle one message for a stream: its closing, a page of results, or an acknowledgement of calls."""
        if isinstance(message, wire.Closed):
            is_loss = message.error and not (stream.wants_close and stream.is_saved)
            self._end(stream, TaskyardError(message.error) if is_loss else None)
            return
        if isinstance(message, wire.Page):
            self._deliver(stream, message)
            return
        with self.changed:
            chunk = stream.in_flight
            if chunk and message.size >= chunk.start + len(chunk.items):
                stream.kept_by_server |= chunk.needs.lasting
                stream.in_flight = None
                if stream.has_work:
                    self.changed.notify_all()

    def _deliver(self, stream: Stream, page: wire.Page) -> None:
        """Hand a page of results to its stream, and note that the server is owed an acknowledgement."""
        if stream.echo and page.printed:
            stream.echo.take(page)
        for results in page.results:
            stream.on_results(results)
        if stream.echo:
            stream.echo.after(page)
        if not page.results:
            return
        with self.changed:
            if not stream.delivered:
                self.changed.notify_all()
            stream.delivered = page.results[-1].id
            if any(map(stored_bytes, page.results[-1].values[:1])):
                stream.note_segment()

    def fetch(self, results: wire.Results) -> None:
        """Put the values that are stored apart into these results or, if they cannot be had, the reason."""
        try:
            packing.fetch_large(results, self.client.endpoint)
        except NotFound as error:
            results.values, results.detail = [], str(error)
        except MemoryError:
            results.values, results.detail = [], "its result does not fit in this process's memory"

    def _end(self, stream: Stream, error: BaseException | None) -> None:
        """Remove a stream from the session, and tell its owner that it has ended."""
        with self.changed:
            self._streams.pop(stream, None)
            self._by_job.pop(stream.job or 0, None)
            stream.refusal = stream.refusal or (None if stream.is_saved else error)
            stream.error, stream.in_flight, stream.is_over = error, None, True
            stream.drop_unsent()
            self.changed.notify_all()
        stream.on_end(error)
        stream.ended.set()


_sessions: dict[Endpoint, Session] = {}
_sessions_lock = threading.Lock()


def session_of(client: CallRequests) -> Session:
    """Return this process's session with the client's server, creating it on first use."""
    with _sessions_lock:
        if client.named_endpoint not in _sessions:
            _sessions[client.named_endpoint] = Session(client)
        return _sessions[client.named_endpoint]


def _after_fork() -> None:
    """Give a forked child a fresh lock and no sessions."""
    global _sessions_lock
    _sessions_lock = threading.Lock()
    while _sessions:
        _sessions.popitem()[1].forget_in_child()


os.register_at_fork(after_in_child=_after_fork)
