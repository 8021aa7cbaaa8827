"""The agent keeps a worker's link to the server: `python -m taskyard.worker.agent OPTIONS SUPERVISOR_FD PROTOCOL`.

Running tasks never depend on the link. On TERM it stops them and leaves, on INT it does so with no grace period, and
on USR1 it lets them finish and leaves.
"""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec
import uvloop

from taskyard.model import wire
from taskyard.model.errors import BadInput, Unauthorized
from taskyard.model.protocol import PROTOCOL
from taskyard.model.resources import Load
from taskyard.model.text import plural
from taskyard.model.units import amount, format_duration, format_size
from taskyard.system.home import is_still_at
from taskyard.transport.channel import Channel
from taskyard.transport.dialling import cause_of, pass_over
from taskyard.transport.tls import WrongCertificate
from taskyard.worker.agent import connection
from taskyard.worker.agent.reconnect import ReconnectDelay
from taskyard.worker.agent.round_trip import RoundTrip
from taskyard.worker.agent.task_manager import TaskManager
from taskyard.worker.host.hardware import Hardware
from taskyard.worker.options import BAD_INPUT, DONE, REFUSED, RELOAD, WorkerOptions, options_from

log = logging.getLogger("taskyard")

_PATIENCE_SECONDS = 10.0  # with a server that does not answer, once the worker is ready to exit
_SUCCESSOR_SECONDS = 2.0  # to hear whether one has started, before the server is told that it has
_LATER_LEADER_SECONDS = 15.0
_decode = msgspec.msgpack.Decoder(wire.Order).decode


class Agent:
    def __init__(self, options: WorkerOptions, supervisor: socket.socket) -> None:
        self._options, self._supervisor = options, supervisor
        self._loop = asyncio.get_running_loop()
        self._hardware = Hardware(options, os.getppid())
        self._manager = TaskManager(options, self._hardware, supervisor, self._on_news)
        self._spool_folder = os.open(options.spool, os.O_PATH)
        self._displaced = False
        self._epochs: dict[str, int] = {}  # the highest that it has met, by store
        self._awaiting_leader_since: float | None = None
        self._status: asyncio.Future[int] = self._loop.create_future()
        self._speak = asyncio.Event()
        self._gathering: asyncio.TimerHandle | None = None
        self._attached = self._ever_attached = self._outdated = False
        self._progress_at = time.monotonic()  # when a task last ran, or the server last spoke

    async def run(self) -> int:
        self._loop.set_exception_handler(self._crash)
        self._loop.add_reader(self._supervisor, self._hear_supervisor)
        self._loop.add_signal_handler(signal.SIGTERM, self._terminate)
        self._loop.add_signal_handler(signal.SIGINT, self._terminate, 0)
        self._loop.add_signal_handler(signal.SIGUSR1, self._leave)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if self._options.lifetime_seconds:
            self._loop.call_later(max(self._options.life_left_seconds(), 0), self._end_life)
        listener = await self._manager.calling.listen()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stay_attached()), group.create_task(self._beat())]
            status = await self._status
            for task in tasks:
                task.cancel()
        await self._manager.calling.close()
        listener.close()
        self._manager.keepers.retire_idle(everyone=True)
        return status

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """The journal is the truth, so the safe answer to a fault is a new agent."""
        loop.default_exception_handler(context)
        os._exit(1)

    def _exit(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    def _hear_supervisor(self) -> None:
        with suppress(ConnectionError):
            if numbers := self._supervisor.recv(64).split():
                self._manager.keepers.swept(*map(int, numbers))
                return
        self._loop.remove_reader(self._supervisor)
        self._leave()
        self._manager.stop_all("its worker's supervisor died", grace_seconds=0)
        self._manager.keepers.lose_supervisor()
        self._loop.call_later(_PATIENCE_SECONDS, self._exit, DONE)

    def _terminate(self, grace_seconds: float | None = None) -> None:
        self._leave()
        grace_seconds = self._manager.limits.grace_seconds if grace_seconds is None else grace_seconds
        self._manager.stop_all("its worker was stopped", grace_seconds)

    def _end_life(self) -> None:
        """Ahead of whatever enforces the end, whose signals would make the tasks look as if they had failed."""
        log.info("its life is over")
        self._leave()
        self._manager.stop_all(
            wire.END_OF_LIFE, min(self._manager.limits.grace_seconds, self._options.last_seconds * 2 / 3)
        )

    def _leave(self) -> None:
        if not self._manager.leaving and self._manager.local_queue.running:
            log.info("leaving once %s ended", plural(len(self._manager.local_queue.running), "task"))
        self._manager.leaving = self._manager.load_is_stale = True
        self._progress_at = time.monotonic()
        self._manager.give_up_backlog()

    def _on_news(self, may_wait_seconds: float) -> None:
        if not may_wait_seconds:
            self._speak.set()
        elif self._gathering is None:
            self._gathering = self._loop.call_later(may_wait_seconds, self._speak.set)

    async def _beat(self) -> None:
        manager, beaten_at = self._manager, 0.0
        while True:
            await asyncio.sleep(min(manager.limits.heartbeat_seconds, 0.5))
            now = time.monotonic()
            if now - beaten_at > manager.limits.heartbeat_seconds - 0.5:
                beaten_at, manager.load_is_stale = now, True
                self._speak.set()
            manager.keepers.retire_idle()
            manager.calling.retire_idle(everyone=manager.leaving or self._outdated)
            if not manager.can_write:
                manager.can_write = manager.journal.write()
            running = manager.local_queue.running.values()
            if any(manager.leaving or attempt.assign.kind != "replica" for attempt in running):
                self._progress_at = now
            elif manager.leaving and now - self._progress_at > _PATIENCE_SECONDS:
                self._exit(DONE)
            elif (
                self._options.pooled
                and not manager.outbox.ends
                and now - self._progress_at > self._options.orphan_seconds
            ):
                log.info("no word from the server for %s; leaving", format_duration(self._options.orphan_seconds))
                if running:
                    self._terminate()
                else:
                    self._exit(DONE)
            self._check_folder()

    def _check_folder(self) -> None:
        if not self._displaced and not is_still_at(self._spool_folder, self._options.spool):
            log.error("its folder %s was deleted", self._options.file())
            self._displaced = True
            self._manager.spool.folder = f"/proc/self/fd/{self._spool_folder}"  # its path may be another worker's now
            self._terminate()

    async def _stay_attached(self) -> None:
        manager = self._manager
        delay = ReconnectDelay(remote=not self._options.socket)
        complained = False
        while True:
            self._check_folder()
            if self._displaced:  # the socket and the folder may be another server's and another worker's
                while manager.local_queue.running:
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
                log.info("waiting for the server at %s (%s)", manager.transfers.server, cause)
            self._attached, complained = False, True
            manager.local_queue.give_up_backlog()  # it may be cancelled, or given to another, before the link is back
            if not manager.local_queue.running and (manager.leaving or self._outdated):
                self._exit(DONE if manager.leaving else RELOAD)
            await asyncio.sleep(delay.next_seconds())

    async def _try_link(self) -> str:
        """Returns why it is not, or no longer, attached."""
        transfers = self._manager.transfers
        try:
            link, address = await connection.open_link(transfers.locator.refresh(), self._obey)
        except Unauthorized as error:
            self._refused(wire.Dismissal(str(error)), "its worker's token was revoked")
            return "it refuses this worker's token"
        except OSError as error:
            if isinstance(error, WrongCertificate) and not (self._ever_attached or self._manager.local_queue.running):
                self._refused(wire.Dismissal(f"cannot trust {transfers.server}: {error}. Ask an admin for a new one."))
            return cause_of(error)
        watcher = asyncio.create_task(connection.watch(link, address, lambda: transfers.server))
        try:
            async with link:
                await self._converse(link)
        finally:
            watcher.cancel()
        return "the link was closed"

    async def _converse(self, link: Channel) -> None:
        manager = self._manager
        deadline = time.monotonic() + _SUCCESSOR_SECONDS
        while manager.calling.has_batches_in_doubt or (
            manager.local_queue.has_successors and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.01)
        manager.outbox.reset()
        manager.round_trip = RoundTrip()
        manager.unsent_messages = list(manager.input_wanted.values())
        link.take = partial(self._greeted, link)
        link.put(self._hello())
        speaker = asyncio.create_task(self._report(link))
        try:
            await asyncio.wait([link.ended, speaker], return_when=asyncio.FIRST_COMPLETED)
            if link.ended.done():
                link.ended.result()  # an order that was obeyed in part could leave work stuck, so the agent starts anew
            elif isinstance(error := speaker.exception(), OSError):
                log.error("cannot report to the server: %s", error)  # the next link sends everything again
            else:
                speaker.result()
        finally:
            speaker.cancel()

    def _greeted(self, link: Channel, answer: bytes) -> None:
        if self._is_welcome(answer):
            link.take = self._obey
            self._speak.set()
        else:
            link.close()

    def _obey(self, order: bytes) -> None:
        self._progress_at = time.monotonic()
        self._manager.obey(_decode(order))

    def _is_welcome(self, answer: bytes) -> bool:
        manager = self._manager
        if answer.startswith(b"{"):  # in JSON, which every release can read
            self._refused(msgspec.json.decode(answer, type=wire.Dismissal))
            return False
        welcome = msgspec.msgpack.decode(answer, type=wire.Welcome)
        store_id = welcome.store_id
        if welcome.epoch < self._epochs.get(store_id, 0) and self._awaits_later_leader():
            pass_over(manager.transfers.server)
            return False
        self._epochs[store_id], self._awaiting_leader_since = welcome.epoch, None
        manager.transfers.locator.learn(welcome.addresses)
        if manager.journal.header.store_id not in (None, store_id):
            manager.stop_all("its server's store was replaced", manager.limits.grace_seconds)
            if not manager.local_queue.running:
                log.warning("the server has another store now; dropping the results that were meant for the old one")
                manager.start_afresh(store_id)
            return False
        manager.journal.set_header(store_id=store_id, whole=True)
        self._announce(welcome.notice)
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

    def _announce(self, notice: str) -> None:
        offer = self._hardware.offer
        capacity = (
            f"{plural(amount(offer.cpus), 'CPU')}, {format_size(offer.mem_bytes)}, {plural(len(offer.gpus), 'GPU')}"
        )
        log.info("attached as %s (%s)", offer.name, capacity)
        if notice:
            log.warning("%s", notice)
        self._attached = self._ever_attached = True
        self._outdated = False

    def _hello(self) -> wire.Hello:
        header = self._manager.journal.header
        return wire.Hello(
            offer=self._hardware.offer,
            load=self._measure(),
            journal_id=header.id,
            journal_whole=header.whole,
            boot_id=header.boot_id,
            store_id=header.store_id,
            running=self._manager.running(),
            ended=[
                (end.key[0], end.key[1] + n) for end in self._manager.outbox.ends.values() for n in range(end.count)
            ],
            leaving=self._manager.leaving,
            lifetime_seconds=self._options.lifetime_seconds,
            life_left_seconds=self._options.life_left_seconds() if self._options.lifetime_seconds else 0.0,
            shared=self._options.shared,
            root=os.geteuid() == 0,
            last_assignment=max(
                [self._manager.local_queue.last_assignment, *(key[0] for key in self._manager.journal.starts)]
            ),
        )

    def _measure(self) -> Load | None:
        self._manager.load_is_stale = False
        with suppress(FileNotFoundError):
            load = self._hardware.measure()
            return load if self._manager.can_write else msgspec.structs.replace(load, free_disk_bytes=-1)
        return None

    def _refused(self, refusal: wire.Dismissal, detail: str = "another worker has taken its worker's name") -> None:
        if refusal.protocol_differs and self._ever_attached:
            # The server was upgraded. The tasks run on, and then the worker starts again as the new release.
            self._outdated = True
        elif not self._manager.local_queue.running:
            print(f"error: {refusal.error}", file=sys.stderr)
            self._exit(REFUSED)
        else:
            self._manager.stop_all(detail, self._manager.limits.grace_seconds)

    async def _report(self, link: Channel) -> None:
        manager, said_gone = self._manager, False
        while not self._attached:
            await self._speak.wait()
            self._speak.clear()
        while not (said_gone and manager.outbox.all_acknowledged):
            gone = manager.leaving and not manager.local_queue.running and not manager.outbox.ends
            if not said_gone and (manager.outbox.has_news or manager.load_is_stale or gone):
                report = manager.outbox.take_report()
                manager.round_trip.reported(report.number)
                report.round_trip_seconds = manager.round_trip.seconds
                report.load = self._measure() if manager.load_is_stale else None
                report.leaving, report.gone, said_gone = manager.leaving, gone, gone
                link.put(report)
            while manager.unsent_messages:
                link.put(manager.unsent_messages.pop(0))
            await link.writable.wait()
            if not (manager.outbox.behind and manager.outbox.has_news):
                await self._speak.wait()
            else:
                await asyncio.sleep(0)
            self._speak.clear()
            if self._gathering:
                self._gathering.cancel()
                self._gathering = None
        self._exit(DONE)


async def _run(options: WorkerOptions, supervisor: socket.socket) -> int:
    return await Agent(options, supervisor).run()


def main() -> None:
    if sys.argv[3:] != [str(PROTOCOL)]:  # Taskyard was upgraded under the supervisor, whose keepers are copies of it
        sys.exit(RELOAD)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.raiseExceptions = False
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # tasks keep the supervisor's limit
    try:
        sys.exit(uvloop.run(_run(options_from(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))))
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main()
