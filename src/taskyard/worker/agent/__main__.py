"""The agent keeps a worker's link to the server: `python -m taskyard.worker.agent OPTIONS SUPERVISOR_FD PROTOCOL`.

Running tasks never depend on the link. On TERM it stops them and leaves, on INT it does so with no grace period, and
on USR1 it lets them finish and leaves.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec
import uvloop

from taskyard.model.errors import BadInput, Unauthorized
from taskyard.model.messages import wire
from taskyard.model.protocol import IDLE_PARAMETER, PROTOCOL, WORKER_PATH
from taskyard.model.resources import Load
from taskyard.model.text import plural
from taskyard.model.units import amount, format_duration, format_size
from taskyard.system import neighbours
from taskyard.system.home import is_still_at
from taskyard.system.sockets import allow_many_connections
from taskyard.transport.channel import Channel
from taskyard.transport.channel_dialling import open_channel
from taskyard.transport.dialling import cause_of, pass_over
from taskyard.transport.tls import WrongCertificate
from taskyard.worker.agent import connection
from taskyard.worker.agent.reconnect import ReconnectDelay
from taskyard.worker.agent.round_trip import RoundTrip
from taskyard.worker.agent.task_manager import TaskManager
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.host.hardware import Hardware
from taskyard.worker.options import BAD_INPUT, DONE, REFUSED, RELOAD, WorkerOptions, options_from

log = logging.getLogger("taskyard")

_PATIENCE_SECONDS = 10.0  # with a server that does not answer, once the worker is ready to exit
_SUCCESSOR_SECONDS = 2.0  # to hear whether one has started, before the server is told that it has
_LATER_LEADER_SECONDS = 15.0
_REUSED_BYTES = 6 * 1024 * 1024
_decode = msgspec.msgpack.Decoder(wire.Order).decode


class Agent:
    """Keeps the worker connected to the server: it passes orders to the `TaskManager`, and sends reports back."""

    def __init__(self, options: WorkerOptions, supervisor: socket.socket) -> None:
        self._options, self._supervisor = options, supervisor
        self._loop = asyncio.get_running_loop()
        self._hardware = Hardware(options, os.getppid())
        self._state = WorkerState(options, self._hardware, self._on_news)
        self._manager = TaskManager(self._state, supervisor)
        self._spool_folder = os.open(options.spool, os.O_PATH)  # a descriptor, to notice if the folder is deleted
        self._displaced = False  # its folder was deleted or replaced, so it must leave
        self._epochs: dict[str, int] = {}  # the highest leader's epoch that it has met, by store
        self._awaiting_leader_since: float | None = None  # since when it has refused a lower epoch
        self._status: asyncio.Future[int] = self._loop.create_future()  # setting this ends the agent
        self._should_report = asyncio.Event()  # wakes `_report`
        self._gathering: asyncio.TimerHandle | None = None  # the timer for a report that waits for more news
        self._attached = False  # the server has welcomed it on the present link
        self._ever_attached = False
        self._lost_supervisor = False
        self._outdated = False  # the server was upgraded, so the worker restarts once its tasks have ended
        self._progress_at = time.monotonic()  # when a task last ran, or the server last spoke

    async def run(self) -> int:
        """Work until the worker leaves, is refused or must restart, and return the exit status for the supervisor."""
        self._loop.set_exception_handler(self._crash)
        self._loop.add_reader(self._supervisor, self._hear_supervisor)
        self._loop.add_signal_handler(signal.SIGTERM, self._terminate)
        self._loop.add_signal_handler(signal.SIGINT, self._terminate, 0)
        self._loop.add_signal_handler(signal.SIGUSR1, self._leave)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if self._options.lifetime_seconds:
            self._loop.call_later(max(self._options.life_left_seconds(), 0), self._end_lifetime)
        listener = await self._manager.calls.listen()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stay_attached()), group.create_task(self._heartbeat())]
            status = await self._status
            for task in tasks:
                task.cancel()
        await self._manager.runners.close()
        await self._state.collectors.close(_PATIENCE_SECONDS / 2)
        listener.close()
        self._manager.keepers.retire_idle(everyone=True)
        return status

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """Log an unhandled exception and exit at once.

        The next agent recovers from the journal, which is always safe.
        """
        loop.default_exception_handler(context)
        os._exit(1)

    def _exit(self, status: int) -> None:
        """Make `run` return this status, unless another has been set."""
        if not self._status.done():
            self._status.set_result(status)

    def _hear_supervisor(self) -> None:
        """Read the supervisor's word that a keeper has died. If the supervisor itself has, kill all tasks and leave."""
        with suppress(ConnectionError):
            if numbers := self._supervisor.recv(64).split():
                self._manager.keepers.swept(*map(int, numbers))
                return
        self._loop.remove_reader(self._supervisor)
        self._lost_supervisor = True
        self._leave()
        self._manager.stop_all("its worker's supervisor died", grace_seconds=0)
        self._manager.keepers.lose_supervisor()
        self._loop.call_later(_PATIENCE_SECONDS, self._exit, DONE)

    def _terminate(self, grace_seconds: float | None = None) -> None:
        """Stop all tasks and leave, with the configured grace period unless another is given."""
        self._leave()
        grace_seconds = self._state.limits.grace_seconds if grace_seconds is None else grace_seconds
        self._manager.stop_all("its worker was stopped", grace_seconds)

    def _end_lifetime(self) -> None:
        """Stop all tasks and leave, shortly before the worker's lifetime ends.

        Otherwise the engine's own signals would make the tasks look as if they had failed.
        """
        log.info("its lifetime is over")
        self._leave()
        grace_seconds = min(self._state.limits.grace_seconds, self._options.last_seconds * 2 / 3)
        self._manager.stop_all(wire.END_OF_LIFE, grace_seconds)

    def _leave(self) -> None:
        """Begin to drain: hand back the waiting attempts, and take no more."""
        if not self._state.leaving and self._state.local_queue.running:
            log.info("leaving once %s ended", plural(len(self._state.local_queue.running), "task"))
        self._state.leaving = self._state.load_is_stale = True
        self._progress_at = time.monotonic()
        self._state.give_up_backlog()

    def _on_news(self, may_wait_seconds: float) -> None:
        """Arrange for a report to be sent, at once or after this many seconds."""
        if not may_wait_seconds:
            self._should_report.set()
        elif self._gathering is None:
            self._gathering = self._loop.call_later(may_wait_seconds, self._should_report.set)

    async def _heartbeat(self) -> None:
        """Do the periodic work: ask for heartbeats, retire idle processes, and leave if there is no reason to stay."""
        state = self._state
        beaten_at = 0.0
        while True:
            await asyncio.sleep(min(state.limits.heartbeat_seconds, 0.5))
            now = time.monotonic()
            if now - beaten_at > state.limits.heartbeat_seconds - 0.5:
                beaten_at = now
                state.load_is_stale = True
                self._should_report.set()
                self._manager.services.announce()
            self._manager.keepers.retire_idle()
            self._manager.runners.retire_idle(everyone=state.leaving or self._outdated)
            if (state.leaving or self._outdated) and not self._attached:  # or else the server moves them first
                self._manager.services.stop_all("its worker left")
            if not state.can_write:
                state.can_write = state.journal.write()
            running = state.local_queue.running.values()
            idle_seconds = now - self._progress_at
            if any(state.leaving or (each.assign.kind != "replica" and each.assign.health is None) for each in running):
                self._progress_at = now
            elif state.leaving and idle_seconds > _PATIENCE_SECONDS:
                self._exit(DONE)
            elif self._options.pooled and not state.outbox.ends and idle_seconds > self._options.orphan_seconds:
                log.info("no word from the server for %s; leaving", format_duration(self._options.orphan_seconds))
                if running:
                    self._terminate()
                else:
                    self._exit(DONE)
            self._check_folder()

    def _check_folder(self) -> None:
        """Stop all tasks and leave if the worker's folder has been deleted."""
        if not self._displaced and not is_still_at(self._spool_folder, self._options.spool):
            log.error("its folder %s was deleted", self._options.file())
            self._displaced = True
            self._state.spool.folder = f"/proc/self/fd/{self._spool_folder}"  # its path may be another worker's now
            self._terminate()

    async def _stay_attached(self) -> None:
        """Connect to the server, and reconnect with back-off whenever the link breaks."""
        state = self._state
        delay = ReconnectDelay(remote=not self._options.socket)
        complained = False
        while True:
            self._check_folder()
            if self._displaced:  # the socket and the folder may be another server's and another worker's
                while state.local_queue.running:
                    await asyncio.sleep(0.02)
                self._exit(DONE)
                return
            cause = await self._try_link()
            if self._status.done():
                return
            if self._attached:
                delay.reset()
                complained = False
            if not complained:
                log.info("waiting for the server at %s (%s)", state.transfers.server, cause)
            self._attached, complained = False, True
            state.local_queue.give_up_backlog()  # it may be cancelled, or given to another, before the link is back
            if not state.local_queue.running and (state.leaving or self._outdated):
                self._exit(DONE if state.leaving else RELOAD)
            await asyncio.sleep(delay.next_seconds())

    async def _try_link(self) -> str:
        """Connect once, and use the link until it ends. Return why it failed or ended."""
        transfers = self._state.transfers
        # A server that has revoked this worker's token frees its tasks' resources when it hears that they are over.
        is_idle = not self._state.local_queue.running
        path = f"{WORKER_PATH}?{IDLE_PARAMETER}" if is_idle else WORKER_PATH
        try:
            link, address = await open_channel(transfers.locator.refresh(), path, self._obey)
        except Unauthorized as error:
            if is_idle or self._state.local_queue.running:  # or else the next try tells the server
                self._refused(wire.Dismissal(str(error)), "its worker's token was revoked")
            return "it refuses this worker's token"
        except OSError as error:
            if isinstance(error, WrongCertificate) and not (self._ever_attached or self._state.local_queue.running):
                self._refused(wire.Dismissal(f"cannot trust {transfers.server}: {error}. Ask an admin for a new one."))
            return cause_of(error)
        watcher = asyncio.create_task(connection.watch(link, address, lambda: transfers.server))
        try:
            async with link:
                await self._serve_link(link)
        finally:
            watcher.cancel()
        return "the link was closed"

    async def _serve_link(self, link: Channel) -> None:
        """Send Hello on a new link, and then take orders and send reports until it closes.

        It first waits until it knows which attempts have started, since Hello must list them.
        """
        state = self._state
        deadline = time.monotonic() + _SUCCESSOR_SECONDS
        while self._manager.calls.has_batches_in_doubt or (
            state.local_queue.has_successors and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.01)
        state.outbox.reset()
        state.round_trip = RoundTrip()
        state.unsent_messages = list(state.input_wanted.values())
        self._manager.services.announce()
        link.take = partial(self._on_first_message, link)
        link.put(self._hello())
        reporter = asyncio.create_task(self._report(link))
        try:
            await asyncio.wait([link.ended, reporter], return_when=asyncio.FIRST_COMPLETED)
            if link.ended.done():
                link.ended.result()  # an order that was obeyed in part could leave work stuck, so the agent starts anew
            elif isinstance(error := reporter.exception(), OSError):
                log.error("cannot report to the server: %s", error)  # the next link sends everything again
            else:
                reporter.result()
        finally:
            reporter.cancel()

    def _on_first_message(self, link: Channel, answer: bytes) -> None:
        """Handle the server's answer to Hello: take orders from now on, or close the link."""
        if self._accept_welcome(answer):
            link.take = self._obey
            self._should_report.set()
        else:
            link.close()

    def _obey(self, order: bytes) -> None:
        """Decode an order from the server, and carry it out."""
        self._progress_at = time.monotonic()
        self._manager.obey(_decode(order))

    def _accept_welcome(self, answer: bytes) -> bool:
        """Act on the server's answer to Hello, and return whether the worker is now attached.

        It is not if it was dismissed, if the server is a former leader, or if the server has another store.
        """
        state = self._state
        if answer.startswith(b"{"):  # in JSON, which every release can read
            self._refused(msgspec.json.decode(answer, type=wire.Dismissal))
            return False
        welcome = msgspec.msgpack.decode(answer, type=wire.Welcome)
        store_id = welcome.store_id
        if welcome.epoch < self._epochs.get(store_id, 0) and self._awaits_later_leader():
            pass_over(state.transfers.server)
            return False
        self._epochs[store_id] = welcome.epoch
        self._awaiting_leader_since = None
        state.transfers.locator.learn(welcome.addresses)
        if state.journal.header.store_id not in (None, store_id):
            self._manager.stop_all("its server's store was replaced", state.limits.grace_seconds)
            if not state.local_queue.running:
                log.warning("the server has another store now; dropping the results that were meant for the old one")
                self._manager.start_afresh(store_id)
            return False
        state.journal.set_header(store_id=store_id, whole=True)
        self._note_attached(welcome.notice)
        return True

    def _awaits_later_leader(self) -> bool:
        """Whether to turn down a server whose epoch is lower than one that this worker has met.

        Either it was replaced as leader, or its store went back in time. If no later leader answers, it is the second.
        """
        if self._awaiting_leader_since is None:
            self._awaiting_leader_since = time.monotonic()
            log.warning("ignoring a server that was replaced as leader, or whose store was restored")
        if time.monotonic() - self._awaiting_leader_since < _LATER_LEADER_SECONDS:
            return True
        log.warning("no later leader has answered, so this server's store was restored; working for it again")
        return False

    def _note_attached(self, notice: str) -> None:
        """Record and log that the worker is attached, with any notice from the server."""
        offer = self._hardware.offer
        cpus, gpus = plural(amount(offer.cpus), "CPU"), plural(len(offer.gpus), "GPU")
        resources = f"{cpus}, {format_size(offer.mem_bytes)}, {gpus}"
        log.info("attached as %s (%s)", offer.name, resources)
        if notice:
            log.warning("%s", notice)
        self._attached = self._ever_attached = True
        self._outdated = False

    def _hello(self) -> wire.Hello:
        """Build the first message of a link: what the worker offers, what it is running, and what has ended."""
        header = self._state.journal.header
        return wire.Hello(
            offer=self._hardware.offer,
            load=self._measure(),
            journal_id=header.id,
            journal_whole=header.whole,
            boot_id=header.boot_id,
            store_id=header.store_id,
            running=self._state.running(),
            ended=[(end.key[0], end.key[1] + n) for end in self._state.outbox.ends.values() for n in range(end.count)],
            paused=sorted(self._state.paused),
            leaving=self._state.leaving,
            lifetime_seconds=self._options.lifetime_seconds,
            life_left_seconds=self._options.life_left_seconds() if self._options.lifetime_seconds else 0.0,
            shared=self._options.shared,
            root=os.geteuid() == 0,
            last_assignment=max(
                [self._state.local_queue.last_assignment, *(key[0] for key in self._state.journal.starts)]
            ),
        )

    def _measure(self) -> Load | None:
        """Measure the machine's load, or return None if the worker's folder is gone.

        While the journal cannot be written, the free disk space is given as -1, so that the server sends no work.
        """
        self._state.load_is_stale = False
        with suppress(FileNotFoundError):
            load = msgspec.structs.replace(self._hardware.measure(), preparing=dict(self._state.preparing.values()))
            return load if self._state.can_write else msgspec.structs.replace(load, free_disk_bytes=-1)
        return None

    def _refused(self, refusal: wire.Dismissal, detail: str = "another worker has taken its worker's name") -> None:
        """Handle the server's refusal: restart later if it was upgraded, or else stop all tasks and then exit."""
        if refusal.protocol_differs and self._ever_attached:
            # The server was upgraded. The tasks run on, and then the worker starts again as the new release.
            self._outdated = True
        elif not self._state.local_queue.running:
            print(f"error: {refusal.error}", file=sys.stderr)
            self._exit(REFUSED)
        else:
            self._manager.stop_all(detail, self._state.limits.grace_seconds)

    async def _report(self, link: Channel) -> None:
        """Send reports whenever there is news. Once a leaving worker's last one is acknowledged, end the agent."""
        state = self._state
        said_gone = False
        while not self._attached:
            await self._should_report.wait()
            self._should_report.clear()
        while not (said_gone and state.outbox.all_acknowledged):
            gone = state.leaving and not state.local_queue.running and not state.outbox.ends
            if not said_gone and (state.outbox.has_news or state.load_is_stale or gone):
                report = state.outbox.take_report()
                state.round_trip.reported(report.number)
                report.round_trip_seconds = state.round_trip.seconds
                report.load = self._measure() if state.load_is_stale else None
                report.leaving = state.leaving
                report.gone = said_gone = gone
                report.killed = gone and self._lost_supervisor
                link.put(report)
            while state.unsent_messages:
                link.put(state.unsent_messages.pop(0))
            await link.writable.wait()
            if not (state.outbox.behind and state.outbox.has_news):
                await self._should_report.wait()
            else:
                await asyncio.sleep(0)
            self._should_report.clear()
            if self._gathering:
                self._gathering.cancel()
                self._gathering = None
        self._exit(DONE)


async def _run(options: WorkerOptions, supervisor: socket.socket) -> int:
    agent = Agent(options, supervisor)
    with neighbours.announced("worker", is_shared=options.joined and not options.pooled):
        return await agent.run()


def main() -> None:
    """Run the agent, or ask the supervisor to restart if the two are of different protocols."""
    if sys.argv[3:] != [str(PROTOCOL)]:  # Taskyard was upgraded under the supervisor, whose keepers are copies of it
        sys.exit(RELOAD)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.raiseExceptions = False
    # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise every piece of a large output
    # is copied into fresh pages, and their faults take most of the agent's time.
    bytes(_REUSED_BYTES)
    os.set_inheritable(int(sys.argv[2]), False)  # a collector that runs as a user must not reach the supervisor
    allow_many_connections()  # tasks keep the supervisor's limit
    try:
        sys.exit(uvloop.run(_run(options_from(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))))
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main()
