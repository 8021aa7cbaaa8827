"""The server's end of a worker's WebSocket."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import msgspec
from starlette.websockets import WebSocket

from taskyard.core.scheduler import JobInfo, events
from taskyard.model.access import Caller, Role
from taskyard.model.blob_names import is_result_segment
from taskyard.model.errors import Forbidden, TaskyardError
from taskyard.model.messages import wire
from taskyard.model.messages.wire_use import UseReport
from taskyard.model.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from taskyard.model.records import WorkerOwnership
from taskyard.model.resources import check_name
from taskyard.server.auth.access import Access
from taskyard.server.auth.blob_access import is_result
from taskyard.server.commit.disk_guard import DiskGuard
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http.tls_listener import accepted
from taskyard.server.streams.keystrokes import KeystrokeRelay
from taskyard.server.streams.live_use import LiveUse
from taskyard.server.streams.stdin import StdinRelay
from taskyard.store.output import Arrival
from taskyard.system import presence

log = logging.getLogger("taskyard")
_IDLE_ACK_SECONDS = 0.005
_ANSWER_SECONDS = 2.0
# Every release can read these, so they may go to a worker of another protocol.
_STABLE_ORDERS = wire.Welcome, wire.Configure, wire.Assign, wire.Recall, wire.Signal, wire.Input, wire.Resize, wire.Ack
_RelayFor = Callable[[bool], StdinRelay | KeystrokeRelay]
_decode = msgspec.msgpack.Decoder(wire.ReportOutline | wire.BesideReports).decode
_decode_report = msgspec.msgpack.Decoder(wire.Report).decode


class _Reports(msgspec.Struct):
    """The reports of one worker that wait for a turn.

    They stay encoded, since a busy server may hold a million ends, which the garbage collector would keep walking.
    """

    encoded: list[bytes] = []
    weight: int = 0  # the work of taking them in: one for each, and one for each attempt that they concern


class Link:
    """One worker's connection. It turns the worker's messages into events, and sends it the scheduler's orders."""

    def __init__(
        self,
        loop: CommitLoop,
        access: Access,
        disk: DiskGuard,
        use: LiveUse,
        relay: _RelayFor,
        socket: WebSocket,
        caller: Caller,
    ) -> None:
        self._loop, self._access, self._disk, self._use = loop, access, disk, use
        self._relay = relay  # returns the relay for typed input, or that for piped input
        self._socket, self._caller = socket, caller
        self._protocol = socket.headers.get(PROTOCOL_HEADER, "none")
        self._is_outdated = self._protocol != str(PROTOCOL)
        self._name = ""  # of the worker, once it has attached
        self._retiring: dict[str, asyncio.Future[None]] = {}  # by executor
        self._unsent_ack: wire.Ack | None = None  # held back for a moment, while the worker is idle
        self._early: list[bytes] | None = None  # what has followed its Hello, while that waits for a turn
        self._before_welcome: list[wire.Order] | None = None  # held back while its Hello is being committed
        self._reports = _Reports()
        self.urgent_orders = 0  # the count of signals, time limits and pauses, which no report acknowledges
        self._credential = (0, 0), ""  # of the job that was assigned last, by its id and revivals

    def send(self, message: wire.Order) -> None:
        """Send an order, unless the worker's release could not read it. An assignment gets its credential here."""
        # An outdated worker gets `SetPaused` only for a task that it has paused before, and so can read it.
        if self._is_outdated and not isinstance(message, (*_STABLE_ORDERS, wire.SetPaused)):
            return
        if self._before_welcome is not None:
            self._send_after_welcome(message, self._before_welcome)
            return
        if type(message) is wire.Ack:
            self._send_ack(message)
            return
        if type(message) is wire.Assign and (job := self._loop.scheduler.jobs.info(message.job)):
            message.credential, message.is_detached = self._credential_for(job), job.is_detached
        elif isinstance(message, wire.Signal | wire.SetTimeLimit | wire.SetPaused):
            self.urgent_orders += 1
        self._channel.put(message)

    def _send_after_welcome(self, message: wire.Order, held: list[wire.Order]) -> None:
        """Hold an order back until the Welcome has been sent, since a worker expects that first."""
        if type(message) is not wire.Welcome:
            held.append(message)
            return
        self._before_welcome = None
        for order in (message, *held):
            self.send(order)

    async def confirm(self) -> None:
        """Return once the worker has received all that was sent to it, which its answer to a ping shows."""
        await self._channel.ping()

    def _send_ack(self, ack: wire.Ack) -> None:
        """Send an acknowledgement, or delay it if the worker is idle."""
        workers, is_attached = self._loop.scheduler.workers, self._is_attached()
        if is_attached and self._is_outdated and not workers.has_tasks(self._name):
            self._channel.put(ack)
            self._channel.close()  # it is dismissed when it comes back, and then restarts as the installed release
        elif is_attached and workers.is_idle(self._name):  # it is in no hurry, and a later Ack covers this one
            if self._unsent_ack is None:
                asyncio.get_running_loop().call_later(_IDLE_ACK_SECONDS, self._send_delayed_ack)
            self._unsent_ack = ack
        else:
            self._unsent_ack = None
            self._channel.hold(ack)  # a refill of its backlog usually follows, and otherwise the loop calls `flush`

    def flush(self) -> None:
        """Send the acknowledgement that has waited for another message to join it."""
        self._channel.flush()

    async def retire_runners(self, group: str) -> None:
        """Tell the worker to retire an executor's runners, and wait until they have exited or it is out of touch."""
        if self._is_outdated:
            return
        retired = self._retiring.setdefault(group, asyncio.get_running_loop().create_future())
        self.send(wire.RetireRunners(group))
        patience = self._loop.scheduler.settings.kill_grace + _ANSWER_SECONDS
        await asyncio.wait([retired, self._channel.ended], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        self._retiring.pop(group, None)

    def _send_delayed_ack(self) -> None:
        """Send the acknowledgement that was held back, if there is one."""
        if self._unsent_ack:
            self._channel.put(self._unsent_ack)
            self._unsent_ack = None

    def _credential_for(self, job: JobInfo) -> str:
        """Return the credential with which a job's tasks can use the server."""
        if self._credential[0] != (job.id, job.revivals):
            credential = self._access.task_credential(job.id, job.revivals)
            # Another user's tasks may not be able to open the socket, so they need an address. A machine's use its own.
            if job.user != self._access.owner and not self._caller.is_machine:
                credential = self._access.join_string(credential)
            self._credential = (job.id, job.revivals), credential
        return self._credential[1]

    def close(self) -> None:
        """Close the connection, after acknowledging all that has been committed."""
        self._send_delayed_ack()
        self._channel.close()

    def _refuse(self, refusal: wire.Dismissal) -> None:
        """Close the connection, and tell the worker why it may not attach."""
        self._channel.close(msgspec.json.encode(refusal))

    async def serve(self) -> None:
        """Serve the connection until it closes, and then tell the scheduler so."""
        async with await accepted(self._socket, self._on_message) as self._channel:
            try:
                await self._channel.ended
            finally:
                self._loop.post_from_worker(self, self._leave)

    def _on_message(self, data: bytes) -> None:
        """Decode one message from the worker, and act on it or queue it for a turn."""
        if self._early is not None:
            self._early.append(data)
            return
        try:
            message = _decode(data)
        except msgspec.DecodeError as error:
            self._refuse_unreadable(error)
            return
        if isinstance(message, wire.ReportOutline):
            self._queue(data, 1 + len(message.started) + len(message.ended))
        elif isinstance(message, UseReport):
            if self._is_attached():
                self._use.take(self._name, message)
        elif isinstance(message, wire.RunnersRetired):
            if retired := self._retiring.pop(message.group, None):
                retired.set_result(None)
        elif isinstance(message, wire.Ready):
            self._loop.post_from_worker(self, partial(self._note_ready, message))
        elif isinstance(message, wire.WantInput):
            self._loop.post_from_worker(self, partial(self._want_input, message))
        elif self._is_outdated and not self._is_finishing(message):
            self._refuse(self._mismatch())
        elif message.store_id not in (None, self._loop.store.id):
            self.send(self._welcome())  # its attempts have ids that mean something else here, so it drops them
        elif not self._name:
            self._early, self._before_welcome = [], []
            self._loop.ask(partial(self._join, message), self).add_done_callback(self._after_joining)

    def _refuse_unreadable(self, error: msgspec.DecodeError) -> None:
        """Close the connection, because of a message that cannot be decoded."""
        unreadable = wire.Dismissal(f"the server cannot read this worker's message: {error}")
        self._refuse(self._mismatch() if self._is_outdated else unreadable)

    def _mismatch(self) -> wire.Dismissal:
        """Return the refusal for a worker that speaks another protocol."""
        return wire.Dismissal(mismatch(self._protocol, "worker"), protocol_differs=True)

    def _is_finishing(self, hello: wire.Hello) -> bool:
        """Whether a worker of another protocol holds tasks from before the upgrade, and so may attach to end them."""
        name, workers = hello.offer.name, self._loop.scheduler.workers
        return name in workers and workers[name].journal_id == hello.journal_id and workers.has_tasks(name)

    def _welcome(self, notice: str = "") -> wire.Welcome:
        """Return the first message for a worker, which names the store, the epoch and any other servers."""
        store, access = self._loop.store, self._access
        return wire.Welcome(store.id, store.epoch, access.addresses() if access.other_addresses() else [], notice)

    def _join(self, hello: wire.Hello) -> str | None:
        """Attach the worker during a turn, in place of any earlier link. Return the reason if it is refused."""
        # Its leaving may have had its turn already, or it may have just been cut off with its token.
        if self._channel.ended.done() or self._channel.transport.is_closing():
            return None
        try:
            name = check_name(hello.offer.name, "worker")
            ownership = self._ownership(hello)
            hello.leaving |= self._is_outdated
            welcome = self._welcome(self._notice(ownership))
            self._loop.scheduler.handle(events.WorkerHello(hello, welcome, ownership, self._is_outdated))
        except TaskyardError as refusal:
            return str(refusal)
        if (earlier := self._loop.links.get(name)) and earlier is not self:
            earlier.close()
        self._use.forget(name)
        self._name, self._loop.links[name] = name, self
        self._loop.local.workers.discard(name)
        if presence.is_this_boot(hello.boot_id):
            self._loop.local.workers.add(name)
        log.info("worker %s attached from %s", name, hello.offer.host)
        return None

    def _after_joining(self, outcome: asyncio.Future[str | None]) -> None:
        """Once the Hello's turn is committed, refuse the worker or take in the messages that it has sent since."""
        if outcome.exception():  # the commit failed, which is no reason for the worker to give up
            self.close()
        elif refusal := outcome.result():
            log.warning("refused a worker: %s", refusal)
            self._refuse(wire.Dismissal(refusal))
        elif self._name:
            early, self._early = self._early or [], None
            for data in early:
                self._on_message(data)

    def _ownership(self, hello: wire.Hello) -> WorkerOwnership:
        """Decide whose the worker is and whose tasks it takes, from its token. Raise Forbidden if it asks for more."""
        caller, name = self._caller, hello.offer.name
        if caller.worker and name != caller.worker:
            raise Forbidden(f"this join string is for the worker {caller.worker}. Give that as --name.")
        if not caller.worker and self._access.is_kept_for_a_pool(name):
            raise Forbidden(f"the name {name} is kept for a pool's worker. Choose another --name.")
        if hello.shared and not caller.may_share:
            raise Forbidden(
                f"only an admin can allow --shared, and this token is {caller.user}'s.\n"
                "Leave it out, or ask for a join string from `taskyard token create NAME --role worker`."
            )
        return WorkerOwnership(
            user=caller.user,
            token=caller.token,
            key="" if caller.worker else caller.key,  # pools and machines remove their workers themselves
            pool=caller.pool,
            serves_all=caller.may_share and (hello.shared or hello.root or bool(caller.pool)),
            switches=hello.root and not (hello.shared or caller.pool or caller.is_machine),
            trusted=caller.may_share,
        )

    def _notice(self, ownership: WorkerOwnership) -> str:
        """Return a warning for a worker with a machine's token that takes only one user's tasks.

        Such a token names no person, so its worker could stand idle without a word.
        """
        is_a_machines = self._caller.role is Role.WORKER and ownership.trusted and ownership.user != self._access.owner
        if ownership.serves_all or not is_a_machines:
            return ""
        return f"it takes only the tasks of a user named {ownership.user}. For everyone's, add --shared or be root."

    def _is_attached(self) -> bool:
        """Whether this is still the worker's link: no other has taken its place, and the scheduler has not hung up."""
        return self._loop.links.get(self._name) is self and self._loop.scheduler.workers.is_connected(self._name)

    def _queue(self, report: bytes, weight: int) -> None:
        """Queue an encoded report. Reports that pile up are taken in one turn, and share an Ack and a refill."""
        if not self._is_attached():
            return
        reports = self._reports
        if not reports.encoded:
            self._loop.post_from_worker(self, partial(self._take_reports, reports), lambda: reports.weight)
        reports.encoded.append(report)
        reports.weight += weight
        self._loop.scheduler.handle(events.ReportsQueued(self._name))

    def _take_reports(self, queued: _Reports) -> None:
        """Acknowledge the queued reports and take them in, during a turn.

        If any of them cannot be decoded, none is acknowledged or taken in, and the worker is refused.
        """
        if queued is self._reports:
            self._reports = _Reports()
        if not self._is_attached():
            return
        try:
            reports = list(map(_decode_report, queued.encoded))
        except msgspec.DecodeError as error:
            self._refuse_unreadable(error)
            self._leave()
            return
        has_more = bool(self._reports.encoded)
        self._loop.scheduler.handle(events.AcknowledgeReports(self._name, reports[-1].number, has_more))
        for report in reports:
            self._take_report(report)

    def _take_report(self, report: wire.Report) -> None:
        """Add a report's output to the turn's batch, and give the rest to the scheduler."""
        scheduler, name = self._loop.scheduler, self._name
        if not scheduler.workers.is_connected(name):  # it said in an earlier report that it has gone
            return
        for end in report.ended:
            # An end may come to nothing, as when it is late or fails for want of space. Its segment must not stay.
            if end.blobs:
                self._loop.batch.values.offered += filter(is_result_segment, end.blobs)
        report = self._disk.screen(name, report)
        for output in report.output:
            if attempt := scheduler.workers.attempt(output.key, name):
                self._loop.batch.output.append(Arrival(attempt.job, attempt.number, output))
        for end in report.ended:
            if end.blobs:  # only results count, or a worker could gain access to any value by naming it
                end.blobs = list(filter(is_result, end.blobs))
        scheduler.handle(events.WorkerReport(name, report))

    def _want_input(self, want: wire.WantInput) -> None:
        """Pass a task's request for more input on to its relay, during a turn."""
        if self._is_attached() and (attempt := self._loop.scheduler.workers.attempt(want.key, self._name)):
            self._relay(want.typed).want(attempt.job, want, self)

    def _note_ready(self, ready: wire.Ready) -> None:
        """Tell the scheduler which of the worker's replicas answer, during a turn."""
        if self._is_attached():
            self._loop.scheduler.handle(events.ReplicasReady(self._name, ready.keys))

    def _leave(self) -> None:
        """Tell the scheduler that the connection has closed, during a turn."""
        if self._is_attached():
            self._loop.scheduler.handle(events.WorkerDisconnected(self._name))
        if self._loop.links.get(self._name) is self:
            del self._loop.links[self._name]
            self._use.forget(self._name)
            log.info("worker %s detached", self._name)
